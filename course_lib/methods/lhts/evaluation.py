"""How likely a policy's samples are under the scorer, and what that has cost in variety."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core.episodes import Tokens
from course_lib.core.models import LanguageModel
from course_lib.methods.judging import distinct2, distinct2_stderr, standard_error
from course_lib.methods.policy import TextPolicy, continuations


@dataclass(frozen=True)
class Samples:
    texts: list[str]  # without their prompts
    loglik: Float[Tensor, "samples"]  # under the scorer, a token
    metrics: dict[str, float]


def repetition(tokens: Tokens) -> float:
    """The share of a text's pairs of tokens that it has used before. Unlike distinct-2, it sees blank lines."""
    pairs = list(pairwise(tokens))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0


@torch.no_grad()
def measure_samples(policy: TextPolicy, scorer: LanguageModel, prompts: Sequence[str], **sampling: Any) -> Samples:
    """One sample for each prompt. Each metric comes with its standard error."""
    episodes = policy.sample(prompts, **sampling)
    lengths, texts = episodes.action_mask.sum(1).float(), continuations(scorer, episodes)
    each = {
        "loglik": scorer.all_log_probs(episodes, 32).sum(1) / lengths,
        "repetition": torch.tensor([repetition(response) for response in episodes.responses]),
        "length": lengths,
    }
    metrics = {"distinct2": distinct2(texts), "distinct2_stderr": distinct2_stderr(texts)}
    for name, values in each.items():
        metrics |= {name: float(values.mean()), f"{name}_stderr": standard_error(values)}
    return Samples(texts, each["loglik"], metrics)


def lead_at_equal_diversity(samples: Samples, curve: Sequence[Samples]) -> tuple[float, float]:
    """How far `samples` lie above the line through the two points of `curve` nearest in distinct-2; and its error."""
    own = samples.metrics
    a, b, *_ = sorted((point.metrics for point in curve), key=lambda point: abs(point["distinct2"] - own["distinct2"]))
    if a["distinct2"] == b["distinct2"]:
        return math.nan, math.nan
    slope = (b["loglik"] - a["loglik"]) / (b["distinct2"] - a["distinct2"])
    along = (own["distinct2"] - a["distinct2"]) / (b["distinct2"] - a["distinct2"])
    # Errors are taken as independent, which overstates them: a likelier sample tends to be a less varied one.
    errors = [math.hypot(point["loglik_stderr"], slope * point["distinct2_stderr"]) for point in (own, a, b)]
    lead = own["loglik"] - (1 - along) * a["loglik"] - along * b["loglik"]
    return lead, math.hypot(errors[0], (1 - along) * errors[1], along * errors[2])
