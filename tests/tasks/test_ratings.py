import pandas as pd
import pytest

from course_lib import WorkbookError
from course_lib.tasks.ratings import split_ratings


@pytest.mark.parametrize("opening", ["", "Please draw for me, in any style that you like: "])
def test_near_copies_stay_on_one_side(opening):
    forms = ("subject{} on a green hill", "Subject{} on a green hill, at night", "subject{}, on a green hill!")
    rated = pd.DataFrame(
        [(opening + form.format(n), n) for form in forms for n in range(20)], columns=["text", "rating"]
    )
    training, held_out = split_ratings(rated, 0.3, seed=0)
    assert (len(training), len(held_out)) == (42, 18)
    assert not set(training.rating) & set(held_out.rating)


def test_too_few_different_texts_are_refused():
    with pytest.raises(WorkbookError, match="Only 2 texts"):
        split_ratings(pd.DataFrame({"text": ["a cat", "a dog"] * 20, "rating": range(40)}), 0.3, seed=0)
