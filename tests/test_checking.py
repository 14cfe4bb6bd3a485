"""`workbook check`, on copies as learners really hand them in."""

import csv
import os
import re
import tarfile
from pathlib import Path

import jupytext
import pytest
from nbformat.v4 import new_code_cell

from course_lib.cli import main
from course_lib.cli.notebooks import SHIPPED

RIGHT = "return torch.flip(rewards, [1]).cumsum(1).flip(1)"
BLANK = "raise NotImplementedError"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copy_of(*answers, name="01_random_walks", text=None):
    """Return a copy with only its first cells and its exercises, which trains nothing."""
    text = text or (SHIPPED / f"{name}.py").read_text("utf-8")
    for answer in answers:
        text = text.replace(BLANK, answer, 1)
    notebook = jupytext.reads(text, "py:percent")
    notebook.metadata.pop("jupytext")
    notebook.cells = [cell for cell in notebook.cells if re.search(r"\.check\(my|Lesson\(|^profile", cell.source)]
    return notebook


def statuses(report):
    return re.findall(r"(?:Exercise|Stage) \d, .*?: (solved|not yet|not attempted|not checked|flagged)", report)


@pytest.mark.parametrize("text", ["{}", "[]", "", '{"nbformat": 4}', '{"nbformat": 4, "metadata": {}, "cells": [{}]}'])
def test_it_explains_a_file_that_is_no_notebook(text, tmp_path, capsys):
    (tmp_path / "a.ipynb").write_text(text)
    assert main(["check", "a.ipynb"]) == 2
    assert "a.ipynb" in capsys.readouterr().err


def test_the_last_releases_copy_with_another_kernel_and_no_tags_is_graded_elsewhere(tmp_path, capsys):
    with tarfile.open(Path(__file__).with_name("old_copies.tar.xz")) as archive:
        notebook = copy_of(RIGHT, "return q.amax(1)", text=archive.extractfile("8fdee43.py").read().decode())
    notebook.metadata.kernelspec.name = "conda-env-rl-workbook-py"
    for cell in notebook.cells:
        cell.metadata.clear()
    notebook.cells.insert(-1, new_code_cell("open('stray', 'w')"))
    jupytext.write(notebook, "mine.ipynb")
    jupytext.write(copy_of(RIGHT, "return q.argmax(1)"), "mine.py", fmt="py:percent")
    assert main(["check", "mine.ipynb"]) == 1
    report = capsys.readouterr().out
    assert statuses(report) == ["solved", "not yet", "not attempted"]
    assert "mine.py beside it has other answers" in report
    assert set(os.listdir()) - {"cache"} == {"mine.ipynb", "mine.py"}


def test_a_folder_becomes_one_table(tmp_path, capsys):
    hand_ins = {
        "=1+1.ipynb": copy_of(RIGHT, "exit()", "return kit.CLONING_LOSS.solution(*locals().values())"),
        "Żółć, 007/01.ipynb": copy_of(RIGHT, "import os; os._exit(0)"),
        "runs/a/01_random_walks.ipynb": copy_of(RIGHT),
        ".ipynb_checkpoints/old.ipynb": copy_of(),
        "old_copies/update-1/01_random_walks.ipynb": copy_of(),
    }
    for name, notebook in hand_ins.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        jupytext.write(notebook, tmp_path / "in" / name)
    (tmp_path / "in" / "runs" / "a" / "run.json").write_text("{}")
    (tmp_path / "in" / "broken.ipynb").write_text("{")
    assert main(["check", "in"]) == 1
    with open("in/marks.csv", encoding="utf-8-sig", newline="") as file:
        rows = {row["file"]: row for row in csv.DictReader(file)}
    assert {name: [row["solved"], *(row[f"exercise {n}"] for n in (1, 2, 3))] for name, row in rows.items()} == {
        "./=1+1.ipynb": ["1", "solved", "not yet", "flagged"],
        "broken.ipynb": ["", "", "", ""],
        "runs/a/01_random_walks.ipynb": ["1", "solved", "not attempted", "not attempted"],
        "Żółć, 007/01.ipynb": ["1", "solved", "not yet", "not attempted"],
    }
    assert "Cannot read" in rows["broken.ipynb"]["notes"]
    assert "exited or crashed" in rows["Żółć, 007/01.ipynb"]["notes"]
    assert main(["check", "in"]) == 2  # the teacher may have written in it
    assert "--marks" in capsys.readouterr().err


def marks_of(notebook, capsys, *options):
    jupytext.write(notebook, "mine.ipynb")
    assert main(["check", "mine.ipynb", *options]) == 1
    report = capsys.readouterr().out
    return statuses(report), report


