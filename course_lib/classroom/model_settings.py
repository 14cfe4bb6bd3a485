"""The settings with which lessons 4 and 5 load a model."""

from pydantic.dataclasses import dataclass

from course_lib.core.errors import WorkbookError
from course_lib.core.pretrained import Precision, check_quantising
from course_lib.methods.ppo import PPOConfig
from course_lib.runtime.config import Config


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
