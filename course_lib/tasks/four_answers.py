"""One question with four possible answers: few enough to list every group, and so to know a method's mean gradient."""

import itertools
import math
from collections import Counter
from functools import cache
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from course_lib.core.episodes import Episodes, build_episodes
from course_lib.core.models import LanguageModel
from course_lib.methods.grpo import GRPO
from course_lib.tasks.small_models import TransformerConfig, small_transformer

QUESTION = "2+2="
ANSWERS = ("4 .", "4 or so I would guess .", "5 .", "5 or so I would guess .")
REWARDS = torch.tensor([1.0, 1.0, 0.0, 0.0])
WORDS = (".", QUESTION, "4", "5", "or", "so", "I", "would", "guess")
CHOICES = ((QUESTION, "4"), ("4", "or"), ("5", "or"))  # for each of `Chances`, a word and the one that may follow it
LONGEST = max(len(answer.split()) for answer in ANSWERS)


class Chances(NamedTuple):
    """A whole policy. A gradient is with respect to the logits of these three."""

    right: float = 0.5
    long_if_right: float = 0.5
    long_if_wrong: float = 0.5


class Expected(NamedTuple):
    value: float
    gradient: Float[Tensor, "3"]


def _answer_chances(logits: Float[Tensor, "3"]) -> Float[Tensor, "answers"]:
    right, long_if_right, long_if_wrong = logits.sigmoid()
    wrong = 1 - right
    return torch.stack(
        [right * (1 - long_if_right), right * long_if_right, wrong * (1 - long_if_wrong), wrong * long_if_wrong]
    )


def true_kl(policy: Chances, reference: Chances) -> Expected:
    """Return the exact KL(policy ‖ reference) in nats an answer, and its gradient."""
    logits = _logits(policy).requires_grad_()
    chances = _answer_chances(logits)
    kl = chances @ (chances / _answer_chances(_logits(reference))).log()
    return Expected(kl.item(), torch.autograd.grad(kl, logits)[0])


def table_model(policy: Chances) -> LanguageModel:
    """Return a language model whose hidden state is only its latest word: its output matrix is a table of logits."""
    allowed = torch.zeros(len(WORDS), len(WORDS), dtype=torch.bool)
    for answer in ANSWERS:
        for word, following in itertools.pairwise([*_tokens(f"{QUESTION} {answer}"), 0]):
            allowed[word, following] = True
    model = small_transformer(WORDS, 1 + LONGEST, TransformerConfig(width=len(WORDS)), allowed=allowed)
    for weight in model.requires_grad_(False).parameters():
        weight.zero_()
    nn.init.eye_(model.network.transformer.wte.weight)
    model.network.transformer.ln_f = nn.Identity()
    model.embeddings[_places()] = _logits(policy).to(model.device)
    return model


def expected_loss(
    policy: Chances,
    reference: Chances | None = None,
    rewards: Float[Tensor, "answers"] = REWARDS,
    method: type[GRPO] = GRPO,
    **settings: Any,
) -> Expected:
    """Return the mean loss of a very large batch, and its gradient, by running `method` on every possible group."""
    settings = {"kl_coef": 0, "max_new_tokens": LONGEST, "minibatch_size": None, "tuning": "full", **settings}
    learner = method(table_model(policy), [QUESTION], len, **settings)
    groups, orderings = _groups(learner.config.group_size)
    chances = orderings * _answer_chances(_logits(policy))[groups].prod(1)

    answers = build_episodes([_tokens(QUESTION)] * len(ANSWERS), list(map(_tokens, ANSWERS)), 0).with_scores(rewards)
    old, of_reference = (model.all_log_probs(answers) for model in (learner.model, table_model(reference or policy)))
    episodes = learner.with_advantages(
        answers.with_notes(log_prob=old, reference_log_prob=of_reference)[groups.flatten()]
    )
    episodes = episodes.with_notes(chance=chances.repeat_interleave(groups.shape[1]))

    loss = _mean_loss(learner, learner.kept(episodes) or episodes)
    return Expected(loss.item(), torch.autograd.grad(loss, learner.model.embeddings)[0][_places()].cpu())


def _mean_loss(learner: GRPO, episodes: Episodes) -> Float[Tensor, ""]:
    """Return the loss as an update takes it, but with each episode weighted by the chance of its group."""
    episodes = episodes.to(learner.model.device)
    totals, lengths = episodes.at_positions(learner(episodes)["loss"]).sum(1), episodes.action_mask.sum(1)
    weights = episodes.notes["chance"][:, 0] / episodes.notes["chance"][:, 0].sum()
    divisors = {"token": (weights * lengths).sum(), "episode": lengths}
    average = learner.average
    return (weights * totals / (divisors[average] if isinstance(average, str) else average)).sum()


@cache
def _groups(size: int) -> tuple[Int[Tensor, "groups size"], Float[Tensor, "groups"]]:
    """Return each group once, since its order does not matter, and the number of its orderings."""
    groups = list(itertools.combinations_with_replacement(range(len(ANSWERS)), size))
    orderings = [math.factorial(size) / math.prod(map(math.factorial, Counter(one).values())) for one in groups]
    return torch.tensor(groups), torch.tensor(orderings)


def _tokens(text: str) -> list[int]:
    return [WORDS.index(word) for word in text.split()]


def _logits(policy: Chances) -> Float[Tensor, "3"]:
    return torch.tensor(policy).logit()


def _places() -> tuple[list[int], list[int]]:
    """Return where the three logits are in the output matrix."""
    words, following = zip(*CHOICES, strict=True)
    return _tokens(" ".join(following)), _tokens(" ".join(words))
