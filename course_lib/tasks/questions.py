"""Questions with an answer key: generated ones or a user's, their checker, and pass@k."""

import math
import random
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from course_lib.core.errors import WorkbookError
from course_lib.core.messages import Message
from course_lib.data.cells import has_all, is_missing, matching
from course_lib.data.columns import Columns
from course_lib.data.texts import read_texts
from course_lib.policies.text_policy import TextPolicy

NUMBER = re.compile(r"[+-]?([1-9]\d{0,2}(,\d{3})+|[1-9]\d*|0)(\.\d+)?")  # "007" is a code, and not 7


@dataclass(frozen=True)
class Question:
    prompt: list[Message]
    answer: str
    guess: str = ""  # has the form of an answer, and is right only by chance


def user_turn(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def largest_questions(
    count: int, seed: int, n_numbers: int = 3, numbers: Sequence[int] = range(10, 100)
) -> list[Question]:
    """No two are about the same numbers, in whatever order."""
    generator, drawn = random.Random(seed), dict[frozenset[int], list[int]]()
    while len(drawn) < min(count, math.comb(len(numbers), n_numbers)):
        some = generator.sample(numbers, n_numbers)
        drawn.setdefault(frozenset(some), some)
    return [
        Question(
            user_turn(f"Which is largest: {', '.join(map(str, some[:-1]))} or {some[-1]}?"),
            answer=str(max(some)),
            guess=str(generator.choice(some)),
        )
        for some in drawn.values()
    ]


def harder_questions(count: int, seed: int, seen: Sequence[Question]) -> dict[str, list[Question]]:
    """Three kinds, less any question about the same numbers as one that was `seen`."""
    decades = [range(first, first + 10) for first in range(10, 100, 10)]
    close = [one for numbers in decades for one in largest_questions(count, seed + numbers[0], numbers=numbers)]
    known = set(map(_numbers_in, seen))
    close = [question for question in close if _numbers_in(question) not in known]
    return {
        "Five numbers": largest_questions(count, seed, n_numbers=5),
        "Three digits": largest_questions(count, seed, numbers=range(100, 1000)),
        "The same first digit": random.Random(seed).sample(close, min(count, len(close))),
    }


def _numbers_in(question: Question) -> frozenset[str]:
    return frozenset(re.findall(r"\d+", question.prompt[-1]["content"]))


def read_questions(
    source: Any, question_columns: Sequence[str] | None, answer_column: str, instruction: str, seed: int
) -> list[Question]:
    """Shuffled, and each asked once. With no column `guess`, a question's guess is the answer to a random one."""
    questions, generator = dict[str, Question](), random.Random(seed)
    columns = Columns(prompt=question_columns)
    try:
        texts = read_texts(source, columns, wanted="prompts", for_reward=True, verbatim=[answer_column, "guess"])
    except WorkbookError as error:
        if "prompt=" not in str(error):
            raise
        raise WorkbookError(f"{error} In the lesson, list them in question_column, with commas.") from error
    rows = texts.rows
    for reason, places in texts.dropped.items():
        warnings.warn(f"Left out for {reason}: {len(places)} of the rows (first: {places[0]}).", stacklevel=2)
    if row := next((row for row in rows if row.options), None):
        raise WorkbookError(
            f"{row.where} has tools or template options, which the lesson does not use. train_grpo does."
        )

    def cell(row: Any, column: str) -> str:
        value = row.columns[matching(list(row.columns), column, "the questions")]
        if is_missing(value) or isinstance(value, list | dict) or not final_answer(str(value)):
            raise WorkbookError(f"{row.where}: {column!r} must be one answer, a text or a number, not {value!r:.60}.")
        text = np.format_float_positional(value, trim="-") if isinstance(value, float) else str(value)
        return text.rpartition("####")[2].strip()

    answers = [cell(row, answer_column) for row in rows]
    for row, answer in zip(rows, answers, strict=True):
        guess = cell(row, "guess") if has_all(list(row.columns), ["guess"]) else generator.choice(answers)
        *earlier, last = row.as_chat().prompt
        prompt = [*earlier, last | {"content": f"{last['content']} {instruction}".rstrip()}]
        first = questions.setdefault(row.key, Question(prompt, answer, guess))
        if not is_correct(first.answer, answer):
            raise WorkbookError(f"{row.where} has the answer {answer!r}, but an earlier row gives {first.answer!r}.")
    if len(questions) < 2:
        raise WorkbookError("It takes at least two different questions, so that one can be held out.")
    return generator.sample(list(questions.values()), len(questions))


def final_answer(text: str) -> str:
    """What follows the last ####, or else all of it. "1,200.0" becomes "1200", and "Yes." becomes "yes"."""
    answer = " ".join(normalize("NFC", text).rpartition("####")[2].casefold().split()).removesuffix(".")
    number = re.sub(r"^([+-]?)\.", r"\g<1>0.", answer.replace("−", "-"))
    if not NUMBER.fullmatch(number):
        return answer
    digits = number.replace(",", "").removeprefix("+")
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def is_correct(reply: str, answer: str) -> bool:
    return final_answer(reply) == final_answer(answer)


def correct(completions: list[list[Message]], answer: list[Any], **_: Any) -> list[float]:
    """The reward. `answer` is a column of the table, which the model never sees."""
    return [float(is_correct(reply[0]["content"], str(key))) for reply, key in zip(completions, answer, strict=True)]


def pass_at_k(n_samples: int, n_right: Int[Tensor, "questions"], k: int) -> Float[Tensor, "questions"]:
    """The chance that k of a question's samples, drawn without replacement, include a right one."""
    all_wrong = [math.comb(n_samples - right, k) / math.comb(n_samples, k) for right in n_right.tolist()]
    return 1 - torch.tensor(all_wrong)


@dataclass(frozen=True)
class Attempts:
    questions: Sequence[Question]
    replies: list[list[str]]  # for each question

    @property
    def rewards(self) -> Float[Tensor, "questions samples"]:
        pairs = zip(self.questions, self.replies, strict=True)
        return torch.tensor([[float(is_correct(reply, one.answer)) for reply in replies] for one, replies in pairs])

    def pass_at(self, k: int) -> Float[Tensor, "questions"]:
        return pass_at_k(len(self.replies[0]), self.rewards.sum(1).long(), k)


def attempt(policy: TextPolicy, questions: Sequence[Question], n_samples: int, max_new_tokens: int) -> Attempts:
    """At temperature 1, from the whole vocabulary."""
    prompts: list[Any] = [question.prompt for question in questions for _ in range(n_samples)]
    replies = policy.generate(
        prompts, max_new_tokens=max_new_tokens, temperature=1, top_k=None, seed=policy.sampling.seed
    )
    return Attempts(questions, [replies[first : first + n_samples] for first in range(0, len(replies), n_samples)])
