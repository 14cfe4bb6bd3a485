"""The GRPO project: its settings, and the checks of its stages."""

import math

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.checker import Function, between, one_of
from course_lib.classroom.projects import grpo_solution as solution
from course_lib.classroom.projects.given import Actor, Batch, Mask, TokenIds, walk_task
from course_lib.classroom.projects.grading import EXAM_GRAPH, ProjectConfig, exact_score, passed, policy_of, profiles
from course_lib.classroom.projects.grpo_solution import GRPOSettings
from course_lib.classroom.projects.online_checks import (
    clipping_probes,
    collected,
    loop_probes,
    prompted_task,
    random_batch,
    two_networks,
)
from course_lib.classroom.projects.probes import (
    F,
    FixedOutputs,
    ProjectStage,
    T,
    agrees_at_random,
    as_tensors,
    called,
    expect,
    gradients,
    probe,
    require,
)
from course_lib.classroom.projects.sampling_checks import LOG_PROBS as LOG_PROBS
from course_lib.classroom.projects.sampling_checks import ROLLOUT as ROLLOUT
from course_lib.core.errors import WorkbookError
from course_lib.tasks.walks import random_walker, solver
from course_lib.tasks.walks.graph import Graph
from course_lib.tasks.walks.solver import Policy


@dataclass(frozen=True)
class GRPOProject(ProjectConfig):
    walks: GRPOSettings = GRPOSettings()
    text: GRPOSettings = GRPOSettings(minibatch_size=16)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.walks.scale or self.walks.kl_coef < 0.1:
            raise WorkbookError("The solver needs walks.scale to be false, and a walks.kl_coef of 0.1 or more.")


PROFILES = profiles(
    GRPOProject(),
    smoke={"walks.steps": 2, "text.steps": 2, "text.n_prompts": 2, "text.group_size": 2},
    full={"text.steps": 40, "text.n_prompts": 8},
)


def optimum(graph: Graph, settings: GRPOSettings) -> Policy:
    """Where GRPO's expected gradient is 0: each state trades the return to come against its own KL alone."""
    log_reference = solver.uniform_policy(graph.states).log()
    pull = (
        (settings.group_size - 1) / settings.group_size / settings.kl_coef
    )  # a group's mean includes the score itself

    def mean_q(q: Tensor, rows: Tensor) -> Tensor:
        return ((log_reference[rows] + pull * q).softmax(1) * q).sum(1)

    return (log_reference + pull * solver.backup(graph.states, mean_q).q).softmax(1)


def _advantage_probes(attempt: Function) -> None:
    with probe("one group with the scores 1, 2 and 6, not scaled"):
        known = {
            "No baseline is subtracted.": [1, 2, 6],
            "The sign is wrong: a score above the mean has a positive advantage.": [2, 1, -3],
            "This is RLOO's baseline, the mean of the others. GRPO's is the mean of the whole group.": [-3, -1.5, 4.5],
            "This divides by the deviation. Do so only if `scale` is true.": torch.tensor([-2, -1, 3]) / 7**0.5,
            "Return a flat tensor, with one advantage for each episode.": [[-2, -1, 3]],
        }
        expect(called(attempt, [1.0, 2.0, 6.0], 3, False), [-2, -1, 3], "Subtract the group's mean.", known)
    with probe("an easy prompt with the scores 10, 11 and 12, and a hard one with 0, 1 and 2"):
        known = {"This compares episodes of different prompts. Each group has its own mean.": [4, 5, 6, -6, -5, -4]}
        got = called(attempt, [10.0, 11.0, 12.0, 0.0, 1.0, 2.0], 3, False)
        expect(got, [-1, 0, 1] * 2, "A group is `group_size` neighbouring episodes, which keep their order.", known)
    with probe("the groups 0, 1, 2 and 0, 10, 20, scaled"):
        known = {
            "This never divides by the deviation.": [-1, 0, 1, -10, 0, 10],
            "This is the deviation with n in the denominator. Use PyTorch's default, n − 1.": [-1.2247, 0, 1.2247] * 2,
        }
        got = called(attempt, [0.0, 1.0, 2.0, 0.0, 10.0, 20.0], 3, True)
        expect(got, [-1, 0, 1] * 2, "Divide each group by its own standard deviation.", known)
    with probe("a constant reward, scaled"):
        got = called(attempt, [2.0] * 4, 4, True)
        expect(got, [0] * 4, "A tied group has a deviation of 0. Add 0.0001 to it before dividing.")
    agrees_at_random(attempt, solution.group_advantages, lambda: (5 * torch.randn(12), one_of(3, 4, 6), one_of(T, F)))


