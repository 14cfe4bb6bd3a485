"""A row of data, as plain text or as a conversation. However its messages were written, they come out in one form."""

import ast
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from course_lib.core.errors import WorkbookError

Message = dict[str, Any]  # "role" and "content", and perhaps "tool_calls", "weight": 0, or some of `EXTRAS`

REASONING_KEYS = ("reasoning_content", "thinking")
EXTRAS = (*REASONING_KEYS, "name", "tool_call_id")  # which templates read; any other key is ignored
WEIGHTS = ("weight", "loss", "loss_mask", "train")  # keys whose 0 or false marks a turn as context only
AGENT_ROLES = ("assistant", "agent", "model", "gpt", "bot", "chatgpt", "ai", "function_call")
OTHER_ROLES = {"human": "user", "prompter": "user", "observation": "tool", "function": "tool", "ipython": "tool"}
UNSEPARATED = re.compile(r"""\}\s+\{(?=['"]\w+['"]: )""")  # numpy prints an array of dicts with no commas
BEGINS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|from)['"]: ?['"](system|user|human)['"]""")
AGENT_CUE = "Assistant:"
SPEAKER = re.compile(r"^(Human|Assistant):", re.MULTILINE)
MAX_DEPTH = 50  # of lists and dicts in a cell


@dataclass(frozen=True)
class Row:
    """A prompt and a response: both strings, or both messages. Only the assistant's part of the response is trained."""

    prompt: Any
    response: Any = ""
    gap: str = ""  # between two strings: a space, or nothing
    lead: Sequence[Message] = ()  # before a prompt that is a string: a system turn, or earlier turns
    options: Mapping[str, Any] = field(default_factory=dict)  # of the chat template, such as `tools`
    columns: Mapping[str, Any] = field(default_factory=dict)  # the table's other cells, for a reward
    where: str = "A row"  # for error messages

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)

    @property
    def messages(self) -> list[Message]:
        return [*self.prompt, *self.response]

    @property
    def text(self) -> str:
        """Return the whole row as one string, as a reward that takes `texts` gets it."""
        if self.is_chat:
            return "".join(turn.text for turn in transcript(self.messages))
        return self.as_text().prompt + self.gap + self.response

    @property
    def key(self) -> str:
        """Return the prompt, or the text if there is none. Rows with one key belong on one side of a split."""
        if self.is_chat:
            return "".join(turn.text for turn in transcript(self.messages)[: -1 if self.response else None])
        return self.as_text().prompt or self.response

    def as_chat(self) -> "Row":
        """Return the row as messages. A text with no prompt stays as it is, unless it is a written-out dialogue."""
        if self.is_chat:
            return self
        if is_dialogue(self.prompt or self.response):
            prompt, response = self._dialogue()
        elif self.prompt:
            prompt = [{"role": "user", "content": self.prompt}]
            response = [{"role": "assistant", "content": self.response}] if self.response else []
        else:
            return self
        return replace(self, prompt=[*self.lead, *prompt], response=response, gap="", lead=())

    def _dialogue(self) -> tuple[list[Message], list[Message]]:
        """Return the turns of the prompt, and those of the response."""
        turns = _dialogue_turns(self.prompt or self.response)
        if not self.prompt:
            start = next((n for n, turn in enumerate(turns) if turn["role"] == "assistant"), len(turns))
            return turns[:start], turns[start:]
        begun = turns.pop()["content"] if turns[-1]["role"] == "assistant" else ""
        if begun and not self.response:
            raise WorkbookError(
                f"{self.where}: the prompt ends with the assistant's turn. Each reply is written whole, so remove it."
            )
        space = self.gap + self.prompt[len(self.prompt.rstrip()) :]
        reply = (begun + space + self.response).lstrip().removeprefix(AGENT_CUE)
        return turns, _dialogue_turns(AGENT_CUE + reply) if self.response else []

    def as_text(self) -> "Row":
        """Return the row with the turns before a string prompt written into that prompt."""
        if not self.lead:
            return self
        return replace(self, prompt="\n\n".join([*(one["content"] for one in self.lead), self.prompt]), lead=())


def is_dialogue(text: str) -> bool:
    """Return whether `text` is turns written out as "Human: ...\\n\\nAssistant: ...", perhaps after a system prompt."""
    return text.lstrip().startswith("Human:") or ("\n\nHuman:" in text and text.rstrip().endswith(f"\n\n{AGENT_CUE}"))


def _dialogue_turns(text: str) -> list[Message]:
    system, *parts = SPEAKER.split(text.lstrip())
    turns = [{"role": "system", "content": system.strip()}] if system.strip() else []
    spoken = zip(parts[::2], parts[1::2], strict=True)
    for speaker, run in itertools.groupby(spoken, key=lambda turn: turn[0]):  # templates need turns to alternate
        content = "\n\n".join(words.strip() for _, words in run).strip()
        turns.append({"role": "user" if speaker == "Human" else "assistant", "content": content})
    return turns


class Turn(NamedTuple):
    text: str
    is_agent: bool = False
    is_trained: bool = False


