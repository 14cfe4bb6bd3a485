"""The one rule for runs: a call trains, and resuming is asked for."""

import json
import os
import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import course_lib
from course_lib import WorkbookError, load_policy
from course_lib.methods.cloning import Cloning
from course_lib.runtime.run import Run, StageFolder

TEXTS = [f"text {n} {'ab' * (n % 5)}" for n in range(12)]
PAIRS = [{"prompt": text, "chosen": "good", "rejected": "bad"} for text in TEXTS]
ONLINE = {"steps": 3, "batch_size": 4, "group_size": 2, "max_new_tokens": 3, "precision": "fp32"}

bc = partial(course_lib.train_bc, "base", TEXTS, steps=2, precision="fp32")
grpo = partial(course_lib.train_grpo, "base", TEXTS, **ONLINE)


@pytest.fixture(autouse=True)
def here(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny / "gpt2", "base")


def files(folder="."):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in paths if path.parts[0] != "cache"}


def record(folder, name="run.json"):
    return json.loads(Path(folder, name).read_text())


def weights(policy):
    return policy.model.state_dict()


def lengths(texts):
    return [len(text.encode()) for text in texts]


def failing_at(step):
    def reward(completions, trainer_state, **_):
        if trainer_state.global_step + 1 == step:
            raise ConnectionError("the judge is down")
        return lengths(completions)

    return reward


@pytest.mark.parametrize("resume", [None, False])
def test_a_call_trains_in_a_new_folder_whatever_its_reward_reads(resume, monkeypatch):
    def reward(texts):
        return [int(os.environ["SIGN"]) * length for length in lengths(texts)]

    for sign in ("1", "-1"):
        monkeypatch.setenv("SIGN", sign)
        grpo(reward, resume=resume)
    first, second = (record(f"runs/train_grpo/run-{n}", "results.json")["metrics"]["reward"] for n in (1, 2))
    assert first > 0 > second


@pytest.mark.parametrize("resume", [None, False])
def test_a_finished_run_moves_aside_whole_and_the_users_files_stay(resume):
    first = bc(output_dir="out", lr=0.01)
    before = files("out")
    Path("out/notes.txt").write_text("mine")
    second = bc(output_dir="out", resume=resume)
    assert files("out/attempt-1") == before
    assert Path("out/notes.txt").read_text() == "mine"
    assert record("out")["config"]["cloning.lr"] != 0.01
    assert record("out")["id"] != record("out/attempt-1")["id"]
    assert_close(weights(load_policy("out/attempt-1")), weights(first))
    assert_close(weights(load_policy("out")), weights(second))


@pytest.mark.parametrize("folder", ["out", None])
def test_a_failing_reward_loses_no_step_and_another_judge_goes_on(folder, capsys):
    unbroken = grpo(failing_at(0), output_dir="alone")
    with pytest.raises(WorkbookError, match="the judge is down"):
        grpo(failing_at(3), output_dir=folder)
    assert (
        "Step 2 of grpo is saved. To go on from there, make the same call with resume=True" in capsys.readouterr().err
    )
    resumed = grpo(lambda completions, **_: lengths(completions), output_dir=folder, resume=True)
    assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)
    said = capsys.readouterr().out
    assert "goes on from step 2 of 3" in said
    assert "code is not" in said


def test_an_unfinished_run_is_refused_with_both_choices():
    with pytest.raises(WorkbookError, match="judge is down"):
        grpo(failing_at(2), output_dir="out")
    before = files("out")
    with pytest.raises(WorkbookError, match=r"unfinished.*resume=True.*resume=False"):
        grpo(lengths, output_dir="out")
    assert files("out") == before
    grpo(lengths, output_dir="out", resume=False)
    assert files("out/attempt-1") == before


def test_a_run_that_saved_nothing_does_not_block_its_correction():
    with pytest.raises(WorkbookError, match="judge is down"):
        grpo(failing_at(1), output_dir="out")
    grpo(lengths, output_dir="out")
    assert not Path("out/attempt-1").exists()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (partial(course_lib.train_bc, "base", "missing.csv"), "no file"),
        (partial(course_lib.train_bc, "/no/such/model", TEXTS), "Cannot load"),
        (partial(grpo, lambda texts: 1 / 0), "ZeroDivisionError"),
        (partial(course_lib.train_grpo, "base", ["long" * 40], lengths), "limit"),
        (partial(course_lib.train_bc, "out", TEXTS), "contains out"),
        (partial(course_lib.train_dpo, "out/policy", PAIRS), "contains out/policy"),
        (partial(grpo, [lengths, "out/policy"]), "contains out/policy"),
    ],
)
def test_bad_input_moves_nothing_and_leaves_no_folder(call, cause):
    bc(output_dir="out")
    before = files()
    with pytest.raises(WorkbookError, match=cause):
        call(output_dir="out")
    assert files() == before
    if "contains" not in cause:
        with pytest.raises(WorkbookError, match=cause):
            call()
        assert not list(Path().glob("runs/*/*"))


def test_the_models_own_folder_and_a_strangers_results_are_refused():
    Path("out").mkdir()
    Path("out/results.json").write_text("mine")
    before = files()
    for folder, cause in (("base", "contains base"), ("out", r"results\.json, but no run\.json")):
        with pytest.raises(WorkbookError, match=cause):
            bc(output_dir=folder, resume=False)
    assert files() == before


