"""The `train_*` functions, called as a user would."""

import json
import random
import re
import runpy
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import course_lib
from course_lib import WorkbookError, load_policy
from course_lib.core.fast import caches
from course_lib.core.rewards import with_dense_rewards
from course_lib.data.texts import Columns, read_texts
from course_lib.policies.text_policy import TextPolicy
from course_lib.recipes.reports import episodes_and_report
from course_lib.tasks.ratings import generated_ratings, rank_correlation

TEXTS = ["x" + "".join(random.Random(n).choices("ab", k=6)) for n in range(100)]
RATED = {"text": TEXTS, "stars": [100 + 10 * text.count("a") for text in TEXTS]}
CHAT = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "bb"},
    {"role": "user", "content": "c"},
    {"role": "assistant", "content": "d"},
    {"role": "user", "content": "thanks"},
]


def count_a(texts):
    return [text.count("a") for text in texts]


def mean_a(policy, **settings):
    return sum(count_a(policy.generate(["x"] * 64, max_new_tokens=6, **settings))) / 64


@pytest.mark.slow
def test_the_readmes_snippet(tmp_path, monkeypatch):
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    (tmp_path / "snippet.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    generated_ratings(12, seed=0).to_csv(tmp_path / "ratings.csv", index=False)
    monkeypatch.chdir(tmp_path)
    policy = runpy.run_path("snippet.py")["policy"]
    assert load_policy("steered").generate(["A view"], seed=0) == policy.generate(["A view"], seed=0)


@pytest.mark.parametrize(
    ("reward", "dense"), [("stars", False), pytest.param(count_a, False, marks=pytest.mark.slow), (count_a, True)]
)
def test_ilql_steers_both_ways_from_a_column_or_a_function(tiny, tmp_path, reward, dense):
    settings = {"steps": 150, "lr": 5e-3, "cloning": {"tuning": "full", "lr": 0.02, "steps": 40}, "top_k": 2}
    policy = course_lib.train_ilql(tiny / "gpt2", RATED, reward, output_dir=tmp_path, dense=dense, **settings)
    assert mean_a(policy, beta=-6) + 0.5 < mean_a(policy, beta=0) < mean_a(policy) - 0.5  # 3 standard errors
    assert load_policy(tmp_path).generate(["x"], seed=0) == policy.generate(["x"], seed=0)
    assert json.loads((tmp_path / "results.json").read_text())["data"]["rows kept"] == 100

    episodes, _, _ = episodes_and_report(policy.model, read_texts(RATED, Columns()), 16)
    assert dense or rank_correlation(policy.predicted_scores(episodes), torch.tensor(RATED["stars"])) > 0.4


def test_states_on_disk_train_the_same_heads(tiny, tmp_path, monkeypatch):
    def heads(name):
        return course_lib.train_ilql(
            tiny / "gpt2", RATED, "stars", output_dir=tmp_path / name, steps=5, clone_first=False
        ).heads

    in_memory = heads("a")
    cached = set((tmp_path / "cache").rglob("*"))
    monkeypatch.setattr(caches, "MAX_BYTES_IN_MEMORY", 100)
    assert_close(heads("b").state_dict(), in_memory.state_dict(), atol=0, rtol=0)
    assert set((tmp_path / "cache").rglob("*")) == cached


def test_only_the_agents_turns_are_actions_and_dense_rewards_add_up(model):
    episodes, report, _ = episodes_and_report(
        model, read_texts([{"messages": CHAT}, {"messages": CHAT[:1]}], Columns()), 99
    )
    assert model.tokenizer.decode(episodes.tokens[0]) == "User: a\nAssistant: bb<eos>\nUser: c\nAssistant: d<eos>"
    assert model.tokenizer.decode(episodes.actions) == " bb<eos> d<eos>"
    assert report["rows dropped for no text"] == "1 (first: Row 2 of the table)"
    dense = with_dense_rewards(lambda texts: [len(text) for text in texts], model, episodes)
    assert dense.at_actions(dense.rewards).tolist() == [1, 1, 1, len("\nUser: c\nAssistant:"), 1, 1, 0]


def test_a_prompt_is_no_action_and_a_cut_is_counted(model):
    rows = {"Question": ["ab", "ab"], "answer": ["c", "d" * 20]}
    episodes, report, _ = episodes_and_report(model, read_texts(rows, Columns(prompt="question", response="answer")), 8)
    assert [model.tokenizer.decode(row) for row in episodes.responses] == [" c<eos>", " ddddd"]
    assert report["rows cut at 8 tokens"] == 1


def test_bc_learns_a_conversation_from_a_csv_file(tiny, tmp_path):
    pd.DataFrame({"messages": [json.dumps(CHAT)] * 2}).to_csv(tmp_path / "a.csv", index=False)
    policy = course_lib.train_bc(tiny / "llama", tmp_path / "a.csv", output_dir=tmp_path / "out", lr=0.02, steps=80)
    assert policy.generate([CHAT[:1], CHAT[:3]], temperature=0) == [" bb", " d"]


def test_bc_makes_an_agent_of_an_encoder_decoder(tiny, tmp_path):
    rows = {"input": ["aaa", "zz"], "output": ["go", "no"]}
    course_lib.train_bc(tiny / "t5", rows, actions=["no", "go"], output_dir=tmp_path, lr=0.01, steps=60)
    assert load_policy(tmp_path).action_probabilities(rows["input"]).argmax(1).tolist() == [1, 0]


@pytest.mark.parametrize("rated", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_reward_model_ranks_and_ppo_takes_it_from_its_folder(tiny, tmp_path, rated):
    pairs = [{"prompt": text, "chosen": "good", "rejected": "bad"} for text in TEXTS]
    ratings = [{"text": f"{text} {word}", "stars": len(word)} for text in TEXTS for word in ("good", "bad")]
    arguments = (ratings, "stars") if rated else (pairs,)
    reward = course_lib.train_reward_model(tiny / "gpt2", *arguments, output_dir=tmp_path / "rm", lr=0.01)
    good, bad = reward(["xbbbbba good", "xbbbbba bad"])
    assert good > bad + 1
    assert json.loads((tmp_path / "rm" / "results.json").read_text())["metrics"]["held_out_accuracy"] == 1

    small = {"steps": 1, "batch_size": 4, "minibatch_size": 4}
    for name, given in (("function", reward), ("folder", tmp_path / "rm")):
        course_lib.train_ppo(tiny / "neox", ["x"], given, output_dir=tmp_path / name, **small)
    first, second = (json.loads((tmp_path / name / "results.json").read_text()) for name in ("function", "folder"))
    assert first["metrics"]["reward"] == pytest.approx(second["metrics"]["reward"], abs=1e-3)


def test_ppo_raises_a_reward(tiny, tmp_path):
    def letters(texts):
        return [sum(map(str.isascii, text)) / 3 for text in texts]

    policy = course_lib.train_ppo(
        tiny / "gpt2", ["x"], letters, output_dir=tmp_path, steps=25, lr=0.01, response_length=(6, 6)
    )
    scores = [json.loads(line)["reward"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert scores[-1] > scores[0] + 0.3
    assert load_policy(tmp_path).generate(["x"], seed=0) == policy.generate(["x"], seed=0)


def test_lhts_raises_the_likelihood(tiny, model, tmp_path):
    policy = course_lib.train_lhts(
        tiny / "gpt2",
        output_dir=tmp_path,
        start="base",
        temperature=0.6,
        horizon=1,
        tuning="full",
        lr=0.01,
        steps=60,
        batch_size=128,
        context=4,
    )
    samples = (one.sample([""] * 200) for one in (TextPolicy(model, policy.sampling), policy))
    before, after = (model.log_probs(episodes).mean() for episodes in samples)
    assert after > before + 0.2


@pytest.mark.parametrize(
    ("data", "reward", "settings", "said"),
    [
        ({"text": ["a", "b"], "stars": [3, 3]}, "stars", {}, "All 2 rewards are 3"),
        (TEXTS, lambda texts: [0] * len(texts), {}, "All 100 rewards are 0"),
        ({"text": [], "stars": []}, "stars", {}, "no rows"),
        (TEXTS, lambda texts: {}["key"], {}, "raised KeyError"),
        (RATED, "star", {}, "Did you mean 'stars'"),
        (RATED, [1, 2], {}, "a column's name or a function"),
        (RATED, "stars", {"dense": True}, "need a function"),
        (RATED, "stars", {"step": 3}, "Did you mean 'steps'"),
        ({"messages": ["hello"], "stars": [1]}, "stars", {}, "Row 1 of the table is not a list of messages"),
    ],
)
def test_bad_input_is_explained_before_any_training(tiny, tmp_path, data, reward, settings, said):
    with pytest.raises(WorkbookError, match=said):
        course_lib.train_ilql(tiny / "gpt2", data, reward, output_dir=tmp_path, **settings)
    assert not (tmp_path / "checkpoints").exists()
