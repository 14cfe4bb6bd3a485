"""PPO's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from course_lib.core.errors import WorkbookError
from course_lib.methods.adapters import Lora, Tuning
from course_lib.methods.online import fitting_sizes, idle_online
from course_lib.runtime.config import Count, NonNegative, Positive, Range, Share, TrainingConfig


@dataclass(frozen=True)
class PPOConfig(TrainingConfig):
    """A step samples `batch_size` episodes, and makes `epochs` passes over them, with an update for each minibatch."""

    steps: Count = 100
    batch_size: Count = 64
    minibatch_size: Count | None = None  # None is the whole batch
    epochs: Count = 4
    lr: Positive = 3e-4
    head_lr: Positive = 1e-3  # of the value head
    log_every: Count = 1
    eval_every: Count = 10
    checkpoint_every: Count = 10

    response_length: tuple[Count, Count] = (20, 20)  # each episode's limit is drawn from this range
    reward_baseline: Annotated[float, Range(-1e9, 1e9)] = 0.0  # taken off every score
    missing_eos_penalty: NonNegative = 0.0  # taken off the score of a response that was cut at its limit

    kl_coef: NonNegative = 0.2
    kl_control: Literal["fixed", "adaptive"] = "fixed"
    kl_goal: Positive = 6.0  # adaptive: the KL from the reference to aim for, in nats an episode
    kl_horizon: Count = 10_000  # adaptive: about how many episodes it takes to react
    target_kl: Positive | None = None  # stop a step's updates at this KL from the sampling policy, in nats a token

    gamma: Share = 1.0
    lam: Share = 0.95
    whiten_advantages: bool = True
    clip: Positive = 0.2
    value_clip: Positive = 0.2
    value_coef: NonNegative = 0.1  # weight of the value loss

    tuning: Tuning = "lora"
    value: Literal["head", "adapter"] = "head"  # on the policy's own states, or on an adapter of its own
    lora: Lora = field(default_factory=Lora)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size % (self.minibatch_size or self.batch_size):
            raise WorkbookError(f"minibatch_size ({self.minibatch_size}) must divide batch_size ({self.batch_size}).")
        if self.response_length[0] > self.response_length[1]:
            raise WorkbookError(f"response_length must be [shortest, longest], not {list(self.response_length)}.")
        if self.kl_control == "adaptive" and self.kl_coef == 0:
            raise WorkbookError("Adaptive control multiplies kl_coef, so it cannot start from 0. Raise kl_coef.")

    def following(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return fitting_sizes(self, given, {"minibatch_size": 1})

    def idle(self) -> dict[str, str]:
        fixed = dict.fromkeys(("kl_goal", "kl_horizon") * (self.kl_control == "fixed"), "kl_control is 'fixed'")
        return super().idle() | idle_online(self.tuning == "lora" or self.value == "adapter") | fixed
