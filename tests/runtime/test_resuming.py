"""Nothing is lost: to a kill, a signal, a full disk, a damaged file, or a second run."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tiny_runs
from kills import wait_for_the_end
from tiny_runs import train
from torch.testing import assert_close

from course_lib import WorkbookError
from course_lib.cli.notebooks import SHIPPED
from course_lib.methods.cloning import CloningConfig, fit_cloning
from course_lib.runtime.checkpoints import Checkpoints
from course_lib.runtime.run import Run


def run_in(folder, **options):
    return Run("test", {}, folder, **options)


def steps_in(folder, stage="cloning"):
    return Checkpoints(folder / "checkpoints" / stage).steps()


def at_step(run, step, act):
    """Calls `act` once, when the log has reached `step`."""

    def monitor(log):
        if log and log[-1]["step"] >= step:
            run.monitor = lambda log: None
            act()

    run.monitor = monitor
    return run


@pytest.mark.parametrize(
    ("n_processes", "methods"),
    [
        (1, ["ilql", "grpo", "lhts"]),
        (2, ["ppo"]),
        pytest.param(1, list(tiny_runs.CONFIGS), marks=pytest.mark.slow),
        pytest.param(2, list(tiny_runs.CONFIGS), marks=pytest.mark.slow),
    ],
)
def test_every_method_survives_kills_and_no_worker_outlives_its_kernel(n_processes, methods):
    script = Path(tiny_runs.__file__).with_name("kills.py")
    command = [sys.executable, script, "--kills", "2", "--processes", str(n_processes), *methods]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.count("| yes |") == len(methods)


@pytest.mark.parametrize("n_processes", [1, 2])
def test_an_interrupt_saves_and_stops(n_processes, tmp_path):
    alone = train("ilql", run_in(tmp_path / "alone", num_processes=n_processes), steps=60)
    run = at_step(run_in(tmp_path / "a", num_processes=n_processes), 2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train("ilql", run, steps=60)
    assert 2 <= steps_in(tmp_path / "a", "ilql")[-1] == run.log("ilql").read()[-1]["step"] < 60
    assert_close(train("ilql", run, steps=60), alone, atol=0, rtol=0)
    assert [record["step"] for record in run.log("ilql").read()] == list(range(61))


@pytest.mark.parametrize(
    ("runner", "n_processes"), [pytest.param("workbook", 1, marks=pytest.mark.slow), ("papermill", 2)]
)
def test_a_second_run_is_refused_and_sigterm_saves_the_first(runner, n_processes, tmp_path):
    overrides = "{steps: 100000, checkpoint_every: 100000, log_every: 1}"
    given = {"profile": "smoke", "num_processes": str(n_processes), "output_dir": tmp_path, "overrides": overrides}
    start = {
        "workbook": ["course_lib.cli", "run", "01"],
        "papermill": ["papermill", SHIPPED / "01_random_walks.ipynb", tmp_path / "out.ipynb"],
    }
    command = [sys.executable, "-m", *start[runner], *(word for pair in given.items() for word in ("-p", *pair))]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        try:
            while not (tmp_path / "metrics.jsonl").exists() or '"loss"' not in (tmp_path / "metrics.jsonl").read_text():
                assert first.poll() is None
                time.sleep(0.1)
            config = json.loads((tmp_path / "run.json").read_text())["config"]
            with pytest.raises(WorkbookError, match="Another run is using"):
                Run("01_random_walks", config, tmp_path)
            family = psutil.Process(first.pid).children(recursive=True)
        finally:
            first.terminate()
    assert first.returncode
    for process in family:
        wait_for_the_end(process)
    assert steps_in(tmp_path) == [Run("01_random_walks", config, tmp_path).log("cloning").read()[-1]["step"]]


def test_a_second_run_in_the_same_process_is_refused_while_the_first_trains(tmp_path):
    with pytest.raises(WorkbookError, match="Another run is using"):
        train("cloning", at_step(run_in(tmp_path), 1, lambda: run_in(tmp_path)))


def test_a_full_disk_leaves_the_checkpoint_before(tmp_path):
    alone, limits = train("cloning", run_in(tmp_path / "alone")), resource.getrlimit(resource.RLIMIT_FSIZE)
    run = at_step(run_in(tmp_path), 3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1])))
    try:
        with pytest.raises(WorkbookError, match=r"(?s)Cannot save step 4.*from the checkpoint of step 2"):
            train("cloning", run, checkpoint_every=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "checkpoints" / "cloning") == ["step-0000002"]
    assert_close(train("cloning", run, checkpoint_every=2), alone, atol=0, rtol=0)


DAMAGE = {
    "a flipped bit": lambda path: path.write_bytes((old := path.read_bytes())[:-3] + bytes([old[-3] ^ 64]) + old[-2:]),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:20]),
    "gone": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["weights.safetensors", "optimizer.pt", "checkpoint.json"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(file, damage, tmp_path):
    alone = {name: w.clone() for name, w in train("cloning", run_in(tmp_path), checkpoint_every=2).items()}
    DAMAGE[damage](tmp_path / "checkpoints" / "cloning" / "step-0000004" / file)
    with (tmp_path / "metrics.jsonl").open("ab") as log:
        log.write(b'{"stage": "clo\0\0\xff\n')
    with pytest.warns(UserWarning, match="damaged-step-4-1 is damaged.*from step 2"):
        assert_close(train("cloning", run_in(tmp_path), checkpoint_every=2), alone, atol=0, rtol=0)


def test_a_later_releases_checkpoint_is_not_taken_for_damaged(tmp_path):
    train("cloning", run_in(tmp_path))
    (tmp_path / "checkpoints" / "cloning" / "step-0000004" / "checkpoint.json").write_text('{"format": 99}')
    with pytest.raises(WorkbookError, match="later release"):
        train("cloning", run_in(tmp_path))
    assert steps_in(tmp_path) == [4]


def test_the_last_few_are_kept_and_every_nth(tmp_path):
    train("cloning", run_in(tmp_path), steps=13, checkpoint_every=2, keep_checkpoints=2, keep_every=5)
    assert steps_in(tmp_path) == [5, 10, 12, 13]


def test_more_steps_go_on_where_it_ended(tmp_path):
    flat = {"schedule": "constant", "warmup": 0}
    train("lhts", run_in(tmp_path), steps=2, **flat)
    assert_close(train("lhts", run_in(tmp_path), **flat), train("lhts", run_in(tmp_path / "alone"), **flat))
    (adjustment,) = json.loads((tmp_path / "run.json").read_text())["adjustments"]
    assert adjustment == {"stage": "lhts", "after_step": 2, "changes": {"steps": [2, 4]}}


def test_a_run_goes_on_in_less_memory(tmp_path):
    whole = {name: w.clone() for name, w in train("cloning", run_in(tmp_path), checkpoint_every=2).items()}
    shutil.rmtree(tmp_path / "checkpoints" / "cloning" / "step-0000004")
    resumed = train("cloning", run_in(tmp_path), checkpoint_every=2, microbatch_size=1, gradient_checkpointing=True)
    assert_close(resumed["model.network.lm_head.weight"], whole["model.network.lm_head.weight"], atol=1e-5, rtol=0)
    assert json.loads((tmp_path / "run.json").read_text())["adjustments"][0]["after_step"] == 2


def test_a_new_learning_rate_holds_from_the_checkpoint_on(tmp_path):
    flat = {"schedule": "constant", "warmup": 0, "checkpoint_every": 2}
    train("cloning", Run("test", {"cloning.lr": 0.003}, tmp_path), **flat)
    shutil.rmtree(tmp_path / "checkpoints" / "cloning" / "step-0000004")
    train("cloning", run := Run("test", {"cloning.lr": 0.5}, tmp_path), lr=0.5, **flat)
    assert [record["lr"] for record in run.log("cloning").read() if record["step"]] == [0.003, 0.003, 0.5, 0.5]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"steps": 3}, "steps was 4, now 3"),
        ({"steps": 8, "batch_size": 4}, "batch_size was 5, now 4"),
        ({"lr": 0.1}, "finished, so give more steps too: lr was"),
    ],
)
def test_other_changes_are_refused_and_leave_the_run_as_it_was(change, cause, tmp_path):
    def attempt(**changes):
        train("cloning", run := Run("test", tiny_runs.SMALL | changes, tmp_path), **changes)
        run.write_results({})

    attempt()
    before = (tmp_path / "run.json").read_text()
    with pytest.raises(WorkbookError, match=cause):
        attempt(**change)
    assert (tmp_path / "run.json").read_text() == before


def test_a_finished_stage_of_an_unfinished_run_stays_at_its_learning_rate(tmp_path):
    before = train("cloning", run_in(tmp_path))
    with pytest.warns(UserWarning, match="finished, and stays as it is"):
        assert_close(train("cloning", run_in(tmp_path), lr=0.5), before)
    assert json.loads((tmp_path / "run.json").read_text())["stages"]["cloning"]["lr"] == 0.003


def test_training_a_stage_further_redoes_only_what_rested_on_it(model, episodes, tmp_path):
    def stages(steps, evaluate=None):
        run, short = run_in(tmp_path), CloningConfig(steps=1)
        first = fit_cloning(model, episodes, CloningConfig(steps=steps), run, stage="first")
        fit_cloning(model, episodes, short, run, stage="apart", evaluate=evaluate)
        return first, fit_cloning(first, episodes, short, run, stage="second")

    stages(1)
    first, second = stages(2, evaluate=lambda _: pytest.fail("trained"))
    assert_close(second.state_dict(), fit_cloning(first, episodes, CloningConfig(steps=1)).state_dict())
    assert steps_in(tmp_path / "attempt-1", "second") == [1]
    assert len(run_in(tmp_path).log("second").read()) == 1
