"""Heads that predict numbers, such as values and rewards, from a language model's hidden states."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from course_lib.core.episodes import Episodes
from course_lib.core.models import LanguageModel


class Standardise(nn.Module):
    """A fixed shift and scale, measured once on the data."""

    mean: Float[Tensor, "width"]
    std: Float[Tensor, "width"]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def calibrate(self, examples: Float[Tensor, "n width"]) -> None:
        """Measure each feature. One that hardly varies is not scaled up without bound."""
        examples = examples.float()
        std = examples.std(0, correction=0)
        self.mean.copy_(examples.mean(0))
        self.std.copy_(std.clamp(min=std.median() / 10) if std.median() > 1e-4 else torch.ones_like(std))

    def forward(self, features: Float[Tensor, "*n width"]) -> Float[Tensor, "*n width"]:
        return (features - self.mean).div_(self.std)  # in place, since it may be a whole table of embeddings

    def undo(self, standard: Float[Tensor, "*n width"]) -> Float[Tensor, "*n width"]:
        return self.mean + self.std * standard


class ScalarHead(nn.Module):
    """A linear map from a hidden state to one number, which starts at zero.

    A few features of a pretrained model are a hundred times larger than the rest, so they are standardised first.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = Standardise(width)
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, hidden: Float[Tensor, "n width"]) -> Float[Tensor, "n"]:
        return self.scale(hidden) @ self.weight + self.bias


class Critic(nn.Module):
    """A value head on the policy's hidden states, or on those of a separate `trunk`."""

    def __init__(self, width: int, trunk: LanguageModel | None = None) -> None:
        super().__init__()
        self.head = ScalarHead(width)
        self.trunk = trunk

    def forward(self, episodes: Episodes, policy_states: Float[Tensor, "actions width"]) -> Float[Tensor, "actions"]:
        """Return the value of the state before each action."""
        return self.head(policy_states if self.trunk is None else self.trunk.states(episodes))
