"""What the recipes share: their common settings, and an account of their data."""

import random
import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass

from course_lib.core.chat import as_read, marked_tokens, shown, turn_episodes
from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import Precision
from course_lib.core.reward_calls import Scores, check_arguments, is_by_name
from course_lib.core.rewards import Reward, Rewards, combined
from course_lib.core.templates import Marked
from course_lib.data.cells import has_all
from course_lib.data.texts import Texts
from course_lib.runtime.config import Config, Whole

BITS = {None: None, "bf16": 16, "8bit": 8, "4bit": 4}


@dataclass(frozen=True)
class Recipe(Config):
    seed: Whole = 0
    precision: Precision = "auto"
    frozen_weights: Literal["bf16", "8bit", "4bit"] | None = None  # None is fp32, or as a starting policy has them
    chat_format: Literal["template", "plain"] | None = None  # None is the model's own template, if it has one
    as_chat: bool | None = None  # whether a prompt that is a string is a user's turn; None decides by the columns

    def defaults_for(self, n_rows: int) -> dict[str, Any]:
        """Return the defaults that follow the size of the data, or another setting."""
        return {name: self.seed for name in self.flat() if name.endswith(".seed")}


@dataclass(frozen=True)
class TextRecipe(Recipe):
    max_tokens: Annotated[int, Field(ge=2)] = 128  # of an episode; a longer one is cut, and counted
    drop_unrated: bool = False


def set_format(model: LanguageModel, texts: Texts, recipe: Recipe) -> None:
    """Set how `model` reads these rows, and later its prompts. Unless told, it keeps a starting policy's format."""
    if recipe.chat_format == "template" and not (model.is_causal and model.tokenizer.chat_template):
        raise WorkbookError("chat_format is 'template', but the model has no chat template. Leave it out.")
    model.chat_format = recipe.chat_format or model.chat_format
    strings = [row for row in texts.rows if row.prompt and not row.is_chat]
    is_written_out = bool(strings and model.template and model.template.written_out(strings[0].prompt))
    # Alpaca's instructions are requests. Any other string is text to go on from, as in TRL and transformers.
    are_turns = any(row.lead or row.options for row in strings) or (
        model.template and has_all(texts.columns, ["instruction"])
    )
    if recipe.as_chat or (recipe.as_chat is None and not is_written_out and strings and are_turns):
        model.string_prompt = "user_turn"
    elif recipe.as_chat is False or is_written_out:
        model.string_prompt = "text"
    elif strings and model.string_prompt != "user_turn":
        if model.template or model.string_prompt == "unexpected":
            warnings.warn(
                "This is a chat model, but the prompts are strings, which it will only go on from. as_chat=True makes "
                "each a user's turn, in the model's format. as_chat=False says that plain text is meant.",
                stacklevel=4,
            )
        model.string_prompt = "text"
    elif model.string_prompt == "text" and texts and all(row.is_chat for row in texts.rows):
        model.string_prompt = "unexpected"


def episodes_and_report(
    model: LanguageModel, texts: Texts, max_tokens: int, marked: list[Marked] | None = None
) -> tuple[Episodes, dict[str, Any]]:
    marked = marked or marked_tokens(model, texts.rows)
    episodes, lengths = turn_episodes(model, marked, max_tokens), torch.tensor([len(row) for row in marked])
    report = describe_rows(model, texts) | {
        "tokens a row": describe_values(lengths.tolist()),
        f"rows cut at {min(max_tokens, model.context)} tokens": int((lengths > episodes.lengths).sum()),
    }
    return episodes, report | {"examples": shown(model, episodes)}


