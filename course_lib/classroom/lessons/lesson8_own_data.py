"""Lesson 8: settings, exercises, and views of a user's data and reward."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from jaxtyping import Float
from matplotlib.figure import Figure
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.checker import Exercise, between
from course_lib.classroom.lessons.lesson3_sentiment import token_texts
from course_lib.classroom.parameters import LessonConfig
from course_lib.classroom.plots import POINT_LABEL, panels
from course_lib.classroom.text import Html, coloured_tokens, table
from course_lib.core.chat import continuations, prompt_texts, whole_texts
from course_lib.core.episodes import Episodes
from course_lib.core.models import LanguageModel
from course_lib.core.rewards import Reward, differences, score
from course_lib.methods.evaluation import distinct2, standard_error
from course_lib.policies.steering import ILQLPolicy
from course_lib.recipes.from_texts import ILQLRecipe
from course_lib.runtime.config import Count
from course_lib.tasks.ratings import rank_correlation, ridge

ONE_STEP = ILQLRecipe().updated({"td_lambda": 0, "max_tokens": 128})  # lesson 2's targets, which need dense rewards


@dataclass(frozen=True)
class OwnDataLesson(LessonConfig):
    model: str = "distilbert/distilgpt2"
    reward_model: str = "sentence-transformers/all-MiniLM-L6-v2"  # the critic's encoder, and the regressor's
    data: str | None = None  # rated texts; None is generated captions
    stories: str | None = None  # None is the model's own stories
    review: str = "a happy ending"
    text_column: str | None = None  # None looks for the usual names
    rating_column: str = "rating"
    story_column: str = "text"
    n_ratings: Count = 4000  # rows used, of which two fifths are kept from training
    n_stories: Count = 1536
    n_samples: Annotated[int, Field(ge=2)] = 192  # behind each reported figure
    ratings: ILQLRecipe = ONE_STEP.updated({"max_tokens": 32, "ilql.steps": 600, "cloning.steps": 50, "beta": 3})
    critic: ILQLRecipe = ONE_STEP.updated(
        {"clone_first": False, "ilql.steps": 700, "cloning.steps": 50, "max_new_tokens": 20, "beta": 4}
    )
    mine: ILQLRecipe = ONE_STEP.updated({"max_tokens": 32, "clone_first": False, "ilql.steps": 300})


def _in_each_part(settings: dict[str, int]) -> dict[str, dict[str, int]]:
    return dict.fromkeys(("ratings", "critic", "mine"), settings)


QUICK = {
    "ilql.steps": 4,
    "ilql.batch_size": 4,
    "ilql.alpha": 1,  # so that β already changes a sample: it is the target heads that steer
    "cloning.steps": 1,
    "cloning.batch_size": 2,
    "steering.max_new_tokens": 5,
}
LONG = {
    "ilql.steps": 5000,
    "ilql.batch_size": 128,
    "cloning.steps": 1000,
    "max_tokens": 96,
    "steering.max_new_tokens": 64,
}

PROFILES = {
    "smoke": OwnDataLesson().updated({"n_ratings": 40, "n_stories": 8, "n_samples": 4, **_in_each_part(QUICK)}),
    "laptop": OwnDataLesson(),
    "full": OwnDataLesson().updated(
        {
            "model": "openai-community/gpt2",
            "n_ratings": 200_000,
            "n_stories": 20_000,
            "n_samples": 1024,
            **_in_each_part(LONG),
        }
    ),
}


def _pearson(first: Tensor, second: Tensor) -> Tensor:
    return torch.corrcoef(torch.stack([first.float(), second.float()]))[0, 1]


RANK_CORRELATION = Exercise(
    rank_correlation,
    lambda: (torch.randn(9) ** 3, torch.randint(1, 5, (9,)).float()),
    {
        "This correlates the values. Replace each by its rank first.": _pearson,
        "argsort gives the order, not the ranks.": lambda a, b: _pearson(a.argsort(), b.argsort(stable=True)),
        "Equal ratings get different ranks, by the luck of their order. Give them their mean rank.": (
            lambda a, b: _pearson(a.argsort().argsort(), b.argsort(stable=True).argsort())
        ),
    },
    "A value's mean rank is the number of values below it, plus half the number equal to it. See torch.corrcoef.",
)

RIDGE = Exercise(
    ridge,
    lambda: (torch.randn(6, 3), torch.randn(6), between(0.5, 4)),
    {
        "The penalty is missing.": lambda x, y, penalty: ridge(x, y, 0),
        "The penalty goes on the diagonal only.": lambda x, y, penalty: torch.linalg.solve(x.T @ x + penalty, x.T @ y),
        "This penalises the mean squared error, not the sum.": lambda x, y, penalty: ridge(x, y, penalty * len(y)),
    },
    "Setting the gradient to zero gives (XᵀX + penalty·I) w = Xᵀy. See torch.linalg.solve.",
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


Measured = dict[str, Any]


def data_report(episodes: Episodes, report: Mapping[str, Any]) -> tuple[Html, Figure]:
    figure, (left, right) = panels(2, 4.2, 2.3)
    left.hist(episodes.lengths, bins=torch.arange(int(episodes.lengths.max()) + 2) - 0.5)
    left.set(xlabel="tokens in an episode, after any cut", ylabel="rows")
    right.hist(episodes.returns, bins=28)
    right.set(xlabel="reward", ylabel="rows")
    right.locator_params(axis="x", nbins=5)
    return table(["The data", ""], [item for item in report.items() if item[0] != "examples"]), figure


def plot_ranking(predicted: Float[Tensor, "n"], ratings: Float[Tensor, "n"], correlation: float) -> Figure:
    figure, (ax,) = panels(1, 5.2, 3.2)
    ax.plot(predicted, ratings, ".", alpha=0.3)
    groups = predicted.argsort().chunk(5)
    means = [[float(values[rows].mean()) for rows in groups] for values in (predicted, ratings)]
    ax.errorbar(*means, [2 * standard_error(ratings[rows]) for rows in groups], marker="o", label="mean of each fifth")
    ax.set(xlabel="Q of the last token (standard deviations)", ylabel="held-out rating")
    ax.set_title(f"Rank correlation {correlation:.2f}")
    ax.legend()
    return figure


def measure(policy: ILQLPolicy, judge: Reward, prompts: Sequence[str], beta: float) -> Measured:
    """One sample for each prompt. `scores` has the judge's verdict on each."""
    episodes = policy.sample(prompts, beta=beta, label=f"Sampling at β = {beta:g}")
    scores, kl = score(judge, policy.model, episodes), float(episodes.notes["kl"].sum(1).mean())
    return {
        "scores": scores,
        "score": float(scores.mean()),
        "kl": kl,
        "distinct2": distinct2(continuations(policy.model, episodes)),
    }


