"""Turn rows into tokens and back, for training, rewards and `generate`. The assistant's tokens are the actions."""

import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from course_lib.core.episodes import Episodes, Tokens, build_episodes, unpadded
from course_lib.core.errors import WorkbookError
from course_lib.core.joining import encode_after
from course_lib.core.messages import (
    AGENT_CUE,
    Row,
    Turn,
    read_messages,
    read_tools,
    through_last_reply,
    transcript,
    with_usual_roles,
)
from course_lib.core.models import LanguageModel
from course_lib.core.templates import REASONING_KEYS, Marked, tokenizing

BAD_PROMPTS = 'prompts must be a list of strings, such as ["The film was"], or of conversations.'


class Prompt(list[int]):
    """A prompt's token ids with their `row`, so that a reward can read its other columns after shuffling."""

    def __init__(self, tokens: Tokens, row: Row) -> None:
        super().__init__(tokens)
        self.row = row


def as_read(model: LanguageModel, row: Row) -> Row:
    """Return the row with a string prompt as a user message or as plain text, by `model.string_prompt`."""
    return row.as_chat() if model.string_prompt == "user_turn" else row.as_text()


def marked_tokens(model: LanguageModel, rows: Sequence[Row]) -> list[Marked]:
    """Tokenize rows into (token, is_action) pairs, through the last response. A row with none gives its prompt."""
    read = [as_read(model, row) for row in rows]
    templated = [_tokenize_with_template(model, row) for row in read]
    special = model.tokenizer.convert_ids_to_tokens(list(model.template.control_ids)) if model.template else []
    typed = [row for i, row in enumerate(rows) if not row.is_chat and (read[i].is_chat or templated[i] is None)]
    misread = [row for row in typed if any(token in row.text for token in special)]
    if misread:
        warnings.warn(
            f"{misread[0].where} has a chat template's special tokens in it, which are spelled out as ordinary text. "
            "Give the messages themselves, or set as_chat=False and give just what apply_chat_template returns.",
            stacklevel=2,
        )
    rest = [row for row, tokens in zip(read, templated, strict=True) if tokens is None]
    tokenize_chats = _tokenize_bare_chats if model.chat_format == "bare" else _tokenize_plain_chats
    chats = iter(tokenize_chats(model, [row for row in rest if row.is_chat]))
    texts = iter(_tokenize_texts(model, [row for row in rest if not row.is_chat]))
    return [next(chats if read[i].is_chat else texts) if one is None else one for i, one in enumerate(templated)]


def prompt_tokens(model: LanguageModel, prompts: Sequence[Any]) -> list[Prompt]:
    """Tokenize prompts. Each is a string, a list of messages, a dict of `messages` and `tools`, or a `Row`."""
    if isinstance(prompts, str | Mapping):
        raise WorkbookError(BAD_PROMPTS)
    if all(isinstance(prompt, Prompt) for prompt in prompts):
        return list(prompts)
    rows = [_prompt_row(prompt, f"Prompt {index}") for index, prompt in enumerate(prompts)]
    marked = marked_tokens(model, rows)
    strings = [row.prompt for row in rows if row.prompt and not row.is_chat]
    formatted = (model.template.written_out(text) if model.template else AGENT_CUE in text for text in strings)
    if model.string_prompt == "unexpected" and not all(formatted):
        warnings.warn(
            "This model was trained on conversations, but a string is only text to go on from. For a reply, give "
            'messages: [[{"role": "user", "content": "Hello"}]].',
            stacklevel=2,
        )
    return [Prompt([token for token, _ in tokens], row) for tokens, row in zip(marked, rows, strict=True)]


def _prompt_row(prompt: Any, where: str) -> Row:
    if isinstance(prompt, Row):
        return replace(prompt, response=[] if prompt.is_chat else "", gap="")
    if isinstance(prompt, str):
        return Row(prompt, where=where)
    prompt = {"messages": prompt} if isinstance(prompt, list) else prompt
    if not (isinstance(prompt, Mapping) and "messages" in prompt):
        raise WorkbookError(BAD_PROMPTS)
    tools = {"tools": read_tools(prompt["tools"], where)} if prompt.get("tools") else {}
    options = {**(prompt.get("chat_template_kwargs") or {}), **tools}
    return Row(read_messages(prompt["messages"], where), [], options=options, where=where)


@contextmanager
def naming_row(row: Row) -> Iterator[None]:
    try:
        yield
    except WorkbookError as error:
        raise WorkbookError(f"{row.where}: {error}") from error


