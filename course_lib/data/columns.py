"""Which of a table's columns are the prompt, and which the response. Only their names decide."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from course_lib.core.errors import WorkbookError
from course_lib.core.messages import Row, holds_messages, parsed, read_messages, strings_in
from course_lib.data.cells import NO_NUMBER, NUMBER, Table, has_all, is_missing, matching, plain

Wanted = Literal["prompts", "texts", "pairs"]

PROMPT_PARTS = (  # in the order in which they are joined
    *("instruction", "context", "passage", "document", "article", "post"),
    *("question", "query", "problem", "input", "inputs", "input text"),
)
REPLIES = ("output", "action", "response", "completion")
RESPONSES = (
    *(*REPLIES, "answer", "summary", "solution", "reply", "target", "assistant"),
    *("outputs", "targets", "output text", "target text", "highlights"),
)
CONVERSATIONS = ("messages", "conversations")
MAYBE_CONVERSATIONS = ("conversation", "dialog", "dialogue", "chat")
TEXTS = ("text", "caption", "story", "review")
OPENAI_PAIR = ("preferred output", "non preferred output")
OF_ONE_MESSAGE = ("role", "speaker", "parent id", "message tree id")

# Names and words that mark a column as something that the model must see; and words that mark it as bookkeeping.
PROMPT_NAMES = ("prompt", "text", "system", *PROMPT_PARTS, *CONVERSATIONS, *"abcde", "opa", "candidates", "endings")
PROMPT_WORDS = {"choice", "choices", "option", "options", "schema", "image", "images", "audio", "video"}
METADATA_WORDS = {
    *("id", "uid", "uuid", "idx", "index", "source", "split", "subset", "dataset", "category", "type", "kind", "topic"),
    *("domain", "lang", "language", "model", "url", "author", "date", "level", "license", "note", "notes", "correct"),
}


@dataclass(frozen=True)
class Columns:
    """Those that the user has named. `prompt` may be several, which are joined, or an empty list for none."""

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
    if has_all(responses, ["chosen", "rejected"]) and not table.having(responses):
        responses = table.having(OPENAI_PAIR) if has_all(table.names, OPENAI_PAIR) else responses
    responses = [matching(table.names, name, table.where) for name in responses]
    prompt = [matching(table.names, name, table.where) for name in columns.prompts or ()]
    taken = [*prompt, *responses]

    def free(*names: str) -> list[str]:
        return [name for name in table.having(names) if name not in taken]

    def ask(question: str, argument: str) -> WorkbookError:
        names = ", ".join(table.names)
        return WorkbookError(
            f"Which column of {table.where} holds {question}? Name it with {argument}. It has: {names}."
        )

    if columns.prompts is None:
        is_alpaca = has_all(table.names, ["instruction", "output"])  # whose `prompt` may hold the output too
        prompt = free(*PROMPT_PARTS) if is_alpaca else free("prompt") or free(*PROMPT_PARTS)
        if free("question") and free("query"):  # then the query may well be the answer
            prompt = [name for name in prompt if plain(name) != "query"]
    if responses:
        return prompt or ([] if columns.prompts is not None else free(*CONVERSATIONS)[:1]), responses
    if wanted == "prompts":
        prompt = prompt or free(*CONVERSATIONS, "text", *MAYBE_CONVERSATIONS)[:1]
        if not prompt:
            raise ask("the prompts", "prompt=")
        return prompt, []
    if columns.prompts is not None:
        if not free(*RESPONSES, "text"):
            raise ask("the responses", "response=")
        return prompt, free(*RESPONSES, "text")[:1]
    if prompt and free(*RESPONSES):
        return prompt, free(*RESPONSES)[:1]
    if free("prompt") and free("text") and not free(*CONVERSATIONS):
        return free("prompt"), free("text")
    if whole := free(*CONVERSATIONS, *TEXTS):
        return [], whole[:1]
    if free(*RESPONSES):
        raise ask("the prompts", "prompt=, or give prompt=[] for none")
    if whole := free(*MAYBE_CONVERSATIONS, "prompt"):
        return [], whole[:1]
    raise ask("the texts", "text= or messages=, or name two with prompt= and response=")


def check_nothing_is_lost(
    table: Table, prompt: list[str], responses: list[str], rows: list[list[Row]], accounted_for: Sequence[str]
) -> None:
    """Refuse a layout that leaves out a column which, by its name, belongs to the prompt or the response."""
    used = [*prompt, *responses]
    unused = [name for name in table.names if not has_all([*used, *accounted_for], [name])]
    unused = [name for name in unused if not _words(name) & METADATA_WORDS or plain(name) in OF_ONE_MESSAGE]
    is_lone_text = len(used) == 1 and plain(used[0]) in TEXTS
    if is_lone_text and (marks := [name for name in unused if plain(name) in OF_ONE_MESSAGE]):
        raise WorkbookError(
            f"{table.where} looks like a table of single messages, since it has {', '.join(marks)}. Give each "
            f"conversation one row, with a list of messages. If they are unrelated texts, say {_argument(responses)}"
            f"={used[0]!r}. It has: {', '.join(table.names)}."
        )

    suspects = [name for name in unused if plain(name) in PROMPT_NAMES or _words(name) & PROMPT_WORDS]
    if not prompt and plain(responses[0]) in CONVERSATIONS:
        suspects += [name for name in unused if plain(name) in REPLIES]
    elif not prompt and not is_lone_text and not any(sides[0].as_chat().prompt for sides in rows):
        # The rows have only one half, and any column of words could be the other.
        suspects += [name for name in unused if name not in suspects and not all(map(_is_number, table.cells(name)))]
    lost = [name for name in suspects if not all(map(partial(_is_in_row, name), table.cells(name), rows))]
    if is_lone_text and responses:
        lost += [name for name in unused if plain(name) in RESPONSES]
    if lost:
        fix = f"prompt={[*prompt, *lost]!r}, or leave them out with prompt={prompt!r}"
        if not prompt and len(responses) == 1:
            fix = f"prompt= and response=, or take {used[0]!r} alone with {_argument(responses)}={used[0]!r}"
        raise WorkbookError(
            f"{table.where} would be read from {', '.join(used)}, without {', '.join(lost)}. Say which columns you "
            f"mean, with {fix}. It has: {', '.join(table.names)}."
        )


def _argument(responses: list[str]) -> str:
    if not responses:
        return "prompt"
    return "messages" if plain(responses[0]) in CONVERSATIONS else "text"


def _words(name: str) -> set[str]:
    return set(plain("".join(one if one.isalpha() else " " for one in name)).split())


def _is_number(cell: Any) -> bool:
    text = str(cell).strip().upper()
    return is_missing(cell) or text in (*NO_NUMBER, "TRUE", "FALSE") or bool(NUMBER.fullmatch(text))


def _is_in_row(column: str, cell: Any, sides: list[Row]) -> bool:
    """Return whether the row has the cell's text, or the cell is the row written out. Then nothing is lost with it."""
    if is_missing(cell) or parsed(cell) == []:
        return True
    row = sides[0]
    if holds_messages(cell):
        messages = read_messages(cell, row.where)
        pieces = [message["content"] for message in messages[:-1] or messages]  # the last may be a reference answer
    else:
        pieces = list(strings_in(parsed(cell))) or [str(cell)]
        own = [message["content"] for message in row.prompt] if row.is_chat else row.prompt.split("\n\n")
        if plain(column) in ("text", "prompt") and row.prompt and all(piece in str(cell) for piece in own):
            return True
    text = " ".join(side.text for side in sides)
    return all(piece.strip() in text for piece in pieces)
