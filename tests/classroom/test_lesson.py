import json

import pytest
from course_lib._released import profiles as released

from course_lib import WorkbookError, load_table
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.lessons import kit_of
from course_lib.classroom.lessons.lesson2_ilql import PROFILES as ILQL
from course_lib.classroom.lessons.lesson3_sentiment import PROFILES as SENTIMENT
from course_lib.policies.text_policy import TextPolicy
from course_lib.runtime.digests import ADDED
from course_lib.runtime.run import Run


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_papermills_strings_are_parsed():
    lesson = Lesson("a", ILQL, "smoke", "3", "1", "None", "false", '{adam_betas: [0.1, 0.2], "lr": 1e-4, top_k: null}')
    config = lesson.config
    assert (config.seed, config.steering.seed, config.ilql.adam_betas, config.ilql.lr) == (3, 3, (0.1, 0.2), 1e-4)
    assert lesson.run.resume is False


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"profile": "labtop"}, "Did you mean 'laptop'"),
        ({"overrides": {"stpes": 1}}, "Did you mean 'steps'"),
        ({"overrides": "[1,2]"}, "must be a dict"),
        ({"overrides": "{steps"}, "must be a dict"),
        ({"resume": "maybe"}, "true or false"),
        ({"num_processes": 0}, "at least 1"),
        ({"seed": "[1,2]"}, "seed must be a whole number"),
    ],
)
def test_a_wrong_parameter_is_refused_before_anything_is_written(tmp_path, wrong, cause):
    with pytest.raises(WorkbookError, match=cause):
        Lesson("a", ILQL, **wrong)
    assert not list(tmp_path.iterdir())


def test_an_edited_data_file_is_another_run(tmp_path):
    folders = []
    for text in ("one", "two"):
        (tmp_path / "a.txt").write_text(text)
        folders.append(Lesson("a", SENTIMENT, data="a.txt").run.directory)
    assert folders[0] != folders[1]
    assert Lesson("a", SENTIMENT, data=["in", "memory"]).tables == {"data": ["in", "memory"]}


def test_a_claim_is_enforced_only_at_the_defaults_and_results_are_kept(model):
    changed, default = Lesson("a", ILQL, seed=1), Lesson("a", ILQL)
    changed.finish({"x": 1}, {"pigs fly": False}, TextPolicy(model))
    with pytest.raises(WorkbookError, match="pigs fly"):
        default.finish({"x": 1}, {"pigs fly": False}, TextPolicy(model))
    for lesson in (changed, default):
        results = json.loads((lesson.run.directory / "results.json").read_text())
        assert (results["format"], results["metrics"], results["claims"]) == (1, {"x": 1}, {"pigs fly": False})


def test_an_encoding_reaches_the_lessons_tables(tmp_path):
    (tmp_path / "a.csv").write_bytes("text\nΚαλή ταινία\n".encode("cp1253"))
    lesson = Lesson("a", SENTIMENT, data="a.csv", encoding="cp1253")
    assert load_table(lesson.tables["data"])["text"][:] == ["Καλή ταινία"]
    with pytest.raises(WorkbookError, match="no text file"):
        Lesson("a", SENTIMENT, encoding="cp1253")


def test_an_override_with_no_effect_is_named():
    with pytest.warns(UserWarning, match="ilql.rank has no effect, since heads is 'dense'"):
        Lesson("a", ILQL, overrides={"rank": 4})


@pytest.mark.parametrize(
    ("lesson", "name"),
    [("03", "SENTIMENT"), ("04", "PPO"), ("06", "BABYAI"), ("07", "TEMPERATURE"), ("09", "SHOWDOWN")],
)
def test_a_released_lessons_folder_keeps_its_settings_and_a_new_one_does_not(tmp_path, capsys, lesson, name):
    today = kit_of(lesson).PROFILES
    then = getattr(released, name)
    settings = {key: value for key, value in then["laptop"].flat().items() if key.split(".")[-1] not in ADDED}
    Run(lesson, {"profile": "laptop", **settings}, tmp_path / "old")
    (tmp_path / "old" / "results.json").write_text("{}")
    for _ in range(2):
        assert Lesson(lesson, today, output_dir=tmp_path / "old").config == then["laptop"] != today["laptop"]
        assert "keeps its own" in capsys.readouterr().out

    Lesson(lesson, then, output_dir=tmp_path / "new")
    (tmp_path / "new" / "results.json").write_text("{}")
    with pytest.raises(WorkbookError, match="different run"):
        Lesson(lesson, today, output_dir=tmp_path / "new")
