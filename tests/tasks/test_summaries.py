import pytest

from course_lib import WorkbookError
from course_lib.classroom.lessons import lesson5_rlhf
from course_lib.classroom.lessons.lesson5_rlhf import PROFILES as SUMMARIES
from course_lib.core.chat import whole_texts
from course_lib.tasks.summaries import (
    RougeJudge,
    generated_comparisons,
    generated_posts,
    longer_one_accuracy,
    read_comparisons,
    read_posts,
    response_episodes,
    true_score,
)

POST = "POST: Ugh. A ring of my aunt's is gone. It is red. We were at the zoo. That was on Monday.\nTL;DR:"


@pytest.mark.parametrize(
    ("summary", "expected"),
    [("my aunt lost a ring", 1.5), ("my uncle lost a ring", -0.5), ("zoo, ZOO, zoo.", 0.7), ("", 0)],
)
def test_the_true_score_by_hand(summary, expected):
    assert true_score(POST, summary) == pytest.approx(expected)


def test_every_post_holds_exactly_five_facts_and_posts_vary():
    posts = generated_posts(500, "a")["prompt"]
    assert {round(true_score(post, post) - true_score("", post)) for post in posts} == {10}
    assert len(set(posts)) == 500


@pytest.mark.parametrize(("noise", "low", "high"), [(1e-6, 1, 1), (0.3, 0.8, 0.95), (1e6, 0.45, 0.55)])
def test_noise_sets_how_often_a_comparison_follows_the_true_score(noise, low, high):
    rows = zip(*generated_comparisons(2000, "a", noise).values(), strict=True)
    gaps = [gap for post, a, b in rows if abs(gap := true_score(post, a) - true_score(post, b)) > 1e-3]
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


def test_the_baselines_by_hand():
    assert longer_one_accuracy([("", "aaa", "b"), ("", "a", "bb"), ("", "a", "b"), ("", "aa", "b")]) == 0.625
    assert RougeJudge({"post": "the cat sat down"})(["post"], ["the dog sat"]) == pytest.approx([4 / 7])


def test_a_missing_column_and_mismatched_tables_are_refused():
    with pytest.raises(WorkbookError, match="comparisons needs the columns prompt, chosen, rejected"):
        read_comparisons([{"prompt": "a", "chosen": "b"}])
    with pytest.raises(WorkbookError, match="Give comparisons"):
        lesson5_rlhf.load_data(SUMMARIES["smoke"], {"data": "posts.csv"})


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
    assert longer_one_accuracy(pairs.training + pairs.held_out) == pytest.approx(0.62, abs=0.02)
