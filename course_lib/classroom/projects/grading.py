"""How a learner's trained network is judged: by the solver on the walks, and by its samples on text."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

import torch
from jaxtyping import Float
from matplotlib.figure import Figure
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom import plots
from course_lib.classroom.checker import Function, Mistake, Verdict
from course_lib.classroom.parameters import C, LessonConfig, Profiles
from course_lib.classroom.projects.given import NextLogits, Task
from course_lib.classroom.text import Html, table
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import Precision
from course_lib.core.sampler import kl_divergence
from course_lib.core.seeding import seeded
from course_lib.methods.evaluation import distinct2, standard_error
from course_lib.runtime.config import Count
from course_lib.tasks.walks import solver
from course_lib.tasks.walks.graph import Graph, random_graph
from course_lib.tasks.walks.solver import Policy

PASS_MARK = 0.95
EXAM_GRAPH = random_graph(18)  # of the last check, whatever the notebook's seed


@dataclass(frozen=True)
class ProjectConfig(LessonConfig):
    model: str = "distilbert/distilgpt2"
    reward_model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    precision: Precision = "auto"
    max_new_tokens: Count = 10
    n_samples: Annotated[int, Field(ge=2)] = 128  # behind each figure on text


def profiles(defaults: C, smoke: dict[str, Any], full: dict[str, Any]) -> Profiles[C]:
    """Return a project's profiles, with the changes that all three share."""
    smoke = {"max_new_tokens": 3, "n_samples": 4} | smoke
    full = {"max_new_tokens": 20, "n_samples": 512} | full
    return Profiles(defaults, smoke, full, parameters=("model", "reward_model"))


def exact_score(graph: Graph, policy: Policy, optimum: Policy) -> float:
    """The share of the random walker's KL from `optimum` that `policy` has closed.

    For PPO that KL is the gap in the objective, over the KL coefficient. The policy is one on `graph.histories`.
    """
    tree = graph.histories
    at_the_start = solver.kl(graph.states, solver.uniform_policy(graph.states), optimum)
    return 1 - solver.kl(tree, policy, optimum[tree.state]) / at_the_start


def passed(score: float) -> str:
    """The last check's verdict."""
    if not score >= PASS_MARK:
        raise Mistake(
            f"It passes every probe, but on the walks its exact score is {score:.3f}, and {PASS_MARK} is needed. Does "
            "it use the settings that it is given, and do the rows of every tensor in a minibatch belong together?"
        )
    return f"It passes every probe, and on the walks its exact score is {score:.3f}."


@torch.no_grad()
def policy_of(next_logits: NextLogits, graph: Graph) -> Policy:
    """The probabilities of the next move after every unfinished walk, in the order of `graph.histories`."""
    tokens, by_length = graph.histories.tokens, reversed(graph.histories.levels)
    logits = [
        next_logits(tokens[some, :length]) for length, rows in enumerate(by_length, 1) for some in rows.split(4096)
    ]
    return torch.cat(logits).softmax(1)


@dataclasses.dataclass(frozen=True)
class Reviewed:
    texts: list[str]
    positive: Float[Tensor, "samples"]
    metrics: dict[str, float]


@torch.no_grad()
def reviewed(
    rollout: Function,
    model: LanguageModel,
    task: Task,
    count: int,
    policy: NextLogits,
    reference: NextLogits | None = None,
) -> Reviewed:
    """Return samples of `policy`, with their KL from `reference`, or else 0. Every call draws the same prompts."""
    with seeded(0), model.rounded_weights():
        prompts = task.prompts(count)
        tokens, mask = rollout(policy, prompts, task.eos, task.max_new_tokens)
        length, kl = prompts.shape[1], torch.zeros(count)
        for end in range(length, tokens.shape[1]) if reference else ():
            states = tokens[:, :end]
            kl += kl_divergence(policy(states), reference(states)) * mask[:, end - 1]  # type: ignore[misc]
    positive = task.score(tokens, mask)
    metrics = {
        "positive": float(positive.mean()),
        "positive_stderr": standard_error(positive),
        "kl": float(kl.mean()),
        "distinct2": distinct2(model.decode(tokens[:, length:].tolist())),
    }
    return Reviewed([text.replace("\n", "↵") for text in model.decode(tokens.tolist())], positive, metrics)


def compared(before: Reviewed, after: Reviewed) -> Html:
    columns = (before.texts[:6], before.positive[:6].tolist(), after.texts[:6], after.positive[:6].tolist())
    return table(["Before", "P(positive)", "After", "P(positive)"], zip(*columns, strict=True))


def results(score: float, before: Reviewed, after: Reviewed) -> tuple[dict[str, float], dict[str, bool]]:
    """The metrics and the claims of any project."""
    gain = after.positive - before.positive
    baseline = {f"{name}_base": before.metrics[name] for name in ("positive", "kl", "distinct2")}
    return {"exact_score": score, **baseline, **after.metrics}, {
        f"On the walks, the exact score is {PASS_MARK} or more": score >= PASS_MARK,
        "On text, P(positive) rises by over four standard errors": float(gain.mean()) > 4 * standard_error(gain),
    }


def authorship(training: Mapping[str, Verdict], sampling: Mapping[str, Verdict] | None = None) -> Html:
    """Whose code is about to run. The loop, last in `training`, calls the others: the solution's calls only its own."""
    *_, loop = training.values()
    rows = [(name, one.status, one.status == loop.status == "solved") for name, one in training.items()]
    rows += [(name, one.status, one.status == "solved") for name, one in (sampling or {}).items()]
    return table(
        ["Stage", "Status", "Whose code runs below"],
        [(name, status, "yours" if is_used else "the solution's") for name, status, is_used in rows],
    )


def plot_scores(task: Task, label: str, exact: float | None = None) -> Figure:
    figure, (ax,) = plots.panels(1, width=5.5)
    ax.plot(range(1, len(task.mean_scores) + 1), task.mean_scores, marker=".")
    if exact is not None:
        ax.axhline(exact, label="the exact optimum's", **plots.EXACT)
        ax.legend(loc="lower right")
    ax.set(xlabel="step", ylabel=label)
    ax.xaxis.get_major_locator().set_params(integer=True)
    return figure
