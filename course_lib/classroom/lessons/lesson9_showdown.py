"""Lesson 9: settings, exercises, and the scoreboard of where each method ended and what it cost."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pydantic import Field
from pydantic.dataclasses import dataclass

from course_lib.classroom import plots
from course_lib.classroom.checker import Exercise, between, one_of
from course_lib.classroom.comparing import interval
from course_lib.classroom.lessons import lesson3_sentiment, lesson4_ppo
from course_lib.classroom.lessons.lesson3_sentiment import SentimentLesson
from course_lib.classroom.parameters import LessonConfig
from course_lib.classroom.text import Html, table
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
from course_lib.runtime.metrics import MetricLog
from course_lib.runtime.resuming import differences
from course_lib.runtime.run import Run
from course_lib.runtime.storage import read_record
from course_lib.tasks.small_models import DENSE_ILQL, WHOLE_BATCHES
from course_lib.tasks.walks.frontier import Frontier, Point, chances_of_best
from course_lib.tasks.walks.language import TransformerConfig

QUIET: dict[str, Any] = {"log_every": 50, "eval_every": 1000, "checkpoint_every": 1000}
ONLINE: dict[str, Any] = QUIET | {"steps": 18, "batch_size": 304, "minibatch_size": 152, "epochs": 2, "tuning": "full"}
TOP_BLOCKS: dict[str, Any] = {"lr": 3e-3, "schedule": "linear", "lora": Lora(top_blocks=2)}


@dataclass(frozen=True)
class WalksShowdown(Config):
    """Each method's `kl_coef` is set from the frontier."""

    n_seeds: Count = 5
    n_walks: Annotated[int, Field(ge=2)] = 4000  # to clone, to filter, and for ILQL
    n_pairs: Count = 8000
    targets: tuple[OpenShare, ...] = (0.5, 0.75, 0.9)  # shares of the range, for PPO, DPO and GRPO to aim at
    kept_shares: tuple[OpenShare, ...] = (0.25, 0.05)
    betas: tuple[Positive, ...] = (0.25, 0.5, 1, 2, 5)
    cloning: CloningConfig = CloningConfig(steps=150, batch_size=128, lr=3e-3, **WHOLE_BATCHES, **QUIET)
    ilql: ILQLConfig = ILQLConfig(
        steps=500,
        batch_size=64,
        lr=2e-3,
        weight_decay=0.3,
        tau=0.7,
        alpha=0.5,
        cql_scale=0,
        trunk_lr=None,
        **DENSE_ILQL,
        **QUIET,
    )
    ppo: PPOConfig = PPOConfig(lr=3e-3, head_lr=3e-2, response_length=(9, 9), schedule="cosine", kl_coef=0.2, **ONLINE)
    dpo: DPOConfig = DPOConfig(steps=100, batch_size=384, lr=6e-3, tuning="full", **WHOLE_BATCHES, **QUIET)
    grpo: GRPOConfig = GRPOConfig(
        lr=3e-3, group_size=8, max_new_tokens=9, scale_rewards="none", schedule="cosine", kl_coef=0.04, **ONLINE
    )
    transformer: TransformerConfig = TransformerConfig()


@dataclass(frozen=True)
class ShowdownLesson(LessonConfig):
    model: str = SentimentLesson.model
    reward_model: str = SentimentLesson.reward_model
    precision: Precision = "auto"
    reuse: bool = True  # the finished runs of lessons 3 and 4, if they have these settings
    n_texts: Annotated[int, Field(ge=2)] = 1024  # to clone, to filter, and in pairs for DPO
    n_samples: Annotated[int, Field(ge=8)] = 192  # behind each point
    kept_share: OpenShare = 0.2
    n_episodes: Count = SentimentLesson.n_episodes  # for ILQL
    cloning: CloningConfig = CloningConfig(
        steps=16, tuning="lora", log_every=4, batch_size=32, microbatch_size=None, sort_batches=1, **TOP_BLOCKS
    )
    dpo: DPOConfig = DPOConfig(
        steps=32, batch_size=16, kl_coef=0.2, log_every=2, microbatch_size=None, sort_batches=1, **TOP_BLOCKS
    )
    grpo: GRPOConfig = GRPOConfig(steps=16, minibatch_size=32, kl_coef=0.04, **TOP_BLOCKS)
    ilql: ILQLConfig = SentimentLesson.ilql
    steering: Steering = SentimentLesson.steering
    ppo: PPOConfig = lesson4_ppo.PROFILES["laptop"].ppo
    walks: WalksShowdown = WalksShowdown()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ilql.n_layers_unfrozen != 0:
            raise WorkbookError("ILQL's KL is taken from its own trunk, so here ilql.n_layers_unfrozen must be 0.")


