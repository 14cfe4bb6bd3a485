"""Lesson 5: settings, exercises, and which data, base, reward and judge its parameters ask for."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from jaxtyping import Bool
from matplotlib.figure import Figure
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.checker import Exercise, between
from course_lib.classroom.loading import Loading, check_tuning
from course_lib.classroom.parameters import LessonConfig
from course_lib.classroom.plots import BLUE, GREY, ORANGE, panels
from course_lib.core.errors import WorkbookError
from course_lib.core.judges import Classifier
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import load_language_model
from course_lib.core.rewards import Reward
from course_lib.methods.cloning import CloningConfig
from course_lib.methods.ppo import PPOConfig, adapted_kl_coef
from course_lib.methods.reward_model import RewardConfig, bradley_terry_loss
from course_lib.policies.adapters import has_adapter
from course_lib.policies.loading import load_policy
from course_lib.policies.reward_function import RewardModel, last_positions
from course_lib.policies.text_policy import TextPolicy, save_model
from course_lib.runtime.config import Count, NonNegative, Positive, Whole
from course_lib.runtime.metrics import Record
from course_lib.runtime.storage import read_record
from course_lib.tasks.summaries import (
    Posts,
    RougeJudge,
    Split,
    fitted_prompts,
    generated_comparisons,
    generated_posts,
    read_comparisons,
    read_posts,
    some_of,
    true_scores,
)


@dataclass(frozen=True)
class SummariesLesson(LessonConfig):
    model: str = "EleutherAI/pythia-14m"
    sft_model: str | None = None  # a model that is fine-tuned already
    reward_model: str | None = None  # the folder of a reward adapter, or a classifier
    gold_model: str | None = None  # a classifier; None is the true score, or ROUGE-L on real posts
    saved_policy: str | None = None  # to evaluate, with no training
    data: str | None = None
    comparisons: str | None = None
    strip_prompts: bool = True
    max_prompt_tokens: Annotated[int, Field(ge=8)] = 256
    max_response_tokens: Count = 96  # of a demonstration or a compared response
    n_posts: Count = 4000
    n_comparisons: Count = 6000
    n_held_out_comparisons: Count = 2000
    n_watched: Count = 96  # held-out posts that are judged during PPO
    n_fresh: Annotated[int, Field(ge=2)] = 256  # and after it
    label_noise: Positive = 0.3  # of generated comparisons, in units of the true score
    gold_temperature: NonNegative = 1.0  # of the summaries that are judged; 0 is greedy
    weak_kl_coef: NonNegative = 0.002
    weak_steps: Whole = 32  # 0 leaves the weak run out
    ppo: PPOConfig = PPOConfig(
        steps=24,
        batch_size=32,
        minibatch_size=16,
        epochs=2,
        lr=5e-4,
        schedule="constant",
        response_length=(32, 32),
        kl_coef=0.2,
        value="adapter",
        eval_every=4,
        head_lr=1e-3,
    )
    sft: CloningConfig = CloningConfig(steps=250, batch_size=16, microbatch_size=None, sort_batches=1, lr=1e-3)
    reward: RewardConfig = RewardConfig(
        steps=500, batch_size=16, lr=5e-4, log_every=25, eval_every=250, microbatch_size=None, sort_batches=1
    )
    loading: Loading = Loading()
    gold_loading: Loading = Loading()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_tuning(self.ppo, self.loading)


PROFILES = {
    "smoke": SummariesLesson().updated(
        {
            "n_posts": 16,
            "n_comparisons": 16,
            "n_held_out_comparisons": 8,
            "n_watched": 2,
            "n_fresh": 4,
            "weak_steps": 2,
            "ppo": {"steps": 2, "batch_size": 4, "minibatch_size": 2, "response_length": (6, 8), "eval_every": 1},
            "sft": {"steps": 2, "batch_size": 4},
            "reward": {"steps": 2, "batch_size": 4},
        }
    ),
    "laptop": SummariesLesson(),
    "full": SummariesLesson().updated(
        {
            "model": "EleutherAI/pythia-410m",
            "data": "CarperAI/openai_summarize_tldr",
            "comparisons": "CarperAI/openai_summarize_comparisons",
            "max_prompt_tokens": 512,
            "n_posts": 200_000,
            "n_comparisons": 100_000,
            "n_watched": 256,
            "n_fresh": 1024,
            "weak_steps": 1000,
            "gold_temperature": 0,
            "ppo": {"steps": 1000, "minibatch_size": 32, "microbatch_size": 8, "epochs": 4, "lr": 1.41e-5},
            "ppo.head_lr": 1e-4,
            "ppo.response_length": (24, 48),
            "ppo.kl_control": "adaptive",
            "ppo.eval_every": 50,
            "ppo.checkpoint_every": 50,
            "sft": {"steps": 1500, "batch_size": 64, "microbatch_size": 8, "lr": 2e-5},
            "reward": {"steps": 1200, "batch_size": 64, "microbatch_size": 4, "lr": 2e-4},
        }
    ),
}


BRADLEY_TERRY_LOSS = Exercise(
    bradley_terry_loss,
    lambda: (torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)),
    {
        "This teaches the model to prefer the rejected summary.": lambda c, r: bradley_terry_loss(r, c),
        "This is the log-probability. The loss is its negative.": lambda c, r: -bradley_terry_loss(c, r),
        "This is the probability, without the logarithm.": lambda c, r: -(c - r).sigmoid(),
        "Without the sigmoid, the gap would be pushed wider for ever.": lambda c, r: r - c,
        "Return a loss for each pair. The training loop takes the mean.": lambda c, r: bradley_terry_loss(c, r).mean(),
    },
    "torch.nn.functional.logsigmoid is safer than sigmoid followed by log.",
    make_extreme_case=lambda: tuple((100 * torch.randn(4)).requires_grad_() for _ in range(2)),
)


def _padded_on_either_side() -> tuple[Bool[Tensor, "batch time"]]:
    first, positions = torch.randint(0, 3, (3, 1)), torch.arange(5)
    return ((positions >= first) & (positions <= first + torch.randint(0, 3, (3, 1))),)


LAST_POSITIONS = Exercise(
    last_positions,
    _padded_on_either_side,
    {
        "The length less one is right only if all the padding is on the right.": lambda mask: mask.sum(1) - 1,
        "The last column is right only if all the padding is on the left.": (
            lambda mask: torch.full((len(mask),), mask.shape[1] - 1)
        ),
        "This is the first real token, which has seen none of the text.": lambda mask: mask.int().argmax(1),
    },
    "Multiply the mask by the positions 0, 1, 2, ... and see where the product is largest.",
)

ADAPTED_KL_COEF = Exercise(
    adapted_kl_coef,
    lambda: (between(0.1, 1), (goal := between(2, 8)) * between(0.5, 1.5), goal, between(0.3, 1)),
    {
        "This lowers the coefficient when the KL is too high. It should rise.": (
            lambda c, kl, goal, rate: adapted_kl_coef(c, kl, goal, -rate)
        ),
        "The error is not clipped, so one wild batch could throw the coefficient far off.": (
            lambda c, kl, goal, rate: c * math.exp(rate * (kl / goal - 1))
        ),
        "The error should be relative: kl / goal − 1.": (
            lambda c, kl, goal, rate: c * math.exp(rate * min(max(kl - goal, -0.2), 0.2))
        ),
    },
    "min(max(x, low), high) clips a plain number.",
)


@dataclasses.dataclass(frozen=True)
class SummaryData:
    posts: Posts  # to fine-tune on, and whose prompts PPO answers
    watched: Posts  # held out, and judged every so many steps of PPO
    fresh: Posts  # held out, and judged only at the end
    comparisons: Split
    report: list[tuple[str, str, int, int, int]]  # each table, its source, and its rows: trained on, held out, dropped


def load_data(config: SummariesLesson, tables: dict[str, Any]) -> SummaryData:
    if "data" in tables and "comparisons" not in tables and not (config.reward_model or config.saved_policy):
        raise WorkbookError("The built-in comparisons are not about your posts. Give comparisons, or a reward_model.")
    for folder in _run_folders(config):
        source = (folder / "run.json").exists() and read_record(folder / "run.json")["config"].get("data")
        if source and "data" not in tables:
            raise WorkbookError(f"This policy was trained on {source}. Give data, the posts to judge it on.")
    seed, strip = config.seed, config.strip_prompts
    if "data" in tables:
        posts = read_posts(tables["data"], strip)
    else:
        made = (
            generated_posts(config.n_posts, f"{seed} posts"),
            generated_posts(config.n_watched + config.n_fresh, f"{seed} held out"),
        )
        posts = _split_of(*made)
    if "comparisons" in tables:
        pairs = read_comparisons(tables["comparisons"], strip)
    else:
        counts = {"comparisons": config.n_comparisons, "held-out comparisons": config.n_held_out_comparisons}
        pairs = _split_of(
            *(generated_comparisons(n, f"{seed} {name}", config.label_noise) for name, n in counts.items())
        )

    training = some_of(posts.training, config.n_posts, seed)
    held_out = some_of(posts.held_out, config.n_watched + config.n_fresh, seed)
    n_watched = min(config.n_watched, max(len(held_out) // 3, 1))
    pairs = Split(
        some_of(pairs.training, config.n_comparisons, seed),
        some_of(pairs.held_out, config.n_held_out_comparisons, seed),
        pairs.dropped,
    )
    report = [
        ("posts", config.data or "generated", len(training), len(held_out), posts.dropped),
        ("comparisons", config.comparisons or "generated", len(pairs.training), len(pairs.held_out), pairs.dropped),
    ]
    return SummaryData(training, held_out[:n_watched], held_out[n_watched:], pairs, report)


def _run_folders(config: SummariesLesson) -> list[Path]:
    """Where the run that made the saved policy may be."""
    policy = Path(config.saved_policy or "").expanduser().resolve()
    return [policy, policy.parent] if config.saved_policy else []


def _split_of(training: dict[str, list[str]], held_out: dict[str, list[str]]) -> Split:
    rows, others = (list(zip(*table.values(), strict=True)) for table in (training, held_out))
    unseen = {row[0] for row in others}
    return Split([row for row in rows if row[0] not in unseen], others)


def brought_base(config: SummariesLesson) -> tuple[LanguageModel | None, TextPolicy | None]:
    """The fine-tuned model, if the user has one, and the saved policy, if there is only that to evaluate."""
    saved = load_policy(config.saved_policy) if config.saved_policy else None
    if not isinstance(saved, TextPolicy | None):
        raise WorkbookError(f"{config.saved_policy} holds a reward model, and no policy. Give another saved_policy.")
    if saved is not None and has_adapter(saved.model):
        return saved.base, saved
    if saved is not None and not config.sft_model:
        raise WorkbookError("This saved policy does not hold its reference. Give that as sft_model: its run's sft/.")
    loading = config.loading
    return (load_language_model(config.sft_model, loading.precision, loading.bits) if config.sft_model else None), saved


def store_and_reopen(model: LanguageModel, folder: Path, config: SummariesLesson) -> LanguageModel:
    """The fine-tuned model is the base of all that follows, so it is saved first and quantised, if at all, after."""
    save_model(model, folder)
    return load_language_model(folder, config.loading.precision, config.loading.bits)


def brought_reward(config: SummariesLesson, base: LanguageModel, is_final: bool) -> Reward | None:
    """An adapter's folder or a classifier. For a saved policy, the default is the adapter of its own run.

    `is_final` says that `base` will not be fine-tuned further.
    """
    name = config.reward_model
    if name is None and config.saved_policy:
        name = next((str(path) for run in _run_folders(config) if (path := run / "reward").is_dir()), None)
        if name is None:
            raise WorkbookError(f"There is no reward/ folder beside {config.saved_policy}. Give reward_model.")
    if name is None:
        return None
    if (Path(name).expanduser() / "adapter_config.json").exists():
        if not is_final:
            raise WorkbookError(
                f"The reward adapter in {name} is for another base than the one about to be fine-tuned. "
                "Give its own base as sft_model: the sft/ folder of its run."
            )
        return RewardModel.load(Path(name).expanduser(), base)
    return Classifier(name, config.loading.precision)


def gold_judge(config: SummariesLesson, data: SummaryData, model: LanguageModel) -> tuple[str, Reward]:
    """Its description, and the judge."""
    if config.gold_model:
        return config.gold_model, Classifier(config.gold_model, config.gold_loading.precision, config.gold_loading.bits)
    if config.data is None:
        return "the true score", true_scores
    rows = data.watched + data.fresh
    prompts = model.decode(model.encode_prompts(fitted_prompts(model, rows, config.max_prompt_tokens)))
    return "ROUGE-L against the poster's summary", RougeJudge({p: row[1] for p, row in zip(prompts, rows, strict=True)})


def plot_against_kl(logs: Mapping[str, list[Record]]) -> Figure:
    """Each run's reward and gold score on the watched posts, in the order that training reached them."""
    figure, axes = panels(2, width=4.8, height=3.2)
    for (name, log), colour in zip(logs.items(), (ORANGE, BLUE), strict=False):
        points = [record for record in log if "watched_gold" in record]
        kl = [point["watched_kl"] for point in points]
        for ax, metric in zip(axes, ("watched_reward", "watched_gold"), strict=True):
            errors = [2 * (point[f"{metric}_stderr"] or 0) for point in points]
            ax.errorbar(
                kl, [point[metric] for point in points], errors, marker="o", markersize=4, color=colour, label=name
            )
            ax.axhline(points[0][metric], linestyle=":", color=GREY)
    for ax, title in zip(axes, ("What the reward model thinks", "What the gold judge thinks"), strict=True):
        ax.set_xscale("function", functions=(lambda kl: np.sign(kl) * np.abs(kl) ** 0.5, lambda x: x * np.abs(x)))
        farthest = max(ax.dataLim.xmax, 1)
        ax.set_xlim(-farthest / 1000, 1.1 * farthest)
        ax.set_xticks([tick for tick in (0, 1, 4, 10, 20, 40, 60, 100, 200, 400) if tick <= 1.1 * farthest])
        ax.set(xlabel="KL from the fine-tuned model (nats, square-root scale)", ylabel="mean score", title=title)
    axes[0].legend(loc="lower right", bbox_to_anchor=(1, 0.12))
    return figure
