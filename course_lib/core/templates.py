"""A model's own chat template, as tokens, with the assistant's marked as actions."""

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

Messages = Sequence[Mapping[str, Any]]
Marked = list[tuple[int, bool]]  # each token, and whether it is an action

tokenizing = threading.Lock()  # a tokenizer keeps its latest call's options in itself


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end an assistant's turn. The usual one is first."""
        return [self.tokenizer.eos_token_id]

    @cached_property
    def control_ids(self) -> frozenset[int]:
        """The tokens that begin and end turns, which are no part of anyone's text."""
        return frozenset(self.stop_ids)

    def prompt(self, messages: Messages, **options: Any) -> list[int]:
        """The tokens after which the assistant speaks next. `options`, such as `tools`, go to the template."""
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options).input_ids

    def marked(self, messages: Messages, n_prompt: int = 0, **options: Any) -> Marked:
        """Up to the end of the assistant's last turn. Its turns among the first `n_prompt` messages are no actions."""
        whole, start = self.tokenizer.apply_chat_template(messages, **options).input_ids, self.prompt(messages[:-1])
        return [(token, place >= len(start)) for place, token in enumerate(whole)]

    def written_out(self, text: str) -> Marked | None:
        """The tokens of a text that has been through the template already. None for any other."""
        return None
