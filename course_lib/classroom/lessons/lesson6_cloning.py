"""Lesson 6: settings, exercises, and views of BabyAI's levels and players."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.checker import Exercise, between
from course_lib.classroom.parameters import LessonConfig
from course_lib.classroom.plots import BLUE, EXACT, GREY, ORANGE, panels
from course_lib.classroom.text import Html, table
from course_lib.core.episodes import length_mask
from course_lib.core.errors import WorkbookError
from course_lib.core.pretrained import Precision
from course_lib.methods.cloning import CloningConfig
from course_lib.runtime.config import Count, NonNegative
from course_lib.tasks import road
from course_lib.tasks.babyai.demonstrations import DaggerConfig, bots_labels, own_labels
from course_lib.tasks.babyai.environment import ACTIONS, LEVELS, BabyAIText, Game
from course_lib.tasks.babyai.play import Played, Player, outcomes, replay

SHARED: dict[str, Any] = {
    "batch_size": 16,
    "sort_batches": 8,
    "frozen_encoder_share": 0.5,
    "frozen_decoder_share": 0.5,
    "train_embeddings": False,
    "schedule": "linear",
    "log_every": 10,
}


@dataclass(frozen=True)
class BabyAILesson(LessonConfig):
    model: str = "google/flan-t5-small"
    data: str | None = None  # None is the bot's demonstrations
    input_column: str | None = None  # None looks for the usual names
    output_column: str | None = None
    precision: Precision = "auto"
    other_level: str | None = None  # played, and never trained on; None is PickupLoc, or else GoToLocal
    n_examples: Count = 9000  # of the bot's
    n_held_out: Count = 128  # examples behind eval_loss
    n_levels: Annotated[int, Field(ge=2)] = 300  # behind the reported figures
    n_hopeless_levels: Annotated[int, Field(ge=2)] = 16  # for players that mostly use up the step limit, which is slow
    temperature: NonNegative = 1.0  # at which the final agent plays, and is saved
    game: Game = Game(history=1, list_actions=False, terse=True, past_actions=3)
    cloning: CloningConfig = CloningConfig(
        steps=640, lr=4e-4, encoder_lr=1.4e-3, short_first=0.25, eval_every=160, microbatch_size=None, **SHARED
    )
    dagger: DaggerConfig = DaggerConfig(
        steps=38, rounds=1, labels_per_round=300, lr=2e-5, encoder_lr=8e-5, microbatch_size=None, **SHARED
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.other_game(self.game).level == self.game.level:
            raise WorkbookError(f"other_level must differ from the level that is trained on, {self.game.level}.")

    def other_game(self, game: Game) -> Game:
        return game.updated({"level": self.other_level or LEVELS[game.level != LEVELS[1]]})


PUBLISHED = {
    "batch_size": 64,
    "microbatch_size": 8,
    "sort_batches": 50,
    "frozen_encoder_share": 0,
    "frozen_decoder_share": 0,
    "train_embeddings": True,
    "encoder_lr": None,
    "schedule": "cosine",
    "warmup": 0.01,
    "weight_decay": 0.01,
    "eval_every": 250,
}

PROFILES = {
    "smoke": BabyAILesson().updated(
        {
            "n_examples": 12,
            "n_held_out": 2,
            "n_levels": 2,
            "n_hopeless_levels": 2,
            "max_steps": 4,
            "cloning": {"steps": 2, "batch_size": 2},
            "dagger": {"steps": 1, "batch_size": 2, "rounds": 1, "labels_per_round": 4},
        }
    ),
    "laptop": BabyAILesson(),
    "full": BabyAILesson().updated(
        {
            "model": "google/flan-t5-large",
            "n_examples": 400_000,
            "n_held_out": 2000,
            "n_levels": 1000,
            "n_hopeless_levels": 300,
            "game": {"history": 3, "list_actions": True, "terse": False, "past_actions": 0},
            "cloning": PUBLISHED | {"steps": 6250, "lr": 5e-4, "short_first": 0},
            "dagger": PUBLISHED | {"steps": 300, "lr": 1e-4, "rounds": 2, "labels_per_round": 10_000},
        }
    ),
}


def choice_probabilities(
    log_probs: Float[Tensor, "actions tokens"], mask: Bool[Tensor, "actions tokens"], temperature: float
) -> Float[Tensor, "actions"]:
    return ((log_probs * mask).sum(1) / temperature).softmax(0)


def perplexity(log_probs: Float[Tensor, "batch tokens"], mask: Bool[Tensor, "batch tokens"]) -> Float[Tensor, ""]:
    return (-log_probs[mask].mean()).exp()


def _tokens() -> tuple[Tensor, Tensor]:
    return -2 * torch.rand(4, 3), length_mask(torch.tensor([2, 3, 1, 2])[torch.randperm(4)])


CHOICE_PROBABILITIES = Exercise(
    choice_probabilities,
    lambda: (*_tokens(), between(0.5, 2)),
    {
        "Padding is counted as part of an action. Mask it.": lambda p, mask, t: (p.sum(1) / t).softmax(0),
        "This averages over the tokens. An action's probability is their product, so add the logarithms.": (
            lambda p, mask, t: ((p * mask).sum(1) / mask.sum(1) / t).softmax(0)
        ),
        "This looks at the first token only, which cannot tell 'turn left' from 'turn right'.": (
            lambda p, mask, t: (p[:, 0] / t).softmax(0)
        ),
        "These do not add up to 1, since the model could write other things too. Normalise them.": (
            lambda p, mask, t: ((p * mask).sum(1) / t).exp()
        ),
        "The temperature is missing. Divide the sums by it.": lambda p, mask, t: choice_probabilities(p, mask, 1),
    },
    "Sum each row where the mask is true, and treat the sums as logits.",
)

PERPLEXITY = Exercise(
    perplexity,
    _tokens,
    {
        "This is the loss. Perplexity is its exponential.": lambda p, mask: -p[mask].mean(),
        "Padding is counted. Mask it.": lambda p, mask: (-p.mean()).exp(),
        "Padding adds nothing to your sum, but it is still in your count.": lambda p, mask: (-(p * mask).mean()).exp(),
        "This weighs each row alike, so a short row's tokens count for more. Weigh each token alike.": (
            lambda p, mask: (-((p * mask).sum(1) / mask.sum(1)).mean()).exp()
        ),
        "Take the mean first, and then the exponential.": lambda p, mask: (-p[mask]).exp().mean(),
    },
    "log_probs[mask] is a flat list of the real tokens.",
)


def _episode() -> tuple[list[int], list[int], list[int | None]]:
    """Numbers stand in for the prompts."""
    actions, advice = torch.randint(6, (2, 7)).tolist()
    advice[int(torch.randint(7, ()))] = None
    return torch.randint(10, 14, (7,)).tolist(), actions, advice


BOTS_LABELS = Exercise(
    bots_labels,
    _episode,
    {
        "These are the agent's own actions: it would learn its own mistakes. Use the advice.": own_labels,
        "The states are right, but the labels are the agent's own actions. Use the advice.": (
            lambda s, a, advice: bots_labels(s, a, [None if b is None else x for x, b in zip(a, advice, strict=True)])
        ),
        "A state that comes up again is labelled again. Keep its first label only.": (
            lambda s, a, advice: [(state, b) for state, b in zip(s, advice, strict=True) if b is not None]
        ),
        "A later label replaces the first one. Keep the first.": (
            lambda s, a, advice: list({state: b for state, b in zip(s, advice, strict=True) if b is not None}.items())
        ),
        "Action 0 is an action too. Test for `is None`.": lambda s, a, advice: bots_labels(
            s, a, [b or None for b in advice]
        ),
    },
    "A dict keeps its keys in order, and setdefault leaves an existing key alone.",
)


TILE = 24  # pixels


def draw_level(ax: Axes, env: BabyAIText, title: str) -> None:
    ax.imshow(env.picture(TILE))
    ax.set_title(title, wrap=True)
    ax.set_axis_off()


def view_level(game: Game, seed: int, actions: Sequence[int]) -> list[Figure | Html]:
    """The grid after these actions, and all that a model would be told of it."""
    env, prompt, reward = replay(game, seed, actions)
    figure, (ax,) = panels(1, 3.0, 3.0)
    ending = "" if reward is None else f": solved, for a return of {reward:.2f}" if reward else ": failed"
    draw_level(ax, env, f"Step {env.get_wrapper_attr('step_count')}{ending}")
    return [figure, _prompt_table(prompt)]


def view_step(game: Game, player: Player, episode: Played, step: int) -> list[Figure | Html]:
    """The moment before an action. A `step` past the episode's end shows its last."""
    step = min(step, len(episode.actions) - 1)
    env, prompt, _ = replay(game, episode.seed, episode.actions[:step])
    figure, (left, right) = panels(2, 3.8, 3.0)
    draw_level(
        left, env, f"Step {step + 1} of {len(episode.actions)}, in a {'success' if episode.success else 'failure'}"
    )
    taken, advice = episode.actions[step], episode.advice[step]
    right.barh(ACTIONS, player([prompt])[0], color=[BLUE if action == taken else GREY for action in range(6)])
    right.set(xlim=(0, 1), xlabel="probability (blue: the action taken)")
    right.set_title(f"The bot would {ACTIONS[advice]}" if advice is not None else "The bot has no advice")
    right.invert_yaxis()
    return [figure, _prompt_table(prompt)]


