"""`compare_runs`: finished runs side by side, with intervals over their seeds."""

import itertools
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from course_lib.classroom import plots
from course_lib.classroom.text import Html, table
from course_lib.core.errors import WorkbookError, unknown
from course_lib.runtime.identity import naming
from course_lib.runtime.metrics import MetricLog
from course_lib.runtime.storage import read_record

STUDENTS_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)  # 97.5%, for 2 to 10 values


def interval(values: Sequence[float]) -> float:
    """Half the width of the 95% interval of their mean. One value has none."""
    n = len(values)
    if n < 2:
        return math.nan
    t = STUDENTS_T[n - 2] if n <= 10 else 1.96 + 2.37 / (n - 1) + 3.1 / (n - 1) ** 2
    return t * statistics.stdev(values) / math.sqrt(n)


@dataclass(frozen=True, repr=False)
class Comparison:
    """Runs that differ only in their seeds form a group, which is named by the settings that set it apart."""

    _groups: dict[str, list[Path]]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each group and metric: `group`, `metric`, `runs`, `mean`, and the 95% interval `low` to `high`."""
        rows = []
        for group, folders in self._groups.items():
            metrics = [read_record(folder / "results.json")["metrics"] for folder in folders]
            for name in dict.fromkeys(name for one in metrics for name in one):
                values = [one[name] for one in metrics if one.get(name) is not None]
                mean, half = statistics.fmean(values or [math.nan]), interval(values)
                rows.append((group, name, len(values), mean, mean - half, mean + half))
        return pd.DataFrame(rows, columns=["group", "metric", "runs", "mean", "low", "high"])

    def plot(self, *metrics: str, stage: str | None = None) -> Figure:
        """Each group's mean curve of these logged metrics, by default the loss, in its 95% band.

        `stage` is by default the last one that logged the metric.
        """
        logs = {group: [MetricLog(f / "metrics.jsonl", "").all() for f in runs] for group, runs in self._groups.items()}
        every = [record for runs in logs.values() for log in runs for record in log]
        figure, axes = plots.panels(len(metrics) or 1, width=4.8, height=3.2, columns=2)
        for ax, metric in zip(axes, metrics or ["loss"], strict=True):
            stages = [record["stage"] for record in every if metric in record]
            if not stages:
                raise unknown(
                    "metric", metric, sorted({name for record in every for name in record} - {"stage", "step"})
                )
            if stage is not None and stage not in stages:
                raise unknown("stage", stage, dict.fromkeys(stages), f" for {metric}")
            for (group, runs), colour in zip(logs.items(), itertools.cycle(plots.COLOURS), strict=False):
                by_step: dict[int, list[float]] = {}
                for record in (record for log in runs for record in log if record["stage"] == (stage or stages[-1])):
                    if record.get(metric) is not None:
                        by_step.setdefault(record["step"], []).append(record[metric])
                steps = sorted(by_step)
                mean, half = (np.array([f(by_step[step]) for step in steps]) for f in (statistics.fmean, interval))
                ax.plot(steps, mean, color=colour, label=" " + group.replace("$", r"\$"))
                ax.fill_between(steps, mean - half, mean + half, color=colour, alpha=0.2, linewidth=0)
            ax.set(xlabel=f"step of {stage or stages[-1]}", ylabel=metric)
        axes[0].legend()
        return figure

    def _shown(self) -> Html:
        cells = {
            (row.metric, row.group): f"{row.mean:.3f}" + (f" ± {row.high - row.mean:.3f}" if row.runs > 1 else "")
            for row in self.table.itertuples()
        }
        metrics = dict.fromkeys(self.table.metric)
        rows = [[metric, *(cells.get((metric, group), "") for group in self._groups)] for metric in metrics]
        return table(["", *self._groups], [["runs", *map(len, self._groups.values())], *rows])

    def _repr_html_(self) -> str:
        return self._shown()._repr_html_()

    def __repr__(self) -> str:
        return repr(self._shown())


def compare_runs(runs: str | PathLike[str] | Iterable[str | PathLike[str]]) -> Comparison:
    """The finished runs in a folder, at any depth, or in several folders.

    The result shows as a table. Its `table` is a data frame, and `plot("reward", "kl")` draws training curves.
    """
    folders = []
    for given in [runs] if isinstance(runs, str | PathLike) else runs:
        root = Path(given).expanduser()
        found = [path.parent for path in sorted(root.rglob("results.json"))]
        found = [one for one in found if one == root or not one.name.startswith("attempt-")]
        found = [one for one in found if not set(one.parents) & set(found)]  # a lesson may hold runs of its own
        if not found:
            raise WorkbookError(f"There is no finished run in {given}: no folder there has a results.json.")
        folders += [one.resolve() for one in found]
    if not folders:
        raise WorkbookError("Give at least one folder of runs.")
    settings = {folder: _settings(folder) for folder in folders}
    names = dict.fromkeys(name for one in settings.values() for name in one)
    varied = [name for name in names if len({json.dumps(one.get(name)) for one in settings.values()}) > 1]
    groups: dict[str, list[Path]] = {}
    for folder, one in settings.items():
        groups.setdefault(", ".join(f"{n}={one[n]}" for n in varied if n in one) or "all runs", []).append(folder)
    return Comparison(groups)


def _settings(folder: Path) -> dict[str, Any]:
    record = read_record(folder / "results.json")
    if not all(isinstance(record.get(name), dict) for name in ("config", "metrics")):
        raise WorkbookError(f"{folder / 'results.json'} is not the result of a run: it has no config or no metrics.")
    settings = {"lesson": record.get("lesson"), **record["config"]}
    return {name: value for name, value in naming(settings).items() if name.rpartition(".")[2] != "seed"}
