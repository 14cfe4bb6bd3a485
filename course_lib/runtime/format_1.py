"""How release 9ff62da knew a stage and named its weights, so that its runs are found and go on."""

from collections.abc import Mapping
from dataclasses import make_dataclass
from typing import Any

from torch import Tensor

from course_lib.runtime.digests import digest, is_library

# For each method, the functions that a lesson could replace. Several were held in a dataclass named Parts.
REPLACEABLE = (
    ("q_targets", "expectile_loss"),
    ("kl_rewards", "gae", "policy_loss", "adapted_kl_coef"),
    ("suffix_sums", "importance_weights"),
    ("group_advantages",),
    ("loss",),
)
RENAMED = {"actor.value_head.": "critic.head.", "actor.value_trunk.": "critic.trunk."}
FROZEN = ("reward.", "reference.", "scorer.")  # a checkpoint may hold these needlessly


def released_digests(learner: Any, overridden: set[str]) -> dict[str, str | None]:
    """That release stored nothing of a subclass, so any other override is taken for an edit to the loss."""
    names = next((names for names in REPLACEABLE if all(hasattr(learner, name) for name in names)), ())
    functions = {name: getattr(learner, name) for name in names}
    if getattr(learner.config, "kl_control", None) == "fixed":  # the controller then counted for nothing
        built_in: Any = next(
            kind for kind in type(learner).__mro__ if kind.__name__ == "PPO" and is_library(kind.__module__)
        )
        functions["adapted_kl_coef"] = built_in.adapted_kl_coef
    parts = make_dataclass("Parts", names)
    parts.__module__ = "course_lib"
    loss = digest(parts(**functions)) if len(names) > 1 else digest(*functions.values())
    supplied = {name: digest(value) for name, value in learner.supplied().items()}
    return supplied | {"loss": loss if overridden <= set(names) else None, "model": digest(learner.model)}


def rests_on_own_cloning(record: Mapping[str, Any], stage: str) -> bool:
    """Such an ILQL stage is known by its cloning stage, whose adapter another processor merges to other last digits."""
    stages, is_outdated = record["stages"], stage in record.get("outdated", [])
    return "code" not in stages.get(stage, {}) and f"{stage}-cloning" in stages and not is_outdated


def under_todays_names(stored: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[str, Tensor]:
    for old, new in RENAMED.items():
        stored = {new + name.removeprefix(old) if name.startswith(old) else name: w for name, w in stored.items()}
    return {name: weight for name, weight in stored.items() if name in wanted or not name.startswith(FROZEN)}
