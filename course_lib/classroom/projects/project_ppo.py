"""The PPO project: its settings, and the checks of its stages."""

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.checker import Function, between, one_of
from course_lib.classroom.projects import ppo_solution as solution
from course_lib.classroom.projects.given import ActorWithCritic, Batch, Mask, TokenIds, walk_task
from course_lib.classroom.projects.grading import EXAM_GRAPH, ProjectConfig, exact_score, passed, policy_of, profiles
from course_lib.classroom.projects.online_checks import (
    clipping_probes,
    collected,
    loop_probes,
    prompted_task,
    random_batch,
    two_networks,
)
from course_lib.classroom.projects.ppo_solution import PPOSettings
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
    random_mask,
    require,
    two,
)
from course_lib.classroom.projects.sampling_checks import LOG_PROBS as LOG_PROBS
from course_lib.classroom.projects.sampling_checks import ROLLOUT as ROLLOUT
from course_lib.core.errors import WorkbookError
from course_lib.tasks.walks import random_walker, solver
from course_lib.tasks.walks.graph import Graph
from course_lib.tasks.walks.solver import Policy


@dataclass(frozen=True)
class PPOProject(ProjectConfig):
    walks: PPOSettings = PPOSettings()
    text: PPOSettings = PPOSettings()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.walks.gamma < 1 or self.walks.kl_coef < 0.1:
            raise WorkbookError("The solver needs a walks.gamma of 1, and a walks.kl_coef of 0.1 or more.")


PROFILES = profiles(
    PPOProject(),
    smoke={"walks.steps": 2, "text.steps": 2, "text.batch_size": 4},
    full={"text.steps": 40, "text.batch_size": 64},
)


def optimum(graph: Graph, settings: PPOSettings) -> Policy:
    """The policy of highest E[return] − kl_coef · KL from the random walker."""
    return solver.regularised_optimum(graph.states, solver.uniform_policy(graph.states), settings.kl_coef)[0]


def _reward_probes(attempt: Function) -> None:
    def rewards(score: float, log_ratios: list[float], mask: list[bool]) -> Tensor:
        return called(attempt, [score], torch.tensor([log_ratios]) - 3, [[-3.0] * 3], [mask], 0.5)

    same = [0.0] * 3
    with probe("a score of 4, three actions, and a policy that equals the reference"):
        known = {"The score is paid on every action, so a longer episode would earn more.": [[4.0] * 3]}
        expect(rewards(4.0, same, [T, T, T]), [[0, 0, 4]], "The score belongs on the last action alone.", known)
    with probe("a padded batch: two actions, and then padding"):
        expect(rewards(4.0, same, [T, T, F]), [[0, 4, 0]], "The last action is not always in the last column.")
    with probe("a prompt, and then two actions"):
        expect(rewards(4.0, same, [F, T, T]), [[0, 0, 4]], "The actions do not start in column 0 if there is a prompt.")
    with probe("a score of 0, log π − log π_ref of 2, −1 and 1, and a KL coefficient of 0.5"):
        known = {
            "This pays the policy for straying. Subtract the penalty.": [[1, -0.5, 0.5]],
            "The KL coefficient is missing.": [[-2, 1, -1]],
            "Keep the log-ratio's sign. Only its mean is a KL, and a single one may be negative.": [[-1, -0.5, -0.5]],
            "The score replaces the last action's penalty. It should be added to it.": [[-1, 0.5, 0]],
        }
        got = rewards(0.0, [2, -1, 1], [T, T, T])
        expect(got, [[-1, 0.5, -0.5]], "Each action pays the coefficient times its own log-ratio.", known)
    with probe("a prompt, one action and padding, with a log-ratio of 2 at each"):
        expect(rewards(0.0, [2, 2, 2], [F, T, F]), [[0, -1, 0]], "The prompt or the padding is charged. Mask them.")
    agrees_at_random(
        attempt, solution.token_rewards, lambda: (torch.randn(4), *-torch.rand(2, 4, 6), random_mask(), between(0, 2))
    )


TOKEN_REWARDS = ProjectStage(
    solution.token_rewards,
    _reward_probes,
    "At the last action the mask is true, and its running sum has reached its total.",
)


