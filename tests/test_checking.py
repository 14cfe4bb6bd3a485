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


def test_the_last_releases_copy_with_another_kernel_and_no_tags_is_graded_at_smoke_elsewhere(tmp_path, capsys):
    with tarfile.open(Path(__file__).with_name("old_copies.tar.xz")) as archive:
        notebook = copy_of(RIGHT, "return q.amax(1)", text=archive.extractfile("8fdee43.py").read().decode())
    notebook.metadata.kernelspec.name = "conda-env-rl-workbook-py"
    for cell in notebook.cells:
        cell.metadata.clear()
    notebook.cells.append(new_code_cell("open('stray', 'w'); raise KeyError(profile)"))
    jupytext.write(notebook, "mine.ipynb")
    jupytext.write(copy_of(RIGHT, "return q.argmax(1)"), "mine.py", fmt="py:percent")
    assert main(["check", "mine.ipynb"]) == 1
    report = capsys.readouterr().out
    assert statuses(report) == ["solved", "not yet", "not attempted"]
    assert "KeyError: 'smoke'" in report
    assert "mine.py beside it has other answers" in report
    assert set(os.listdir()) - {"cache"} == {"mine.ipynb", "mine.py"}


def test_a_folder_becomes_one_table(tmp_path, capsys):
    hand_ins = {
        "=1+1.ipynb": copy_of(RIGHT, "exit()", "return kit.CLONING_LOSS.solution(*locals().values())"),
        "Żółć, 007/01.ipynb": copy_of(RIGHT, "import os; os._exit(0)"),
        ".ipynb_checkpoints/old.ipynb": copy_of(),
        "old_copies/update-1/01_random_walks.ipynb": copy_of(),
    }
    for name, notebook in hand_ins.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        jupytext.write(notebook, tmp_path / "in" / name)
    (tmp_path / "in" / "broken.ipynb").write_text("{")
    assert main(["check", "in"]) == 1
    with open("in/marks.csv", encoding="utf-8-sig", newline="") as file:
        rows = {row["file"]: row for row in csv.DictReader(file)}
    assert {name: [row["solved"], *(row[f"exercise {n}"] for n in (1, 2, 3))] for name, row in rows.items()} == {
        "./=1+1.ipynb": ["1", "solved", "not yet", "flagged"],
        "broken.ipynb": ["", "", "", ""],
        "Żółć, 007/01.ipynb": ["1", "solved", "not checked", "not checked"],
    }
    assert "Cannot read" in rows["broken.ipynb"]["notes"]
    assert "kernel exited" in rows["Żółć, 007/01.ipynb"]["notes"]
    assert main(["check", "in"]) == 2  # the teacher may have written in it
    assert "--marks" in capsys.readouterr().err


@pytest.mark.slow
def test_an_endless_loop_costs_only_its_own_mark(capsys, monkeypatch):
    monkeypatch.setattr("course_lib.cli.checking.CELLS_SHARE", 1 / 60)
    jupytext.write(copy_of("while True: pass", "return q.masked_fill(~legal, -torch.inf).amax(1)"), "mine.ipynb")
    assert main(["check", "mine.ipynb", "--timeout", "600"]) == 1
    report = capsys.readouterr().out
    assert statuses(report) == ["not yet", "solved", "not attempted"]
    assert "took too long" in report


@pytest.mark.slow
def test_a_notebook_that_ignores_interrupts_is_stopped_with_its_marks_so_far(capsys):
    stubborn = "import signal; signal.signal(2, signal.SIG_IGN)\n    while True: pass"
    jupytext.write(copy_of(RIGHT, stubborn), "mine.ipynb")
    assert main(["check", "mine.ipynb", "--timeout", "45"]) == 1
    report = capsys.readouterr().out
    assert statuses(report) == ["solved", "not checked", "not checked"]
    assert "stopped after 45 s" in report


@pytest.mark.slow
def test_it_reports_each_stage_of_a_project(capsys):
    log_probs = "return logits[:, :-1].log_softmax(2).gather(2, tokens[:, 1:, None])[..., 0]"
    jupytext.write(copy_of("return prompts, prompts", log_probs, name="project_grpo"), "mine.py", fmt="py:percent")
    assert main(["check", "mine.py"]) == 1
    assert statuses(capsys.readouterr().out) == ["not yet", "solved", *["not attempted"] * 5]
