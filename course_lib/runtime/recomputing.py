"""Gradient checkpointing, which trades a second forward pass for the memory of the activations."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


@contextmanager
def recomputing(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """Checkpoint these blocks: they keep no activations, and run again in the backward pass.

    The switch in `transformers` works only in training mode, which would also turn dropout on.
    """
    blocks = list(blocks)
    for block in blocks:
        block.forward = partial(_checkpointed, block, block.forward)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def _checkpointed(block: nn.Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    modes = {layer: layer.training for layer in block.modules()}  # for the adapters' dropout
    return checkpoint(
        partial(forward, **options),
        *arguments,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _in_modes(modes)),
    )


@contextmanager
def _in_modes(modes: dict[nn.Module, bool]) -> Iterator[None]:
    before = {layer: layer.training for layer in modes}
    for layer, mode in modes.items():
        layer.training = mode
    try:
        yield
    finally:
        for layer, mode in before.items():
            layer.training = mode
