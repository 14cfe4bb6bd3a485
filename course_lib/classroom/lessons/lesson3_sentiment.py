"""Lesson 3: settings, exercises, and views of a steered language model."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.checker import Exercise
from course_lib.classroom.parameters import LessonConfig
from course_lib.classroom.plots import BLUE, GREY, ORANGE, POINT_LABEL, panels
from course_lib.classroom.text import Html, coloured_tokens, table
from course_lib.core.chat import whole_texts
from course_lib.core.episodes import score_rewards
from course_lib.core.judges import Classifier
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import Precision
from course_lib.core.sampler import kl_divergence
from course_lib.methods.cloning import CloningConfig
from course_lib.methods.evaluation import distinct2
from course_lib.methods.ilql import ILQLConfig
from course_lib.policies.steering import ILQLPolicy, Steering
from course_lib.runtime.config import Count
from course_lib.tasks.sentiment import Evaluation


@dataclass(frozen=True)
class SentimentLesson(LessonConfig):
    model: str = "distilbert/distilgpt2"
    reward_model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    data: str | None = None  # None is the model's own samples
    text_column: str = "text"
    precision: Precision = "auto"
    n_episodes: Count = 6144
    n_samples: Annotated[int, Field(ge=2)] = 512  # behind each reported figure
    n_sweep_samples: Annotated[int, Field(ge=2)] = 128  # behind each point of the β sweep
    ilql: ILQLConfig = ILQLConfig(steps=2400, td_lambda=0.4, log_every=40, eval_every=200)
    steering: Steering = Steering(
        max_new_tokens=20, top_k=20, beta=3, order="top_k_first", tilt="saturating", threshold=3
    )
    cloning: CloningConfig = CloningConfig(  # only with `data`
        steps=96, lr=3e-4, n_layers_unfrozen=2, log_every=4, batch_size=32, microbatch_size=None, sort_batches=1
    )


PROFILES = {
    "smoke": SentimentLesson().updated(
        {
            "n_episodes": 40,
            "n_samples": 8,
            "n_sweep_samples": 4,
            "max_new_tokens": 5,
            "ilql": {"steps": 10, "batch_size": 8, "log_every": 2},
            "cloning": {"steps": 2, "batch_size": 4},
        }
    ),
    "laptop": SentimentLesson(),
    "full": SentimentLesson().updated(
        {
            "model": "openai-community/gpt2",
            "reward_model": "lvwerra/distilbert-imdb",
            "data": "stanfordnlp/imdb",
            "n_episodes": 25_000,
            "n_samples": 1024,
            "n_sweep_samples": 512,
            "max_new_tokens": 50,
            "ilql": {"heads": "dense", "n_layers_unfrozen": None, "cql_scale": 0.1, "steps": 2000, "batch_size": 128},
            "ilql.lr": 1e-4,
            "ilql.tau": 0.7,
            "ilql.td_lambda": 0,
            "tilt": "linear",  # the threshold is tuned to the laptop's classifier and heads
            "threshold": 0,
            "beta": 2.2,
            "ilql.weight_decay": 0.1,
            "ilql.microbatch_size": 32,
            "cloning": {"steps": 800, "lr": 1e-4, "n_layers_unfrozen": None},
        }
    ),
}


def _scored_episodes() -> tuple[Float[Tensor, "batch"], Bool[Tensor, "batch time"]]:
    first, positions = torch.randint(0, 3, (3, 1)), torch.arange(6)
    return torch.randn(3), (positions >= first) & (positions < first + torch.randint(1, 5, (3, 1)))


def _score_at(scores: Tensor, action_mask: Tensor, columns: Tensor) -> Tensor:
    return torch.zeros(action_mask.shape).scatter(1, columns[:, None], scores[:, None])


SCORE_REWARDS = Exercise(
    score_rewards,
    _scored_episodes,
    {
        "This pays the score on every action, so a longer text would earn more.": lambda s, mask: s[:, None] * mask,
        "This uses the last column, which for a short episode is padding.": (
            lambda s, mask: _score_at(s, mask, torch.full((len(s),), mask.shape[1] - 1))
        ),
        "This assumes that the actions start in column 0, but the prompt comes first.": (
            lambda s, mask: _score_at(s, mask, mask.sum(1) - 1)
        ),
    },
    "At the last action the mask is true, and its running sum has reached its total.",
)

KL_DIVERGENCE = Exercise(
    kl_divergence,
    lambda: (torch.randn(3, 4), torch.randn(3, 4)),
    {
        "This is KL(p ‖ q). Average under q, the distribution that is sampled from.": lambda q, p: kl_divergence(p, q),
        "The sign is reversed: a KL divergence is never negative.": lambda q, p: -kl_divergence(q, p),
        "Logits are not yet log-probabilities: normalise both with log_softmax.": (
            lambda q, p: (q.softmax(1) * (q - p)).sum(1)
        ),
        "Sum over the tokens; q already does the averaging.": lambda q, p: kl_divergence(q, p) / q.shape[1],
    },
    "Get log q and log p from log_softmax, and weigh their difference by q.",
    make_extreme_case=lambda: (100 * torch.randn(3, 4), 100 * torch.randn(3, 4)),
)


def _texts() -> tuple[list[str]]:
    words = ["a", "very", "good", "film"]
    return ([" ".join(words[index] for index in torch.randint(4, (length,))) for length in (4, 7, 6)],)


def _share_distinct(items: list[str]) -> float:
    return len(set(items)) / len(items)


DISTINCT2 = Exercise(
    distinct2,
    _texts,
    {
        "This scores each text alone, so a model that always wrote the same text would look varied. Pool the pairs.": (
            lambda texts: sum(distinct2([text]) for text in texts) / len(texts)
        ),
        "This also pairs the last word of one text with the first of the next.": lambda texts: distinct2(
            [" ".join(texts)]
        ),
        "This counts single words, not pairs.": lambda texts: _share_distinct(" ".join(texts).split()),
        "This is the number of different pairs. Divide it by the number of all pairs.": (
            lambda texts: len({pair for text in texts for pair in pairwise(text.split())})
        ),
    },
    "itertools.pairwise gives a text's pairs, and a set keeps one of each.",
)


def token_texts(model: LanguageModel, tokens: list[int]) -> list[str]:
    """Each token's share of the text. A character that spans several tokens stands whole, with the last of them."""
    texts, shown = [], ""
    for end, token in enumerate(tokens, 1):
        so_far = model.tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)
        so_far = so_far.rstrip("\ufffd") if end < len(tokens) else so_far
        texts.append("∎" if token == model.eos_id else so_far[len(shown) :])
        shown = so_far
    return texts