GROUP_ADVANTAGES = ProjectStage(
    solution.group_advantages,
    _advantage_probes,
    "`scores.view(-1, group_size)` has a group in each row. Use mean and std with keepdim=True.",
)


def _kl_probes(attempt: Function) -> None:
    with probe("a policy that equals the reference"):
        got = called(attempt, [[-1.0, -2.0]], [[-1.0, -2.0]], [[-1.0, -2.0]])
        expect(got, [[0, 0]], "The term should be 0 at each position. Is the −1 missing?")
    with probe("an on-policy action whose log-probability is 1 above the reference's"):
        known = {
            "This is the plain log-ratio, k₁. Use k₃, which is never negative.": [[1]],
            "This is half the squared log-ratio, k₂. Use k₃.": [[0.5]],
            "u is upside down. It is the reference's probability over the policy's.": [[math.e - 2]],
        }
        expect(called(attempt, [[-1.0]], [[-2.0]], [[-1.0]]), [[1 / math.e]], "It should be u − 1 − log u.", known)
    with probe("an action 1 above the reference, which has become twice as likely since it was sampled"):
        known = {
            "The ratio ρ is missing, or is always 1.": [[1 / math.e]],
            "The ratio ρ is upside down. It is new over old.": [[0.5 / math.e]],
        }
        got = called(attempt, [[-1.0]], [[-2.0]], [[-1 - math.log(2)]])
        expect(got, [[2 / math.e]], "u compares the reference with the new policy, and ρ the new with the old.", known)
    with probe("two actions, of which only the second differs from the reference"):
        got = called(attempt, [[-1.0, -1.0]], [[-1.0, -2.0]], [[-1.0, -1.0]])
        expect(got, [[0, 1 / math.e]], "Each position has a term of its own. The loss will average them later.")
    with probe("every token of one state, each weighted by its chance of being sampled"):
        logits, reference = torch.randn(1, 5, requires_grad=True), torch.randn(1, 5).log_softmax(1)
        log_probs = logits.log_softmax(1)
        estimate = log_probs.detach().exp() * called(attempt, log_probs, reference, log_probs.detach())
        (exact,) = gradients(log_probs.exp() * (log_probs - reference), logits)
        message = "The mean is the KL, but the mean gradient is not the KL's. Both ρ and k₃ must keep their gradients."
        expect(gradients(estimate, logits)[0], exact, message)
    agrees_at_random(attempt, solution.kl_term, lambda: (torch.randn(3, 4, requires_grad=True), *torch.randn(2, 3, 4)))


KL_TERM = ProjectStage(
    solution.kl_term,
    _kl_probes,
    "log u is the reference's log-probability less the policy's, and log ρ the policy's less the old one.",
)


def _collect_probes(attempt: Function) -> None:
    def by_prompt_and_length(tokens: TokenIds, mask: Mask) -> Tensor:
        return 10.0 * tokens[:, 0] + 3 * mask.sum(1)

    networks = two_networks(has_critic=False)
    for size, scale in ((4, False), (6, True)):
        with probe(f"12 prompts of three tokens, in groups of {size}, with `scale` {str(scale).lower()}"):
            settings = GRPOSettings(n_prompts=12, group_size=size, scale=scale)
            batch = collected(attempt, networks, prompted_task(by_prompt_and_length), settings, "reference_log_probs")
            tokens, mask = batch["tokens"], batch["mask"]
            require(len(tokens) == 12 * size, f"The batch has {len(tokens)} episodes, and should have {12 * size}.")
            groups = tokens.view(12, size, -1)
            is_same = groups == groups[:, :1]
            require(is_same[..., :3].all(), "A group's episodes must be neighbours, and share their prompt.")
            require(len(groups[:, 0, :3].unique(dim=0)) > 1, "Every group has the same prompt. Draw `n_prompts`.")
            require(not is_same.all(), "A group's episodes are copies. Repeat the prompts first, and then sample.")
            message = "'reference_log_probs' are not the reference's log-probabilities."
            expect(batch["reference_log_probs"][mask], networks[1].log_probs(tokens)[mask], message)
            scores = by_prompt_and_length(tokens, mask)
            wanted, other = ((solution.group_advantages(scores, size, s)[:, None] * mask) for s in (scale, not scale))
            message = "Every action gets its episode's advantage, from the task's scores and `settings.group_size`."
            expect(batch["advantages"], wanted, message, {"`settings.scale` is not passed on.": other})


