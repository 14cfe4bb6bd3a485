"""Run the frozen lower blocks once a step, for a policy, its reference, critic and reward model.

Below the lowest adapter these models have the same weights, and so the same hidden states.
"""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from course_lib.core.fast.packing import Packing, can_pack
from course_lib.core.layers import blocks_of


@dataclass
class SharedBlocks:
    """The lowest `count` blocks of some models, and their output for each row of tokens so far."""

    models: list[Any]
    count: int
    outputs: dict[tuple[int, ...], Float[Tensor, "time width"]] = field(default_factory=dict)

    def trunk_for(
        self, trunk: nn.Module, packing: Packing, tokens: Int[Tensor, "batch time"], lengths: Int[Tensor, "batch"]
    ) -> nn.Module:
        """Return a shallow copy of `trunk` whose shared blocks cache their output, or reuse it."""
        rows = [tuple(row[:n]) for row, n in zip(tokens.tolist(), lengths.tolist(), strict=True)]
        original = blocks_of(trunk)
        blocks: list[Any] = list(original)

        def run_and_cache(*inputs: Any, **options: Any) -> Float[Tensor, "1 packed width"]:
            output = original[self.count - 1](*inputs, **options)
            for row, places in zip(rows, packing.places, strict=True):
                states = output[0, places[: len(row)]]
                self.outputs[row] = states  # a reward model reads the last token
                self.outputs[row[:-1]] = states[:-1]  # a policy does not
            return output

        if all(row in self.outputs for row in rows):
            padded = pad_sequence([self.outputs[row] for row in rows], batch_first=True)
            cached = padded[packing.rows, packing.positions][None]
            blocks[: self.count] = [lambda *_, **__: cached] * self.count
        else:
            blocks[self.count - 1] = run_and_cache
        name = next(name for name, part in trunk.named_children() if part is original)
        patched = copy.copy(trunk)
        vars(patched)[name] = blocks
        return patched


_shared: ContextVar[SharedBlocks | None] = ContextVar("shared", default=None)


def shared_blocks(model: Any) -> SharedBlocks | None:
    """Return the blocks that `model` shares inside `sharing_blocks`, if it shares any."""
    shared = _shared.get()
    return shared if shared and model in shared.models else None


@contextmanager
def sharing_blocks(policy: Any, *others: Any) -> Iterator[None]:
    """Share frozen blocks among these models. The cache only grows, so enter this once a step."""
    alike = [other for other in others if other is not policy and type(other) is type(policy)]
    counts = {other: _count_shared(policy, other) for other in alike if can_pack(policy)}
    counts = {other: count for other, count in counts.items() if count}
    outer = _shared.set(SharedBlocks([policy, *counts], min(counts.values())) if counts else None)
    try:
        yield
    finally:
        _shared.reset(outer)


def _count_shared(policy: Any, other: Any) -> int:
    """Count the blocks, from the embeddings up, in which both have the same frozen weights."""

    def is_shared(parts: tuple[nn.Module, ...]) -> bool:
        pairs = itertools.zip_longest(*(part.parameters() for part in parts))
        return all(ours is theirs and not ours.requires_grad for ours, theirs in pairs)

    stacks = policy.stacks[0], other.stacks[0]
    embeddings = tuple(
        nn.ModuleList(part for part in stack.children() if type(part) is nn.Embedding) for stack in stacks
    )
    if policy.is_sharded or policy.dtype != other.dtype or not is_shared(embeddings):
        return 0
    pairs = zip(*map(blocks_of, stacks), strict=False)
    return len(list(itertools.takewhile(is_shared, pairs)))
