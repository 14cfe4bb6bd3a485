"""A batch of prompts that a model has read, and can go on from one token at a time, with a key-value cache."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, EncoderDecoderCache

from course_lib.core.episodes import Tokens
from course_lib.core.fast.caches import key_value_cache
from course_lib.core.fast.layers import computing_only


class Reader(Protocol):
    hidden: Float[Tensor, "rows width"]  # the state from which each row's next token is chosen

    def advance(self, tokens: Int[Tensor, "rows"]) -> None:
        """Append a token to each row."""

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        """Go on with these rows only. One that is named twice becomes two."""


class CausalReader:
    def __init__(self, model: Any, prompts: Sequence[Tokens]) -> None:
        distinct, rows = _distinct(prompts, "left", model.device)
        self.model, self.mask, self.cache = model, distinct >= 0, key_value_cache(model.network.config)
        last = torch.arange(1, len(distinct) + 1, device=model.device) * distinct.shape[1] - 1
        with computing_only(model, self.mask.flatten().nonzero()[:, 0], last, distinct.numel()):
            self.hidden = model.hidden(distinct.clamp(min=0), self.mask, self.cache)[:, -1]
        self.keep(rows)

    def advance(self, tokens: Int[Tensor, "rows"]) -> None:
        self.mask = torch.cat([self.mask, self.mask.new_ones(len(tokens), 1)], dim=1)
        self.hidden = self.model.hidden(tokens[:, None], self.mask, self.cache)[:, 0]

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        self.hidden, self.mask = self.hidden[rows], self.mask[rows]
        self.cache.batch_select_indices(rows)


class Seq2SeqReader:
    def __init__(self, model: Any, prompts: Sequence[Tokens]) -> None:
        distinct, rows = _distinct(prompts, "right", model.device)
        self.model, self.mask, self.cache = model, distinct >= 0, EncoderDecoderCache(DynamicCache(), DynamicCache())
        self.memory = model.encoded(distinct.clamp(min=0), self.mask)
        self.advance(torch.full_like(distinct[:, 0], model.start_id))
        self.keep(rows)

    def advance(self, tokens: Int[Tensor, "rows"]) -> None:
        self.hidden = self.model.decoded(tokens[:, None], self.memory, self.mask, self.cache)[:, 0]

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        self.hidden, self.mask, self.memory = self.hidden[rows], self.mask[rows], self.memory[rows]
        self.cache.batch_select_indices(rows)


def _distinct(
    prompts: Sequence[Tokens], side: str, device: torch.device
) -> tuple[Int[Tensor, "distinct time"], Int[Tensor, "rows"]]:
    """A prompt that several rows share is read once. These are the prompts, padded with −1, and each row's."""
    rows = [torch.tensor(prompt) for prompt in prompts]
    distinct, index = pad_sequence(rows, True, -1, side).unique(dim=0, return_inverse=True)
    return distinct.to(device), index.to(device)