def describe_rows(model: LanguageModel, texts: Texts) -> dict[str, Any]:
    """Return the report's lines on what became of every row."""
    dropped = {why: rows for why, rows in texts.dropped.items() if rows}
    report: dict[str, Any] = {"rows read": len(texts) + sum(map(len, dropped.values())), "rows kept": len(texts)}
    report |= {f"rows dropped for {why}": f"{len(rows)} (first: {rows[0]})" for why, rows in dropped.items()}
    n_without_prompt = sum(not row.prompt for row in texts.rows)
    if 0 < n_without_prompt < len(texts):
        report["rows with no prompt"] = n_without_prompt
    report["text taken from"] = ", ".join(texts.columns) or "the arrays"

    first = as_read(model, texts.rows[0])
    if model.template and (first.is_chat or model.template.written_out(first.prompt or first.response)):
        report["format"] = "the model's chat template"
    else:
        report["format"] = "User: and Assistant:" if first.is_chat else "plain text"
    if texts.ratings is not None:
        report["rewards"] = describe_values(texts.ratings)
    return report


def warn_of_held_out(texts: Texts, held_out: Texts) -> None:
    """Warn of what would make the figures on `eval_data` mean something else."""
    known = set(texts.whole)
    if n_known := sum(text in known for text in held_out.whole):
        warnings.warn(f"{n_known} of the rows of eval_data are in data too, so are not held out.", stacklevel=4)
    if len({(one.rows[0].is_chat, any(row.prompt for row in one.rows)) for one in (texts, held_out)}) > 1:
        taken = (", ".join(one.columns) for one in (texts, held_out))
        warnings.warn(
            "data is read from {}, but eval_data from {}, as other kinds of row.".format(*taken), stacklevel=4
        )
    for why, rows in held_out.dropped.items():
        warnings.warn(f"Rows of eval_data dropped for {why}: {len(rows)} (first: {rows[0]}).", stacklevel=4)


def describe_values(values: Sequence[float]) -> str:
    numbers = torch.tensor(values, dtype=torch.float64)
    return (
        f"from {numbers.min():.4g} to {numbers.max():.4g}, median {numbers.median():.4g}, "
        f"mean {numbers.mean():.4g}, deviation {numbers.std(correction=0):.3g}"
    )


def describe_scores(scores: Scores, name: str) -> dict[str, str]:
    """Describe the reward, under `name`, and each of its parts."""
    known = {key: values[~values.isnan()].tolist() for key, values in scores.items()}
    return {
        name if key == "reward" else key: describe_values(known[key]) if known[key] else "None" for key in sorted(known)
    }


def checked_reward(reward: Any, weights: Sequence[float] | None, texts: Texts, held_out: Texts) -> Reward:
    """Return the rewards as one, after checking that both tables have the columns that each asks for."""
    whole, columns = combined(reward, weights), list(texts.rows[0].columns)
    for function in filter(callable, whole.parts.values() if isinstance(whole, Rewards) else [whole]):
        check_arguments(function, columns)
        if held_out and is_by_name(function, columns) != is_by_name(function, held_out.rows[0].columns):
            raise WorkbookError("The reward function takes a column that only one of data and eval_data has.")
        if held_out:
            check_arguments(function, list(held_out.rows[0].columns), "eval_data")
    return whole


def refuse_unused(reason: str, **arguments: Any) -> None:
    if given := [name for name, value in arguments.items() if value]:
        raise WorkbookError(f"{given[0]}= would have no effect, since {reason}.")


def print_report(report: Mapping[str, Any]) -> None:
    print("\n".join(f"{name}: {value}" for name, value in report.items() if name != "examples"))
    if report.get("examples"):
        print(f"What the model reads, with its actions between ⟦ and ⟧:\n{report['examples'][0]}\n")


def check_varied(rewards: Sequence[float]) -> None:
    if max(rewards) - min(rewards) <= 1e-6 * max(map(abs, rewards)):
        raise WorkbookError(
            f"All {len(rewards)} rewards are {rewards[0]:g}, so no text is better than another, and there is nothing "
            "to learn. Check the column or the function; or, only to imitate the texts, use train_bc."
        )


def split_rows(keys: Sequence[str], share: float, most: int, seed: int) -> tuple[list[int], list[int]]:
    """Return the rows to train on, and those held out. Rows with one key stay together."""
    distinct = list(dict.fromkeys(keys))
    held_out = set(random.Random(seed).sample(distinct, min(int(share * len(distinct)), most)))
    sides: tuple[list[int], list[int]] = ([], [])
    for row, key in enumerate(keys):
        sides[key in held_out].append(row)
    return sides
