import json

import pytest

from course_lib import WorkbookError, load_table
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.lessons.lesson2_ilql import PROFILES as ILQL
from course_lib.classroom.lessons.lesson3_sentiment import PROFILES as SENTIMENT
from course_lib.policies.text_policy import TextPolicy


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
        ({"resume": "maybe"}, "valid boolean"),
        ({"num_processes": 0}, "greater than or equal to 1"),
        ({"seed": "[1,2]"}, "seed cannot be.*valid integer"),
    ],
)
def test_a_wrong_parameter_is_refused_before_anything_is_written(tmp_path, wrong, cause):
    with pytest.raises(WorkbookError, match=cause):
        Lesson("a", ILQL, **wrong)
    assert not list(tmp_path.iterdir())


def test_a_claim_is_enforced_only_at_the_defaults_and_results_are_kept(model):
    changed, default = Lesson("a", ILQL, seed=1), Lesson("a", ILQL)
    changed.finish({"x": 1}, {"pigs fly": False}, TextPolicy(model))
    with pytest.raises(WorkbookError, match="pigs fly"):
        default.finish({"x": 1}, {"pigs fly": False}, TextPolicy(model))
    for lesson in (changed, default):
        results = json.loads((lesson.run.directory / "results.json").read_text())
        assert (results["format"], results["metrics"], results["claims"]) == (2, {"x": 1}, {"pigs fly": False})


def test_an_encoding_reaches_the_lessons_tables(tmp_path):
    (tmp_path / "a.csv").write_bytes("text\nΚαλή ταινία\n".encode("cp1253"))
    lesson = Lesson("a", SENTIMENT, data="a.csv", encoding="cp1253")
    assert load_table(lesson.tables["data"])["text"][:] == ["Καλή ταινία"]
    with pytest.raises(WorkbookError, match="no text file"):
        Lesson("a", SENTIMENT, encoding="cp1253")


def test_an_override_with_no_effect_is_named():
    with pytest.warns(UserWarning, match="ilql.rank has no effect, since heads is 'dense'"):
        Lesson("a", ILQL, overrides={"rank": 4})


def test_resuming_knows_a_table_by_its_contents(tmp_path, model):
    def folder(name, text):
        (tmp_path / name).write_text(text)
        lesson = Lesson("a", SENTIMENT, data=name, resume=True, edition=2)
        lesson.finish({}, {}, TextPolicy(model))
        return lesson.run.directory

    assert folder("a.txt", "one") == folder("b.txt", "one") != folder("a.txt", "two")
    assert Lesson("a", SENTIMENT, data=["in", "memory"]).tables == {"data": ["in", "memory"]}


def test_an_old_copy_is_refused_before_it_could_load_anything(tmp_path):
    with pytest.raises(WorkbookError, match="workbook init --update"):
        Lesson("02_ilql", ILQL, "laptop", 0, 1, None, True, {})
    assert not list(tmp_path.iterdir())
