"""A lesson's first and last cells: its parameters checked, and its claims and results."""

import ast
from collections.abc import Mapping
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any, Generic, TypeVar

import yaml
from IPython import get_ipython
from IPython.display import display
from pydantic.dataclasses import dataclass

from course_lib.classroom.plots import use_style
from course_lib.classroom.text import Html, table
from course_lib.classroom.widgets import Explorer
from course_lib.core import torchrun
from course_lib.core.devices import best_device
from course_lib.core.errors import WorkbookError, unknown
from course_lib.core.pretrained import Precision, check_quantising
from course_lib.data.tables import fingerprint, has_text_files, with_encoding
from course_lib.methods.ppo import PPOConfig
from course_lib.policies.text_policy import TextPolicy
from course_lib.runtime.config import Config, Whole, parse
from course_lib.runtime.run import Run, StageFolder


@dataclass(frozen=True)
class LessonConfig(Config):
    seed: Whole = 0
    encoding: str | None = None  # of the text files among its tables; None is UTF-8 or UTF-16


@dataclass(frozen=True)
class Loading(Config):
    precision: Precision = "auto"
    load_in_8bit: bool = False
    load_in_4bit: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.load_in_8bit and self.load_in_4bit:
            raise WorkbookError("load_in_8bit and load_in_4bit are both set. Choose one.")
        check_quantising(self.bits)

    @property
    def bits(self) -> int | None:
        return 8 if self.load_in_8bit else 4 if self.load_in_4bit else None


def check_tuning(ppo: PPOConfig, loading: Loading) -> None:
    if loading.bits and ppo.tuning == "full":
        raise WorkbookError(f"The weights of a model in {loading.bits} bits cannot be trained. Set tuning to 'lora'.")


C = TypeVar("C", bound=LessonConfig)

EDITION = 2  # of the notebooks. Copies of the first say `resume = True` unasked, and would load stale results
COMMON_PARAMETERS = ("profile", "seed", "num_processes", "output_dir", "resume", "overrides")
TABLES = ("data", "comparisons", "stories")  # settings that name a table; a notebook may also give the table itself


