"""The import paths of release 9ff62da, beyond what running its notebooks unsolved shows."""

import subprocess
import sys

import pytest

from course_lib import WorkbookError
from course_lib._released import MOVED


def test_every_old_module_imports():
    for name in MOVED:
        assert __import__(f"course_lib.{name}", fromlist=["_"]).__name__ == f"course_lib.{name}"


def test_todays_package_loads_none_of_it():
    code = "import sys, course_lib; course_lib.train; print([n for n in sys.modules if '_released.' in n])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "[]"


def test_a_readers_own_formulas_are_the_ones_trained_with(model, episodes):
    from course_lib.methods.preferences import training as reward
    from course_lib.methods.preferences.pairs import Pairs

    from course_lib.methods import cloning, dpo, grpo
    from course_lib.methods.ilql import training as ilql
    from course_lib.methods.lhts import training as lhts
    from course_lib.methods.ppo import training as ppo

    def mine(*_):
        raise ZeroDivisionError

    pairs, online = Pairs(episodes[:2], episodes[2:4]), (model, ["a"], lambda texts: list(map(len, texts)))
    for fit in (
        lambda: cloning.fit_cloning(model, episodes, cloning.CloningConfig(), loss=mine),
        lambda: ilql.fit_ilql(model, episodes, ilql.ILQLConfig(), parts=ilql.Parts(q_targets=mine)),
        lambda: ppo.fit_ppo(*online, ppo.PPOConfig(batch_size=2), parts=ppo.Parts(gae=mine)),
        lambda: grpo.fit_grpo(*online, grpo.GRPOConfig(batch_size=8), advantages=mine),
        lambda: dpo.fit_dpo(model, pairs, dpo.DPOConfig(), loss=mine),
        lambda: lhts.fit_lhts(model, lhts.LHTSConfig(batch_size=2), parts=lhts.Parts(suffix_sums=mine)),
        lambda: reward.fit_reward_model(model, pairs, reward.RewardConfig(), loss=mine),
    ):
        with pytest.raises(ZeroDivisionError):
            fit()


def test_an_override_that_would_be_passed_over_is_refused():
    from course_lib.methods.ppo.training import PPOLearner

    with pytest.raises(WorkbookError, match="roll_out would never be called"):
        type("Mine", (PPOLearner,), {"roll_out": None})
