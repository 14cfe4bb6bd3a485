"""`train_reward_model`: learn a reward from comparisons, or from ratings."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from course_lib.core.errors import WorkbookError
from course_lib.core.pretrained import save_language_model
from course_lib.data.tables import name_of
from course_lib.data.texts import Columns, read_texts
from course_lib.methods.preferences.function import RewardFunction, as_episodes
from course_lib.methods.preferences.pairs import Pairs
from course_lib.methods.preferences.training import RewardConfig, fit_reward_model
from course_lib.recipes import common
from course_lib.recipes.calls import Call
from course_lib.recipes.comparisons import Comparison, read_comparisons
from course_lib.runtime.config import Count
from course_lib.runtime.storage import atomic_folder, is_sound, saving


@dataclass(frozen=True)
class RewardRecipe(common.TextRecipe):
    max_tokens: Count = 256
    reward: RewardConfig = RewardConfig(batch_size=16, microbatch_size=4, sort_batches=8, lr=3e-4)

    def sized_for(self, n_rows: int) -> dict[str, Any]:
        return {"steps": common.steps_for(n_rows, self.reward.batch_size, 1, 30, 5000)}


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
        common.refuse_unused(reason, text=text, response=response, messages=messages)
        training, held_out, report = read_comparisons(call.data, prompt, chosen, rejected, call.recipe.seed)
    else:
        common.refuse_unused("it compares by ratings", chosen=chosen != "chosen", rejected=rejected != "rejected")
        columns = Columns(text, prompt, response, messages)
        training, held_out, report = _compare_ratings(call.data, columns, reward, call.recipe)

    with call.opened(len(training)) as run:
        recipe, base = call.recipe, call.load_model()
        limit = min(recipe.max_tokens, base.context)
        n_cut = sum(
            len(tokens) >= limit
            for tokens in base.encode_prompts([row.prompt + text for row in training for text in row[1:]])
        )

        def as_pairs(rows: list[Comparison]) -> Pairs:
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
        common.announce(report)

        trained = fit_reward_model(base, pairs, recipe.reward, run, seed=recipe.seed, held_out=watched)
        parts = ("sft/*.json", "sft/*.safetensors", "reward/reward.json", "reward/*.safetensors")
        if not (run.is_finished and all(is_sound(run.directory, part) for part in parts)):
            with saving(own := run.directory.resolve() / "sft"), atomic_folder(own) as folder:
                save_language_model(base, folder)  # so that the run needs no other file
            trained.save(run.directory / "reward", str(own))
            call.write_results("reward", report)
        return RewardFunction(trained, limit)


def _compare_ratings(
    source: Any, columns: Columns, rating: str, recipe: RewardRecipe
) -> tuple[list[Comparison], list[Comparison], dict[str, Any]]:
    """Each text meets others from its own side of the split, at random. Ties teach nothing, and are passed over."""
    if not isinstance(rating, str):
        raise WorkbookError(
            "reward must be the name of a column of ratings. A function needs no model to stand for it."
        )
    texts = read_texts(source, columns, rating, recipe.drop_unrated)
    whole, ratings, generator = texts.whole, texts.ratings or [], random.Random(recipe.seed)
    common.check_varied(ratings)

    def compared(rows: list[int]) -> list[Comparison]:
        meetings = [(row, generator.choice(rows)) for row in rows * max(2, 64 // max(len(rows), 1))]
        ranked = [sorted(pair, key=ratings.__getitem__) for pair in meetings if ratings[pair[0]] != ratings[pair[1]]]
        return [Comparison("", whole[better], whole[worse]) for worse, better in ranked]

    training, held_out = map(compared, common.split_rows(whole, 0.1, 256, recipe.seed))
    if not training:
        raise WorkbookError(f"Nearly all the ratings in {name_of(source)} are equal. Give more that differ.")
    return training, held_out, common.account(len(texts), texts.dropped) | {"rewards": common.spread(ratings)}
