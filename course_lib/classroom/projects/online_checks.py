"""The probes that PPO and GRPO share: of a batch of rollouts, of the clipped objective, and of the training loop."""

import math
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from course_lib.classroom.checker import Function
from course_lib.classroom.projects.given import Batch, Mask, Task, TokenIds
from course_lib.classroom.projects.ppo_solution import action_log_probs
from course_lib.classroom.projects.probes import (
    F,
    T,
    WatchedSGD,
    as_tensors,
    expect,
    gradients,
    probe,
    random_mask,
    require,
)
from course_lib.runtime.config import Config


class Bigrams(nn.Module):
    """A network whose logits and V, if it has one, depend only on the last token. One row serves for every token."""

    def __init__(self, logits: Float[Tensor, "rows vocab"], values: Float[Tensor, "rows"] | None) -> None:
        super().__init__()
        self.logits, self.values = nn.Parameter(logits), None if values is None else nn.Parameter(values)
        self.trained_on: list[list[int]] = []  # the first tokens of each pass that had gradients

    def forward(self, tokens: TokenIds) -> Any:
        if torch.is_grad_enabled():
            self.trained_on.append(tokens[:, 0].tolist())
        rows = tokens % len(self.logits)
        return self.logits[rows] if self.values is None else (self.logits[rows], self.values[rows])

    def next_logits(self, tokens: TokenIds) -> Float[Tensor, "batch vocab"]:
        return self.logits[tokens[:, -1] % len(self.logits)]

    def log_probs(self, tokens: TokenIds) -> Tensor:
        return action_log_probs(self.logits.detach()[tokens], tokens)


def two_networks(has_critic: bool) -> tuple[Bigrams, Bigrams]:
    """A policy, and a reference that has other probabilities and likes token 4, which the policy never samples."""
    own, other = (torch.randn(5, 5) / 2 + torch.tensor([0, 0, 0, 0, bias]) for bias in (-30, 2))
    return Bigrams(own, torch.randn(5) if has_critic else None), Bigrams(other, torch.randn(5) if has_critic else None)


def prompted_task(reward: Callable[[TokenIds, Mask], Tensor]) -> Task:
    """Prompts of three tokens, and responses of one to four."""
    return Task(torch.randint(4, (50, 3)), reward, eos=3, max_new_tokens=4)


def collected(attempt: Function, networks: tuple[Bigrams, Bigrams], task: Task, settings: Any, *more: str) -> Batch:
    """The attempt's batch, once its sampling and its old log-probabilities are found right."""
    batch, names = attempt(*networks, task, settings), ("tokens", "mask", "old_log_probs", "advantages", *more)
    require(isinstance(batch, dict), "Return a dict of tensors.")
    for name in names:
        require(isinstance(batch.get(name), Tensor), f"The batch has no tensor under {name!r}.")
        require(not batch[name].requires_grad, f"There is no stop-gradient on {name!r}. Collect under torch.no_grad().")
    tokens, mask = batch["tokens"], batch["mask"]
    for name in names[1:]:
        wanted = (len(tokens), tokens.shape[1] - 1)
        require(batch[name].shape == wanted, f"{name!r} has the shape {tuple(batch[name].shape)}, and not {wanted}.")
    require(not (tokens == 4).any(), "These episodes are the reference's. Sample from the network that is trained.")
    stops_at_eos = not (mask & (tokens[:, :-1] == task.eos))[:, 3:].any()
    is_ours = stops_at_eos and mask.sum(1).max() == task.max_new_tokens
    require(is_ours, "Give the rollout the task's own `eos` and `max_new_tokens`.")
    own, others = (network.log_probs(tokens)[mask] for network in networks)
    known = {"'old_log_probs' are the reference's. They must be those of the network that sampled.": others}
    expect(batch["old_log_probs"][mask], own, "'old_log_probs' are not the network's log-probabilities.", known)
    require(batch["advantages"].isfinite().all(), "An advantage is NaN. Add a little to a deviation that may be 0.")
    require(not batch["advantages"][~mask].any(), "There are advantages on the prompt or the padding. Mask them.")
    return batch


Loss = Callable[[Float[Tensor, "batch time vocab"], Batch], tuple[Tensor, Tensor]]  # gives it, and the logits as a leaf


