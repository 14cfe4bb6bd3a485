"""Below the lowest adapter, a policy, its reference, its critic and its reward model are one. Those blocks read an
episode once a step, for them all.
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

from course_lib.core.fast.layers import blocks_of
from course_lib.core.fast.packing import Packing, can_pack


@dataclass
class SharedBlocks:
    models: list[Any]
    count: int
    outputs: dict[tuple[int, ...], Float[Tensor, "time width"]] = field(default_factory=dict)  # by the tokens read

    def trunk_for(
        self, trunk: nn.Module, packing: Packing, tokens: Int[Tensor, "batch time"], lengths: Int[Tensor, "batch"]
    ) -> nn.Module:
        """A shallow copy, whose lower blocks note what they make of these rows, or answer from their notes."""
        rows = [tuple(row[:length]) for row, length in zip(tokens.tolist(), lengths.tolist(), strict=True)]
        blocks: list[Any] = list(original := blocks_of(trunk))

        def noting(*inputs: Any, **options: Any) -> Float[Tensor, "1 packed width"]:
            output = original[self.count - 1](*inputs, **options)
            for row, places in zip(rows, packing.places, strict=True):
                self.outputs[row] = states = output[0, places[: len(row)]]
                self.outputs[row[:-1]] = states[:-1]  # a reward model reads the last token, and a policy does not
            return output

        if all(row in self.outputs for row in rows):
            padded = pad_sequence([self.outputs[row] for row in rows], batch_first=True)
            known = padded[packing.sources // tokens.shape[1], packing.positions][None]
            blocks[: self.count] = [lambda *_, **__: known] * self.count
        else:
            blocks[self.count - 1] = noting
        stand_in = copy.copy(trunk)
        vars(stand_in)[next(name for name, part in trunk.named_children() if part is original)] = blocks
        return stand_in


_shared: ContextVar[SharedBlocks | None] = ContextVar("shared", default=None)


def shared_blocks(model: Any) -> SharedBlocks | None:
    return shared if (shared := _shared.get()) and model in shared.models else None


@contextmanager
def sharing_blocks(policy: Any, *others: Any) -> Iterator[None]:
    """What is noted is dropped at the end, so the block should be one step."""
    alike = [other for other in others if other is not policy and type(other) is type(policy) and can_pack(policy)]
    counts = {other: count for other in alike if (count := _count_shared(policy, other))}
    outer = _shared.set(SharedBlocks([policy, *counts], min(counts.values())) if counts else None)
    try:
        yield
    finally:
        _shared.reset(outer)


def _count_shared(policy: Any, reference: Any) -> int:
    """Of the blocks from the bottom up, those made of the very same frozen weights, as the embeddings must be too."""

    def is_shared(parts: tuple[nn.Module, nn.Module]) -> bool:
        pairs = itertools.zip_longest(*(part.parameters() for part in parts))
        return all(own is other and not own.requires_grad for own, other in pairs)

    stacks = policy.stacks[0], reference.stacks[0]
    embeddings = [nn.ModuleList(part for part in stack.children() if type(part) is nn.Embedding) for stack in stacks]
    if policy.is_sharded or policy.dtype != reference.dtype or not is_shared((embeddings[0], embeddings[1])):
        return 0
    pairs = list(zip(*map(blocks_of, stacks), strict=False))[:-1]  # the last block computes only the states wanted
    return len(list(itertools.takewhile(is_shared, pairs)))
