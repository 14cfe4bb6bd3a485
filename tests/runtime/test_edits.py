"""Edited code never gets an old result, and a comment or an upgrade is no edit."""

import collections
import functools
import json
import shutil
import subprocess
import sys
import types
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

import course_lib
from course_lib import WorkbookError
from course_lib.methods import ppo as ppo_module
from course_lib.methods.cloning import Cloning, CloningConfig
from course_lib.runtime import shipped
from course_lib.runtime.run import Run
from course_lib.runtime.stages import train_stage
from course_lib.runtime.survey import Survey

SMALL = {"steps": 1, "batch_size": 4, "response_length": (3, 3)}


def test_the_shipped_digests_are_current():
    now, stored = shipped.current(), shipped.shipped()
    assert [label for label in now | stored if now.get(label) != stored.get(label)] == [], "run `make digests`"


def cell(source, **variables):
    exec(source, scope := {"__name__": "__main__", **variables})
    return scope["reward"]


def known_as(source, **variables):
    return Survey({"reward": cell(source, **variables)}).digests


def test_comments_docstrings_and_layout_are_no_edit():
    plain = "def reward(texts):\n    return [len(t) + 1 if t else round(0.5, ndigits=1) for t in texts]"
    wordy = (
        '\n\ndef reward(texts):\n    """Long is good."""\n    # so count\n    return [\n        len(t) + 1\n'
        "        if t\n        else round(0.5, ndigits=1)\n        for t in texts\n    ]"
    )
    assert known_as(plain) == known_as(wordy)
    for old, new in (("+ 1", "+ 2"), ("+ 1", "- 1"), ("+ 1", "+ 1.0"), ("len", "abs"), ("ndigits", "number")):
        assert known_as(plain.replace(old, new)) != known_as(plain)


def module_with(n):
    exec(f"def f(): return {n}", vars(module := types.ModuleType("helpers")))
    return module


