"""Proximal policy optimisation (Schulman et al. 2017), as Ziegler et al. 2019 apply it to language models.

A tensor with a time axis is aligned as in `Episodes`, and is 0 where there is no action.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Annotated, Any, Literal

import numpy as np
import torch
from jaxtyping import Bool, Float
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from course_lib.core.episodes import Episodes, returns_to_go, score_rewards
from course_lib.core.errors import WorkbookError
from course_lib.core.heads import Critic
from course_lib.core.models import LanguageModel
from course_lib.core.rewards import Reward, score
from course_lib.core.rollouts import rollout
from course_lib.core.sampler import sample
from course_lib.methods.online import OnlineConfig, OnlineLearner, describe, fitting_sizes, sampled_kl
from course_lib.policies.adapters import Lora, Tuning, add_adapter, copy_adapter
from course_lib.policies.reward_function import RewardModel
from course_lib.runtime.config import Count, NonNegative, Positive, Share
from course_lib.runtime.trainee import Terms, Update


@dataclass(frozen=True)
class PPOConfig(OnlineConfig):
    minibatch_size: Count | None = None  # None is the whole batch
    epochs: Count = 4
    lr: Positive = 3e-4
    head_lr: Positive = 1e-3  # of the value head

    response_length: tuple[Count, Count] = (20, 20)  # each episode's limit is drawn from this range
    reward_baseline: Annotated[float, Field(ge=-1e9, le=1e9)] = 0.0  # taken off every score
    missing_eos_penalty: NonNegative = 0.0  # taken off the score of a response that was cut at its limit

    kl_coef: NonNegative = 0.2
    kl_control: Literal["fixed", "adaptive", "rising"] = "fixed"
    kl_goal: Positive = 6.0  # from the reference, in nats an episode. Adaptive aims at it; rising starts there
    kl_horizon: Count = 10_000  # adaptive: about how many episodes it takes to react
    target_kl: Positive | None = None  # stop a step's updates at this KL from the sampling policy, in nats a token

    gamma: Share = 1.0
    lam: Share = 0.95
    whiten_advantages: bool = True
    clip: Positive = 0.2
    value_clip: Positive = 0.2
    value_coef: NonNegative = 0.1  # weight of the value loss

    tuning: Tuning = "lora"
    value: Literal["head", "adapter"] = "head"  # on the policy's own states, or on an adapter of its own
    lora: Lora = field(default_factory=Lora)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size % (self.minibatch_size or self.batch_size):
            raise WorkbookError(f"minibatch_size ({self.minibatch_size}) must divide batch_size ({self.batch_size}).")
        if self.response_length[0] > self.response_length[1]:
            raise WorkbookError(f"response_length must be [shortest, longest], not {list(self.response_length)}.")
        if self.kl_control == "adaptive" and self.kl_coef == 0:
            raise WorkbookError("Adaptive control multiplies kl_coef, so it cannot start from 0. Raise kl_coef.")

    def dependent_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return fitting_sizes(self, given, {"minibatch_size": 1})

    def unused_settings(self) -> dict[str, str]:
        unused = {"fixed": ("kl_goal", "kl_horizon"), "rising": ("kl_horizon",), "adaptive": ()}[self.kl_control]
        fixed = dict.fromkeys(unused, f"kl_control is {self.kl_control!r}")
        has_adapter = self.tuning == "lora" or self.value == "adapter"
        return super().unused_settings() | fixed | ({} if has_adapter else {"lora": "tuning is 'full'"})


def kl_rewards(
    scores: Float[Tensor, "batch"],
    log_probs: Float[Tensor, "batch time"],
    reference_log_probs: Float[Tensor, "batch time"],
    action_mask: Bool[Tensor, "batch time"],
    kl_coef: float,
) -> Float[Tensor, "batch time"]:
    """Every action pays for straying from the reference, and the last one earns the score."""
    return score_rewards(scores, action_mask) - kl_coef * (log_probs - reference_log_probs) * action_mask


def gae(
    rewards: Float[Tensor, "batch time"],
    values: Float[Tensor, "batch time"],
    action_mask: Bool[Tensor, "batch time"],
    gamma: float,
    lam: float,
) -> Float[Tensor, "batch time"]:
    """Generalised advantage estimates. `values[:, t]` is V *before* action t, and V is 0 after the last action."""
    advantages = torch.zeros_like(rewards)
    next_value = next_advantage = rewards.new_zeros(len(rewards))
    for t in reversed(range(rewards.shape[1])):
        td_error = rewards[:, t] + gamma * next_value - values[:, t]
        advantages[:, t] = (td_error + gamma * lam * next_advantage) * action_mask[:, t]
        next_value = torch.where(action_mask[:, t], values[:, t], next_value)
        next_advantage = torch.where(action_mask[:, t], advantages[:, t], next_advantage)
    return advantages


def whiten(values: Float[Tensor, "actions"]) -> Float[Tensor, "actions"]:
    """Mean 0 and deviation 1. Values that are all the same become 0."""
    is_tied = (values == values[0]).all()  # the mean of equal numbers may round to another
    return torch.where(is_tied, 0.0, values - values.mean()) / (values.std(correction=0) + 1e-6)


def policy_loss(
    log_probs: Float[Tensor, "actions"],
    old_log_probs: Float[Tensor, "actions"],
    advantages: Float[Tensor, "actions"],
    clip: float,
) -> Float[Tensor, "actions"]:
    """Minus the clipped objective. Once the ratio has moved by `clip` the right way, going on earns nothing."""
    ratio = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_loss(
    values: Float[Tensor, "actions"],
    old_values: Float[Tensor, "actions"],
    returns: Float[Tensor, "actions"],
    clip: float,
) -> Float[Tensor, "actions"]:
    """Half the squared error, which likewise stops improving `clip` away from the old value."""
    clipped = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2


def kl_estimate(log_ratio: Float[Tensor, "actions"]) -> Float[Tensor, "actions"]:
    """Of KL(p ‖ q), from log(p / q) at samples of p. It has the mean of `log_ratio` itself, but is never negative."""
    return (-log_ratio).expm1() + log_ratio


def adapted_kl_coef(kl_coef: float, kl: float, goal: float, rate: float) -> float:
    """Up when the KL of an episode is over its goal, and down when under, by 20% of `rate` at most."""
    error = min(max(kl / goal - 1, -0.2), 0.2)
    return kl_coef * math.exp(rate * error)


def rising_kl_coef(least: float, kl: float, goal: float) -> float:
    """Low up to the goal, so that a rare reward can take off; then steep, so that no reward buys much more KL."""
    return least * max(1, kl / goal) ** 4


def explained_variance(episodes: Episodes) -> float:
    """The share of the returns' variance that the values account for."""
    returns = episodes.note("returns")
    return float(1 - (returns - episodes.note("value")).var(correction=0) / (returns.var(correction=0) + 1e-8))