COLLECT = ProjectStage(
    solution.collect,
    _collect_probes,
    "`repeat_interleave` repeats each row in place, where `repeat` would repeat the whole batch.",
)


def _loss_probes(attempt: Function) -> None:
    def clipped_term(logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        network, same = FixedOutputs(logits), torch.full(batch["mask"].shape, math.log(0.5))
        return attempt(network, batch | {"reference_log_probs": same}, GRPOSettings(kl_coef=0)), network.outputs[0]

    def kl_part(reference: list[float], mask: list[bool], ratio: float = 1.0) -> tuple[Tensor, Tensor]:
        network, old = FixedOutputs(torch.zeros(1, 3, 2)), torch.full((1, 2), math.log(0.5))
        batch = as_tensors(tokens=[[0] * 3], mask=[mask], old_log_probs=old - math.log(ratio), advantages=0 * old)
        batch["reference_log_probs"] = old + torch.tensor(reference)
        return attempt(network, batch, GRPOSettings(kl_coef=0.5)), network.outputs[0]

    clipping_probes(clipped_term)
    with probe("advantages of 0, log-probabilities 1 above the reference's, and a KL coefficient of 0.5"):
        got, logits = kl_part([-1, -1], [T, T])
        known = {
            "The KL term is missing.": 0.0,
            "The KL term is subtracted, which pays the policy for straying. A loss adds it.": -0.5 / math.e,
            "The KL coefficient is missing.": 1 / math.e,
        }
        expect(got, 0.5 / math.e, "Add the coefficient times your KL term, with its arguments in order.", known)
        require(gradients(got, logits)[0].any(), "The KL term has no gradient. Give it the new log-probabilities.")
    with probe("advantages of 0, and actions that differ from the reference, and have a ratio of 2"):
        expect(
            kl_part([-1, -1], [T, T], 2)[0], 1 / math.e, "The KL term's ratio needs the batch's old log-probabilities."
        )
    with probe("a prompt on which policy and reference differ, and one action on which they agree"):
        expect(kl_part([-1, 0], [F, T])[0], 0.0, "The KL term counts the prompt. Mask it.")

    def case() -> tuple[object, ...]:
        settings = GRPOSettings(clip=one_of(0.1, 0.3), kl_coef=between(0.1, 1))
        return FixedOutputs(torch.randn(4, 7, 4)), random_batch("reference_log_probs"), settings

    agrees_at_random(attempt, solution.grpo_loss, case)


LOSS = ProjectStage(
    solution.grpo_loss,
    _loss_probes,
    "Work out both terms at every position, add them, and end with `[mask].mean()`.",
)


def _train_probes(attempt: Function) -> str:
    loop_probes(attempt, GRPOSettings(n_prompts=8, group_size=8), has_critic=False)
    settings, network = GRPOSettings(), Actor(random_walker(EXAM_GRAPH).requires_grad_())
    attempt(network, torch.optim.Adam(network.parameters(), settings.lr), walk_task(EXAM_GRAPH), settings)
    return passed(exact_score(EXAM_GRAPH, policy_of(network.next_logits, EXAM_GRAPH), optimum(EXAM_GRAPH, settings)))


TRAIN = ProjectStage(
    solution.train,
    _train_probes,
    "Three loops, one inside the other: steps, epochs, minibatches. `torch.randperm(n).split(size)` gives the rows of "
    "each minibatch.",
)