class Lesson(Generic[C]):
    """The `config` and the `run` that a notebook's parameters ask for. Any of them may be text, as papermill's are.

    `choices` are the notebook's other parameters, such as `model`. Each replaces the profile's setting, unless None.
    """

    def __init__(
        self,
        name: str,
        profiles: Mapping[str, C],
        profile: str = "laptop",
        seed: int | str = 0,
        num_processes: int | str = 1,
        output_dir: str | Path | None = None,
        resume: bool | str | None = None,
        overrides: Mapping[str, Any] | str | None = None,
        edition: int = 1,
        **choices: Any,
    ) -> None:
        for parameter in injected_parameters():
            if parameter not in (*COMMON_PARAMETERS, *choices):
                error = unknown("parameter", parameter, [*COMMON_PARAMETERS, *choices])
                raise WorkbookError(f"{error} Other settings go in overrides, as in overrides='{{steps: 100}}'.")
        if not isinstance(profile, str) or profile not in profiles:
            raise unknown("profile", profile, profiles)
        if edition < EDITION and parse(resume, bool | None, "resume"):
            raise WorkbookError(
                "This copy of the lesson is out of date, and would load old results in place of training. In its "
                "folder, run `workbook init --update`, which keeps all your work. Then open the notebook again."
            )

        given = {key: value for key, value in choices.items() if not _is_none(value)}
        in_memory = {key: given[key] for key in TABLES if not isinstance(given.get(key, ""), str | PathLike)}
        named = {key: "a table in memory" if key in in_memory else str(value) for key, value in given.items()}
        overrides = profiles[profile].resolved(parse_overrides(overrides))
        seeds = {key: seed for key in profiles[profile].flat() if key.rpartition(".")[2] == "seed"}
        self.config: C = profiles[profile].updated(seeds | named).updated(overrides)
        self.config.warn_of_unused(overrides, profiles[profile])
        self.is_default = self.config == profiles["laptop"]

        settings = self.config.flat()
        self.tables = {key: settings[key] for key in TABLES if settings.get(key) is not None} | in_memory
        if encoding := self.config.encoding:
            if not (files := {key: source for key, source in self.tables.items() if has_text_files(source)}):
                raise WorkbookError(f"encoding is {encoding!r}, but this lesson was given no text file.")
            self.tables |= {key: with_encoding(source, encoding) for key, source in files.items()}
        digests = {f"{key}_digest": fingerprint(source) for key, source in self.tables.items()}
        self.run = Run(
            name,
            {"profile": profile, **settings, **digests},
            None if _is_none(output_dir) else str(output_dir),
            resume=resume,
            num_processes=num_processes,
            inputs=[value for key, value in settings.items() if key.endswith(("model", "policy"))],
        )
        self.run.how_to_resume = (
            "To go on from there, set resume = True in the first cell and run all cells, or repeat the command with "
            "-p resume true. Running only the training cell again starts that stage anew."
        )
        self.run.use_workers()
        self.run.warn = lambda symptom: display(Html(f"<b>Warning.</b> {escape(symptom)}", f"Warning. {symptom}"))
        use_style()
        if Explorer.stores != "none":
            Explorer.stores = "ends" if profile == "smoke" else "all"
        processes = max(self.run.num_processes, torchrun.world_size())
        self._announce(f"Profile {profile}, seed {self.config.seed}, on {processes} × {best_device().type}.")

    def stage(self, name: str) -> StageFolder:
        """Return an `output_dir` that makes a `train_*` call one of this lesson's stages."""
        return StageFolder(self.run, name)

    def finish(self, metrics: Mapping[str, float], claims: Mapping[str, bool], policy: TextPolicy) -> None:
        """Store the policy and the results. A claim that fails is an error only at the default settings."""
        self.run.claim_folder()
        policy.write(self.run.directory / "policy")
        self.run.write_results(metrics, claims={claim: bool(holds) for claim, holds in claims.items()})
        self.run.close()
        display(table(["Metric", "Value"], [(name, float(value)) for name, value in metrics.items()]))
        display(table(["Claim", "Holds"], [(claim, "yes" if holds else "no") for claim, holds in claims.items()]))
        self._announce("" if self.is_default else "These are not the default settings, so claims are only reported.")
        failed = [claim for claim, holds in claims.items() if not holds]
        if failed and self.is_default:
            raise WorkbookError(f"This should hold at the default settings, and does not: {'; '.join(failed)}.")

    def _announce(self, text: str) -> None:
        """`workbook run` finds the run's folder in this output's metadata."""
        folder = str(self.run.directory)
        shown = {"text/plain": f"{text} Output folder: {folder}".strip()}
        display(shown, raw=True, metadata={"workbook": {"output_dir": folder}})


def parse_overrides(overrides: Any) -> Mapping[str, Any]:
    """From the command line they come as text: JSON, or YAML such as `{steps: 100}`."""
    try:
        parsed = {} if _is_none(overrides) else yaml.safe_load(overrides) if isinstance(overrides, str) else overrides
    except yaml.YAMLError:
        parsed = None
    if not isinstance(parsed, Mapping) or not all(isinstance(name, str) for name in parsed):
        raise WorkbookError(f'overrides must be a dict of settings, such as {{"steps": 100}}, not {overrides!r}.')
    return parsed


def injected_parameters() -> list[str]:
    """The names that papermill was given. Of one that the notebook does not have, it only warns."""
    cells = get_ipython().user_ns.get("In", []) if get_ipython() else []
    names = []
    for cell in cells:
        if cell.startswith("# Parameters\n"):
            assignments = [node for node in ast.parse(cell).body if isinstance(node, ast.Assign)]
            names += [ast.unparse(node.targets[0]) for node in assignments]
    return names


def _is_none(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null"))
