import math
from functools import partial

import pytest

from course_lib import WorkbookError, compare_runs, train, train_grpo
from course_lib.classroom.comparing import interval
from course_lib.classroom.plots import png
from course_lib.methods.cloning import Cloning
from course_lib.runtime.run import Run


@pytest.fixture
def runs(tmp_path):
    for index, (name, seed, score) in enumerate(
        [("<b>$a^$", 0, 1), ("<b>$a^$", 1, 3), ("b", 0, 5), ("b", 1, math.nan)]
    ):
        run = Run("test", {"name": name, "tau": 0.7, "seed": seed, "steering.seed": seed}, tmp_path / str(index))
        run.claim_folder()
        for stage, step in (("first", 1), ("last", 1), ("last", 2)):
            run.log(stage).append(step, {"loss": step * score + (stage == "first")})
        run.write_results({"score": score})
    return tmp_path


def test_the_table_by_hand(runs):
    Run("test", {"name": "b", "tau": 0.7, "seed": 0, "steering.seed": 0}, runs / "2", resume=False).write_results(
        {"score": 6}
    )
    first, second = compare_runs(runs).table.itertuples(index=False)
    assert first == ("name=<b>$a^$", "score", 2, 2, pytest.approx(2 - 12.7062), pytest.approx(2 + 12.7062))
    assert second[:4] == ("name=b", "score", 1, 6)
    assert "&lt;b&gt;" in compare_runs([runs / "0", runs / "2"])._repr_html_()


def test_the_curves_by_hand(runs):
    figure = compare_runs(runs).plot()
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [[2, 4], [5, 10]]
    assert png(figure)
    assert list(compare_runs(runs).plot("loss", stage="first").axes[0].lines[0].get_ydata()) == [3]
    with pytest.raises(WorkbookError, match="Did you mean 'loss'"):
        compare_runs(runs).plot("los")
    with pytest.raises(WorkbookError, match="no finished run"):
        compare_runs(runs / "nowhere")


@pytest.mark.parametrize(("n", "t"), [(6, 2.571), (12, 2.201), (32, 2.040)])
def test_intervals_follow_students_t(n, t):
    assert interval([-1, 1] * (n // 2)) == pytest.approx(t / math.sqrt(n - 1), rel=2e-3)


def longer(texts, scale=1):
    return [scale * len(text.encode()) for text in texts]


def shorter(texts):
    return [-len(text.encode()) for text in texts]


def test_only_runs_that_differ_in_nothing_but_the_seed_are_pooled(tiny, model, episodes, tmp_path, monkeypatch, capsys):
    class Scaled(Cloning):
        def __init__(self, base, episodes, scale, token="a secret", **settings):
            super().__init__(base, episodes, **settings)

    def runs_in_each_group(folder):
        return compare_runs(folder).table.query("metric == 'loss'").runs.tolist()

    monkeypatch.chdir(tmp_path)
    rows, sizes = {"a": ["x", "y"], "b": ["z", "w"]}, {"steps": 1, "batch_size": 4, "max_new_tokens": 2}
    grpo = partial(train_grpo, tiny / "gpt2", rows, prompt="a", **sizes)
    grpo(longer), grpo(longer, seed=1), grpo(longer, seed=1)
    grpo(shorter), grpo(partial(longer, scale=2)), grpo(longer, prompt="b"), grpo(longer, reward_weights=[2])
    assert runs_in_each_group("runs/train_grpo") == [2, 1, 1, 1, 1]
    assert "left out: 1." in capsys.readouterr().out

    for scale, seed, data in ((1, 0, episodes), (1, 1, episodes), (2, 2, episodes), (1, 3, episodes[:3])):
        train(Scaled(model, data, scale, seed=seed, steps=1))
    assert runs_in_each_group("runs/Scaled") == [2, 1, 1]
    assert not any(b"a secret" in path.read_bytes() for path in tmp_path.glob("runs/Scaled/*/*.json"))
