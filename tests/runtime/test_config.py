import pytest

from course_lib import WorkbookError
from course_lib.classroom.lessons.lesson3_sentiment import PROFILES as SENTIMENT
from course_lib.methods.ilql import ILQLConfig


def test_text_is_parsed():
    config = ILQLConfig(lr="1e-4", steps="12", adam_betas="[0.8, 0.9]", n_layers_unfrozen="None")
    assert (config.lr, config.steps, config.adam_betas, config.n_layers_unfrozen) == (1e-4, 12, (0.8, 0.9), None)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"tua": 0.8}, "Did you mean 'tau'"),
        ({"tau": 1}, "tau must be strictly between 0 and 1"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"steps": True}, "steps must be a whole number"),
        ({"lr": "nan"}, "lr must be a number"),
        ({"heads": "dence"}, "Did you mean 'dense'"),
        ({"adam_betas": [0.9]}, "list of 2 numbers"),
    ],
)
def test_a_wrong_setting_is_named(values, message):
    with pytest.raises(WorkbookError, match=message):
        ILQLConfig(**values)


def test_overrides_may_be_bare_dotted_or_nested():
    config = SENTIMENT["laptop"].updated({"steps": 3, "cloning.steps": 4, "steering": {"beta": 5}})
    assert (config.ilql.steps, config.cloning.steps, config.steering.beta) == (3, 4, 5)
