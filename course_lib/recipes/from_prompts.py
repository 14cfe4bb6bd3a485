"""`train_ppo` and `train_grpo`: tune a model on its own continuations of prompts, against a reward."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from pydantic.dataclasses import dataclass

from course_lib.core.chat import Prompt, prompt_tokens, shown
from course_lib.core.environments import MAX_TURNS, MakeEnvironment
from course_lib.core.episodes import build_episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.judges import Classifier
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import Precision
from course_lib.core.rewards import Reward, parts_of, scores_apart
from course_lib.core.seeding import seeded
from course_lib.data.columns import Columns
from course_lib.data.texts import Texts
from course_lib.methods.grpo import GRPO, GRPOConfig
from course_lib.methods.online import OnlineLearner, check_source_of_rewards
from course_lib.methods.ppo import PPO, PPOConfig
from course_lib.policies.loading import ModelSource
from course_lib.policies.reward_function import holds_reward_function, load_reward_function
from course_lib.policies.text_policy import TextPolicy
from course_lib.recipes.calls import Call
from course_lib.recipes.from_environments import train_in_environment
from course_lib.recipes.held_out import of_reward
from course_lib.recipes.reports import Recipe, account, announce, checked_reward, refuse_unused, spreads
from course_lib.runtime.digests import digest
from course_lib.runtime.identity import Identity, computed
from course_lib.runtime.run import Run
from course_lib.runtime.survey import Survey

GivenReward = Callable[..., Any] | str | Path


@dataclass(frozen=True)
class PPORecipe(Recipe):
    ppo: PPOConfig = PPOConfig(
        steps=30,
        minibatch_size=32,
        epochs=2,
        lr=5e-4,
        head_lr=2e-4,
        schedule="linear",
        kl_coef=0.02,
        kl_control="rising",
    )


@dataclass(frozen=True)
class GRPORecipe(Recipe):
    # A rare reward takes off late, so the lr stays high. The KL term keeps an easy reward from ruining the text.
    grpo: GRPOConfig = GRPOConfig(steps=30, minibatch_size=32, lr=1e-3, schedule="constant", kl_coef=0.15)


def train_ppo(
    model: ModelSource,
    data: Any,
    reward: GivenReward | Sequence[GivenReward] | None = None,
    *,
    environment: MakeEnvironment | None = None,
    reward_weights: Sequence[float] | None = None,
    output_dir: str | Path | None = None,
    eval_data: Any = None,
    prompt: str | Sequence[str] | None = None,
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> TextPolicy:
    """`model` with a LoRA adapter that earns more reward on the prompts in `data`.

    `reward` is a function that returns a number for each response. It takes `texts`; or `prompts` and `responses`; or,
    as in TRL, `completions` and any of the table's columns by name. It may also be the folder of a `train_reward_model`
    run, a classifier's name, or a list of any of these. `settings` change any field of `PPORecipe`. Unless `kl_coef`
    is given, it rises once the KL is past `kl_goal`.

    In place of `reward`, an `environment` gives episodes of up to `max_turns` turns. It is a class, or a function that
    makes one. `reset(**row)` gets a row of `data`, and returns the first text. `step(action)` returns the next text, a
    reward, and whether the episode is over.
    """
    if "ppo.kl_coef" in PPORecipe().resolved(settings):
        settings = {"kl_control": "fixed"} | settings
    call = Call(
        "train_ppo", PPORecipe(), settings, model, (data, eval_data), encoding, output_dir, num_processes, resume
    )
    return _train_online(PPO, call, prompt, reward, reward_weights, environment)


def train_grpo(
    model: ModelSource,
    data: Any,
    reward: GivenReward | Sequence[GivenReward] | None = None,
    *,
    environment: MakeEnvironment | None = None,
    reward_weights: Sequence[float] | None = None,
    output_dir: str | Path | None = None,
    eval_data: Any = None,
    prompt: str | Sequence[str] | None = None,
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> TextPolicy:
    """Like `train_ppo`, with no value model: each response is measured against others to the same prompt.

    `settings` change any field of `GRPORecipe`. Advantages are standardised, so the reward's units do not matter.
    """
    tables = (data, eval_data)
    call = Call("train_grpo", GRPORecipe(), settings, model, tables, encoding, output_dir, num_processes, resume)
    return _train_online(GRPO, call, prompt, reward, reward_weights, environment)


def _train_online(
    method: type[OnlineLearner], call: Call, column: Any, reward: Any, weights: Any, environment: Any
) -> TextPolicy:
    check_source_of_rewards(reward, environment)
    if environment is not None:
        refuse_unused("there is an environment", prompt=column, reward_weights=weights)
        return train_in_environment(method, call, environment)
    if call.given.get(f"{method.name}.max_turns", MAX_TURNS) != MAX_TURNS:
        warnings.warn("max_turns has no effect, since there is no environment.", stacklevel=3)
    for one in reward if isinstance(reward, list | tuple) else [reward]:
        if isinstance(one, str) and "/" not in one and not Path(one).exists():
            raise WorkbookError(
                f"New texts must be scored, so reward cannot be a column, {one!r}. For ratings, use train_ilql."
            )
    call.read(Columns(prompt=column), wanted="prompts", for_reward=True)
    with call.opened() as run:
        recipe, base = call.recipe, call.load_model()
        config = getattr(recipe, method.name)
        reward = checked_reward(_loaded(reward, recipe.precision), weights, call.texts, call.eval_texts)
        room = base.context - int(np.max(getattr(config, method.limit)))
        (prompts, texts), (unseen, _) = (_fitting(base, one, room) for one in (call.texts, call.eval_texts))
        learner = method(base, prompts, reward, config, seed=recipe.seed)
        report = account(base, texts)
        _try_reward(reward, TextPolicy(base, learner.sampling), learner.prompts, run, report)
        policy = learner.fit(run)
        return call.finish(policy, method.name, report, partial(of_reward, base, policy, unseen, reward))


def _loaded(reward: Any, precision: Precision) -> Any:
    if isinstance(reward, list | tuple):
        return [_loaded(one, precision) for one in reward]
    if not isinstance(reward, str | PathLike):
        return reward
    is_ours = holds_reward_function(Path(reward).expanduser())
    return load_reward_function(Path(reward)) if is_ours else Classifier(str(reward), precision)


def _fitting(model: LanguageModel, texts: Texts, room: int) -> tuple[list[Prompt], Texts]:
    """Without the prompts that leave the response no room. If that is all of them, the learner will say so."""
    prompts = prompt_tokens(model, texts.rows)
    kept = [index for index, prompt in enumerate(prompts) if len(prompt) <= room]
    if len(kept) in (0, len(prompts)):
        return prompts, texts
    long = [prompt.row.where for prompt in prompts if len(prompt) > room]
    warnings.warn(f"Prompts dropped for having over {room} tokens: {len(long)} (first: {long[0]}).", stacklevel=5)
    return [prompts[index] for index in kept], replace(texts[kept], dropped=texts.dropped | {"a long prompt": long})


def _try_reward(reward: Reward, untrained: TextPolicy, prompts: list[Prompt], run: Run, report: dict[str, Any]) -> None:
    """On a few samples, so that a broken one shows before any training does."""
    base, stored = untrained.model, run.identity_of("trial")
    places = [len(prompts) * n // 32 for n in range(32)]
    asked = [prompts[place] for place in places]
    # A run keeps its trial's texts, since another processor or release would sample others.
    responses = stored.get("responses") or untrained.continued(asked).responses
    episodes = build_episodes(asked, responses, base.eos_id)
    with seeded(untrained.sampling.seed), run.watching(survey := partial(Survey, parts_of(reward))):
        apart = scores_apart(reward, base, episodes, asked)
    scores, distinct = apart["reward"].tolist(), [places.index(place) for place in dict.fromkeys(places)]
    report |= spreads(apart, "rewards before training") | {"examples": shown(base, episodes[distinct])}
    announce(report)
    # A function's digest cannot see into every library or file that it uses, but its scores show an edit there.
    rounded = digest([f"{value:.3g}" for value in scores])
    values = {"rewards": computed(rounded, scores), "responses": responses}
    if stored and "responses" not in stored and stored["rewards"] != rounded:
        warnings.warn("This run kept no trial texts, so its reward is checked by its code alone.", stacklevel=4)
    else:
        run.enter_stage("trial", Identity(values, survey(), lambda: {"rewards": rounded}))
    if min(scores) == max(scores):
        warnings.warn(
            f"All of {len(scores)} trial texts got the reward {scores[0]:g}. While rewards are constant, there is "
            "nothing to learn from. Check the function, or give part of the reward for coming close.",
            stacklevel=4,
        )
