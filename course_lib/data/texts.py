"""The one reading of a user's table: as prompts, as texts to learn from, or as pairs; with an account of every row."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from course_lib.core.errors import WorkbookError
from course_lib.core.joining import space_between
from course_lib.core.messages import (
    Message,
    Row,
    holds_messages,
    parsed,
    read_messages,
    read_tools,
    through_last_reply,
)
from course_lib.data.arrays import array_pairs
from course_lib.data.cells import has_all, is_missing, parse_numbers, plain
from course_lib.data.columns import Columns, Sources, Wanted, as_format_1, left_out, sources_of
from course_lib.data.examples import read_examples
from course_lib.data.tables import Part, name_of, read_parts

HELD_OUT_SPLITS = ("test", "val", "dev", "eval", "held", "hold")  # how their names begin


@dataclass(frozen=True)
class Texts:
    rows: list[Row]  # of a pair, the chosen side
    ratings: list[float] | None = None
    dropped: dict[str, list[str]] = field(default_factory=dict)  # for each reason, the rows
    columns: tuple[str, ...] = ()  # that the text was taken from
    rejected: list[Row] | None = None
    remarks: dict[str, str] = field(default_factory=dict)  # for the report

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Sequence[int]) -> "Texts":
        def some(values: Any) -> Any:
            return values and [values[row] for row in rows]

        return replace(self, rows=some(self.rows), ratings=some(self.ratings), rejected=some(self.rejected))

    @property
    def whole(self) -> list[str]:
        return [row.text for row in self.rows]

    @property
    def sides(self) -> list[list[Row]]:
        return [self.rows, *([self.rejected] if self.rejected else [])]

    def with_options(self, **options: Any) -> "Texts":
        """Of the chat template, for every row."""
        rows, *rejected = ([replace(row, options={**options, **row.options}) for row in side] for side in self.sides)
        return replace(self, rows=rows, rejected=next(iter(rejected), None))


def read_texts(
    source: Any,
    columns: Columns,
    rating: str | None = None,
    drop_unrated: bool = False,
    *,
    wanted: Wanted = "texts",
    for_reward: bool = False,
    is_format_1: bool = False,
) -> Texts:
    """A row with nothing to learn from is dropped and listed. A missing rating is an error, unless `drop_unrated`.

    `for_reward` keeps each row's other cells. `is_format_1` reads as the runs that stored no chat format did.
    """
    if array_pairs(source) and rating is None and wanted == "texts":
        pairs = read_examples(source)
        return Texts([Row(one.input, one.output, _gap(one.input, one.output, is_format_1)) for one in pairs])
    kept, ratings, dropped, used, remarks = [], [], defaultdict(list), [], dict[str, str]()
    for part in read_parts(source, [*columns.named, *([rating] if rating else [])]):
        sources = (as_format_1 if is_format_1 else sources_of)(part, columns, wanted)
        rows = list(_rows(part, sources, columns, wanted, is_format_1))
        used += sources.names
        remarks |= _remarks(part, sources, [" ".join(side.text for side in sides) for sides in rows[:100]])
        numbers = parse_numbers(part.cells(rating), rating, part.place) if rating else [0.0] * len(rows)
        records = part.records() if for_reward else [{}] * len(rows)
        for index, (sides, number, record) in enumerate(zip(rows, numbers, records, strict=True)):
            if flaw := _flaw(sides, wanted, is_format_1):
                dropped[flaw].append(part.place(index))
            elif number is not None:
                others = {name: cell for name, cell in record.items() if name not in ("prompt", "completion")}
                kept.append([replace(side, columns=others) for side in sides] if others else sides)
                ratings.append(number)
            elif drop_unrated:
                dropped["no rating"].append(part.place(index))
            else:
                raise WorkbookError(f"{part.place(index)}: {rating!r} is missing. Fill it in, or set drop_unrated.")
    if not kept:
        nothing = {"texts": "is nothing to learn from", "prompts": "are no prompts", "pairs": "is nothing to compare"}
        raise WorkbookError(f"There {nothing[wanted]} in {name_of(source)}: every row has {' or '.join(dropped)}.")
    chosen, rejected = [sides[0] for sides in kept], [sides[1] for sides in kept] if wanted == "pairs" else None
    return Texts(chosen, ratings if rating else None, dict(dropped), tuple(dict.fromkeys(used)), rejected, remarks)


def _rows(part: Part, sources: Sources, columns: Columns, wanted: Wanted, is_format_1: bool) -> Iterator[list[Row]]:
    """For each row of the table, a `Row` for each response; or one, of the prompt alone."""
    cells = {name: part.cells(name) for name in sources.names}
    chats = {name for name in cells if name == columns.messages or plain(name) == "messages"}
    chats |= {name for name in cells if holds_messages(part.first(name)) and not is_format_1}

    def read(name: str, index: int) -> Any:
        cell, where = cells[name][index], part.place(index)
        if is_missing(cell):
            return ""
        if name in chats and (name in sources.responses[:1] or len(cells) == 1 or not isinstance(parsed(cell), str)):
            return read_messages(cell, where)
        if not isinstance(cell, str | int | float):  # a number stands for a text, as in JSON it may
            raise WorkbookError(f"{where}: {name!r} is {cell!r:.60}, which is neither text nor messages.")
        return str(cell)

    for index in range(len(part.table)):
        where = part.place(index)
        beside = {role: cells[name][index] for role, name in vars(sources).items() if isinstance(name, str)}
        lead, options = _beside({role: cell for role, cell in beside.items() if not is_missing(cell)}, where)
        prompt = _joined([read(name, index) for name in sources.prompt], where)
        responses = [read(name, index) for name in sources.responses] or [""]
        if all(isinstance(one, str) for one in (prompt, *responses)):
            yield [Row(prompt, one, _gap(prompt, one, is_format_1), lead, options, where=where) for one in responses]
            continue
        sides = _conversations(lead, prompt, responses)
        if wanted == "prompts":  # a conversation's last reply is what the model is to write
            whole = [*sides[0][0], *sides[0][1]]
            sides = [(whole[: max((n for n, one in enumerate(whole, 1) if one["role"] != "assistant"), default=0)], [])]
        if is_format_1:
            sides = [(asked, through_last_reply(replies)) for asked, replies in sides]
        yield [Row(*side, options=options, where=where) for side in sides]


def _gap(prompt: str, response: str, is_format_1: bool) -> str:
    """A word's token carries the space before it, so the space between the two will belong to the response."""
    if not prompt or not response:
        return ""
    return (
        " " * (not prompt[-1].isspace() and not response[0].isspace())
        if is_format_1
        else space_between(prompt, response)
    )