def _tokenize_with_template(model: LanguageModel, row: Row) -> Marked | None:
    """Tokenize a conversation, or a text already in the template's format. Return None for any other row."""
    template = model.template
    if template is None:
        return None
    with naming_row(row):
        if row.is_chat and row.response:
            return template.marked(with_usual_roles(through_last_reply(row.messages)), len(row.prompt), **row.options)
        if row.is_chat:
            tokens = template.whole(with_usual_roles(row.prompt), add_generation_prompt=True, **row.options)
            return [(token, False) for token in tokens]
        formatted = template.written_out(row.prompt or row.response)
    if formatted is None:
        return None
    if not row.prompt:
        return formatted if any(is_action for _, is_action in formatted) else None
    prompt = [(token, False) for token, _ in formatted]
    if not row.response:
        return prompt
    stop = template.stop_ids[0]
    text = row.response.rstrip().removesuffix(model.tokenizer.convert_ids_to_tokens(stop))
    return prompt + [(token, True) for token in [*encode_after(model, ["\n"], [text])[0], stop]]


def _tokenize_plain_chats(model: LanguageModel, rows: Sequence[Row]) -> list[Marked]:
    """Tokenize conversations as "User: Hello\\nAssistant: Hi", with EOS after each assistant turn."""
    conversations = []
    for row in rows:
        if model.chat_format != "format_1":  # such a stored policy ignores tools and reasoning
            check_plain(row)
        turns = transcript(through_last_reply(row.messages) if row.response else row.prompt)
        turns += [] if row.response else [Turn(AGENT_CUE, False)]
        if not model.is_causal:  # the encoder reads all but the last turn
            reply = [Turn(turns.pop().text[1:], True)] if row.response else []
            turns = [Turn("".join(turn.text for turn in turns), False), *reply]
        conversations.append(turns)
    first_turns = iter(model.encode_prompts([turns[0].text for turns in conversations]))
    later_turns = iter(model.encode([turn.text for turns in conversations for turn in turns[1:]]))
    marked: list[Marked] = []
    for row, turns in zip(rows, conversations, strict=True):
        n_prompt_turns = len(transcript(row.prompt)) if model.is_causal else 1
        marked.append([])
        for index, turn in enumerate(turns):
            tokens = next(later_turns if index else first_turns) + ([model.eos_id] if turn.is_agent else [])
            marked[-1] += [(token, turn.is_agent and index >= n_prompt_turns) for token in tokens]
    return marked


def _tokenize_bare_chats(model: LanguageModel, rows: Sequence[Row]) -> list[Marked]:
    conversations = [through_last_reply(row.messages) if row.response else row.prompt for row in rows]
    tokens = iter(model.encode([message["content"] for messages in conversations for message in messages]))
    marked = []
    for row, messages in zip(rows, conversations, strict=True):
        is_action = [message["role"] == "assistant" and i >= len(row.prompt) for i, message in enumerate(messages)]
        marked.append([(token, flag) for flag in is_action for token in next(tokens)])
    return marked


def between_turns(model: LanguageModel, action: Tokens, text: str, options: Mapping[str, Any]) -> list[int]:
    """Tokenize the observation `text` and the next generation prompt, after a stop token if `action` lacks one."""
    if model.template:
        return model.template.follow_up(text, action[-1] in model.template.stop_ids, **options)
    if model.chat_format == "bare":
        return model.encode([text])[0]
    reply = transcript([{"role": "assistant", "content": ""}, {"role": "user", "content": unforged(model, text)}])[-1]
    stop = [] if action[-1] == model.eos_id else [model.eos_id]
    return [*stop, *itertools.chain(*model.encode([reply.text, AGENT_CUE]))]


def unforged(model: LanguageModel, text: str) -> str:
    """Indent lines such as "Assistant: ...", which the plain format would read as a new turn."""
    return text if model.template else re.sub(r"\n(?=(User|Assistant|System|Tool):)", "\n ", text)


def turn_text(model: LanguageModel, action: Tokens) -> str:
    """Decode an assistant turn, without its stop token or the space after "Assistant:"."""
    (text,) = model.decode([action])
    return text if model.template else text.removeprefix(" ")


def check_plain(row: Row) -> None:
    """Refuse tools and warn of reasoning: without a chat template, neither can be written."""
    messages = row.messages if row.is_chat else []
    if row.options.get("tools") or any("tool_calls" in message for message in messages):
        raise WorkbookError(f"{row.where} has tools, which only a chat template can write. Use a model that has one.")
    if any(key in message for message in messages for key in REASONING_KEYS):
        warnings.warn("The User: format leaves out reasoning_content. To keep it, put it in content.", stacklevel=2)


