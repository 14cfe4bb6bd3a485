"""Turning scored samples into data: the best ones to clone, or pairs to compare."""

import torch

from course_lib.core.chat import openings
from course_lib.core.episodes import Episodes, Pairs


def best_for_each_prompt(episodes: Episodes, share: float) -> Episodes:
    """Return the best `share` of each prompt's episodes. One filter for all would only keep the easy prompts."""
    ranked: dict[tuple[int, ...], list[int]] = {}
    prompts = openings(episodes, len(episodes))
    for row in episodes.returns.argsort(descending=True, stable=True).tolist():
        ranked.setdefault(tuple(prompts[row]), []).append(row)
    kept = []
    for rows in ranked.values():
        kept += rows[: max(1, round(share * len(rows)))]
    return episodes[kept]


def labelled_pairs(episodes: Episodes, seed: int) -> Pairs:
    """Pair rows 0 and 1, 2 and 3, and so on. The first is chosen with probability sigmoid(r₁ − r₂)."""
    first = torch.arange(0, len(episodes) - 1, 2)
    second = first + 1
    chance = (episodes.returns[first] - episodes.returns[second]).sigmoid()
    first_wins = torch.rand(len(first), generator=torch.Generator().manual_seed(seed)) < chance
    return Pairs(episodes[first.where(first_wins, second)], episodes[second.where(first_wins, first)])
