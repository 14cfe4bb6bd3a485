import pytest

from course_lib import WorkbookError
from course_lib.classroom.lessons.lesson5_rlhf import PROFILES, load_data
from course_lib.core.chat import whole_texts
from course_lib.tasks.summaries import (
    RougeJudge,
    count_details,
    generated_comparisons,
    generated_posts,
    read_comparisons,
    read_posts,
    response_episodes,
    true_scores,
)

POST = "POST: Ugh. A ring of my aunt's is gone. It is red. We were at the zoo. That was on Monday.\nTL;DR:"


@pytest.mark.parametrize(
    ("summary", "expected"),
    [("my aunt lost a ring", 1.5), ("my uncle lost a ring", -0.5), ("zoo, ZOO, zoo.", 0.7), ("", 0)],
)
def test_the_true_score_by_hand(summary, expected):
    assert true_scores([POST], [summary]) == pytest.approx([expected])


def test_every_post_holds_exactly_five_facts_and_posts_vary():
    posts = [post for post, _ in generated_posts(500, "a")]
    assert {count_details(post, post)[::2] for post in posts} == {(5, 0)}
    assert len(set(posts)) == 500


@pytest.mark.parametrize(("noise", "low", "high"), [(1e-6, 1, 1), (0.3, 0.8, 0.95), (1e6, 0.45, 0.55)])
def test_noise_sets_how_often_a_comparison_follows_the_true_score(noise, low, high):
    scores = [true_scores([post, post], both) for post, *both in generated_comparisons(2000, "a", noise)]
    gaps = [chosen - rejected for chosen, rejected in scores if abs(chosen - rejected) > 1e-3]
    assert low <= sum(gap > 0 for gap in gaps) / len(gaps) <= high


def test_a_post_is_on_one_side_in_both_tables_wherever_the_cue_is():
    posts = read_posts([{"prompt": f" POST: {n}\nTL;DR: ", "Summary": "x" if n else ""} for n in range(60)])
    pairs = read_comparisons(
        [{"prompt": f"POST: {n}", "chosen": "TL;DR: a", "rejected": "TL;DR: b"} for n in range(1, 60)]
    )
    assert [row[0] for row in posts.held_out] == [row[0] for row in pairs.held_out]
    assert pairs.training[0][1:] == (" a", " b")
    assert (posts.dropped, len(posts.training) + len(posts.held_out)) == (1, 59)


@pytest.mark.parametrize("strip", [True, False])
def test_prompts_are_stripped_on_request_and_one_space_joins_the_summary(model, strip):
    rows = [{"prompt": " TL;DR: ", "label": "ok", "split": split} for split in ("train", "test") * 2]
    training = read_posts(rows, strip).training
    assert whole_texts(model, response_episodes(model, training, (20, 9)))[0] == (
        "TL;DR: ok" if strip else " TL;DR: ok"
    )
    assert training[0][0] == ("TL;DR:" if strip else " TL;DR: ")


def test_a_long_post_keeps_its_cue_and_a_cut_summary_gets_no_eos(model):
    episodes = response_episodes(model, [(POST, "a long summary"), ("TL;DR:", "ok")], (16, 5))
    assert whole_texts(model, episodes) == ["POST: Ug.\nTL;DR: a lo", "TL;DR: ok"]
    assert episodes.ended.tolist() == [False, True]


def test_rouge_by_hand():
    assert RougeJudge({"post": "the cat sat down"})(["post"], ["the dog sat"]) == pytest.approx([4 / 7])


def test_a_missing_column_and_mismatched_tables_are_refused():
    with pytest.raises(WorkbookError, match="comparisons needs the columns prompt, chosen, rejected"):
        read_comparisons([{"prompt": "a", "chosen": "b"}])
    with pytest.raises(WorkbookError, match="Give comparisons"):
        load_data(PROFILES.config("smoke"), {"data": "posts.csv"})


def test_the_weak_run_has_overrides_of_its_own():
    config = PROFILES.config("smoke", {"weak_kl_coef": 0.01, "weak_steps": 7, "kl_coef": 0.3})
    assert (config.weak.kl_coef, config.weak.steps, config.skip_weak) == (0.01, 7, False)
    assert (config.ppo.kl_coef, config.ppo.steps) == (0.3, 2)
    assert PROFILES.config("full", "{weak_steps: 0}").skip_weak


def test_real_tables(real_data):
    posts, pairs = (
        read_posts(real_data / "tldr_posts.jsonl.gz"),
        read_comparisons(real_data / "tldr_comparisons.jsonl.gz"),
    )
    assert [len(rows) for rows in (posts.training, posts.held_out, pairs.training, pairs.held_out)] == [
        346,
        65,
        138,
        31,
    ]
