"""A notebook's parameters, and the profiles that replace the settings in its cells."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import yaml
from pydantic.dataclasses import dataclass

from course_lib.core.errors import WorkbookError, unknown
from course_lib.runtime.config import Config, Whole

COMMON_PARAMETERS = ("profile", "seed", "num_processes", "output_dir", "resume", "overrides")
ASSIGNED = re.compile(r"^(\w+) *[:=]", re.MULTILINE)
INJECTED = "# Parameters\n"  # opens papermill's cell. Of a name that the notebook lacks, papermill only warns


@dataclass(frozen=True)
class LessonConfig(Config):
    """A lesson's settings. A subclass has a section for each stage, and a bare name means the first that has it."""

    seed: Whole = 0
    encoding: str | None = None  # of the text files among its tables; None is UTF-8 or UTF-16


C = TypeVar("C", bound=LessonConfig)


@dataclasses.dataclass(frozen=True)
class Profiles(Generic[C]):
    """What a lesson can be told. `laptop` is the notebook as it is written, and the other profiles change it."""

    defaults: C  # of the settings that no cell shows
    smoke: Mapping[str, Any]
    full: Mapping[str, Any]
    parameters: Sequence[str] = ()  # the settings that are also parameters of the notebook, such as `model`

    def changes(self, profile: Any) -> dict[str, Any]:
        """Return what this profile replaces, by full names."""
        profiles = {"smoke": self.smoke, "laptop": {}, "full": self.full}
        if not isinstance(profile, str) or profile not in profiles:
            raise unknown("profile", profile, profiles)
        return self.defaults.resolved(profiles[profile])

    def config(self, profile: Any, overrides: Any = None) -> C:
        """Return the settings before any cell has given its own. A wrong name, type or range is refused here."""
        return self.defaults.updated(self.changes(profile)).updated(parse_overrides(overrides))

    def check_cells(self, history: Sequence[str], n_cells: int | None = None) -> None:
        """Refuse a setting that poses as a parameter, and would be ignored.

        `history` holds the cells that have run. It is read from the parameters cell up to the Lesson, or for `n_cells`.
        """
        parameters = [*COMMON_PARAMETERS, *self.parameters]
        settings = {name.rpartition(".")[2] for name in self.defaults.flat()}
        starts = [place for place, cell in enumerate(history) if "profile" in ASSIGNED.findall(cell)]
        starts = [place for place in starts if not history[place].startswith(INJECTED)]
        for cell in history[starts[-1] :][:n_cells] if starts else []:
            if "Lesson(" in cell:
                return
            is_injected = cell.startswith(INJECTED)
            for name in ASSIGNED.findall(cell):
                if name not in parameters and (is_injected or name in settings):
                    error = unknown("parameter", name, parameters)
                    raise WorkbookError(f'{error} Other settings go in overrides, as in {{"steps": 100}}.')


def parse_overrides(overrides: Any) -> Mapping[str, Any]:
    """Return them as a dict. From the command line they come as text: JSON, or YAML such as `{steps: 100}`."""
    try:
        parsed = {} if is_none(overrides) else yaml.safe_load(overrides) if isinstance(overrides, str) else overrides
    except yaml.YAMLError:
        parsed = None
    if not isinstance(parsed, Mapping) or not all(isinstance(name, str) for name in parsed):
        raise WorkbookError(f'overrides must be a dict of settings, such as {{"steps": 100}}, not {overrides!r}.')
    return parsed


def is_none(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null"))
