"""A call and its folder: what is found again, what is left alone, and what a user's arguments do."""

import json
import os
import shutil
import stat
from collections import namedtuple
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

import course_lib
from course_lib import WorkbookError, load_policy
from course_lib.core import pretrained
from course_lib.core.fast import caches
from course_lib.core.judges import Classifier
from course_lib.recipes.from_prompts import GRPORecipe, PPORecipe

TEXTS = [f"text {n} {'ab' * (n % 5)}" for n in range(24)]
PAIRS = [{"prompt": text, "chosen": "good", "rejected": "bad"} for text in TEXTS]
ONLINE = {"steps": 1, "batch_size": 8}


def lengths(texts):
    return [len(text) for text in texts]


def files(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def greedy(policy):
    return policy.generate(TEXTS, temperature=0, max_new_tokens=8)


@pytest.fixture
def machine(monkeypatch):
    """Switches between a processor with bf16 and one without."""
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    return lambda has_bf16: monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)


bc = partial(course_lib.train_bc, "base", TEXTS, steps=2)


def test_runs_share_their_base_and_outlive_it(tmp_path):
    scores = course_lib.train_reward_model("base", PAIRS, output_dir="rm", steps=2)(TEXTS)
    texts = [greedy(course_lib.train_dpo("base", PAIRS, output_dir="dpo", steps=2, seed=n)) for n in range(2)]
    child = greedy(course_lib.train_grpo("dpo", TEXTS, lengths, output_dir="child", **ONLINE))
    bases = ["rm/sft", "dpo/policy/model", "dpo/attempt-1/policy/model"]
    assert len({Path(base, "model.safetensors").stat().st_ino for base in bases}) == 1
    for folder in ("base", tmp_path / "cache"):
        shutil.rmtree(folder)
    assert [greedy(load_policy(folder)) for folder in ("dpo/attempt-1", "dpo")] == texts
    shutil.rmtree("dpo")
    assert greedy(load_policy("child")) == child
    assert load_policy(Path("rm").rename("elsewhere"))(TEXTS) == pytest.approx(scores, abs=1e-3)


def test_a_users_files_in_a_policy_stay_and_another_policy_is_refused():
    course_lib.train_dpo("base", PAIRS, output_dir="out", steps=1)
    names = ("model_best.safetensors", "vocab.csv", "model/tokenizer.py", "plots/a.png", "adapter/card.md")
    mine = [Path("out/policy", name) for name in names]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    course_lib.train_dpo("base", PAIRS, output_dir="out", steps=2, resume=True)
    assert [path.read_text() for path in mine] == ["mine"] * 5
    before = files("out")
    with pytest.raises(WorkbookError, match="run"):
        bc().save("out/policy")
    assert files("out") == before


def test_modes_follow_the_umask():
    usual = os.umask(0o007)
    try:
        course_lib.train_reward_model("base", PAIRS, output_dir="out/rm", steps=1)
        course_lib.train_ilql("base", TEXTS, lengths, output_dir="out/ilql", steps=1, clone_first=False)
    finally:
        os.umask(usual)
    assert {stat.S_IMODE(path.stat().st_mode) for path in files("out")} == {
        0o660,
        0o440,
    }  # shared weights are read-only


@pytest.mark.parametrize("method", ["ppo", pytest.param("ilql", marks=pytest.mark.slow)])
def test_a_run_whose_reward_is_a_model_moves_between_machines(method, tiny, machine, capsys):
    def train(**more):
        classifier = Classifier(tiny / "classifier")
        options = {"ppo": ONLINE, "ilql": {"steps": 1, "cloning.steps": 1}}[method] | more
        call = getattr(course_lib, f"train_{method}")
        return call("base", TEXTS, classifier, output_dir="out", resume=True, **options)

    machine(True)
    train()
    before = files()
    machine(False)
    assert train().model.dtype == torch.float32
    assert f"{method} is finished" in capsys.readouterr().out
    assert files() == before
    train(steps=2)
    assert "goes on from step 1" in capsys.readouterr().out


def test_a_policy_computes_as_it_was_trained(machine, monkeypatch):
    machine(True)
    monkeypatch.setattr(pretrained, "TOLERANCE", 10)
    policy = bc(output_dir="out")
    monkeypatch.setattr(pretrained, "TOLERANCE", 1e-4)  # the trained weights would now fail the probe
    assert policy.model.dtype == load_policy("out").model.dtype == torch.bfloat16
    assert greedy(load_policy("out")) == greedy(policy)
    machine(False)
    assert load_policy("out").model.dtype == torch.float32
    with pytest.warns(UserWarning, match="In bf16, the log-probabilities"):
        bc(output_dir="asked", precision="bf16")
    assert load_policy("asked").model.dtype == torch.bfloat16


def test_lost_results_a_stray_checkpoint_and_a_damaged_policy_are_made_good():
    texts = greedy(bc(output_dir="out"))
    Path("out/results.json").unlink()
    for stray in ("step-0000040 2", "step-7", "step-0000002 copy"):
        Path("out/checkpoints/cloning", stray).mkdir()
    assert greedy(bc(output_dir="out", resume=True)) == texts
    assert "loss" in json.loads(Path("out/results.json").read_text())["metrics"]
    os.truncate("out/policy/model/model.safetensors", 5000)
    bc(output_dir="out", resume=True)
    assert greedy(load_policy("out")) == texts


