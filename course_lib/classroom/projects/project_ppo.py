"""The PPO project: its settings, and the checks of its stages."""

from functools import partial

import torch
from pydantic.dataclasses import dataclass

from course_lib.classroom.checker import Function, between, one_of
from course_lib.classroom.parameters import Profiles
from course_lib.classroom.projects import probes
from course_lib.classroom.projects.given import ActorWithCritic, Mask, walk_task
from course_lib.classroom.projects.grading import ProjectConfig, exact_score, policy_of
from course_lib.classroom.projects.ppo_solution import PPOSettings, collect, gae, ppo_loss, token_rewards, train
from course_lib.classroom.projects.probes import Procedure, expect, formula, numbers, probe
from course_lib.core.errors import WorkbookError
from course_lib.tasks.walks import random_walker, solver
from course_lib.tasks.walks.graph import Graph

ROLLOUT, LOG_PROBS = probes.ROLLOUT, probes.LOG_PROBS


@dataclass(frozen=True)
class PPOProject(ProjectConfig):
    walks: PPOSettings = PPOSettings()
    text: PPOSettings = PPOSettings()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.walks.gamma < 1 or self.walks.kl_coef < 0.1:
            raise WorkbookError("The solver needs a walks.gamma of 1, and a walks.kl_coef of 0.1 or more.")


PROFILES = Profiles(
    PPOProject(),
    smoke={"max_new_tokens": 3, "n_samples": 4, "walks.steps": 2, "text.steps": 2, "text.batch_size": 4},
    full={"max_new_tokens": 20, "n_samples": 512, "text.steps": 40, "text.batch_size": 64},
    parameters=("model", "reward_model"),
)


def optimum(graph: Graph, settings: PPOSettings) -> solver.Policy:
    """Return the policy of highest E[return] − kl_coef · KL from the random walker."""
    return solver.regularised_optimum(graph.states, solver.uniform_policy(graph.states), settings.kl_coef)[0]


def _exam(loop: Function, graph: Graph) -> float:
    settings, task = PPOSettings(), walk_task(graph)
    network = ActorWithCritic(random_walker(graph).requires_grad_(), task)
    loop(network, torch.optim.Adam(network.parameters(), settings.lr), task, settings)
    return exact_score(graph, policy_of(network.next_logits, graph), optimum(graph, settings))


TOKEN_REWARDS = formula(
    token_rewards,
    lambda mask: (numbers(mask)[:, 0], numbers(mask) - 5, numbers(mask) - 5, mask, one_of(0.1, 0.5, 2.0)),
    {
        "The score is paid on every action, so a longer episode would earn more.": ("* is_last", "* mask"),
        "The last action is not always in the last column.": ("* is_last", "* torch.eye(mask.shape[1])[-1]"),
        "After a prompt, the actions do not start in column 0.": ("mask & (mask.cum", "(torch.ones_like(mask).cum"),
        "This pays the policy for straying. Subtract the penalty.": ("- penalties", "+ penalties"),
        "The KL coefficient is missing.": ("kl_coef * ", ""),
        "The prompt and the padding are charged. Mask them.": (") * mask", ")"),
        "The score replaces the last action's penalty. Add them.": ("- penalties", "- penalties * ~is_last"),
    },
    "At the last action the mask is true, and its running sum has reached its total.",
)

GAE = formula(
    gae,
    lambda mask: (numbers(mask) * mask, numbers(mask, 1), mask, one_of(0.5, 0.9, 1.0), one_of(0.0, 0.8, 1.0)),
    {
        "These are the TD errors alone. Each advantage also takes in the next.": ("gamma * lam", "0"),
        "Each step back multiplies by γ, too.": ("gamma * lam", "lam"),
        "Each step back multiplies by λ, too.": ("gamma * lam", "gamma"),
        "In the TD error, the next state's value is multiplied by γ.": ("gamma * next_value", "next_value"),
        "This bootstraps after the last action, where V is 0.": ("* next_value", "* values[:, t + 1]"),
        "The padding's values leak in. After the last action, V is 0.": ("values[:, t] * mask[:, t]", "values[:, t]"),
        "The returns add V after each action. Add V before it.": ("values[:, :-1]", "values[:, 1:]"),
        "The returns must be 0 where the mask is false.": (":-1]) * mask", ":-1])"),
    },
    "Loop over time from the end. Carry the next value and the next advantage, and zero both where the mask is false.",
)


def _collect_probes(attempt: Function) -> None:
    networks = network, reference = probes.two_networks(has_critic=True)
    settings = PPOSettings(batch_size=48, kl_coef=0.3, gamma=0.9, lam=0.5)
    with probe("a `batch_size` of 48, with prompts and padding, a KL coefficient of 0.3, γ = 0.9 and λ = 0.5"):
        batch = probes.collected(attempt, networks, probes.by_prompt_and_length, settings, "returns")
        tokens, mask = batch["tokens"], batch["mask"]
        scores = probes.by_prompt_and_length(tokens, mask)
        rewards = token_rewards(scores, network.log_probs(tokens), reference.log_probs(tokens), mask, 0.3)
        raw, returns = gae(rewards, network(tokens)[1].detach(), mask, 0.9, 0.5)
        message = "The returns are wrong. Are `token_rewards` and `gae` given the right arguments, in the right order?"
        expect(batch["returns"][mask], returns[mask], message)
        known = {
            "The advantages are not whitened.": raw[mask],
            "The whitening counts the prompt and the padding.": ((raw - raw.mean()) / raw.std())[mask],
        }
        wanted = (raw[mask] - raw[mask].mean()) / raw[mask].std()
        message = "The advantages are not GAE's, whitened over all the actions."
        expect(batch["advantages"][mask], wanted, message, known, tolerance=0.03)  # for either kind of deviation
    with probe("scores and values of 0, and a policy that equals the reference, so that every advantage is 0"):
        same = [probes.Bigrams(network.logits.detach(), torch.zeros(5))] * 2
        probes.collected(attempt, same, lambda tokens, _: torch.zeros(len(tokens)), settings, "returns")


COLLECT = Procedure(collect, _collect_probes, "Call your four functions in a row. Whiten by `advantages[mask]`.")


def _loss_case(mask: Mask) -> tuple[object, ...]:
    settings = PPOSettings(clip=one_of(0.1, 0.3), value_coef=between(0.1, 1))
    return probes.Bigrams(torch.randn(2, 2) / 2, torch.randn(2)), probes.random_batch(mask, "returns"), settings


_VALUE_MISTAKES = {
    "V is one position late. `values[:, t]` is V before action t.": ("values[:, :-1]", "values[:, 1:]"),
    "`value_coef` is missing.": ("settings.value_coef * ", ""),
    "The squared error has no factor of ½ here.": ("* value_loss", "* value_loss / 2"),
}
LOSS = formula(ppo_loss, _loss_case, probes.CLIPPING_MISTAKES | _VALUE_MISTAKES, probes.LOSS_HINT)

_TEN, _MANY = PPOSettings(batch_size=10), PPOSettings(batch_size=64)
TRAIN = Procedure(train, partial(probes.loop_probes, ten=_TEN, many=_MANY, has_critic=True), probes.LOOP_HINT, _exam)
