"""What keeps the package easy to read, beside the import contracts in pyproject.toml."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import course_lib

PACKAGE = Path(course_lib.__file__).parent
SOURCES = {path: path.read_text("utf-8") for path in PACKAGE.rglob("*.py") if path.parent.name != "notebooks"}


def test_no_two_files_or_classes_share_a_name():
    files = [path.name for path in SOURCES if not path.name.startswith("__")]
    classes = [
        node.name for text in SOURCES.values() for node in ast.parse(text).body if isinstance(node, ast.ClassDef)
    ]
    assert [name for name, count in Counter(files + classes).items() if count > 1] == []


@pytest.mark.parametrize("method", ["cloning", "ilql", "ppo", "grpo", "dpo", "lhts", "reward_model", "online"])
def test_a_method_knows_no_process_digest_or_device(method):
    assert re.findall(r"\branks\b|digest|device|\.cpu\(|cuda", SOURCES[PACKAGE / "methods" / f"{method}.py"]) == []


def test_patches_hooks_and_hand_written_gradients_are_in_one_place():
    tricks = re.compile(r"autograd\.Function|register_\w*hook|\.forward = ")
    elsewhere = {path.name for path, text in SOURCES.items() if tricks.search(text) and path.parent.name != "fast"}
    # These serve features, and are no shortcuts: DeepSpeed, checks of a learner, bits=16 and gradient checkpointing.
    assert elsewhere == {"zero.py", "probes.py", "halves.py", "recomputing.py"}
