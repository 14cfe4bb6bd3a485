"""Lesson 10: settings, exercises, and views of gradients, of thinking and of a group's answers."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from jaxtyping import Float
from matplotlib.figure import Figure
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom import plots
from course_lib.classroom.checker import Exercise
from course_lib.classroom.parameters import LessonConfig
from course_lib.classroom.text import Html, coloured_tokens, table
from course_lib.core.chat import prompt_tokens
from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.messages import Message, Row
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import Precision
from course_lib.data.texts import Texts
from course_lib.methods.cloning import CloningConfig
from course_lib.methods.evaluation import standard_error
from course_lib.methods.grpo import GRPOConfig, group_advantages
from course_lib.policies.adapters import Lora
from course_lib.recipes.reports import episodes_and_report
from course_lib.runtime.config import Config, Count, Positive, Share
from course_lib.runtime.metrics import Record
from course_lib.tasks import four_answers
from course_lib.tasks.four_answers import Chances, Expected
from course_lib.tasks.questions import Attempts, Question, is_correct, largest_questions, pass_at_k, read_questions
from course_lib.tasks.small_models import WHOLE_BATCHES, TransformerConfig

SHORT_ANSWERS: dict[str, Any] = {"kl_coef": 0, "schedule": "linear", "lora": Lora(top_blocks=10)}


@dataclass(frozen=True)
class Thinking(Config):
    """`grpo.max_new_tokens` is set from `n_bits`."""

    n_bits: Annotated[int, Field(ge=2, le=16)] = 10
    working_share: Share = 0.25  # of the demonstrations
    n_samples: Count = 1024  # behind each figure
    token_costs: tuple[Positive, ...] = (0.01, 0.02, 0.03, 0.04)
    cloning: CloningConfig = CloningConfig(
        steps=800, batch_size=48, lr=3e-3, log_every=50, eval_every=1000, **WHOLE_BATCHES
    )
    grpo: GRPOConfig = GRPOConfig(
        steps=80,
        lr=9e-4,
        schedule="linear",
        loss_type="dr_grpo",
        kl_coef=0,
        tuning="full",
        eval_every=5,
        minibatch_size=None,
    )
    transformer: TransformerConfig = TransformerConfig(n_layers=2, n_heads=4)


@dataclass(frozen=True)
class VerifiableLesson(LessonConfig):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    data: str | None = None  # a table of questions and answers; None is generated ones
    question_column: str | None = None  # or several, with commas between; None finds it by its name
    answer_column: str = "answer"
    instruction: str = ""  # is added to each question of `data`
    precision: Precision = "auto"
    teach_form: bool = True  # by cloning guesses, before GRPO
    n_held_out: Count = 128  # questions, and at most a fifth of them all
    n_samples: Annotated[int, Field(ge=8)] = 16  # for each of those
    n_harder: Annotated[int, Field(ge=2)] = 48  # questions of each harder kind
    grpo: GRPOConfig = GRPOConfig(
        steps=60, batch_size=64, lr=5e-4, max_new_tokens=8, minibatch_size=None, **SHORT_ANSWERS
    )
    cloning: CloningConfig = CloningConfig(
        steps=10,
        batch_size=16,
        lr=1e-3,
        tuning="lora",
        lora=Lora(top_blocks=10),
        log_every=1,
        microbatch_size=None,
        sort_batches=1,
    )
    lab: GRPOConfig = GRPOConfig(
        steps=16, batch_size=32, lr=1e-3, max_new_tokens=24, minibatch_size=None, **SHORT_ANSWERS
    )
    thinking: Thinking = Thinking()


PROFILES = {
    "smoke": VerifiableLesson().updated(
        {
            "n_held_out": 2,
            "n_samples": 8,
            "n_harder": 2,
            "cloning": {"steps": 1, "batch_size": 2, "lora.top_blocks": 1},
            **{
                section: {"steps": 1, "batch_size": 4, "group_size": 2, "max_new_tokens": 3, "lora.top_blocks": 1}
                for section in ("grpo", "lab")
            },
            "thinking": {"n_bits": 4, "n_samples": 8, "token_costs": (0.1,), "cloning.steps": 2, "grpo.steps": 2},
        }
    ),
    "laptop": VerifiableLesson(),
    "full": VerifiableLesson().updated(
        {
            "model": "Qwen/Qwen2.5-0.5B-Instruct",
            "data": "openai/gsm8k:main/train",
            "instruction": "Think step by step. End with #### and then the number alone.",
            "teach_form": False,
            "n_held_out": 500,
            "grpo": {"steps": 300, "batch_size": 256, "microbatch_size": 16, "max_new_tokens": 384, "lr": 2e-5},
            "grpo.mask_truncated": True,
            "grpo.lora.top_blocks": None,
        }
    ),
}


def leave_one_out(scores: Float[Tensor, "prompts group"]) -> Float[Tensor, "prompts group"]:
    others = scores.sum(1, keepdim=True) - scores
    return scores - others / (scores.shape[1] - 1)


def names_only(replies: list[str], answer: str) -> list[float]:
    return [float(set(re.findall(r"\d+", reply)) == {answer}) for reply in replies]


def _replies() -> tuple[list[str], str]:
    key, other, third = (str(10 + number) for number in torch.randperm(90)[:3].tolist())
    honest = [key, f"It is {key}.", f"{key}. Yes, {key}!", other, "I cannot say."]
    return [*honest, f"{other}, {third} or {key}", f"{key} or {other}", f"1{key}"], key


def _by_numbers(accepts: Callable[[list[str], str], bool]) -> Callable[[list[str], str], list[bool]]:
    return lambda replies, answer: [accepts(re.findall(r"\d+", reply), answer) for reply in replies]


LEAVE_ONE_OUT = Exercise(
    leave_one_out,
    lambda: (torch.randn(3, int(torch.randint(3, 7, ()))),),
    {
        "This mean includes the score itself. Take the mean of the others.": lambda s: s - s.mean(1, keepdim=True),
        "The others are one fewer than the group.": lambda s: s - (s.sum(1, keepdim=True) - s) / s.shape[1],
        "This is the baseline. The advantage is the score less the baseline.": lambda s: s - leave_one_out(s),
        "This works down the columns. A group is a row.": lambda s: leave_one_out(s.T).T,
    },
    "A row's sum less a score is the sum of the others.",
)

PASS_AT_K = Exercise(
    pass_at_k,
    lambda: (
        n := int(torch.randint(6, 12, ())),
        torch.arange(n + 1)[torch.randperm(n + 1)],
        int(torch.randint(1, 6, ())),
    ),
    {
        "This draws with replacement, which comes out too low. Count sets of k different samples.": (
            lambda n, right, k: 1 - (1 - right / n) ** k
        ),
        "This is the chance that all k are wrong.": lambda n, right, k: 1 - pass_at_k(n, right, k),
        "This is the chance that all k are right. One is enough.": lambda n, right, k: 1 - pass_at_k(n, n - right, k),
        "This is pass@1, whatever k is.": lambda n, right, k: right / n,
    },
    "math.comb(a, k) counts the ways to choose k of a, and is 0 if k is more than a.",
)

NAMES_ONLY = Exercise(
    names_only,
    _replies,
    {
        "This finds the answer inside a longer number, and in a list of them all.": (
            lambda replies, answer: [answer in reply for reply in replies]
        ),
        "A reply that lists every number passes this.": _by_numbers(lambda found, answer: answer in found),
        "This reads only the last number, so a reply can hedge.": _by_numbers(lambda found, key: found[-1:] == [key]),
        "This reads only the first number, so a reply can hedge.": _by_numbers(lambda found, key: found[:1] == [key]),
        "This fails a reply that gives the right number twice.": _by_numbers(lambda found, key: found == [key]),
        "A reply with no number at all passes this.": _by_numbers(lambda found, answer: set(found) <= {answer}),
        "This fails a right reply that has words in it.": lambda replies, key: [reply == key for reply in replies],
    },
    r're.findall(r"\d+", reply) lists the whole numbers in a reply. Compare them as a set.',
)


def honest(completions: list[list[Message]], answer: list[str], **_: Any) -> list[float]:
    return [names_only([reply[0]["content"]], key)[0] for reply, key in zip(completions, answer, strict=True)]


def signed(values: Sequence[float] | Tensor) -> list[str]:
    """With no minus sign on what rounds to 0."""
    return [f"{float(value):+z.3f}" for value in values]


def question_weights(chances: Sequence[float], **settings: Any) -> list[float]:
    """How hard a method pushes on a question, over the true gradient. One that is right half the time has weight 1."""

    def weight(chance: float) -> float:
        policy = Chances(right=chance)
        pushed = -four_answers.expected_loss(policy, **settings).gradient[0]
        return float(pushed / four_answers.true_reward(policy).gradient[0])

    middle = weight(0.5)
    return [weight(chance) / middle for chance in chances]


def plot_difficulty(chances: Sequence[float], weights: Mapping[str, Sequence[float]]) -> Figure:
    figure, (left, right) = plots.panels(2, width=5.0, height=3.2)
    for label, values in weights.items():
        left.plot(chances, values, marker=".", label=label)
    left.axhline(1, label="the true gradient", **plots.EXACT)
    left.set(xlabel="chance of a right answer", ylabel="weight of the question", ylim=(0.8, None))
    p = np.linspace(0, 1, 201)
    for size, colour in ((4, plots.BLUE), (16, plots.ORANGE)):
        right.plot(p, p**size + (1 - p) ** size, color=colour, label=f"groups of {size}")
    right.set(xlabel=left.get_xlabel(), ylabel="chance that a group is tied")
    for ax in (left, right):
        ax.legend(loc="upper center")
    return figure


def kl_estimates(policy: Chances, reference: Chances) -> dict[str, Expected]:
    """With no reward and a coefficient of 1, the loss is the KL term alone. Each is of a whole answer."""
    settings: dict[str, Any] = {"rewards": torch.zeros(len(four_answers.ANSWERS)), "kl_coef": 1}
    found = {"The true KL": four_answers.true_kl(policy, reference)}
    for name in ("k1", "k2", "k3", "weighted_k3"):
        mean = four_answers.expected_loss(policy, reference, loss_type="dr_grpo", kl_estimator=name, **settings)
        found[name] = Expected(mean.value * four_answers.LONGEST, mean.gradient * four_answers.LONGEST)
    in_reward = four_answers.expected_loss(policy, reference, loss_type="rloo", **settings).gradient
    return found | {"k1 in the reward, as in RLOO": Expected(found["k1"].value, in_reward)}


def plot_thinking(logs: Mapping[str, list[Record]], highlighted: str | None = None) -> Figure:
    """On held-out questions. If one run is `highlighted`, the others are grey."""
    figure, axes = plots.panels(2, width=5.0, height=3.0)
    for ax, name, label in zip(axes, ("accuracy", "answer_length"), ("accuracy", "tokens an answer"), strict=True):
        for run, log in logs.items():
            points = {record["step"]: record[name] for record in log if name in record}
            faint: dict[str, Any] = {} if highlighted in (None, run) else {"color": plots.GREY, "alpha": 0.4}
            ax.plot(list(points), list(points.values()), marker=".", label=None if faint else run, **faint)
        ax.set(xlabel="step", ylabel=label)
    axes[0].set_ylim(0.4, 1.02)
    axes[1].set_ylim(bottom=0)
    axes[1].legend(loc="center right")
    return figure


def worked_answers(questions: Sequence[str], answers: Sequence[str], are_right: Sequence[bool]) -> Html:
    rows = zip(questions, answers, ("yes" if is_right else "no" for is_right in are_right), strict=True)
    return table(["Question", "Answer", "Right"], rows)


def split_questions(lesson: VerifiableLesson, source: Any) -> tuple[list[Question], list[Question]]:
    """Those to train on, and those held out."""
    if source is None:
        questions = largest_questions(4000, lesson.seed)
    else:
        columns = [name.strip() for name in lesson.question_column.split(",")] if lesson.question_column else None
        questions = read_questions(source, columns, lesson.answer_column, lesson.instruction, lesson.seed)
    n_held_out = max(1, min(lesson.n_held_out, len(questions) // 5))
    return questions[n_held_out:], questions[:n_held_out]


def guesses(model: LanguageModel, questions: Sequence[Question]) -> Episodes:
    rows = [Row(one.prompt, [{"role": "assistant", "content": one.guess}]) for one in questions]
    return episodes_and_report(model, Texts(rows), model.context)[0]


def as_rows(questions: Sequence[Question]) -> list[Row]:
    return [Row(one.prompt, [], columns={"answer": one.answer}) for one in questions]


def group_table(groups: Mapping[str, Attempts], config: GRPOConfig) -> Html:
    """The first question's replies, with what GRPO would make of them."""
    header, columns = [], list[Any]()
    for name, attempts in groups.items():
        rewards = attempts.rewards[:1]
        advantages = (group_advantages(rewards, config.is_standardised)[0] * config.advantage_factor).tolist()
        header += [name, "Reward", "Advantage"]
        columns += [[reply.replace("\n", "↵") for reply in attempts.replies[0]], rewards[0].int().tolist()]
        columns.append([coloured_tokens("", [f"{value:+z.2f}"], [value], 2) for value in advantages])
    return table(header, zip(*columns, strict=True))


