"""Lesson 8: settings, exercises, and views of a user's ratings and reward."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from jaxtyping import Float
from matplotlib.figure import Figure
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.checker import Exercise, between
from course_lib.classroom.lessons.lesson3_sentiment import token_texts
from course_lib.classroom.parameters import LessonConfig, Profiles
from course_lib.classroom.plots import panels
from course_lib.classroom.text import Html, coloured_tokens
from course_lib.core.chat import prompt_texts
from course_lib.core.episodes import Episodes
from course_lib.core.models import LanguageModel
from course_lib.core.rewards import differences
from course_lib.methods.cloning import CloningConfig
from course_lib.methods.evaluation import standard_error
from course_lib.recipes.from_texts import ILQLRecipe
from course_lib.runtime.config import Count


@dataclass(frozen=True)
class OwnDataLesson(LessonConfig):
    model: str = "distilbert/distilgpt2"
    reward_model: str = "sentence-transformers/all-MiniLM-L6-v2"  # the critic's encoder, and the judge's
    data: str | None = None  # rated texts; None is generated captions
    stories: str | None = None  # None is the model's own stories
    review: str = "a happy ending"
    text_column: str | None = None  # None looks for the usual names
    rating_column: str = "rating"
    story_column: str = "text"
    n_ratings: Count = 12_000  # of a longer table, so many rows are drawn
    n_stories: Count = 768
    n_samples: Annotated[int, Field(ge=8)] = 768  # at most so many captions a figure, and a quarter as many stories
    ratings: ILQLRecipe = ILQLRecipe()
    critic: ILQLRecipe = ILQLRecipe()
    filtered: CloningConfig = ILQLRecipe().cloning
    teller: CloningConfig = ILQLRecipe().cloning


# With alpha at 1, β already changes a sample: it is the target heads that steer.
QUICK = {"ilql": {"steps": 4, "batch_size": 4, "alpha": 1}, "steering": {"beta": 6, "max_new_tokens": 5}}
LONG = {"ilql": {"steps": 5000, "batch_size": 128}, "max_tokens": 96, "steering.max_new_tokens": 64}
CLONES = ("ratings.cloning", "filtered", "teller")
PROFILES = Profiles(
    OwnDataLesson(),
    smoke={"n_ratings": 180, "n_stories": 8, "n_samples": 8, "ratings": QUICK, "critic": QUICK}
    | {name: {"steps": 1, "batch_size": 2} for name in CLONES},
    full={"model": "openai-community/gpt2", "n_ratings": 200_000, "n_stories": 20_000, "n_samples": 4096}
    | {"ratings": LONG, "critic": LONG}
    | {name: {"steps": 1000} for name in CLONES},
    parameters=("model", "reward_model", "data", "stories", "review", "encoding"),
)


def tilted_rating(predicted: Float[Tensor, "n"], ratings: Float[Tensor, "n"], beta: float) -> Float[Tensor, ""]:
    """Return the mean rating when each text counts in proportion to exp(β·predicted)."""
    return (beta * predicted).softmax(0) @ ratings


TILTED_RATING = Exercise(
    tilted_rating,
    lambda: (torch.randn(6), torch.randn(6), between(-2, 2)),
    {
        "The weights must add up to 1.": lambda q, r, beta: ((beta * q).exp() * r).mean(),
        "This averages the heads' own opinion. Average the ratings.": lambda q, _, beta: tilted_rating(q, q, beta),
        "Weights from the ratings would pick lucky noise. Use the predictions.": lambda _, r, b: tilted_rating(r, r, b),
    },
    "The weights are a softmax.",
)

DIFFERENCES = Exercise(
    differences,
    lambda: (torch.randn(2, 5), (torch.arange(4) - torch.randint(4, (2, 1))).abs() <= 1),
    {
        "These are the scores themselves. Summed, they would pay for length.": lambda s, mask: s[:, 1:] * mask,
        "The sign is wrong: it is the score after, less the score before.": lambda s, mask: -differences(s, mask),
        "The prompt and the padding are rewarded too. Mask them.": lambda s, mask: s.diff(dim=1),
        "This is the change since the start. A token earns only its own.": lambda s, mask: (s[:, 1:] - s[:, :1]) * mask,
    },
    "Action t writes token t + 1, so it is column t + 1 less column t.",
)


def td_targets(rewards: Float[Tensor, "t"], next_values: Float[Tensor, "t"], td_lambda: float) -> Float[Tensor, "t"]:
    """Return the λ-return of each action of one episode."""
    targets, later = torch.zeros(len(rewards)), torch.zeros(())
    for t in reversed(range(len(rewards))):
        targets[t] = later = rewards[t] + (1 - td_lambda) * next_values[t] + td_lambda * later
    return targets


TD_TARGETS = Exercise(
    td_targets,
    lambda: (torch.randn(5), torch.cat([torch.randn(4), torch.zeros(1)]), between(0.1, 0.9)),
    {
        "This is the one-step target, which is right only at λ = 0.": lambda r, v, _: r + v,
        "λ and 1 − λ are swapped.": lambda r, v, td_lambda: td_targets(r, v, 1 - td_lambda),
        "V is missing. It gets the weight 1 − λ.": lambda r, v, td_lambda: td_targets(r, 0 * v, td_lambda),
    },
    "Go from the last action to the first, and carry the target that you have just computed.",
)


def plot_ranking(predicted: Float[Tensor, "n"], ratings: Float[Tensor, "n"]) -> Figure:
    """Draw each text's rating against the heads' prediction."""
    figure, (ax,) = panels(1, 5.2, 3.2)
    ax.plot(predicted, ratings, ".", alpha=0.3)
    groups = predicted.argsort().chunk(5)
    means = [[float(values[rows].mean()) for rows in groups] for values in (predicted, ratings)]
    ax.errorbar(*means, [2 * standard_error(ratings[rows]) for rows in groups], marker="o", label="mean of each fifth")
    ax.set(xlabel="mean Q of the text's tokens", ylabel="held-out rating")
    ax.legend()
    return figure


def plot_gains(results: Mapping[str, Mapping[str, Any]], label: str) -> Figure:
    """Draw each policy's score against its KL, with 95% intervals over the samples."""
    figure, (ax,) = panels(1, 7, 3)
    for name, one in results.items():
        ax.errorbar(one["kl"], one["score"], 2 * standard_error(one["scores"]), fmt="o", label=name)
    ax.set(xlabel="KL (nats a text)", ylabel=label)
    figure.legend(loc="outside right center")
    return figure


def coloured(model: LanguageModel, episodes: Episodes, values: Float[Tensor, "batch t"], scale: float) -> list[Html]:
    """Return each episode's text, with every action coloured by its value."""
    rows = zip(prompt_texts(model, episodes), episodes.responses, values, episodes.action_mask, strict=True)
    return [coloured_tokens(a, token_texts(model, b), row[mask].tolist(), scale) for a, b, row, mask in rows]
