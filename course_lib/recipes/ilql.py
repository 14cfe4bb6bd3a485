"""`train_ilql`: steer a model with rated texts, or with texts and a function that scores them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.data.texts import Columns, Texts, read_texts
from course_lib.methods.cloning import CloningConfig, fit_cloning
from course_lib.methods.ilql.cache import check_room
from course_lib.methods.ilql.config import ILQLConfig, Steering
from course_lib.methods.ilql.policy import ILQLPolicy
from course_lib.methods.ilql.training import fit_ilql
from course_lib.methods.rewards import score, with_dense_rewards
from course_lib.recipes import common
from course_lib.recipes.calls import Call
from course_lib.runtime.run import Run


@dataclass(frozen=True)
class ILQLRecipe(common.TextRecipe):
    dense: bool = False  # reward each token with the change that it made in the function's score
    clone_first: bool = True  # values learned on the data are of little use to a model that does not write like it
    ilql: ILQLConfig = ILQLConfig(
        tau=0.65,
        lr=7e-4,
        trunk_lr=2e-5,
        weight_decay=3,
        heads="factored",
        n_layers_unfrozen=0,
        cql_scale=0,
        log_every=20,
    )
    steering: Steering = Steering(max_new_tokens=24, top_k=20, beta=6)
    cloning: CloningConfig = CloningConfig(batch_size=16, sort_batches=8, tuning="lora", log_every=5)

    def sized_for(self, n_rows: int) -> dict[str, Any]:
        return super().sized_for(n_rows) | {
            "ilql.steps": common.steps_for(n_rows, self.ilql.batch_size, 12, 100, 5000),
            "cloning.steps": common.steps_for(n_rows, self.cloning.batch_size, 1, 10, 100),
        }

    def idle(self) -> dict[str, str]:
        return super().idle() | ({} if self.clone_first else {"cloning": "clone_first is false"})


def train_ilql(
    model: str | Path,
    data: Any,
    reward: str | Callable[..., Any] = "reward",
    *,
    output_dir: str | Path | None = None,
    text: str | None = None,
    prompt: str | None = None,
    response: str | None = None,
    messages: str | None = None,
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> ILQLPolicy:
    """A policy that steers `model` toward high reward; its `generate` takes the strength as `beta`.

    `data` is whatever `load_table` takes, and `text`, `prompt`, `response` and `messages` name its columns. `reward`
    is a column too, or a function from a list of texts to a list of numbers. `settings` change any field of
    `ILQLRecipe`, such as `steps=500`.
    """
    call = Call("train_ilql", ILQLRecipe(), settings, model, data, encoding, output_dir, num_processes, resume)
    recipe = call.recipe
    if not isinstance(reward, str) and not callable(reward):
        raise WorkbookError(f"reward must be a column's name or a function of texts, not {reward!r:.60}.")
    if recipe.dense and isinstance(reward, str):
        raise WorkbookError("Dense rewards need a function, to score each beginning of a text. A column cannot.")
    columns = Columns(text, prompt, response, messages)
    texts = read_texts(call.data, columns, reward if isinstance(reward, str) else None, recipe.drop_unrated)
    if texts.ratings is not None:
        common.check_varied(texts.ratings)

    with call.opened(len(texts)) as run:
        recipe, base = call.recipe, call.load_model()
        will_cache = recipe.ilql.n_layers_unfrozen == 0 and not run.is_finished
        episodes, report = rewarded_episodes(base, texts, reward, recipe, will_cache * run.num_processes)
        common.announce(report)
        return call.finish(steer(base, episodes, recipe, run), "ilql", report)


def rewarded_episodes(
    model: LanguageModel, texts: Texts, reward: str | Callable[..., Any], recipe: ILQLRecipe, n_caches: int = 0
) -> tuple[Episodes, dict[str, Any]]:
    """A function scores each episode as it is after any cut. The disk must have room for `n_caches` of states."""
    episodes, report = common.episodes_and_report(model, texts, recipe.max_tokens)
    check_room(model, episodes, n_caches)
    if isinstance(reward, str):
        return episodes.with_scores(texts.ratings or []), report
    if recipe.dense:
        episodes = with_dense_rewards(reward, model, episodes)
    else:
        episodes = episodes.with_scores(score(reward, model, episodes))
    return episodes, report | {"rewards": common.spread(episodes.returns.tolist())}


def standardised(episodes: Episodes) -> Episodes:
    """Returns of mean 0 and deviation 1, so that one β suits stars, percentages and cosines alike."""
    returns = episodes.returns.double()
    common.check_varied(returns.tolist())
    shift = episodes.with_scores([float(returns.mean())] * len(episodes)).rewards
    return replace(episodes, rewards=(episodes.rewards - shift) / float(returns.std()))


def steer(
    model: LanguageModel, episodes: Episodes, recipe: ILQLRecipe, run: Run | None, stage: str = "ilql"
) -> ILQLPolicy:
    episodes = standardised(episodes)
    if recipe.clone_first:
        unrewarded = replace(episodes, rewards=0 * episodes.rewards.abs())  # so that another reward reuses this stage
        model = fit_cloning(model, unrewarded, recipe.cloning, run, stage=f"{stage}-cloning", seed=recipe.seed)
    return fit_ilql(model, episodes, recipe.ilql, run, stage=stage, seed=recipe.seed, steering=recipe.steering)
