"""`train_bc`, `train_ilql` and `train_lhts`: the calls that learn from a table of texts."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError, unknown
from course_lib.core.fast.caches import check_room
from course_lib.core.models import LanguageModel
from course_lib.core.rewards import score, with_dense_rewards
from course_lib.data.arrays import array_pairs
from course_lib.data.corpus import Corpus
from course_lib.data.texts import Columns, Texts, read_texts
from course_lib.methods.cloning import CloningConfig, fit_cloning
from course_lib.methods.evaluation import held_out_loss
from course_lib.methods.ilql import ILQL, ILQLConfig
from course_lib.methods.lhts import LHTS, LHTSConfig
from course_lib.policies.agent import Agent
from course_lib.policies.steering import ILQLPolicy, Steering
from course_lib.policies.text_policy import Sampling, TextPolicy
from course_lib.recipes.calls import Call, finish
from course_lib.recipes.reports import (
    Recipe,
    TextRecipe,
    announce,
    check_varied,
    episodes_and_report,
    refuse_unused,
    split_rows,
    spread,
    steps_for,
)
from course_lib.runtime.config import Count
from course_lib.runtime.run import Run
from course_lib.runtime.storage import cache_folder


@dataclass(frozen=True)
class CloningRecipe(TextRecipe):
    max_tokens: Count = 512
    cloning: CloningConfig = CloningConfig(batch_size=16, microbatch_size=8, sort_batches=8, lr=1e-4)
    sampling: Sampling = Sampling(max_new_tokens=48)

    def sized_for(self, n_rows: int) -> dict[str, Any]:
        return super().sized_for(n_rows) | {"steps": steps_for(n_rows, self.cloning.batch_size, 2, 30, 5000)}

    def idle(self) -> dict[str, str]:
        return super().idle() | {"drop_unrated": "cloning reads no ratings"}


def train_bc(
    model: str | Path,
    data: Any,
    *,
    output_dir: str | Path | None = None,
    text: str | None = None,
    prompt: str | None = None,
    response: str | None = None,
    messages: str | None = None,
    actions: Sequence[str] | None = None,
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> TextPolicy:
    """`model`, causal or encoder-decoder, fine-tuned on `data`. A twentieth is held out, for `eval_loss`.

    `data` and its columns are as for `train_ilql`, or `.npy` pairs. With `actions`, the list of possible responses,
    the result is an agent that also has `action_probabilities`. `settings` change any field of `CloningRecipe`.
    """
    call = Call("train_bc", CloningRecipe(), settings, model, data, encoding, output_dir, num_processes, resume)
    if array_pairs(data):
        refuse_unused("arrays have no columns", text=text, prompt=prompt, response=response, messages=messages)
    texts = read_texts(call.data, Columns(text, prompt, response, messages))
    if actions is not None:
        if isinstance(actions, str) or not all(isinstance(action, str) and action.strip() for action in actions):
            raise WorkbookError('actions must be a list of texts, such as ["yes", "no"].')
        actions = list(actions)
        for row in texts.rows:
            if row[-1].text.strip() not in actions:
                raise unknown("action", row[-1].text.strip()[:60], actions, f" after {row[0].text[-60:]!r}")
            row[-1] = row[-1]._replace(text=row[-1].text.strip())  # as the agent will score it

    with call.opened(len(texts)) as run:
        recipe, base = call.recipe, call.load_model(seq2seq=True)
        if base.is_causal and (recipe.cloning.frozen_encoder_share or recipe.cloning.encoder_lr):
            warnings.warn("frozen_encoder_share and encoder_lr have no effect on a causal model.", stacklevel=2)
        episodes, report = episodes_and_report(base, texts, recipe.max_tokens)
        keys = ["".join(turn.text for turn in row[:-1] or row) for row in texts.rows]  # equal prompts stay together
        training, held_out = split_rows(keys, 0.05, 256, recipe.seed)
        announce(report := report | {"rows held out": len(held_out)})
        evaluate = partial(held_out_loss, episodes=episodes[held_out]) if held_out else None
        tuned = fit_cloning(base, episodes[training], recipe.cloning, run, seed=recipe.seed, evaluate=evaluate)
        policy = TextPolicy(tuned, recipe.sampling) if actions is None else Agent(tuned, actions, recipe.sampling)
        return finish(run, policy, "cloning", report)


@dataclass(frozen=True)
class ILQLRecipe(TextRecipe):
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
            "ilql.steps": steps_for(n_rows, self.ilql.batch_size, 12, 100, 5000),
            "cloning.steps": steps_for(n_rows, self.cloning.batch_size, 1, 10, 100),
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
        check_varied(texts.ratings)

    with call.opened(len(texts)) as run:
        recipe, base = call.recipe, call.load_model()
        will_cache = recipe.ilql.n_layers_unfrozen == 0 and not run.is_finished
        episodes, report = rewarded_episodes(base, texts, reward, recipe, will_cache * run.num_processes)
        announce(report)
        return finish(run, steer(base, episodes, recipe, run), "ilql", report)


def rewarded_episodes(
    model: LanguageModel, texts: Texts, reward: str | Callable[..., Any], recipe: ILQLRecipe, n_caches: int = 0
) -> tuple[Episodes, dict[str, Any]]:
    """A function scores each episode as it is after any cut. The disk must have room for `n_caches` of states."""
    episodes, report = episodes_and_report(model, texts, recipe.max_tokens)
    check_room(model, episodes, n_caches, cache_folder())
    if isinstance(reward, str):
        return episodes.with_scores(texts.ratings or []), report
    if recipe.dense:
        episodes = with_dense_rewards(reward, model, episodes)
    else:
        episodes = episodes.with_scores(score(reward, model, episodes))
    return episodes, report | {"rewards": spread(episodes.returns.tolist())}


def standardised(episodes: Episodes) -> Episodes:
    """Returns of mean 0 and deviation 1, so that one β suits stars, percentages and cosines alike."""
    returns = episodes.returns.double()
    check_varied(returns.tolist())
    shift = episodes.with_scores([float(returns.mean())] * len(episodes)).rewards
    return replace(episodes, rewards=(episodes.rewards - shift) / float(returns.std()))


def steer(
    model: LanguageModel, episodes: Episodes, recipe: ILQLRecipe, run: Run | None, stage: str = "ilql"
) -> ILQLPolicy:
    episodes = standardised(episodes)
    if recipe.clone_first:
        unrewarded = replace(episodes, rewards=0 * episodes.rewards.abs())  # so that another reward reuses this stage
        model = fit_cloning(model, unrewarded, recipe.cloning, run, stage=f"{stage}-cloning", seed=recipe.seed)
    return ILQL(model, episodes, recipe.ilql, seed=recipe.seed, steering=recipe.steering).fit(run, stage)


@dataclass(frozen=True)
class LHTSRecipe(Recipe):
    lhts: LHTSConfig = LHTSConfig(steps=60, lr=1e-3)


def train_lhts(
    model: str | Path,
    data: Any = None,
    *,
    output_dir: str | Path | None = None,
    text: str = "text",
    prompts: Sequence[str] = ("",),
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> TextPolicy:
    """`model` with a LoRA adapter for the long-horizon `temperature`, by default 0.9.

    It learns from the corpus `data`, or with none from its own continuations of `prompts`. `settings` change any
    field of `LHTSRecipe`.
    """
    call = Call("train_lhts", LHTSRecipe(), settings, model, data, encoding, output_dir, num_processes, resume)
    if isinstance(prompts, str) or not all(isinstance(prompt, str) for prompt in prompts):
        raise WorkbookError('prompts must be a list of strings, such as ["The film was"].')
    if data is None:
        refuse_unused("there is no data", text=text != "text")
    corpus = None if data is None else Corpus(call.data, text)
    with call.opened() as run:
        recipe, base = call.recipe, call.load_model()
        if corpus and recipe.lhts.source != "mix" and list(prompts) != [""]:
            warnings.warn("prompts are not trained on, since nothing is sampled. Set source='mix'.", stacklevel=2)
        announce(report := {"text": corpus.report if corpus else "the model's own samples"})
        policy = LHTS(base, recipe.lhts, prompts=list(prompts), corpus=corpus, seed=recipe.seed).fit(run)
        return finish(run, policy, "lhts", report)
