import json
import re

import numpy as np
import pytest

from course_lib import WorkbookError
from course_lib.runtime.digests import digest
from course_lib.runtime.run import Run
from course_lib.runtime.storage import atomic_folder, cached


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("resume", [True, False])
@pytest.mark.parametrize(("lesson", "tau", "cause"), [("a", 0.9, "tau was 0.7, now 0.9"), ("b", 0.7, "lesson was 'a'")])
def test_a_folder_with_another_run_is_refused_untouched(tmp_path, resume, lesson, tau, cause):
    Run("a", {"tau": 0.7}, tmp_path).write_results({"x": 1})
    before = contents(tmp_path)
    with pytest.raises(WorkbookError, match=cause):
        Run(lesson, {"tau": tau}, tmp_path, resume=resume)
    assert contents(tmp_path) == before


def test_a_strangers_results_are_not_overwritten(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(WorkbookError, match=r"results\.json"):
        Run("a", {}, tmp_path)
    assert contents(tmp_path) == {tmp_path / "results.json": b"mine"}


def test_a_run_that_made_nothing_does_not_block_its_correction(tmp_path):
    Run("a", {"model": "misspelt"}, tmp_path)
    Run("a", {"model": "right"}, tmp_path).write_results({})
    assert json.loads((tmp_path / "results.json").read_text())["config"] == {"model": "right"}


def test_starting_over_keeps_the_earlier_attempt(tmp_path):
    Run("a", {}, tmp_path).write_results({"x": 1})
    Run("a", {}, tmp_path, resume=False)
    assert json.loads((tmp_path / "attempt-1" / "results.json").read_text())["metrics"] == {"x": 1}
    assert not (tmp_path / "results.json").exists()


def test_by_default_a_changed_setting_or_stage_starts_a_new_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def folder(tau, data):
        run = Run("a", {"tau": tau})
        run.enter_stage("ilql", {"data": data})
        run.write_results({})
        return run.directory

    folders = [folder(0.7, "x"), folder(0.9, "x"), folder(0.7, "y")]
    assert len(set(folders)) == 3
    assert [folder(0.7, "x"), folder(0.9, "x"), folder(0.7, "y")] == folders


def test_running_a_cell_again_stays_in_the_same_run(tmp_path):
    run = Run("a", {}, tmp_path)
    for _ in range(2):
        run.enter_stage("ilql", {"adam_betas": (0.9, 0.95)})
        run.write_results({})
    assert json.loads((tmp_path / "run.json").read_text())["stages"]["ilql"]["adam_betas"] == [0.9, 0.95]


def test_an_edited_stage_takes_the_earlier_stages_to_its_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Run("a", {})
    for stage in ("sft", "ppo"):
        run.enter_stage(stage, {"loss": "ours"})
        run.log(stage).append(1, {"loss": 2})
        (run.directory / "checkpoints" / stage / "step-0000001").mkdir(parents=True)
    (run.directory / "sft").mkdir()
    run.enter_stage("ppo", {"loss": "yours"})
    made = {path.relative_to(run.directory).as_posix() for path in run.directory.rglob("*") if path.is_dir()}
    assert made == {"sft", "checkpoints", "checkpoints/sft", "checkpoints/sft/step-0000001"}
    assert (len(run.log("sft").read()), len(run.log("ppo").read())) == (1, 0)


def test_objects_arrays_and_patterns_are_known_by_their_content():
    class Counter:
        def __init__(self, word):
            self.word, self.me = word, self

    for make in (Counter, re.compile, lambda word: np.array([len(word)])):
        assert digest(make("good")) == digest(make("good")) != digest(make("bad"))


def test_a_function_is_known_by_its_code_and_what_it_reads():
    def scaled(factor):
        return lambda x: factor * x

    assert digest(scaled(2)) == digest(scaled(2)) != digest(scaled(3))
    assert digest(lambda x: x + 1) != digest(lambda x: x - 1)


def test_a_failed_write_leaves_the_old_folder(tmp_path):
    with atomic_folder(tmp_path / "a") as folder:
        (folder / "file").write_text("old")
    with pytest.raises(OSError, match="full"), atomic_folder(tmp_path / "a") as folder:
        (folder / "file").write_text("new")
        raise OSError("disk full")
    assert contents(tmp_path) == {tmp_path / "a" / "file": b"old"}


def test_a_damaged_cache_entry_is_made_again(tmp_path):
    assert [cached("kind", "key", lambda: 1), cached("kind", "key", lambda: 2)] == [1, 1]
    (tmp_path / "cache" / "kind" / "key.json").write_text("{")
    assert cached("kind", "key", lambda: 3) == 3
