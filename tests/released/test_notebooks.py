"""Learners keep copies of the notebooks of release 9ff62da, which must run on today's package. Never edit those.

Every name and signature that they use is checked, and a few are run. `make test-all` runs all nine.
"""

import ast
import inspect
import json
import re
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, get_type_hints

import pytest

from course_lib import WorkbookError
from course_lib.classroom.lesson import Lesson
from course_lib.cli.running import execute, read_notebook

NOTEBOOKS = {path.stem: path for path in sorted(Path(__file__).with_name("notebooks").glob("*.py"))}
IN_CI = ("02_ilql", "05_rlhf_summaries")
UNKNOWN = object()


class Instance(NamedTuple):
    kind: type


def instance_of(kind):
    return Instance(kind) if inspect.isclass(kind) and kind.__module__.startswith("course_lib") else UNKNOWN


def result_of(function):
    return instance_of(function if inspect.isclass(function) else get_type_hints(function).get("return"))


class Reader(ast.NodeVisitor):
    """Follows a notebook's names into the package, and through its annotations, without running it."""

    def __init__(self, folder):
        self.folder, self.names, self.n_checked = folder, {}, 0

    def visit_Import(self, node):
        self.names |= {alias.name: import_module(alias.name) for alias in node.names if alias.name == "course_lib"}

    def visit_ImportFrom(self, node):
        if node.module.startswith("course_lib"):
            for alias in node.names:
                module = __import__(node.module, fromlist=[alias.name])
                self.names[alias.asname or alias.name] = getattr(module, alias.name)

    def visit_Assign(self, node):
        value = self.visit(node.value)
        for target in node.targets:
            self.visit(target)
            if isinstance(target, ast.Name):
                self.names[target.id] = value

    def visit_Name(self, node):
        if isinstance(node.ctx, ast.Store):
            self.names.pop(node.id, None)
        return self.names.get(node.id, UNKNOWN)

    def visit_FunctionDef(self, node):
        outer = self.names
        self.names = {name: value for name, value in outer.items() if name not in [a.arg for a in node.args.args]}
        self.generic_visit(node)
        self.names = outer

    visit_Lambda = visit_FunctionDef

    def visit_Attribute(self, node):
        owner = self.visit(node.value)
        if owner is UNKNOWN:
            return UNKNOWN
        self.n_checked += 1
        if not isinstance(owner, Instance):
            return getattr(owner, node.attr)
        member = inspect.getattr_static(owner.kind, node.attr, None)
        if inspect.isfunction(member):
            return member.__get__(owner)
        if getter := getattr(member, "fget", None) or getattr(member, "func", None):
            return result_of(getter)
        if node.attr in (hints := get_type_hints(owner.kind)):
            return instance_of(hints[node.attr])
        sources = "".join(inspect.getsource(kind) for kind in owner.kind.__mro__ if instance_of(kind) is not UNKNOWN)
        assert member is not None or re.search(rf"self\.{node.attr}\b", sources), ast.unparse(node)
        return UNKNOWN

    def visit_Call(self, node):
        function, arguments = self.visit(node.func), [self.visit(argument) for argument in node.args]
        keywords = {keyword.arg: self.visit(keyword.value) for keyword in node.keywords}
        if not (getattr(function, "__module__", None) or "").startswith("course_lib") or isinstance(function, Instance):
            return UNKNOWN
        self.n_checked += 1
        if (
            function is not WorkbookError
            and None not in keywords
            and not any(isinstance(argument, ast.Starred) for argument in node.args)
        ):
            inspect.signature(function).bind(*arguments, **keywords)
        if function is Lesson:  # a real one, so that every setting which the notebook reads is looked up
            return Lesson(node.args[0].value, arguments[1], "smoke", output_dir=self.folder, **dict.fromkeys(keywords))
        return result_of(function)

    def generic_visit(self, node):
        super().generic_visit(node)
        return UNKNOWN

    visit_Constant = generic_visit


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_every_name_and_signature_that_it_uses(name, tmp_path):
    reader = Reader(tmp_path)
    reader.visit(ast.parse(NOTEBOOKS[name].read_text(encoding="utf-8")))
    assert reader.n_checked > 50


@pytest.mark.parametrize(
    "line",
    [
        "from course_lib.core.sampler import gone",
        "random_graph(0, gone=1)",
        "random_graph(0).gone",
        "random_graph(0).random_walks()",
        "lesson.config.ilql.gone",
    ],
)
def test_that_check_notices_what_is_gone(line, tmp_path):
    source = NOTEBOOKS["02_ilql"].read_text(encoding="utf-8")
    with pytest.raises((AssertionError, AttributeError, TypeError), match=r"gone|missing a required"):
        Reader(tmp_path).visit(ast.parse(f"{source}\n{line}"))


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in IN_CI else pytest.mark.slow) for n in NOTEBOOKS])
def test_it_runs(name, tmp_path):
    _, failure = execute(read_notebook(NOTEBOOKS[name]), {"profile": "smoke", "output_dir": str(tmp_path)})
    assert failure is None
    assert json.loads((tmp_path / "results.json").read_text())["metrics"]
