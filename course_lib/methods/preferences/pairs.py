"""Comparisons: for each prompt, the response that was preferred and the one that was not."""

from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from course_lib.core.episodes import Episodes


@dataclass(frozen=True)
class Pairs:
    """The training loop splits these as it does episodes, and a pair always stays together."""

    chosen: Episodes
    rejected: Episodes

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, rows: Tensor | slice | list[int]) -> "Pairs":
        return Pairs(self.chosen[rows], self.rejected[rows])

    def to(self, device: torch.device | str) -> "Pairs":
        return Pairs(self.chosen.to(device), self.rejected.to(device))

    def distinct(self) -> "Pairs | None":
        """Without those whose sides are the same tokens, as two texts may be once they are cut. None if all are."""
        sides = (zip(side.tokens.tolist(), side.lengths.tolist(), strict=True) for side in (self.chosen, self.rejected))
        rows = [row for row, ((a, m), (b, n)) in enumerate(zip(*sides, strict=True)) if a[:m] != b[:n]]
        return self[rows] if rows else None

    @property
    def lengths(self) -> Int[Tensor, "batch"]:
        return self.chosen.lengths.maximum(self.rejected.lengths)

    @property
    def n_actions(self) -> int:
        """What the loss is averaged over: one choice for each pair."""
        return len(self)
