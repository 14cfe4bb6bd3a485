import random
import re

import pytest
import torch
from gymnasium.utils.env_checker import check_env
from minigrid.core.grid import Grid
from minigrid.core.world_object import Ball, Box, Door, Key, Wall

from course_lib import WorkbookError
from course_lib.classroom.lessons.lesson6_cloning import PROFILES as BABYAI
from course_lib.policies.agent import Agent
from course_lib.tasks.babyai.demonstrations import (
    bots_labels,
    demonstrations,
    game_like,
    own_labels,
    read_demonstrations,
)
from course_lib.tasks.babyai.environment import ACTIONS, LEVELS, Game, describe, write_prompt
from course_lib.tasks.babyai.examples import write_arrays
from course_lib.tasks.babyai.play import BOT, at_random, outcomes, play, replay


def always(action):
    return lambda prompts, **_: torch.eye(6)[[action] * len(prompts)]


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
@pytest.mark.parametrize("level", LEVELS)
def test_each_level_passes_the_checker_quietly_and_the_bot_solves_it(level, capsys):
    check_env(Game(level).make(), skip_render_check=True)
    assert outcomes(play(Game(level), BOT, range(15)))["success"] == 1
    assert capsys.readouterr().out == ""


def test_a_view_by_hand():
    grid = Grid(7, 7)
    things = {
        (3, 6): Key("red"),
        (3, 0): Wall(),  # behind the door
        (3, 4): Door("green", is_open=True),
        (1, 6): Wall(),
        (0, 6): Wall(),
        (5, 2): Wall(),  # on none of the three lines
        (4, 3): Box("blue"),
        (4, 6): Ball("grey"),
        (2, 5): Door("yellow", is_locked=True),
    }
    for place, thing in things.items():
        grid.set(*place, thing)
    assert describe(grid.encode()) == [
        "You carry a red key",
        "You see a wall 2 steps left",
        "You see a locked yellow door 1 step left and 1 step forward",
        "You see an open green door 2 steps forward",
        "You see a blue box 1 step right and 3 steps forward",
        "You see a grey ball 1 step right",
    ]
    assert describe(grid.encode(), terse=True) == [
        "You carry a red key",
        "wall 2 left",
        "locked yellow door 1 left 1 forward",
        "open green door 2 forward",
        "blue box 1 right 3 forward",
        "grey ball 1 right",
    ]


def test_the_published_prompt():
    rest = "Goal of the agent: go \n Observation 0: A, B, \n Action 0: drop \n Observation 1: C, \n Action 1: "
    opening = "Possible action of the agent: turn left, turn right, go forward, pick up, drop, toggle \n "
    assert write_prompt("go", [["A", "B"], ["C"]], [4]) == opening + rest
    assert write_prompt("go", [["A", "B"], ["C"]], [4], list_actions=False) == rest


def test_history_slides_and_starts_afresh_each_episode():
    env = Game(history=3).make()
    first, info = env.reset(seed=1)
    seen = [info["descriptions"]]
    for action in (0, 4, 1):
        prompt, *_, info = env.step(action)
        seen.append(info["descriptions"])
    assert prompt == write_prompt(info["mission"], seen[1:], [4, 1])
    assert env.reset(seed=2)[0] == Game().make().reset(seed=2)[0] != first
    with pytest.raises(WorkbookError, match="0 to 5"):
        env.step(6)


def test_an_episode_is_the_same_in_any_batch_and_can_be_replayed():
    together = play(Game(), at_random, range(12))
    assert play(Game(), at_random, [7]) == [together[7]]
    assert {episode.success for episode in together} == {True, False}
    for episode in together:
        assert episode.reward == pytest.approx(1 - 0.9 * len(episode.actions) / 64 if episode.success else 0)
        assert replay(Game(), episode.seed, episode.actions)[2] == episode.reward
        assert episode.success or len(episode.actions) == 64


def test_the_bot_advises_from_where_the_agent_really_is():
    """Its advice is sound if, taking over after a detour, it finishes."""
    for seed in range(8):
        env, actions = Game(history=1), [0, 0, 2]
        while replay(env, seed, actions)[2] is None:
            script = iter([*actions, *[4] * 64])
            watched = play(Game(history=64), lambda _, script=script: torch.eye(6)[[next(script)]], [seed], True)[0]
            actions.append(watched.advice[len(actions)])
        assert replay(env, seed, actions)[2] > 0.7


