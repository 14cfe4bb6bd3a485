"""ILQL in plain PyTorch: a solution to the project. Its rollout is PPO's."""

import copy
from collections.abc import Iterator
from itertools import islice

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from course_lib.classroom.projects.given import Batch, Mask, PerAction, PerState, QCritic
from course_lib.runtime.config import Config, Count, OpenShare, Positive, Share


@dataclass(frozen=True)
class ILQLSettings(Config):
    n_episodes: Count = 4000
    steps: Count = 800
    batch_size: Count = 128
    lr: Positive = 1e-3
    gamma: Share = 1.0
    tau: OpenShare = 0.7
    alpha: Share = 0.2
    beta: Positive = 1.0
    top_k: Count = 20


def batches(data: Batch, batch_size: int) -> Iterator[Batch]:
    while True:
        for rows in torch.randperm(len(data["tokens"])).split(batch_size):
            yield {name: value[rows] for name, value in data.items()}


def q_targets(rewards: PerAction, v: PerState, mask: Mask, gamma: float) -> PerAction:
    goes_on = F.pad(mask[:, 1:], (0, 1))  # whether another action follows this one
    return (rewards + gamma * v[:, 1:].detach() * goes_on) * mask


def expectile_loss(q: PerAction, v: PerAction, mask: Mask, tau: float) -> Float[Tensor, ""]:
    gap = q.detach() - v
    weights = torch.where(gap > 0, tau, 1 - tau)
    return (weights * gap**2)[mask].mean()


def ilql_loss(critic: QCritic, target: QCritic, batch: Batch, settings: ILQLSettings) -> Float[Tensor, ""]:
    tokens, mask = batch["tokens"], batch["mask"]
    q, v = critic(tokens)
    with torch.no_grad():
        target_q, _ = target(tokens)
    q_loss = ((q - q_targets(batch["rewards"], v, mask, settings.gamma)) ** 2)[mask].mean()
    v_loss = expectile_loss(target_q, v[:, :-1], mask, settings.tau)
    return q_loss + v_loss


@torch.no_grad()
def update_target(target: nn.Module, critic: nn.Module, alpha: float) -> None:
    for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
        slow.add_(alpha * (fast - slow))


def steered_logits(
    logits: Float[Tensor, "batch vocab"], q: Float[Tensor, "batch vocab"], beta: float, top_k: int
) -> Float[Tensor, "batch vocab"]:
    lowest_kept = logits.topk(top_k).values[:, -1:]
    return (logits + beta * q).masked_fill(logits < lowest_kept, -torch.inf)


def train(critic: QCritic, optimizer: torch.optim.Optimizer, data: Batch, settings: ILQLSettings) -> None:
    target = copy.deepcopy(critic)
    for batch in islice(batches(data, settings.batch_size), settings.steps):
        loss = ilql_loss(critic, target, batch, settings)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        update_target(target, critic, settings.alpha)
