"""A user's table as texts to learn from, with their ratings, and an account of every row."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from course_lib.core.chat import Turn, conversation_turns
from course_lib.core.errors import WorkbookError
from course_lib.data.arrays import array_pairs
from course_lib.data.cells import first_of, has_all, is_missing, parse_numbers
from course_lib.data.examples import INPUTS, OUTPUTS, read_examples
from course_lib.data.tables import Part, name_of, read_parts


@dataclass(frozen=True)
class Columns:
    """Where a row's text is: in `text`, in `prompt` and `response`, or in `messages`. With none named, any of these."""

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    messages: str | None = None

    def __post_init__(self) -> None:
        if (self.text and self.response) or (self.messages and len(self.named) > 1):
            raise WorkbookError("Name one of these: text; prompt and response; or messages.")

    @property
    def named(self) -> list[str]:
        return [name for name in (self.messages, self.prompt, self.text, self.response) if name]

    def found_in(self, names: Sequence[str]) -> "Columns":
        pair = Columns(None, self.prompt or first_of(names, INPUTS), self.response or first_of(names, OUTPUTS))
        if self.text or self.messages:
            return self
        if self.named or has_all(names, pair.named):
            return pair
        if has_all(names, ["messages"]):
            return Columns(messages="messages")
        return Columns(first_of(names, ("text", "caption", "story", "review", "prompt")))


@dataclass(frozen=True)
class Texts:
    rows: list[list[Turn]]
    ratings: list[float] | None = None
    dropped: dict[str, list[str]] = field(default_factory=dict)  # for each reason, the rows
    columns: tuple[str, ...] = ()  # that the text was taken from

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Sequence[int]) -> "Texts":
        ratings = None if self.ratings is None else [self.ratings[row] for row in rows]
        return replace(self, rows=[self.rows[row] for row in rows], ratings=ratings)

    @property
    def whole(self) -> list[str]:
        return ["".join(turn.text for turn in row) for row in self.rows]


def read_texts(source: Any, columns: Columns, rating: str | None = None, drop_unrated: bool = False) -> Texts:
    """A row with nothing to imitate is dropped and listed. A missing rating is an error, unless `drop_unrated`."""
    if array_pairs(source) and rating is None:
        return Texts([prompt_and_response(example.input, example.output) for example in read_examples(source)])
    rows, ratings, dropped, used = [], [], defaultdict(list), []
    for part in read_parts(source, [*columns.named, *([rating] if rating else [])]):
        found = columns.found_in(part.table.column_names)
        used += found.named
        numbers = parse_numbers(part.cells(rating), rating, part.place) if rating else [0.0] * len(part.table)
        for index, (turns, number) in enumerate(zip(_turns(part, found), numbers, strict=True)):
            if not turns:
                dropped["no text"].append(part.place(index))
            elif number is not None:
                rows.append(turns)
                ratings.append(number)
            elif drop_unrated:
                dropped["no rating"].append(part.place(index))
            else:
                raise WorkbookError(f"{part.place(index)}: {rating!r} is missing. Fill it in, or set drop_unrated.")
    if not rows:
        raise WorkbookError(
            f"There is nothing to learn from in {name_of(source)}: every row has {' or '.join(dropped)}."
        )
    return Texts(rows, ratings if rating else None, dict(dropped), tuple(dict.fromkeys(used)))


def prompt_and_response(prompt: str, response: str) -> list[Turn]:
    """A word's token carries the space before it, so the space between the two belongs to the response."""
    needs_space = bool(prompt) and not prompt[-1].isspace() and not response[0].isspace()
    return [Turn(prompt, False), Turn(" " * needs_space + response, True)]


def text_cells(part: Part, column: str) -> list[str]:
    """An empty cell is "". A number that stands for a text, as in JSON it may, is written out."""
    cells = part.cells(column)
    for index, cell in enumerate(cells):
        if not isinstance(cell, str | int | float | None):
            raise WorkbookError(f"{part.place(index)}: {column!r} is {cell!r:.60}, which is not text.")
    return ["" if is_missing(cell) else str(cell) for cell in cells]


def _turns(part: Part, columns: Columns) -> list[list[Turn]]:
    """Each row's turns, up to the agent's last."""
    if columns.messages:
        cells = enumerate(part.cells(columns.messages))
        rows = [[] if is_missing(cell) else conversation_turns(cell, part.place(index)) for index, cell in cells]
        return [row[: max((i + 1 for i, turn in enumerate(row) if turn.is_agent), default=0)] for row in rows]
    texts = text_cells(part, columns.named[-1])
    if columns.prompt is None:
        return [[Turn(text, True)] if text else [] for text in texts]
    pairs = zip(text_cells(part, columns.prompt), texts, strict=True)
    return [prompt_and_response(prompt, text) if text else [] for prompt, text in pairs]
