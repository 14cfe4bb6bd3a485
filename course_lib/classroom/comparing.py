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
from scipy import stats

from course_lib.classroom import plots
from course_lib.classroom.text import Html, table
from course_lib.core.errors import WorkbookError, unknown
from course_lib.runtime.metrics import MetricLog
from course_lib.runtime.resuming import short_name
from course_lib.runtime.storage import read_record


def interval(values: Sequence[float]) -> float:
    """Return half the width of the 95% interval of their mean, or NaN for one value."""
    if len(values) < 2:
        return math.nan
    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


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
    """Compare the finished runs in a folder, at any depth, or in several folders.

    The result shows as a table. Its `table` is a data frame, and `plot("reward", "kl")` draws training curves.
    """
    folders = []
    for given in [runs] if isinstance(runs, str | PathLike) else runs:
        root = Path(given).expanduser()
        found = [path.parent for path in sorted(root.rglob("results.json"))]
        found = [one for one in found if not any(part.startswith("attempt-") for part in one.relative_to(root).parts)]
        lessons = {path.parent for path in root.rglob("run.json")}
        found = [one for one in found if not lessons.intersection(one.parents)]  # a call may be a lesson's stage
        if not found:
            raise WorkbookError(f"There is no finished run in {given}: no folder there has a results.json.")
        folders += [one.resolve() for one in found]
    if not folders:
        raise WorkbookError("Give at least one folder of runs.")
    records = {folder: _read_run(folder) for folder in folders}
    settings = {folder: _settings(record) for folder, record in records.items()}
    names = dict.fromkeys(name for one in settings.values() for name in one)
    varied = [name for name in names if len({json.dumps(one.get(name)) for one in settings.values()}) > 1]

    groups: dict[str, dict[Any, Path]] = {}  # each group's latest run of each seed
    labels = {
        folder: ", ".join(f"{name}={one[name]}" for name in varied if name in one) or "all runs"
        for folder, one in settings.items()
    }
    for label in labels.values():
        groups[label] = {}
    for folder in sorted(records, key=lambda folder: records[folder]["started"]):
        groups[labels[folder]][records[folder]["config"].get("seed", folder)] = folder
    if n_repeats := len(records) - sum(map(len, groups.values())):
        print(f"Each seed counts once, by its latest run. Earlier runs that are left out: {n_repeats}.")
    return Comparison({label: list(by_seed.values()) for label, by_seed in groups.items()})


def _read_run(folder: Path) -> dict[str, Any]:
    """Return the run's results, with when it started and the names of its functions."""
    results = read_record(folder / "results.json")
    if not all(isinstance(results.get(name), dict) for name in ("config", "metrics")):
        raise WorkbookError(f"{folder / 'results.json'} is not the result of a run: it has no config or no metrics.")
    run = read_record(folder / "run.json") if (folder / "run.json").exists() else {}
    return results | {"started": run.get("started", ""), "code": run.get("code", {})}


def _settings(record: dict[str, Any]) -> dict[str, Any]:
    """Return all that sets a run apart from others, but for its seed."""
    settings = {"lesson": record.get("lesson"), **record["config"]}
    for name, functions in record["code"].items():
        settings[f"{name} code"] = " + ".join(functions) if isinstance(functions, list) else functions
    return {name: value for name, value in settings.items() if short_name(name) not in ("seed", "tracker", "encoding")}
