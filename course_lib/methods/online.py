"""What PPO and GRPO share: both learn from the policy's own scored samples."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.core.chat import Prompt, continuations, prompt_texts, prompt_tokens, shown
from course_lib.core.environments import MAX_TURNS, MakeEnvironment, as_starts, check_environment
from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.reward_calls import with_progress
from course_lib.core.rewards import Reward, combined, parts_of, score
from course_lib.core.rollouts import rollout
from course_lib.core.turns import n_cut_turns
from course_lib.methods import symptoms
from course_lib.methods.learner import Learner, shuffled_rows
from course_lib.policies.text_policy import N_SAMPLES, Sampling
from course_lib.runtime.config import Count, TrainingConfig, parse
from course_lib.runtime.metrics import Record


@dataclass(frozen=True)
class OnlineConfig(TrainingConfig):
    """A step samples `batch_size` episodes, and makes `epochs` passes over them, with an update for each minibatch."""

    steps: Count = 100
    batch_size: Count = 64
    log_every: Count = 1
    eval_every: Count = 10
    checkpoint_every: Count = 10
    max_turns: Count = field(default=MAX_TURNS, kw_only=True)  # of the agent, in an environment

    def unused_settings(self) -> dict[str, str]:
        unused = {"sort_batches": "each batch is sampled anew", "lora.dropout": "it would spoil the ratio"}
        return super().unused_settings() | unused


class OnlineLearner(Learner):
    """A method that learns from its own responses to `prompts`. `limit` names the setting that bounds their length.

    With an `environment` in place of `reward`, `prompts` are the rows from which its episodes start.
    """

    limit: ClassVar[str]

    def __init__(
        self,
        base: LanguageModel,
        prompts: Sequence[Any],
        reward: Reward | None = None,
        config: Any = None,
        *,
        environment: MakeEnvironment | None = None,
        **options: Any,
    ) -> None:
        check_source_of_rewards(reward, environment)
        super().__init__(base, config, **options)
        self.sampling = Sampling(int(np.max(getattr(self.config, self.limit))), seed=self.seed)
        self.environment = environment
        self.prompts: list[Any] = (
            as_starts(prompts)
            if environment
            else encoded_prompts(base, prompts, self.sampling.max_new_tokens, self.limit)
        )
        self.reward: Any = None if environment else combined(reward)

    def next_prompts(self, count: int, number: int) -> list[Any]:
        prompts = [self.prompts[row] for row in shuffled_rows(len(self.prompts), count, number, self.seed)]
        return with_progress(prompts, number - 1, self.config.steps)

    def minibatches(self, episodes: Episodes, number: int) -> Iterator[Episodes]:
        """One for each update of step `number`: `epochs` passes over its episodes, each dealt anew."""
        size = self.config.minibatch_size or len(episodes)
        for index in range(1, self.config.epochs * len(episodes) // size + 1):
            rows = shuffled_rows(len(episodes), size, index, self.seed + number)
            yield episodes[rows.sort().values]  # so that a group, which shares its prompt, shares a microbatch too

    def played(self, starts: Sequence[Any], seed: int | Sequence[int], model: LanguageModel | None = None) -> Episodes:
        """In the environment, outside training, by the policy or by another `model`."""
        limits = {"max_new_tokens": self.sampling.max_new_tokens, "max_turns": self.config.max_turns}
        return rollout(model or self.model, starts, environment=self.environment, seed=seed, exact=False, **limits)

    def health_of_turns(self, episodes: Episodes, starts: Sequence[Any]) -> dict[str, float]:
        """The number of turns. Of episodes that were cut short: their share, and the first one's row and turn."""
        if self.environment is None:
            return {}
        turns, health = episodes.notes["turn"].amax(1), {}
        for reason, is_at_limit in (("max_turns", True), ("context", False)):
            is_cut = ~episodes.ended & ((turns == self.config.max_turns) == is_at_limit)
            health[f"cut_by_{reason}"] = float(is_cut.float().mean())
            if is_cut.any() and self.config.log_every == 1:  # the log averages, and a mean of rows is no row
                first = int(is_cut.int().argmax())
                row = next(row for row, start in enumerate(self.prompts) if start is starts[first])
                health |= {f"cut_by_{reason}_row": row, f"cut_by_{reason}_turn": int(turns[first])}
        cut_turns = n_cut_turns(self.model, episodes) / int(turns.sum())
        return {"turns": float(turns.float().mean()), "cut_turns_share": cut_turns} | health

    def samples(self) -> dict[str, list[Any]]:
        if self.environment:
            games = self.played(self.prompts[:N_SAMPLES], self.seed)
            return {"episode": shown(self.model, games, N_SAMPLES), "score": games.returns.tolist()}
        model, episodes = self.model, self.policy.continued(self.prompts[:N_SAMPLES])
        texts: dict[str, list[Any]] = {
            "prompt": prompt_texts(model, episodes),
            "response": continuations(model, episodes),
        }
        return texts | {"score": score(self.reward, model, episodes, self.prompts[:N_SAMPLES]).tolist()}

    def symptoms(self, log: list[Record]) -> list[str]:
        return symptoms.of_online_training(log) + symptoms.of_cuts(log, self.prompts, self.limit)

    def data(self) -> tuple[Any, ...]:
        return (self.prompts,)

    def supplied(self) -> dict[str, Any]:
        return {"environment": self.environment} if self.environment else parts_of(self.reward)


