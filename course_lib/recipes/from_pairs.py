"""`train_dpo` and `train_reward_model`: the calls that learn from comparisons."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from course_lib.core.episodes import Episodes, Pairs, build_episodes, shorten
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import save_language_model
from course_lib.data.cells import has_all
from course_lib.data.tables import name_of, read_parts
from course_lib.data.texts import Columns, prompt_and_response, read_texts, text_cells
from course_lib.methods.dpo import DPO, DPOConfig
from course_lib.methods.reward_model import BradleyTerry, RewardConfig
from course_lib.policies.reward_function import RewardFunction, as_episodes
from course_lib.policies.text_policy import Sampling, TextPolicy
from course_lib.recipes.calls import Call, finish, write_results
from course_lib.recipes.reports import (
    Recipe,
    TextRecipe,
    account,
    announce,
    check_varied,
    refuse_unused,
    split_rows,
    spread,
    steps_for,
)
from course_lib.runtime.config import Count
from course_lib.runtime.storage import atomic_folder, is_sound, saving


class TextPair(NamedTuple):
    prompt: str  # may be empty
    chosen: str
    rejected: str


def read_comparisons(
    source: Any, prompt: str | None, chosen: str, rejected: str, seed: int
) -> tuple[list[TextPair], list[TextPair], dict[str, Any]]:
    """Those to train on, those held out, and what became of every row."""
    rows = []
    dropped: dict[str, list[str]] = {"no text": [], "two equal texts": []}
    for part in read_parts(source, [chosen, rejected]):
        has_prompts = prompt or has_all(part.table.column_names, ["prompt"])
        prompts = text_cells(part, prompt or "prompt") if has_prompts else [""] * len(part.table)
        cells = zip(prompts, text_cells(part, chosen), text_cells(part, rejected), strict=True)
        for index, (opening, *pair) in enumerate(cells):
            if not all(pair) or pair[0] == pair[1]:
                dropped["two equal texts" if all(pair) else "no text"].append(part.place(index))
            else:
                rows.append(TextPair(opening, *(prompt_and_response(opening, text)[1].text for text in pair)))
    if not rows:
        raise WorkbookError(f"There is nothing to compare in {name_of(source)}: no row has two different texts.")
    sides = split_rows([row.prompt or row.chosen for row in rows], 0.1, 256, seed)
    training, held_out = ([rows[row] for row in side] for side in sides)
    return training, held_out, account(len(rows), dropped)


@dataclass(frozen=True)
class DPORecipe(Recipe):
    max_tokens: Count = 256  # of a prompt and a response together
    dpo: DPOConfig = DPOConfig(batch_size=16, microbatch_size=4, sort_batches=8, lr=3e-4)
    sampling: Sampling = Sampling(max_new_tokens=48)

    def sized_for(self, n_rows: int) -> dict[str, Any]:
        return super().sized_for(n_rows) | {"steps": steps_for(n_rows, self.dpo.batch_size, 1, 30, 5000)}


def train_dpo(
    model: str | Path,
    data: Any,
    *,
    output_dir: str | Path | None = None,
    prompt: str | None = None,
    chosen: str = "chosen",
    rejected: str = "rejected",
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> TextPolicy:
    """`model` with a LoRA adapter that prefers the chosen responses. A tenth of the data is held out, for its accuracy.

    `data` has the columns `chosen` and `rejected`, and perhaps a prompt. `settings` change any field of `DPORecipe`.
    """
    call = Call("train_dpo", DPORecipe(), settings, model, data, encoding, output_dir, num_processes, resume)
    training, held_out, report = read_comparisons(call.data, prompt, chosen, rejected, call.recipe.seed)

    with call.opened(len(training)) as run:
        recipe, base = call.recipe, call.load_model()
        limit = max(2, min(recipe.max_tokens, base.context))
        pairs, n_cut = pairs_of(base, training, limit)
        report |= {
            "pairs to train on": len(pairs),
            "pairs held out": len(held_out),
            f"pairs cut at {limit} tokens": n_cut,
            "pairs of equal tokens, which teach nothing": len(pairs) - len(pairs.distinct() or ()),
        }
        announce(report)
        watched = pairs_of(base, held_out, limit)[0] if held_out else None
        policy = DPO(base, pairs, recipe.dpo, seed=recipe.seed, sampling=recipe.sampling, held_out=watched).fit(run)
        return finish(run, policy, "dpo", report)


def pairs_of(model: LanguageModel, rows: list[TextPair], limit: int) -> tuple[Pairs, int]:
    """And how many were cut. What two responses begin with alike cancels in the loss, so it is made part of the prompt.

    Both keep the very same prompt, even when it has to be shortened.
    """
    texts = [model.encode_prompts([row.prompt for row in rows])]
    texts += [model.encode([getattr(row, side) for row in rows]) for side in ("chosen", "rejected")]
    prompts, responses, n_cut = [], [], 0
    for prompt, *pair in zip(*texts, strict=True):
        better, worse = ([*tokens, model.eos_id] for tokens in pair)
        alike = next((at for at, (a, b) in enumerate(zip(better, worse, strict=False)) if a != b), 0)
        prompt, longer = [*prompt, *better[:alike]], max(len(better), len(worse)) - alike
        n_cut += len(prompt) + longer > limit
        prompts.append(shorten(prompt, max(limit - longer, limit // 2)))
        responses.append((better[alike:], worse[alike:]))

    def side(which: int) -> Episodes:
        return build_episodes(prompts, [pair[which] for pair in responses], model.eos_id, limit)

    return Pairs(side(0), side(1)), n_cut


@dataclass(frozen=True)
class RewardRecipe(TextRecipe):
    max_tokens: Count = 256
    reward: RewardConfig = RewardConfig(batch_size=16, microbatch_size=4, sort_batches=8, lr=3e-4)

    def sized_for(self, n_rows: int) -> dict[str, Any]:
        return {"steps": steps_for(n_rows, self.reward.batch_size, 1, 30, 5000)}


def train_reward_model(
    model: str | Path,
    data: Any,
    reward: str | None = None,
    *,
    output_dir: str | Path | None = None,
    text: str | None = None,
    prompt: str | None = None,
    response: str | None = None,
    messages: str | None = None,
    chosen: str = "chosen",
    rejected: str = "rejected",
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> RewardFunction:
    """A function from a list of texts to a list of numbers. A tenth of the data is held out, for its accuracy.

    `data` has the columns `chosen` and `rejected`, and perhaps a prompt. Or `reward` names a column of ratings, and
    texts are compared by those. `settings` change any field of `RewardRecipe`.
    """
    call = Call(
        "train_reward_model", RewardRecipe(), settings, model, data, encoding, output_dir, num_processes, resume
    )
    if reward is None:
        reason = "with no column of ratings as reward, it reads chosen and rejected"
        refuse_unused(reason, text=text, response=response, messages=messages)
        training, held_out, report = read_comparisons(call.data, prompt, chosen, rejected, call.recipe.seed)
    else:
        refuse_unused("it compares by ratings", chosen=chosen != "chosen", rejected=rejected != "rejected")
        columns = Columns(text, prompt, response, messages)
        training, held_out, report = _compare_ratings(call.data, columns, reward, call.recipe)

    with call.opened(len(training)) as run:
        recipe, base = call.recipe, call.load_model()
        limit = min(recipe.max_tokens, base.context)
        n_cut = sum(
            len(tokens) >= limit
            for tokens in base.encode_prompts([row.prompt + text for row in training for text in row[1:]])
        )

        def as_pairs(rows: list[TextPair]) -> Pairs:
            return Pairs(*(as_episodes(base, [row.prompt + row[side] for row in rows], limit) for side in (1, 2)))

        pairs, watched = as_pairs(training), as_pairs(held_out) if held_out else None
        n_pairs, n_watched = (len((one and one.distinct()) or ()) for one in (pairs, watched))
        if n_pairs == 0:
            raise WorkbookError(f"In every pair, both texts are the same when cut to {limit} tokens. Raise max_tokens.")
        report |= {
            "pairs to train on": n_pairs,
            "pairs held out": n_watched,
            f"texts cut at {limit} tokens": n_cut,
            "pairs dropped for being equal once cut": len(training) + len(held_out) - n_pairs - n_watched,
        }
        announce(report)

        trained = BradleyTerry(base, pairs, recipe.reward, seed=recipe.seed, held_out=watched).fit(run)
        parts = ("sft/*.json", "sft/*.safetensors", "reward/reward.json", "reward/*.safetensors")
        if not (run.is_finished and all(is_sound(run.directory, part) for part in parts)):
            with saving(own := run.directory.resolve() / "sft"), atomic_folder(own) as folder:
                save_language_model(base, folder)  # so that the run needs no other file
            trained.save(run.directory / "reward", str(own))
            write_results(run, "reward", report)
        return RewardFunction(trained, limit)


def _compare_ratings(
    source: Any, columns: Columns, rating: str, recipe: RewardRecipe
) -> tuple[list[TextPair], list[TextPair], dict[str, Any]]:
    """Each text meets others from its own side of the split, at random. Ties teach nothing, and are passed over."""
    if not isinstance(rating, str):
        raise WorkbookError(
            "reward must be the name of a column of ratings. A function needs no model to stand for it."
        )
    texts = read_texts(source, columns, rating, recipe.drop_unrated)
    whole, ratings, generator = texts.whole, texts.ratings or [], random.Random(recipe.seed)
    check_varied(ratings)

    def compared(rows: list[int]) -> list[TextPair]:
        meetings = [(row, generator.choice(rows)) for row in rows * max(2, 64 // max(len(rows), 1))]
        ranked = [sorted(pair, key=ratings.__getitem__) for pair in meetings if ratings[pair[0]] != ratings[pair[1]]]
        return [TextPair("", whole[better], whole[worse]) for worse, better in ranked]

    training, held_out = map(compared, split_rows(whole, 0.1, 256, recipe.seed))
    if not training:
        raise WorkbookError(f"Nearly all the ratings in {name_of(source)} are equal. Give more that differ.")
    return training, held_out, account(len(texts), texts.dropped) | {"rewards": spread(ratings)}