@pytest.mark.parametrize("level", LEVELS[:3])
def test_the_bot_survives_a_player_who_wrecks_its_plans(level):
    advice = [advice for episode in play(Game(level), at_random, range(12), advised=True) for advice in episode.advice]
    assert None in advice
    assert set(advice) - {None} <= set(range(6))


def test_a_prompt_is_labelled_once():
    assert bots_labels(["a", "b", "a", "c"], [0, 1, 0, 1], [2, None, 1, 3]) == [("a", 2), ("c", 3)]


def test_dagger_labels_the_agents_states_and_a_policy_can_demonstrate(model):
    spinner, game = Agent(model, ACTIONS), Game(history=1)
    spinner.action_probabilities = always(0)
    reached = {prompt for episode in play(game, always(0), range(20)) for prompt in episode.prompts}
    advised, own = (demonstrations(game, 30, range(20), spinner, labels) for labels in (bots_labels, own_labels))
    assert len(advised) == len(own) == 30
    assert {example.input for example in advised + own} <= reached
    assert {example.output for example in own} == {"turn left"} < {example.output for example in advised}
    assert not {example.input for example in demonstrations(game, 30, range(20))} <= reached
    assert demonstrations(game, 30, range(20)) == demonstrations(
        game, 30, range(20), labels=lambda *one: bots_labels(*one)
    )


def test_a_prompt_lists_the_last_few_actions_of_its_own_episode():
    game = Game(history=1, terse=True, past_actions=2).make()
    game.reset(seed=0)
    prompts = [game.step(action)[0] for action in (0, 1, 1)] + [game.reset(seed=1)[0]]
    assert [re.findall(r"Did: (.*) \n", prompt) for prompt in prompts] == [
        ["turn left"],
        ["turn left, turn right"],
        ["turn right, turn right"],
        [],
    ]


@pytest.mark.parametrize(("history", "terse", "past"), [(1, True, 0), (1, True, 3), (2, True, 1), (3, False, 0)])
def test_episodes_read_from_arrays_are_never_cut_in_two(history, terse, past, tmp_path):
    made = demonstrations(game := Game(history=history, terse=terse, past_actions=past), 150, range(100))
    write_arrays([e.input for e in made], [e.output for e in made], tmp_path, "bot")
    pairs = {(a.episode, b.episode) for a, b in zip(made, read_demonstrations(tmp_path), strict=True)}
    assert game_like(Game(history=4, list_actions=False, terse=not terse, past_actions=2), made) == game
    assert len(pairs) == len({true for true, _ in pairs})
    assert len({told for _, told in pairs}) >= 0.8 * len(pairs)


def test_shuffled_rows_are_refused(tmp_path):
    made = demonstrations(Game(history=1), 200, range(100))
    random.Random(0).shuffle(made)
    write_arrays([e.input for e in made], [e.output for e in made], tmp_path, "bot")
    with pytest.raises(WorkbookError, match="not in the order of play"):
        read_demonstrations(tmp_path)


def test_the_other_level_is_never_the_one_trained_on():
    config = BABYAI.config("laptop", {"level": "BabyAI-PickupLoc-v0"})
    assert config.other_game(config.game).level == "BabyAI-GoToLocal-v0"
    with pytest.raises(WorkbookError, match="must differ"):
        config.updated({"other_level": "BabyAI-PickupLoc-v0"})


def test_a_setting_of_dagger_is_named_if_there_are_no_rounds():
    with pytest.warns(UserWarning, match="since rounds is 0"):
        BABYAI.config("laptop", given := {"labels_per_round": 5}).warn_of_unused(given, BABYAI.defaults)


def test_bad_actions_and_levels(tmp_path):
    write_arrays(["a", "b"], ["drop", "go foward"], tmp_path, "bot")
    with pytest.raises(WorkbookError, match=r"Row 2 of .*bot_actions_0\.npy.*Did you mean 'go forward'"):
        read_demonstrations(tmp_path)
    with pytest.raises(WorkbookError, match="Did you mean 'BabyAI-GoToLocal-v0'"):
        Game("GoToLocal-v0")
