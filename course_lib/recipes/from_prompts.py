"""`train_ppo` and `train_grpo`: tune a model on its own continuations of prompts, against a reward."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from course_lib.core.episodes import build_episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.judges import Classifier
from course_lib.core.rewards import Reward, score
from course_lib.core.seeding import seeded
from course_lib.data.cells import first_of
from course_lib.data.tables import name_of, read_parts
from course_lib.data.texts import text_cells
from course_lib.methods.grpo import GRPO, GRPOConfig
from course_lib.methods.online import OnlineLearner
from course_lib.methods.ppo import PPO, PPOConfig
from course_lib.policies.reward_function import holds_reward_function, load_reward_function
from course_lib.policies.text_policy import TextPolicy
from course_lib.recipes.calls import Call, finish
from course_lib.recipes.reports import Recipe, account, announce, spread
from course_lib.runtime.digests import digest
from course_lib.runtime.identity import Identity, computed
from course_lib.runtime.run import Run
from course_lib.runtime.survey import Survey


@dataclass(frozen=True)
class PPORecipe(Recipe):
    ppo: PPOConfig = PPOConfig(
        steps=30, batch_size=64, minibatch_size=32, epochs=2, lr=5e-4, head_lr=2e-4, schedule="linear", kl_coef=0.02
    )


@dataclass(frozen=True)
class GRPORecipe(Recipe):
    grpo: GRPOConfig = GRPOConfig(steps=30, minibatch_size=32, lr=1e-3, schedule="linear")


def train_ppo(
    model: str | Path,
    data: Any,
    reward: Callable[..., Any] | str | Path,
    *,
    output_dir: str | Path | None = None,
    prompt: str | None = None,
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> TextPolicy:
    """`model` with a LoRA adapter that earns more reward on the prompts in `data`.

    `reward` is a function of `texts`, or of `prompts` and `responses`, that returns a number for each; or the folder
    of a `train_reward_model` run; or a classifier's name, for its log-odds. `settings` change any field of
    `PPORecipe`. The default `kl_coef` suits rewards that differ by about 1.
    """
    call = Call("train_ppo", PPORecipe(), settings, model, data, encoding, output_dir, num_processes, resume)
    return _train_online(PPO, call, prompt, reward)


def train_grpo(
    model: str | Path,
    data: Any,
    reward: Callable[..., Any] | str | Path,
    *,
    output_dir: str | Path | None = None,
    prompt: str | None = None,
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> TextPolicy:
    """Like `train_ppo`, with no value model: each response is measured against others to the same prompt.

    `settings` change any field of `GRPORecipe`. Advantages are standardised, so the reward's units do not matter.
    """
    call = Call("train_grpo", GRPORecipe(), settings, model, data, encoding, output_dir, num_processes, resume)
    return _train_online(GRPO, call, prompt, reward)


def _train_online(method: type[OnlineLearner], call: Call, column: str | None, reward: Any) -> TextPolicy:
    prompts, report = read_prompts(call.data, column, reward)
    with call.opened() as run:
        recipe, base = call.recipe, call.load_model()
        if isinstance(reward, str | PathLike):
            is_ours = holds_reward_function(Path(reward).expanduser())
            reward = load_reward_function(Path(reward)) if is_ours else Classifier(str(reward), recipe.precision)
        learner = method(base, prompts, reward, getattr(recipe, method.name), seed=recipe.seed)
        _try_reward(reward, TextPolicy(base, learner.sampling), prompts, run, report)
        return finish(run, learner.fit(run), method.name, report)


def _try_reward(reward: Reward, untrained: TextPolicy, prompts: list[str], run: Run, report: dict[str, Any]) -> None:
    """On a few samples, so that a broken one shows before any training does."""
    base, asked, stored = (
        untrained.model,
        [prompts[len(prompts) * n // 32] for n in range(32)],
        run.identity_of("trial"),
    )
    # A run keeps its trial's texts, since another processor or release would sample others.
    responses = stored.get("responses") or untrained.sample(asked).responses
    with seeded(untrained.sampling.seed), run.watching(survey := partial(Survey, {"reward": reward})):
        scores = score(reward, base, build_episodes(base.encode_prompts(asked), responses, base.eos_id)).tolist()
    report["rewards before training"] = spread(scores)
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


def read_prompts(source: Any, column: str | None, reward: Any) -> tuple[list[str], dict[str, Any]]:
    if isinstance(reward, str) and "/" not in reward and not Path(reward).exists():
        raise WorkbookError(
            f"New texts must be scored, so reward cannot be a column, {reward!r}. For ratings, use train_ilql."
        )
    prompts: list[str] = []
    empty: list[str] = []
    for part in read_parts(source, [column] if column else []):
        cells = text_cells(part, column or first_of(part.table.column_names, ("prompt", "input", "text")))
        prompts += filter(None, cells)
        empty += [part.place(index) for index, cell in enumerate(cells) if not cell]
    if not prompts:
        raise WorkbookError(f"There are no prompts in {name_of(source)}: every row is empty.")
    return prompts, account(len(prompts), {"no text": empty})