def clipping_probes(loss_of: Loss) -> None:
    """`loss_of` has a clip of 0.2, and makes every term but the clipped objective 0."""

    def loss(ratios: list[list[float]], advantages: list[list[float]], mask: list[list[bool]]) -> tuple[Tensor, Tensor]:
        tokens = torch.zeros(len(mask), len(mask[0]) + 1, dtype=torch.long)
        old = (0.5 / torch.tensor(ratios)).log()
        batch = as_tensors(tokens=tokens, mask=mask, old_log_probs=old, advantages=advantages)
        return loss_of(torch.zeros(*tokens.shape, 2), batch)

    def of_one(ratio: float, advantage: float) -> Tensor:
        return loss([[ratio]], [[advantage]], [[T]])[0]

    with probe("one action, with a ratio of 1 and an advantage of 2"):
        got, logits = loss([[1]], [[2.0]], [[T]])
        known = {
            "This is the objective. The loss is its negative.": 2.0,
            "The advantages are whitened again. Use the batch's as they are.": 0.0,
            "This is REINFORCE's loss. Use the ratio in place of the log-probability.": 2 * math.log(2),
        }
        expect(got, -2.0, "The loss should be minus the ratio times the advantage, as one number.", known)
        require(gradients(got, logits)[0].any(), "No gradient reaches the logits. The new log-probabilities need one.")
    with probe("one action that has become 1.1 times as likely since it was sampled, with an advantage of 1"):
        known = {
            "The old log-probabilities are computed again, so the ratio is always 1. Use the batch's.": -1.0,
            "The ratio is upside down. It is new over old.": -1 / 1.1,
        }
        expect(of_one(1.1, 1.0), -1.1, "The ratio is the exponential of the difference of log-probabilities.", known)
    with probe("one good action, with a ratio of 1.5 and a clip of 0.2"):
        expect(of_one(1.5, 1.0), -1.2, "The gain must stop at 1 + ε. Take the minimum of the plain and clipped terms.")
    with probe("one bad action, with a ratio of 0.7 and a clip of 0.2"):
        expect(of_one(0.7, -1.0), 0.8, "For a negative advantage, the clip is at 1 − ε. Multiply before the minimum.")
    with probe("one bad action that has become 1.5 times as likely"):
        expect(
            of_one(1.5, -1.0), 1.5, "A move the wrong way must not be clipped. Take the minimum with the plain term."
        )
    with probe("a prompt, one action with an advantage of 2, and padding"):
        got, _ = loss([[1, 1, 1]], [[0.0, 2.0, 0.0]], [[F, T, F]])
        expect(got, -2.0, "The prompt and the padding count in the mean. Average over the actions only.")
    with probe("an episode of three actions with advantages of 1, and one of one action with an advantage of 5"):
        known = {
            "This averages within each episode first. Weigh every action of the batch alike.": -3.0,
            "This sums over the actions. Take their mean.": -8.0,
        }
        got, _ = loss([[1] * 3] * 2, [[1.0, 1.0, 1.0], [5.0, 0.0, 0.0]], [[T, T, T], [T, F, F]])
        expect(got, -2.0, "Take the mean over all the actions of the batch.", known)


def random_batch(*more: str) -> Batch:
    mask = random_mask()
    batch = {name: -1.5 + torch.randn(mask.shape) / 2 for name in ("old_log_probs", *more)}
    return batch | {"tokens": torch.randint(4, (4, 7)), "mask": mask, "advantages": torch.randn(mask.shape) * mask}


def loop_probes(attempt: Function, settings: Config, has_critic: bool) -> None:
    """On a bandit: one action, of which token 1 earns 1 and token 0 nothing. `settings` make 64 episodes a step."""

    def trained(lr: float, **changes: Any) -> tuple[Bigrams, WatchedSGD, Task]:
        network = Bigrams(torch.zeros(1, 2), torch.zeros(1) if has_critic else None)
        task = Task(torch.arange(10_000)[:, None], lambda tokens, _: tokens[:, 1].float(), eos=0, max_new_tokens=1)
        optimizer = WatchedSGD(network, lr)
        attempt(network, optimizer, task, settings.updated({"minibatch_size": 64, "kl_coef": 0} | changes))
        return network, optimizer, task

    def chance_of_reward(network: Bigrams) -> float:
        return float(network.logits.detach().softmax(1)[0, 1])

    with probe("three steps, each of two epochs over 64 episodes in minibatches of 16"):
        network, optimizer, task = trained(0.0, steps=3, epochs=2, minibatch_size=16)
        n_batches, n_updates, passes = len(task.mean_scores), len(optimizer.seen), network.trained_on
        require(n_batches == 3, f"This collects {n_batches} batches. Collect one in each step, before its epochs.")
        require(n_updates == 24, f"The optimiser that you are given makes {n_updates} updates, and should make 24.")
        require([len(rows) for rows in passes] == [16] * 24, "Each update should read one minibatch, and read it once.")
        first, second = ([row for rows in some for row in rows] for some in (passes[:4], passes[4:8]))
        is_whole = sorted(first) == sorted(second) and passes[0] != passes[1]
        require(is_whole, "An epoch should use every episode of the batch exactly once.")
        require(first != second, "Shuffle the episodes anew for each epoch.")
    with probe("three updates on one batch, at a learning rate of 0"):
        trained(0.0, steps=1, epochs=3)[1].require_fresh_gradients()
    with probe("60 updates on one batch of a bandit, whose better action starts with a probability of 0.5"):
        chance = chance_of_reward(trained(0.1, steps=1, epochs=60)[0])
        require(
            chance < 0.7,
            f"The clip should stop it near 0.6, and it reaches {chance:.2f}. Are the old log-probabilities computed "
            "again? They must stay those of the policy that sampled.",
        )
        require(chance > 0.58, f"It should rise to 0.6, and is {chance:.2f}. Do a minibatch's rows belong together?")
    with probe("the same bandit for 60 steps, with a KL coefficient of 1"):
        chance = chance_of_reward(trained(0.3, steps=60, epochs=1, kl_coef=1)[0])
        require(
            0.6 < chance < 0.85,
            f"The KL penalty should hold the better action near 0.7, and it is at {chance:.2f}. The reference must be "
            "a deep copy of the network, made once, before training.",
        )
