"""Each lesson's settings in each profile. `overrides` may change any of them."""

from collections.abc import Mapping

from course_lib.classroom.profiles.babyai import BABYAI
from course_lib.classroom.profiles.common import LessonConfig
from course_lib.classroom.profiles.own_data import OWN_DATA
from course_lib.classroom.profiles.sentiment import PPO, SENTIMENT
from course_lib.classroom.profiles.showdown import SHOWDOWN
from course_lib.classroom.profiles.summaries import SUMMARIES
from course_lib.classroom.profiles.temperature import TEMPERATURE
from course_lib.classroom.profiles.walks import ILQL, RANDOM_WALKS

__all__ = [
    "BABYAI",
    "BY_LESSON",
    "ILQL",
    "LAPTOP_MODELS",
    "OWN_DATA",
    "PPO",
    "RANDOM_WALKS",
    "SENTIMENT",
    "SHOWDOWN",
    "SUMMARIES",
    "TEMPERATURE",
]

BY_LESSON: dict[str, Mapping[str, LessonConfig]] = {
    "01_random_walks": RANDOM_WALKS,
    "02_ilql": ILQL,
    "03_sentiment": SENTIMENT,
    "04_ppo": PPO,
    "05_rlhf_summaries": SUMMARIES,
    "06_behavioral_cloning": BABYAI,
    "07_temperature": TEMPERATURE,
    "08_your_own_data": OWN_DATA,
    "09_showdown": SHOWDOWN,
}

LAPTOP_MODELS = (
    *(lesson["laptop"].reward_model for lesson in (SENTIMENT, OWN_DATA)),
    *(lesson["laptop"].model for lesson in (SENTIMENT, SUMMARIES, BABYAI)),
)
