"""Lesson 9's bookkeeping: where each method ended and what it cost, the chart of that, and earlier runs to reuse."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from course_lib.classroom import plots
from course_lib.classroom.comparing import interval
from course_lib.classroom.profiles.showdown import ShowdownLesson
from course_lib.classroom.text import Html, table
from course_lib.core.errors import WorkbookError
from course_lib.runtime.identity import changes
from course_lib.runtime.metrics import MetricLog
from course_lib.runtime.run import Run
from course_lib.runtime.storage import read_record
from course_lib.tasks.walks.frontier import Frontier, Point

STYLES = {
    "bc": ("Cloning", plots.GREY, "s"),
    "filtered_bc": ("Filtered cloning", plots.SKY, "v"),
    "best_of_n": ("Best-of-n", plots.PURPLE, "P"),
    "ilql": ("ILQL", plots.GREEN, "^"),
    "ppo": ("PPO", plots.BLUE, "o"),
    "dpo": ("DPO", plots.ORANGE, "D"),
    "grpo": ("GRPO", plots.RED, "X"),
}


class Cost(NamedTuple):
    reward_calls: int | str
    seconds: float


@dataclass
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

    def draw(self, ax: Axes) -> None:
        """Means, with 95% intervals."""
        for method in (method for method in STYLES if method in self.points):
            (label, colour, marker), groups = STYLES[method], self.points[method].values()
            kls, rewards = zip(*self.means(method), strict=True)
            errors = np.nan_to_num([[interval(values) for values in zip(*group, strict=True)] for group in groups]).T
            options: dict[str, Any] = {"color": colour, "marker": marker, "markersize": 5, "linewidth": 1}
            ax.errorbar(kls, rewards, errors[1], errors[0], label=label, **options)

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
    """The chart, and beside it the same points by their distance below the frontier."""
    figure, (left, right) = plots.panels(2, width=5.2, height=3.9)
    draw_frontier(left, frontier, board)
    left.legend(loc="lower right")
    gaps = Scoreboard()
    for method, settings in board.points.items():
        for setting, points in settings.items():
            gaps.add(method, setting, [Point(point.kl, frontier.gap(point)) for point in points])
    gaps.draw(right)
    right.axhline(0, **plots.EXACT)
    widest = max(gap for method in board.points if method != "bc" for gap in board.gaps(method, frontier))
    right.set_ylim(1.15 * widest, -0.05 * widest)  # cloning's gap would squeeze the others into a corner
    right.set(xlabel=left.get_xlabel(), ylabel="gap to the frontier (share of the range)")
    return figure


def plot_text(board: Scoreboard, reference_reward: float) -> Figure:
    figure, (ax,) = plots.panels(1, width=7.5, height=3.9)
    limit = np.linspace(reference_reward, 1 - 1e-6, 100)
    kl = limit * np.log(limit / reference_reward) + (1 - limit) * np.log((1 - limit) / (1 - reference_reward))
    ax.plot(kl, limit, label="a bound on the frontier", **plots.EXACT)
    board.draw(ax)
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
        # `workbook run --out` puts lessons side by side.
        for folder in [run.directory.parent / lesson, *sorted(Path("runs", lesson).glob("*"))] if config.reuse else ():
            with suppress(WorkbookError, KeyError):  # unfinished, or damaged
                stored = read_record(folder / "results.json")["config"]
                shared = {name: value for name, value in wanted.items() if name in stored}
                if (
                    stored["data"] is None
                    and not changes(shared, stored)
                    and (folder / "policy" / "policy.json").exists()
                ):
                    found.setdefault(method, folder)
    return found