def _tokenize_texts(model: LanguageModel, rows: Sequence[Row]) -> list[Marked]:
    if not model.is_causal and any(row.response for row in rows) and not any(row.prompt for row in rows):
        raise WorkbookError("An encoder-decoder needs rows of one prompt and one response. Name both columns.")
    for row in rows:
        check_plain(row)
    prompts = [row.prompt for row in rows]
    texts = [row.gap + row.response for row in rows]
    responses = encode_after(model, prompts, texts) if any(texts) else [[] for _ in rows]
    return [
        [(token, False) for token in prompt] + [(token, True) for token in [*response, model.eos_id] if text]
        for prompt, response, text in zip(model.encode_prompts(prompts), responses, texts, strict=True)
    ]


def turn_episodes(model: LanguageModel, rows: Sequence[Marked], max_tokens: int) -> Episodes:
    """Build episodes from marked rows. A text with no prompt uses its first token as one."""
    starts = [max(1, [is_action for _, is_action in row].index(True)) if len(row) > 1 else 0 for row in rows]
    prompts = [[token for token, _ in row[:start]] for row, start in zip(rows, starts, strict=True)]
    responses = [row[start:] for row, start in zip(rows, starts, strict=True)]
    return marked_episodes(model, prompts, responses, min(max_tokens, model.context))


def marked_episodes(
    model: LanguageModel, prompts: Sequence[Tokens], responses: Sequence[Marked], limit: int
) -> Episodes:
    """Build episodes whose responses may hold user or tool turns, which are masked out."""
    tokens = [[token for token, _ in response] for response in responses]
    episodes = build_episodes(prompts, tokens, model.eos_id, limit, model.stop_ids)
    kept = zip(responses, episodes.action_mask.sum(1).tolist(), strict=True)
    is_action = torch.tensor([flag for response, count in kept for _, flag in response[:count]])
    return replace(episodes, action_mask=episodes.at_positions(is_action))


def with_turn_rewards(
    episodes: Episodes, marked: Sequence[Marked], rewards: Sequence[Sequence[float]], rows: Sequence[Row]
) -> Episodes:
    """Put each turn's reward on its last action. Truncated turns add theirs to the last action kept."""
    action_rewards = []
    counts = episodes.action_mask.sum(1).tolist()
    for tokens, turn_rewards, row, n_kept in zip(marked, rewards, rows, counts, strict=True):
        lengths = [len(list(run)) for is_action, run in itertools.groupby(flag for _, flag in tokens) if is_action]
        if len(lengths) != len(turn_rewards):
            raise WorkbookError(
                f"{row.where}: two of the assistant's turns run together. Join them, and their rewards."
            )
        last_actions = torch.tensor(lengths).cumsum(0).clamp(max=n_kept) - 1
        action_rewards.append(torch.zeros(n_kept).index_add(0, last_actions, torch.tensor(turn_rewards).float()))
    return replace(episodes, rewards=episodes.at_positions(torch.cat(action_rewards)))


def shown(model: LanguageModel, episodes: Episodes, count: int = 3) -> list[str]:
    """Decode the first `count` episodes, special tokens included, with the actions between ⟦ and ⟧."""
    examples = []
    for tokens, mask in zip(unpadded(episodes[:count]), episodes.action_mask[:count].tolist(), strict=True):
        example = previous = ""
        end = 0
        for is_action, run in itertools.groupby([False, *mask][: len(tokens)]):
            end += len(list(run))
            with tokenizing:  # decode from the start: a piece decoded alone may lose its leading space
                text = model.tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False).rstrip("\ufffd")
            piece = text[len(previous) :]
            example += f"⟦{piece}⟧" if is_action else piece
            previous = text
        examples.append(example)
    return examples


def whole_texts(model: LanguageModel, episodes: Episodes) -> list[str]:
    return model.decode(unpadded(episodes))


def prompt_texts(model: LanguageModel, episodes: Episodes) -> list[str]:
    return model.decode(openings(episodes, len(episodes)))


def continuations(model: LanguageModel, episodes: Episodes) -> list[str]:
    """Decode the responses. They are cut from the whole texts, because decoded alone they may lose a space."""
    if not model.is_causal:  # the decoder starts a new text
        return model.decode(episodes.responses)
    texts = zip(whole_texts(model, episodes), prompt_texts(model, episodes), strict=True)
    return [whole[len(prompt) :] for whole, prompt in texts]


def openings(episodes: Episodes, count: int = 8) -> list[list[int]]:
    """Return the prompt tokens of the first `count` episodes."""
    rows = zip(episodes.tokens[:count].tolist(), episodes.prompt_lengths[:count].tolist(), strict=True)
    return [tokens[:length] for tokens, length in rows]