class PPO(OnlineLearner):
    """`PPO(base, prompts, reward, **settings)`. A subclass may replace any of these formulas."""

    name, defaults, limit = "ppo", PPOConfig(), "response_length"
    config: PPOConfig
    kl_coef: Float[Tensor, ""]

    kl_rewards = staticmethod(kl_rewards)
    gae = staticmethod(gae)
    policy_loss = staticmethod(policy_loss)
    adapted_kl_coef = staticmethod(adapted_kl_coef)

    def __init__(
        self, base: LanguageModel, prompts: Sequence[Any], reward: Reward | None = None, *rest: Any, **options: Any
    ) -> None:
        super().__init__(base, prompts, reward, *rest, **options)
        # A reward model knows what a finished text is worth, which is a good start on what an unfinished one is.
        self.starts_from_reward = self.config.value == "adapter" and isinstance(reward, RewardModel)
        if self.starts_from_reward and isinstance(reward, RewardModel):
            self.critic.trunk = copy_adapter(base, reward.model)
            self.critic.head.load_state_dict(reward.head.state_dict())

    def build(self, base: LanguageModel) -> None:
        super().build(base)
        trunk = add_adapter(base, self.config.lora) if self.config.value == "adapter" else None
        self.critic = Critic(base.embeddings.shape[1], trunk)
        self.register_buffer("kl_coef", torch.tensor(self.config.kl_coef))  # a buffer, so that checkpoints hold it

    def step(self, number: int, update: Update) -> dict[str, float]:
        config, episodes = self.config, self.collect(number)
        if config.kl_control == "rising":
            self.kl_coef.fill_(rising_kl_coef(config.kl_coef, float(sampled_kl(episodes)), config.kl_goal))
        episodes = self.with_advantages(episodes)

        moved = []  # each minibatch's KL from the policy that sampled it
        for batch in self.minibatches(episodes, number):
            moved.append(update(batch)["update_kl"])
            if config.target_kl and moved[-1] > config.target_kl:
                break

        metrics = describe(episodes) | {"kl_coef": float(self.kl_coef), "updates": len(moved)}
        metrics |= self.health_of_turns(episodes, self.next_prompts(config.batch_size, number))
        if config.kl_control == "adaptive":
            rate = config.batch_size / config.kl_horizon
            self.kl_coef.fill_(self.adapted_kl_coef(float(self.kl_coef), metrics["kl"], config.kl_goal, rate))
        return metrics | {"first_update_kl": moved[0], "explained_variance": explained_variance(episodes)}

    def collect(self, number: int) -> Episodes:
        """Scored episodes, with `log_prob`, `reference_log_prob` and `value` in their notes."""
        config, generator = self.config, np.random.default_rng([self.seed, number, 2])
        return rollout(
            self.model,
            self.next_prompts(config.batch_size, number),
            self.reward,
            environment=self.environment,
            max_turns=config.max_turns,
            max_new_tokens=generator.integers(*config.response_length, config.batch_size, endpoint=True).tolist(),
            reference=self.reference,
            critic=self.critic,
            seed=(self.seed, number),
            batch_size=config.microbatch_size or config.minibatch_size,
        )

    def with_advantages(self, episodes: Episodes) -> Episodes:
        config, notes, mask = self.config, episodes.notes, episodes.action_mask
        scores = episodes.returns - config.reward_baseline - config.missing_eos_penalty * ~episodes.ended
        rewards = self.kl_rewards(scores, notes["log_prob"], notes["reference_log_prob"], mask, float(self.kl_coef))
        if self.environment:  # each turn's reward goes back from the episode's end to where it was earned
            rewards = rewards + episodes.rewards - score_rewards(episodes.returns, mask)
        advantages = self.gae(rewards, notes["value"], mask, config.gamma, config.lam)
        returns = advantages + notes["value"]
        if config.whiten_advantages:
            advantages = episodes.at_positions(whiten(episodes.at_actions(advantages)))
        return episodes.with_notes(advantage=advantages, returns=returns)

    def forward(self, batch: Episodes) -> Terms:
        config, old_log_probs, advantages = self.config, batch.note("log_prob"), batch.note("advantage")
        states = self.model.states(batch)
        values, log_probs = self.critic(batch, states), self.model.log_probs(batch, states)
        of_policy = self.policy_loss(log_probs, old_log_probs, advantages, config.clip)
        of_value = value_loss(values, batch.note("value"), batch.note("returns"), config.value_clip)

        log_ratio = log_probs.detach() - old_log_probs
        return {
            "loss": of_policy + config.value_coef * of_value,
            "policy_loss": of_policy,
            "value_loss": of_value,
            "update_kl": kl_estimate(-log_ratio),
            "clipped_share": (log_ratio.expm1() * advantages.sign() > config.clip).float(),
        }

    def calibrate(self) -> None:
        head, longest = self.critic.head, self.config.response_length[1]
        if self.environment:
            some = self.played(self.next_prompts(16, 1), (self.seed, 0))
            head.scale.calibrate(self.model.states(some))
            head.bias.fill_(float(some.at_actions(returns_to_go(some.rewards)).mean()))
        elif not self.starts_from_reward:
            some = sample(self.model, prompts := self.next_prompts(16, 1), max_new_tokens=longest, seed=(self.seed, 0))
            head.scale.calibrate(self.model.states(some))
            head.bias.fill_(float(score(self.reward, self.model, some, prompts).mean()))
        head.bias.sub_(self.config.reward_baseline)

    def learning_rates(self) -> dict[nn.Module, float]:
        trunks = [trunk for trunk in (self.model, self.critic.trunk) if trunk is not None]
        return {**dict.fromkeys(trunks, self.config.lr), self.critic.head: self.config.head_lr}

    def supplied(self) -> dict[str, Any]:
        return super().supplied() | {"judge": self.evaluator}


# Departures from Ziegler et al.:
# - The policy, the value model and the reward model can be adapters on one frozen base.
# - In 16 bits, old log-probabilities come from a fresh pass and not from the sampler, so that the first ratio is 1.
# - The rising KL coefficient is an addition.
# - A value head reads standardised hidden states, and starts at the mean score.