def check_source_of_rewards(reward: Any, environment: Any) -> None:
    if (reward is None) == (environment is None):
        raise WorkbookError("Give either reward, which scores one response, or environment, which rewards each turn.")
    if environment is not None:
        check_environment(environment)


def fitting_sizes(config: TrainingConfig, given: Mapping[str, Any], least: Mapping[str, int]) -> dict[str, int]:
    """The sizes that are named in `least` must divide the batch. Those not `given` move to the nearest that fit."""
    values = {name: given.get(name, getattr(config, name)) for name in ("batch_size", *least)}
    sizes = {name: size for name, value in values.items() if (size := parse(value, Count | None, name))}
    batch = sizes.pop("batch_size", config.batch_size)
    if "batch_size" not in given:
        unit = math.lcm(*(size for name, size in sizes.items() if name in given or name == "group_size"))
        batch = unit * max(1, round(batch / unit))
    for name, size in sizes.items():
        divisors = [n for n in range(least[name], batch + 1) if batch % n == 0]
        sizes[name] = min(divisors, key=lambda n: abs(math.log(n / size)), default=size)
    return sizes | {"batch_size": batch}


def encoded_prompts(model: LanguageModel, given: Sequence[Any], most: int, setting: str) -> list[Prompt]:
    """Each must leave room for `most` new tokens, which is what `setting` allows. If not, it is better to know now."""
    prompts = [prompt or Prompt([model.eos_id], prompt.row) for prompt in prompt_tokens(model, given)]
    if not prompts:
        raise WorkbookError("Training needs at least one prompt.")
    longest = max(prompts, key=len)
    opening = model.decode([longest[:40]])[0][:40]
    model.check_length(len(longest), most, f"The prompt that begins {opening!r}", f"Shorten it, lower {setting}")
    return prompts


def sampled_kl(episodes: Episodes) -> Float[Tensor, ""]:
    """From the reference, in nats an episode."""
    return (episodes.notes["log_prob"] - episodes.notes["reference_log_prob"]).sum(1).mean()


def describe(episodes: Episodes) -> dict[str, float]:
    """The health of a batch, as it was sampled."""
    notes = episodes.notes
    health = {
        "reward": episodes.returns.mean(),
        **({"kl": sampled_kl(episodes)} if "reference_log_prob" in notes else {}),
        "entropy": -episodes.at_actions(notes["log_prob"]).mean(),
        "length": episodes.action_mask.sum(1).float().mean(),
        "ended_share": episodes.ended.float().mean(),
    }
    # Each of several rewards, where it applies.
    health |= {name: note[:, 0].nanmean() for name, note in notes.items() if name.startswith("reward/")}
    return {name: float(value) for name, value in health.items() if not (name.startswith("reward/") and value.isnan())}
