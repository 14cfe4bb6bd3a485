"""Lesson 9: settings, exercises, and charts of reward against KL."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pandas import DataFrame
from pydantic import Field
from pydantic.dataclasses import dataclass

from course_lib.classroom import plots
from course_lib.classroom.checker import Exercise, between, one_of
from course_lib.classroom.parameters import LessonConfig, Profiles
from course_lib.core.errors import WorkbookError
from course_lib.core.pretrained import Precision
from course_lib.methods.cloning import CloningConfig
from course_lib.methods.dpo import DPOConfig, dpo_loss
from course_lib.methods.grpo import GRPOConfig, group_advantages
from course_lib.methods.ilql import ILQLConfig
from course_lib.methods.ppo import PPOConfig
from course_lib.policies.adapters import Lora
from course_lib.policies.steering import Steering
from course_lib.runtime.config import Config, Count, OpenShare, Positive
from course_lib.tasks.small_models import DENSE_ILQL, WHOLE_BATCHES
from course_lib.tasks.walks.frontier import chances_of_best

WHOLE: dict[str, Any] = {"tuning": "full", "schedule": "cosine", "log_every": 50, "checkpoint_every": 1000}
TOP_BLOCKS: dict[str, Any] = {"tuning": "lora", "lora": Lora(top_blocks=2), "schedule": "linear", "log_every": 1}


@dataclass(frozen=True)
class Walks(Config):
    cloning: CloningConfig = CloningConfig(**WHOLE, **WHOLE_BATCHES)
    ilql: ILQLConfig = ILQLConfig(weight_decay=0.3, alpha=0.5, trunk_lr=None, log_every=100, **DENSE_ILQL)
    ppo: PPOConfig = PPOConfig(head_lr=3e-2, response_length=(9, 9), kl_control="fixed", **WHOLE)
    dpo: DPOConfig = DPOConfig(**WHOLE, **WHOLE_BATCHES)
    grpo: GRPOConfig = GRPOConfig(max_new_tokens=9, **WHOLE)


@dataclass(frozen=True)
class Settings(LessonConfig):
    model: str = "distilbert/distilgpt2"
    reward_model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    precision: Precision = "auto"
    n_seeds: Count = 3
    targets: tuple[OpenShare, ...] = (0.5, 0.75, 0.9)  # shares of the range, for PPO, DPO and GRPO to aim at
    n_walks: Annotated[int, Field(ge=64)] = 4096  # the budget of reward calls on the graph
    n_texts: Annotated[int, Field(ge=16, multiple_of=8)] = 640  # and on text
    n_samples: Annotated[int, Field(ge=2)] = 192  # behind each point
    kl_limit: Positive = 3  # at which the methods are compared on text
    cloning: CloningConfig = CloningConfig(**TOP_BLOCKS, **WHOLE_BATCHES)
    dpo: DPOConfig = DPOConfig(**TOP_BLOCKS, **WHOLE_BATCHES)
    grpo: GRPOConfig = GRPOConfig(**TOP_BLOCKS)
    ilql: ILQLConfig = ILQLConfig()
    steering: Steering = Steering(max_new_tokens=20)
    ppo: PPOConfig = PPOConfig(epochs=1, head_lr=2e-3, value_clip=2, value_coef=1e-3, **TOP_BLOCKS)  # for log-odds
    walks: Walks = Walks()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ilql.n_layers_unfrozen != 0:
            raise WorkbookError("ILQL's KL is taken from its own trunk, so here ilql.n_layers_unfrozen must be 0.")


TRAINED = ("cloning", "ilql", "ppo", "dpo", "grpo")
PROFILES = Profiles(
    Settings(),
    smoke={"n_seeds": 1, "targets": (0.75,), "n_walks": 76, "n_texts": 24, "n_samples": 4, "steering.max_new_tokens": 4}
    | {name: {"steps": 1, "batch_size": 8} for name in TRAINED}
    | {f"walks.{name}": {"steps": 2, "batch_size": 16} for name in TRAINED},
    full={
        "model": "openai-community/gpt2",
        "reward_model": "lvwerra/distilbert-imdb",
        "n_texts": 32_768,
        "n_samples": 1024,
        "steering.max_new_tokens": 50,
        "cloning": {"steps": 400, "lr": 3e-4, "lora.top_blocks": None},
        "dpo": {"steps": 400, "batch_size": 32, "lr": 3e-4, "lora.top_blocks": None},
        "grpo": {"steps": 128, "batch_size": 256, "minibatch_size": 64, "lr": 1e-4, "lora.top_blocks": None},
        "ilql": {"steps": 10_000},
        "ppo": {"steps": 178, "batch_size": 184, "minibatch_size": 46, "lr": 1e-4, "lora.top_blocks": None},
    },
    parameters=("model", "reward_model"),
)

CHANCES_OF_BEST = Exercise(
    chances_of_best,
    lambda: (torch.randn(3, 4).softmax(1), one_of(2, 3, 8)),
    {
        "This is the chance that the best is at most each reward. Take the differences.": (
            lambda chances, n: chances.cumsum(1) ** n
        ),
        "This is the chance that all n draws have that very reward. The others may be lower.": (
            lambda chances, n: chances**n
        ),
        "This keeps the worst of n. Rewards run from the lowest to the highest.": (
            lambda chances, n: chances_of_best(chances.flip(1), n).flip(1)
        ),
    },
    "The best of n is at most r only if every one of them is. cumsum gives that chance for one draw.",
)

DPO_LOSS = Exercise(
    dpo_loss,
    lambda: (torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True), between(0.1, 0.8)),
    {
        "This prefers the rejected response.": lambda c, r, coef: dpo_loss(r, c, coef),
        "The coefficient is missing. It turns a log-ratio into a reward.": lambda c, r, coef: dpo_loss(c, r, 1),
        "The reward is the log-ratio times the coefficient, not over it.": lambda c, r, coef: dpo_loss(c, r, 1 / coef),
        "The coefficient belongs inside the sigmoid.": lambda c, r, coef: coef * dpo_loss(c, r, 1),
        "This is the log-probability. The loss is its negative.": lambda c, r, coef: -dpo_loss(c, r, coef),
    },
    "It is lesson 5's Bradley-Terry loss, with kl_coef times each log-ratio as the reward.",
    make_extreme_case=lambda: (*((200 * torch.randn(4)).requires_grad_() for _ in range(2)), 0.5),
)

GROUP_ADVANTAGES = Exercise(
    group_advantages,
    lambda: (torch.randn(3, one_of(3, 4, 5)) * torch.tensor([[1], [1], [0]]), one_of(True, False)),
    {
        "This compares responses to different prompts. Take the mean of each row.": (
            lambda scores, is_scaled: group_advantages(scores.reshape(1, -1), is_scaled).view_as(scores)
        ),
        "This takes the mean down the columns. A group is a row.": (
            lambda scores, is_scaled: group_advantages(scores.T, is_scaled).T
        ),
        "This always divides by the deviation. Do so only if is_scaled.": (
            lambda scores, is_scaled: group_advantages(scores, True)
        ),
        "A group whose scores are all equal has a deviation of 0. Add 0.0001 before dividing.": (
            lambda scores, is_scaled: group_advantages(scores, is_scaled).where(
                (scores.std(1, keepdim=True) > 0) | (not is_scaled), torch.nan
            )
        ),
        "This never divides by the deviation.": lambda scores, is_scaled: group_advantages(scores, False),
    },
    "Use mean and std along dimension 1, with keepdim=True.",
)


STYLES = {
    "bc": ("Cloning", plots.GREY, "s"),
    "filtered_bc": ("Filtered cloning", plots.SKY, "v"),
    "best_of_n": ("Best-of-n", plots.PURPLE, "P"),
    "ilql": ("ILQL", plots.GREEN, "^"),
    "ppo": ("PPO", plots.BLUE, "o"),
    "dpo": ("DPO", plots.ORANGE, "D"),
    "grpo": ("GRPO", plots.RED, "X"),
}
NAMES = {method: style[0] for method, style in STYLES.items()}


def draw(ax: Axes, board: Mapping[str, DataFrame], column: str) -> None:
    """Draw a column against the KL: the mean and the standard error of each method's rows, for each setting."""
    for method, rows in board.items():
        label, colour, marker = STYLES[method]
        settings = rows.groupby("setting", sort=False)[["kl", column]]
        mean, error = settings.mean(), settings.sem().fillna(0)
        ax.errorbar(mean.kl, mean[column], error[column], error.kl, label=label, c=colour, marker=marker, lw=1, ms=5)


def plot_board(
    board: Mapping[str, DataFrame],
    kls: Any,
    rewards: Any,
    ylabel: str,
    has_gaps: bool = False,
    line: str = "the frontier",
) -> Figure:
    """Return a chart of reward against KL, under a dashed `line`. `has_gaps` adds a panel of the gaps to it."""
    figure, axes = plots.panels(1 + has_gaps, width=5.2 if has_gaps else 7.5, height=3.9)
    axes[0].plot(kls, rewards, label=line, **plots.EXACT)
    draw(axes[0], board, "reward")
    axes[0].set(xlabel="KL from the reference (nats)", ylabel=ylabel)
    figure.legend(loc="outside right center")
    if has_gaps:
        draw(axes[1], {method: board[method] for method in board if method != "bc"}, "gap")  # cloning's is far wider
        axes[1].axhline(0, **plots.EXACT)
        axes[1].set(xlabel="KL from the reference (nats)", ylabel="gap (share of the range)")
        axes[1].invert_yaxis()
    return figure