def transcript(messages: Sequence[Message]) -> list[Turn]:
    """Return the turns in the format for models with no chat template: "User: Hello\\nAssistant: Hi"."""
    turns: list[Turn] = []
    for message in messages:
        gap = "\n" if turns and turns[-1].is_agent else ""  # its EOS is no part of the text that a reward reads
        if message["role"] == "assistant":
            turns += [Turn(gap + AGENT_CUE), Turn(f" {message['content']}", True, is_trained(message))]
        else:
            turns.append(Turn(f"{gap}{message['role'].capitalize()}: {message['content']}\n"))
    return turns


def is_trained(message: Mapping[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def through_last_reply(messages: Sequence[Message]) -> list[Message]:
    """Return the messages without whatever follows the last turn that is trained on."""
    return list(messages[: max((n for n, message in enumerate(messages, 1) if is_trained(message)), default=0)])


def with_usual_roles(messages: Sequence[Message]) -> list[Message]:
    """Return copies that any template can read: the usual roles, both keys for reasoning, and each result's `name`."""
    copies = [{**message, "role": OTHER_ROLES.get(message["role"], message["role"])} for message in messages]
    unanswered: list[dict[str, Any]] = []
    for copy in copies:
        for key in copy.keys() & REASONING_KEYS:
            copy |= dict.fromkeys(REASONING_KEYS, copy[key])
        unanswered = list(copy.get("tool_calls") or unanswered)
        if copy["role"] == "tool" and unanswered:
            call = next((one for one in unanswered if one.get("id") == copy.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            copy.setdefault("name", call.get("function", call)["name"])
    return copies


def parsed(cell: Any) -> Any:
    """Return the list or dict that a string holds, as JSON or as pandas prints it. Any other cell stays as it is."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        try:
            value = ast.literal_eval(UNSEPARATED.sub("}, {", cell.strip()))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return cell
    return cell if is_too_deep(value) else value


def is_too_deep(cell: Any, room: int = MAX_DEPTH) -> bool:
    if not isinstance(cell, list | tuple | dict):
        return False
    return room == 0 or any(is_too_deep(one, room - 1) for one in (cell.values() if isinstance(cell, dict) else cell))


def strings_in(cell: Any) -> Iterator[str]:
    """Yield the strings in a cell, however they are nested."""
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, list | tuple | dict):
        for one in cell.values() if isinstance(cell, dict) else cell:
            yield from strings_in(one)


def holds_messages(cell: Any) -> bool:
    """Return whether a cell is meant as messages, even damaged ones. JSON that merely has a key "role" is not."""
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
    """Return a cell's messages, or its one message. Each has "role" and "content", or ShareGPT's "from" and "value"."""
    cell = parsed(cell)
    messages = [cell] if isinstance(cell, Mapping) else cell
    if not isinstance(messages, list | tuple) or not all(isinstance(parsed(one), Mapping) for one in messages):
        raise WorkbookError(f'{where} is not a list of messages, such as [{{"role": "user", "content": "Hello"}}].')
    return [_message(parsed(one), f"{where}: message {number}") for number, one in enumerate(messages, 1)]


def read_tools(cell: Any, where: str) -> list[dict[str, Any]]:
    """Return the tools as templates take them. ShareGPT gives each function's schema bare."""
    tools = parsed(cell)
    tools = [parsed(tool) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise WorkbookError(
            f"{where}: its tools are {cell!r:.60}, which is no list of JSON schemas. If they are something else, "
            "rename the column."
        )
    return [dict(tool) if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _message(given: Mapping[str, Any], where: str) -> Message:
    is_sharegpt = given.get("role") is None
    role, content = (given.get(key) for key in (("from", "value") if is_sharegpt else ("role", "content")))
    if not isinstance(role, str) or not ({"value", "content", "tool_calls"} & given.keys()):
        raise WorkbookError(f"{where} needs a role and a content, and is {given!r:.80}.")
    role = role.strip().lower()
    calls = given.get("tool_calls") or given.get("function_call")
    if role == "function_call":
        calls, content = content, None
    if role in AGENT_ROLES:
        role = "assistant"
    elif is_sharegpt:
        role = OTHER_ROLES.get(role, role)
    message: Message = {"role": role, "content": _content(content, role, where)}
    extras = {**given, "reasoning_content": given.get("reasoning_content") or given.get("reasoning")}
    message |= {key: extras[key] for key in EXTRAS if extras.get(key) and isinstance(extras[key], str)}
    if calls:
        message["tool_calls"] = _calls(calls, where)
    if role == "assistant" and not _read_weight(given, where):
        message["weight"] = 0
    return message


def _read_weight(message: Mapping[str, Any], where: str) -> bool:
    marks = {key: str(message[key]).lower().removesuffix(".0") for key in WEIGHTS if message.get(key) is not None}
    for key, mark in marks.items():
        if mark not in ("0", "1", "false", "true"):
            raise WorkbookError(f"{where} has the {key} {mark:.40}. A turn is trained on or not, so give 1 or 0.")
    return not {"0", "false"} & set(marks.values())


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
