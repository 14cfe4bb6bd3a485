import random

import pytest
import torch

from course_lib import WorkbookError
from course_lib.core.episodes import build_episodes, per_action, returns_to_go

EOS = 0


def test_eos_is_an_action_though_padding_looks_the_same():
    episodes = build_episodes([[5], [5]], [[7, EOS], [7, 8, 9]], EOS).with_scores([2, 1])
    assert episodes.tokens[0].tolist() == [5, 7, EOS, EOS]
    assert episodes.action_mask[0].tolist() == [1, 1, 0]
    assert episodes.rewards.tolist() == [[0, 2, 0], [0, 0, 1]]
    assert episodes.ended.tolist() == [True, False]


def test_an_empty_prompt_answered_by_eos_is_one_action(model):
    episodes = build_episodes([[]], [[EOS]], EOS).with_scores([3])
    assert episodes.rewards.tolist() == [[3]]
    assert episodes.is_last.tolist() == [True]
    assert model.log_probs(episodes).shape == (1,)
    assert model.log_probs(episodes).isfinite().all()


def test_a_cut_response_keeps_context_and_gets_no_eos():
    episodes = build_episodes([[1, 2, 3]], [[*range(10, 29), EOS]], EOS, limit=8)
    assert episodes.tokens.tolist() == [[1, 2, 3, 10, 11, 12, 13, 14]]
    assert episodes.action_mask.tolist() == [[0, 0, 1, 1, 1, 1, 1]]
    assert not episodes.ended.item()


def test_a_long_post_is_shortened_and_its_cue_stays(model):
    prompt, response = model.encode(["POST: " + "word " * 50 + "TL;DR:", " ok"])
    episodes = build_episodes([prompt], [[*response, EOS]], EOS, limit=24)
    assert model.decode(episodes.tokens.tolist()) == ["POST: wordord TL;DR: ok"]
    assert episodes.ended.item()


@pytest.mark.parametrize("seed", range(20))
def test_the_flat_views_match_plain_lists(seed):
    rng = random.Random(seed)
    prompts = [[rng.randrange(3) for _ in range(rng.randint(1, 5))] for _ in range(rng.randint(1, 5))]
    responses = [[rng.randrange(3) for _ in range(rng.randint(1, 5))] for _ in prompts]
    scores = [float(rng.randint(-3, 3)) for _ in prompts]
    episodes = build_episodes(prompts, responses, EOS).with_scores(scores)
    assert episodes.responses == responses
    assert episodes[[len(prompts) - 1]].responses == responses[-1:]
    assert episodes.previous.tolist() == [t for p, r in zip(prompts, responses, strict=True) for t in [p[-1], *r[:-1]]]
    assert episodes.is_last.tolist() == [i == len(r) - 1 for r in responses for i in range(len(r))]
    assert episodes.at_actions(episodes.rewards)[episodes.is_last].tolist() == scores == episodes.returns.tolist()


def test_returns_to_go():
    assert returns_to_go(torch.tensor([[-1.0, -1, -2]])).tolist() == [[-4, -3, -2]]


@pytest.mark.parametrize(("scores", "cause"), [([1], "1 scores for 2"), ([1, float("nan")], "episode 1 is nan")])
def test_bad_scores_are_refused(scores, cause):
    with pytest.raises(WorkbookError, match=cause):
        build_episodes([[1], [1]], [[2], [2]], EOS).with_scores(scores)


@pytest.mark.parametrize(("length", "sizes"), [(10, [5]), (16_000, [2, 2, 1]), (40_000, [1] * 5)])
def test_long_episodes_are_read_a_few_at_a_time(length, sizes):
    episodes, seen = build_episodes([[1] * length] * 5, [[2], [3], [4], [5], [6]], EOS), []

    def actions_of(batch):
        seen.append(len(batch))
        return batch.actions

    assert per_action(actions_of, episodes, 32)[:, -1].tolist() == [2, 3, 4, 5, 6]
    assert seen == sizes
