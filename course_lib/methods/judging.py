"""Judging a policy on held-out prompts: its texts, their scores, and its exact distance from a reference."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core.episodes import Episodes, per_action
from course_lib.core.models import LanguageModel
from course_lib.core.sampler import kl_divergence
from course_lib.methods.policy import TextPolicy, continuations
from course_lib.methods.rewards import Reward, score


@dataclass(frozen=True)
class Judged:
    episodes: Episodes  # whose notes hold each action's `kl`, and its `log_prob` under the reference
    responses: list[str]
    scores: dict[str, Float[Tensor, "prompts"]]  # each judge's, and "kl"

    @property
    def metrics(self) -> dict[str, float]:
        means = {name: float(values.mean()) for name, values in self.scores.items()}
        return means | {f"{name}_stderr": standard_error(values) for name, values in self.scores.items()}


def standard_error(values: Float[Tensor, "n"]) -> float:
    return float(values.std() / len(values) ** 0.5) if len(values) > 1 else float("nan")


def distinct2(texts: Sequence[str]) -> float:
    """Of all the pairs of neighbouring words in all the texts, the share that are different."""
    pairs = [pair for text in texts for pair in pairwise(text.lower().split())]
    return len(set(pairs)) / max(len(pairs), 1)


def distinct2_stderr(texts: Sequence[str]) -> float:
    """By leaving out each text in turn. Resampling would repeat texts, and so lower the very thing measured."""
    own = [Counter(pairwise(text.lower().split())) for text in texts]
    every = Counter(pair for pairs in own for pair in pairs.elements())
    n_pairs = every.total()
    without = [
        (len(every) - sum(every[pair] == count for pair, count in pairs.items())) / max(n_pairs - pairs.total(), 1)
        for pairs in own
    ]
    return standard_error(torch.tensor(without)) * (len(texts) - 1)


def judge(
    policy: TextPolicy,
    reference: LanguageModel,
    prompts: Sequence[str],
    judges: Mapping[str, Reward],
    **sampling: Any,
) -> Judged:
    """One response for each prompt; `temperature=0` is greedy."""
    episodes = with_kl(policy.sample(prompts, **sampling), policy.model, reference)
    scores = {name: score(reward, policy.model, episodes) for name, reward in judges.items()}
    return Judged(episodes, continuations(policy.model, episodes), scores | {"kl": episodes.notes["kl"].sum(1)})


@torch.no_grad()
def with_kl(episodes: Episodes, model: LanguageModel, reference: LanguageModel) -> Episodes:
    """The KL at each state is summed over the whole vocabulary, so it is far less noisy than a sampled log-ratio."""

    def measure(batch: Episodes) -> Float[Tensor, "actions 2"]:
        batch = batch.to(model.device)
        states, previous, actions = reference.states(batch), batch.previous, batch.actions
        own_states = None if model is reference else model.states(batch)
        kl, log_prob = states.new_zeros(2, len(states))
        for some in torch.arange(len(states)).split(model.rows_at_once):
            logits = reference.logits(states[some], previous[some])
            log_prob[some] = logits.log_softmax(1).gather(1, actions[some, None])[:, 0]
            if own_states is not None:
                kl[some] = kl_divergence(model.logits(own_states[some], previous[some]), logits)
        return torch.stack([kl, log_prob], dim=1)

    kl, log_prob = per_action(measure, episodes, 32).unbind(2)
    return episodes.with_notes(kl=kl, log_prob=log_prob)