def token_name(model: LanguageModel, token: int) -> str:
    (text,) = token_texts(model, [token])
    return "(part of a character)" if "\ufffd" in text else text.strip() or repr(text)


def advantage_table(
    policy: ILQLPolicy, classifier: Classifier, prompt: str, n_samples: int = 4, **settings: Any
) -> Html:
    """Samples with each token coloured by its advantage. The seed is fixed, so only the settings change them."""
    episodes = policy.sample([prompt] * n_samples, **settings)
    positive = classifier.probability(whole_texts(policy.model, episodes)).tolist()
    scale = float(policy.heads.value_scale.std) / 3
    rows = []
    for index, response in enumerate(episodes.responses):
        advantages = episodes.notes["advantage"][index, episodes.action_mask[index]].tolist()
        rows.append((positive[index], coloured_tokens(prompt, token_texts(policy.model, response), advantages, scale)))
    return table(["P(positive)", "Sample (blue: advantage above 0, orange: below)"], rows)


def plot_next_token(policy: ILQLPolicy, prompt: str, beta: float, **settings: Any) -> Figure:
    """The likeliest next tokens before and after steering, in order of how much steering favours them."""
    before, after = (policy.next_tokens(prompt, beta=strength, **settings) for strength in (0, beta))
    heights = {token: (before.get(token, 0.0), after.get(token, 0.0)) for token in before | after}
    likeliest = sorted(heights, key=lambda token: -max(heights[token]))[:20]
    tokens = sorted(likeliest, key=lambda token: heights[token][0] / (heights[token][1] + 1e-30))
    figure, (ax,) = panels(1, 8.5, 2.7)
    places = np.arange(len(tokens))
    ax.bar(places - 0.2, [heights[token][0] for token in tokens], 0.4, color=GREY, label="β = 0")
    ax.bar(places + 0.2, [heights[token][1] for token in tokens], 0.4, color=BLUE, label=f"β = {beta:g}")
    names = [token_name(policy.model, token) for token in tokens]
    ax.set_xticks(places, names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    ax.set(xlabel="next token", ylabel="probability")
    ax.legend()
    return figure


COSTS = {
    "kl": "KL from β = 0 (nats a continuation)",
    "distinct2": "distinct-2",
    "perplexity": "perplexity under the unsteered model",
}


def _draw_sweep(axes: Sequence[Axes], sweep: Mapping[float, Mapping[str, float]], colour: str, **style: Any) -> None:
    """Reward against each of its costs, a point for each β. Bars are 95% intervals over the samples."""
    rows = [sweep[beta] for beta in sorted(sweep)]
    rewards, errors = [row["positive"] for row in rows], [2 * row["positive_stderr"] for row in rows]
    for ax, (cost, label) in zip(axes, COSTS.items(), strict=True):
        ax.errorbar([row[cost] for row in rows], rewards, errors, marker="o", markersize=4, color=colour, **style)
        ax.set(xlabel=label, ylabel="mean P(positive)")
        ax.margins(0.13)


def _label_betas(ax: Axes, sweep: Mapping[float, Mapping[str, float]], offset: tuple[int, int], **style: Any) -> None:
    for beta, row in sweep.items():
        ax.annotate(f"β={beta:g}", (row["kl"], row["positive"]), xytext=offset, **POINT_LABEL, **style)


def plot_tilts(sweeps: Mapping[str, Mapping[float, Evaluation]]) -> Figure:
    figure, axes = panels(3, 3.4, 3.0)
    for tilt, colour, offset, side in (("saturating", BLUE, (-3, 4), "right"), ("linear", ORANGE, (4, -12), "left")):
        sweep = {beta: result.metrics for beta, result in sweeps[tilt].items()}
        _draw_sweep(axes, sweep, colour, label=f"{tilt} tilt")
        _label_betas(axes[0], {beta: row for beta, row in sweep.items() if beta}, offset, color=colour, ha=side)
    axes[0].set_xscale("symlog", linthresh=1, linscale=0.4)  # the largest β would squeeze the others into a corner
    axes[0].set_xticks([0, 1, 3, 10, 30], ["0", "1", "3", "10", "30"])
    axes[0].legend(loc="lower right")
    return figure


def whole_kl(result: Evaluation) -> float:
    return float(result.episodes.notes["whole_kl"].sum(1).mean())


def costs_table(results: Mapping[tuple[int | None, float], Evaluation]) -> Html:
    """A row for each top-k and β."""
    rows = []
    for (top_k, beta), result in results.items():
        metrics, tokens = result.metrics, "whole vocabulary" if top_k is None else f"top {top_k}"
        reward = f"{metrics['positive']:.3f} ± {metrics['positive_stderr']:.3f}"
        kls = [f"{abs(kl):.1f}" for kl in (metrics["kl"], whole_kl(result))]  # rounding can take a KL of 0 below it
        rows.append((tokens, f"{beta:g}", reward, *kls, metrics["distinct2"]))
    return table(["Tokens", "β", "P(positive)", "KL from β = 0", "KL from the whole softmax", "Distinct-2"], rows)
