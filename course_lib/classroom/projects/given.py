"""What a project gives the learner: a task and a network. They look the same on the walks and on text.

Everything is on the CPU, so that a learner's code need not think of devices.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import mode
from typing import Any, Literal, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from course_lib.core.episodes import Episodes, returns_to_go
from course_lib.core.heads import Standardise
from course_lib.core.judges import Classifier
from course_lib.core.models import LanguageModel
from course_lib.policies.steering import ILQLPolicy, Steering, ValueHeads, perceptron
from course_lib.tasks.walks.graph import GOAL, Graph

TokenIds = Int[Tensor, "batch time"]
Mask = Bool[Tensor, "batch time-1"]  # position t is true if token t + 1 is an action
PerAction = Float[Tensor, "batch time-1"]
PerState = Float[Tensor, "batch time"]
NextLogits = Callable[[TokenIds], Float[Tensor, "batch vocab"]]
Batch = dict[str, Tensor]  # each has a row for each episode


@dataclass
class Task:
    """Prompts to continue, and a reward for the result."""

    all_prompts: TokenIds
    reward: Callable[[TokenIds, Mask], Float[Tensor, "batch"]]
    eos: int
    max_new_tokens: int
    mean_scores: list[float] = field(default_factory=list)  # of each batch that was scored, for a training curve

    def prompts(self, count: int) -> TokenIds:
        return self.all_prompts[torch.randint(len(self.all_prompts), (count,))]

    def score(self, tokens: TokenIds, mask: Mask) -> Float[Tensor, "batch"]:
        scores = self.reward(tokens, mask)
        self.mean_scores.append(float(scores.mean()))
        return scores


def walk_task(graph: Graph) -> Task:
    """Return the task of reaching the goal. Each move costs 1, and so does a miss."""
    starts = torch.arange(1, graph.n_nodes)[:, None]
    return Task(starts, lambda tokens, mask: -mask.sum(1) - (tokens != GOAL).all(1).float(), GOAL, graph.max_moves)


def review_task(model: LanguageModel, classifier: Classifier, openings: Sequence[str], limit: int) -> Task:
    """Return the task of writing a positive review. It keeps the openings of the commonest length, to pad none."""
    encoded = model.encode_prompts(openings)
    length = mode(map(len, encoded))
    prompts = torch.tensor([row for row in encoded if len(row) == length])
    return Task(prompts, lambda tokens, _: classifier.probability(model.decode(tokens.tolist())), model.eos_id, limit)


def as_batch(episodes: Episodes) -> Batch:
    """Return episodes as the dict of tensors that a project works with."""
    return {"tokens": episodes.tokens, "mask": episodes.action_mask, "rewards": episodes.rewards}


def _last_state(model: LanguageModel, tokens: TokenIds) -> Float[Tensor, "batch width"]:
    """Return the hidden state after the last token. A rollout whose episodes have all ended may ask about no rows."""
    return model.hidden(tokens, None)[:, -1] if len(tokens) else torch.zeros(0, model.embeddings.shape[1])


class Actor(nn.Module):
    """A language model. `actor(tokens)[:, t]` is the logits of the token that follows token t."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model.cpu()

    def forward(self, tokens: TokenIds) -> Any:
        return self._logits(self.model.hidden(tokens, None), tokens)

    def next_logits(self, tokens: TokenIds) -> Float[Tensor, "batch vocab"]:
        """Return those at the last position alone, which is far quicker with a large vocabulary."""
        return self.model.logits(_last_state(self.model, tokens), tokens[:, -1])

    def train(self, mode: bool = True) -> Self:
        return self  # out of habit a loop may call this, which would turn dropout on

    def _logits(self, hidden: Float[Tensor, "batch time width"], tokens: TokenIds) -> Float[Tensor, "batch time vocab"]:
        return self.model.logits(hidden.flatten(0, 1), tokens.flatten()).unflatten(0, tokens.shape)


class ActorWithCritic(Actor):
    """Also returns V of the state after each token. The value head's loss does not reach the language model."""

    def __init__(self, model: LanguageModel, task: Task) -> None:
        super().__init__(model)
        width = model.embeddings.shape[1]
        self.scale, self.value_head = Standardise(width), perceptron(width, 64, 1)
        with torch.no_grad():
            self.scale.calibrate(model.hidden(task.all_prompts, None).flatten(0, 1))

    def forward(self, tokens: TokenIds) -> tuple[Float[Tensor, "batch time vocab"], PerState]:
        hidden = self.model.hidden(tokens, None)
        return self._logits(hidden, tokens), self.value_head(self.scale(hidden.detach()))[..., 0]


class _FrozenTrunk:
    """It reads each episode only once. Copies of a critic share it."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model.cpu()
        self._states: dict[tuple[int, ...], Float[Tensor, "time width"]] = {}

    def __deepcopy__(self, _: Any) -> Self:
        return self

    @torch.no_grad()
    def __call__(self, tokens: TokenIds) -> Float[Tensor, "batch time width"]:
        rows = list(map(tuple, tokens.tolist()))
        if new := [row for row in rows if row not in self._states]:
            self._states.update(zip(new, self.model.hidden(torch.tensor(new), None), strict=True))
        return torch.stack([self._states[row] for row in rows])


class QCritic(nn.Module):
    """Q and V heads on a frozen language model. `examples` set the scale of their inputs and outputs."""

    def __init__(self, model: LanguageModel, examples: Episodes, kind: Literal["dense", "factored"]) -> None:
        super().__init__()
        vocab, width = model.embeddings.shape
        self.trunk, self.heads = _FrozenTrunk(model), ValueHeads(vocab, width, kind, n_q_heads=1, rank=64)
        some = examples[:128]
        states = some.at_actions(self.trunk(some.tokens)[:, :-1])
        self.heads.calibrate(states, model.embeddings, examples.at_actions(returns_to_go(examples.rewards)))

    def forward(self, tokens: TokenIds) -> tuple[PerAction, PerState]:
        """Return Q of each action that was taken, and V of the state after each token."""
        hidden, actions = self.trunk(tokens), tokens[:, 1:]
        q = self.heads.q(hidden[:, :-1].flatten(0, 1), self.trunk.model.embeddings, actions.reshape(-1, 1))
        return q.view(actions.shape), self.heads.value(hidden.flatten(0, 1)).view(tokens.shape)

    @torch.no_grad()
    def next_q(self, tokens: TokenIds) -> Float[Tensor, "batch vocab"]:
        """Return Q of every token that could come next."""
        return self.heads.q(_last_state(self.trunk.model, tokens), self.trunk.model.embeddings)[0]

    def as_policy(self, steering: Steering) -> ILQLPolicy:
        """Return a policy to save. It steers by its target heads, so these are first set to the trained ones."""
        self.heads.move_targets(1.0)
        return ILQLPolicy(self.trunk.model, self.heads, steering)
