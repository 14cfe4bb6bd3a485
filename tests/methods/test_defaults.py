"""A method's class has the defaults of its `train_*` call."""

import pytest

import course_lib
from course_lib.methods.cloning import Cloning
from course_lib.methods.dpo import DPO
from course_lib.methods.grpo import GRPO
from course_lib.methods.ilql import ILQL
from course_lib.methods.lhts import LHTS
from course_lib.methods.ppo import PPO
from course_lib.methods.reward_model import BradleyTerry

TEXTS = {"text": [f"text {n}" for n in range(300)], "stars": [n % 5 for n in range(300)]}
PAIRS = {"prompt": [f"{n}" for n in range(600)], "chosen": ["a"] * 600, "rejected": ["b"] * 600}
PROMPTS = ["a", "b"]


def lengths(texts):
    return [len(text.encode()) for text in texts]


class ReachedError(Exception):
    """Stops a call when its learner is about to train."""


@pytest.mark.parametrize(
    ("call", "arguments", "options", "method"),
    [
        ("train_bc", [TEXTS], {}, Cloning),
        ("train_ilql", [TEXTS, "stars"], {"clone_first": False}, ILQL),
        ("train_dpo", [PAIRS], {}, DPO),
        ("train_reward_model", [PAIRS], {}, BradleyTerry),
        ("train_ppo", [PROMPTS, lengths], {}, PPO),
        ("train_grpo", [PROMPTS, lengths], {}, GRPO),
        ("train_lhts", [], {}, LHTS),
    ],
)
def test_a_class_has_the_defaults_of_its_call(call, arguments, options, method, tiny, model, tmp_path, monkeypatch):
    def stop(learner, *rest, **more):
        raise ReachedError(learner)

    monkeypatch.setattr(method, "fit", stop)
    with pytest.raises(ReachedError) as reached:
        getattr(course_lib, call)(tiny / "gpt2", *arguments, output_dir=tmp_path / "run", **options)
    (theirs,) = reached.value.args
    is_online = method in (PPO, GRPO)
    data = arguments if is_online or method is LHTS else theirs.training_data()
    ours = method(model, *data)
    assert ours.config == theirs.config.updated({"steps": ours.config.steps})
    assert ours.config.steps == pytest.approx(theirs.config.steps, rel=0.15)  # a call also counts held-out rows
    assert ours.sampling == theirs.sampling


@pytest.mark.parametrize(("reward", "steps"), [("stars", 700), (lengths, 900)])
def test_ilql_makes_fewer_passes_over_many_ratings(reward, steps, tiny, tmp_path, monkeypatch):
    def stop(learner, *rest):
        raise ReachedError(learner.config.steps)

    monkeypatch.setattr(ILQL, "fit", stop)
    rows = {name: column * 8 for name, column in TEXTS.items()}
    with pytest.raises(ReachedError, match=f"^{steps}$"):
        course_lib.train_ilql(tiny / "gpt2", rows, reward, output_dir=tmp_path, clone_first=False)
