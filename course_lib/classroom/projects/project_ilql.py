"""The ILQL project: its settings, and the checks of its stages."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from course_lib.classroom.checker import Function, between, one_of
from course_lib.classroom.projects import ilql_solution as solution
from course_lib.classroom.projects.given import Actor, Batch, QCritic, TokenIds, as_batch
from course_lib.classroom.projects.grading import EXAM_GRAPH, ProjectConfig, exact_score, passed, policy_of, profiles
from course_lib.classroom.projects.ilql_solution import ILQLSettings
from course_lib.classroom.projects.probes import (
    F,
    FixedOutputs,
    ProjectStage,
    T,
    WatchedSGD,
    agrees_at_random,
    as_tensors,
    called,
    expect,
    gradients,
    probe,
    random_mask,
    require,
)
from course_lib.classroom.projects.sampling_checks import ROLLOUT as ROLLOUT
from course_lib.tasks.walks import random_walker, solver
from course_lib.tasks.walks.graph import Graph
from course_lib.tasks.walks.solver import Policy


@dataclass(frozen=True)
class ILQLProject(ProjectConfig):
    walks: ILQLSettings = ILQLSettings()
    text: ILQLSettings = ILQLSettings(batch_size=32)


PROFILES = profiles(
    ILQLProject(),
    smoke={part: {"n_episodes": 16, "steps": 4} for part in ("walks", "text")},
    full={"text.n_episodes": 4096, "text.steps": 2400},
)


def exact_values(graph: Graph, settings: ILQLSettings) -> solver.Values:
    return solver.expectile_values(graph.states, solver.uniform_policy(graph.states), settings.tau, settings.gamma)


def optimum(graph: Graph, settings: ILQLSettings) -> Policy:
    """The random walker, steered by the exact Q."""
    return (solver.uniform_policy(graph.states).log() + settings.beta * exact_values(graph, settings).q).softmax(1)


def _batch_probes(attempt: Function) -> None:
    def first_rows(n_episodes: int, size: int, count: int) -> list[list[int]]:
        ids = torch.arange(n_episodes)[:, None]
        data = {"tokens": ids.repeat(1, 3), "mask": (ids % 2 == 0).repeat(1, 2), "rewards": ids.repeat(1, 2) / 2}
        stream = attempt({name: value.clone() for name, value in data.items()}, size)
        require(isinstance(stream, Iterator), "This should be a generator: `yield` each batch.")
        batches = list(islice(stream, count))
        require(len(batches) == count, "The batches run out. After a pass through the data, start another.")
        for batch in batches:
            require(isinstance(batch, dict) and batch.keys() == data.keys(), "A batch is a dict with the data's keys.")
            require(batch["tokens"].ndim == 2, "A batch's tensors keep their axes: [batch, time].")
            is_aligned = all(torch.equal(batch[name], data[name][batch["tokens"][:, 0]]) for name in data)
            require(is_aligned, "A batch's tokens, mask and rewards are of different episodes. Give all the same rows.")
        return [batch["tokens"][:, 0].tolist() for batch in batches]

    with probe("24 episodes, in batches of 6, for two passes"):
        rows = first_rows(24, 6, 8)
        sizes = [len(some) for some in rows]
        require(set(sizes) == {6}, f"Each batch should have 6 episodes, and these have {sizes}.")
        first, second = ([row for some in half for row in some] for half in (rows[:4], rows[4:]))
        require(sorted(first) == sorted(second) == list(range(24)), "A pass should use every episode exactly once.")
        require(any(max(some) - min(some) > 5 for some in rows[:4]), "The episodes are not shuffled.")
        require(first != second, "Every pass has the same order. Shuffle anew for each.")
    with probe("7 episodes, in batches of 3"):
        sizes = [len(some) for some in first_rows(7, 3, 6)]
        require(sizes == [3, 3, 1] * 2, f"Each pass should end with a smaller batch, and the sizes are {sizes}.")


BATCHES = ProjectStage(
    solution.batches,
    _batch_probes,
    "`torch.randperm(n).split(batch_size)` gives the rows of each batch of one pass. Put `while True` round it.",
)


def _target_probes(attempt: Function) -> None:
    def targets(rewards: list[float], v: list[float], mask: list[bool], gamma: float = 1.0) -> Tensor:
        values = torch.tensor([v], dtype=torch.float32, requires_grad=True)
        return called(attempt, torch.tensor([rewards], dtype=torch.float32), values, [mask], gamma)

    whole = [T, T, T]
    with probe("a constant reward of 1, and values of 0"):
        known = {"These are Monte Carlo returns. A target takes one reward, and then bootstraps from V.": [[3, 2, 1]]}
        expect(targets([1, 1, 1], [0, 0, 0, 0], whole), [[1, 1, 1]], "Each target starts with its own reward.", known)
    with probe("no rewards, and values of 5, 4, 2 and 0"):
        message = "The values are missing, or off by one position. The target of action t takes `v[:, t + 1]`."
        expect(targets([0, 0, 0], [5, 4, 2, 0], whole), [[4, 2, 0]], message)
    with probe("a constant reward of 1, values of 5, 4, 2 and 0, and γ = 0.5"):
        expect(targets([1, 1, 1], [5, 4, 2, 0], whole, 0.5), [[3, 2, 1]], "γ multiplies V, and only V.")
    with probe("rubbish for the value of the state after the last action"):
        got = targets([0, 0, 1], [0, 0, 0, 9], whole)
        expect(got, [[0, 0, 1]], "This bootstraps from the state after the last action. Nothing follows it: V is 0.")
    with probe("a padded batch: two actions, and rubbish values in the padding"):
        got = targets([0, 1, 0], [0, 0, 9, 9], [T, T, F])
        expect(got, [[0, 1, 0]], "The padding's values leak in. An episode's last action may be in any column.")
    with probe("a prompt, and then two actions"):
        got = targets([0, 0, 1], [5, 4, 2, 0], [F, T, T])
        expect(got, [[0, 2, 1]], "The actions do not start in column 0 if there is a prompt, whose own target is 0.")
        require(not got.requires_grad, "There is no stop-gradient, so the Q loss would drag V toward Q. Detach v.")

    def case() -> tuple[object, ...]:
        mask = random_mask()
        return torch.randn(mask.shape) * mask, torch.randn(4, 7, requires_grad=True), mask, between(0.5, 1)

    agrees_at_random(attempt, solution.q_targets, case)


Q_TARGETS = ProjectStage(
    solution.q_targets,
    _target_probes,
    "The episode goes on after action t if `mask[:, t + 1]` is true. After the last column it never does.",
)


def _expectile_probes(attempt: Function) -> None:
    def loss(gaps: list[list[float]], mask: list[list[bool]]) -> Tensor:
        return called(attempt, torch.tensor(gaps) + 1, torch.ones(len(gaps), len(gaps[0])), mask, 0.75)

    with probe("one action whose Q is 2 above V, and τ = 0.75"):
        known = {
            "The weights are swapped, so V would learn the worst actions. τ goes with a Q above V.": 1.0,
            "This is the plain squared error, so V would learn the mean. Weigh it by τ or 1 − τ.": 4.0,
            "Without the square this gives a quantile, and not an expectile.": 1.5,
        }
        expect(loss([[2.0]], [[T]]), 3.0, "It should be τ times the squared gap, as one number.", known)
    with probe("one action whose Q is 2 below V, and τ = 0.75"):
        expect(loss([[-2.0]], [[T]]), 1.0, "A Q below V has the weight 1 − τ.")
    with probe("a prompt, one action whose Q is 2 above V, and padding"):
        known = {"The prompt and the padding add nothing to your sum, but they are still in your count.": 1.0}
        expect(loss([[9.0, 2.0, 9.0]], [[F, T, F]]), 3.0, "The prompt or the padding is counted. Mask them.", known)
    with probe("an episode of three actions with no gap, and one of one action with a gap of 4"):
        known = {
            "This averages within each episode first. Weigh every action of the batch alike.": 6.0,
            "This sums over the actions. Take their mean.": 12.0,
        }
        got = loss([[0.0] * 3, [4.0, 0.0, 0.0]], [[T, T, T], [T, F, F]])
        expect(got, 3.0, "Take the mean over all the actions of the batch.", known)
    with probe("a Q and a V that both take gradients"):
        q, v = torch.ones(1, 1, requires_grad=True), torch.zeros(1, 1, requires_grad=True)
        of_q, of_v = gradients(called(attempt, q, v, [[T]], 0.75), q, v)
        require(of_v.any(), "No gradient reaches V, which is what this loss should train.")
        require(not of_q.any(), "There is no stop-gradient, so this loss would pull Q toward V. Detach q.")
    agrees_at_random(
        attempt,
        solution.expectile_loss,
        lambda: (*(torch.randn(4, 6, requires_grad=True) for _ in range(2)), random_mask(), between(0.5, 0.95)),
    )


EXPECTILE_LOSS = ProjectStage(
    solution.expectile_loss,
    _expectile_probes,
    "torch.where(gap > 0, tau, 1 - tau) gives each action its weight. End with `[mask].mean()`.",
)


def _loss_probes(attempt: Function) -> None:
    def loss(q: list[float], v: list[float], target_q: list[float], mask: list[bool]) -> tuple[Tensor, list[Tensor]]:
        critic, target = FixedOutputs([q], [v]), FixedOutputs([target_q], [[7.0] * 3])
        batch = as_tensors(tokens=[[0] * 3], mask=[mask], rewards=[[0.0, 1.0]])
        got = attempt(critic, target, batch, ILQLSettings(tau=0.75))
        require(isinstance(got, Tensor) and got.ndim == 0, "Return the loss as one number: a tensor with no axes.")
        return got, gradients(got, *critic.parameters())

    with probe(
        "a reward of 1 one step late, a critic whose Q and V are exact, and a target network whose V is rubbish"
    ):
        known = {"The values are off by one position. The V loss takes V before each action, `v[:, :-1]`.": 8.0}
        message = "The loss should be 0. Both terms use the critic's V. Of the target network, only Q is used."
        expect(loss([1, 1], [1, 1, 9], [1, 1], [T, T])[0], 0.0, message, known)
    with probe("two actions with exact values, except that the critic's Q is 2 too high for both"):
        got, (of_q, of_v) = loss([3, 3], [1, 1, 9], [1, 1], [T, T])
        known = {
            "The Q loss is summed over the actions. Take its mean.": 8.0,
            "The Q loss is missing, or it is of the target network's Q.": 0.0,
            "The V loss is of the critic's Q. It should be of the target network's.": 7.0,
        }
        expect(got, 4.0, "The Q loss is the mean squared error, with no factor of ½.", known)
        require(of_q.any(), "No gradient reaches Q.")
        require(not of_v.any(), "There is no stop-gradient on the targets, so the Q loss moves V.")
    with probe("two actions with exact values, except that the target network's Q is 2 too high, and τ = 0.75"):
        got, (_, of_v) = loss([1, 1], [1, 1, 9], [3, 3], [T, T])
        known = {"The V loss is missing.": 0.0, "The expectile loss is given V and Q the wrong way round.": 1.0}
        expect(got, 3.0, "Add your expectile loss, with `settings.tau`.", known)
        require(of_v.any(), "No gradient reaches V.")
    with probe("a prompt with rubbish values, and one action with exact ones"):
        expect(loss([9, 1], [5, 1, 9], [9, 1], [F, T])[0], 0.0, "The prompt is counted. Mask both terms.")
    with probe("a prompt, and one action whose Q is 2 too high"):
        expect(loss([0, 3], [0, 1, 9], [0, 1], [F, T])[0], 4.0, "Take the mean over the actions only.")

    def case() -> tuple[object, ...]:
        critic, target = (FixedOutputs(torch.randn(4, 6), torch.randn(4, 7)) for _ in range(2))
        batch = {"tokens": torch.zeros(4, 7, dtype=torch.long), "mask": (mask := random_mask())}
        settings = ILQLSettings(gamma=between(0.5, 1), tau=between(0.5, 0.95))
        return critic, target, batch | {"rewards": torch.randn(4, 6) * mask}, settings

    agrees_at_random(attempt, solution.ilql_loss, case)


LOSS = ProjectStage(
    solution.ilql_loss,
    _loss_probes,
    "The Q loss needs the critic's q and v. The V loss needs the target network's q, and the critic's v.",
)


def _update_probes(attempt: Function) -> None:
    for alpha in (0.25, 0.1):
        with probe(f"a target whose two weights are 2, a critic whose two weights are 10, and α = {alpha}"):
            target, critic = FixedOutputs([2.0], [2.0]), FixedOutputs([10.0], [10.0])
            attempt(target, critic, alpha)
            expect(torch.cat(list(critic.parameters())), [10, 10], "This changes the critic. Only the target moves.")
            moved = 2 + 8 * alpha
            known = {
                "The target has not moved. Change its weights in place: a new tensor under an old name is lost.": [
                    2,
                    2,
                ],
                "This copies the critic, so the target does not lag at all.": [10, 10],
                "α and 1 − α are swapped. α is the share of the critic.": [10 - 8 * alpha] * 2,
                "Only some of the target's weights move.": [moved, 2],
            }
            message = "Each weight should become (1 − α) times itself, plus α times the critic's."
            expect(torch.cat(list(target.parameters())), [moved] * 2, message, known)


UPDATE_TARGET = ProjectStage(
    solution.update_target,
    _update_probes,
    "zip the two networks' parameters(), and change the target's in place, under torch.no_grad().",
)


def _steering_probes(attempt: Function) -> None:
    def chances(*arguments: Any) -> Tensor:
        logits = called(attempt, *arguments)
        require(isinstance(logits, Tensor), "Return a tensor of logits.")
        return logits.softmax(-1)

    model = torch.tensor([[0.5, 0.3, 0.2]])
    with probe("β = 0, three tokens with the probabilities 0.5, 0.3 and 0.2, and a top_k of 3"):
        known = {"These are probabilities. Work with the logits, and return logits.": model.softmax(1)}
        expect(chances(model.log(), [[0.0, 1.0, 2.0]], 0.0, 3), model, "With β = 0 nothing should change.", known)
    with probe("two equally likely tokens whose Qs are 0 and 1, and β = 2"):
        steered = {beta: torch.tensor([[0.0, beta]]).softmax(1) for beta in (2, -2, 1, 0.5)}
        known = {
            "This steers toward low reward.": steered[-2],
            "β is missing.": steered[1],
            "This divides by β. Multiply.": steered[0.5],
        }
        expect(chances([[0.0, 0.0]], [[0.0, 1.0]], 2.0, 2), steered[2], "Add β times Q to the logits.", known)
    with probe("β = 0, three tokens with the probabilities 0.5, 0.3 and 0.2, and a top_k of 2"):
        got = chances(model.log(), [[0.0] * 3], 0.0, 2)
        expect(got, [[0.625, 0.375, 0]], "Exactly the top k tokens are kept. The others need a logit of −∞.")
    with probe("a top_k of 2, and a wildly high Q for the least likely token"):
        got = chances(model.log(), [[0.0, 0.0, 50.0]], 1.0, 2)
        expect(got, [[0.625, 0.375, 0]], "Choose the top k by the language model's own logits, before steering.")
    agrees_at_random(
        chances,
        lambda *arguments: solution.steered_logits(*arguments).softmax(1),
        lambda: (3 * torch.randn(4, 6), torch.randn(4, 6), between(-2, 3), one_of(1, 2, 4)),
    )


STEERED_LOGITS = ProjectStage(
    solution.steered_logits,
    _steering_probes,
    "`logits.topk(top_k).values[:, -1:]` is each row's lowest logit to keep. masked_fill can put −∞ below it.",
)


class _ByPosition(nn.Module):
    """A critic for episodes of two actions, with one Q and one V for each position."""

    def __init__(self) -> None:
        super().__init__()
        self.q, self.v = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(3))
        self.trained_on: list[list[int]] = []

    def forward(self, tokens: TokenIds) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled():
            self.trained_on.append(tokens[:, 0].tolist())
        return self.q.repeat(len(tokens), 1), self.v.repeat(len(tokens), 1)


def _train_probes(attempt: Function) -> str:
    def trained(lr: float, **changes: Any) -> tuple[_ByPosition, WatchedSGD]:
        critic, tokens = _ByPosition(), torch.arange(12)[:, None].repeat(1, 3)
        data: Batch = as_tensors(tokens=tokens, mask=[[T, T]] * 12, rewards=[[0.0, 1.0]] * 12)
        optimizer = WatchedSGD(critic, lr)
        attempt(critic, optimizer, data, ILQLSettings(batch_size=4).updated(changes))
        return critic, optimizer

    with probe("seven steps on 12 equal episodes, in batches of 4, at a learning rate of 0"):
        critic, optimizer = trained(0.0, steps=7)
        count = len(optimizer.seen)
        require(count == 7, f"The optimiser that you are given makes {count} updates. It should make one in each step.")
        optimizer.require_fresh_gradients()
        passes = critic.trained_on
        require({len(rows) for rows in passes} == {4}, "Each update should read a batch of `settings.batch_size`.")
        is_one_pass = sorted(row for rows in passes[:3] for row in rows) == list(range(12))
        require(is_one_pass, "Three steps should see all 12 episodes. Make the generator once, before the loop.")
    with probe("a reward of 1 one step late, and α = 0, so that the target network should never move"):
        critic, _ = trained(0.5, steps=60, alpha=0)
        message = "V moves, so the target does not lag. Make it a deep copy, once, and update it with `settings.alpha`."
        expect(critic.v[:2], [0, 0], message)
    with probe("a reward of 1 one step late, and α = 0.5, so that both actions are worth 1"):
        critic, _ = trained(0.5, steps=100, alpha=0.5)
        known = {"The reward never reaches the first action. Update the target network in every step.": [0, 1]}
        expect(critic.q, [1, 1], "Q does not settle. Is it the target that is moved toward the critic?", known, 0.05)

    settings, walker = ILQLSettings(), random_walker(EXAM_GRAPH)
    walks, behaviour = EXAM_GRAPH.random_walks(settings.n_episodes), Actor(walker)
    network = QCritic(walker, walks, "dense")
    attempt(network, torch.optim.Adam(network.parameters(), settings.lr), as_batch(walks), settings)
    policy = policy_of(
        lambda tokens: behaviour.next_logits(tokens) + settings.beta * network.next_q(tokens), EXAM_GRAPH
    )
    return passed(exact_score(EXAM_GRAPH, policy, optimum(EXAM_GRAPH, settings)))


TRAIN = ProjectStage(
    solution.train,
    _train_probes,
    "copy.deepcopy makes the target network. `itertools.islice(generator, n)` takes the first n batches.",
)
