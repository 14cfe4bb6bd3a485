"""The bot's labels: on its own games, or, in DAgger (Ross et al. 2011), wherever the agent went."""

import re
import warnings
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from course_lib.core.errors import WorkbookError, unknown
from course_lib.core.ranks import progress_bar
from course_lib.policies.agent import Agent
from course_lib.runtime.digests import digest
from course_lib.runtime.storage import cached
from course_lib.tasks.babyai.environment import ACTIONS, Game
from course_lib.tasks.babyai.examples import Example, read_examples
from course_lib.tasks.babyai.play import BOT, Remembering, play

MISSION = re.compile(r"Goal(?: of the agent)?: (.*)")
TURN = re.compile(r"\n (?:Observation \d+|View):")
EARLIER = re.compile(r"\n Did: (.*)")

Labels = Callable[[list[str], list[int], list[int | None]], list[tuple[str, int]]]  # of one episode


def bots_labels(states: list[str], actions: list[int], advice: list[int | None]) -> list[tuple[str, int]]:
    """Return the first advice given in each state: an agent that goes in circles needs no label on every round."""
    labels: dict[str, int] = {}
    for state, advised in zip(states, advice, strict=True):
        if advised is not None:
            labels.setdefault(state, advised)
    return list(labels.items())


def own_labels(states: list[str], actions: list[int], advice: list[int | None]) -> list[tuple[str, int]]:
    """Return the player's own actions as labels."""
    return list(zip(states, actions, strict=True))


def demonstrations(
    game: Game, n_labels: int, seeds: range, player: Agent | None = BOT, labels: Labels = bots_labels
) -> list[Example]:
    """Return labelled prompts. `player` decides where the games go, and `labels` what should be done there."""

    def collect() -> list[Example]:
        choose = BOT if player is BOT else Remembering(player)
        size = min(max(n_labels // 14, 8), 256)  # levels at once: few enough that little is played in vain
        examples: list[Example] = []
        with progress_bar("Labelling", n_labels) as bar:
            for first in range(0, len(seeds), size):
                new = [
                    Example(prompt, ACTIONS[action], episode.seed, f"A prompt of level {episode.seed}")
                    for episode in play(game, choose, seeds[first : first + size], advised=True)
                    for prompt, action in labels(episode.prompts, episode.actions, episode.advice)
                ][: n_labels - len(examples)]
                if not new:
                    raise WorkbookError(f"The bot has no advice on {game.level}. Choose another level.")
                examples += new
                bar.update(len(new))
                if len(examples) == n_labels:
                    break
        return examples

    if player is not BOT or labels is not bots_labels:  # only the bot's own games are cached
        return collect()
    wording = play(game, BOT, seeds[:1])[0].prompts  # so that a change in how prompts are written is noticed
    key = digest(game, wording, version("minigrid"), n_labels, str(seeds))
    return [Example(*row) for row in cached("demonstrations", key, collect)]


def read_demonstrations(
    source: Any, input_column: str | None = None, output_column: str | None = None
) -> list[Example]:
    """Return the examples in `.npy` pairs or a table. With no `episode` column, the prompts tell episodes apart."""
    examples = read_examples(source, input_column, output_column)
    examples = [example._replace(output=example.output.strip()) for example in examples]
    for example in examples:
        if example.output not in ACTIONS:
            raise WorkbookError(f"{example.where}: {unknown('action', example.output[:60], ACTIONS)}")
    return _with_episodes(examples) if examples[0].episode is None else examples


def game_like(game: Game, examples: Sequence[Example]) -> Game:
    """Return `game` with its prompts written as these are. An agent must play in the format that it learned."""
    turns = [len(TURN.findall(example.input)) for example in examples]
    if max(turns) == 0:
        warnings.warn("These prompts are not in BabyAI-Text's format, in which the agent will play.", stacklevel=2)
        return game
    list_actions = examples[0].input.startswith("Possible action")
    terse = "\n View:" in examples[0].input
    past = max(len(match[1].split(",")) if (match := EARLIER.search(one.input)) else 0 for one in examples)
    return game.updated({"history": max(turns), "list_actions": list_actions, "terse": terse, "past_actions": past})


def _with_episodes(examples: Sequence[Example]) -> list[Example]:
    """Number the episodes. One begins where the mission changes, or where a history starts afresh.

    Rows must be in the order of play. Two episodes in a row may be taken for one, which does no harm.
    """
    remembers = [len(TURN.findall(example.input)) > 1 or "\n Did: " in example.input for example in examples]
    numbered, episode, last_mission, has_history = [], 0, None, any(remembers)
    for example, has_past in zip(examples, remembers, strict=True):
        mission = match[1] if (match := MISSION.search(example.input)) else None
        episode += mission != last_mission or (has_history and not has_past)
        numbered.append(example._replace(episode=None if mission is None else episode))
        last_mission = mission
    if episode > 0.9 * len(examples) > 20:
        raise WorkbookError(
            "The rows are not in the order of play, so whole episodes cannot be held out. "
            "Give a table with an `episode` column."
        )
    return numbered
