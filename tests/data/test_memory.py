import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from course_lib import WorkbookError, load_table
from course_lib.data.tables import fingerprint
from course_lib.data.texts import Columns, read_texts

GAPPED = ["a", None, "007"]
DATASET = datasets.Dataset.from_dict({"essay": GAPPED})


@pytest.mark.parametrize(
    "source",
    [
        *(GAPPED, ("a", float("nan"), "007"), np.array(GAPPED, dtype=object), pd.Index(GAPPED), DATASET["essay"]),
        *(pd.Series(GAPPED, dtype=kind) for kind in (None, object, "string", "category")),
        *(pd.Series(GAPPED, [9, 9, 2], name="essay"), pd.Series(GAPPED).values, pa.chunked_array([GAPPED])),
        pa.table({"text": GAPPED}),
    ],
)
def test_texts_with_a_gap(source):
    assert load_table(source).to_dict() == {"text": GAPPED}
    texts = read_texts(source, Columns())
    assert (texts.whole, texts.dropped) == (["a", "007"], {"no text": ["Row 2 of the table"]})
    assert fingerprint(source) == fingerprint({"text": GAPPED})


def test_an_array_of_strings_and_a_number_among_texts():
    assert load_table(np.array(["a", "7"])).to_dict() == load_table(["a", 7]).to_dict() == {"text": ["a", "7"]}


@pytest.mark.parametrize("source", [pd.Series(GAPPED, name="Essay"), DATASET["essay"]])
def test_texts_answer_to_their_own_name_too(source):
    assert load_table(source, ["essay"])["essay"][:] == load_table(source, ["text"])["text"][:] == GAPPED
    with pytest.raises(WorkbookError, match="Unknown column 'body'"):
        load_table(source, ["body"])


def test_an_arrow_table_keeps_its_values():
    table = {"id": [2**60 + 1, None], "messages": [[{"role": "user", "content": "a"}], []], "rating": [0.5, None]}
    assert load_table(pa.table(table)).to_dict() == table
    indexed = pa.Table.from_pandas(pd.DataFrame({"text": ["a"], "key": ["x"]}).set_index("key"))
    assert load_table(indexed).to_dict() == {"text": ["a"], "key": ["x"]}


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (np.array([["a", "b"]]), "row 1 .* not text"),
        (np.array("a"), "Cannot read the table"),
        (np.array([b"a"]), "row 1 .* not text"),
        (pd.Series([1.5, 2]), "row 1 .* not text"),
        (pd.MultiIndex.from_tuples([("a", "b")]), "row 1 .* not text"),
        (["a", {"text": "b"}], "row 2 .* not text"),
        ([{"text": "b"}, None], "Cannot read the table"),
        (pd.Series([], dtype=str), "no rows"),
        ({"a", "b"}, "it is a set"),
    ],
)
def test_other_shapes_are_refused(source, said):
    with pytest.raises(WorkbookError, match=said):
        load_table(source)
