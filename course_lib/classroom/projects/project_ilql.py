"""The ILQL project: its settings, and the checks of its stages."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from course_lib.classroom.checker import Function, one_of
from course_lib.classroom.parameters import Profiles
from course_lib.classroom.projects import ilql_solution as solution
from course_lib.classroom.projects import probes
from course_lib.classroom.projects.given import Actor, Mask, QCritic, TokenIds, as_batch
from course_lib.classroom.projects.grading import ProjectConfig, exact_score, policy_of
from course_lib.classroom.projects.ilql_solution import ILQLSettings
from course_lib.classroom.projects.probes import ROLLOUT as ROLLOUT
from course_lib.classroom.projects.probes import Procedure, expect, formula, numbers, probe, require
from course_lib.tasks.walks import random_walker, solver
from course_lib.tasks.walks.graph import Graph


@dataclass(frozen=True)
class ILQLProject(ProjectConfig):
    walks: ILQLSettings = ILQLSettings()
    text: ILQLSettings = ILQLSettings(batch_size=32)


PROFILES = Profiles(
    ILQLProject(),
    smoke={"max_new_tokens": 3, "n_samples": 4} | {part: {"n_episodes": 16, "steps": 4} for part in ("walks", "text")},
    full={"max_new_tokens": 20, "n_samples": 512, "text.n_episodes": 4096, "text.steps": 2400},
    parameters=("model", "reward_model"),
)


def exact_values(graph: Graph, settings: ILQLSettings) -> solver.Values:
    return solver.expectile_values(graph.states, solver.uniform_policy(graph.states), settings.tau, settings.gamma)


def optimum(graph: Graph, settings: ILQLSettings) -> solver.Policy:
    """Return the random walker, steered by the exact Q."""
    return (solver.uniform_policy(graph.states).log() + settings.beta * exact_values(graph, settings).q).softmax(1)


def _exam(loop: Function, graph: Graph) -> float:
    settings, walker = ILQLSettings(), random_walker(graph)
    walks, behaviour = graph.random_walks(settings.n_episodes), Actor(walker)
    critic = QCritic(walker, walks, "dense")
    loop(critic, torch.optim.Adam(critic.parameters(), settings.lr), as_batch(walks), settings)
    policy = policy_of(lambda tokens: behaviour.next_logits(tokens) + settings.beta * critic.next_q(tokens), graph)
    return exact_score(graph, policy, optimum(graph, settings))


class _Table(nn.Module):
    """A critic with a Q and a V for each token. Q is of the action that follows it."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.q, self.v = (nn.Parameter(row.float().clone()) for row in table)

    def forward(self, tokens: TokenIds) -> tuple[Tensor, Tensor]:
        return self.q[tokens[:, :-1]], self.v[tokens]

    def extra_repr(self) -> str:
        return f"q after each token: {self.q.tolist()}, v: {self.v.tolist()}"


def _batch_probes(attempt: Function) -> None:
    with probe("18 episodes, in batches of 5, for two passes"):
        ids = torch.arange(18)[:, None]
        data = {"tokens": ids.repeat(1, 3), "mask": (ids % 2 == 0).repeat(1, 2), "rewards": ids.repeat(1, 2) / 2}
        stream = attempt({name: value.clone() for name, value in data.items()}, 5)
        require(isinstance(stream, Iterable) and not isinstance(stream, dict), "Write a generator: `yield` each batch.")
        rows = []
        for batch in islice(stream, 8):
            require(isinstance(batch, dict) and batch.keys() == data.keys(), "A batch is a dict with the data's keys.")
            require(batch["tokens"].ndim == 2, "A batch's tensors keep their axes: [batch, time].")
            rows.append(batch["tokens"][:, 0].tolist())
            is_aligned = all(torch.equal(batch[name], data[name][rows[-1]]) for name in data)
            require(is_aligned, "A batch's tokens, mask and rewards are of different episodes. Give all the same rows.")
        require(len(rows) == 8, "The batches run out. After a pass through the data, start another.")
        sizes = [len(some) for some in rows]
        require(sizes == [5, 5, 5, 3] * 2, f"The sizes are {sizes}. A pass should have three of 5, and then one of 3.")
        first, second = ([row for some in half for row in some] for half in (rows[:4], rows[4:]))
        require(sorted(first) == sorted(second) == list(range(18)), "A pass should use every episode exactly once.")
        require(any(max(some) - min(some) > 4 for some in rows[:4]), "The episodes are not shuffled.")
        require(first != second, "Every pass has the same order. Shuffle anew for each.")


BATCHES = Procedure(solution.batches, _batch_probes, "Put `while True` round `torch.randperm(n).split(batch_size)`.")

Q_TARGETS = formula(
    solution.q_targets,
    lambda mask: (numbers(mask) * mask, numbers(mask, 1).requires_grad_(), mask, one_of(0.5, 0.9, 1.0)),
    {
        "V is one position early. The target of action t takes `v[:, t + 1]`.": ("v[:, 1:]", "v[:, :-1]"),
        "γ is missing.": ("gamma * ", ""),
        "This bootstraps after the last action, where V is 0.": (" * goes_on", ""),
        "The padding's values leak in. A last action may be in any column.": ("pad(mask[:, 1:]", "pad(mask[:, :-1]"),
        "The targets must be 0 where the mask is false.": ("goes_on) * mask", "goes_on)"),
        "A gradient flows back, so the Q loss would drag V toward Q. Detach v.": (".detach()", ""),
    },
    "The episode goes on after action t if `mask[:, t + 1]` is true. After the last column it never does.",
)

