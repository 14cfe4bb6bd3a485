"""The learners and `fit_*` functions of release 9ff62da, which took a reader's own formulas as arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from course_lib.core.errors import WorkbookError
from course_lib.methods.cloning import Cloning
from course_lib.methods.dpo import DPO
from course_lib.methods.grpo import GRPO
from course_lib.methods.ilql import ILQL
from course_lib.methods.lhts import LHTS
from course_lib.methods.ppo import PPO
from course_lib.methods.reward_model import BradleyTerry

Formula = Callable[..., Any]


@dataclass(frozen=True)
class ILQLParts:
    q_targets: Formula = ILQL.q_targets
    expectile_loss: Formula = ILQL.expectile_loss


@dataclass(frozen=True)
class PPOParts:
    kl_rewards: Formula = PPO.kl_rewards
    gae: Formula = PPO.gae
    policy_loss: Formula = PPO.policy_loss
    adapted_kl_coef: Formula = PPO.adapted_kl_coef


@dataclass(frozen=True)
class LHTSParts:
    suffix_sums: Formula = LHTS.suffix_sums
    importance_weights: Formula = LHTS.importance_weights


class _Released:
    def __init_subclass__(cls) -> None:
        gone = vars(cls).keys() & {"batches", "roll_out", "rows", "after_update", "states_of", "scored_texts"}
        if gone and cls.__module__ != __name__:
            raise WorkbookError(f"{gone.pop()} would never be called. Override step(self, number, update) instead.")

    def _replace(self, parts: Any = None, **formulas: Formula | None) -> None:
        vars(self).update({name: one for name, one in (vars(parts) if parts else formulas).items() if one is not None})


class CloningLearner(_Released, Cloning):
    def __init__(self, model: Any, episodes: Any, config: Any, seed: int, loss: Formula, evaluate: Any) -> None:
        super().__init__(model, episodes, config, seed=seed, evaluate=evaluate and (lambda one: evaluate(one.model)))
        self._replace(loss=loss)


class ILQLLearner(_Released, ILQL):
    def __init__(
        self,
        model: Any,
        episodes: Any,
        config: Any,
        seed: int = 0,
        steering: Any = None,
        parts: Any = None,
        evaluate: Any = None,
    ) -> None:
        super().__init__(model, episodes, config, seed=seed, steering=steering, evaluate=evaluate)
        self._replace(parts)


class PPOLearner(_Released, PPO):
    batches = PPO.step  # which lesson 4 displays

    def __init__(
        self, base: Any, prompts: Any, reward: Any, config: Any, seed: int = 0, parts: Any = None, evaluate: Any = None
    ) -> None:
        super().__init__(base, prompts, reward, config, seed=seed, evaluate=evaluate)
        self._replace(parts)


class GRPOLearner(_Released, GRPO):
    def __init__(
        self, base: Any, prompts: Any, reward: Any, config: Any, seed: int = 0, advantages: Any = None
    ) -> None:
        super().__init__(base, prompts, reward, config, seed=seed)
        self._replace(group_advantages=advantages)


class DPOLearner(_Released, DPO):
    def __init__(
        self,
        base: Any,
        pairs: Any,
        config: Any,
        seed: int = 0,
        sampling: Any = None,
        held_out: Any = None,
        loss: Any = None,
    ) -> None:
        super().__init__(base, pairs, config, seed=seed, sampling=sampling, held_out=held_out)
        self._replace(loss=loss)


class LHTSLearner(_Released, LHTS):
    def __init__(
        self,
        scorer: Any,
        config: Any,
        prompts: Any = ("",),
        corpus: Any = None,
        seed: int = 0,
        parts: Any = None,
        evaluate: Any = None,
    ) -> None:
        super().__init__(scorer, config, prompts=prompts, corpus=corpus, seed=seed, evaluate=evaluate)
        self._replace(parts)


class RewardLearner(_Released, BradleyTerry):
    def __init__(
        self, base: Any, pairs: Any, config: Any, seed: int = 0, held_out: Any = None, loss: Any = None
    ) -> None:
        super().__init__(base, pairs, config, seed=seed, held_out=held_out)
        self._replace(loss=loss)


def _fitting(kind: Any, n_before_run: int) -> Callable[..., Any]:
    def fit(*arguments: Any, run: Any = None, stage: Any = None, at_step: Any = None, **options: Any) -> Any:
        (run,) = arguments[n_before_run:] or (run,)
        return kind(*arguments[:n_before_run], **options).fit(run, stage, at_step)

    return fit


fit_ilql = _fitting(ILQLLearner, 3)
fit_ppo = _fitting(PPOLearner, 4)
fit_grpo = _fitting(GRPOLearner, 4)
fit_dpo = _fitting(DPOLearner, 3)
fit_lhts = _fitting(LHTSLearner, 2)
fit_reward_model = _fitting(RewardLearner, 3)
