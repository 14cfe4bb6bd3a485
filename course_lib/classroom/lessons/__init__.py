"""A module for each lesson: its profiles, its exercises, and its drawings."""

import pkgutil
from importlib import import_module
from types import ModuleType


def kit_of(lesson: str) -> ModuleType:
    """The module of a notebook such as "02_ilql" or "project_ppo"."""
    if lesson.startswith("project_"):
        return import_module(f"course_lib.classroom.projects.{lesson}")
    prefix = f"lesson{int(lesson[:2])}_"
    return import_module(
        next(f"{__name__}.{one.name}" for one in pkgutil.iter_modules(__path__) if one.name.startswith(prefix))
    )