def plot_paths(game: Game, episodes: Sequence[Played]) -> Figure:
    """Each level at its start, with the agent's path. A dot's area is the number of steps spent in its cell."""
    figure, axes = panels(len(episodes), 2.6, 2.9)
    for ax, episode in zip(axes, episodes, strict=True):
        env = replay(game, episode.seed, [])[0]
        ending = f"solved in {len(episode.actions)} steps" if episode.success else "failed"
        draw_level(ax, env, f"{env.get_wrapper_attr('mission')}\n{ending}")
        cells = [env.get_wrapper_attr("agent_pos")]
        for action in episode.actions:
            env.step(action)
            cells.append(env.get_wrapper_attr("agent_pos"))
        path = (np.array(cells) + 0.5) * TILE
        places, counts = np.unique(path, axis=0, return_counts=True)
        ax.plot(*path.T, color="white", linewidth=1.2)
        ax.scatter(*places.T, s=np.minimum(6 * counts, 400), facecolors="none", edgecolors="white")
    return figure


def plot_outcomes(players: Mapping[str, Sequence[Played]], bot: Sequence[Played]) -> Figure:
    """Bars are 95% intervals over the levels."""
    figure, axes = panels(2, 4.8, 0.9 + 0.42 * len(players))
    results = [outcomes(episodes) for episodes in players.values()]
    names = [f"{name} ({len(episodes)} levels)" for name, episodes in players.items()]
    for ax, metric in zip(axes, ("success", "mean_return"), strict=True):
        errors = [2 * result[f"{metric}_stderr"] for result in results]
        ax.barh(names, [result[metric] for result in results], 0.6, xerr=errors)
        for row, result in enumerate(results):
            ax.text(1.07, row, f"{result[metric]:.2f}", va="center")
        ax.axvline(outcomes(bot)[metric], **EXACT)
        ax.set(xlim=(0, 1.2), xticks=np.linspace(0, 1, 6), xlabel=f"{metric.replace('_', ' ')} (dashed: the bot)")
        ax.invert_yaxis()
    axes[1].tick_params(labelleft=False)
    return figure


