"""What the recipes share: their common settings, and an account of their data."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch

from course_lib.core.chat import marked_tokens, turn_episodes
from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import Precision
from course_lib.data.texts import Texts
from course_lib.runtime.config import Config, Range, Whole


@dataclass(frozen=True)
class Recipe(Config):
    seed: Whole = 0
    precision: Precision = "auto"

    def sized_for(self, n_rows: int) -> dict[str, Any]:
        """The defaults that follow the size of the data, or another setting."""
        return {name: self.seed for name in self.flat() if name.endswith(".seed")}


@dataclass(frozen=True)
class TextRecipe(Recipe):
    max_tokens: Annotated[int, Range(2)] = 128  # of an episode; a longer one is cut, and counted
    drop_unrated: bool = False


def steps_for(n_rows: int, batch_size: int, epochs: float, fewest: int, most: int) -> int:
    return min(max(round(epochs * n_rows / batch_size), fewest), most)


def episodes_and_report(model: LanguageModel, texts: Texts, max_tokens: int) -> tuple[Episodes, dict[str, Any]]:
    marked = marked_tokens(model, texts.rows)
    episodes, lengths = turn_episodes(model, marked, max_tokens), torch.tensor([len(row) for row in marked])
    report = account(len(texts), texts.dropped) | {
        "text taken from": ", ".join(texts.columns) or "the arrays",
        "tokens a row": spread(lengths.tolist()),
        f"rows cut at {min(max_tokens, model.context)} tokens": int((lengths > episodes.lengths).sum()),
    }
    return episodes, report | ({} if texts.ratings is None else {"rewards": spread(texts.ratings)})


def account(n_kept: int, dropped: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    reasons = {f"rows dropped for {why}": f"{len(rows)} (first: {rows[0]})" for why, rows in dropped.items() if rows}
    return {"rows read": n_kept + sum(map(len, dropped.values())), "rows kept": n_kept, **reasons}


def spread(values: Sequence[float]) -> str:
    numbers = torch.tensor(values, dtype=torch.float64)
    return (
        f"from {numbers.min():.4g} to {numbers.max():.4g}, median {numbers.median():.4g}, "
        f"mean {numbers.mean():.4g}, deviation {numbers.std(correction=0):.3g}"
    )


def refuse_unused(reason: str, **arguments: Any) -> None:
    if given := [name for name, value in arguments.items() if value]:
        raise WorkbookError(f"{given[0]}= would have no effect, since {reason}.")


def announce(report: Mapping[str, Any]) -> None:
    print("\n".join(f"{name}: {value}" for name, value in report.items()))


def check_varied(rewards: Sequence[float]) -> None:
    if max(rewards) - min(rewards) <= 1e-6 * max(map(abs, rewards)):
        raise WorkbookError(
            f"All {len(rewards)} rewards are {rewards[0]:g}, so no text is better than another, and there is nothing "
            "to learn. Check the column or the function; or, only to imitate the texts, use train_bc."
        )


def split_rows(keys: Sequence[str], share: float, most: int, seed: int) -> tuple[list[int], list[int]]:
    """The rows to train on, and those held out. Rows with one key stay together."""
    distinct = list(dict.fromkeys(keys))
    held_out = set(random.Random(seed).sample(distinct, min(int(share * len(distinct)), most)))
    sides: tuple[list[int], list[int]] = ([], [])
    for row, key in enumerate(keys):
        sides[key in held_out].append(row)
    return sides