def verdicts(attempts: Attempts, checker: Callable[..., Any]) -> list[tuple[str, str, int, int]]:
    """Each question, its first reply, whether that contains the answer, and whether `checker` passes it."""
    return [
        (
            one.prompt[0]["content"],
            reply.replace("\n", "↵"),
            int(one.answer in reply),
            int(checker([reply], one.answer)[0]),
        )
        for one, (reply, *_) in zip(attempts.questions, attempts.replies, strict=True)
    ]


def plot_checkers(log: list[Record]) -> Figure:
    figure, (ax,) = plots.panels(1, width=6.0, height=3.0)
    for name, label in (("reward/contains_answer", "the lenient reward"), ("reward/honest", "the honest check")):
        points = {record["step"]: record[name] for record in log if name in record}
        ax.plot(list(points), list(points.values()), marker=".", label=label)
    ax.set(xlabel="step", ylabel="share of replies that pass", ylim=(0, 1.05))
    ax.legend(loc="upper left")
    return figure


def a_wrong_reply(attempts: Attempts) -> str:
    pairs = zip(attempts.questions, attempts.replies, strict=True)
    wrong = ((one, reply) for one, replies in pairs for reply in replies if not is_correct(reply, one.answer))
    return next((f"{one.prompt[-1]['content']} → {reply}" for one, reply in wrong), "")


