"""PPO in plain PyTorch: a solution to the project."""

import copy
from collections.abc import Callable

import torch
from jaxtyping import Float
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.projects.given import ActorWithCritic, Batch, Mask, PerAction, PerState, Task, TokenIds
from course_lib.runtime.config import Config, Count, NonNegative, Positive, Share


@dataclass(frozen=True)
class PPOSettings(Config):
    steps: Count = 40
    batch_size: Count = 512
    minibatch_size: Count = 256
    epochs: Count = 2
    lr: Positive = 1e-3
    kl_coef: NonNegative = 1.0
    gamma: Share = 1.0
    lam: Share = 0.95
    clip: Positive = 0.2
    value_coef: NonNegative = 0.5


@torch.no_grad()
def rollout(
    next_logits: Callable[[TokenIds], Float[Tensor, "rows vocab"]], prompts: TokenIds, eos: int, max_new_tokens: int
) -> tuple[TokenIds, Mask]:
    tokens, mask = prompts, torch.zeros_like(prompts[:, 1:], dtype=torch.bool)
    is_going = torch.ones(len(prompts), 1, dtype=torch.bool)
    for _ in range(max_new_tokens):
        sampled = torch.multinomial(next_logits(tokens).softmax(-1), 1)
        tokens = torch.cat([tokens, torch.where(is_going, sampled, eos)], dim=1)
        mask = torch.cat([mask, is_going], dim=1)
        is_going = is_going & (sampled != eos)
    return tokens, mask


def action_log_probs(logits: Float[Tensor, "batch time vocab"], tokens: TokenIds) -> PerAction:
    return logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]


def token_rewards(
    scores: Float[Tensor, "batch"], log_probs: PerAction, reference_log_probs: PerAction, mask: Mask, kl_coef: float
) -> PerAction:
    is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    penalties = kl_coef * (log_probs - reference_log_probs) * mask
    return scores[:, None] * is_last - penalties


def gae(rewards: PerAction, values: PerState, mask: Mask, gamma: float, lam: float) -> tuple[PerAction, PerAction]:
    advantages = torch.zeros_like(rewards)
    next_value = next_advantage = torch.zeros(len(rewards))
    for t in reversed(range(rewards.shape[1])):
        td_error = rewards[:, t] + gamma * next_value - values[:, t]
        advantages[:, t] = (td_error + gamma * lam * next_advantage) * mask[:, t]
        next_value, next_advantage = values[:, t] * mask[:, t], advantages[:, t]
    return advantages, (advantages + values[:, :-1]) * mask


@torch.no_grad()
def collect(network: ActorWithCritic, reference: ActorWithCritic, task: Task, settings: PPOSettings) -> Batch:
    tokens, mask = rollout(network.next_logits, task.prompts(settings.batch_size), task.eos, task.max_new_tokens)
    logits, values = network(tokens)
    log_probs = action_log_probs(logits, tokens)
    reference_log_probs = action_log_probs(reference(tokens)[0], tokens)
    rewards = token_rewards(task.score(tokens, mask), log_probs, reference_log_probs, mask, settings.kl_coef)
    advantages, returns = gae(rewards, values, mask, settings.gamma, settings.lam)
    whitened = (advantages - advantages[mask].mean()) / (advantages[mask].std() + 1e-6) * mask
    return {"tokens": tokens, "mask": mask, "old_log_probs": log_probs, "advantages": whitened, "returns": returns}


def ppo_loss(network: ActorWithCritic, batch: Batch, settings: PPOSettings) -> Float[Tensor, ""]:
    logits, values = network(batch["tokens"])
    log_probs = action_log_probs(logits, batch["tokens"])
    ratio = (log_probs - batch["old_log_probs"]).exp()
    clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
    policy_loss = -torch.minimum(ratio * batch["advantages"], clipped * batch["advantages"])
    value_loss = (values[:, :-1] - batch["returns"]) ** 2
    return (policy_loss + settings.value_coef * value_loss)[batch["mask"]].mean()


def train(network: ActorWithCritic, optimizer: torch.optim.Optimizer, task: Task, settings: PPOSettings) -> None:
    reference = copy.deepcopy(network)
    for _ in range(settings.steps):
        batch = collect(network, reference, task, settings)
        for _ in range(settings.epochs):
            for rows in torch.randperm(len(batch["tokens"])).split(settings.minibatch_size):
                loss = ppo_loss(network, {name: value[rows] for name, value in batch.items()}, settings)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
