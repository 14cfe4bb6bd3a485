"""The second half of a PPO step: turning episodes into advantages, and advantages into updates."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from course_lib.core import ranks
from course_lib.core.episodes import Episodes
from course_lib.core.models import LanguageModel
from course_lib.core.sampler import sample
from course_lib.methods import symptoms
from course_lib.methods.adapter_policy import tuned_policy
from course_lib.methods.online import describe, encoded_prompts, minibatches, scored_table
from course_lib.methods.policy import Sampling, TextPolicy
from course_lib.methods.ppo import maths
from course_lib.methods.ppo.config import PPOConfig
from course_lib.methods.ppo.rollouts import ActorCritic, roll_out
from course_lib.methods.rewards import Reward, detached, score
from course_lib.runtime.digests import digest
from course_lib.runtime.learner import Learner, Terms, shuffled_rows
from course_lib.runtime.metrics import Record
from course_lib.runtime.run import Run
from course_lib.runtime.seeding import seeded
from course_lib.runtime.training import train

Evaluate = Callable[[TextPolicy], dict[str, float]]


@dataclass(frozen=True)
class Parts:
    """The formulas that a learner may replace with their own."""

    kl_rewards: Callable[..., Tensor] = maths.kl_rewards
    gae: Callable[..., Tensor] = maths.gae
    policy_loss: Callable[..., Tensor] = maths.policy_loss
    adapted_kl_coef: Callable[..., float] = maths.adapted_kl_coef


class PPOLearner(Learner[Episodes]):
    config: PPOConfig
    kl_coef: Float[Tensor, ""]

    def __init__(
        self,
        base: LanguageModel,
        prompts: Sequence[str],
        reward: Reward,
        config: PPOConfig,
        seed: int = 0,
        parts: Parts | None = None,
        evaluate: Evaluate | None = None,
    ) -> None:
        sampling = Sampling(max_new_tokens=config.response_length[1], seed=seed)
        self.prompts, longest = encoded_prompts(base, prompts, sampling.max_new_tokens, "response_length")
        with seeded(seed):
            actor = ActorCritic(base, reward, config)
        super().__init__(actor.policy, longest, config, seed)
        self.actor, self.reference = actor, base
        self.reward = detached(reward)
        self.policy = tuned_policy(self.model, base, config.tuning, sampling)
        self.parts, self.evaluator = parts or Parts(), evaluate
        is_fixed = config.kl_control == "fixed"
        used = replace(self.parts, adapted_kl_coef=Parts.adapted_kl_coef) if is_fixed else self.parts
        self.supplied = {"reward": reward, "loss": used, "judge": evaluate}
        self.register_buffer("kl_coef", torch.tensor(config.kl_coef))  # a buffer, so that checkpoints hold it
        self._moved: list[Tensor] = []  # the KL from the sampling policy, at the actions of this minibatch

    def batches(self, step: int) -> Iterator[Episodes]:
        config = self.config
        prompts = [self.prompts[row] for row in shuffled_rows(len(self.prompts), config.batch_size, step, self.seed)]
        episodes = self.with_advantages(self.roll_out(prompts, step))

        batches = minibatches(episodes, config.minibatch_size, config.epochs, self.seed + step)
        for update, batch in enumerate(batches, 1):
            self._moved = []
            yield batch
            self.step_metrics["updates"] = update
            if update == 1 and self._moved:  # 0, unless training and sampling disagree
                self.step_metrics["first_update_kl"] = self._update_kl()
            if config.target_kl and self._update_kl() > config.target_kl:
                break  # the mean is over all processes, so they all stop together

        if config.kl_control == "adaptive":
            kl, rate = self.step_metrics["kl"], config.batch_size / config.kl_horizon
            self.kl_coef.fill_(self.parts.adapted_kl_coef(float(self.kl_coef), kl, config.kl_goal, rate))

    def roll_out(self, prompts: list[list[int]], step: int) -> Episodes:
        return roll_out(self.actor, self.reference, self.reward, prompts, self.config, (self.seed, step))

    def with_advantages(self, episodes: Episodes) -> Episodes:
        config, notes, mask = self.config, episodes.notes, episodes.action_mask
        scores = episodes.returns - config.reward_baseline - config.missing_eos_penalty * ~episodes.ended
        rewards = self.parts.kl_rewards(
            scores, notes["log_prob"], notes["reference_log_prob"], mask, float(self.kl_coef)
        )
        advantages = self.parts.gae(rewards, notes["value"], mask, config.gamma, config.lam)
        returns = advantages + notes["value"]
        self.step_metrics = describe(episodes) | {"kl_coef": float(self.kl_coef)}
        self.step_metrics["explained_variance"] = explained_variance(episodes, returns)
        if config.whiten_advantages:
            advantages = episodes.at_positions(maths.whiten(episodes.at_actions(advantages)))
        return episodes.with_notes(advantage=advantages, returns=returns)

    def forward(self, batch: Episodes) -> Terms:
        config, old = self.config, {name: batch.at_actions(note) for name, note in batch.notes.items()}
        log_probs, values = self.actor(batch)
        policy_loss = self.parts.policy_loss(log_probs, old["log_prob"], old["advantage"], config.clip)
        value_loss = maths.value_loss(values, old["value"], old["returns"], config.value_clip)

        log_ratio = log_probs.detach() - old["log_prob"]
        update_kl = maths.kl_estimate(-log_ratio)
        self._moved.append(update_kl)
        return {
            "loss": policy_loss + config.value_coef * value_loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "update_kl": update_kl,
            "clipped_share": (log_ratio.expm1() * old["advantage"].sign() > config.clip).float(),
        }

    def _update_kl(self) -> float:
        pieces = ranks.deal(
            torch.arange(self.config.minibatch_size or self.config.batch_size), self.config.microbatch_size
        )
        mine = [moved.cpu() for moved, (_, counts) in zip(self._moved, pieces, strict=True) if counts]
        return float(torch.cat([moved for theirs in ranks.gather(mine) for moved in theirs]).mean())

    def calibrate(self) -> None:
        head = self.actor.value_head
        if not self.actor.starts_from_reward:
            prompts = [self.prompts[row] for row in shuffled_rows(len(self.prompts), 16, 1, self.seed)]
            some = sample(self.model, prompts, max_new_tokens=self.config.response_length[1], seed=(self.seed, 0))
            head.scale.calibrate(self.model.states(some.to(self.model.device)))
            head.bias.fill_(float(score(self.reward, self.model, some).mean()))
        head.bias.sub_(self.config.reward_baseline)

    def learning_rates(self) -> dict[nn.Module, float]:
        trunks = [trunk for trunk in (self.model, self.actor.value_trunk) if trunk is not None]
        return {**dict.fromkeys(trunks, self.config.lr), self.actor.value_head: self.config.head_lr}

    def evaluate(self) -> dict[str, float]:
        return self.evaluator(self.policy) if self.evaluator else {}

    def samples(self) -> dict[str, list[Any]]:
        return scored_table(self.policy, self.prompts, self.reward)

    def symptoms(self, log: list[Record]) -> list[str]:
        return symptoms.of_online_training(log)

    def identity(self) -> dict[str, Any]:
        return {"data": digest(self.prompts)}


def explained_variance(episodes: Episodes, returns: Float[Tensor, "batch time"]) -> float:
    targets, errors = episodes.at_actions(returns), episodes.at_actions(returns - episodes.notes["value"])
    return float(1 - errors.var(correction=0) / (targets.var(correction=0) + 1e-8))


def fit_ppo(
    base: LanguageModel,
    prompts: Sequence[str],
    reward: Reward,
    config: PPOConfig,
    run: Run | None = None,
    *,
    stage: str = "ppo",
    seed: int = 0,
    parts: Parts | None = None,
    evaluate: Evaluate | None = None,
    at_step: int | None = None,
) -> TextPolicy:
    """A policy that earns more reward than `base`, which stays as it is and serves as the reference.

    With `at_step`, the policy as it was at that checkpoint of the run.
    """
    learner = PPOLearner(base, prompts, reward, config, seed, parts, evaluate)
    train(learner, run, stage, at_step)
    learner.actor.requires_grad_(False)
    return learner.policy
