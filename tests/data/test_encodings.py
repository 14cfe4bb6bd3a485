import gzip
import hashlib
import pickle

import pandas as pd
import pytest

from course_lib import WorkbookError, load_table
from course_lib.data.arrays import array_pairs
from course_lib.data.corpus import Corpus
from course_lib.data.tables import fingerprint, has_text_files, is_hub_id, name_of, read_table, with_encoding
from course_lib.data.texts import Columns, read_texts
from course_lib.tasks.babyai.examples import read_examples, write_arrays

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ENGLISH = "The film was long and dull,2\n"


def rated(path, text, encoding, before=""):
    path.write_bytes(f"text,rating\n{before}{text},1\n".encode(encoding))
    return path


@pytest.mark.parametrize(("text", "encoding"), [("Så bra", "cp1252"), ("Καλή", "cp1253"), ("很好", "gbk")])
def test_a_code_page_is_refused_until_it_is_named(tmp_path, text, encoding):
    path = rated(tmp_path / "a.csv", text, encoding)
    with pytest.raises(WorkbookError, match=r'a\.csv: line 2 is not utf-8.* encoding="cp1252"'):
        load_table(path)
    assert load_table(path, encoding=encoding).to_dict() == {"text": [text], "rating": [1]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["ok", "é", "很好", "😀", "<meta charset=cp1251> é"])
def test_unicode_is_read_in_silence(tmp_path, text, encoding):
    assert load_table(rated(tmp_path / "a.csv", text, encoding)).to_dict() == {"text": [text], "rating": [1]}


@pytest.mark.parametrize("before", ["", ENGLISH * 50])
def test_control_characters_are_text_too(tmp_path, before):
    assert load_table(rated(tmp_path / "a.csv", "\x1b[1mbold", "ascii", before))["text"][-1] == "\x1b[1mbold"


def test_one_stray_byte_garbles_nothing(tmp_path):
    (tmp_path / "a.csv").write_bytes(("text\n" + "café\n" * 200).encode() + "café\n".encode("cp1252"))
    with pytest.raises(WorkbookError, match="line 202 is not utf-8"):
        load_table(tmp_path / "a.csv")


@pytest.mark.parametrize(("written", "named"), [("cp1253", "greek"), ("koi8-r", "KOI8_R"), ("utf-8-sig", "utf-8")])
def test_a_named_encoding_is_used_in_silence(tmp_path, written, named):
    text = "καλο" if written == "cp1253" else "Плохо"
    table = load_table(rated(tmp_path / "a.csv", text, written), encoding=named)
    assert table.to_dict() == {"text": [text], "rating": [1]}


@pytest.mark.parametrize(
    ("content", "encoding", "said"),
    [
        (b"text\na\n\xe9\n", "utf-8", "line 3 is not utf-8"),
        (b"\xef\xbb\xbftext\na\n\xe9\n", "utf-8-sig", "line 3 is not utf-8"),
        ("text\n上\nb".encode("utf-16")[:-1], "utf-16", "line 3 is not utf-16"),
        (b"text\n\x01\x02\x03\xff\n", None, "line 2 is not utf-8"),
    ],
)
def test_what_cannot_be_decoded_is_named(tmp_path, content, encoding, said):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(WorkbookError, match=rf"a\.csv: .*{said}"):
        load_table(tmp_path / "a.csv", encoding=encoding)


def test_the_encoding_travels_with_the_path(tmp_path):
    content = gzip.compress("prompt,text\nКак?,Плохо\n".encode("koi8-r"))
    (tmp_path / "a.csv.gz").write_bytes(content)
    source = pickle.loads(pickle.dumps(with_encoding(f"{tmp_path}/", "koi8-r")))
    assert str(source) == name_of(source) == f"{tmp_path}/"
    assert read_table(source).to_dict() == {"prompt": ["Как?"], "text": ["Плохо"]}
    assert read_texts(source, Columns("text")).whole == list(Corpus(source).documents(0)) == ["Плохо"]
    assert read_examples(source)[0][:2] == ("Как?", "Плохо")
    assert (array_pairs(source), is_hub_id(source), has_text_files(source)) == ([], False, True)
    digest = hashlib.sha256(hashlib.sha256(content).digest()).hexdigest()[:12]
    assert fingerprint(source) == fingerprint(tmp_path) == digest
    assert with_encoding(tmp_path, None) is tmp_path


@pytest.mark.parametrize("encoding", ["utf-9", "hex", "rot13", 1251])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(WorkbookError, match=r"a\.csv: .*encoding"):
        load_table(rated(tmp_path / "a.csv", "a", "ascii"), encoding=encoding)


def test_an_encoding_that_could_have_no_effect_is_refused(tmp_path):
    pd.DataFrame({"text": ["a"]}).to_parquet(tmp_path / "a.parquet")
    prompts, _ = write_arrays(["a"], ["drop"], tmp_path, "x")
    rated(tmp_path / "notes.csv", "a", "ascii")  # beside .npy pairs, it is not read
    for source in (["a"], "owner/name", tmp_path, tmp_path / "a.parquet", prompts):
        assert not has_text_files(source)
        with pytest.raises(WorkbookError, match="encoding='gbk' would have no effect"):
            with_encoding(source, "gbk")
    with pytest.raises(WorkbookError, match=r"no text file in .*gone\.csv"):
        with_encoding(tmp_path / "gone.csv", "gbk")