def _like_lessons_3_and_4(profile: str) -> ShowdownLesson:
    third = lesson3_sentiment.PROFILES[profile]
    return ShowdownLesson(
        model=third.model,
        reward_model=third.reward_model,
        n_episodes=third.n_episodes,
        ilql=third.ilql if third.ilql.n_layers_unfrozen == 0 else SentimentLesson.ilql,
        steering=third.steering,
        ppo=lesson4_ppo.PROFILES[profile].ppo,
    )


PROFILES = {
    "smoke": _like_lessons_3_and_4("smoke").updated(
        {
            "n_texts": 8,
            "n_samples": 8,
            "cloning": {"steps": 1, "batch_size": 2},
            "dpo": {"steps": 1, "batch_size": 2},
            "grpo": {"steps": 1, "batch_size": 4, "group_size": 2, "minibatch_size": 4, "max_new_tokens": 5},
            "walks": {"n_seeds": 1, "n_walks": 76, "n_pairs": 38, "targets": (0.75,), "kept_shares": (0.5,)},
            **{f"walks.{method}.steps": 2 for method in ("cloning", "ilql", "ppo", "dpo", "grpo")},
        }
    ),
    "laptop": ShowdownLesson(),
    "full": _like_lessons_3_and_4("full").updated(
        {
            "n_texts": 25_000,
            "n_samples": 1024,
            "cloning": {"steps": 400, "lr": 3e-4},
            "dpo": {"steps": 400, "batch_size": 32, "lr": 3e-4},
            "grpo": {"steps": 200, "batch_size": 256, "minibatch_size": 64, "lr": 1e-4, "max_new_tokens": 50},
            **{f"{method}.lora.top_blocks": None for method in ("cloning", "dpo", "grpo")},
        }
    ),
}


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

SETTINGS = {"filtered_bc": "share kept", "best_of_n": "n", "ilql": "β", "ppo": "c", "dpo": "c", "grpo": "c"}


class Cost(NamedTuple):
    reward_calls: int | str
    seconds: float


@dataclasses.dataclass
class Scoreboard:
    """For each method and each of its settings, several points: one for each seed, or for each sample."""

    points: dict[str, dict[float, list[Point]]] = field(default_factory=dict)
    costs: dict[str, list[Cost]] = field(default_factory=dict)

    def add(self, method: str, setting: float, points: Sequence[Point], cost: Cost | None = None) -> None:
        self.points.setdefault(method, {}).setdefault(setting, []).extend(points)
        self.costs.setdefault(method, []).extend([cost] if cost else [])

    def clear(self, *methods: str) -> None:
        """So that a cell can be run again."""
        for method in methods:
            self.points.pop(method, None)
            self.costs.pop(method, None)

    def means(self, method: str) -> list[Point]:
        return [Point(*map(fmean, zip(*points, strict=True))) for points in self.points[method].values()]

    def gaps(self, method: str, frontier: Frontier) -> list[float]:
        return [frontier.gap(point) for points in self.points[method].values() for point in points]

    def best_within(self, method: str, budget: float, also: Sequence[Point] = ()) -> float | None:
        """The most reward at a KL of `budget` or less. None if every point is further off.

        Tossing a coin between two policies gets their mean reward for at most their mean KL, so the line between two
        points can be reached too. `also` has points that any method could mix in, such as the reference.
        """
        points = [*self.means(method), *also]
        near, far = [one for one in points if one.kl <= budget], [one for one in points if one.kl > budget]
        mixed = [float(np.interp(budget, (a.kl, b.kl), (a.reward, b.reward))) for a in near for b in far]
        return max([one.reward for one in near] + mixed, default=None)

    def draw(self, ax: Axes, only: Sequence[str] = tuple(STYLES), is_labelled: bool = False) -> None:
        """Means, with 95% intervals, and perhaps each point's setting."""
        for method in (method for method in only if method in self.points):
            (label, colour, marker), groups = STYLES[method], self.points[method].values()
            kls, rewards = zip(*self.means(method), strict=True)
            errors = np.nan_to_num([[interval(values) for values in zip(*group, strict=True)] for group in groups]).T
            options: dict[str, Any] = {"color": colour, "marker": marker, "markersize": 5, "linewidth": 1}
            ax.errorbar(kls, rewards, errors[1], errors[0], label=label, **options)
            for index, (setting, place) in enumerate(zip(self.points[method], self.means(method), strict=True)):
                if is_labelled and len(groups) > 1:
                    offset = (5, -11 - 9 * (index % 2) * (len(groups) > 3))
                    ax.annotate(f"{setting:.3g}", place, xytext=offset, color=colour, **plots.POINT_LABEL)

    def table(self, **columns: Mapping[str, Any]) -> Html:
        rows = []
        for method in (method for method in STYLES if method in self.points):
            calls, seconds = zip(*self.costs[method], strict=True)
            shown = f"{calls[0]:,}" if isinstance(calls[0], int) else calls[0]
            rows.append(
                [
                    STYLES[method][0],
                    *(column[method] for column in columns.values()),
                    shown,
                    f"{fmean(seconds):.1f}".replace("nan", "not logged"),
                ]
            )
        return table(["Method", *columns, "Reward calls", "Seconds of training"], rows)


