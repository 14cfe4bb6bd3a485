"""From the cells of a table to `Row`s: a prompt and a response, as text or as messages."""

from collections.abc import Iterator, Mapping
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
from course_lib.data.cells import is_missing, plain
from course_lib.data.columns import ALWAYS_MESSAGES, CONVERSATIONS, Columns, Sources, Wanted
from course_lib.data.tables import Part


def rows_of(part: Part, sources: Sources, columns: Columns, wanted: Wanted, is_format_1: bool) -> Iterator[list[Row]]:
    """For each row of the table, a `Row` for each response; or one, of the prompt alone."""
    cells = {name: part.cells(name) for name in sources.names}
    chats = {name for name in cells if name == columns.messages or plain(name) in ALWAYS_MESSAGES}

    def read(name: str, index: int) -> Any:
        cell, where = cells[name][index], part.place(index)
        if is_missing(cell) or cell == []:
            return ""
        if name in chats or (holds_messages(cell) and not is_format_1):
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
            yield [
                Row(prompt, one, gap_between(prompt, one, is_format_1), lead, options, where=where) for one in responses
            ]
            continue
        sides = _conversations(lead, prompt, responses)
        if wanted == "prompts":
            whole = [*sides[0][0], *sides[0][1]]
            asked = whole[: max((n for n, one in enumerate(whole, 1) if one["role"] != "assistant"), default=0)]
            if asked != whole and sources.prompt and plain(sources.prompt[0]) not in CONVERSATIONS:
                raise WorkbookError(
                    f"{where}: the prompt ends with the assistant's turn. Each reply is written whole, so remove it."
                )
            sides = [(asked, [])]  # a conversation's last reply is what the model is to write
        if is_format_1:
            sides = [(asked, through_last_reply(replies)) for asked, replies in sides]
        yield [Row(*side, options=options, where=where) for side in sides]


def gap_between(prompt: str, response: str, is_format_1: bool) -> str:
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
    """The prompt and the response of each side."""
    wholes = []
    for whole in (_whole(prompt, response) for response in responses):
        has_system = bool(whole) and whole[0]["role"] == "system"
        own_lead = [one for one in lead if not (has_system and one["role"] == "system")]
        wholes.append(whole[:has_system] + own_lead + whole[has_system:])

    # The assistant's turns within a prompt are not imitated, but for a last one, which the response goes on with.
    earlier = [] if isinstance(prompt, str) else prompt[:-1]
    n_given = len(own_lead) + len(earlier)
    if len(wholes) == 2:  # what both sides share is not compared
        n_given = next((n for n, (a, b) in enumerate(zip(*wholes, strict=False)) if a != b), min(map(len, wholes)) - 1)
    starts = [
        next((n for n, one in enumerate(w) if n >= n_given and one["role"] == "assistant"), len(w)) for w in wholes
    ]
    return [(whole[:start], whole[start:]) for whole, start in zip(wholes, starts, strict=True)]


def _whole(prompt: Any, response: Any) -> list[Message]:
    """A response may be a whole conversation, which repeats the prompt; or finish a reply that the prompt began."""
    asked, replies = (
        [{"role": role, "content": one}] if one and isinstance(one, str) else list(one)
        for role, one in (("user", prompt), ("assistant", response))
    )
    if isinstance(prompt, str):
        is_whole = bool(replies) and replies[0]["role"] != "assistant"
        is_whole = not prompt or (is_whole and any(prompt.strip() in one["content"] for one in replies))
    else:
        is_whole = asked in (replies[: len(asked)], replies[1 : len(asked) + 1])  # perhaps behind a system turn
    if is_whole:
        return replies
    if replies and asked[-1]["role"] == replies[0]["role"] == "assistant":
        begun, rest = asked.pop()["content"], replies[0]["content"]
        replies[0] = {**replies[0], "content": begun + space_between(begun, rest) + rest}
    return asked + replies
