"""`train_ppo`: tune a model on its own continuations of prompts, against a reward."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from course_lib.core.classifier import Classifier
from course_lib.core.errors import WorkbookError
from course_lib.core.pretrained import load_language_model
from course_lib.data.names import first_of
from course_lib.data.tables import name_of, read_parts
from course_lib.data.texts import text_cells
from course_lib.methods.policy import Sampling, TextPolicy
from course_lib.methods.ppo.config import PPOConfig
from course_lib.methods.ppo.training import fit_ppo
from course_lib.methods.rewards import score
from course_lib.recipes import common
from course_lib.recipes.reward_model import load_reward_function
from course_lib.runtime.digests import digest
from course_lib.runtime.seeding import seeded


@dataclass(frozen=True)
class PPORecipe(common.Recipe):
    ppo: PPOConfig = PPOConfig(
        steps=30, batch_size=64, minibatch_size=32, epochs=2, lr=5e-4, head_lr=2e-4, schedule="linear", kl_coef=0.02
    )


def train_ppo(
    model: str | Path,
    data: Any,
    reward: Callable[..., Any] | str | Path,
    *,
    output_dir: str | Path | None = None,
    prompt: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> TextPolicy:
    """`model` with a LoRA adapter that earns more reward on the prompts in `data`.

    `reward` is a function of `texts`, or of `prompts` and `responses`, that returns a number for each; or the folder
    of a `train_reward_model` run; or a classifier's name, for its log-odds. `settings` change any field of
    `PPORecipe`. The default `kl_coef` suits rewards that differ by about 1.
    """
    recipe = PPORecipe().updated(settings)
    if isinstance(reward, str) and "/" not in reward and not Path(reward).exists():
        raise WorkbookError(
            f"PPO scores new texts, so reward cannot be a column, {reward!r}. For ratings, use train_ilql."
        )
    prompts, report = read_prompts(data, prompt)
    with common.open_run("train_ppo", model, data, recipe, output_dir, num_processes, resume) as run:
        base = load_language_model(model, recipe.precision)
        scorer: Any = reward
        if isinstance(reward, str | PathLike):
            is_ours = (Path(reward).expanduser() / "reward" / "reward.json").exists()
            scorer = load_reward_function(reward) if is_ours else Classifier(reward, recipe.precision)

        # A trial, so that a reward that is broken shows before any training does.
        trial = TextPolicy(base, Sampling(recipe.ppo.response_length[1], seed=recipe.seed))
        with seeded(recipe.seed):
            scores = score(scorer, base, trial.sample([prompts[len(prompts) * n // 32] for n in range(32)])).tolist()
        common.announce(report := report | {"rewards before training": common.spread(scores)})
        # A function's digest cannot see into every library or file that it uses, but its scores show an edit there.
        run.enter_stage("trial", {"rewards": digest([f"{value:.3g}" for value in scores])})
        if min(scores) == max(scores):
            warnings.warn(
                f"All of {len(scores)} trial texts got the reward {scores[0]:g}. While rewards are constant, PPO has "
                "nothing to learn from. Check the function, or give part of the reward for coming close.",
                stacklevel=2,
            )
        return common.finish(run, fit_ppo(base, prompts, scorer, recipe.ppo, run, seed=recipe.seed), "ppo", report)


def read_prompts(source: Any, column: str | None) -> tuple[list[str], dict[str, Any]]:
    prompts: list[str] = []
    empty: list[str] = []
    for part in read_parts(source, [column] if column else []):
        cells = text_cells(part, column or first_of(part.table.column_names, ("prompt", "input", "text")))
        prompts += filter(None, cells)
        empty += [part.place(index) for index, cell in enumerate(cells) if not cell]
    if not prompts:
        raise WorkbookError(f"There are no prompts in {name_of(source)}: every row is empty.")
    return prompts, common.account(len(prompts), {"no text": empty})
