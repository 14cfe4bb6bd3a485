"""The GRPO project: its settings, and the checks of its stages."""

from functools import partial

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.checker import Function, between, one_of
from course_lib.classroom.parameters import Profiles
from course_lib.classroom.projects import grpo_solution as solution
from course_lib.classroom.projects import probes
from course_lib.classroom.projects.given import Actor, Mask, walk_task
from course_lib.classroom.projects.grading import ProjectConfig, exact_score, policy_of
from course_lib.classroom.projects.grpo_solution import GRPOSettings, group_advantages
from course_lib.classroom.projects.probes import Procedure, expect, formula, probe, require
from course_lib.core.errors import WorkbookError
from course_lib.tasks.walks import random_walker, solver
from course_lib.tasks.walks.graph import Graph

ROLLOUT, LOG_PROBS = probes.ROLLOUT, probes.LOG_PROBS


@dataclass(frozen=True)
class GRPOProject(ProjectConfig):
    walks: GRPOSettings = GRPOSettings()
    text: GRPOSettings = GRPOSettings(minibatch_size=16)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.walks.scale or self.walks.kl_coef < 0.1:
            raise WorkbookError("The solver needs walks.scale to be false, and a walks.kl_coef of 0.1 or more.")


PROFILES = Profiles(
    GRPOProject(),
    smoke={"max_new_tokens": 3, "n_samples": 4, "walks.steps": 2, "text": {"steps": 2, "n_prompts": 1}},
    full={"max_new_tokens": 20, "n_samples": 512, "text.steps": 40, "text.n_prompts": 8},
    parameters=("model", "reward_model"),
)


def optimum(graph: Graph, settings: GRPOSettings) -> solver.Policy:
    """Return where GRPO's expected gradient is 0: each state trades the return to come against its own KL alone."""
    log_reference = solver.uniform_policy(graph.states).log()
    pull = (1 - 1 / settings.group_size) / settings.kl_coef  # a group's mean includes the score itself

    def mean_q(q: Tensor, rows: Tensor) -> Tensor:
        return ((log_reference[rows] + pull * q).softmax(1) * q).sum(1)

    return (log_reference + pull * solver.backup(graph.states, mean_q).q).softmax(1)


def _exam(loop: Function, graph: Graph) -> float:
    settings, network = GRPOSettings(), Actor(random_walker(graph).requires_grad_())
    loop(network, torch.optim.Adam(network.parameters(), settings.lr), walk_task(graph), settings)
    return exact_score(graph, policy_of(network.next_logits, graph), optimum(graph, settings))


GROUP_ADVANTAGES = formula(
    group_advantages,
    lambda _: (torch.randint(3, (one_of(6, 12),)) * 5.0, one_of(2, 3), one_of(True, False)),
    {
        "The sign is wrong: a score above the mean has a positive advantage.": ("return ", "return -"),
        "This compares different prompts. Each group has its own mean.": ("mean(1, keepdim=True)", "mean()"),
        "This always divides by the deviation. Do so only if `scale` is true.": ("if scale", "if True"),
        "This never divides by the deviation.": ("if scale", "if False"),
        "This deviation has n in its denominator. PyTorch's default has n − 1.": ("std(1,", "std(1, correction=0,"),
        "A tied group has a deviation of 0. Add 0.0001 to it before dividing.": (" + 1e-4", ""),
    },
    "`scores.view(-1, group_size)` has a group in each row. Use mean and std with keepdim=True.",
)

KL_TERM = formula(
    solution.kl_term,
    lambda _: ((-2 * torch.rand(2, 2)).requires_grad_(), *-2 * torch.rand(2, 2, 2)),
    {
        "This has the plain log-ratio, k₁. Use k₃, which is never negative.": ("log_u.exp() - 1 ", ""),
        "u is upside down. It is reference over new.": ("(log_u.exp() - 1 - log_u)", "((-log_u).exp() - 1 + log_u)"),
        "The ratio ρ is missing.": ("ratio * ", ""),
        "The ratio ρ is upside down. It is new over old.": ("ratio * ", "1 / ratio * "),
        "The ratio ρ must keep its gradient, or the mean gradient is not the KL's.": ("ratio * ", "ratio.detach() * "),
    },
    "log u is the reference's log-probability less the policy's, and log ρ the policy's less the old one.",
)


def _collect_probes(attempt: Function) -> None:
    networks, reward = probes.two_networks(has_critic=False), probes.by_prompt_and_length
    for count, size, scale in ((12, 4, False), (8, 6, True)):
        with probe(f"{count} prompts of three tokens, in groups of {size}, with `scale` {str(scale).lower()}"):
            settings = GRPOSettings(n_prompts=count, group_size=size, scale=scale)
            batch = probes.collected(attempt, networks, reward, settings, "reference_log_probs")
            tokens, mask = batch["tokens"], batch["mask"]
            groups = tokens.reshape(count, size, -1)
            is_same = groups == groups[:, :1]
            require(is_same[..., :3].all(), "A group's episodes must be neighbours, and share their prompt.")
            require(len(groups[:, 0, :3].unique(dim=0)) > 1, "Every group has the same prompt. Draw `n_prompts`.")
            require(not is_same.all(), "A group's episodes are copies. Repeat the prompts first, and then sample.")
            message = "'reference_log_probs' are not the reference's log-probabilities."
            expect(batch["reference_log_probs"][mask], networks[1].log_probs(tokens)[mask], message)
            wanted, other = (group_advantages(reward(tokens, mask), size, s)[:, None] for s in (scale, not scale))
            message = "The advantages are wrong. Each action has its episode's, within groups of `group_size`."
            expect(batch["advantages"], wanted * mask, message, {"`settings.scale` is not passed on.": other * mask})


COLLECT = Procedure(
    solution.collect, _collect_probes, "`repeat_interleave` repeats each row in place; `repeat` repeats the batch."
)


def _loss_case(mask: Mask) -> tuple[object, ...]:
    settings = GRPOSettings(clip=one_of(0.1, 0.3), kl_coef=between(0.1, 1))
    return probes.Bigrams(torch.randn(2, 2) / 2), probes.random_batch(mask, "reference_log_probs"), settings


_KL_MISTAKES = {
    "The KL term is subtracted, which pays the policy for straying. Add it.": ("+ settings.kl", "- settings.kl"),
    "The KL coefficient is missing.": ("settings.kl_coef * ", ""),
    "The KL term has no gradient. Give it the new log-probabilities as they are.": ("* kl)", "* kl.detach())"),
}
LOSS = formula(solution.grpo_loss, _loss_case, probes.CLIPPING_MISTAKES | _KL_MISTAKES, probes.LOSS_HINT)

_LOOP_PROBES = partial(probes.loop_probes, ten=GRPOSettings(n_prompts=2, group_size=5), many=GRPOSettings(n_prompts=8))
TRAIN = Procedure(solution.train, _LOOP_PROBES, probes.LOOP_HINT, _exam)
