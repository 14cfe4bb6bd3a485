"""Lesson 4: settings, exercises, and the plot of PPO's objective."""

from typing import Annotated

import torch
import torch.nn.functional as F
from jaxtyping import Bool
from matplotlib.figure import Figure
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.checker import Exercise, between, one_of
from course_lib.classroom.lessons.lesson3_sentiment import ON_IMDB, SentimentLesson
from course_lib.classroom.model_settings import Loading, check_tuning
from course_lib.classroom.parameters import LessonConfig, Profiles
from course_lib.classroom.plots import GREY, ORANGE, panels
from course_lib.core.episodes import score_rewards
from course_lib.methods.ppo import PPOConfig, gae, kl_rewards, policy_loss
from course_lib.runtime.config import Count
from course_lib.tasks.small_models import TransformerConfig


@dataclass(frozen=True)
class PPOLesson(LessonConfig):
    model: str = SentimentLesson.model
    reward_model: str = SentimentLesson.reward_model
    data: str | None = None  # texts whose first words are the prompts; None is the built-in prompts
    text_column: str = "text"
    n_samples: Annotated[int, Field(ge=2)] = 256
    reinforce_steps: Count = 30
    ppo: PPOConfig = PPOConfig(kl_control="fixed", minibatch_size=16)
    loading: Loading = Loading()
    walks: PPOConfig = PPOConfig(
        kl_control="fixed", head_lr=3e-2, tuning="full", response_length=(9, 9), eval_every=2, schedule="cosine"
    )
    transformer: TransformerConfig = TransformerConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_tuning(self.ppo, self.loading)


PROFILES = Profiles(
    PPOLesson(),
    smoke={
        "n_samples": 4,
        "reinforce_steps": 2,
        "ppo": {"steps": 2, "batch_size": 4, "minibatch_size": 2, "response_length": (5, 5)},
        "walks": {"steps": 2, "batch_size": 16, "minibatch_size": 8},
    },
    full={
        **ON_IMDB,
        "ppo": {"steps": 200, "batch_size": 256, "minibatch_size": 64, "epochs": 4, "lr": 1e-4, "kl_coef": 0.02},
        "response_length": (24, 48),
        "top_blocks": None,
    },
    parameters=("model", "reward_model", "data", "encoding"),
)


def _mask() -> Bool[Tensor, "batch time"]:
    """Return a mask in which some rows begin with a prompt, and some end in padding."""
    first, positions = torch.randint(0, 3, (3, 1)), torch.arange(5)
    return (positions >= first) & (positions < first + torch.randint(2, 5, (3, 1)))


GAE = Exercise(
    gae,
    lambda: (torch.randn(3, 5) * (mask := _mask()), torch.randn(3, 5), mask, between(0.7, 1), between(0.3, 0.7)),
    {
        "These are the TD errors δ. Add the later ones, each weighted γλ times the one before.": (
            lambda r, v, mask, gamma, lam: gae(r, v, mask, gamma, 0.0)
        ),
        "This leaves advantages on the prompt, whose tokens the policy did not choose. Mask the result.": (
            lambda r, v, mask, gamma, lam: gae(r, v, mask | (mask.cumsum(1) == 0), gamma, lam)
        ),
        "This reads V from the padding. After an episode's last action, V is 0.": (
            lambda r, v, mask, gamma, lam: gae(r, v, torch.ones_like(mask), gamma, lam) * mask
        ),
        "This ignores the mask. After an episode's last action, V and the advantage are 0.": (
            lambda r, v, mask, gamma, lam: gae(r, v, torch.ones_like(mask), gamma, lam)
        ),
        "Later TD errors fade by γλ, not by λ alone.": lambda r, v, mask, gamma, lam: gae(
            r, v, mask, gamma, lam / gamma
        ),
        "These are the returns, advantage plus value. Leave the value out.": (
            lambda r, v, mask, gamma, lam: (gae(r, v, mask, gamma, lam) + v) * mask
        ),
    },
    "Loop over time from the end. Carry the next value and the next advantage, and zero both where the mask is false.",
)

POLICY_LOSS = Exercise(
    policy_loss,
    lambda: ((torch.randn(8) / 2).requires_grad_(), torch.randn(8) / 2, torch.randn(8), one_of(0.1, 0.2, 0.3)),
    {
        "This is the objective. The loss is its negative.": lambda new, old, a, clip: -policy_loss(new, old, a, clip),
        "This always clips, so a move in the wrong direction is never undone. Take the minimum with the plain term.": (
            lambda new, old, a, clip: -(new - old).exp().clamp(1 - clip, 1 + clip) * a
        ),
        "This takes the better of the two terms. PPO takes the worse.": (
            lambda new, old, a, clip: -policy_loss(new, old, -a, clip)
        ),
        "This takes the minimum before multiplying by the advantage, which is wrong when that is negative.": (
            lambda new, old, a, clip: -(new - old).exp().clamp(max=1 + clip) * a
        ),
        "The ratio is upside down: it is new over old.": lambda new, old, a, clip: policy_loss(old, new, a, clip),
    },
    "The ratio is exp(log_probs - old_log_probs). You will need clamp and torch.minimum.",
)

KL_REWARDS = Exercise(
    kl_rewards,
    lambda: (torch.randn(3), -torch.rand(3, 5), -torch.rand(3, 5), _mask(), between(0.1, 2)),
    {
        "This pays the policy for straying. Subtract the log-ratio.": lambda s, p, q, mask, c: kl_rewards(
            s, q, p, mask, c
        ),
        "The prompt and the padding are charged too. Mask them.": lambda s, p, q, mask, c: (
            score_rewards(s, mask) - c * (p - q)
        ),
        "This assumes that the actions start in column 0, but a prompt may come first.": (
            lambda s, p, q, mask, c: F.one_hot(mask.sum(1) - 1, mask.shape[1]) * s[:, None] - c * (p - q) * mask
        ),
        "The score is paid on every action. It belongs on the last alone.": (
            lambda s, p, q, mask, c: (s[:, None] - c * (p - q)) * mask
        ),
        "Keep the log-ratio's sign. Only its average is a KL; single tokens may be negative.": (
            lambda s, p, q, mask, c: score_rewards(s, mask) - c * (p - q).abs() * mask
        ),
    },
    "score_rewards(scores, action_mask), from lesson 3, places the scores.",
)


def plot_clipped_objective(clip: float, advantage: float) -> Figure:
    """Return a plot of the library's own objective, and its gradient, as the ratio moves away from 1."""
    ratio = torch.linspace(0.3, 1.7, 281, requires_grad=True)
    objective = -policy_loss(ratio.log(), torch.zeros(1), torch.tensor(advantage), clip)
    (grad,), x = torch.autograd.grad(objective.sum(), ratio), ratio.detach()
    figure, (left, right) = panels(2, width=4.2)
    left.plot(x, x * advantage, ":", color=GREY, label="unclipped")
    left.plot(x, objective.detach(), label="PPO's objective")
    left.plot(1, advantage, "o", color=ORANGE, label="where a step starts")
    left.legend()
    right.plot(x, grad)
    for ax, label in ((left, "objective"), (right, "its gradient, ∂ objective / ∂ρ")):
        ax.axvspan(1 - clip, 1 + clip, color=GREY, alpha=0.15, linewidth=0)
        ax.set(xlabel="ratio ρ", ylabel=label)
    right.set_ylim(-2.2, 2.2)
    return figure