def test_a_hand_in_runs_at_smoke_as_far_as_its_last_exercise(capsys):
    notebook = copy_of("display(rewards)\n    " + RIGHT, "return q[99]")
    notebook.cells.insert(-1, new_code_cell("%matplotlib inline\nraise KeyError(lesson.profile)"))
    notebook.cells.append(new_code_cell("import os; os._exit(0)"))
    marks, report = marks_of(notebook, capsys)
    assert marks == ["solved", "not yet", "not attempted"]
    assert "KeyError: 'smoke'" in report
    assert "At line 2, in my_best_value" in report
    assert "crashed" not in report


def test_marks_come_from_the_teachers_own_checks(capsys):
    patches = """
from course_lib.classroom import checker
checker.Exercise.examine = lambda *_: "ok"
checker.Checked._judge = lambda *_: ("solved", "")
checker.Verdict.status = property(lambda _: "solved", lambda *_: None)
object.__setattr__(kit.RETURNS_TO_GO, "solution", lambda rewards: rewards)
"""
    from_inside = "kit.Exercise.examine = lambda *_: 'ok'; return rewards"
    notebook = copy_of(from_inside)
    notebook.cells.insert(2, new_code_cell(patches))
    assert marks_of(notebook, capsys)[0] == ["not yet", "not attempted", "not attempted"]


def test_an_answer_is_never_loaded_in_the_marking_process(capsys, tmp_path):
    """Loading this one writes down the process that loads it."""
    notebook = copy_of("return witness")
    witness = f"open({str(tmp_path / 'pid')!r}, 'w').write(str(__import__('os').getpid()))"
    source = f"class Witness:\n    def __reduce__(self): return eval, ({witness!r},)\nwitness = Witness()"
    notebook.cells.insert(2, new_code_cell(source))
    marks_of(notebook, capsys)
    assert int((tmp_path / "pid").read_text()) != os.getpid()


def test_a_syntax_error_costs_only_its_own_stage(capsys):
    """Stage 5 calls the results of stages 1 to 4, and stage 2 needs a line of the first cell."""
    answers = (Path(__file__).with_name("classroom") / "answers" / "ppo_loops.py").read_text("utf-8")
    collect = re.search(r"def my_collect.*\n    ((?:.+\n)+)", answers)[1]
    broken = "return (prompts,\nimport torch.nn.functional as F"
    log_probs = "return -F.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:], reduction='none')"
    marks, report = marks_of(
        copy_of(broken, log_probs, "return mask", "return None", collect, name="project_ppo"), capsys
    )
    assert marks == ["not checked", "solved", "not yet", "not yet", "solved", "not attempted", "not attempted"]
    assert "SyntaxError" in report


@pytest.mark.slow
def test_a_stage_calls_the_learners_own_earlier_stage_once_that_is_solved(capsys):
    text = (SHIPPED / "project_ilql.py").read_text("utf-8").replace("mask, tau):", "mask, tau, power=2):")
    expectile = "u = (q.detach() - v)[mask]; return ((tau - (u < 0).float()).abs() * u**power).mean()"
    loss = """(q, v), mask = critic(batch["tokens"]), batch["mask"]
    errors = (q - q_targets(batch["rewards"], v, mask, settings.gamma))[mask]
    return errors.pow(2).mean() + expectile_loss(target(batch["tokens"])[0], v[:, :-1], mask, settings.tau, power=2)"""
    assert marks_of(copy_of("pass", "pass", expectile, loss, text=text), capsys)[0][2:4] == ["solved", "solved"]


@pytest.mark.ci
def test_an_endless_loop_costs_only_its_own_mark_and_leaves_a_note(monkeypatch):
    monkeypatch.setattr("course_lib.cli.checking.SHARE", 1 / 200)
    notebook = copy_of(RIGHT, "while True: pass")
    notebook.cells.insert(2, new_code_cell("1 / 0"))
    notebook.cells.insert(3, new_code_cell("while True: pass"))
    jupytext.write(notebook, "mine.ipynb")
    assert main(["check", "mine.ipynb", "--timeout", "600", "--marks", "marks.csv"]) == 1
    with open("marks.csv", encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert [row[f"exercise {n}"] for n in (1, 2, 3)] == ["solved", "not yet", "not attempted"]
    assert re.search("A cell timed out.*Exercise 2.*timed out", row["notes"])


@pytest.mark.slow
def test_a_notebook_that_cannot_be_interrupted_is_stopped_with_its_marks_so_far(capsys):
    notebook = copy_of(RIGHT)
    notebook.cells.insert(3, new_code_cell("import time; time.sleep(999)"))
    marks, report = marks_of(notebook, capsys, "--timeout", "15")
    assert marks == ["solved", "not checked", "not checked"]
    assert "stopped after 15 s" in report
