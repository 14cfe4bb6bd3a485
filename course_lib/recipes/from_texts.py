"""`train_bc` and `train_ilql`: the calls that learn from a table of texts."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from pydantic.dataclasses import dataclass

from course_lib.core.chat import marked_tokens, with_turn_rewards
from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError, unknown
from course_lib.core.fast.caches import check_disk_space
from course_lib.core.messages import Row, through_last_reply
from course_lib.core.models import LanguageModel
from course_lib.core.rewards import scores_apart, with_dense_rewards
from course_lib.core.templates import Marked
from course_lib.data.arrays import array_pairs
from course_lib.data.columns import Columns
from course_lib.data.tables import fingerprint
from course_lib.data.texts import Texts
from course_lib.methods.cloning import CloningConfig, fit_cloning
from course_lib.methods.evaluation import beta_for_budget, held_out_loss
from course_lib.methods.ilql import ILQL, ILQLConfig
from course_lib.policies.agent import Agent
from course_lib.policies.loading import ModelSource
from course_lib.policies.steering import ILQLPolicy, Steering
from course_lib.policies.text_policy import Sampling, TextPolicy
from course_lib.recipes.calls import Call
from course_lib.recipes.held_out import HeldOut, of_cloning, of_ratings, of_reward, of_turn_rewards, opening_prompts
from course_lib.recipes.reports import (
    TextRecipe,
    announce,
    check_varied,
    checked_reward,
    episodes_and_report,
    refuse_unused,
    split_rows,
    spread,
    spreads,
    steps_for,
)
from course_lib.runtime.config import Count, Positive
from course_lib.runtime.digests import digest
from course_lib.runtime.run import Run
from course_lib.runtime.storage import cache_folder, read_record


@dataclass(frozen=True)
class CloningRecipe(TextRecipe):
    max_tokens: Count = 512
    cloning: CloningConfig = CloningConfig(batch_size=16, microbatch_size=8, sort_batches=8, lr=1e-4)
    sampling: Sampling = Sampling(max_new_tokens=48)

    def sized_for(self, n_rows: int) -> dict[str, Any]:
        steps = {"steps": steps_for(n_rows, self.cloning.batch_size, 2, 30, 5000)}
        return super().sized_for(n_rows) | steps | ({"tuning": "lora"} if self.frozen_weights else {})

    def unused_settings(self) -> dict[str, str]:
        return super().unused_settings() | {"drop_unrated": "cloning reads no ratings"}


def train_bc(
    model: ModelSource,
    data: Any,
    *,
    output_dir: str | Path | None = None,
    eval_data: Any = None,
    text: str | None = None,
    prompt: str | Sequence[str] | None = None,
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
    tables = (data, eval_data)
    call = Call("train_bc", CloningRecipe(), settings, model, tables, encoding, output_dir, num_processes, resume)
    if array_pairs(data):
        refuse_unused("arrays have no columns", text=text, prompt=prompt, response=response, messages=messages)
    call.read(Columns(text, prompt, response, messages))
    if actions is not None:
        if isinstance(actions, str) or not all(isinstance(action, str) and action.strip() for action in actions):
            raise WorkbookError('actions must be a list of texts, such as ["yes", "no"].')
        actions = list(actions)
        for row in [*call.texts.rows, *call.eval_texts.rows]:
            if _action(row) not in actions:
                raise unknown("action", _action(row)[:60], actions, f" after {row.key[-60:]!r}")

    with call.opened(len(call.texts)) as run:
        recipe, base = call.recipe, call.load_model(seq2seq=True)
        if base.is_causal and (recipe.cloning.frozen_encoder_share or recipe.cloning.encoder_lr):
            warnings.warn("frozen_encoder_share and encoder_lr have no effect on a causal model.", stacklevel=2)

        def encoded(texts: Texts) -> tuple[Episodes, dict[str, Any]]:
            return episodes_and_report(base, texts, recipe.max_tokens, actions and _as_choices(base, texts.rows))  # type: ignore[arg-type]

        episodes, report = encoded(call.texts)
        unseen = encoded(call.eval_texts)[0] if call.eval_texts else episodes
        by_prompt = call.is_format_1 and len(call.texts.columns) == 2  # which kept all rows with no prompt together
        keys = [row.prompt if by_prompt else row.key for row in call.texts.rows]
        training, held_out = split_rows(keys, 0.05, 256, recipe.seed)
        announce(report := report | {"rows held out": len(held_out)})
        evaluate = partial(held_out_loss, episodes=episodes[held_out]) if held_out else None
        tuned = fit_cloning(base, episodes[training], recipe.cloning, run, seed=recipe.seed, evaluate=evaluate)
        policy = TextPolicy(tuned, recipe.sampling) if actions is None else Agent(tuned, actions, recipe.sampling)
        return call.finish(policy, "cloning", report, partial(of_cloning, base, policy, unseen, call.eval_texts.rows))


def _action(row: Row) -> str:
    return (through_last_reply(row.response)[-1]["content"] if row.is_chat else row.response).strip()


def _as_choices(model: LanguageModel, rows: Sequence[Row]) -> list[Marked]:
    """With each last turn just as the agent will score it: the action's own tokens, and no space before them."""
    marked = marked_tokens(model, rows)
    for row, action in zip(marked, model.encode([_action(row) for row in rows]), strict=True):
        start = max((place for place, (_, is_action) in enumerate(row, 1) if not is_action), default=0)
        row[start:-1] = [(token, True) for token in action]
    return marked


