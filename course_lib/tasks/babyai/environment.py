"""A BabyAI level as text: what the agent sees, and a Gymnasium environment whose observation is a prompt."""

import contextlib
import io
import re
import string
from collections import deque
from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium
import minigrid  # noqa: F401  (importing it registers the levels)
import numpy as np
from jaxtyping import UInt8
from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT, STATE_TO_IDX
from pydantic.dataclasses import dataclass

from course_lib.core.errors import WorkbookError, unknown
from course_lib.runtime.config import Config, Count, Whole

ACTIONS = ("turn left", "turn right", "go forward", "pick up", "drop", "toggle")  # in minigrid's order
DOOR_STATES = {index: state for state, index in STATE_TO_IDX.items()}
NOTHING = ("unseen", "empty")
FILLER = re.compile(r"You see an? | steps?| and")  # they tell nothing, and are half of a sentence's tokens


def describe(view: UInt8[np.ndarray, "across deep 3"], terse: bool = False) -> list[str]:
    """Return a view as sentences. A cell is (kind, colour, state), and the agent is in the middle of the last row."""
    size = len(view)
    middle, last = size // 2, size - 1
    cells = {(x - middle, last - y): view[x, y].tolist() for x in range(size) for y in range(size)}
    things = {place: cell for place, cell in cells.items() if IDX_TO_OBJECT[cell[0]] not in NOTHING}
    carried = things.pop((0, 0), None)  # minigrid shows it in the agent's own cell
    walls = {place for place, cell in things.items() if IDX_TO_OBJECT[cell[0]] == "wall"}

    sentences = [] if carried is None else [f"You carry {_name(*carried)}"]
    for right, forward in ((0, 1), (-1, 0), (1, 0)):
        line = ((right * distance, forward * distance) for distance in range(1, size))
        first = next((place for place in line if place in things), None)
        if first in walls:
            sentences.append(f"You see a wall {_place(*first)}")
    objects = [f"You see {_name(*cell)} {_place(*place)}" for place, cell in things.items() if place not in walls]
    return [FILLER.sub("", sentence) if terse else sentence for sentence in sentences + objects]


def write_prompt(
    mission: str,
    observations: Sequence[Sequence[str]],
    actions: Sequence[int],
    list_actions: bool = True,
    terse: bool = False,
) -> str:
    """Return a prompt in which each observation is followed by its action, and the last is the model's to write.

    Any `actions` that are older than the first observation are listed before it.
    """
    prompt = f"Possible action of the agent: {', '.join(ACTIONS)} \n " if list_actions else ""
    prompt += f"Goal: {mission}" if terse else f"Goal of the agent: {mission}"
    taken = [*(ACTIONS[action] for action in actions), ""]
    if earlier := taken[: -len(observations)]:
        prompt += f" \n Did: {', '.join(earlier)}"
    for index, (sentences, action) in enumerate(zip(observations, taken[-len(observations) :], strict=True)):
        seen, done = ("View", "Action") if terse else (f"Observation {index}", f"Action {index}")
        prompt += f" \n {seen}: {''.join(f'{sentence}, ' for sentence in sentences)}\n {done}: {action}"
    return prompt


def _name(kind: int, colour: int, state: int) -> str:
    name = f"{IDX_TO_COLOR[colour]} {IDX_TO_OBJECT[kind]}"
    if IDX_TO_OBJECT[kind] == "door":
        name = f"{DOOR_STATES[state]} {name}"
    return f"an {name}" if name[0] in "aeiou" else f"a {name}"


def _place(right: int, forward: int) -> str:
    moves = ((abs(right), "right" if right > 0 else "left"), (forward, "forward"))
    return " and ".join(f"{steps} step{'s' * (steps > 1)} {way}" for steps, way in moves if steps)


LEVELS = tuple(f"BabyAI-{name}-v0" for name in ("GoToLocal", "PickupLoc", "PutNextLocal", "UnlockLocal"))
LONGEST_OBSERVATION = 4000  # characters: an object in each of the 49 cells, and the mission


class BabyAIText(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """The prompt has the mission and the game's last `history` observations. Actions are indices into `ACTIONS`.

    `info` has the `mission`, and the latest observation's sentences as `descriptions`.
    """

    def __init__(self, env: gymnasium.Env, game: "Game") -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, game=game)
        gymnasium.Wrapper.__init__(self, env)
        self.game = game
        self.action_space = gymnasium.spaces.Discrete(len(ACTIONS))
        self.observation_space = gymnasium.spaces.Text(game.history * LONGEST_OBSERVATION, charset=string.printable)
        self._seen: deque[list[str]] = deque(maxlen=game.history)
        self._taken: deque[int] = deque(maxlen=game.history - 1 + game.past_actions)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        with contextlib.redirect_stdout(io.StringIO()):  # minigrid reports each layout that it rejects
            observation, _ = self.env.reset(seed=seed, options=options)
        self._seen.clear()
        self._taken.clear()
        return self._observe(observation)

    def step(self, action: int) -> tuple[str, SupportsFloat, bool, bool, dict[str, Any]]:
        if action not in range(len(ACTIONS)):
            raise WorkbookError(f"An action is a number from 0 to 5 ({', '.join(ACTIONS)}), not {action!r}.")
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self._taken.append(int(action))
        prompt, info = self._observe(observation)
        return prompt, reward, terminated, truncated, info

    def picture(self, tile_size: int = 32) -> UInt8[np.ndarray, "height width 3"]:
        """Return the whole grid, with the agent's view lit."""
        return self.get_wrapper_attr("get_frame")(highlight=True, tile_size=tile_size)

    def _observe(self, observation: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        self._seen.append(describe(observation["image"], self.game.terse))
        prompt = write_prompt(observation["mission"], self._seen, self._taken, self.game.list_actions, self.game.terse)
        return prompt, {"mission": observation["mission"], "descriptions": list(self._seen[-1])}


@dataclass(frozen=True)
class Game(Config):
    """A level, and how it is put into words. Each seed lays the level out differently."""

    level: str = LEVELS[0]
    history: Count = 3  # observations in a prompt
    list_actions: bool = True  # whether a prompt opens with the six actions
    max_steps: Count | None = None  # None is the level's usual limit
    terse: bool = False  # "red ball 2 left 1 forward" for "You see a red ball 2 steps left and 1 step forward"
    past_actions: Whole = 0  # actions from before the oldest observation: a memory that costs three tokens a step

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.level not in gymnasium.registry or not self.level.startswith("BabyAI-"):
            raise unknown("level", self.level, LEVELS)

    @property
    def step_limit(self) -> int:
        env = self.make()
        env.reset(seed=0)  # which is when a level works it out
        return env.get_wrapper_attr("max_steps")

    def make(self) -> BabyAIText:
        """Return the Gymnasium environment."""
        limit = {"max_steps": self.max_steps} if self.max_steps else {}
        return BabyAIText(gymnasium.make(self.level, disable_env_checker=True, **limit), self)
