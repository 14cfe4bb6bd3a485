"""From the cells of a table to `Row`s: a prompt and a response, as text or as messages."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from course_lib.core.errors import WorkbookError
from course_lib.core.joining import space_between
from course_lib.core.messages import Message, Row, holds_messages, is_dialogue, parsed, read_messages, read_tools
from course_lib.data.cells import Table, is_missing, plain
from course_lib.data.columns import CONVERSATIONS

BESIDE_PROMPT = ("system", "system prompt", "system message", "history", "tools", "functions", "chat template kwargs")


def read_rows(table: Table, prompt: list[str], responses: list[str], chat_column: str | None) -> Iterator[list[Row]]:
    """Yield, for each row of the table, a `Row` for each response; or one of the prompt alone, if there is none."""
    used = [*prompt, *responses]
    beside = {plain(name): name for name in table.having(*BESIDE_PROMPT) if name not in used}
    chats = [name for name in used if plain(name) in ("messages", "conversations", plain(chat_column or ""))]
    for index in range(len(table)):
        where = table.place(index)
        cells = {name: table.columns[name][index] for name in used}
        extras = {key: table.columns[name][index] for key, name in beside.items()}
        for name in prompt:
            match parsed(cells[name]):
                case {"messages": list() as messages, **request}:  # as OpenAI's preference rows have it
                    cells[name] = messages
                    extras["tools"] = request.get("tools") or extras.get("tools")
        contents = {name: _content(cell, name in chats, name, where) for name, cell in cells.items()}
        asked = _joined([contents[name] for name in prompt], where)
        replies = [contents[name] for name in responses] or [""]

        is_plain = all(isinstance(one, str) for one in (asked, *replies))
        lead, options = _lead_and_options(extras if prompt or not is_plain else {}, where)  # a bare text has no turns
        if is_plain and not asked and len(replies) == 2 and is_dialogue(replies[0]):
            shared = "".join(os.path.commonprefix(replies).rpartition("\nAssistant:")[:2])  # noqa: RUF071
            yield [Row(shared, reply.removeprefix(shared), where=where) for reply in replies]
        elif is_plain:
            yield [Row(asked, reply, space_between(asked, reply), lead, options, where=where) for reply in replies]
        elif responses:
            yield [Row(*side, options=options, where=where) for side in _conversations(lead, asked, replies)]
        else:
            ((given, later),) = _conversations(lead, asked, replies)
            yield [Row(_without_reply(given + later, prompt[0], where), [], options=options, where=where)]


def _content(cell: Any, is_chat: bool, name: str, where: str) -> Any:
    """Return a cell as a string, or as messages."""
    if is_missing(cell) or cell == []:
        return ""
    if is_chat or holds_messages(cell):
        return read_messages(cell, where)
    if not isinstance(cell, str | int | float):  # a number stands for a text, as in JSON it may
        raise WorkbookError(f"{where}: {name!r} is {cell!r:.60}, which is neither text nor messages.")
    return str(cell)


def _joined(parts: list[Any], where: str) -> Any:
    """Join the parts of a prompt, such as an instruction and its input."""
    parts = [part for part in parts if part]
    if len(parts) > 1 and not all(isinstance(part, str) for part in parts):
        raise WorkbookError(f"{where} has several prompts, and one is a conversation. Name one column with prompt=.")
    return parts[0] if len(parts) == 1 else "\n\n".join(dict.fromkeys(parts))


def _without_reply(messages: list[Message], column: str, where: str) -> list[Message]:
    """Return a conversation without its last reply, which the model is to write."""
    end = max((n for n, message in enumerate(messages, 1) if message["role"] != "assistant"), default=0)
    if end < len(messages) and plain(column) not in CONVERSATIONS:
        raise WorkbookError(f"{where}: the prompt ends with the assistant's turn. Remove that turn.")
    return messages[:end]


def _lead_and_options(cells: Mapping[str, Any], where: str) -> tuple[list[Message], dict[str, Any]]:
    """Return the turns before the prompt, and the template's options."""
    cells = {key: cell for key, cell in cells.items() if not is_missing(cell)}
    system = [{"role": "system", "content": cell} for key, cell in cells.items() if key.startswith("system")]
    history = parsed(cells.get("history", []))
    if isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")  # Alpaca's history is pairs of a question and a reply
        history = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
    options = parsed(cells.get("chat template kwargs", {}))
    if not isinstance(options, Mapping):
        raise WorkbookError(f"{where}: chat_template_kwargs is {options!r:.60}, which is no dict.")
    tools = read_tools(cells.get("tools", cells.get("functions", [])), where)
    lead = read_messages(system[:1], where) + read_messages(history, f"The history in {where}")
    return lead, {**options, "tools": tools} if tools else dict(options)


def _conversations(lead: list[Message], prompt: Any, responses: list[Any]) -> list[tuple[list[Message], list[Message]]]:
    """Return each response's conversation, cut in two before the first turn that is trained on."""
    wholes = []
    for response in responses:
        whole = _whole(prompt, response)
        system = [message for message in whole[:1] if message["role"] == "system"]
        own_lead = [message for message in lead if not (system and message["role"] == "system")]
        wholes.append(system + own_lead + whole[len(system) :])

    if len(wholes) == 2:  # what both sides share is not compared
        differences = (n for n, (a, b) in enumerate(zip(*wholes, strict=False)) if a != b)
        n_given = next(differences, min(map(len, wholes)) - 1)
    else:  # nor is the assistant imitated within a prompt, but for a last turn, which the response goes on with
        n_given = len(own_lead) + (0 if isinstance(prompt, str) else len(prompt[:-1]))
    sides = []
    for whole in wholes:
        start = next((n for n, one in enumerate(whole) if n >= n_given and one["role"] == "assistant"), len(whole))
        sides.append((whole[:start], whole[start:]))
    return sides


def _whole(prompt: Any, response: Any) -> list[Message]:
    """Return both as one conversation. The response may repeat the prompt, or finish a reply that the prompt began."""
    asked = [{"role": "user", "content": prompt}] if prompt and isinstance(prompt, str) else list(prompt)
    replies = [{"role": "assistant", "content": response}] if response and isinstance(response, str) else list(response)
    if not asked or not replies:
        return asked + replies
    if isinstance(prompt, str):
        repeats = replies[0]["role"] != "assistant" and any(prompt.strip() in one["content"] for one in replies)
    else:
        repeats = asked in (replies[: len(asked)], replies[1 : len(asked) + 1])  # perhaps behind a system turn
    if repeats:
        return replies
    if asked[-1]["role"] == replies[0]["role"] == "assistant":
        begun, rest = asked.pop()["content"], replies[0]["content"]
        replies[0] = {**replies[0], "content": begun + space_between(begun, rest) + rest}
    return asked + replies
