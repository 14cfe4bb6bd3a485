"""Which of a table's columns are the prompt, and which the response."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from course_lib.core.errors import WorkbookError, unknown
from course_lib.core.messages import Row, holds_messages, parsed
from course_lib.data.cells import first_of, has_all, is_missing, matching, names_a_measure, plain
from course_lib.data.examples import INPUTS, OUTPUTS
from course_lib.data.tables import Part

Wanted = Literal["prompts", "texts", "pairs"]

BACKGROUND = ("context", "passage", "document", "article", "post")
PROMPT_PARTS = (
    "instruction",
    *BACKGROUND,
    "question",
    "query",
    "problem",
    "input",
)  # in the order that they are joined
REPLIES: tuple[str, ...] = ("output", "response", "completion", "answer", "solution", "reply", "target", "assistant")
REPLIES += ("outputs", "targets", "output text", "target text", "highlights")
ALWAYS_MESSAGES = ("messages", "conversations")
CONVERSATIONS = (*ALWAYS_MESSAGES, "conversation", "dialog", "dialogue", "chat")
TEXTS = ("text", "caption", "story", "review", "prompt")
USUAL = (*PROMPT_PARTS, *REPLIES, *CONVERSATIONS, *TEXTS)
BESIDE = {  # what goes with a prompt
    "system": ("system", "system prompt", "system message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "options": ("chat template kwargs",),
}
# A name that has one of these words looks like part of a prompt, unless it has one of the next.
PROMPT_WORDS = (
    *(*PROMPT_PARTS, "prompt", "q", "user", "human", "request", "system", "history", "tool"),
    *("schema", "choice", "option", "image", "audio", "video"),
)
OTHER_WORDS = (
    *("id", "uid", "uuid", "idx", "index", "source", "split", "subset", "dataset", "category", "type", "kind", "topic"),
    *("domain", "lang", "language", "model", "url", "name", "author", "date", "level", "license", "note", "comment"),
    *("reason", "rationale", "explanation", "critique", "feedback", "chosen", "rejected", "reference", "truth", "gold"),
    *REPLIES,
)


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
    def prompts(self) -> tuple[str, ...] | None:
        return (
            None if self.prompt in (None, "") else (self.prompt,) if isinstance(self.prompt, str) else (*self.prompt,)
        )

    @property
    def named(self) -> list[str]:
        return [name for name in (self.messages, *(self.prompts or ()), self.text, self.response, *self.pair) if name]


@dataclass(frozen=True)
class Sources:
    """Where a table's rows are taken from. A column of whole conversations counts as a response."""

    prompt: tuple[str, ...]
    responses: tuple[str, ...]
    system: str | None = None
    history: str | None = None
    tools: str | None = None
    options: str | None = None

    @property
    def names(self) -> list[str]:
        return [n for n in (self.system, self.history, *self.prompt, *self.responses, self.tools, self.options) if n]


def sources_of(part: Part, columns: Columns, wanted: Wanted) -> Sources:
    prompt, responses = _prompt_and_responses(part, columns, wanted)
    prompt, responses = (tuple(matching(part.names, name, part.where) for name in one) for one in (prompt, responses))
    found = Sources(prompt, responses)
    if not prompt and not any(holds_messages(part.first(name)) for name in found.responses):
        return found  # a bare text has no turns
    beside = {role: name for role, names in BESIDE.items() for name in _having(part, names) if name not in found.names}
    return replace(found, **{role: name for role, name in beside.items() if _fits(role, parsed(part.first(name)))})  # type: ignore[arg-type]


def _fits(role: str, cell: Any) -> bool:
    """A column may be named `tools` or `history`, and be about something else."""
    if role == "system" or (role == "history" and isinstance(cell, str)):
        return isinstance(cell, str)
    items = cell if isinstance(cell, list) else [cell]
    return all(isinstance(parsed(item), dict | list if role == "history" else dict) for item in items)