def plot_steering(curves: Mapping[str, Mapping[float, Measured]], label: str) -> Figure:
    """A point for each β, with 95% intervals over the samples."""
    figure, axes = panels(2, 4.6, 3.0)
    for ax, (cost, title) in zip(
        axes, {"kl": "KL from β = 0 (nats a text)", "distinct2": "distinct-2"}.items(), strict=True
    ):
        for name, curve in curves.items():
            x, y = ([point[key] for point in curve.values()] for key in (cost, "score"))
            ax.errorbar(x, y, [2 * standard_error(point["scores"]) for point in curve.values()], marker="o", label=name)
            for beta, place in zip(curve, zip(x, y, strict=True), strict=True):
                ax.annotate(f"β={beta:g}", place, xytext=(6, -12), **POINT_LABEL)
        ax.set(xlabel=title, ylabel=label)
        ax.margins(0.12)
        ax.locator_params(axis="x", nbins=5)
    if len(curves) > 1:
        axes[0].legend()
    return figure


def samples_table(policy: ILQLPolicy, judge: Reward, prompt: str, beta: float) -> Html:
    """The seed is fixed, so only β and the prompt change them."""
    episodes = policy.sample([prompt] * 4, beta=beta)
    texts = [text.replace("\n", "↵") for text in whole_texts(policy.model, episodes)]
    return table(["Score", "Sample"], zip(score(judge, policy.model, episodes).tolist(), texts, strict=True))


def reward_table(model: LanguageModel, episodes: Episodes, scale: float) -> Html:
    """Each token coloured by its own reward."""
    rows = []
    for index, (prompt, response) in enumerate(zip(prompt_texts(model, episodes), episodes.responses, strict=True)):
        rewards = episodes.rewards[index, episodes.action_mask[index]].tolist()
        rows.append((sum(rewards), coloured_tokens(prompt, token_texts(model, response), rewards, scale)))
    return table(["Sum", "Story (blue: the score rose, orange: it fell)"], rows)
