"""Lesson 7: settings, exercises, views of temperature, and its prompts."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from matplotlib.figure import Figure
from pydantic import Field
from pydantic.dataclasses import dataclass

from course_lib.classroom.checker import Exercise, between, one_of
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.parameters import LessonConfig, Profiles
from course_lib.classroom.plots import BLUE, EXACT, GREY, ORANGE, panels
from course_lib.core.episodes import returns_to_go
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import Precision
from course_lib.data.corpus import Corpus
from course_lib.methods.cloning import CloningConfig
from course_lib.methods.lhts import LHTSConfig, check_lhts, importance_weights, suffix_sums
from course_lib.runtime.config import Count
from course_lib.tasks.small_models import WHOLE_BATCHES, TransformerConfig
from course_lib.tasks.walks.solver import Policy, tempered_policy
from course_lib.tasks.walks.tempering import AllWalks, per_token_temperature


@dataclass(frozen=True)
class TemperatureLesson(LessonConfig):
    model: str = "distilbert/distilgpt2"
    data: str | None = None  # a corpus; None is the model's own samples
    text_column: str = "text"
    precision: Precision = "auto"
    n_samples: Annotated[int, Field(ge=2)] = 320  # behind each row of the comparison
    max_new_tokens: Count = 24  # of those samples
    lhts: LHTSConfig = LHTSConfig(schedule="linear", context=28, log_every=1)
    walks: LHTSConfig = LHTSConfig(batch_size=256, kl_weight=0, context=10, tuning="full", eval_every=15)
    cloning: CloningConfig = CloningConfig(batch_size=64, weight_decay=0.3, **WHOLE_BATCHES)
    transformer: TransformerConfig = TransformerConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.walks.context != 10:
            raise WorkbookError(f"A walk has up to 10 tokens, so walks.context must be 10, not {self.walks.context}.")


PROFILES = Profiles(
    TemperatureLesson(),
    smoke={
        "n_samples": 4,
        "max_new_tokens": 3,
        "lhts": {"steps": 2, "batch_size": 4, "context": 8},
        "walks": {"steps": 2, "batch_size": 16},
        "cloning.steps": 2,
    },
    full={
        "model": "openai-community/gpt2",
        "data": "Skylion007/openwebtext",
        "n_samples": 1024,
        "max_new_tokens": 128,
        "lhts": {"temperature": 0.9, "kl_weight": 0.05, "context": 1024, "tuning": "full"}
        | {"steps": 5000, "batch_size": 512, "microbatch_size": 8, "checkpoint_every": 100, "log_every": 10}
        | {"lr": 1e-4, "warmup": 0.1, "schedule": "constant", "weight_decay": 0.01},
    },
    parameters=("model", "data", "encoding"),
)


def checked_corpus(lesson: Lesson[TemperatureLesson], base: LanguageModel) -> Corpus | None:
    """Return the lesson's corpus, if it has one. Refuse settings that do not suit it, or the model."""
    config = lesson.config
    corpus = Corpus(lesson.tables["data"], config.text_column) if "data" in lesson.tables else None
    check_lhts(config.lhts, base, TRAINING_OPENINGS, corpus)
    base.check_length(max(map(len, base.encode_prompts(HELD_OUT_OPENINGS))), config.max_new_tokens, "An opening")
    if corpus:
        print("The corpus:", corpus.report)
    return corpus


PER_TOKEN_TEMPERATURE = Exercise(
    per_token_temperature,
    lambda: (torch.randn(3, 4).softmax(1), between(0.3, 2)),
    {
        "These no longer add up to 1. Normalise each row.": lambda p, t: p ** (1 / t),
        "This is the power T. A low temperature should sharpen: use 1/T.": lambda p, t: per_token_temperature(p, 1 / t),
        "This divides the probabilities by T. Divide their logarithms.": lambda p, t: (p / t).softmax(1),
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
        "This sums one token too many. The horizon counts the token itself.": (
            lambda p, horizon: suffix_sums(p, horizon and horizon + 1)
        ),
        "This leaves out the token's own log-probability.": lambda p, horizon: (
            suffix_sums(p, horizon and horizon + 1) - p
        ),
    },
    "log_probs[:, t : t + horizon] is the window. A slice past the end just stops there.",
)

IMPORTANCE_WEIGHTS = Exercise(
    importance_weights,
    lambda: (3 * torch.randn(8), between(0.4, 0.8), one_of(0, 1.5, None)),
    {
        "The exponent is 1/T − 1, since the samples bring one factor of p with them.": (
            lambda centred, t, clip: importance_weights(centred / (1 - t), t, clip)
        ),
        "This clips the weight. The clip is on its logarithm.": (
            lambda centred, t, clip: importance_weights(centred, t, None).clamp(0, clip)
        ),
        "This clips from below too. Small weights do no harm.": (
            lambda centred, t, clip: importance_weights(centred, t, clip).clamp(0 if clip is None else np.exp(-clip))
        ),
        "This clips before scaling by 1/T − 1. Scale first.": (
            lambda centred, t, clip: importance_weights(centred.clamp(-torch.inf, clip), t, None)
        ),
        "A clip of 0 is taken for no clip, but it caps every weight at 1. Test for `is None`.": (
            lambda centred, t, clip: importance_weights(centred, t, clip or None)
        ),
        "The clip is missing.": lambda centred, t, clip: importance_weights(centred, t, None),
    },
    "Scale, then clamp(max=...), then exp.",
)


def plot_whole_walks(walks: AllWalks, start: int, temperature: float, trained: Policy | None = None) -> Figure:
    """Draw the likeliest walks from one node as bars, with the tempered distribution as a black mark on each."""
    policies = {"T = 1": (walks.scorer, GREY), "per token": (per_token_temperature(walks.scorer, temperature), ORANGE)}
    policies |= {} if trained is None else {"LHTS": (trained, BLUE)}
    own = (walks.starts == start).nonzero()[:, 0]
    rows = own[walks.probabilities(walks.scorer)[own].argsort(descending=True)[:8]]
    figure, (ax,) = panels(1, 9, 3.8)
    places, height = np.arange(len(rows)), 0.84 / len(policies)
    for index, (name, (policy, colour)) in enumerate(policies.items()):
        label = f"{name}: {walks.kl_from_target(policy, temperature):z.3f} nats from the marks"
        centres = places - 0.42 + (index + 0.5) * height
        ax.barh(centres, walks.probabilities(policy)[rows], height, color=colour, label=label)
    target = walks.probabilities(tempered_policy(walks.graph.histories, walks.scorer, temperature))[rows]
    ax.vlines(target, places - 0.45, places + 0.45, color="black", label=f"whole walks at T = {temperature:g}")
    _, actions, mask = walks.moves
    ax.set_yticks(places, [" ".join(map(str, [start, *actions[row, mask[row]].tolist()])) for row in rows])
    ax.set(xlabel="probability of the whole walk", ylabel=f"the likeliest walks from node {start}")
    ax.invert_yaxis()
    ax.legend(loc="lower right")
    return figure


def plot_trade_offs(walks: AllWalks, config: LHTSConfig, choices: Mapping[str, Sequence[Any]]) -> Figure:
    """Draw a column for each setting: how far endless training ends from the target, and what a sample is worth."""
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