def _prompt_and_responses(part: Part, columns: Columns, wanted: Wanted) -> tuple[Sequence[str], Sequence[str]]:
    responses = columns.pair or [name for name in (columns.messages, columns.text, columns.response) if name]
    if columns.prompts is not None or columns.messages or columns.text:
        responses = responses or ([] if wanted == "prompts" else [first_of(part.names, (*OUTPUTS, *REPLIES))])
        return columns.prompts or (), responses

    def usual(taken: Sequence[str]) -> list[str]:
        parts = [name for name in _having(part, PROMPT_PARTS) if not has_all(taken, [name]) and _holds_text(part, name)]
        if has_all(parts, ["question"]):  # beside one, a query is as likely to be the answer
            parts = [name for name in parts if plain(name) != "query"]
        whole = [name for name in _having(part, ["prompt"]) if not has_all(taken, [name])]
        is_alpaca = has_all(part.names, ["instruction", "output"])
        if not whole or (is_alpaca and str(part.first("output")) in str(part.first("prompt"))):
            return parts  # some Alpaca tables have a `prompt` that holds the output too
        is_text = not holds_messages(part.first(whole[0]))
        return whole + [name for name in parts if plain(name) == "input" and wanted == "texts" and is_text]

    chats = [name for name in _having(part, CONVERSATIONS) if plain(name) in ALWAYS_MESSAGES or _holds_chat(part, name)]
    if responses:
        chats = [name for name in chats if not has_all(responses, [name])]
        is_whole = _holds_chat(part, responses[0]) and len(responses) == 1
        return usual(responses) or chats[:1] or ([] if is_whole else _obvious(part, responses)), responses
    if wanted == "prompts":
        prompt = usual([])
        if not chats and all(plain(name) in BACKGROUND for name in prompt):
            prompt += _having(part, ["text"])
        lone = [name for name in part.names if _holds_text(part, name) and not _words(name) & set(OTHER_WORDS)]
        return (prompt, []) if prompt else ([], chats[:1]) if chats else (_obvious(part, []) or _one(lone, part), [])

    replies = _having(part, (*OUTPUTS, *REPLIES))[:1]
    if chats and not (_having(part, INPUTS) and _having(part, OUTPUTS)):
        return [], chats[:1]
    is_reply = bool(replies) and (plain(replies[0]) in REPLIES or not _having(part, TEXTS))
    if (is_reply or (replies and _having(part, INPUTS))) and (prompt := usual(replies) or _obvious(part, replies)):
        return prompt, replies
    others = [name for name in part.names if _holds_chat(part, name)]
    if not (texts := _having(part, TEXTS) or (others if len(others) == 1 else [])):
        error = unknown("column", "text", part.names, f" in {part.where}")
        raise WorkbookError(f"{error} Name it with text=, or name two with prompt= and response=.")
    return [], texts[:1]


def as_format_1(part: Part, columns: Columns, wanted: Wanted) -> Sources:
    """What a run that stored no chat format took, and must take again to go on."""
    if wanted == "prompts":
        return Sources(columns.prompts or (first_of(part.names, ("prompt", "input", "text")),), ())
    if wanted == "pairs":
        return Sources(columns.prompts or (*_having(part, ["prompt"]),), columns.pair)
    if whole := columns.text or columns.messages:
        return Sources(columns.prompts or (), (whole,))
    pair = Sources(
        columns.prompts or (first_of(part.names, INPUTS),), (columns.response or first_of(part.names, OUTPUTS),)
    )
    if columns.named or has_all(part.names, pair.names):
        return pair
    return Sources((), (first_of(part.names, ("messages", *TEXTS)),))


