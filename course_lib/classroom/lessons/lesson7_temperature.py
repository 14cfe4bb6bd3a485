"""Lesson 7: settings, exercises, views of temperature, and its prompts."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from matplotlib.figure import Figure
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.checker import Exercise, between, one_of
from course_lib.classroom.parameters import LessonConfig
from course_lib.classroom.plots import BLUE, EXACT, GREEN, GREY, ORANGE, POINT_LABEL, panels
from course_lib.classroom.text import Html, table
from course_lib.core.chat import continuations
from course_lib.core.episodes import Episodes, returns_to_go
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import Precision
from course_lib.methods.cloning import CloningConfig
from course_lib.methods.evaluation import distinct2, repetition, standard_error
from course_lib.methods.lhts import LHTS, LHTSConfig, importance_weights, suffix_sums
from course_lib.policies.text_policy import Sampling, TextPolicy
from course_lib.runtime.config import Count, OpenShare, Positive
from course_lib.tasks.sentiment import own_samples, repeat_to
from course_lib.tasks.small_models import WHOLE_BATCHES
from course_lib.tasks.walks.language import TransformerConfig
from course_lib.tasks.walks.solver import Policy, tempered_policy
from course_lib.tasks.walks.tempering import AllWalks, per_token_temperature


@dataclass(frozen=True)
class TemperatureLesson(LessonConfig):
    model: str = "distilbert/distilgpt2"
    data: str | None = None  # a corpus; None is the model's own samples
    text_column: str = "text"
    precision: Precision = "auto"
    n_samples: Annotated[int, Field(ge=2)] = 192  # behind each point
    max_new_tokens: Count = 24  # of those samples
    token_temperatures: tuple[OpenShare, ...] = (0.9, 0.8, 0.7)  # per token, beside 1
    other_walk_temperatures: tuple[Positive, ...] = (0.75, 2.0)  # trained for, beside walks.temperature
    n_walks: Count = 2000
    shares_samples: bool = True  # LHTS and its control train on samples that are written once, beforehand
    lhts: LHTSConfig = LHTSConfig(steps=20, batch_size=32, lr=1e-3, schedule="linear", context=28, log_every=1)
    walks: LHTSConfig = LHTSConfig(
        steps=150,
        batch_size=256,
        lr=3e-3,
        temperature=0.5,
        horizon=None,
        clip=None,
        kl_weight=0,
        context=10,
        tuning="full",
        eval_every=10,
    )
    cloning: CloningConfig = CloningConfig(steps=300, batch_size=64, lr=1.5e-3, weight_decay=0.3, **WHOLE_BATCHES)
    transformer: TransformerConfig = TransformerConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.walks.context != 10:
            raise WorkbookError(f"A walk has up to 10 tokens, so walks.context must be 10, not {self.walks.context}.")


PROFILES = {
    "smoke": TemperatureLesson().updated(
        {
            "n_samples": 4,
            "max_new_tokens": 5,
            "token_temperatures": (0.7,),
            "other_walk_temperatures": (2,),
            "n_walks": 50,
            "lhts": {"steps": 2, "batch_size": 4, "context": 10},
            "walks": {"steps": 2, "batch_size": 16},
            "cloning": {"steps": 2},
        }
    ),
    "laptop": TemperatureLesson(),
    "full": TemperatureLesson().updated(
        {
            "model": "openai-community/gpt2",
            "data": "Skylion007/openwebtext",
            "n_samples": 1024,
            "max_new_tokens": 128,
            "lhts": {"steps": 5000, "batch_size": 512, "microbatch_size": 8, "context": 1024, "tuning": "full"},
            "lhts.lr": 1e-4,
            "lhts.warmup": 0.1,
            "lhts.schedule": "constant",
            "lhts.weight_decay": 0.01,
            "lhts.checkpoint_every": 100,
            "lhts.log_every": 10,
        }
    ),
}


def shared_samples(scorer: LanguageModel, lesson: TemperatureLesson) -> Episodes | None:
    """As many as a run reads, so that two runs need only one writing. None if the settings ask for another source."""
    config = lesson.lhts
    if not lesson.shares_samples or (config.source, config.sample_from) != ("auto", "scorer"):
        return None
    room = config.context - max(map(len, scorer.encode_prompts(TRAINING_OPENINGS)))
    prompts = repeat_to(TRAINING_OPENINGS, config.steps * config.batch_size)
    return own_samples(scorer, prompts, Sampling(room, seed=lesson.seed))


class SharedSamplesLHTS(LHTS):
    """LHTS that reads its samples from `written`, while they last."""

    def __init__(
        self, scorer: LanguageModel, config: Any = None, *, written: Episodes | None = None, **options: Any
    ) -> None:
        super().__init__(scorer, config, **options)
        self.written = written

    def sampled_texts(self, number: int, size: int) -> Episodes:
        if self.written is not None and number * size <= len(self.written):
            return self.written[(number - 1) * size : number * size]
        return super().sampled_texts(number, size)


class Samples(NamedTuple):
    texts: list[str]  # without their prompts
    loglik: Float[Tensor, "samples"]  # under the scorer, a token
    metrics: dict[str, float]


def distinct2_stderr(texts: Sequence[str]) -> float:
    """Return the jackknife standard error. A bootstrap would repeat texts, and so lower the very thing measured."""
    own = [Counter(pairwise(text.lower().split())) for text in texts]
    every = Counter(pair for pairs in own for pair in pairs.elements())
    n_pairs = every.total()
    without = [
        (len(every) - sum(every[pair] == count for pair, count in pairs.items())) / max(n_pairs - pairs.total(), 1)
        for pairs in own
    ]
    return standard_error(torch.tensor(without)) * (len(texts) - 1)


@torch.no_grad()
def measure_samples(policy: TextPolicy, scorer: LanguageModel, prompts: Sequence[str], **sampling: Any) -> Samples:
    """Sample once for each prompt. Return the texts, and their metrics with standard errors."""
    episodes = policy.sample(prompts, **sampling)
    lengths = episodes.action_mask.sum(1).float()
    texts = continuations(scorer, episodes)
    each = {
        "loglik": scorer.all_log_probs(episodes, 32).sum(1) / lengths,
        "repetition": torch.tensor([repetition(response) for response in episodes.responses]),
        "length": lengths,
    }
    metrics = {"distinct2": distinct2(texts), "distinct2_stderr": distinct2_stderr(texts)}
    for name, values in each.items():
        metrics |= {name: float(values.mean()), f"{name}_stderr": standard_error(values)}
    return Samples(texts, each["loglik"], metrics)


def lead_at_equal_diversity(samples: Samples, curve: Sequence[Samples]) -> tuple[float, float]:
    """Return the lead of `samples` over the line through the two nearest points of `curve`, and its error."""
    own = samples.metrics
    a, b, *_ = sorted((point.metrics for point in curve), key=lambda point: abs(point["distinct2"] - own["distinct2"]))
    if a["distinct2"] == b["distinct2"]:
        return math.nan, math.nan
    slope = (b["loglik"] - a["loglik"]) / (b["distinct2"] - a["distinct2"])
    along = (own["distinct2"] - a["distinct2"]) / (b["distinct2"] - a["distinct2"])
    # Errors are taken as independent, which overstates them: a likelier sample tends to be a less varied one.
    errors = [math.hypot(point["loglik_stderr"], slope * point["distinct2_stderr"]) for point in (own, a, b)]
    lead = own["loglik"] - (1 - along) * a["loglik"] - along * b["loglik"]
    return lead, math.hypot(errors[0], (1 - along) * errors[1], along * errors[2])


PER_TOKEN_TEMPERATURE = Exercise(
    per_token_temperature,
    lambda: (torch.randn(3, 4).softmax(1), between(0.3, 2)),
    {
        "These no longer add up to 1. Normalise each row.": lambda p, t: p ** (1 / t),
        "This is the power T. A low temperature should sharpen: use 1/T.": lambda p, t: per_token_temperature(p, 1 / t),
        "This divides the probabilities by T. It is their logarithms that are divided.": lambda p, t: (p / t).softmax(
            1
        ),
        "This normalises all the rows together. Each state has its own distribution.": (
            lambda p, t: p ** (1 / t) / (p ** (1 / t)).sum()
        ),
    },
    "Dividing a logit by T is raising a probability to the power 1/T.",
)

SUFFIX_SUMS = Exercise(
    suffix_sums,
    lambda: (-torch.rand(2, 6), one_of(1, 2, 3, None)),
    {
        "This ignores the horizon, and sums to the end.": lambda p, horizon: returns_to_go(p),
        "This looks back. A token's weight depends on what comes after it.": (
            lambda p, horizon: suffix_sums(p.flip(1), horizon).flip(1)
        ),
        "This sums one token too many. The horizon counts the token itself.": lambda p, horizon: suffix_sums(
            p, horizon and horizon + 1
        ),
        "This leaves out the token's own log-probability.": lambda p, horizon: (
            suffix_sums(p, horizon and horizon + 1) - p
        ),
    },
    "log_probs[:, t : t + horizon] is the window. A slice past the end just stops there.",
)


def _limit(clip: float | None) -> float:
    return math.inf if clip is None else clip


IMPORTANCE_WEIGHTS = Exercise(
    importance_weights,
    lambda: (3 * torch.randn(8), between(0.4, 0.8), one_of(0, 1.5, None)),
    {
        "The exponent is 1/T − 1, since the samples bring one factor of p with them.": (
            lambda centred, t, clip: (centred / t).clamp(max=_limit(clip)).exp()
        ),
        "This clips the weight. The clip is on its logarithm.": (
            lambda centred, t, clip: importance_weights(centred, t, None).clamp(max=_limit(clip))
        ),
        "This clips from below too. Small weights do no harm.": (
            lambda centred, t, clip: ((1 / t - 1) * centred).clamp(-_limit(clip), clip).exp()
        ),
        "This clips before scaling by 1/T − 1. Scale first.": (
            lambda centred, t, clip: importance_weights(centred.clamp(max=_limit(clip)), t, None)
        ),
        "A clip of 0 is taken for no clip, but it caps every weight at 1. Test for `is None`.": (
            lambda centred, t, clip: importance_weights(centred, t, clip or None)
        ),
        "The clip is missing.": lambda centred, t, clip: importance_weights(centred, t, None),
    },
    "Scale, then clamp(max=...), then exp.",
)


def plot_whole_walks(walks: AllWalks, start: int, temperature: float, trained: Policy | None = None) -> Figure:
    """The likeliest walks from one node, as bars; the tempered distribution is a black mark on each."""
    policies = {"T = 1": (walks.scorer, GREY), "per token": (per_token_temperature(walks.scorer, temperature), ORANGE)}
    policies |= {} if trained is None else {"LHTS": (trained, BLUE)}
    own = (walks.starts == start).nonzero()[:, 0]
    rows = own[walks.probabilities(walks.scorer)[own].argsort(descending=True)[:8]]
    figure, (ax,) = panels(1, 9, 3.8)
    places, height = np.arange(len(rows)), 0.84 / len(policies)
    for index, (name, (policy, colour)) in enumerate(policies.items()):
        label = f"{name}: {walks.kl_from_target(policy, temperature):.3f} nats from the black marks"
        ax.barh(
            places - 0.42 + (index + 0.5) * height, walks.probabilities(policy)[rows], height, color=colour, label=label
        )
    target = walks.probabilities(tempered_policy(walks.graph.histories, walks.scorer, temperature))[rows]
    ax.vlines(
        target, places - 0.45, places + 0.45, color="black", label=f"the tempered distribution at T = {temperature:g}"
    )
    ax.set_yticks(places, walks.sentences(rows))
    ax.set(xlabel="probability of the whole walk", ylabel=f"the likeliest walks from node {start}")
    ax.invert_yaxis()
    ax.legend(loc="lower right")
    return figure


def plot_weights(walks: AllWalks, config: LHTSConfig) -> Figure:
    """How the weights are spread at each temperature, over the scorer's own moves."""
    figure, (ax,) = panels(1, 7, 2.8)
    for temperature in (0.8, 0.5, 0.3):
        changed = config.updated({"temperature": temperature})
        weights, chance = walks.weights(changed)
        label = f"T = {temperature}: ESS {walks.limit(changed)[1]:.1%}"
        ax.hist(
            weights, np.logspace(-4, 4, 49), weights=chance / chance.sum(), histtype="step", linewidth=1.5, label=label
        )
    ax.set(xscale="log", xlabel="weight", ylabel="share of the moves")
    ax.legend()
    return figure


