import pytest

from course_lib import load_table


def column(folder, name, cells):
    (folder / "a.tsv").write_text(f"id\t{name}\n" + "".join(f"x\t{cell}\n" for cell in cells), encoding="utf-8")
    return load_table(folder / "a.tsv")[name][:]


@pytest.mark.parametrize(
    ("name", "cells", "wanted"),
    [
        ("rating", ["+1", "-1", "−2", "0"], [1, -1, -2, 0]),
        ("change", ["+0.5", ".25"], [0.5, 0.25]),
        ("stars", ["1", "NA", "n/a", "#N/A", "NULL", ""], [1, None, None, None, None, None]),
        *[
            (name, ["4", "5"], [4, 5])
            for name in ("review_score", "score_chosen", "Response Length", "n_input_tokens", "phone_rating", "answer")
        ],
    ],
)
def test_numbers(tmp_path, name, cells, wanted):
    assert repr(column(tmp_path, name, cells)) == repr(wanted)  # so that 1.0 does not pass for 1


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *[("contact", ["+14155550123"])],
        *[("zip", ["02134", "90210"]), ("agent", ["007", "8"]), ("region", ["NA", "NA"])],
        *[(name, ["1", "NA"]) for name in ("text", "review_text", "label_text", "response")],
        ("answer", ["4", "42", "2.50"]),
        ("answer", ["4", "1,2"]),
    ],
)
def test_digits_that_are_text(tmp_path, name, cells):
    assert column(tmp_path, name, cells) == cells
