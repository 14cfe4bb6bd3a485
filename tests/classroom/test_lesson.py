import json

import pytest
from pydantic.dataclasses import dataclass

from course_lib import WorkbookError, compare_runs, load_table, train_bc
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.parameters import LessonConfig, Profiles
from course_lib.methods import Cloning, Steering, TextPolicy, build_episodes
from course_lib.methods.cloning import CloningConfig
from course_lib.methods.ilql import ILQLConfig

QUIET = CloningConfig(batch_size=2, log_every=1)


@dataclass(frozen=True)
class Settings(LessonConfig):
    data: str | None = None
    n_samples: int = 8
    first: CloningConfig = QUIET
    second: CloningConfig = QUIET
    ilql: ILQLConfig = ILQLConfig(heads="dense")
    steering: Steering = Steering()


PROFILES = Profiles(Settings(), smoke={"steps": 1, "n_samples": 2}, full={}, parameters=("data", "encoding"))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(model):
    """Run a training cell, and return how many steps its stage has in the log."""
    episodes = build_episodes([[1], [2]], [[3, 4], [5]], model.eos_id)

    def run_cell(lesson, stage="first", **settings):
        lesson.train(stage, Cloning, model, episodes, **settings)
        return lesson.run.log(stage).read()[-1]["step"]

    return run_cell


def open_lesson(**variables):
    return Lesson("a", PROFILES, variables)


def test_papermills_strings_are_parsed():
    overrides = '{adam_betas: [0.1, 0.2], "lr": 1e-4, top_k: null}'
    lesson = open_lesson(seed="3", num_processes="1", output_dir="None", resume="false", overrides=overrides)
    config = lesson.config
    assert (config.seed, config.steering.seed, config.first.adam_betas, config.first.lr) == (3, 3, (0.1, 0.2), 1e-4)
    assert lesson.run.resume is False


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"profile": "labtop"}, "Did you mean 'laptop'"),
        ({"overrides": {"stpes": 1}}, "Did you mean 'steps'"),
        ({"overrides": {"second.lr": -1}}, "lr cannot be -1"),
        ({"overrides": "[1,2]"}, "must be a dict"),
        ({"overrides": "{steps"}, "must be a dict"),
        ({"resume": "maybe"}, "valid boolean"),
        ({"num_processes": 0}, "greater than or equal to 1"),
        ({"seed": "[1,2]"}, "seed cannot be.*valid integer"),
        ({"In": ['profile = "laptop"\ntau = 0.7', "Lesson("]}, "Unknown parameter 'tau'.*overrides"),
        ({"In": ['profile = "laptop"', "tau = 0.7", "Lesson("]}, "Unknown parameter 'tau'"),
        ({"In": ['profile = "laptop"', "# Parameters\nsed = 1", "Lesson("]}, "Did you mean 'seed'"),
    ],
)
def test_a_wrong_parameter_is_refused_before_anything_is_written(tmp_path, wrong, cause):
    with pytest.raises(WorkbookError, match=cause):
        open_lesson(**wrong)
    assert not list(tmp_path.iterdir())


def test_a_readers_own_variables_are_no_parameters():
    history = ['profile = "laptop"\nmy_file = "a.txt"', "Lesson(", "tau = 0.7", "Lesson("]
    assert open_lesson(In=history).config.ilql.tau == ILQLConfig().tau


def test_a_cell_sets_its_stage_unless_a_profile_or_an_override_replaces_it(train, capsys):
    assert train(open_lesson(), steps=3) == 3
    assert "Replaced" not in capsys.readouterr().out
    assert train(open_lesson(profile="smoke"), steps=3) == 1
    assert "steps 3 → 1" in capsys.readouterr().out

    lesson = open_lesson(profile="smoke", overrides={"steps": 2, "second.lr": 0.5})
    assert (train(lesson, steps=3, lr=0.1), train(lesson, "second", steps=4, lr=0.1)) == (2, 4)
    assert (lesson.config.first.lr, lesson.config.second.lr) == (0.1, 0.5)
    assert train(lesson, "a reader's own", config=lesson.config.first, lr=0.2) == 2
    train(lesson, "another", config=lesson.config.second, lr=0.3)
    assert "second.lr does not reach another" in capsys.readouterr().out
    with pytest.raises(WorkbookError, match="Did you mean 'steps'"):
        train(lesson, stpes=3)


def test_a_changed_override_takes_effect_at_once_or_is_refused(train, model):
    variables = {"overrides": {"steps": 2}, "seed": 0}
    lesson = Lesson("a", PROFILES, variables)
    variables["overrides"] = {"steps": 1}
    assert train(lesson, steps=3) == 1
    variables["overrides"] = {}
    assert train(lesson, steps=3) == 3

    variables["overrides"] = {"beta": 2}
    with pytest.raises(WorkbookError, match=r"steering\.beta, which has had no effect yet"):
        lesson.finish({}, {}, TextPolicy(model))
    assert lesson.settings("steering", beta=5).beta == 2
    lesson.finish({}, {}, TextPolicy(model))

    variables["overrides"] = {"n_samples": 5}
    with pytest.raises(WorkbookError, match="n_samples has changed"):
        train(lesson, steps=3)
    assert lesson.settings(n_samples=4).n_samples == 5
    variables["seed"] = 1
    with pytest.raises(WorkbookError, match="seed has changed"):
        train(lesson, steps=3)


