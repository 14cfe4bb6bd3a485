"""The benchmarks reach into the package, so a change there can break them unseen. Nothing is timed here."""

import pkgutil

import ours
import pytest
import shortcuts
from workloads import save_random_model

from course_lib.core import rollouts

WORKS = {
    "grpo": {"prompt": 4, "answer": 16, "microbatch": 8, "precision": "fp32", "is_mixed": True},
    "long_sampling": {"n_tokens": 16, "precision": "fp32"},
    "ppo": {"precision": "fp32", "batch": 2, "prompt": 4, "response": 2, "epochs": 1},
    "ilql": {"precision": "fp32"},
    "lhts": {"batch": 2, "length": 8},
    "steered": {"prompts": ["the film"], "max_new_tokens": 2, "top_k": 5},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("random_model"))
    save_random_model(folder, hidden_size=112, intermediate_size=32, num_hidden_layers=1, vocab_size=10_000)
    return folder


@pytest.mark.parametrize("work", WORKS)
def test_our_side_of_a_contest_does_a_round_of_work(work, folder, monkeypatch):
    monkeypatch.setattr(rollouts, "sample", rollouts.sample)  # some replace it, to fix the answers' lengths
    _, facts = ours.counted(work, model=folder, **WORKS[work])
    assert facts["flops"] > 0


@pytest.mark.parametrize("name", [*shortcuts.TIME, *shortcuts.MEMORY])
def test_what_turns_a_shortcut_off_is_still_there(name):
    shortcut = (shortcuts.TIME | shortcuts.MEMORY)[name]
    for target, replacement in shortcut.off.items():
        assert pkgutil.resolve_name(target) is not replacement