def _joined(parts: list[Any], where: str) -> Any:
    """Such as an instruction and its input. A sentence that another part quotes is not repeated."""
    parts = [part for part in parts if part]
    if len(parts) > 1 and not all(isinstance(part, str) for part in parts):
        raise WorkbookError(f"{where} has several prompts, and one is a conversation. Name one column with prompt=.")
    if len(parts) == 1:
        return parts[0]
    quoted = [part for part in parts if len(part) > 20 and any(part in other != part for other in parts)]
    return "\n\n".join(dict.fromkeys(part for part in parts if part not in quoted))


def _beside(cells: Mapping[str, Any], where: str) -> tuple[list[Message], dict[str, Any]]:
    """The turns before the prompt, and the template's options. Alpaca's history is pairs of a question and a reply."""
    lead = read_messages({"role": "system", "content": cells["system"]}, where) if "system" in cells else []
    history, options = parsed(cells.get("history", [])), parsed(cells.get("options", {}))
    if isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
    elif isinstance(history, str):
        history = {"role": "user", "content": history}
    if not isinstance(options, Mapping):
        raise WorkbookError(f"{where}: chat_template_kwargs is {options!r:.60}, which is no dict.")
    tools = read_tools(cells.get("tools", []), where)
    return lead + read_messages(history, f"The history in {where}"), {**options, **({"tools": tools} if tools else {})}


def _conversations(lead: list[Message], prompt: Any, responses: list[Any]) -> list[tuple[list[Message], list[Message]]]:
    """The prompt and the response of each side. A response may be a whole conversation, which repeats the prompt."""
    asked = [{"role": "user", "content": prompt}] if prompt and isinstance(prompt, str) else list(prompt)
    wholes = []
    for response in responses:
        replies = (
            [{"role": "assistant", "content": response}] if response and isinstance(response, str) else [*response]
        )
        quotes_it = isinstance(prompt, str) and any(
            prompt.strip() in one["content"] for one in replies if one["role"] != "assistant"
        )
        whole = replies if quotes_it or replies[: len(asked)] == asked else asked + replies
        has_system = bool(whole) and whole[0]["role"] == "system"
        own_lead = [one for one in lead if not (has_system and one["role"] == "system")]
        wholes.append(whole[:has_system] + own_lead + whole[has_system:])

    n_given = len(own_lead) + (len(asked) if not isinstance(prompt, str) else 0)
    if len(wholes) == 2:  # what both sides share is not compared
        n_given = next((n for n, (a, b) in enumerate(zip(*wholes, strict=False)) if a != b), min(map(len, wholes)) - 1)
    starts = [
        next((n for n, one in enumerate(w) if n >= n_given and one["role"] == "assistant"), len(w)) for w in wholes
    ]
    return [(whole[:start], whole[start:]) for whole, start in zip(wholes, starts, strict=True)]


def _flaw(sides: list[Row], wanted: Wanted, is_format_1: bool) -> str | None:
    """Why a row is dropped, if it is."""
    if not all(side.prompt if wanted == "prompts" else side.response for side in sides):
        return "no text"
    replies = [one for side in sides if side.is_chat for one in side.response if one["role"] == "assistant"]
    if not is_format_1 and any(is_missing(one["content"]) and "tool_calls" not in one for one in replies):
        return "an empty turn"
    if wanted == "pairs" and (sides[0].prompt, sides[0].response) == (sides[1].prompt, sides[1].response):
        return "two equal texts"
    return None


def _remarks(part: Part, sources: Sources, first_texts: list[str]) -> dict[str, str]:
    """What the user may not have meant."""
    remarks = {}
    if missed := left_out(part, sources, first_texts):
        remarks["columns left out"] = (
            f"{', '.join(missed)}, which may be part of the prompt. To have texts joined, list them: prompt=[...]."
        )
    if has_all(part.names, ["split"]):
        counts = Counter(map(str, part.cells("split")))
        if len(counts) > 1 and any(name.lower().startswith(HELD_OUT_SPLITS) for name in counts):
            remarks["split"] = (
                f"every row is used, whatever its split ({', '.join(f'{n} {name}' for name, n in counts.items())}). To "
                'hold some out, give data=table.filter(lambda row: row["split"] == "train") and the rest as eval_data, '
                "where table = course_lib.load_table(...)."
            )
    return remarks
