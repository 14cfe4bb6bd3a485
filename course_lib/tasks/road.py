"""A straight road: the smallest task on which mistakes compound, after Ross and Bagnell (2010).

The state is the lane, and an action steers left, straight on or right. Each step outside the middle lane costs 1.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

N_LANES, MIDDLE = 7, 3
Driver = Float[Tensor, "lanes actions"]  # the probability of each action in each lane

NEXT_LANE = (torch.arange(N_LANES)[:, None] + torch.tensor([-1, 0, 1])).clamp(0, N_LANES - 1)
ADVICE = 1 + (MIDDLE - torch.arange(N_LANES)).sign()  # toward the middle
EXPERT: Driver = F.one_hot(ADVICE).float()


def cloned(labels: Sequence[tuple[int, int]], error: float) -> Driver:
    """Return a driver that takes each lane's commonest label, or the commonest of all, but for mistakes at random."""
    counts = torch.zeros(N_LANES, 3).index_put_(tuple(torch.tensor(labels).T), torch.tensor(1.0), accumulate=True)
    choice = torch.where(counts.any(1), counts.argmax(1), counts.sum(0).argmax())
    return torch.where(F.one_hot(choice, 3).bool(), 1 - error, error / 2)


def drive(
    driver: Driver, horizon: int, generator: torch.Generator, start: int = MIDDLE
) -> tuple[list[int], list[int], list[int]]:
    """Return the lane before each step, the action taken there, and the expert's advice there."""
    in_each_lane = torch.multinomial(driver, horizon, replacement=True, generator=generator).T.tolist()
    lanes, actions, next_lane = [start], [], NEXT_LANE.tolist()
    for choices in in_each_lane:
        actions.append(choices[lanes[-1]])
        lanes.append(next_lane[lanes[-1]][actions[-1]])
    return lanes[:-1], actions, ADVICE[lanes[:-1]].tolist()


def expected_cost(driver: Driver, horizon: int) -> float:
    """Return the exact mean number of steps that end outside the middle lane."""
    moves = torch.zeros(N_LANES, N_LANES).scatter_add_(1, NEXT_LANE, driver)
    chance, cost = torch.eye(N_LANES)[MIDDLE], 0.0
    for _ in range(horizon):
        chance = chance @ moves
        cost += 1 - float(chance[MIDDLE])
    return cost
