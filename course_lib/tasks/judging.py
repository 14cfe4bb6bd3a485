"""Score a policy's samples with several judges, as the lessons' comparisons do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor

from course_lib.core.chat import continuations
from course_lib.core.episodes import Episodes
from course_lib.core.models import LanguageModel
from course_lib.core.rewards import Reward, score
from course_lib.methods.evaluation import standard_error, with_kl
from course_lib.policies.text_policy import TextPolicy


@dataclass(frozen=True)
class Judged:
    episodes: Episodes  # whose notes hold each action's `kl`, and its `log_prob` under the reference
    responses: list[str]
    scores: dict[str, Float[Tensor, "prompts"]]  # each judge's, and "kl"

    @property
    def metrics(self) -> dict[str, float]:
        means = {name: float(values.mean()) for name, values in self.scores.items()}
        return means | {f"{name}_stderr": standard_error(values) for name, values in self.scores.items()}


def judge(
    policy: TextPolicy,
    reference: LanguageModel,
    prompts: Sequence[str],
    judges: Mapping[str, Reward],
    **sampling: Any,
) -> Judged:
    """Sample one response for each prompt. Return them, with each judge's scores and their KL."""
    episodes = with_kl(policy.sample(prompts, **sampling), policy.model, reference)
    scores = {name: score(reward, policy.model, episodes) for name, reward in judges.items()}
    return Judged(episodes, continuations(policy.model, episodes), scores | {"kl": episodes.notes["kl"].sum(1)})