HOLDERS = {
    "data frame": lambda n: pd.DataFrame({"word": ["a"] * 500, "score": [0] * 250 + [n] + [0] * 249}),
    "series of lists": lambda n: pd.Series([[0] * 2000 + [n] + [0] * 2000]),
    "series' index": lambda n: pd.Series([1], index=[n]),
    "data set": lambda n: datasets.Dataset.from_dict({"score": [n]}),
    "array": lambda n: np.array([0] * 2000 + [n] + [0] * 2000),
    "array of texts": lambda n: np.array([str(n)], dtype=object),
    "tensor": lambda n: torch.tensor([n]),
    "set": lambda n: {"a", n},
    "nested": lambda n: {"a": [(1, {n})]},
    "layer": lambda n: torch.nn.Softplus(beta=n),
    "default dict": lambda n: collections.defaultdict(float, a=n),
    "namespace": lambda n: types.SimpleNamespace(n=n),
    "built-in method": lambda n: {"a": n}.get,
    "partial": lambda n: functools.partial(max, n),
    "memoised": lambda n: functools.lru_cache(cell(f"def reward(): return {n}")),
    "no_grad": lambda n: torch.no_grad()(cell(f"def reward(): return {n}")),
    "default": lambda n: cell(f"def reward(x={n}): return x"),
    "module": module_with,
    "class": lambda n: cell(f"class reward:\n    @staticmethod\n    def f(): return {n}"),
    "base class": lambda n: cell(f"class A:\n    def f(self): return {n}\nclass B(A): pass\nreward = B()"),
    "slots": lambda n: cell(f"class A:\n    __slots__ = ('n',)\nreward = A()\nreward.n = {n}"),
    "network": lambda n: cell(f"class A(M):\n    def forward(self): return {n}\nreward = A()", M=torch.nn.Module),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_whatever_a_function_reads_counts(kind):
    one, same, other = (known_as("def reward(texts): return x.f(texts)", x=HOLDERS[kind](n)) for n in (1, 1, 2))
    assert one == same != other


def test_a_file_that_a_function_names_counts(tmp_path):
    def known(content):
        (tmp_path / "words").write_text(content)
        source = f"def reward(): return open({str(tmp_path / 'words')!r})"
        return known_as(source), known_as("def reward(): return open(path)", path=tmp_path / "words")

    first, second = known("a"), known("b")
    assert first == known("a")
    assert first[0] != second[0] and first[1] != second[1]


def test_a_module_that_a_function_imports_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    known = []
    for n in (1, 1, 22):
        (tmp_path / "my_helpers.py").write_text(f"def score(): return {n}")
        known.append(known_as("def reward():\n    from my_helpers import score\n    return score()"))
        del sys.modules["my_helpers"]
    assert known[0] == known[1] != known[2]


def test_reading_a_default_dict_does_not_change_it():
    before = known_as("def reward(): return table", table=(table := collections.defaultdict(float, a=1)))
    assert table["missing"] == 0
    assert known_as("def reward(): return table", table=table) == before


def test_working_state_is_on_record_before_a_kill_could_come(model, tmp_path):
    run, recorded = Run("test", {}, tmp_path), []
    run.monitor = lambda log: recorded.append(json.loads((tmp_path / "run.json").read_text())["working_state"])
    ppo_module.PPO(model, ["a"], cell(MEMOISED["counter"]), **SMALL | {"steps": 2}).fit(run)
    assert recorded[0] == ["reward → n"]


@pytest.fixture
def ppo(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return functools.partial(course_lib.train_ppo, tiny / "gpt2", ["x"], **SMALL)


def test_a_data_frame_that_a_sparse_reward_reads(ppo, capsys):
    table = pd.DataFrame({"word": ["rare"], "bonus": [1]})

    def reward(texts):
        return [len(text) + table.bonus[table.word == text].sum() for text in texts]

    ppo(reward), ppo(reward, output_dir="named")
    table.loc[0, "bonus"] = 5
    with pytest.raises(WorkbookError, match=r"'table', which the reward uses, has changed.*resume=False"):
        ppo(reward, output_dir="named")
    capsys.readouterr()
    for bonus, said in ((5, "has changed, this is a new run"), (5, "only loaded"), (1, "only loaded")):
        table.loc[0, "bonus"] = bonus
        ppo(reward)
        assert said in capsys.readouterr().out
    assert len(list(Path("runs/train_ppo").iterdir())) == 2


MEMOISED = {
    "dict": "memo = {}\ndef reward(texts): return [memo.setdefault(text, len(text)) for text in texts]",
    "lru_cache": "one = lru_cache(lambda text: len(text))\ndef reward(texts): return list(map(one, texts))",
    "counter": "n = 0\ndef reward(texts):\n    global n\n    n += 1\n    return [len(text) for text in texts]",
    "object": "class A:\n    def __init__(self): self.seen = []\n    def __call__(self, texts):\n"
    "        self.seen += texts\n        return [len(text) for text in texts]\nreward = A()",
}


@pytest.mark.parametrize("kind", MEMOISED)
def test_a_memoised_reward_stays_itself_but_an_edit_to_it_counts(kind, ppo, capsys):
    make = functools.partial(cell, lru_cache=functools.lru_cache)
    ppo(reward := make(MEMOISED[kind]), output_dir="out")
    for again in (reward, make(MEMOISED[kind])):
        ppo(again, output_dir="out")
        assert "only loaded" in capsys.readouterr().out
    with pytest.raises(WorkbookError, match="has changed"):
        ppo(make(MEMOISED[kind].replace("len(text)", "len(text) + (text == 'rare')")), output_dir="out")


@pytest.mark.parametrize("folder", ["out", None])
def test_a_reward_that_is_mended_before_any_checkpoint(folder, ppo):
    def broken(texts):
        return [len(text) / (len(texts) == 32) for text in texts]  # it passes the trial

    with pytest.raises(WorkbookError, match="ZeroDivisionError"):
        ppo(broken, output_dir=folder)
    ppo(lambda texts: [-len(text) for text in texts], output_dir=folder)
    assert len(list(Path().rglob("run.json"))) == len(list(Path().rglob("results.json"))) == 1


def test_a_learners_overridden_forward_and_its_arguments(model, episodes, tmp_path, monkeypatch):
    source = (
        "class reward(Cloning):\n"
        "    def __init__(self, scale, *rest):\n        super().__init__(*rest)\n        self.scale = scale\n"
        "    def forward(self, batch): return {'loss': self.scale * super().forward(batch)['loss']}"
    )
    monkeypatch.chdir(tmp_path)

    def trains(source, scale):
        kind = functools.partial(cell(source, Cloning=Cloning), scale) if source else Cloning
        train_stage(kind(model, episodes, CloningConfig(steps=1)), run := Run("test", {}), "stage")
        return bool(run.trained)

    attempts = [("", 1), (source, 1), (source + "  # why", 1), (source, -1), (source.replace("* s", "+ s"), 1), ("", 1)]
    assert [trains(*attempt) for attempt in attempts] == [True, True, False, True, True, False]


def test_a_patched_function_of_the_package(ppo, monkeypatch):
    ppo(len_of := cell("def reward(texts): return [len(text) for text in texts]"), output_dir="out")
    monkeypatch.setattr(ppo_module, "value_loss", lambda values, *_: values**2)
    with pytest.raises(WorkbookError, match=r"value_loss in methods/ppo\.py has changed"):
        ppo(len_of, output_dir="out")


SESSION = """
import importlib, json, pathlib, sys
import course_lib
from course_lib.runtime import shipped

def attempt(**options):
    try:
        course_lib.train_ppo(sys.argv[1], ["x"], lambda texts: [len(t) for t in texts], batch_size=4, **options)
    except course_lib.WorkbookError as error:
        print(error)
    print("=====")

def edit(file, old, new, restart=True):
    path = pathlib.Path("course_lib/methods", file)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    for name in [name for name in sys.modules if restart and name.startswith(("course_lib.met", "course_lib.rec"))]:
        del sys.modules[name]

attempt(steps=1), attempt(steps=1, output_dir="named")
edit("ppo.py", "Minus the clipped objective.", "Reworded.\\n\\n   ")
edit("ppo.py", "import math", "# a comment\\nimport math")
edit("dpo.py", "-F.logsigmoid", "F.softplus")
attempt(steps=1, output_dir="named")
edit("ppo.py", "-torch.minimum", "-torch.maximum", restart=False)
attempt(steps=1)
edit("ppo.py", "a comment", "a remark")
attempt(steps=1), attempt(steps=1, output_dir="named")
shipped.FILE.write_text(json.dumps(shipped.current()))
shipped.shipped.cache_clear()
attempt(steps=2, output_dir="named")
"""


def test_an_edit_in_a_checkout_and_then_an_upgrade(tiny, tmp_path):
    shutil.copytree(Path(course_lib.__file__).parent, tmp_path / "course_lib", ignore=shutil.ignore_patterns("*.pyc"))
    command = [sys.executable, "-B", "-c", SESSION, tiny / "gpt2"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    _, _, commented, stale, default, named, upgraded, _ = output.stdout.split("=====")
    assert "only loaded" in commented and "another version" not in commented
    assert "edited after it was imported" in stale
    assert "Since policy_loss in methods/ppo.py has changed, this is a new run" in default
    assert "different run (policy_loss in methods/ppo.py has changed)" in named
    assert "goes on from step 1" in upgraded and "another version of the package" in upgraded
    assert json.loads((tmp_path / "named" / "results.json").read_text())["config"]["ppo.steps"] == 2
