"""Playing many levels side by side: by the bot, or by an agent with the bot looking on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from minigrid.utils.baby_ai_bot import BabyAIBot, DisappearedBoxError
from torch import Tensor

from course_lib.core import ranks
from course_lib.core.fast.products import rounding_once
from course_lib.core.sampler import draw, probabilities
from course_lib.methods.evaluation import standard_error
from course_lib.policies.agent import Agent
from course_lib.tasks.babyai.environment import ACTIONS, BabyAIText, Game

Player = Callable[[list[str]], Float[Tensor, "prompts actions"]]  # gives each action's probability
BOT = None  # in place of a player: it needs the level itself, not a prompt
LEVELS_AT_ONCE = 512
PURPOSES = ("demonstrations", "more labels", "held out", "watched", "test")


def level_seeds(purpose: str, seed: int) -> range:
    """Return the seeds of the levels for one purpose, such as "test". No other purpose or seed shares any."""
    first = (seed * len(PURPOSES) + PURPOSES.index(purpose)) * 10**7
    return range(first, first + 10**7)


def at_random(prompts: list[str]) -> Float[Tensor, "prompts actions"]:
    """Return equal chances for the six actions."""
    return torch.full((len(prompts), len(ACTIONS)), 1 / len(ACTIONS))


class Remembering:
    """An agent as a player. A lost one sees the same few prompts again and again, so its answers are kept."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self._answers: dict[str, Float[Tensor, "actions"]] = {}

    def __call__(self, prompts: list[str], temperature: float = 1.0) -> Float[Tensor, "prompts actions"]:
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._answers]
        self._answers.update(zip(new, self.agent.action_probabilities(new, temperature=1), strict=True))
        return probabilities(torch.stack([self._answers[prompt] for prompt in prompts]).log(), temperature)


@dataclass
class Played:
    """One episode. `prompts[t]` was answered with `actions[t]`, where the bot would have taken `advice[t]`."""

    seed: int
    prompts: list[str] = field(default_factory=list)
    actions: list[int] = field(default_factory=list)
    advice: list[int | None] = field(default_factory=list)  # None where the bot had none, or was not asked
    reward: float = 0.0  # 1 − 0.9 × the share of the step limit that was used, or 0 for a failure

    @property
    def success(self) -> bool:
        return self.reward > 0


class Expert(BabyAIBot):
    """minigrid's bot, for one episode. It must be asked at every step, and told what was really done."""

    MOST_SEARCHES = 200  # for one action; it needs a handful, unless its planning has gone into an endless loop
    has_given_up = False

    def advise(self, last_action: int | None) -> int | None:
        """Return its action, or None if it believes the mission done, or once its plan has been ruined."""
        self.bfs_counter = 0
        try:
            action = None if self.has_given_up else int(self.replan(last_action))
        except (DisappearedBoxError, AssertionError, TimeoutError):
            action, self.has_given_up = None, True
        return action if action in range(len(ACTIONS)) else None

    def _breadth_first_search(self, *arguments: Any, **options: Any) -> Any:
        if self.bfs_counter > self.MOST_SEARCHES:
            raise TimeoutError
        return super()._breadth_first_search(*arguments, **options)


class _Episode:
    def __init__(self, game: Game, seed: int, advised: bool) -> None:
        self.env, self.played = game.make(), Played(seed)
        self.prompt, self.is_over = self.env.reset(seed=seed)[0], False
        self.expert = Expert(self.env) if advised else None
        self.generator = np.random.default_rng(seed)  # its own, so that it plays alike in any batch

    def step(self, probs: Float[Tensor, "actions"] | None) -> None:
        """Take an action with these probabilities; given None, take the bot's."""
        played = self.played
        advice = self.expert.advise(played.actions[-1] if played.actions else None) if self.expert else None
        action = advice if probs is None else int(draw(probs[None], torch.tensor([1 - self.generator.random()])))
        if action is None:
            self.is_over = True
            return
        played.prompts.append(self.prompt)
        played.actions.append(action)
        played.advice.append(advice)
        self.prompt, reward, terminated, truncated, _ = self.env.step(action)
        played.reward, self.is_over = float(reward), terminated or truncated


def play(
    game: Game, player: Player | None, seeds: Sequence[int], advised: bool = False, label: str | None = None
) -> list[Played]:
    """Return an episode for each seed. With `advised`, the bot says at each step what it would have done."""

    def play_some(rows: ranks.Indices) -> list[Played]:
        going = [_Episode(game, seeds[row], advised or player is BOT) for row in rows.tolist()]
        played = [episode.played for episode in going]
        with rounding_once():
            while going:
                answers = None if player is BOT else player([episode.prompt for episode in going])
                for row, episode in enumerate(going):
                    episode.step(None if answers is None else answers[row])
                ranks.tick(sum(episode.is_over for episode in going))
                going = [episode for episode in going if not episode.is_over]
        return played

    results: dict[int, Played] = {}
    for rows, played in ranks.each_shared(play_some, torch.arange(len(seeds)), LEVELS_AT_ONCE, label):
        results.update(zip(rows.tolist(), played, strict=True))
    return [results[row] for row in range(len(seeds))]


def replay(game: Game, seed: int, actions: Iterable[int]) -> tuple[BabyAIText, str, float | None]:
    """Return the level after these actions, its prompt, and its reward if it is over, which ends the replay."""
    env = game.make()
    prompt = env.reset(seed=seed)[0]
    for action in actions:
        prompt, reward, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            return env, prompt, float(reward)
    return env, prompt, None


def outcomes(episodes: Sequence[Played]) -> dict[str, float]:
    """Return the share of successes and the mean return, each with its standard error."""
    rewards = torch.tensor([episode.reward for episode in episodes], dtype=torch.float64)
    success = (rewards > 0).double()  # in fp32, 288 of 300 is less than 0.96
    return {
        "success": float(success.mean()),
        "success_stderr": standard_error(success),
        "mean_return": float(rewards.mean()),
        "mean_return_stderr": standard_error(rewards),
    }