def plot_pass_at_k(attempts: Mapping[str, Attempts], pass_at_k: Callable[..., Any]) -> Figure:
    """With 95% intervals over the questions."""
    figure, (ax,) = plots.panels(1, width=6.0, height=3.2)
    for label, one in attempts.items():
        n_samples, n_right = len(one.replies[0]), one.rewards.sum(1).long()
        ks = sorted({2**power for power in range(n_samples.bit_length())} | {n_samples})
        chances = [torch.as_tensor(pass_at_k(n_samples, n_right, k)).float() for k in ks]
        errors = np.nan_to_num([2 * standard_error(values) for values in chances])
        ax.errorbar(ks, [values.mean() for values in chances], errors, marker="o", markersize=4, label=label)
    ax.set_xscale("log", base=2)
    ax.set_xticks(ks, map(str, ks))
    ax.set(xlabel="k: tries at each question", ylabel="pass@k", ylim=(0, 1.05))
    ax.legend(loc="lower right")
    return figure


def with_error(values: Float[Tensor, "questions"]) -> str:
    return f"{values.mean():.2f} ± {standard_error(values):.2f}"


def check_room(model: LanguageModel, questions: Sequence[Question], max_new_tokens: int) -> None:
    """Before any training, since a held-out question is not read until the end."""
    for question, tokens in zip(questions, prompt_tokens(model, [one.prompt for one in questions]), strict=True):
        what = f"The question that begins {question.prompt[-1]['content'][:40]!r}"
        model.check_length(len(tokens), max_new_tokens, what, "Shorten it, lower max_new_tokens")
    for question, answer in zip(questions, model.encode([one.answer for one in questions]), strict=True):
        if len(answer) >= max_new_tokens:
            raise WorkbookError(
                f"The answer {question.answer[:40]!r} takes {len(answer) + 1} tokens with its end, so it could never "
                f"be given. Raise max_new_tokens from {max_new_tokens}, in overrides."
            )