def test_a_failed_write_of_the_policy_loses_no_training(monkeypatch, capsys):
    def on_a_full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    bc(output_dir="out", lr=0.01)
    with monkeypatch.context() as patch, pytest.raises(WorkbookError, match=r"(?s)Cannot save .*out/policy.*make room"):
        patch.setattr(transformers.PreTrainedModel, "save_pretrained", on_a_full_disk)
        bc(output_dir="out", steps=4, lr=0.01, resume=True)
    stale = greedy(load_policy("out"))
    assert greedy(bc(output_dir="out", steps=4, lr=0.01, resume=True)) == greedy(load_policy("out")) != stale
    assert "only loaded" in capsys.readouterr().out


def test_a_cache_too_large_for_the_disk_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr(caches, "MAX_BYTES_IN_MEMORY", 100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(WorkbookError, match=r"needs .* GB.*WORKBOOK_CACHE"):
        course_lib.train_ilql("base", TEXTS, lambda texts: pytest.fail("scored"), output_dir="out")
    assert not Path("out/checkpoints").exists()


def test_data_and_output_in_one_folder(capsys):
    Path("data").mkdir()
    pd.DataFrame({"text": TEXTS}).to_csv("data/a.csv")
    for _ in range(2):
        course_lib.train_bc("base", "data", output_dir="data", steps=1, resume=True)
    assert "only loaded" in capsys.readouterr().out


def test_an_encoding_takes_effect_and_another_is_no_resuming():
    Path("a.csv").write_bytes("text\nПлохо\nХорошо\n".encode("koi8-r"))
    train = partial(course_lib.train_bc, "base", "a.csv", output_dir="out", steps=60, lr=0.02)
    assert train(encoding="koi8-r").generate(["Пл"], temperature=0) == ["охо"]
    with pytest.raises(WorkbookError, match="encoding was 'koi8-r', now 'cp1251'"):
        train(encoding="cp1251", resume=True)


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({}, (64, 8, 32)),
        ({"batch_size": 16}, (16, 8, 16)),
        ({"batch_size": 4}, (4, 4, 4)),
        ({"batch_size": "100"}, (100, 10, 25)),
        ({"group_size": 6}, (66, 6, 33)),
        ({"minibatch_size": 48}, (48, 8, 48)),
        ({"batch_size": 16, "minibatch_size": None}, (16, 8, None)),
    ],
)
def test_sizes_that_were_not_given_follow_those_that_were(given, sizes):
    config = GRPORecipe().updated(given).grpo
    assert (config.batch_size, config.group_size, config.minibatch_size) == sizes


def test_sizes_that_were_given_must_fit():
    assert PPORecipe().updated({"batch_size": 16}).ppo.minibatch_size == 16
    with pytest.raises(WorkbookError, match=r"minibatch_size \(5\) must divide batch_size \(16\)"):
        PPORecipe().updated({"batch_size": 16, "minibatch_size": 5})


@pytest.mark.parametrize(
    ("given", "control"),
    [({}, "rising"), ({"kl_coef": 0.1}, "fixed"), ({"ppo.kl_coef": 0.1, "ppo.kl_control": "adaptive"}, "adaptive")],
)
def test_a_kl_coefficient_that_is_given_stays_as_it_is_unless_a_control_is_too(given, control):
    course_lib.train_ppo("base", TEXTS, lengths, output_dir="out", **ONLINE | given)
    assert json.loads(Path("out/run.json").read_text())["config"]["ppo.kl_control"] == control


def test_a_nested_setting_takes_effect():
    course_lib.train_grpo("base", TEXTS, lengths, output_dir="out", lora={"rank": 3}, **ONLINE)
    assert json.loads(Path("out/policy/adapter/adapter_config.json").read_text())["r"] == 3


def test_what_would_have_no_effect_is_named():
    with pytest.warns(UserWarning, match="cloning.lora.rank has no effect, since tuning is 'full'"):
        bc(rank=4)
    with pytest.raises(WorkbookError, match="response= would have no effect"):
        course_lib.train_reward_model("base", PAIRS, response="chosen")
    with pytest.raises(WorkbookError, match="text= would have no effect"):
        course_lib.train_lhts("base", text="story")
    with pytest.raises(WorkbookError, match="encoding"):
        bc(encoding="cp1251")


@pytest.mark.parametrize("method", ["ppo", "grpo"])
@pytest.mark.parametrize("value", [0.5, None])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_reward_that_never_varies_saves_no_policy(method, value, tiny, tmp_path):
    train = getattr(course_lib, f"train_{method}")
    with pytest.raises(WorkbookError, match="got the same reward, or None"):
        train(tiny / "gpt2", ["a", "b"], lambda completions: [value] * len(completions), steps=2, output_dir=tmp_path)
    assert not (tmp_path / "policy").exists()
