"""`train_reward_model`: learn a reward from comparisons, or from ratings."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from course_lib.core.episodes import Episodes, build_episodes, shorten
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import load_language_model, save_language_model
from course_lib.data.tables import name_of
from course_lib.data.texts import Columns, read_texts
from course_lib.methods.preferences.model import RewardModel
from course_lib.methods.preferences.pairs import Pairs
from course_lib.methods.preferences.training import RewardConfig, fit_reward_model
from course_lib.recipes import common
from course_lib.recipes.comparisons import Comparison, read_comparisons
from course_lib.runtime.config import Count
from course_lib.runtime.storage import atomic_folder, read_record


@dataclass(frozen=True)
class RewardRecipe(common.TextRecipe):
    max_tokens: Count = 256
    reward: RewardConfig = RewardConfig(batch_size=16, microbatch_size=4, sort_batches=8, lr=3e-4)


class RewardFunction(nn.Module):
    """From a list of whole texts, each with its prompt, to a list of numbers."""

    def __init__(self, reward: RewardModel, max_tokens: int) -> None:
        super().__init__()
        self.reward, self.max_tokens = reward, max_tokens

    def forward(self, texts: Sequence[str]) -> list[float]:
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise WorkbookError('A reward function takes a list of strings, such as ["The film was good."].')
        return self.reward.score(_episodes(self.reward.model, texts, self.max_tokens)).tolist() if len(texts) else []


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
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> RewardFunction:
    """A function from a list of texts to a list of numbers. A tenth of the data is held out, for its accuracy.

    `data` has the columns `chosen` and `rejected`, and perhaps a prompt. Or `reward` names a column of ratings, and
    texts are compared by those. `settings` change any field of `RewardRecipe`.
    """
    recipe = RewardRecipe().updated(settings)
    if reward is None:
        training, held_out, report = read_comparisons(data, prompt, chosen, rejected, recipe.seed)
    else:
        training, held_out, report = _compare_ratings(data, Columns(text, prompt, response, messages), reward, recipe)
    steps = common.steps_for(len(training), recipe.reward.batch_size, 1, 30, 5000)
    recipe = recipe.updated({"steps": steps}).updated(settings)

    with common.open_run("train_reward_model", model, data, recipe, output_dir, num_processes, resume) as run:
        base = load_language_model(model, recipe.precision)
        limit = min(recipe.max_tokens, base.context)
        n_cut = sum(
            len(tokens) >= limit
            for tokens in base.encode_prompts([row.prompt + text for row in training for text in row[1:]])
        )
        report |= {
            "pairs to train on": len(training),
            "pairs held out": len(held_out),
            f"texts cut at {limit} tokens": n_cut,
        }
        common.announce(report)

        def pairs(rows: list[Comparison]) -> Pairs:
            return Pairs(*(_episodes(base, [row.prompt + row[side] for row in rows], limit) for side in (1, 2)))

        trained = fit_reward_model(
            base, pairs(training), recipe.reward, run, seed=recipe.seed, held_out=pairs(held_out) if held_out else None
        )
        with atomic_folder(run.directory / "sft") as folder:  # its base, so that the run needs no other file
            save_language_model(base, folder)
        trained.save(run.directory / "reward", str(run.directory.resolve() / "sft"))
        common.write_results(run, "reward", report)
        return RewardFunction(trained, limit)


def load_reward_function(output_dir: str | Path) -> RewardFunction:
    folder = Path(output_dir).expanduser()
    config = read_record(folder / "run.json")["config"]
    base = load_language_model(folder / "sft", config.get("precision", "auto"), use_safetensors=True)
    return RewardFunction(RewardModel.load(folder / "reward", base), config.get("max_tokens", base.context))


def _episodes(model: LanguageModel, texts: Sequence[str], max_tokens: int) -> Episodes:
    """A long text loses its middle: two responses to one prompt differ at the end."""
    limit = max(min(max_tokens, model.context), 2)
    rows = [[*shorten(tokens or [model.eos_id], limit - 1), model.eos_id] for tokens in model.encode_prompts(texts)]
    return build_episodes([row[:1] for row in rows], [row[1:] for row in rows], model.eos_id)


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
