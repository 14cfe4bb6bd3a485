"""Views of PPO: its dashboard, its objective, and a policy beside its reference."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from course_lib.classroom.plots import BLUE, GREY, ORANGE, panels
from course_lib.classroom.text import Html, table
from course_lib.core.models import LanguageModel
from course_lib.methods.policy import TextPolicy, continuations
from course_lib.methods.ppo.maths import policy_loss
from course_lib.methods.rewards import Reward, score
from course_lib.runtime.metrics import Record

DASHBOARD = {
    "reward": "mean score",
    "kl": "KL from the reference (nats)",
    "entropy": "entropy (nats a token)",
    "clipped_share": "clipped share of actions",
}


def plot_clipped_objective(clip: float, advantage: float) -> Figure:
    """The library's own loss, and its gradient, as the ratio moves away from 1."""
    ratio = torch.linspace(0.3, 1.7, 281, requires_grad=True)
    objective = -policy_loss(ratio.log(), torch.zeros(1), torch.tensor(advantage), clip)
    (slope,), x = torch.autograd.grad(objective.sum(), ratio), ratio.detach()
    figure, (left, right) = panels(2, width=4.2)
    left.plot(x, x * advantage, ":", color=GREY, label="unclipped")
    left.plot(x, objective.detach(), label="PPO's objective")
    left.plot(1, advantage, "o", color=ORANGE, label="where a step starts")
    left.legend()
    right.plot(x, slope)
    for ax, label in ((left, "objective"), (right, "push on the ratio")):
        ax.axvspan(1 - clip, 1 + clip, color=GREY, alpha=0.15, linewidth=0)
        ax.set(xlabel="ratio ρ", ylabel=label)
    right.set_ylim(-2.2, 2.2)
    return figure


def before_and_after(
    policy: TextPolicy, reference: LanguageModel, reward: Reward, prompts: Sequence[str], **sampling: Any
) -> Html:
    """Both sides use the same random numbers, so they part only where the policy has changed."""
    columns: list[Sequence[Any]] = []
    for model in (reference, policy.model):
        episodes = TextPolicy(model, policy.sampling).sample(prompts, **sampling)
        texts = zip(prompts, continuations(model, episodes), strict=True)
        columns += [
            [(prompt + rest).replace("\n", "↵") for prompt, rest in texts],
            score(reward, model, episodes).tolist(),
        ]
    return table(["Reference", "Score", "After PPO", "Score"], zip(*columns, strict=True))


def plot_against_kl(logs: Mapping[str, list[Record]]) -> Figure:
    """Each run's reward and gold score on the watched posts, in the order that training reached them."""
    figure, axes = panels(2, width=4.8, height=3.2)
    for (name, log), colour in zip(logs.items(), (ORANGE, BLUE), strict=False):
        points = [record for record in log if "watched_gold" in record]
        kl = [point["watched_kl"] for point in points]
        for ax, metric in zip(axes, ("watched_reward", "watched_gold"), strict=True):
            errors = [2 * (point[f"{metric}_stderr"] or 0) for point in points]
            ax.errorbar(
                kl, [point[metric] for point in points], errors, marker="o", markersize=4, color=colour, label=name
            )
            ax.axhline(points[0][metric], linestyle=":", color=GREY)
    for ax, title in zip(axes, ("What the reward model thinks", "What the gold judge thinks"), strict=True):
        ax.set_xscale("function", functions=(lambda kl: np.sign(kl) * np.abs(kl) ** 0.5, lambda x: x * np.abs(x)))
        farthest = max(ax.dataLim.xmax, 1)
        ax.set_xlim(-farthest / 1000, 1.1 * farthest)
        ax.set_xticks([tick for tick in (0, 1, 4, 10, 20, 40, 60, 100, 200, 400) if tick <= 1.1 * farthest])
        ax.set(xlabel="KL from the fine-tuned model (nats, square-root scale)", ylabel="mean score", title=title)
    axes[0].legend(loc="upper left")
    return figure
