"""The heads that read values off a language model's hidden states."""

import copy
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from course_lib.core.devices import autocast
from course_lib.core.heads import Standardise
from course_lib.core.shortcuts import TakenAndTotal, vocabulary_product


class DenseQ(nn.Module):
    """A row of weights for every token, as in the paper: any Q can be learned, but only for tokens seen often."""

    dtype = torch.float32  # of the product that gives every token's Q

    def __init__(self, vocab: int, width: int) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(width, 2 * width), nn.Linear(2 * width, vocab)
        nn.init.zeros_(self.outer.weight)  # so that a token which the data never shows has no random advantage
        nn.init.zeros_(self.outer.bias)

    def forward(self, state: Float[Tensor, "n width"], tokens: Int[Tensor, "n k"] | None) -> Float[Tensor, "n k"]:
        features = self.inner(state).relu()
        if tokens is None:
            with autocast(state.device, self.dtype):
                return vocabulary_product(features, self.outer.weight, self.outer.bias).float()
        rows = F.embedding(tokens, self.outer.weight)
        return (rows @ features[:, :, None])[..., 0] + self.outer.bias[tokens]


class FactoredQ(nn.Module):
    """Q(s, a) = b(s) + f(s)·g(embedding(a)). What it learns about "great" carries over to "superb"."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.b_and_f = perceptron(width, 2 * rank, 1 + rank)
        self.g = nn.Linear(width, rank)

    def forward(self, state: Float[Tensor, "n width"], embeddings: Float[Tensor, "*n k width"]) -> Float[Tensor, "n k"]:
        b_and_f = self.b_and_f(state)
        b, f = b_and_f[:, :1], b_and_f[:, 1:]
        g = self.g(embeddings) / f.shape[1] ** 0.5
        return b + (f @ g.T if g.ndim == 2 else (g @ f[:, :, None])[..., 0])


class ValueHeads(nn.Module):
    """V, one or two Q heads, and a slowly moving target copy of each Q head."""

    def __init__(self, vocab: int, width: int, kind: Literal["dense", "factored"], n_q_heads: int, rank: int) -> None:
        super().__init__()
        self.kind, self.rank = kind, rank
        # The heads work in standard units. A few features of a pretrained model are a hundred times larger than the
        # rest, and rewards come in any size: without this, no one learning rate would do.
        self.state_scale, self.embedding_scale = Standardise(width), Standardise(width)
        self.value_scale = Standardise(1)
        self.v_head = perceptron(width, 2 * (width if kind == "dense" else rank), 1)
        self.q_heads = nn.ModuleList(
            DenseQ(vocab, width) if kind == "dense" else FactoredQ(width, rank) for _ in range(n_q_heads)
        )
        self.target_heads = copy.deepcopy(self.q_heads).requires_grad_(False)

    def value(self, hidden: Float[Tensor, "n width"]) -> Float[Tensor, "n"]:
        return self.value_scale.undo(self.v_head(self.state_scale(hidden)))[:, 0]

    def q(
        self,
        hidden: Float[Tensor, "n width"],
        embeddings: Float[Tensor, "vocab width"],
        tokens: Int[Tensor, "n k"] | None = None,
    ) -> Float[Tensor, "heads n k"]:
        """Each Q head's value of these tokens, or of every token."""
        return self._apply_each(self.q_heads, hidden, embeddings, tokens)

    def q_and_soft_maximum(
        self,
        hidden: Float[Tensor, "n width"],
        embeddings: Float[Tensor, "vocab width"],
        actions: Int[Tensor, "n"],
        mask_illegal: Callable[[Tensor], Tensor],
    ) -> tuple[Float[Tensor, "heads n"], Float[Tensor, "heads n"]]:
        """Each Q head's value of the action, and log Σ exp Q over every legal token."""
        state, units = self.state_scale(hidden), self.value_scale
        every = self.embedding_scale(embeddings.detach()) if self.kind == "factored" else None
        both = [TakenAndTotal.apply(mask_illegal(head(state, every)), actions, units.std) for head in self.q_heads]
        q, soft_maximum = (units.mean + torch.stack(column) for column in zip(*both, strict=True))
        return q, soft_maximum

    @torch.no_grad()
    def target_q(
        self,
        hidden: Float[Tensor, "n width"],
        embeddings: Float[Tensor, "vocab width"],
        tokens: Int[Tensor, "n k"] | None = None,
    ) -> Float[Tensor, "n k"]:
        """Q̄: the lower of the target heads' values, since a high expectile would feed on their errors."""
        return self._apply_each(self.target_heads, hidden, embeddings, tokens).amin(0)

    @torch.no_grad()
    def move_targets(self, alpha: float) -> None:
        for target, weight in zip(self.target_heads.parameters(), self.q_heads.parameters(), strict=True):
            # Sharded alike, each process moves its own slice. DeepSpeed keeps that in `ds_tensor`.
            getattr(target, "ds_tensor", target).lerp_(getattr(weight, "ds_tensor", weight), alpha)

    @torch.no_grad()
    def calibrate(
        self, hidden: Float[Tensor, "n width"], embeddings: Float[Tensor, "vocab width"], returns: Float[Tensor, "m"]
    ) -> None:
        self.state_scale.calibrate(hidden)
        self.embedding_scale.calibrate(embeddings)
        self.value_scale.calibrate(returns[:, None])

    def _apply_each(self, heads: nn.ModuleList, hidden: Tensor, embeddings: Tensor, tokens: Tensor | None) -> Tensor:
        state, actions = self.state_scale(hidden), tokens
        if self.kind == "factored":
            actions = self.embedding_scale(embeddings.detach() if tokens is None else embeddings.detach()[tokens])
        return self.value_scale.undo(torch.stack([head(state, actions) for head in heads]))


def perceptron(inputs: int, inner: int, outputs: int) -> nn.Sequential:
    """Two layers, whose output starts at zero."""
    last = nn.Linear(inner, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, inner), nn.ReLU(), last)