def disagreement(episodes: Sequence[Played], most: int = 4) -> list[Float[Tensor, "steps"]]:
    """Item k says, of each step after k departures from the bot's advice (or more, for the last), whether it is one."""
    groups: list[list[bool]] = [[] for _ in range(most + 1)]
    for episode in episodes:
        departures = 0
        for action, advice in zip(episode.actions, episode.advice, strict=True):
            if advice is not None:
                groups[min(departures, most)].append(action != advice)
                departures += action != advice
    return [torch.tensor(group, dtype=torch.float32) for group in groups]


def plot_compounding(episodes: Sequence[Played]) -> Figure:
    groups = disagreement(episodes)
    figure, (left, right) = panels(2, 4.6, 2.9)
    names = [*map(str, range(len(groups) - 1)), f"{len(groups) - 1} or more"]
    shares = [float(group.mean()) for group in groups]
    bars = left.bar(names, shares, color=[BLUE] + [ORANGE] * (len(groups) - 1))
    left.bar_label(bars, [f"of {len(group)}" for group in groups], size=8)
    left.set(xlabel="mistakes so far in the episode", ylabel="chance of a mistake now")
    mistakes = [int(disagreement([episode], most=0)[0].sum()) for episode in episodes]
    right.hist(mistakes, np.arange(max(mistakes) + 2) - 0.5)
    right.set(xlabel="mistakes in a whole episode", ylabel="episodes")
    return figure


def plot_road(drivers: Mapping[str, Sequence[road.Driver]], error: float, horizon: int) -> Figure:
    """Some drives of each kind of driver, with the same random numbers, and their mean cost at each length of road."""
    figure, (*roads, costs) = panels(len(drivers) + 1, 3.4, 2.9)
    horizons = 2 ** np.arange(2, 1 + int(np.log2(horizon)))
    for ax, (name, several), colour in zip(roads, drivers.items(), (ORANGE, BLUE), strict=True):
        generator = torch.Generator().manual_seed(0)
        for offset in np.linspace(-0.25, 0.25, 8):  # so that the lines do not hide each other
            lanes = np.array(road.drive(several[0], horizon, generator)[0]) - road.MIDDLE
            ax.plot(lanes + offset, color=colour, linewidth=0.9)
        ax.set(title=f"{name}: eight drives", xlabel="step", ylabel="lane", ylim=(-2.5, 2.5))
        means = [np.mean([road.expected_cost(driver, int(length)) for driver in several]) for length in horizons]
        costs.loglog(horizons, means, "o", color=colour, label=name)
    costs.loglog(horizons, error * horizons**2 / 2, label="εH²/2", **EXACT)
    costs.loglog(horizons, error * horizons, ":", color="black", linewidth=1, label="εH")
    costs.set(xlabel="length of the road, H", ylabel="steps outside the middle lane")
    costs.set_xticks(horizons, horizons.astype(str))
    costs.minorticks_off()
    costs.legend()
    return figure


def _prompt_table(prompt: str) -> Html:
    return table(["The prompt"], [[prompt]])
