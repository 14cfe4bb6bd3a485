"""`train_ppo` and `train_grpo`: tune a model on its own continuations of prompts, against a reward."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from course_lib.core.classifier import Classifier
from course_lib.core.episodes import build_episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.data.names import first_of
from course_lib.data.tables import name_of, read_parts
from course_lib.data.texts import text_cells
from course_lib.methods.grpo import GRPOConfig, fit_grpo
from course_lib.methods.online import encoded_prompts
from course_lib.methods.policy import Sampling, TextPolicy
from course_lib.methods.ppo.config import PPOConfig
from course_lib.methods.ppo.training import fit_ppo
from course_lib.methods.preferences.function import holds_reward_function, load_reward_function
from course_lib.methods.rewards import Reward, score
from course_lib.recipes import common
from course_lib.recipes.calls import Call
from course_lib.runtime.code import Survey
from course_lib.runtime.digests import digest
from course_lib.runtime.identity import Identity, computed
from course_lib.runtime.run import Run
from course_lib.runtime.seeding import seeded


@dataclass(frozen=True)
class PPORecipe(common.Recipe):
    ppo: PPOConfig = PPOConfig(
        steps=30, batch_size=64, minibatch_size=32, epochs=2, lr=5e-4, head_lr=2e-4, schedule="linear", kl_coef=0.02
    )


@dataclass(frozen=True)
class GRPORecipe(common.Recipe):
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
    prompts, report = read_prompts(call.data, prompt, reward)
    with call.opened() as run:
        recipe, base = call.recipe, call.load_model()
        encoded_prompts(base, prompts, most := recipe.ppo.response_length[1], "response_length")
        scorer = _tried_reward(reward, base, prompts, most, recipe, run, report)
        return call.finish(fit_ppo(base, prompts, scorer, recipe.ppo, run, seed=recipe.seed), "ppo", report)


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
    prompts, report = read_prompts(call.data, prompt, reward)
    with call.opened() as run:
        recipe, base = call.recipe, call.load_model()
        encoded_prompts(base, prompts, most := recipe.grpo.max_new_tokens, "max_new_tokens")
        scorer = _tried_reward(reward, base, prompts, most, recipe, run, report)
        return call.finish(fit_grpo(base, prompts, scorer, recipe.grpo, run, seed=recipe.seed), "grpo", report)


def _tried_reward(
    reward: Any,
    base: LanguageModel,
    prompts: list[str],
    max_new_tokens: int,
    recipe: common.Recipe,
    run: Run,
    report: dict[str, Any],
) -> Reward:
    """Loaded if it is a name, and tried on a few samples, so that a broken one shows before any training does."""
    if isinstance(reward, str | PathLike):
        is_ours = holds_reward_function(Path(reward).expanduser())
        reward = load_reward_function(Path(reward)) if is_ours else Classifier(str(reward), recipe.precision)
    asked, stored = [prompts[len(prompts) * n // 32] for n in range(32)], run.identity_of("trial")
    # A run keeps its trial's texts, since another processor or release would sample others.
    responses = (
        stored.get("responses") or TextPolicy(base, Sampling(max_new_tokens, seed=recipe.seed)).sample(asked).responses
    )
    with seeded(recipe.seed), run.watching(survey := partial(Survey, {"reward": reward})):
        scores = score(reward, base, build_episodes(base.encode_prompts(asked), responses, base.eos_id)).tolist()
    report["rewards before training"] = common.spread(scores)
    common.announce(report)
    # A function's digest cannot see into every library or file that it uses, but its scores show an edit there.
    rounded = digest([f"{value:.3g}" for value in scores])
    values = {"rewards": computed(rounded, scores), "responses": responses}
    if stored and "responses" not in stored and stored["rewards"] != rounded:
        warnings.warn("This run kept no trial texts, so its reward is checked by its code alone.", stacklevel=3)
    else:
        run.enter_stage("trial", Identity(values, survey(), lambda: {"rewards": rounded}))
    if min(scores) == max(scores):
        warnings.warn(
            f"All of {len(scores)} trial texts got the reward {scores[0]:g}. While rewards are constant, there is "
            "nothing to learn from. Check the function, or give part of the reward for coming close.",
            stacklevel=3,
        )
    return reward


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
    return prompts, common.account(len(prompts), {"no text": empty})