def plot_trade_offs(walks: AllWalks, config: LHTSConfig, choices: Mapping[str, Sequence[Any]]) -> Figure:
    """A column for each setting: how far endless training ends from the target, and how much each sample is worth."""
    figure, axes = panels(2 * len(choices), 3.3, 2.2, columns=len(choices))
    myopic = walks.kl_from_target(per_token_temperature(walks.scorer, config.temperature), config.temperature)
    for (name, values), top, bottom in zip(choices.items(), axes, axes[len(choices) :], strict=False):
        limits = [walks.limit(config.updated({name: value})) for value in values]
        names = [("all" if name == "horizon" else "none") if value is None else str(value) for value in values]
        errors = [max(walks.kl_from_target(policy, config.temperature), 0) for policy, _ in limits]
        top.bar_label(top.bar(names, errors, color=ORANGE), fmt="%.2f", size=8, padding=2)
        top.axhline(myopic, label="per-token temperature", **EXACT)
        top.set(ylim=(0, 1.35 * max(myopic, *errors)), ylabel="bias (nats)")
        bottom.bar(names, [share for _, share in limits])
        bottom.set(xlabel=name, ylabel="ESS, as a fraction", ylim=(0, 1))
    axes[0].legend(loc="upper right")
    return figure


def plot_likelihood_against_diversity(curves: Mapping[str, Mapping[float, Samples]]) -> Figure:
    """A point for each per-token temperature, with 95% intervals."""
    figure, axes = panels(2, 5.0, 3.6)
    for ax, metric in zip(axes, ("distinct2", "repetition"), strict=True):
        for (name, curve), colour in zip(curves.items(), (ORANGE, BLUE, GREEN), strict=False):
            points = [samples.metrics for samples in curve.values()]
            x, y, x_error, y_error = (
                np.array([point[key] for point in points])
                for key in (metric, "loglik", f"{metric}_stderr", "loglik_stderr")
            )
            ax.errorbar(
                x, y, 2 * y_error, 2 * x_error, marker="o", markersize=4, elinewidth=0.7, color=colour, label=name
            )
            for temperature, place in zip(curve, zip(x, y, strict=True), strict=True):
                ax.annotate(f"{temperature:g}", place, xytext=(7, 7), color=colour, **POINT_LABEL)
        ax.set_ylabel("log-likelihood (nats a token)")
    axes[0].set_xlabel("distinct-2 (more is better)")
    axes[1].set_xlabel("repetition within a text (less is better)")
    axes[0].legend(loc="lower left")
    return figure