@dataclass(frozen=True)
class ILQLRecipe(TextRecipe):
    dense: bool = False  # reward each token with the change that it made in the function's score
    clone_first: bool = True  # values learned on the data are of little use to a model that does not write like it
    kl_budget: Positive = 0.4  # nats a token that steering may spend. It decides β, unless `beta` is given
    ilql: ILQLConfig = ILQLConfig(
        tau=0.65,
        td_lambda=0.95,  # a frozen trunk's state forgets most of the text, so V alone cannot hand its reward back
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

    def unused_settings(self) -> dict[str, str]:
        return super().unused_settings() | ({} if self.clone_first else {"cloning": "clone_first is false"})


@dataclass(frozen=True)
class GamesRecipe(ILQLRecipe):
    """The defaults when each turn has a reward. A turn's value must be that of good play later, not of the data's."""

    max_tokens: Annotated[int, Field(ge=2)] = 1024
    ilql: ILQLConfig = replace(ILQLRecipe.ilql, tau=0.9, td_lambda=0.5, alpha=0.3, lr=2e-3, weight_decay=0.1)
    steering: Steering = replace(ILQLRecipe.steering, beta=8, min_p=0.02)
    cloning: CloningConfig = replace(ILQLRecipe.cloning, lr=2e-3)  # an action in the wrong form is no action

    def sized_for(self, n_rows: int) -> dict[str, Any]:
        return super().sized_for(n_rows) | {
            "ilql.steps": steps_for(n_rows, self.ilql.batch_size, 12, 1500, 5000),  # a reward goes back token by token
            "cloning.steps": steps_for(n_rows, self.cloning.batch_size, 1, 60, 300),
        }


def train_ilql(
    model: ModelSource,
    data: Any,
    reward: str | Callable[..., Any] | Sequence[Callable[..., Any]] = "reward",
    *,
    reward_weights: Sequence[float] | None = None,
    output_dir: str | Path | None = None,
    eval_data: Any = None,
    text: str | None = None,
    prompt: str | Sequence[str] | None = None,
    response: str | None = None,
    messages: str | None = None,
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> ILQLPolicy:
    """A policy that steers `model` toward high reward; its `generate` takes the strength as `beta`.

    `data` is whatever `load_table` takes, and `text`, `prompt`, `response` and `messages` name its columns. `reward`
    is a column too, or a function as for `train_ppo`, or a list of functions. Unless `beta` is given, it is chosen to
    spend `kl_budget`. `settings` change any field of `ILQLRecipe`, such as `steps=500`.

    The column may hold a list, with a reward for each of the agent's turns, as `collect` returns.
    """
    tables = (data, eval_data)
    call = Call("train_ilql", ILQLRecipe(), settings, model, tables, encoding, output_dir, num_processes, resume)
    rating = reward if isinstance(reward, str) else None
    if not rating and not all(map(callable, reward if isinstance(reward, list | tuple) else [reward])):
        raise WorkbookError(f"reward must be a column's name or a function of texts, not {reward!r:.60}.")
    if (
        call.stored
        and call.recipe.steering.beta != call.stored["config"]["steering.beta"]
        and "steering.beta" not in call.stored.get("named", ["steering.beta"])
    ):
        raise WorkbookError(
            f"The run in {output_dir} chose its own beta, and another needs no training: use generate(beta=...). "
            "Or give this call another kl_budget, or another output_dir."
        )
    if rating:
        refuse_unused("reward is a column", reward_weights=reward_weights)
    if call.recipe.dense and rating:
        raise WorkbookError("Dense rewards need a function, to score each beginning of a text. A column cannot.")
    columns = Columns(text, prompt, response, messages)
    texts = call.read(columns, rating, drop_unrated=call.recipe.drop_unrated, for_reward=not rating)
    if texts.ratings is not None:
        check_varied(texts.ratings)
    if texts.turn_rewards:
        call.defaults, call.fingerprint = GamesRecipe(), lambda source: digest(fingerprint(source), "by turn")
    if call.eval_texts and bool(texts.turn_rewards) != bool(call.eval_texts.turn_rewards):
        raise WorkbookError(f"{rating!r} has a reward for each turn in only one of data and eval_data.")
    judge: Any = rating or checked_reward(reward, reward_weights, texts, call.eval_texts)

    with call.opened(len(texts)) as run:
        recipe, base = call.recipe, call.load_model()
        unseen = _episodes(base, call.eval_texts, recipe.max_tokens)[0] if call.eval_texts else None
        will_cache = recipe.ilql.n_layers_unfrozen == 0 and not run.is_finished
        episodes, report = rewarded_episodes(base, call.texts, judge, recipe, will_cache * run.num_processes)
        announce(report)
        policy = steer(base, episodes, recipe, run)
        report |= _choose_beta(policy, episodes, call)

        def held_out() -> HeldOut:
            assert unseen is not None
            if texts.turn_rewards:
                return of_turn_rewards(base, policy, unseen, call.eval_texts.rows, episodes)
            if rating:
                return of_ratings(base, policy, unseen, call.eval_texts.rows, texts.ratings or [])
            return of_reward(base, policy, opening_prompts(base, call.eval_texts.rows), judge)

        return call.finish(policy, "ilql", report, held_out)


def _choose_beta(policy: ILQLPolicy, episodes: Episodes, call: Call[ILQLRecipe]) -> dict[str, Any]:
    """What β buys depends on how much one token can change the reward, so no one value suits every reward."""
    budget = call.recipe.kl_budget
    if "steering.beta" in call.named:
        if "kl_budget" in call.given and budget != call.defaults.kl_budget:
            warnings.warn("kl_budget has no effect, since beta is given.", stacklevel=3)
        return {}
    if call.is_format_1 and "kl_budget" not in call.named:
        return {}  # it keeps the β that it was stored with
    if isinstance(call.recipe, GamesRecipe):
        if "kl_budget" not in call.named:
            return {}  # most of a turn's tokens are no choice at all, so a budget for each token suits games badly
        episodes = _from_any_turn(episodes)
    beta, folder = None, call.run.directory
    with suppress(WorkbookError):  # another machine would sample otherwise, and choose another
        if call.run.is_finished and read_record(folder / "results.json")["config"].get("kl_budget") == budget:
            beta = read_record(folder / "policy" / "policy.json")["sampling"]["beta"]
    beta = beta or beta_for_budget(policy, episodes, budget)
    policy.sampling = policy.sampling.updated({"beta": beta})
    print(f"beta: {beta:g}, chosen to spend up to {budget:g} nats a token. generate(beta=...) takes another.")
    return {"beta": beta}


def _from_any_turn(episodes: Episodes) -> Episodes:
    """Each row's prompt goes on to one of its turns: the first, the second, and so on round."""
    mask = episodes.action_mask
    turns = (mask & ~F.pad(mask, (1, -1))).cumsum(1)
    chosen = torch.arange(len(mask))[:, None] % turns[:, -1:] + 1
    return replace(episodes, action_mask=mask & (turns >= chosen))


def rewarded_episodes(
    model: LanguageModel, texts: Texts, reward: Any, recipe: ILQLRecipe, n_caches: int = 0
) -> tuple[Episodes, dict[str, Any]]:
    """A function scores a text as it is after any cut. The disk must have room for `n_caches` of states."""
    episodes, report = _episodes(model, texts, recipe.max_tokens)
    check_disk_space(model, episodes, n_caches, cache_folder())
    if isinstance(reward, str):
        return episodes, report
    if recipe.dense:
        episodes = with_dense_rewards(reward, model, episodes, rows=texts.rows)
        return episodes, report | {"rewards": spread(episodes.returns.tolist())}
    scores = scores_apart(reward, model, episodes, texts.rows)
    return episodes.with_scores(scores["reward"]), report | spreads(scores, "rewards")


def _episodes(model: LanguageModel, texts: Texts, max_tokens: int) -> tuple[Episodes, dict[str, Any]]:
    """With the table's own rewards, if it has any."""
    marked = marked_tokens(model, texts.rows)
    episodes, report = episodes_and_report(model, texts, max_tokens, marked)
    if texts.turn_rewards:
        return with_turn_rewards(episodes, marked, texts.turn_rewards, texts.rows), report
    return (episodes.with_scores(texts.ratings) if texts.ratings else episodes), report


def standardised(episodes: Episodes, is_centred: bool = True) -> Episodes:
    """Returns of mean 0 and deviation 1, so that one β suits stars, percentages and cosines alike."""
    returns = episodes.returns.double()
    check_varied(returns.tolist())
    shift = episodes.with_scores([float(returns.mean()) * is_centred] * len(episodes)).rewards
    return replace(episodes, rewards=(episodes.rewards - shift) / float(returns.std()))


def steer(
    model: LanguageModel, episodes: Episodes, recipe: ILQLRecipe, run: Run | None, stage: str = "ilql"
) -> ILQLPolicy:
    # With γ below 1, a shift at the last turn would be a reason to end a game sooner, or later.
    episodes = standardised(episodes, is_centred=not isinstance(recipe, GamesRecipe))
    if recipe.clone_first:
        unrewarded = replace(episodes, rewards=0 * episodes.rewards.abs())  # so that another reward reuses this stage
        model = fit_cloning(model, unrewarded, recipe.cloning, run, stage=f"{stage}-cloning", seed=recipe.seed)
    return ILQL(model, episodes, recipe.ilql, seed=recipe.seed, steering=recipe.steering).fit(run, stage)
