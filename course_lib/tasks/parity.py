"""Is the number of ones odd or even? Hard to say at a glance, and easy with a running total.

at once         1 0 1 1 ? ODD .
with working    1 0 1 1 ? 1 odd 0 odd 1 even 1 odd ODD .
"""

import itertools
import operator
import random
from collections.abc import Sequence

import torch

from course_lib.core.episodes import Episodes, build_episodes
from course_lib.core.models import LanguageModel
from course_lib.tasks.small_models import TransformerConfig, small_transformer

TOTALS, VERDICTS = ("even", "odd"), ("EVEN", "ODD")
WORDS = (".", "?", "0", "1", *TOTALS, *VERDICTS)


def problems(n_bits: int, seed: int) -> tuple[list[str], list[str]]:
    """Return three quarters of all the questions, to train on, and the rest to hold out."""
    questions = [" ".join([*bits, "?"]) for bits in itertools.product("01", repeat=n_bits)]
    random.Random(seed).shuffle(questions)
    return questions[len(questions) // 4 :], questions[: len(questions) // 4]


def solution(question: str, with_working: bool) -> str:
    """Return the right answer: the verdict and a full stop, after any working."""
    bits = [int(bit) for bit in question.split()[:-1]]
    totals = list(itertools.accumulate(bits, operator.xor))
    working = [f"{bit} {TOTALS[total]}" for bit, total in zip(bits, totals, strict=True)] if with_working else []
    return " ".join([*working, VERDICTS[totals[-1]], "."])


def parity_transformer(n_bits: int, seed: int) -> LanguageModel:
    """Return an untrained model of two layers, with room for a question and its working."""
    return small_transformer(WORDS, 3 * n_bits + 3, TransformerConfig(n_layers=2, n_heads=4), seed)


def demonstrations(model: LanguageModel, questions: Sequence[str], working_share: float) -> Episodes:
    """Return right answers. A question comes many times, so whether it gets working cannot be learned by heart."""
    generator, asked = random.Random(0), list(itertools.islice(itertools.cycle(questions), 20_000))
    solutions = [solution(question, generator.random() < working_share) for question in asked]
    return build_episodes(model.encode(asked), model.encode(solutions), model.eos_id)


def without_working(model: LanguageModel) -> LanguageModel:
    """Return a model with the same weights, which is allowed to write only a verdict and a full stop."""
    limited, verdicts = model.sharing_weights(), [WORDS.index(word) for word in VERDICTS]
    limited.allowed = torch.zeros(len(WORDS), len(WORDS), dtype=torch.bool, device=model.device)
    limited.allowed[:, model.eos_id] = True
    limited.allowed[WORDS.index("?")] = torch.tensor([token in verdicts for token in range(len(WORDS))])
    return limited


def is_right(question: str, answer: str) -> bool:
    """Return whether the answer ends in the right verdict and a full stop. Its working may be anything."""
    return answer.split()[-2:] == solution(question, with_working=False).split()