EXPECTILE_LOSS = formula(
    solution.expectile_loss,
    lambda mask: (numbers(mask).requires_grad_(), numbers(mask).requires_grad_(), mask, one_of(0.6, 0.75, 0.9)),
    {
        "The weights are swapped, so V would learn the worst actions. τ goes with a Q above V.": ("gap > 0", "gap < 0"),
        "This is the plain squared error, so V would learn the mean.": ("weights * ", ""),
        "Without the square this gives a quantile, and not an expectile.": ("gap**2", "gap.abs()"),
        "The mean takes in the prompt and the padding. Mask them.": ("[mask]", ""),
        "The mean's count takes in the prompt and the padding.": ("[mask]", ".mul(mask)"),
        "A gradient reaches q, so this loss would pull Q toward V. Detach it.": (".detach()", ""),
    },
    "torch.where(gap > 0, tau, 1 - tau) gives each action its weight. End with `[mask].mean()`.",
)


def _loss_case(mask: Mask) -> tuple[object, ...]:
    batch = {"tokens": numbers(mask, 1).long() % 4, "mask": mask, "rewards": numbers(mask) * mask}
    settings = ILQLSettings(gamma=one_of(0.5, 1), tau=one_of(0.6, 0.9))
    return *map(_Table, torch.randint(-4, 5, (2, 2, 4))), batch, settings


LOSS = formula(
    solution.ilql_loss,
    _loss_case,
    {
        "The V loss takes V one position late. It needs `v[:, :-1]`.": ("v[:, :-1]", "v[:, 1:]"),
        "V is fitted to the critic's Q, and not to the target network's.": ("loss(target_q", "loss(q"),
        "The targets of Q take the target network's V, and not the critic's.": ('"], v,', '"], target(tokens)[1],'),
        "The Q loss takes in the prompt and the padding. Mask them.": ("[mask]", ""),
    },
    "The Q loss needs the critic's q and v. The V loss needs the target network's q, and the critic's v.",
)


def _weights_after(update: Function, target: _Table, critic: _Table, alpha: float) -> Tensor:
    update(target, critic, alpha)
    return torch.stack([target.q, target.v, critic.q, critic.v]).detach()


UPDATE_TARGET = formula(
    solution.update_target,
    lambda _: (*map(_Table, torch.randint(9, (2, 2, 2))), one_of(0.1, 0.25)),
    {
        "The target has not moved. Change its weights in place.": ("add_", "add"),
        "α and 1 − α are swapped. α is the share of the critic.": ("alpha *", "(1 - alpha) *"),
        "This moves the critic. Only the target should move.": ("for slow, fast", "for fast, slow"),
    },
    "zip the two networks' parameters(), and change the target's in place, under torch.no_grad().",
    call=_weights_after,
)

STEERED_LOGITS = formula(
    solution.steered_logits,
    lambda _: ((torch.rand(2, 5) * torch.arange(5)).log(), torch.randn(2, 5), one_of(0.5, 2.0), one_of(2, 3, 5)),
    {
        "These are probabilities. Return logits.": ("inf)", "inf).softmax(1)"),
        "This steers toward low reward.": ("+ beta", "- beta"),
        "β is missing.": ("beta * ", ""),
        "The other tokens need a logit of −∞.": ("-torch.inf", "0"),
        "Choose the top k before steering.": ("lowest_kept =", "logits, q = logits + beta * q, 0; lowest_kept ="),
    },
    "`logits.topk(top_k).values[:, -1:]` is each row's lowest logit to keep. masked_fill can put −∞ below it.",
    call=lambda *given: probes.result_of(*given).log_softmax(-1),
)


def _train_probes(attempt: Function) -> None:
    def trained(tokens: TokenIds, lr: float, **settings: Any) -> tuple[_Table, list[Tensor]]:
        critic, rewards = _Table(torch.zeros(2, 30)), torch.tensor([[0.0, 1.0]] * 10)
        data = {"tokens": tokens, "mask": rewards >= 0, "rewards": rewards}
        return critic, probes.grads_of(attempt, critic, lr, data, ILQLSettings(**settings))

    unlike, alike = torch.arange(30).view(10, 3), torch.arange(3).repeat(10, 1)
    with probe("three steps, each on all the episodes, at a learning rate of 0"):
        probes.require_fresh(trained(unlike, 0.0, steps=3, batch_size=10)[1], 3)
    with probe("six steps on 10 episodes, with a `batch_size` of 4"):
        _, grads = trained(unlike, 0.0, steps=6, batch_size=4)
        is_used = torch.stack(grads)[:, 1:30:3] != 0  # each episode's last Q has a gradient in the steps that read it
        expect(is_used.sum(1), [4, 4, 2] * 2, "The batches have the wrong sizes. Does one generator serve every step?")
        require(is_used[:3].any(0).all(), "The first three steps should see all 10 episodes.")
    with probe("a reward of 1 one step late, and α = 0, so that the target network should never move"):
        critic, _ = trained(alike, 0.5, steps=60, alpha=0)
        expect(critic.v[:2], [0, 0], "V moves. Is the target a deep copy, made once, and moved by `settings.alpha`?")
    with probe("a reward of 1 one step late, and α = 0.5, so that both actions are worth 1"):
        critic, _ = trained(alike, 0.5, steps=100, alpha=0.5)
        message = "Q does not settle at that. Is the target moved toward the critic, in every step?"
        expect(critic.q[:2], [1, 1], message, tolerance=0.05)


TRAIN = Procedure(
    solution.train,
    _train_probes,
    "copy.deepcopy makes the target network. `itertools.islice(generator, n)` takes the first n batches.",
    _exam,
)
