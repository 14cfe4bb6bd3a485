import json
from collections import Counter

import datasets
import pytest

from course_lib import WorkbookError
from course_lib.data.corpus import Corpus, Passages

TEXTS = ["abcdefghij", "", "klm", "nopqrstuvw"]  # with their EOS, 3 + 1 + 3 passages of up to 4 actions


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real streaming reader, on a local file."""
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"Text": text, "id": 1}) + "\n" for text in TEXTS))
    load = datasets.load_dataset

    def load_locally(name, split, streaming):
        return load("json", data_files=str(tmp_path / "a.jsonl"), split=split, streaming=streaming)

    monkeypatch.setattr(datasets, "load_dataset", load_locally)


@pytest.mark.parametrize("source", [TEXTS, "owner/corpus"])
def test_each_pass_has_each_token_once_and_any_place_can_be_found_again(model, source, hub):
    passages = Passages(Corpus(source), model, context=5, seed=0)
    first, second = passages.take(0, 7), passages.take(7, 7)
    wanted = Counter(token for tokens in model.encode(TEXTS) if tokens for token in [*tokens, 0])
    assert Counter(first.actions.tolist()) == Counter(second.actions.tolist()) == wanted
    assert first.responses != second.responses
    assert passages.take(5, 4).responses == first.responses[5:] + second.responses[:2]


def test_real_web_text_fills_a_long_context(model, real_data):
    corpus = Corpus(real_data / "webtext.jsonl.gz")
    assert corpus.report == "677 documents; 0 rows had no text; 111 rows are of another split"
    assert Passages(corpus, model, context=128, seed=0).take(0, 32).lengths.median() == 128


def test_blank_rows_are_counted_and_a_missing_column_is_named(hub):
    assert Corpus(TEXTS).report == "3 documents; 1 rows had no text"
    with pytest.raises(WorkbookError, match="Unknown column 'body' in owner/corpus"):
        Corpus("owner/corpus", "body")
