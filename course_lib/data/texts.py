"""Reading a user's table as prompts, as texts to learn from, or as pairs; with an account of every row."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from course_lib.core.errors import WorkbookError
from course_lib.core.messages import Message, Row, holds_messages, parsed, read_messages, strings_in
from course_lib.data.cells import Table, has_all, is_missing, parse_numbers, plain
from course_lib.data.columns import Columns, Wanted, ask, find_layout, left_out
from course_lib.data.rows import BESIDE_PROMPT, read_rows
from course_lib.data.tables import name_of, read_tables


@dataclass(frozen=True)
class Texts:
    rows: list[Row]  # of a pair, the chosen side
    ratings: list[float] | None = None
    dropped: dict[str, list[str]] = field(default_factory=dict)  # for each reason, the places of the rows
    columns: tuple[str, ...] = ()  # that the text was taken from
    rejected: list[Row] | None = None
    turn_rewards: list[list[float]] | None = None  # one for each of the agent's turns; `ratings` has their sums

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Sequence[int]) -> "Texts":
        def pick(values: Any) -> Any:
            return values and [values[index] for index in indices]

        fields = ("rows", "ratings", "rejected", "turn_rewards")
        return replace(self, **{name: pick(getattr(self, name)) for name in fields})

    @property
    def whole(self) -> list[str]:
        return [row.text for row in self.rows]

    @property
    def sides(self) -> list[list[Row]]:
        return [self.rows, self.rejected] if self.rejected else [self.rows]

    def with_options(self, **options: Any) -> "Texts":
        """Return these rows with more options for the chat template. A row's own options win."""

        def updated(rows: list[Row]) -> list[Row]:
            return [replace(row, options={**options, **row.options}) for row in rows]

        return replace(self, rows=updated(self.rows), rejected=self.rejected and updated(self.rejected))


def read_texts(
    source: Any,
    columns: Columns,
    rating: str | None = None,
    drop_unrated: bool = False,
    *,
    wanted: Wanted = "texts",
    for_reward: bool = False,
    verbatim: Sequence[str] = (),
) -> Texts:
    """Return the rows of one split. Those with nothing to learn from are left out, and listed in `dropped`.

    A missing rating is an error, unless `drop_unrated`. `for_reward` keeps each row's other cells, among which those
    of the `verbatim` columns do not become numbers or lists.
    """
    rating_columns = [rating] if rating else []
    tables, other_splits = read_tables(source, [*columns.named, *rating_columns])
    dropped = defaultdict(list, {"another split": other_splits} if other_splits else {})
    kept, ratings, used = [], [], []
    for table in tables:
        prompt, responses = find_layout(table, columns, wanted)
        rows = list(read_rows(table, prompt, responses, columns.messages))
        has_turns = bool(prompt) or any(sides[0].is_chat for sides in rows)
        beside = table.having(*BESIDE_PROMPT) if has_turns else []
        if columns.prompts is None:
            others = left_out(table, prompt, responses, has_turns or any(one[0].as_chat().prompt for one in rows))
            others = [name for name in others if not has_all([*beside, *rating_columns, *verbatim], [name])]
            if lost := [name for name in others if not all(map(partial(_repeats, name), table.cells(name), rows))]:
                fix = f"prompt={[*prompt, *lost]}, or leave them out with prompt={prompt}"
                fix = fix if prompt or wanted == "pairs" else "prompt= and response=, text= or messages="
                raise ask(table, f"would be read from {', '.join(prompt + responses)}, without {', '.join(lost)}", fix)
        used += [*prompt, *responses, *beside]

        numbers = _ratings(table, rating) if rating else [0.0] * len(table)
        records = table.records(verbatim) if for_reward else [{}] * len(table)
        is_cloning = wanted == "texts" and has_turns and not rating and not for_reward
        marked_bad = _marked_bad(table, prompt + responses) if is_cloning else set()
        for index, (sides, number, record) in enumerate(zip(rows, numbers, records, strict=True)):
            flaw = "a false label" if index in marked_bad else _flaw(sides, wanted, isinstance(number, list))
            if flaw is None and number is None and not drop_unrated:
                raise WorkbookError(f"{table.place(index)}: {rating!r} is missing. Fill it in, or set drop_unrated.")
            if flaw or number is None:
                dropped[flaw or "no rating"].append(table.place(index))
                continue
            cells = {name: cell for name, cell in record.items() if name not in ("prompt", "completion")}
            kept.append([replace(side, columns=cells) for side in sides] if cells else sides)
            ratings.append(number)
    if not kept:
        nothing = {"texts": "is nothing to learn from", "prompts": "are no prompts", "pairs": "is nothing to compare"}
        raise WorkbookError(f"There {nothing[wanted]} in {name_of(source)}: every row has {' or '.join(dropped)}.")

    chosen = [sides[0] for sides in kept]
    rejected = [sides[1] for sides in kept] if wanted == "pairs" else None
    turn_rewards = None
    if any(isinstance(one, list) for one in ratings):
        turn_rewards = [_for_each_turn(row, one, str(rating)) for row, one in zip(chosen, ratings, strict=True)]
        ratings = list(map(sum, turn_rewards))
    return Texts(chosen, ratings if rating else None, dict(dropped), tuple(dict.fromkeys(used)), rejected, turn_rewards)


