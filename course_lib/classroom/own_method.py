"""`train`: a method of one's own gets a run's folder, processes, checkpoints, a log and live curves."""

from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from IPython import get_ipython

from course_lib.classroom.plots import live_curves
from course_lib.core.errors import WorkbookError
from course_lib.methods.learner import Learner
from course_lib.policies.text_policy import TextPolicy
from course_lib.recipes.calls import finish, write_results
from course_lib.runtime.config import Count, parse
from course_lib.runtime.launch import check_processes
from course_lib.runtime.run import Run


def train(
    learner: Learner, output_dir: str | Path | None = None, *, num_processes: int = 1, resume: bool = True
) -> Any:
    """Train a `Learner`, and return its policy, which is also saved for `load_policy`.

    The same code again goes on from the last checkpoint, or only loads. After an edit it trains anew in another folder
    under `runs/`; a named `output_dir` is then refused, unless `resume=False`.
    """
    if not isinstance(learner, Learner) or "config" not in vars(learner):
        raise WorkbookError("train takes an instance of a Learner, whose __init__ has called super().__init__(base).")
    check_processes(processes := parse(num_processes, Count, "num_processes"))
    settings, resume = {"seed": learner.seed, **learner.config.flat()}, parse(resume, bool, "resume")
    with closing(Run(type(learner).__name__, settings, output_dir, resume=resume, num_processes=processes)) as run:
        with live_curves(run) if get_ipython() else nullcontext():
            result = learner.fit(run)
        if isinstance(result, TextPolicy):
            return finish(run, result, learner.name)
        write_results(run, learner.name)
        return result
