import pytest
import torch
from torch.testing import assert_close

from course_lib import WorkbookError, rollout
from course_lib.core.heads import Critic
from course_lib.core.sampler import sample
from course_lib.runtime.launch import launch


class Countdown:
    """It says how many turns are left, and pays as many."""

    def reset(self, turns):
        self.left = turns
        return "go"

    def step(self, action):
        self.left -= 1
        return f"<eos>{self.left}", self.left + 1, self.left == 0


@pytest.fixture
def forced(model):
    """After any token it writes "a", and after "a" it ends."""
    (a,), model.allowed = model.encode(["a"])[0], torch.zeros(257, 257, dtype=torch.bool)
    model.allowed[:, a], model.allowed[a, a], model.allowed[a, 0] = True, False, True
    return model


def test_many_turns_by_hand(forced):
    episodes = rollout(forced, [{"turns": n} for n in (2, 1, 5)], environment=Countdown, max_turns=3)
    texts = [forced.tokenizer.decode(row[:n]) for row, n in zip(episodes.tokens, episodes.lengths, strict=True)]
    assert texts == ["goa<eos><eos>1a<eos>", "goa<eos>", "goa<eos><eos>4a<eos><eos>3a<eos>"]
    assert [forced.tokenizer.decode(row) for row in episodes.responses] == ["a<eos>" * n for n in (2, 1, 3)]
    assert episodes.lengths.tolist() == [12, 4, 20]  # the environment's "<eos>" is five characters of text
    assert episodes.at_actions(episodes.rewards).tolist() == [0, 2, 0, 1, 0, 1, 0, 5, 0, 4, 0, 3]
    assert episodes.ended.tolist() == [True, True, False]


def test_an_episode_that_outgrows_the_context_is_cut(forced):
    episodes = rollout(forced, [{"turns": 99}] * 2, environment=Countdown, max_turns=99, max_new_tokens=[2, 20])
    assert all(100 < length <= forced.context for length in episodes.lengths)
    assert not episodes.ended.any()


@pytest.mark.parametrize("is_fast", ["1", "0"])
def test_the_notes_of_every_turn_are_those_of_a_training_pass(any_model, is_fast, monkeypatch):
    monkeypatch.setenv("WORKBOOK_FAST", is_fast)
    (critic := Critic(16)).head.weight.data.normal_()
    options = {"max_new_tokens": [2, 5, 3], "reference": any_model, "critic": critic}
    episodes = rollout(any_model, [{"turns": n} for n in (3, 1, 2)], environment=Countdown, seed=0, **options)
    assert episodes.action_mask.sum(1).tolist() == [6, 5, 6]
    log_probs = episodes.at_positions(any_model.log_probs(episodes))
    values = episodes.at_positions(critic(episodes, any_model.states(episodes)))
    expected = {"log_prob": log_probs, "value": values, "reference_log_prob": log_probs}
    assert_close(dict(episodes.notes), expected, atol=1e-3, rtol=1e-3)


def test_a_prompt_and_a_reward_are_an_environment_of_one_turn(model):
    class OneTurn:
        def reset(self, prompt):
            return prompt

        def step(self, action):
            return "", len(action), True

    prompts = ["a", "", "bcd"]
    scored = rollout(model, prompts, lambda prompts, responses: list(map(len, responses)), seed=3)
    played = rollout(model, [{"prompt": prompt} for prompt in prompts], environment=OneTurn, seed=3)
    assert scored.responses == sample(model, model.encode(prompts), max_new_tokens=20, seed=3).responses
    assert_close([scored.tokens, scored.rewards, scored.notes], [played.tokens, played.rewards, played.notes])


def test_two_processes_play_the_same_episodes(model, tmp_path):
    class Game:  # made here, so that it travels to the workers whole
        def reset(self, turns):
            self.left = turns
            return "go"

        def step(self, action):
            self.left -= 1
            return action[::-1], self.left, self.left == 0

    def play(report=None):
        episodes = rollout(model, [{"turns": n} for n in (1, 3, 2)], environment=Game, max_new_tokens=3, seed=1)
        return episodes.tokens, episodes.rewards, episodes.action_mask

    assert_close(launch(2, tmp_path, play), play())


@pytest.mark.parametrize(
    "step", [lambda self, action: 1 / 0, lambda self, action: ("a", 1), lambda self, action: ("a", float("nan"), True)]
)
def test_a_failing_environment_is_named_with_its_episode_and_turn(model, step):
    with pytest.raises(WorkbookError, match="episode 0 failed at turn 1"):
        rollout(model, [{"turns": 1}], environment=type("Broken", (Countdown,), {"step": step}))
