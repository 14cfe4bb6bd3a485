"""Judging a policy on held-out prompts or data: its scores, its KL from a reference, its likelihood and variety."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core.chat import continuations, openings
from course_lib.core.episodes import Episodes, Tokens, per_action, shorten
from course_lib.core.fast.frozen_blocks import sharing_blocks
from course_lib.core.fast.gradients import cloning_and_kl, rows_at_once
from course_lib.core.models import LanguageModel
from course_lib.core.rewards import Reward, score
from course_lib.policies.steering import ILQLPolicy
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
        with sharing_blocks(model, reference):
            states, previous, actions = reference.states(batch), batch.previous, batch.actions
            own_states = None if model is reference else model.states(batch)
        kl, log_prob = states.new_zeros(2, len(states))
        for some in torch.arange(len(states)).split(rows_at_once(states)):
            logits = reference.logits(states[some], previous[some])
            log_prob[some] = logits.log_softmax(1).gather(1, actions[some, None])[:, 0]
            if own_states is not None:
                kl[some] = cloning_and_kl(model.logits(own_states[some], previous[some]), logits, actions[some])[1]
        return torch.stack([kl, log_prob], dim=1)

    with reference.rounded_weights():
        kl, log_prob = per_action(measure, episodes, 32, reference.reading_order(episodes)).unbind(2)
    return episodes.with_notes(kl=kl, log_prob=log_prob)


def with_room(policy: TextPolicy, prompts: Sequence[Tokens]) -> tuple[list[list[int]], int]:
    """Prompts that leave room for the policy's responses, and the responses' limit. A long one loses its middle."""
    context = policy.model.context
    limit = min(policy.sampling.max_new_tokens, max(context - max(map(len, prompts)), context // 2))
    return [shorten(prompt, context - limit) for prompt in prompts], limit


def beta_for_budget(policy: ILQLPolicy, episodes: Episodes, budget: float) -> float:
    """The β at which continuations of the episodes' openings are `budget` nats a token from those at β = 0."""
    prompts, room = with_room(policy, openings(episodes[[len(episodes) * n // 64 for n in range(64)]], 64))
    beta = 6.0
    for _ in range(6):
        steered = policy.continued(prompts, beta=beta, max_new_tokens=room)
        kl = steered.note("kl")
        spent = float(torch.where(kl.isfinite(), kl, steered.note("whole_kl")).mean())
        if abs(spent / budget - 1) < 0.05:
            break
        beta *= min(max(budget / max(spent, 1e-9), 0.1), 10) ** 0.65  # the KL grows as β² at first, and then less
    return float(f"{beta:.3g}")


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


@torch.no_grad()
def held_out_loss(model: LanguageModel, episodes: Episodes, batch_size: int = 16) -> dict[str, float]:
    """Nats a token. Every token counts alike, however long its episode, and padding not at all."""
    log_probs = model.all_log_probs(episodes, batch_size)
    loss = -float(log_probs.sum()) / episodes.n_actions
    return {"eval_loss": loss, "perplexity": math.exp(min(loss, 700))}
