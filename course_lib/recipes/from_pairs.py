"""`train_dpo` and `train_reward_model`: the calls that learn from comparisons."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

from pydantic.dataclasses import dataclass

from course_lib.core.chat import marked_episodes, marked_tokens, shown, turn_episodes
from course_lib.core.episodes import Pairs, shorten
from course_lib.core.errors import WorkbookError
from course_lib.core.messages import Row
from course_lib.core.models import LanguageModel
from course_lib.core.templates import common_start
from course_lib.data.columns import Columns
from course_lib.data.texts import Texts
from course_lib.methods.cloning import DEFAULT_SAMPLING
from course_lib.methods.dpo import DPO, DPOConfig
from course_lib.methods.reward_model import BradleyTerry, RewardConfig
from course_lib.policies.loading import ModelSource
from course_lib.policies.reward_function import RewardFunction, encode_for_scoring
from course_lib.policies.text_policy import Sampling, TextPolicy, save_model
from course_lib.recipes.calls import Call, Folder, is_stored
from course_lib.recipes.held_out import evaluate_dpo, evaluate_reward_model
from course_lib.recipes.reports import (
    Recipe,
    TextRecipe,
    check_varied,
    describe_rows,
    print_report,
    refuse_unused,
    split_rows,
)
from course_lib.runtime.config import Count

Comparisons = list[tuple[Row, Row]]  # the chosen side of each, and the rejected


def split_pairs(texts: Texts, seed: int) -> tuple[Comparisons, Comparisons]:
    """Return the pairs to train on, and a tenth that is held out."""
    training, watched = split_rows([row.key for row in texts.rows], 0.1, 256, seed)
    return _comparisons(texts[training]), _comparisons(texts[watched])


def _comparisons(texts: Texts) -> Comparisons:
    return list(zip(texts.rows, texts.rejected or [], strict=True))


@dataclass(frozen=True)
class DPORecipe(Recipe):
    max_tokens: Count = 256  # of a prompt and a response together
    dpo: DPOConfig = DPOConfig()
    sampling: Sampling = DEFAULT_SAMPLING

    def defaults_for(self, n_rows: int) -> dict[str, Any]:
        return super().defaults_for(n_rows) | {"steps": self.dpo.default_steps(n_rows)}


def train_dpo(
    model: ModelSource,
    data: Any,
    *,
    output_dir: Folder | None = None,
    eval_data: Any = None,
    prompt: str | Sequence[str] | None = None,
    chosen: str = "chosen",
    rejected: str = "rejected",
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool | None = None,
    **settings: Any,
) -> TextPolicy:
    """Return `model` with a LoRA adapter that prefers the chosen responses. A tenth of the data is held out.

    `data` has the columns `chosen` and `rejected`, as texts or messages, and perhaps a prompt. `settings` change any
    field of `DPORecipe`.
    """
    tables = (data, eval_data)
    call = Call("train_dpo", DPORecipe(), settings, model, tables, encoding, output_dir, num_processes, resume)
    texts = call.read(Columns(prompt=prompt, pair=(chosen, rejected)), wanted="pairs")

    with call.opened(len(split_pairs(texts, call.recipe.seed)[0])) as run:
        recipe, base = call.recipe, call.load_model()
        limit, (training, watched) = max(2, min(recipe.max_tokens, base.context)), split_pairs(call.texts, recipe.seed)
        pairs, n_cut = tokenize_pairs(base, training, limit)
        report = describe_rows(base, call.texts) | {
            "pairs to train on": len(pairs),
            "pairs held out": len(watched),
            f"pairs cut at {limit} tokens": n_cut,
            "pairs of equal tokens, which teach nothing": len(pairs) - len(pairs.distinct() or ()),
            "examples": _examples(base, call.texts, limit),
        }
        held_out, eval_set = (
            tokenize_pairs(base, one, limit)[0] if one else None for one in (watched, _comparisons(call.eval_texts))
        )
        print_report(report)
        policy = DPO(base, pairs, recipe.dpo, seed=recipe.seed, sampling=recipe.sampling, held_out=held_out).fit(run)
        return call.finish(
            policy,
            "dpo",
            report,
            partial(evaluate_dpo, base, policy, eval_set or pairs, _first_rows(base, call.eval_texts)),
        )


def _examples(model: LanguageModel, texts: Texts, limit: int) -> list[str]:
    return shown(model, turn_episodes(model, marked_tokens(model, _first_rows(model, texts)), limit))


def _first_rows(model: LanguageModel, texts: Texts) -> list[Row]:
    """Return a few rows to show. Where two texts have no prompt, the words that both begin with serve as one."""
    rows = texts.rows[:3]
    for index, (row, other) in enumerate(zip(rows, texts.rejected or [], strict=False)):
        if not row.is_chat and not row.prompt and model.string_prompt != "user_turn":
            shared = common_start(row.response, other.response).rpartition(" ")[0]
            rows[index] = Row(shared, row.response[len(shared) :])
    return rows


def tokenize_pairs(model: LanguageModel, rows: Comparisons, limit: int) -> tuple[Pairs, int]:
    """Tokenize pairs. Return them, and how many were truncated.

    A prefix that both responses share cancels in the loss, so it becomes part of the prompt. Both sides keep the very
    same prompt, even when it has to be shortened.
    """
    prompts, responses, n_cut = [], [], 0
    for better, worse in zip(*(marked_tokens(model, side) for side in zip(*rows, strict=True)), strict=True):
        first_action = [is_action for _, is_action in better].index(True)
        alike = next((at for at, (a, b) in enumerate(zip(better, worse, strict=False)) if a != b), first_action)
        longer = max(len(better), len(worse)) - alike
        n_cut += alike + longer > limit
        prompts.append(shorten([token for token, _ in better[:alike]], max(limit - longer, limit // 2)))
        responses.append((better[alike:], worse[alike:]))
    chosen, rejected = (marked_episodes(model, prompts, side, limit) for side in zip(*responses, strict=True))
    return Pairs(chosen, rejected), n_cut


@dataclass(frozen=True)
class RewardRecipe(TextRecipe):
    max_tokens: Count = 256
    reward: RewardConfig = RewardConfig()

    def defaults_for(self, n_rows: int) -> dict[str, Any]:
        return {"steps": self.reward.default_steps(n_rows)}


def train_reward_model(
    model: ModelSource,
    data: Any,
    reward: str | None = None,
    *,
    output_dir: Folder | None = None,
    eval_data: Any = None,
    text: str | None = None,
    prompt: str | Sequence[str] | None = None,
    response: str | None = None,
    messages: str | None = None,
    chosen: str = "chosen",
    rejected: str = "rejected",
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool | None = None,
    **settings: Any,
) -> RewardFunction:
    """Return a function from a list of texts or conversations to a list of numbers. A tenth of the data is held out.

    `data` has the columns `chosen` and `rejected`, and perhaps a prompt. Or `reward` names a column of ratings, and
    texts are compared by those. `settings` change any field of `RewardRecipe`.
    """
    name, tables = "train_reward_model", (data, eval_data)
    call = Call(name, RewardRecipe(), settings, model, tables, encoding, output_dir, num_processes, resume)
    if reward is None:
        reason = "with no column of ratings as reward, it reads chosen and rejected"
        refuse_unused(reason, text=text, response=response, messages=messages)
        texts, split = call.read(Columns(prompt=prompt, pair=(chosen, rejected)), wanted="pairs"), split_pairs
    elif isinstance(reward, str):
        refuse_unused("it compares by ratings", chosen=chosen != "chosen", rejected=rejected != "rejected")
        texts = call.read(Columns(text, prompt, response, messages), reward, drop_unrated=call.recipe.drop_unrated)
        split = _split_ratings
    else:
        raise WorkbookError(
            "reward must be the name of a column of ratings. A function needs no model to stand for it."
        )

    with call.opened(len(split(texts, call.recipe.seed)[0]), reward) as run:
        recipe, base = call.recipe, call.load_model()
        limit, (training, watched) = min(recipe.max_tokens, base.context), split(call.texts, recipe.seed)
        others = _by_rating(call.eval_texts, random.Random(0), 1) if reward else _comparisons(call.eval_texts)
        if call.eval_texts and not others:
            raise WorkbookError(
                "The ratings in eval_data are all equal, so none can be compared. Give some that differ."
            )

        def as_pairs(rows: Comparisons) -> Pairs:
            return Pairs(*(encode_for_scoring(base, side, limit) for side in zip(*rows, strict=True)))

        pairs, held_out, eval_set = (
            as_pairs(training),
            *(as_pairs(rows) if rows else None for rows in (watched, others)),
        )
        n_pairs, n_watched = (len((one and one.distinct()) or ()) for one in (pairs, held_out))
        if n_pairs == 0:
            raise WorkbookError(f"In every pair, both texts are the same when cut to {limit} tokens. Raise max_tokens.")
        report = describe_rows(base, call.texts) | {
            "pairs to train on": n_pairs,
            "pairs held out": n_watched,
            f"texts that reach {limit} tokens": sum(int((one.lengths >= limit).sum()) for one in vars(pairs).values()),
            "pairs dropped for being equal once cut": len(training) + len(watched) - n_pairs - n_watched,
            "examples": _examples(base, call.texts, limit),
        }
        print_report(report)

        trained = BradleyTerry(base, pairs, recipe.reward, seed=recipe.seed, held_out=held_out).fit(run)
        is_new = not is_stored(run, "sft", "reward")
        if is_new:
            base_folder = run.directory.resolve() / "sft"
            save_model(base, base_folder)  # so that the run needs no other file
            trained.save(run.directory / "reward", str(base_folder))
        call.write_results("reward", report, partial(evaluate_reward_model, trained, eval_set or pairs, others), is_new)
        return RewardFunction(trained, limit)


def _split_ratings(texts: Texts, seed: int) -> tuple[Comparisons, Comparisons]:
    check_varied(texts.ratings or [])
    generator = random.Random(seed)
    training, watched = (_by_rating(texts[rows], generator) for rows in split_rows(texts.whole, 0.1, 256, seed))
    if not training:
        raise WorkbookError("Nearly all the ratings are equal. Give more that differ.")
    return training, watched


def _by_rating(texts: Texts, generator: random.Random, rounds: int | None = None) -> Comparisons:
    """Pair each text with another at random, in each round. Ties teach nothing, and are left out."""
    rows, ratings = list(range(len(texts))), texts.ratings or []
    meetings = [(row, generator.choice(rows)) for row in rows * (rounds or max(2, 64 // max(len(rows), 1)))]
    ranked = [sorted(pair, key=ratings.__getitem__) for pair in meetings if ratings[pair[0]] != ratings[pair[1]]]
    return [(texts.rows[better], texts.rows[worse]) for worse, better in ranked]
