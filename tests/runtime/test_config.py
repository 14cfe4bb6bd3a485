import dataclasses
import pickle
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from pydantic.dataclasses import dataclass

from course_lib import WorkbookError
from course_lib.classroom.lessons.lesson3_sentiment import PROFILES as SENTIMENT
from course_lib.methods.grpo import GRPOConfig
from course_lib.methods.ilql import ILQLConfig
from course_lib.policies.text_policy import Sampling
from course_lib.runtime.config import Count, TrainingConfig, parse


def test_text_is_parsed():
    config = ILQLConfig(lr="1e-4", steps="1e3", adam_betas="[0.8, 0.9]", n_layers_unfrozen="None")
    assert (config.lr, config.steps, config.adam_betas, config.n_layers_unfrozen) == (1e-4, 1000, (0.8, 0.9), None)
    assert GRPOConfig(drop_tied="False").drop_tied is False


def test_text_stays_text_where_text_is_wanted():
    assert GRPOConfig(scale_rewards="none").scale_rewards == "none"
    texts = ["2024", "a, B", "true", "nan"]
    assert [parse(text, str | None, "data") for text in texts] == texts


def test_numpys_numbers_and_paths_become_plain_values():
    config = TrainingConfig(np.int64(3), lr=np.float32(0.5), adam_betas=np.array([0.0, 0.5]), weight_decay=1)
    assert repr((config.steps, config.lr, config.adam_betas, config.weight_decay)) == "(3, 0.5, (0.0, 0.5), 1.0)"
    assert parse(Path("a"), str, "data") == "a"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"tua": 0.8}, "Did you mean 'tau'"),
        ({"tau": 1}, "^tau cannot be 1. Input should be less than 1.$"),
        ({"steps": 0}, "steps cannot be 0.*greater than or equal to 1"),
        ({"steps": 2.5}, "steps cannot be.*valid integer"),
        ({"steps": True}, "steps cannot be.*valid integer"),
        ({"steps": None}, "steps cannot be.*valid integer"),
        ({"lr": True}, "lr cannot be.*number"),
        ({"lr": "nan"}, "lr cannot be.*number"),
        ({"lr": float("inf")}, "lr cannot be.*number"),
        ({"trunk_lr": "fast"}, "trunk_lr cannot be 'fast'.*number"),
        ({"gradient_checkpointing": 2}, "valid boolean"),
        ({"heads": "dence"}, "Did you mean 'dense'. Choose from: dense, factored.$"),
        ({"sharding": "zero"}, "Choose from: fsdp, zero2, zero3.$"),
        ({"adam_betas": [0.9]}, "adam_betas cannot be"),
        ({"adam_betas": "[0.9, 0.9, 0.9]"}, "at most 2 items"),
        ({"adam_betas": 0.9}, "valid tuple"),
        ({"adam_betas": [0.9, 1]}, "^adam_betas must be below 1"),
    ],
)
def test_a_wrong_setting_is_named(values, message):
    with pytest.raises(WorkbookError, match=message):
        ILQLConfig(**values)
    with pytest.raises(WorkbookError, match=message):
        ILQLConfig().updated(values)


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [
        (float("nan"), float, "finite number"),
        ([], tuple[Count, ...], "valid tuple"),
        (Sampling(), ILQLConfig, "instance of ILQLConfig"),
        ({"steps": 3}, ILQLConfig, "instance of ILQLConfig"),
    ],
)
def test_one_value_is_checked_by_the_same_rules(value, kind, message):
    with pytest.raises(WorkbookError, match=message):
        parse(value, kind, "x")


def test_overrides_may_be_bare_dotted_or_nested():
    config = SENTIMENT.defaults.updated({"steps": 3, "cloning.steps": 4, "steering": {"beta": 5}})
    assert (config.ilql.steps, config.cloning.steps, config.steering.beta) == (3, 4, 5)


def test_a_config_that_a_notebook_declares_can_be_sent_to_a_worker():
    @dataclass(frozen=True)
    class Mine(GRPOConfig):
        bonus: Count = 1

    sent = pickle.loads(cloudpickle.dumps(Mine(bonus="2")))
    assert parse(sent, GRPOConfig, "config").updated({"steps": 3}).bonus == 2
    with pytest.raises(WorkbookError, match="bonus cannot be 0"):
        sent.updated({"bonus": 0})


def test_the_standard_librarys_decorator_is_refused_since_it_would_check_nothing():
    @dataclasses.dataclass(frozen=True)
    class Mine(TrainingConfig):
        bonus: Count = 1

    with pytest.raises(WorkbookError, match=r"from pydantic\.dataclasses"):
        Mine()
