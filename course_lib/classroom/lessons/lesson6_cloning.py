"""Lesson 6: settings, exercises, and views of the road and of BabyAI."""

from collections.abc import Sequence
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
from course_lib.classroom.parameters import LessonConfig, Profiles
from course_lib.classroom.plots import BLUE, GREY, panels
from course_lib.classroom.text import Html, table
from course_lib.core.episodes import length_mask
from course_lib.core.errors import WorkbookError
from course_lib.core.pretrained import Precision
from course_lib.methods.cloning import CloningConfig
from course_lib.runtime.config import Count, NonNegative, Whole
from course_lib.tasks import road
from course_lib.tasks.babyai.demonstrations import bots_labels, own_labels
from course_lib.tasks.babyai.environment import ACTIONS, LEVELS, BabyAIText, Game
from course_lib.tasks.babyai.play import Played, Player, replay


@dataclass(frozen=True)
class DaggerConfig(CloningConfig):
    """The training settings are those of each round."""

    rounds: Whole = 0
    labels_per_round: Count = 300

    def unused_settings(self) -> dict[str, str]:
        unused = self.flat().keys() - {"rounds"} if self.rounds == 0 else ()
        return super().unused_settings() | dict.fromkeys(unused, "rounds is 0")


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
    n_hopeless_levels: Annotated[int, Field(ge=2)] = 8  # for players that mostly use up the step limit, which is slow
    temperature: NonNegative = 1.0  # at which the final agent plays, and is saved
    game: Game = Game()
    cloning: CloningConfig = CloningConfig(microbatch_size=None, schedule="linear", eval_every=160)
    dagger: DaggerConfig = DaggerConfig(microbatch_size=None, schedule="linear")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.other_level and Game(self.other_level).level == self.game.level:
            raise WorkbookError(f"other_level must differ from the level that is trained on, {self.game.level}.")

    def other_game(self, game: Game) -> Game:
        return game.updated({"level": self.other_level or LEVELS[game.level != LEVELS[1]]})


PUBLISHED: dict[str, Any] = {"batch_size": 64, "microbatch_size": 8, "sort_batches": 50, "eval_every": 250}
PUBLISHED |= {"frozen_encoder_share": 0, "frozen_decoder_share": 0, "train_embeddings": True}
PUBLISHED |= {"encoder_lr": None, "schedule": "cosine", "warmup": 0.01, "weight_decay": 0.01}
PROFILES = Profiles(
    BabyAILesson(),
    smoke={
        "n_examples": 12,
        "n_held_out": 2,
        "n_levels": 2,
        "n_hopeless_levels": 2,
        "max_steps": 4,
        "cloning": {"steps": 2, "batch_size": 2},
        "dagger": {"steps": 1, "batch_size": 2, "rounds": 1, "labels_per_round": 4},
    },
    full={
        "model": "google/flan-t5-large",
        "n_examples": 400_000,
        "n_held_out": 2000,
        "n_levels": 1000,
        "n_hopeless_levels": 300,
        "game": {"history": 3, "list_actions": True, "terse": False, "past_actions": 0},
        "cloning": PUBLISHED | {"steps": 6250, "lr": 5e-4, "short_first": 0},
        "dagger": PUBLISHED | {"steps": 300, "lr": 1e-4, "rounds": 2, "labels_per_round": 10_000},
    },
    parameters=("model", "data", "encoding"),
)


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
    """Return the grid after these actions, and all that a model would be told of it."""
    env, prompt, reward = replay(game, seed, actions)
    figure, (ax,) = panels(1, 3.0, 3.0)
    ending = "" if reward is None else f": solved, for a return of {reward:.2f}" if reward else ": failed"
    draw_level(ax, env, f"Step {env.get_wrapper_attr('step_count')}{ending}")
    return [figure, table(["The prompt"], [[prompt]])]


def view_step(game: Game, player: Player, episode: Played, step: int) -> list[Figure | Html]:
    """Return the moment before an action. A `step` past the episode's end shows its last."""
    step = min(step, len(episode.actions) - 1)
    env, prompt, _ = replay(game, episode.seed, episode.actions[:step])
    figure, (left, right) = panels(2, 3.8, 3.0)
    ending = "success" if episode.success else "failure"
    draw_level(left, env, f"Step {step + 1} of {len(episode.actions)}, in a {ending}")
    taken, advice = episode.actions[step], episode.advice[step]
    right.barh(ACTIONS, player([prompt])[0], color=[BLUE if action == taken else GREY for action in range(6)])
    right.set(xlim=(0, 1), xlabel="probability (blue: the action taken)")
    right.set_title(f"The bot would {ACTIONS[advice]}" if advice is not None else "The bot has no advice")
    right.invert_yaxis()
    return [figure, table(["The prompt"], [[prompt]])]


def plot_paths(game: Game, episodes: Sequence[Played]) -> Figure:
    """Return each level at its start, with the agent's path. A ring's area is the number of steps spent in its cell."""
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


def draw_drives(ax: Axes, driver: road.Driver, horizon: int, name: str) -> None:
    """Draw eight drives. Every driver gets the same random numbers."""
    generator = torch.Generator().manual_seed(0)
    for offset in np.linspace(-0.25, 0.25, 8):  # so that the lines do not hide each other
        lanes = np.array(road.drive(driver, horizon, generator)[0]) - road.MIDDLE
        ax.plot(lanes + offset, linewidth=0.9)
    ax.set(title=f"{name}: eight drives", xlabel="step", ylabel="lane", ylim=(-3.5, 3.5))