def test_results_are_refused_while_a_stage_is_out_of_date(train, model):
    lesson = open_lesson()
    for stage in ("first", "second", "first"):
        train(lesson, stage, steps=1)
    with pytest.raises(WorkbookError, match="stage second is out of date"):
        lesson.finish({}, {}, TextPolicy(model))
    train(lesson, "second", steps=1)
    lesson.settings("second", steps=2)
    with pytest.raises(WorkbookError, match="stage second is out of date"):
        lesson.finish({}, {}, TextPolicy(model))


def test_what_changes_in_a_live_kernel_is_checked_and_can_be_resumed(train, model):
    variables = {"In": ['profile = "laptop"', "Lesson("]}
    lesson = Lesson("a", PROFILES, variables)
    variables["In"].append('tau: float = 0.7\nprofile = "laptop"')
    with pytest.raises(WorkbookError, match="Unknown parameter 'tau'"):
        train(lesson, steps=1)

    variables |= {"In": [], "overrides": {"weight_decay": 0.5, "beta": 2}}
    train(lesson, steps=1)
    lesson.run.close()
    assert open_lesson(resume=True, overrides=variables["overrides"]).run.directory == lesson.run.directory
    assert lesson.settings(beta=5).steering.beta == 2
    lesson.finish({}, {}, TextPolicy(model))


def test_a_call_is_a_stage_too(model):
    lesson = open_lesson(overrides={"second.steps": 2})
    train_bc(model, ["one two", "three four"] * 4, **lesson.arguments("second", steps=5))
    assert [record["step"] for record in lesson.stage("second").log("cloning")][-1] == 2


def test_runs_that_differ_in_a_cell_are_not_pooled(train, model):
    for seed, lr in enumerate((0.1, 0.1, 0.2)):
        lesson = open_lesson(seed=seed)
        train(lesson, steps=1, lr=lr)
        lesson.finish({"x": seed}, {}, TextPolicy(model))
    assert [group.count("lr") for group in compare_runs("runs")._groups] == [1, 1]


def test_resuming_finds_the_run_of_these_overrides_and_compares_the_cell(train):
    first, other = open_lesson(), open_lesson(overrides={"weight_decay": 0.5})
    for lesson in (first, other):
        train(lesson, steps=2)
        lesson.run.close()
    resumed = open_lesson(resume=True, overrides={"steps": 3})
    assert (resumed.run.directory, train(resumed, steps=2)) == (first.run.directory, 3)
    resumed.run.close()
    with pytest.raises(WorkbookError, match="warmup was"):
        train(open_lesson(resume=True), steps=3, warmup=0.5)


def test_a_claim_is_enforced_only_at_the_defaults_and_results_are_kept(model):
    changed, default = open_lesson(seed=1), open_lesson()
    changed.finish({"x": 1}, {"pigs fly": False}, TextPolicy(model))
    with pytest.raises(WorkbookError, match="pigs fly"):
        default.finish({"x": 1}, {"pigs fly": False}, TextPolicy(model))
    for lesson in (changed, default):
        results = json.loads((lesson.run.directory / "results.json").read_text())
        assert (results["format"], results["metrics"], results["claims"]) == (2, {"x": 1}, {"pigs fly": False})


def test_an_encoding_reaches_the_lessons_tables(tmp_path):
    (tmp_path / "a.csv").write_bytes("text\nΚαλή ταινία\n".encode("cp1253"))
    assert load_table(open_lesson(data="a.csv", encoding="cp1253").tables["data"])["text"][:] == ["Καλή ταινία"]
    with pytest.raises(WorkbookError, match="no text file"):
        open_lesson(encoding="cp1253")


def test_an_override_with_no_effect_is_named():
    with pytest.warns(UserWarning, match="rank has no effect, since heads is 'dense'"):
        open_lesson(overrides={"ilql.rank": 4}).settings("ilql")


def test_resuming_knows_a_table_by_its_contents(tmp_path, model):
    def folder(name, text):
        (tmp_path / name).write_text(text)
        lesson = open_lesson(data=name, resume=True)
        lesson.finish({}, {}, TextPolicy(model))
        return lesson.run.directory

    assert folder("a.txt", "one") == folder("b.txt", "one") != folder("a.txt", "two")
    assert open_lesson(data=["in", "memory"]).tables == {"data": ["in", "memory"]}


def test_an_old_copy_is_refused_before_it_could_load_anything(tmp_path):
    with pytest.raises(WorkbookError, match="workbook init --update"):
        Lesson("02_ilql", PROFILES, "laptop", 0, 1, None, True, {}, edition=2)
    assert not list(tmp_path.iterdir())
