"""Opening a stored policy of any method."""

from pathlib import Path
from typing import Any

from course_lib.core.errors import WorkbookError, unknown
from course_lib.policies.agent import Agent
from course_lib.policies.reward_function import holds_reward_function, load_reward_function
from course_lib.policies.steering import ILQLPolicy
from course_lib.policies.text_policy import AdapterPolicy, TextPolicy
from course_lib.runtime.storage import read_record

KINDS = {policy.kind: policy for policy in (TextPolicy, ILQLPolicy, AdapterPolicy, Agent)}


def load_policy(path: str | Path) -> Any:
    """Open a `policy/` folder, or the folder of a run that has one, on the best device here.

    The folder of a `train_reward_model` run gives its reward function.
    """
    folder = Path(path).expanduser()
    if (folder / "policy" / "policy.json").exists():
        folder /= "policy"
    if not (folder / "policy.json").exists():
        if holds_reward_function(folder):
            return load_reward_function(folder)
        raise WorkbookError(f"There is no policy in {path}. Give the policy/ folder of a finished run.")
    record = read_record(folder / "policy.json")
    try:
        if record["kind"] not in KINDS:
            raise unknown("kind of policy", record["kind"], KINDS, f" in {folder}")
        return KINDS[record["kind"]].load(folder, record)
    except KeyError as error:
        raise WorkbookError(f"{folder / 'policy.json'} is damaged: it has no {error}.") from error
