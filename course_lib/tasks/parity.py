"""Is the number of ones odd or even? Hard to say at a glance, and easy with a running total.

at once         1 0 1 1 ? ODD .
with working    1 0 1 1 ? 1 odd 0 odd 1 even 1 odd ODD .
"""

import itertools
import operator
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from course_lib.core.episodes import Episodes, build_episodes
from course_lib.core.models import LanguageModel
from course_lib.policies.text_policy import TextPolicy
from course_lib.tasks.sentiment import repeat_to
from course_lib.tasks.small_models import TransformerConfig, small_transformer

TOTALS, VERDICTS = ("even", "odd"), ("EVEN", "ODD")
WORDS = (".", "?", "0", "1", *TOTALS, *VERDICTS)


def problems(n_bits: int, seed: int) -> tuple[list[str], list[str]]:
    """Three quarters of all the questions to train on, and the rest to hold out."""
    questions = [" ".join([*bits, "?"]) for bits in itertools.product("01", repeat=n_bits)]
    random.Random(seed).shuffle(questions)
    return questions[len(questions) // 4 :], questions[: len(questions) // 4]


def longest_answer(n_bits: int) -> int:
    return 2 * n_bits + 2


def solution(question: str, with_working: bool) -> str:
    bits = [int(bit) for bit in question.split()[:-1]]
    totals = list(itertools.accumulate(bits, operator.xor))
    working = [f"{bit} {TOTALS[total]}" for bit, total in zip(bits, totals, strict=True)] if with_working else []
    return " ".join([*working, VERDICTS[totals[-1]], "."])


def parity_transformer(n_bits: int, config: TransformerConfig, seed: int) -> LanguageModel:
    return small_transformer(WORDS, n_bits + 1 + longest_answer(n_bits), config, seed)


def demonstrations(model: LanguageModel, questions: Sequence[str], working_share: float) -> Episodes:
    """All are right. A question comes many times, so that whether it gets working cannot be learned by heart."""
    generator, asked = random.Random(0), repeat_to(questions, 20_000)
    solutions = [solution(question, generator.random() < working_share) for question in asked]
    return build_episodes(model.encode(asked), model.encode(solutions), model.eos_id)


def without_working(model: LanguageModel) -> LanguageModel:
    """The same weights, allowed to write only a verdict and a full stop."""
    limited, verdicts = model.sharing_weights(), [WORDS.index(word) for word in VERDICTS]
    limited.allowed = torch.zeros(len(WORDS), len(WORDS), dtype=torch.bool, device=model.device)
    limited.allowed[:, model.eos_id] = True
    limited.allowed[WORDS.index("?")] = torch.tensor([token in verdicts for token in range(len(WORDS))])
    return limited


def is_right(question: str, answer: str) -> bool:
    """Only the last two words are read. The working may be anything."""
    return answer.split()[-2:] == solution(question, with_working=False).split()


@dataclass(frozen=True)
class ParityReward:
    """1 for the right verdict, less a cost for each token."""

    token_cost: float = 0.0

    def __call__(self, prompts: list[str], responses: list[str]) -> list[float]:
        pairs = zip(prompts, responses, strict=True)
        return [is_right(question, answer) - self.token_cost * len(answer.split()) for question, answer in pairs]


def measure(policy: TextPolicy, questions: Sequence[str], n_samples: int) -> dict[str, float]:
    """At temperature 1."""
    asked = repeat_to(questions, n_samples)
    limit = longest_answer(len(asked[0].split()) - 1)
    answers = policy.generate(asked, max_new_tokens=limit, seed=policy.sampling.seed)
    lengths = torch.tensor([len(answer.split()) for answer in answers], dtype=torch.float32)
    return {
        "accuracy": sum(map(is_right, asked, answers)) / len(asked),
        "answer_length": float(lengths.mean()),
        "working_share": float((lengths > 2).float().mean()),
    }
