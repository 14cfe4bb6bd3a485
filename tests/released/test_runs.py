"""What release 9ff62da stored opens, is found again by the same call, and takes more steps."""

import json
import runpy
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from course_lib import WorkbookError, load_policy

PROGRAM = runpy.run_path(str(Path(__file__).with_name("calls.py")))
CALLS, behaviour = PROGRAM["CALLS"], PROGRAM["behaviour"]
OTHER_PYTHON = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="that release knew a reward by its bytecode")
each_call = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=OTHER_PYTHON if name == "ppo" or "grpo" in name else ()) for name in CALLS]
)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    with tarfile.open(Path(__file__).with_name("runs.tar.xz")) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("released"), filter="data")
    return folder


@pytest.fixture
def stored(unpacked, tmp_path, monkeypatch, name):
    """What the call gave, and its default folder, in a copy of the user's working folder."""
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "work"))
    return json.loads(Path("expected.json").read_text())[name]


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same(result, expected):
    assert behaviour(result) == (pytest.approx(expected, abs=0.05) if isinstance(expected[0], float) else expected)


def last_checkpoint(folder):
    stage = list(json.loads(Path(folder, "run.json").read_text())["stages"])[-1]
    return max(Path(folder, "checkpoints", stage).iterdir())


@each_call
def test_it_loads_and_the_same_call_finds_it_and_changes_nothing(name, stored, capsys):
    before = files()
    assert_same(load_policy(f"named/{name}"), stored["behaviour"])
    for folder, options in ((f"named/{name}", {"output_dir": f"named/{name}"}), (stored["default_folder"], {})):
        assert_same(CALLS[name](**options), stored["behaviour"])
        said = capsys.readouterr().out
        assert f"only loaded from {folder}." in said
        assert "another version of the package" in said
    assert files() == before


@each_call
def test_it_takes_more_steps_with_its_own_settings(name, stored):
    folder, train = Path(stored["default_folder"]), CALLS[name]
    config, log = json.loads((folder / "run.json").read_text())["config"], (folder / "metrics.jsonl").read_text()
    old = last_checkpoint(folder)
    steps, weights = int(old.name.removeprefix("step-")), (old / "weights.safetensors").read_bytes()
    updates = max(int(state["step"]) for state in torch.load(old / "optimizer.pt")["state"].values())

    about_data = {key: value for key, value in train.keywords.items() if key == "actions"}
    train.func(*train.args, **about_data, steps=2 * steps if steps < 5 else steps + 1, output_dir=folder)

    new = last_checkpoint(folder)
    assert new.name > old.name
    assert (new / "weights.safetensors").read_bytes() != weights
    assert max(int(state["step"]) for state in torch.load(new / "optimizer.pt")["state"].values()) > updates
    assert (folder / "metrics.jsonl").read_text().startswith(log)
    now = json.loads((folder / "results.json").read_text())["config"]
    assert len([key for key in config if now[key] != config[key]]) == 1
    assert behaviour(load_policy(folder))


@pytest.mark.parametrize("name", ["conversation"])
def test_a_run_that_named_its_settings_is_not_taken_for_one_with_the_defaults(name, stored, capsys):
    shutil.rmtree(stored["default_folder"])
    CALLS[name](steps=2)
    assert "only loaded" not in capsys.readouterr().out


@pytest.mark.parametrize(("name", "setting"), [("ilql_ratings", {"td_lambda": 0.5}), ("dpo", {"top_blocks": 1})])
def test_a_setting_that_it_lacks_has_the_value_that_it_was_trained_with(name, setting, stored):
    with pytest.raises(WorkbookError, match=f"{next(iter(setting))} was (0.0|None), now"):
        CALLS[name](output_dir=f"named/{name}", **setting)
    CALLS[name](output_dir=f"named/{name}", steps=151)
    config = json.loads(Path(f"named/{name}/results.json").read_text())["config"]
    assert not any(value for key, value in config.items() if key.endswith(tuple(setting)))


@pytest.mark.parametrize("name", ["ilql_ratings"])
def test_ilql_is_known_by_its_cloning_stage_until_that_goes_further(name, stored, capsys):
    path = Path(f"named/{name}/run.json")
    record = json.loads(path.read_text())
    record["stages"]["ilql"]["model"] = "0" * 12  # as if another processor had merged the adapter
    path.write_text(json.dumps(record))
    CALLS[name](output_dir=path.parent)
    assert "ilql is finished" in capsys.readouterr().out
    CALLS[name](output_dir=path.parent, cloning={"steps": record["config"]["cloning.steps"] + 1})
    assert "ilql is finished" not in capsys.readouterr().out
    assert list(path.parent.glob("attempt-*/**/weights.safetensors"))