def _gae_probes(attempt: Function) -> None:
    def both(
        rewards: list[float], values: list[float], mask: list[bool], gamma: float = 1.0, lam: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        tensors = (torch.tensor([row], dtype=torch.float32) for row in (rewards, values))
        return two(called(attempt, *tensors, [mask], gamma, lam), "the advantages, and the returns")

    zeros, whole = [0.0] * 4, [T, T, T]
    with probe("a constant reward of 1, values of 0, and γ = λ = 1"):
        known = {
            "These are the TD errors alone. Each advantage also takes in the one after it.": [[1, 1, 1]],
            "This sums forward in time. Work back from the last action.": [[1, 2, 3]],
        }
        expect(both([1, 1, 1], zeros, whole)[0], [[3, 2, 1]], "Each advantage should be the reward to come.", known)
    with probe("a reward two steps late, values of 0, γ = 0.5 and λ = 1"):
        expect(both([0, 0, 4], zeros, whole, gamma=0.5)[0], [[1, 2, 4]], "Each step back multiplies by γ, too.")
    with probe("a reward two steps late, values of 0, γ = 1 and λ = 0.5"):
        expect(both([0, 0, 4], zeros, whole, lam=0.5)[0], [[1, 2, 4]], "Each step back multiplies by λ, too.")
    with probe(
        "a constant reward of 1, and the exact values 3, 2, 1 and 0, so that no action does better than expected"
    ):
        message = "The values are off by one position, or have the wrong sign. `values[:, t]` is V before action t."
        known = {"These are the returns. Is V subtracted, and do the advantages come first?": [[3, 2, 1]]}
        expect(both([1, 1, 1], [3, 2, 1, 0], whole, lam=0.5)[0], [[0, 0, 0]], message, known)
    with probe("no rewards, values of 0, 2, 0 and 0, γ = 0.5 and λ = 0"):
        got = both([0, 0, 0], [0, 2, 0, 0], whole, gamma=0.5, lam=0)[0]
        expect(got, [[1, -2, 0]], "In the TD error, the next state's value is multiplied by γ.")
    with probe("exact values, but rubbish for the state after the last action"):
        got = both([1, 1, 1], [3, 2, 1, 9], whole)[0]
        expect(got, [[0, 0, 0]], "This bootstraps from the state after the last action. Nothing follows it: V is 0.")
    with probe("a padded batch: two actions with exact values, and rubbish values in the padding"):
        got = both([1, 1, 0], [2, 1, 9, 9], [T, T, F])[0]
        expect(got, [[0, 0, 0]], "The padding's values leak in. After an episode's last action, V and A are both 0.")
    with probe("a prompt, and then two actions with a reward of 1 each"):
        got = both([0, 1, 1], zeros, [F, T, T])[0]
        expect(got, [[0, 2, 1]], "There are advantages on the prompt, whose tokens the policy did not choose.")
    with probe("a prompt and two actions, with wrong values, and γ = λ = 1"):
        message = "The returns are the advantages plus V before each action, and 0 where the mask is false."
        expect(both([0, 1, 1], [7, 5, 3, 9], [F, T, T])[1], [[0, 2, 1]], message)

    def case() -> tuple[object, ...]:
        mask = random_mask()
        return torch.randn(mask.shape) * mask, torch.randn(4, 7), mask, between(0.5, 1), between(0, 1)

    agrees_at_random(attempt, solution.gae, case)


GAE = ProjectStage(
    solution.gae,
    _gae_probes,
    "Loop over time from the end. Carry the next value and the next advantage, and zero both where the mask is false.",
)


def _collect_probes(attempt: Function) -> None:
    def by_length(tokens: TokenIds, mask: Mask) -> Tensor:
        return mask.sum(1).float()

    networks = network, reference = two_networks(has_critic=True)
    for description, changes, message in (
        ("no KL penalty, and γ = λ = 1", {}, "Here each should be its episode's score. Do not whiten them."),
        ("a KL penalty", {"kl_coef": 0.3}, "Check the arguments of `token_rewards`, and their order."),
        (
            "γ = 0.9 and λ = 0.5",
            {"gamma": 0.9, "lam": 0.5},
            "Give GAE the network's values, and γ and λ in that order.",
        ),
    ):
        with probe(f"48 episodes with prompts and padding, with {description}"):
            settings = PPOSettings(batch_size=48, kl_coef=0, lam=1).updated(changes)
            batch = collected(attempt, networks, prompted_task(by_length), settings, "returns")
            tokens, mask = batch["tokens"], batch["mask"]
            require(len(tokens) == 48, f"The batch has {len(tokens)} episodes. It should have `settings.batch_size`.")
            log_probs = network.log_probs(tokens), reference.log_probs(tokens)
            rewards = solution.token_rewards(by_length(tokens, mask), *log_probs, mask, settings.kl_coef)
            raw, returns = solution.gae(rewards, network(tokens)[1].detach(), mask, settings.gamma, settings.lam)
            expect(batch["returns"][mask], returns[mask], f"The returns are wrong. {message}")
            known = {
                "The advantages are not whitened.": raw[mask],
                "The whitening counts the prompt and the padding.": ((raw - raw.mean()) / raw.std())[mask],
            }
            wanted, message = (
                (raw[mask] - raw[mask].mean()) / raw[mask].std(),
                "The advantages are wrong. Give GAE the network's values, and whiten over all actions by mean and std.",
            )
            expect(batch["advantages"][mask], wanted, message, known, tolerance=0.03)
    with probe("a constant reward of 0 and values of 0, so that every advantage is 0"):
        for weights in (network.values, reference.values):
            torch.nn.init.zeros_(weights)  # type: ignore[arg-type]
        task = prompted_task(lambda tokens, _: torch.zeros(len(tokens)))
        collected(attempt, networks, task, PPOSettings(batch_size=48, kl_coef=0), "returns")


COLLECT = ProjectStage(
    solution.collect,
    _collect_probes,
    "It is your four functions in a row, under torch.no_grad(). `advantages[mask]` is a flat list of the actions' own.",
)


def _loss_probes(attempt: Function) -> None:
    def clipped_term(logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        network = FixedOutputs(logits, torch.zeros(batch["tokens"].shape))
        return attempt(network, batch | {"returns": torch.zeros(batch["mask"].shape)}, PPOSettings()), network.outputs[
            0
        ]

    def value_term(values: list[float], returns: list[float], mask: list[bool]) -> tuple[Tensor, Tensor]:
        network, zeros = FixedOutputs(torch.zeros(1, 3, 2), [values]), torch.zeros(1, 2)
        batch = as_tensors(
            tokens=[[0] * 3], mask=[mask], old_log_probs=zeros - 0.7, advantages=zeros, returns=[returns]
        )
        return attempt(network, batch, PPOSettings(value_coef=0.25)), network.outputs[1]

    clipping_probes(clipped_term)
    with probe("advantages of 0, values that are all 1, returns of 5, and a `value_coef` of 0.25"):
        got, values = value_term([1, 1, 1], [5.0, 5.0], [T, T])
        known = {"The value loss is missing.": 0.0, "`value_coef` is missing.": 16.0}
        expect(got, 4.0, "The value loss is the mean squared error times `value_coef`, with no factor of ½.", known)
        require(gradients(got, values)[0].any(), "No gradient reaches the values, so the critic could never learn.")
    with probe("advantages of 0, and values that equal the returns"):
        got, _ = value_term([2, 1, 9], [2.0, 1.0], [T, T])
        expect(got, 0.0, "The values are off by one position. `values[:, t]` is V before action t.")
    with probe("a prompt with a rubbish value, and one action with the right value"):
        expect(value_term([9, 1, 9], [0.0, 1.0], [F, T])[0], 0.0, "The value loss counts the prompt. Mask it.")

    def case() -> tuple[object, ...]:
        settings = PPOSettings(clip=one_of(0.1, 0.3), value_coef=between(0.1, 1))
        return FixedOutputs(torch.randn(4, 7, 4), torch.randn(4, 7)), random_batch("returns"), settings

    agrees_at_random(attempt, solution.ppo_loss, case)


LOSS = ProjectStage(
    solution.ppo_loss,
    _loss_probes,
    "Work out both terms at every position, add them, and end with `[mask].mean()`.",
)


def _train_probes(attempt: Function) -> str:
    loop_probes(attempt, PPOSettings(batch_size=64), has_critic=True)
    settings, task = PPOSettings(), walk_task(EXAM_GRAPH)
    network = ActorWithCritic(random_walker(EXAM_GRAPH).requires_grad_(), task)
    attempt(network, torch.optim.Adam(network.parameters(), settings.lr), task, settings)
    return passed(exact_score(EXAM_GRAPH, policy_of(network.next_logits, EXAM_GRAPH), optimum(EXAM_GRAPH, settings)))


TRAIN = ProjectStage(
    solution.train,
    _train_probes,
    "Three loops, one inside the other: steps, epochs, minibatches. `torch.randperm(n).split(size)` gives the rows of "
    "each minibatch.",
)
