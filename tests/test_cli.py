import json
import subprocess
import sys

import pytest

from course_lib.cli import doctor, main
from course_lib.runtime.run import Run


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.ci
def test_run_prints_results_and_trains_again_unless_told_to_resume(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("WORKBOOK_VIEWS", "0")
    command, folder = ["run", "random_walks", "--profile", "smoke", "--out", "out"], tmp_path / "out/01_random_walks"
    assert main(command) == 0
    assert "  hard_filtered_optimality  0." in capsys.readouterr().out  # the longest name sets the column's width
    files = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert b"<img" in (folder / "01_random_walks.html").read_bytes()

    assert main([*command, "-p", "seed", "1", "-p", "resume", "true"]) == 1
    error = capsys.readouterr().err
    assert "seed was 0, now 1" in error
    assert "Traceback" not in error
    assert main(command) == 0
    assert all((folder / "attempt-1" / path).read_bytes() == files[path] for path in files if path.name != ".lock")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "sentimant"], "Did you mean '03_sentiment'"),
        (["run", "01", "-p", "modle", "x"], "Unknown parameter 'modle'"),
        (["run", "01", "02", "-p", "output_dir", "x"], "--out"),
        (["lab"], "workbook init"),
        (["sweep", "02", "-g", "tau", "0.7", "7"], "tau cannot be"),
        (["sweep", "02", "-g", "tua", "0.7"], "Did you mean 'tau'"),
        (["sweep", "02"], "with its values"),
        (["check", "nothing.ipynb"], "Cannot read nothing.ipynb"),
        (["check", "."], "no notebook in"),
        (["check", ".", "--timeout", "0"], "--timeout"),
        (["init", "mine", "sentimant"], "Did you mean '03_sentiment'"),
    ],
)
def test_bad_input_gets_a_short_message(arguments, cause, capsys):
    assert main(arguments) == 2
    assert cause in capsys.readouterr().err


def test_doctor_reports_an_unreachable_model(monkeypatch, capsys):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(doctor.huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(doctor.huggingface_hub, "get_hf_file_metadata", offline)
    assert main(["doctor"]) == 1
    assert "distilbert/distilgpt2: unreachable (no route)" in capsys.readouterr().out


def test_the_command_starts_without_torch():
    code = "import sys, course_lib.cli.running; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_sweep_goes_past_a_failure_and_trains_again_unless_told_to_resume(tmp_path, monkeypatch, capsys):
    calls = []

    def run_lesson(name, notebook, parameters):
        run = Run(name, parameters["overrides"], parameters["output_dir"], resume=parameters.get("resume"))
        calls.append((run.directory.parent.name[-1], run.is_finished))
        run.write_results({"score": 1})
        return True

    monkeypatch.setattr("course_lib.cli.sweeping.run_lesson", run_lesson)
    command = ["sweep", "01", "-g", "steps", "2", "3"]
    assert [main(command), main(command), main([*command, "-p", "resume", "true"])] == [0, 0, 0]
    assert calls == [("1", False)] * 2 + [("2", False)] * 2 + [("2", True)] * 2

    (tmp_path / "out" / "steps=2").mkdir(parents=True)
    (tmp_path / "out" / "steps=2" / "results.json").write_text("a stranger's")
    assert main([*command, "--out", "out"]) == 1
    assert "Failed: steps=2." in capsys.readouterr().err
    assert json.loads((tmp_path / "out" / "steps=3" / "results.json").read_text())["config"] == {"steps": "3"}


@pytest.mark.slow
def test_a_sweep_of_a_real_lesson(tmp_path, capsys):
    assert main(["sweep", "01", "--profile", "smoke", "--out", "out", "-g", "steps", "2", "3"]) == 0
    assert "bc_optimality" in capsys.readouterr().out
    assert json.loads((tmp_path / "out" / "steps=3" / "results.json").read_text())["config"]["cloning.steps"] == 3