def side_by_side(prompt: str, columns: Mapping[str, Samples]) -> Html:
    header = [name for column in columns for name in (column, "log p")]
    cells = [
        part
        for samples in columns.values()
        for part in ([(prompt + text).replace("\n", "↵") for text in samples.texts], samples.loglik.tolist())
    ]
    return table(header, zip(*cells, strict=True))


# First words of everyday prose, written for this workbook. The two lists share none.
TRAINING_OPENINGS = (
    "The city council", "Last year, the", "Scientists have", "In the morning", "She opened the", "The company said",
    "After the game", "Many people think", "It was a", "The new law", "When I was", "Police said that",
    "The first step", "On Tuesday, the", "He told reporters", "The old house", "If you want", "There are several",
    "My brother and", "The study found", "During the war", "Our team has", "The weather was", "Students at the",
    "One of the", "The price of", "They walked to", "According to the", "The book is", "Doctors say that",
    "At the end", "We decided to",
)  # fmt: skip

HELD_OUT_OPENINGS = (
    "The museum will", "Two years ago", "Farmers in the", "The best way", "I never thought", "The president of",
    "A group of", "Before the meeting", "The train was", "Most of the", "Her father was", "This week, the",
    "The problem with", "Researchers at the", "For the first", "The band has",
)  # fmt: skip
