"""Turning scored samples into data: the best ones to clone, or pairs to compare."""

import torch

from course_lib.core.chat import openings
from course_lib.core.episodes import Episodes, Pairs


def best_for_each_prompt(episodes: Episodes, share: float) -> Episodes:
    """At least one of each prompt's. Across prompts, a filter would keep the easy prompts, not the good responses."""
    ranked: dict[tuple[int, ...], list[int]] = {}
    prompts = openings(episodes, len(episodes))
    for row in episodes.returns.argsort(descending=True, stable=True).tolist():
        ranked.setdefault(tuple(prompts[row]), []).append(row)
    return episodes[[row for rows in ranked.values() for row in rows[: max(1, round(share * len(rows)))]]]


def labelled_pairs(episodes: Episodes, seed: int) -> Pairs:
    """Rows 0 and 1, 2 and 3, and so on. The first of two is chosen with probability sigmoid(r₁ − r₂)."""
    first = torch.arange(0, len(episodes) - 1, 2)
    chance = (episodes.returns[first] - episodes.returns[first + 1]).sigmoid()
    first_wins = torch.rand(len(first), generator=torch.Generator().manual_seed(seed)) < chance
    return Pairs(episodes[first + ~first_wins], episodes[first + first_wins])
