"""A row of data, as plain text or as a conversation. However its messages were written, they come out in one form."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from course_lib.core.errors import WorkbookError

Message = dict[str, Any]  # "role" and "content", and perhaps "tool_calls" or some of `EXTRAS`

EXTRAS = ("reasoning_content", "thinking", "name", "tool_call_id")  # which templates read; any other key is ignored
AGENT_ROLES = ("assistant", "agent", "model", "gpt", "bot", "chatgpt", "ai", "function_call")
OTHER_ROLES = {"human": "user", "prompter": "user", "observation": "tool", "function": "tool", "ipython": "tool"}
UNSEPARATED = re.compile(r"""\}\s+\{(?=['"]\w+['"]: )""")  # numpy prints an array of dicts with no commas
BEGINS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|from)['"]: ?['"](system|user|human)['"]""")
AGENT_CUE = "Assistant:"


@dataclass(frozen=True)
class Row:
    """Both sides are strings, or both are messages. Only the response is acted: in messages, the assistant's turns."""

    prompt: Any
    response: Any = ""
    gap: str = ""  # between two strings: a space, or nothing
    lead: Sequence[Message] = ()  # before a prompt that is a string: a system turn, or earlier turns
    options: Mapping[str, Any] = field(default_factory=dict)  # of the chat template, such as `tools`
    columns: Mapping[str, Any] = field(default_factory=dict)  # the table's other cells, for a reward
    where: str = "A row"  # for messages

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)

    @property
    def messages(self) -> list[Message]:
        return [*self.prompt, *self.response]

    @property
    def text(self) -> str:
        """All of it, as a function of texts reads it."""
        if self.is_chat:
            return "".join(turn.text for turn in transcript(self.messages))
        return self.as_text().prompt + self.gap + self.response

    @property
    def key(self) -> str:
        """Rows with one key belong on one side of a split: they have one prompt, or else are one text."""
        if self.is_chat:
            return "".join(turn.text for turn in transcript(self.messages)[: -1 if self.response else None])
        return self.as_text().prompt or self.response

    def as_chat(self) -> "Row":
        """A text with no prompt is nobody's turn, and stays as it is."""
        if self.is_chat or not self.prompt:
            return self
        response = [{"role": "assistant", "content": self.response}] if self.response else []
        prompt = [*self.lead, {"role": "user", "content": self.prompt}]
        return replace(self, prompt=prompt, response=response, gap="", lead=())

    def as_text(self) -> "Row":
        if not self.lead:
            return self
        return replace(self, prompt="\n\n".join([*(one["content"] for one in self.lead), self.prompt]), lead=())


class Turn(NamedTuple):
    text: str
    is_agent: bool


def transcript(messages: Sequence[Message]) -> list[Turn]:
    """In the format for models with no chat template: "User: Hello\\nAssistant: Hi"."""
    turns: list[Turn] = []
    for message in messages:
        gap = "\n" * bool(turns and turns[-1].is_agent)  # its EOS is no part of the text that a reward reads
        if message["role"] == "assistant":
            turns += [Turn(gap + AGENT_CUE, False), Turn(f" {message['content']}", True)]
        else:
            turns.append(Turn(f"{gap}{message['role'].capitalize()}: {message['content']}\n", False))
    return turns


def through_last_reply(messages: Sequence[Message]) -> list[Message]:
    """Without whatever follows the assistant's last turn."""
    return list(messages[: max((n for n, one in enumerate(messages, 1) if one["role"] == "assistant"), default=0)])


def with_usual_roles(messages: Sequence[Message]) -> list[Message]:
    return [{**message, "role": OTHER_ROLES.get(message["role"], message["role"])} for message in messages]


def parsed(cell: Any) -> Any:
    """A list or dict that a CSV file holds as JSON, or as pandas prints it. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(UNSEPARATED.sub("}, {", cell.strip()))
    return cell


def holds_messages(cell: Any) -> bool:
    """A response that is JSON with a key named "role" does not. Messages that are damaged do, and will be refused."""
    value = parsed(cell)
    first = parsed(value[0]) if isinstance(value, list | tuple) and value else value
    if not isinstance(first, Mapping):
        return isinstance(cell, str) and bool(BEGINS_AS_MESSAGES.match(cell))
    role = str(first.get("role") or first.get("from")).strip().lower()
    is_usual = role in ("system", "developer", "user", "tool", *AGENT_ROLES, *OTHER_ROLES)
    return (is_usual or not isinstance(cell, str)) and any(
        set(keys) <= first.keys() for keys in (("role", "content"), ("role", "tool_calls"), ("from", "value"))
    )


def read_messages(cell: Any, where: str) -> list[Message]:
    """`cell` is a list of {"role", "content"} or of ShareGPT's {"from", "value"}, one such message, or that as text."""
    cell = parsed(cell)
    messages = [cell] if isinstance(cell, Mapping) else cell
    if not isinstance(messages, list | tuple) or not all(isinstance(parsed(one), Mapping) for one in messages):
        raise WorkbookError(f'{where} is not a list of messages, such as [{{"role": "user", "content": "Hello"}}].')
    return [_message(parsed(one), f"{where}: message {number}") for number, one in enumerate(messages, 1)]


def read_tools(cell: Any, where: str) -> list[dict[str, Any]]:
    """As templates take them. ShareGPT gives each function's schema bare."""
    tools = parsed(cell)
    tools = [parsed(tool) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise WorkbookError(f"{where}: its tools are {cell!r:.60}, which is no list of JSON schemas.")
    return [dict(tool) if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _message(given: Mapping[str, Any], where: str) -> Message:
    is_sharegpt = given.get("role") is None
    role, content = (given.get(key) for key in (("from", "value") if is_sharegpt else ("role", "content")))
    if not isinstance(role, str) or not ({"value", "content", "tool_calls"} & given.keys()):
        raise WorkbookError(f"{where} needs a role and a content, and is {given!r:.80}.")
    role, calls = role.strip().lower(), given.get("tool_calls") or given.get("function_call")
    if role == "function_call":
        calls, content = content, None
    role = "assistant" if role in AGENT_ROLES else OTHER_ROLES.get(role, role) if is_sharegpt else role
    message = {"role": role, "content": _content(content, role, where)}
    message |= {key: given[key] for key in EXTRAS if given.get(key) and isinstance(given[key], str)}
    return message | ({"tool_calls": _calls(calls, where)} if calls else {})


def _content(content: Any, role: str, where: str) -> str:
    if isinstance(content, str | int | float | None):
        return "" if content is None else str(content)
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if all(isinstance(text, str) for text in texts):
        return "".join(texts)  # type: ignore[arg-type]
    if OTHER_ROLES.get(role, role) == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    raise WorkbookError(f"{where} has a part that is not text, such as an image: {content!r:.80}. Remove it.")


def _calls(cell: Any, where: str) -> list[dict[str, Any]]:
    calls, cell = [], parsed(cell)
    for call in map(parsed, cell if isinstance(cell, list) else [cell]):
        function = (call.get("function") or call) if isinstance(call, Mapping) else None
        arguments = parsed(function.get("arguments") or {}) if isinstance(function, Mapping) else None
        if not (isinstance(function, Mapping) and function.get("name") and isinstance(arguments, Mapping)):
            raise WorkbookError(f"{where} has a tool call without a name and JSON arguments: {call!r:.80}.")
        named = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        calls.append(named | ({"id": call["id"]} if call.get("id") else {}))
    return calls
