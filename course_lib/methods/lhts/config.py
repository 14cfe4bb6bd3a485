"""The settings of long-horizon temperature scaling."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from course_lib.methods.adapters import Lora, Tuning
from course_lib.runtime.config import Count, NonNegative, Positive, Range, Share, TrainingConfig

Baseline = Literal["position", "per_token", "none"]


@dataclass(frozen=True)
class LHTSConfig(TrainingConfig):
    temperature: Positive = 0.9  # of whole texts; 1 is plain cloning
    horizon: Count | None = 8  # tokens that a weight looks at, its own included; None is all the rest
    clip: NonNegative | None = 3.0  # the largest log-weight
    kl_weight: NonNegative = 0.05
    baseline: Baseline = "position"  # "per_token" also offsets the pull toward short texts, and so moves the target
    baseline_decay: Share = 0.98  # how much of the running mean's past is kept at each step
    source: Literal["auto", "samples", "corpus", "mix"] = "auto"  # "auto" is the corpus, if there is one
    sample_from: Literal["scorer", "model"] = "scorer"  # the moving "model" compounds toward its likeliest text
    sample_every: Annotated[int, Range(2)] = 5  # in the mix, one batch in so many is sampled
    context: Annotated[int, Range(2)] = 32  # the most tokens in an episode, its prompt included
    tuning: Tuning = "lora"
    lora: Lora = field(default_factory=Lora)

    def idle(self) -> dict[str, str]:
        unused = {"sort_batches": "each batch is made anew"}
        unused |= {"lora": "tuning is 'full'"} if self.tuning == "full" else {}
        unused |= {"sample_every": "source is not 'mix'"} if self.source != "mix" else {}
        unused |= {"sample_from": "source is 'corpus'"} if self.source == "corpus" else {}
        return super().idle() | unused | ({"baseline_decay": "baseline is 'none'"} if self.baseline == "none" else {})