def left_out(part: Part, sources: Sources, rows: Sequence[Sequence[Row]], is_named: bool) -> list[str]:
    """The columns that look like part of a row, but are in none. A text that `is_named` needs no response."""

    def is_missed(name: str) -> bool:
        filled = ((cell, sides) for cell, sides in zip(part.cells(name), rows, strict=True) if parsed(cell))
        return not all(_is_in(cell, sides) for cell, sides in itertools.islice(filled, 100))

    suspects = [name for name in part.names if _sounds_like_prompt(name) or _holds_chat(part, name)]
    if sources.prompt:
        suspects += _having(part, ["text", *"ABCDE"])  # a passage, and the options of a multiple choice
    elif len(sources.responses) == 2:
        suspects += _candidates(part, sources.names)
    elif not is_named and not _holds_chat(part, sources.responses[0]):
        are_prompts = plain(sources.responses[0]) == "prompt"
        suspects += part.names if are_prompts else _having(part, (*OUTPUTS, *REPLIES, "code"))
        suspects = [name for name in suspects if plain(name) != "split"]
    unused = [name for name in dict.fromkeys(suspects) if not has_all(sources.names, [name])]
    return [name for name in unused if (_holds_text(part, name, list | dict) or len(name) == 1) and is_missed(name)]


def _is_in(cell: Any, sides: Sequence[Row]) -> bool:
    """Whether the row has this cell's words; or the cell has the row's, as a text made from the other columns does."""
    text, first = " ".join(side.text for side in sides), sides[0]
    if holds_messages(cell) and isinstance(messages := parsed(cell), list):  # its last turn may be a reference answer
        return all(str(one.get("content", one.get("value"))) in text for one in map(parsed, messages[:-1]))
    own = [one["content"] for one in first.prompt] if first.is_chat else first.prompt.split("\n\n")
    return str(cell).strip() in text or (bool(first.prompt) and all(piece in str(cell) for piece in own))


def _obvious(part: Part, taken: Sequence[str]) -> list[str]:
    """The one other column that is named like a prompt, or else the one other that holds sentences."""
    candidates = _candidates(part, taken)
    candidates = [name for name in candidates if _sounds_like_prompt(name)] or candidates
    return candidates if len(candidates) == 1 else []


def _candidates(part: Part, taken: Sequence[str]) -> list[str]:
    def holds_sentences(name: str) -> bool:
        cells = [str(cell).strip() for cell in part.cells(name)[:100] if not is_missing(cell)]
        return 2 * sum(" " in cell or not cell.isascii() or cell.endswith((":", "?", "=")) for cell in cells) > len(
            cells
        )

    reserved = [*taken, *(name for names in BESIDE.values() for name in names)]
    free = [name for name in part.names if not has_all(reserved, [name]) and not _words(name) & set(OTHER_WORDS)]
    texts = [name for name in free if _holds_text(part, name) and not names_a_measure(name)]
    return [name for name in texts if _sounds_like_prompt(name) or holds_sentences(name)]


def _one(names: Sequence[str], part: Part) -> Sequence[str]:
    if len(names) != 1:
        raise WorkbookError(
            f"Which column of {part.where} holds the prompts? Name it with prompt=. It has: {', '.join(part.names)}."
        )
    return names


def _having(part: Part, usual: Sequence[str]) -> list[str]:
    """Those of the `usual` names that the table has, in that order and in its own spelling."""
    return [matching(part.names, name, part.where) for name in dict.fromkeys(usual) if has_all(part.names, [name])]


def _words(name: str) -> set[str]:
    return {form for word in plain(name.replace("-", " ")).split() for form in (word, word.removesuffix("s"))}


def _sounds_like_prompt(name: str) -> bool:
    return bool(_words(name) & set(PROMPT_WORDS)) and not _words(name) & set(OTHER_WORDS) and not names_a_measure(name)


def _holds_text(part: Part, name: str, or_else: Any = str) -> bool:
    first = part.first(name)
    is_a_number = isinstance(first, int | float) and plain(name) in (*INPUTS, *PROMPT_PARTS)  # as JSON may save "4"
    return isinstance(first, str | or_else) or holds_messages(first) or is_a_number


def _holds_chat(part: Part, name: str) -> bool:
    return holds_messages(part.first(name))