def test_resuming_finds_the_latest_run_of_these_settings(capsys):
    bc(lr=0.01), bc(lr=0.01), bc(lr=0.02), bc(seed=1)
    before, _ = files(), capsys.readouterr()
    for settings, number in (({"lr": 0.01}, 2), ({"lr": 0.02}, 3), ({"seed": 1}, 4)):
        policy = bc(resume=True, **settings)
        assert f"run-{number}." in capsys.readouterr().out
        assert_close(weights(policy), weights(load_policy(f"runs/train_bc/run-{number}")))
    assert files() == before
    bc(resume=True)
    assert "no run to resume" in capsys.readouterr().out
    bc(resume=True, seed=1, steps=3)
    assert record("runs/train_bc/run-4", "results.json")["config"]["cloning.steps"] == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"steps": 1}, "steps was 2, now 1"),
        ({"steps": 4, "batch_size": 4}, "batch_size was 16, now 4"),
        ({"lr": 0.1}, "lr was 0.0001, now 0.1"),
        ({"text": "text"}, "columns.text was None, now 'text'"),
        ({"data": TEXTS[1:]}, "data has other contents"),
        ({"model": "tuned/policy"}, "other weights"),
    ],
)
def test_resuming_refuses_a_difference_by_name(change, cause):
    bc(output_dir="out")
    shutil.copytree("out", "tuned")
    before = files()
    with pytest.raises(WorkbookError, match=cause):
        course_lib.train_bc(**{"model": "base", "data": TEXTS, **bc.keywords} | change, output_dir="out", resume=True)
    assert files() == before


def test_the_model_may_move_and_round_differently(capsys):
    bc(output_dir="out")
    model = course_lib.load_model("base", "fp32")
    for weight in model.parameters():
        weight.data = weight.data * (1 + torch.randn_like(weight) * 2**-23)
    Path("base").rename("moved")
    for source in ("./moved/", model):
        course_lib.train_bc(source, TEXTS, **bc.keywords, output_dir="out", resume=True)
        assert "only loaded" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["{}", '{"format": 2}', "[]"])
def test_a_damaged_record_is_named(text):
    bc(output_dir="out")
    Path("out/run.json").write_text(text)
    with pytest.raises(WorkbookError, match=r"run\.json.*damaged"):
        bc(output_dir="out")


def test_a_cell_that_is_run_again_trains_and_sets_the_later_stages_aside(model, episodes):
    def cell(stage, lr=0.01):
        if stage == "call":
            return bc(output_dir=StageFolder(run, stage), lr=lr)
        return Cloning(model, episodes, steps=2, lr=lr).fit(run, stage)

    def stages(folder):
        return {path.name for path in Path(folder).glob("*/*") if path.parent.name in ("checkpoints", "stages")}

    Run("lesson", {}, "out").write_results({})
    for resume in (None, True):  # under True, each stage's first time only loads
        run = Run("lesson", {}, "out", resume=resume)
        first = [cell(stage) for stage in ("one", "two", "call", "four")]
        run.write_results({})
    assert [path.name for path in Path("out").glob("attempt-*")] == ["attempt-1"]

    assert not torch.equal(cell("call", lr=0.1).model.embeddings, first[2].model.embeddings)
    assert (stages("out"), stages("out/attempt-2")) == ({"one", "two", "call"}, {"call", "four"})
    assert not torch.equal(cell("two", lr=0.1).model.embeddings, first[1].model.embeddings)
    assert (stages("out"), stages("out/attempt-3")) == ({"one", "two"}, {"two", "call"})
    assert {line["stage"] for line in run.log("one").all()} == {"one", "two"}
    assert len(run.log("two").read()) == 1
    assert not Path("out/results.json").exists()


def test_a_notebook_does_not_write_into_a_run_that_replaced_its_own(model, episodes):
    run = Run("lesson", {}, "out")
    Cloning(model, episodes, steps=1).fit(run)
    run.write_results({})
    bc(output_dir="out")
    with pytest.raises(WorkbookError, match="taken out over"):
        Cloning(model, episodes, steps=1).fit(run)


def test_a_finished_run_without_checkpoints_is_not_trained_again_in_silence():
    bc(output_dir="out")
    shutil.rmtree("out/checkpoints")
    with pytest.raises(WorkbookError, match=r"lost the checkpoints.*load_policy"):
        bc(output_dir="out", resume=True)


@pytest.mark.parametrize(
    "change",
    [{"table": pd.DataFrame({"a": [2]})}, {"options": Namespace(penalty=2)}, {"kl_budget": 2}, {"teacher": "llama"}],
)
def test_resuming_compares_a_learners_own_arguments(change, tiny, model, episodes):
    class Mine(Cloning):
        def __init__(self, base, table, options, kl_budget, teacher):
            super().__init__(base, episodes, steps=1)

    def train(teacher="gpt2", **arguments):
        usual = {"table": pd.DataFrame({"a": [1]}), "options": Namespace(penalty=1), "kl_budget": 1}
        learner = Mine(model, teacher=course_lib.load_model(tiny / teacher), **usual | arguments)
        course_lib.train(learner, "out", resume=True)

    train(), train()
    with pytest.raises(WorkbookError, match=f"arguments.{next(iter(change))}"):
        train(**change)