def draw_frontier(ax: Axes, frontier: Frontier, board: Scoreboard) -> None:
    farthest = max([frontier.kls[-1], *(point.kl for method in board.points for point in board.means(method))])
    ax.plot([*frontier.kls, farthest], [*frontier.rewards, frontier.best], label="exact frontier", **plots.EXACT)
    board.draw(ax)
    ax.set(xlabel="KL from the random walker (nats a walk)", ylabel="mean return")


def plot_walks(frontier: Frontier, board: Scoreboard) -> Figure:
    """A small chart for each method, since their points overlap. Beside them, the distance below the frontier."""
    figure = Figure(figsize=(10.6, 4.6))
    grid = figure.add_gridspec(2, 4, width_ratios=(1, 1, 1, 1.9))
    right, first = figure.add_subplot(grid[:, 3]), None
    for index, (method, dial) in enumerate(SETTINGS.items()):
        ax = figure.add_subplot(grid[divmod(index, 3)], sharex=first, sharey=first)
        ax.plot(frontier.kls, frontier.rewards, **plots.EXACT)
        board.draw(ax, ["bc", method] if method == "filtered_bc" else [method], is_labelled=True)
        ax.set(title=f"{STYLES[method][0]}, by {dial}", xlabel="KL (nats a walk)", ylabel="mean return")
        ax.margins(x=0.12)
        ax.label_outer()
        first = first or ax
    gaps = Scoreboard()
    for method, settings in board.points.items():
        for setting, points in settings.items():
            gaps.add(method, setting, [Point(point.kl, frontier.gap(point)) for point in points])
    gaps.draw(right)
    right.axhline(0, **plots.EXACT)
    widest = max(gap for method in board.points if method != "bc" for gap in board.gaps(method, frontier))
    right.set_ylim(1.15 * widest, -0.05 * widest)  # cloning's gap would squeeze the others into a corner
    right.set(xlabel="KL (nats a walk)", ylabel="gap to the frontier (share of the range)")
    right.legend(loc="lower left", fontsize=8)
    return figure


def plot_text(board: Scoreboard, reference_reward: float) -> Figure:
    figure, (ax,) = plots.panels(1, width=7.5, height=3.9)
    limit = np.linspace(reference_reward, 1 - 1e-6, 100)
    kl = limit * np.log(limit / reference_reward) + (1 - limit) * np.log((1 - limit) / (1 - reference_reward))
    ax.plot(kl, limit, label="a bound on the frontier", **plots.EXACT)
    board.draw(ax, is_labelled=True)
    ax.set(xlabel="KL from the untruncated reference (nats a continuation)", ylabel="mean P(positive)")
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def cost_of(folder: Path, stage: str, reward_calls: int) -> Cost:
    log = MetricLog(folder / "metrics.jsonl", stage).read()
    return Cost(reward_calls, log[-1].get("train_seconds", float("nan")))


def earlier_runs(config: ShowdownLesson, run: Run) -> dict[str, Path]:
    """The folders of lesson 3's ILQL and lesson 4's PPO, where those have finished with the settings wanted here."""
    settings, found = config.flat(), dict[str, Path]()
    for method, lesson, own in (
        ("ilql", "03_sentiment", ("ilql", "steering", "n_episodes")),
        ("ppo", "04_ppo", ("ppo",)),
    ):
        wanted = {
            n: value for n, value in settings.items() if n.split(".")[0] in ("seed", "model", "reward_model", *own)
        }
        latest_first = sorted(Path("runs", lesson).glob("*"), key=os.path.getmtime, reverse=True)
        # `workbook run --out` puts lessons side by side.
        for folder in [run.directory.parent / lesson, *latest_first] if config.reuse else ():
            with suppress(WorkbookError, KeyError):  # unfinished, or damaged
                stored = read_record(folder / "results.json")["config"]
                shared = {name: value for name, value in wanted.items() if name in stored}
                if (
                    stored["data"] is None
                    and not differences(shared, stored)
                    and (folder / "policy" / "policy.json").exists()
                ):
                    found.setdefault(method, folder)
    return found
