"""Which of a table's columns are the prompt, and which the response. Only their names decide."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from course_lib.core.errors import WorkbookError
from course_lib.data.cells import Table, as_number, has_all, matching, plain

Wanted = Literal["prompts", "texts", "pairs"]

PROMPT_PARTS = (  # in the order in which they are joined
    *("instruction", "context", "passage", "document", "article", "post"),
    *("question", "query", "problem", "input", "inputs", "input text"),
)
RESPONSES = (
    *("output", "action", "response", "completion", "answer", "summary", "solution", "reply", "target", "assistant"),
    *("outputs", "targets", "output text", "target text", "highlights"),
)
CONVERSATIONS = ("messages", "conversations", "conversation")
TEXTS = ("text", "caption", "story", "review")
OPENAI_PAIR = ("preferred output", "non preferred output")
DOCUMENTED_NAMES = {*PROMPT_PARTS, *RESPONSES, *CONVERSATIONS, *TEXTS, "prompt", "chosen", "rating", "reward", "label"}

# The names of columns that the model must see; and of those that are bookkeeping.
PROMPT_LIKE = re.compile(
    rf"prompt|text|system|[a-e]|opa|candidates|endings|{'|'.join(PROMPT_PARTS + CONVERSATIONS)}"
    r"|(.* )?(choices?|options?|schema|images?|audio|video)( ?\w)?"
)
METADATA = re.compile(
    r"\b(u?u?id|idx|index|source|split|subset|dataset|category|type|kind|topic|domain|lang|language|model|url|author"
    r"|date|level|license|notes?|correct)\b"
)


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named. `prompt` may be several, which are joined, or an empty list for none."""

    text: str | None = None
    prompt: str | Sequence[str] | None = None
    response: str | None = None
    messages: str | None = None
    pair: tuple[str, ...] = ()  # the chosen response, and the rejected

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str | list | tuple | None) or not all(isinstance(n, str) for n in self.named):
            raise WorkbookError("text, prompt, response, messages, chosen and rejected must be names of columns.")
        if (self.text and self.response) or (self.messages and len(self.named) > 1):
            raise WorkbookError("Name one of these: text; prompt and response; or messages.")

    @property
    def prompts(self) -> list[str] | None:
        """Return the prompt's columns, or None if that is left to the table. A whole text or conversation has none."""
        if self.prompt in (None, ""):
            return [] if self.text or self.messages else None
        return [self.prompt] if isinstance(self.prompt, str) else list(self.prompt)

    @property
    def named(self) -> list[str]:
        return [name for name in (self.messages, *(self.prompts or ()), self.text, self.response, *self.pair) if name]


def find_layout(table: Table, columns: Columns, wanted: Wanted) -> tuple[list[str], list[str]]:
    """Return the columns of the prompt, and those of the responses. A whole text or conversation is a response."""
    responses = list(columns.pair) or [name for name in (columns.messages, columns.text, columns.response) if name]
    if columns.pair == ("chosen", "rejected") and has_all(table.columns, OPENAI_PAIR):
        responses = list(OPENAI_PAIR)
    responses = [matching(table.columns, name, table.where) for name in responses]
    prompt = [matching(table.columns, name, table.where) for name in columns.prompts or ()]
    taken = [*prompt, *responses]

    def free(*names: str) -> list[str]:
        return [name for name in table.having(*names) if name not in taken]

    is_prompt_named = columns.prompts is not None
    if not is_prompt_named:
        is_alpaca = has_all(table.columns, ["instruction", "output"])  # whose `prompt` may hold the output too
        prompt = free(*PROMPT_PARTS) if is_alpaca else free("prompt") or free(*PROMPT_PARTS)
        prompt = [name for name in prompt if plain(name) != "query" or not free("question")]  # it may be the answer
    if responses:
        return prompt if is_prompt_named else prompt or free(*CONVERSATIONS)[:1], responses
    if wanted == "prompts":
        if prompt := prompt or free(*CONVERSATIONS, "text")[:1]:
            return prompt, []
        raise ask(table, "has no column of prompts", "prompt=")
    may_be_text = is_prompt_named or (free("prompt") and not free(*CONVERSATIONS))
    if (prompt or is_prompt_named) and (found := free(*RESPONSES) or (may_be_text and free("text"))):
        return prompt, found[:1]
    if not is_prompt_named and (whole := free(*CONVERSATIONS, *TEXTS, "prompt")):
        return [], whole[:1]
    raise ask(table, "has no documented layout", "prompt= and response=, text= or messages=")


def left_out(table: Table, prompt: list[str], responses: list[str], has_prompts: bool) -> list[str]:
    """Return the other columns that may belong to the prompt or to the response."""
    used = [*prompt, *responses]
    others = {name: plain(name) for name in table.columns if name not in used}
    is_lone_text = len(used) == 1 and plain(used[0]) in TEXTS
    if is_lone_text and table.having("role", "speaker", "parent id"):
        raise ask(table, "looks like a table of single messages", "text= or prompt=, or give lists of messages")
    others = {name: key for name, key in others.items() if not METADATA.search(key)}
    if not has_prompts and not is_lone_text:  # the rows have only one half, and any column of words could be the other
        return [name for name in others if any(math.isnan(as_number(cell) or 0) for cell in table.cells(name))]
    replies = () if prompt else RESPONSES if is_lone_text else ("response", "completion", "output")
    return [name for name, key in others.items() if PROMPT_LIKE.fullmatch(key) or key in replies]


def ask(table: Table, doubt: str, fix: str) -> WorkbookError:
    """Return the refusal of a layout, with the table's columns and the argument that settles it."""
    return WorkbookError(f"{table.where} {doubt}. Say what you mean with {fix}. It has: {', '.join(table.columns)}.")
