"""Each lesson's settings as they were released: the claims in a learner's copy rest on them."""

import json
from pathlib import Path
from typing import Any

from course_lib.classroom.lessons import kit_of
from course_lib.runtime.identity import completed

_STORED = json.loads(Path(__file__).with_suffix(".json").read_bytes())  # for smoke and full, where they differ


def _released(lesson: str, name: str) -> dict[str, Any]:
    today, stored = kit_of(lesson).PROFILES, _STORED[name]
    laptop = dict(completed(stored["laptop"], today["laptop"].flat()))
    return {profile: today[profile].updated(laptop | stored[profile]) for profile in ("smoke", "laptop", "full")}


RANDOM_WALKS = _released("01", "RANDOM_WALKS")
ILQL = _released("02", "ILQL")
SENTIMENT = _released("03", "SENTIMENT")
PPO = _released("04", "PPO")
SUMMARIES = _released("05", "SUMMARIES")
BABYAI = _released("06", "BABYAI")
TEMPERATURE = _released("07", "TEMPERATURE")
OWN_DATA = _released("08", "OWN_DATA")
SHOWDOWN = _released("09", "SHOWDOWN")
