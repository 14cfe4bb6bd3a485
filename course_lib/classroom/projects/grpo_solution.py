"""GRPO in plain PyTorch: a solution to the project. Its first two stages are PPO's."""

import copy
from typing import Annotated

import torch
from jaxtyping import Float
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.projects.given import Actor, Batch, PerAction, Task
from course_lib.classroom.projects.ppo_solution import action_log_probs, rollout
from course_lib.runtime.config import Config, Count, NonNegative, Positive


@dataclass(frozen=True)
class GRPOSettings(Config):
    steps: Count = 60
    n_prompts: Count = 96
    group_size: Annotated[int, Field(ge=2)] = 8
    minibatch_size: Count = 384
    epochs: Count = 1
    lr: Positive = 6e-4
    kl_coef: NonNegative = 1.0
    clip: Positive = 0.2
    scale: bool = False  # whether advantages are divided by their group's standard deviation


def group_advantages(scores: Float[Tensor, "batch"], group_size: int, scale: bool) -> Float[Tensor, "batch"]:
    groups = scores.view(-1, group_size)
    advantages = groups - groups.mean(1, keepdim=True)
    if scale:
        advantages = advantages / (groups.std(1, keepdim=True) + 1e-4)
    return advantages.flatten()


def kl_term(log_probs: PerAction, reference_log_probs: PerAction, old_log_probs: PerAction) -> PerAction:
    ratio = (log_probs - old_log_probs).exp()
    log_u = reference_log_probs - log_probs
    return ratio * (log_u.exp() - 1 - log_u)


@torch.no_grad()
def collect(network: Actor, reference: Actor, task: Task, settings: GRPOSettings) -> Batch:
    prompts = task.prompts(settings.n_prompts).repeat_interleave(settings.group_size, dim=0)
    tokens, mask = rollout(network.next_logits, prompts, task.eos, task.max_new_tokens)
    advantages = group_advantages(task.score(tokens, mask), settings.group_size, settings.scale)
    return {
        "tokens": tokens,
        "mask": mask,
        "old_log_probs": action_log_probs(network(tokens), tokens),
        "reference_log_probs": action_log_probs(reference(tokens), tokens),
        "advantages": advantages[:, None] * mask,
    }


def grpo_loss(network: Actor, batch: Batch, settings: GRPOSettings) -> Float[Tensor, ""]:
    log_probs = action_log_probs(network(batch["tokens"]), batch["tokens"])
    ratio = (log_probs - batch["old_log_probs"]).exp()
    clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
    policy_loss = -torch.minimum(ratio * batch["advantages"], clipped * batch["advantages"])
    kl = kl_term(log_probs, batch["reference_log_probs"], batch["old_log_probs"])
    return (policy_loss + settings.kl_coef * kl)[batch["mask"]].mean()


def train(network: Actor, optimizer: torch.optim.Optimizer, task: Task, settings: GRPOSettings) -> None:
    reference = copy.deepcopy(network)
    for _ in range(settings.steps):
        batch = collect(network, reference, task, settings)
        for _ in range(settings.epochs):
            for rows in torch.randperm(len(batch["tokens"])).split(settings.minibatch_size):
                loss = grpo_loss(network, {name: value[rows] for name, value in batch.items()}, settings)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