def _repeats(column: str, cell: Any, sides: list[Row]) -> bool:
    """Return whether the row has the cell's text, or the cell is the row written out. Then nothing is lost with it."""
    row, text = sides[0], " ".join(side.text for side in sides)
    if holds_messages(cell):
        messages = read_messages(cell, row.where)
        return all(one["content"].strip() in text for one in messages[:-1] or messages)  # the last may be a reference
    if is_missing(cell) or parsed(cell) == []:
        return True
    if not row.prompt:  # a summary may be quoted from its text, and is still the other half
        return False
    parts = [one["content"] for one in row.prompt] if row.is_chat else row.prompt.split("\n\n")
    is_written_out = plain(column) in ("text", "prompt") and all(part in str(cell) for part in parts)
    return is_written_out or all(piece.strip() in text for piece in list(strings_in(parsed(cell))) or [str(cell)])


def _flaw(sides: list[Row], wanted: Wanted, has_turn_rewards: bool) -> str | None:
    """Return why a row is left out, or None if it is kept."""
    if not all(side.prompt if wanted == "prompts" else side.response for side in sides):
        return "no text"
    if wanted == "pairs" and (sides[0].prompt, sides[0].response) == (sides[1].prompt, sides[1].response):
        return "two equal texts"
    for chat in [side.as_chat() for side in sides if wanted != "prompts" and side.as_chat().is_chat]:
        if not _trained_turns(chat):
            return "no turn to train on"
        is_empty = any(is_missing(one["content"]) and "tool_calls" not in one for one in _trained_turns(chat))
        if is_empty and not has_turn_rewards:  # in a game, to say nothing is a move, and has its reward
            return "an empty turn"
    return None


def _trained_turns(chat: Row) -> list[Message]:
    return [message for message in chat.response if message["role"] == "assistant" and message.get("weight") != 0]


def _marked_bad(table: Table, used: list[str]) -> set[int]:
    """Return the rows whose reply is marked as a bad one, as in KTO's data. Among classes 0, 1 and 2, 0 is no mark."""
    bad = set()
    for name in set(table.having("label", "kto tag")) - set(used):
        marks = ["" if is_missing(cell) else str(cell).strip().lower().removesuffix(".0") for cell in table.cells(name)]
        false = ("false", "0") if set(marks) <= {"", "0", "1", "true", "false"} else ("false",)
        bad |= {index for index, mark in enumerate(marks) if mark in false}
    return bad


def _ratings(table: Table, column: str) -> list[Any]:
    """Return a number for each row, or a list of them; None for an empty cell."""
    cells = table.cells(column)
    lists = list(map(_as_list, cells))
    scalars = [cell if turns is None else None for cell, turns in zip(cells, lists, strict=True)]
    ratings: list[Any] = parse_numbers(scalars, column, table.place)
    for index, turns in enumerate(lists):
        if turns:
            places = [f"{table.place(index)}, turn {turn}" for turn in range(1, len(turns) + 1)]
            numbers = parse_numbers(turns, column, places.__getitem__)
            ratings[index] = None if None in numbers else numbers
    return ratings


def _as_list(cell: Any) -> list[Any] | None:
    """Return a cell's list, if it has one. In a CSV file that is JSON, or as numpy prints an array, with no commas."""
    if isinstance(cell, str) and cell.strip().startswith("[") and cell.strip().endswith("]"):
        return cell.strip()[1:-1].replace(",", " ").split()
    return list(cell) if isinstance(cell, list | tuple) else None


def _for_each_turn(row: Row, rewards: Any, column: str) -> list[float]:
    rewards = rewards if isinstance(rewards, list) else [rewards]
    n_turns = len(_trained_turns(row)) if row.is_chat else 1
    if len(rewards) != n_turns:
        raise WorkbookError(
            f"{row.where}: {column!r} has {len(rewards)} rewards, and the assistant has {n_turns} turns to train on."
        )
    return rewards
