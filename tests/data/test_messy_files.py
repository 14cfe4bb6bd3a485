"""Files as people really save them must give the table that a clean one does."""

import csv
import gzip
import io
import itertools
import json
import sqlite3
import tracemalloc
from contextlib import closing

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from course_lib import WorkbookError, load_table
from course_lib.data import cells
from course_lib.data.tables import fingerprint
from course_lib.data.texts import Columns, read_texts

TEXTS = ["café – €5", 'a, "b"; c\nd\te|f', "007", "NA", "=1+1", "1,5", "TRUE"]
RATINGS = [4.5, 3.0, -1.25, 0.0, 2.0, 10.0, 0.125]
CLEAN = {"text": TEXTS, "rating": RATINGS}


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def spreadsheet(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell in itertools.chain(*sheet.iter_rows()):
            cell.data_type = "s" if cell.data_type == "f" else cell.data_type
    book.save(path)
    return path


def database(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_every_mixture_of_habits(tmp_path, separator, encoding):
    titles = ([], [["Survey"], []], [["Ratings, March", "", ""]])
    for mark, ending, title, header in itertools.product(
        ".,", ("\n", "\r\n", "\r"), titles, ("text rating", "TEXT Rating")
    ):
        rows = [
            [n, text, str(rating).replace(".", mark)]
            for n, (text, rating) in enumerate(zip(TEXTS, RATINGS, strict=True))
        ]
        buffer = io.StringIO()
        lines = [*title, ["id", *(f"{name} " for name in header.split())], *rows[:2], [], ["", "", ""], *rows[2:]]
        csv.writer(buffer, delimiter=separator, lineterminator="\n").writerows(lines)
        path = write(tmp_path / "a.csv", buffer.getvalue().replace("\n", ending).encode(encoding))
        assert load_table(path, ["text", "rating"]).to_dict() == CLEAN
        texts = read_texts(path, Columns(), "rating")
        assert (texts.whole, texts.ratings) == (TEXTS, RATINGS)


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ('essay, grade\n"a, b", 1\nc, 2\n', {"essay": ["a, b", "c"], "grade": [1, 2]}),
        ("essay;grade\ntext;1,5\nc;\n", {"essay": ["text", "c"], "grade": [1.5, None]}),
        ("text,zip\n1,007\n2.50,1e5\n", {"text": ["1", "2.50"], "zip": ["007", "1e5"]}),
        ("essay\none; two\nthree\nfour\n", {"essay": ["one; two", "three", "four"]}),
        ("text\nHello, world\nyes\n", {"text": ["Hello, world", "yes"]}),
        ('essay\tgrade\n"Run\t5\nok\t3\nat last"\t2\n', {"essay": ['"Run', "ok", 'at last"'], "grade": [5, 3, 2]}),
        ("essay,grade\n„groß“,1,\nb,2,\n", {"essay": ["„groß“", "b"], "grade": [1, 2]}),
        ("grade\n3E+00\n1.5E-01\n", {"grade": [3, 0.15]}),
        (",essay\n0,a\n", {"column 1": [0], "essay": ["a"]}),
    ],
)
def test_with_no_columns_named(tmp_path, content, wanted):
    assert load_table(write(tmp_path / "a.csv", content)).to_dict() == wanted


@pytest.mark.parametrize("orient", ["columns", "records", "table"])
def test_json_as_pandas_writes_it(tmp_path, orient):
    pd.DataFrame(CLEAN).to_json(tmp_path / "a.json", orient=orient)
    assert load_table(tmp_path / "a.json", ["text", "rating"]).to_dict() == CLEAN


def test_a_spreadsheet_with_a_title_and_other_sheets(tmp_path):
    rows = [["Survey"], [], [None, "Text", "Rating"], *([None, *row] for row in zip(TEXTS, RATINGS, strict=True))]
    path = spreadsheet(tmp_path / "a.xlsx", notes=[["about"], ["nothing"]], march=rows)
    assert (
        load_table(path, ["text", "rating"]).to_dict()
        == load_table(path).rename_columns({"Text": "text", "Rating": "rating"}).to_dict()
        == CLEAN
    )

    spreadsheet(path, march=rows, april=rows[:4])
    with pytest.raises(WorkbookError, match=r"a\.xlsx.*'march', 'april'"):
        load_table(path, ["text"])
    assert len(load_table(f"{path}:april")) == 1
    assert fingerprint(f"{path}:april") != fingerprint(f"{path}:march")


def test_simulacras_layout_is_joined_and_the_file_is_left_alone(tmp_path):
    script = """
        PRAGMA journal_mode = WAL;
        CREATE TABLE generations (id, prompt); INSERT INTO generations VALUES (1, 'a fox'), (2, '007');
        CREATE TABLE images (id, gid); INSERT INTO images VALUES (2, 1), (1, 2), (3, 1);
        CREATE TABLE ratings (sid, iid, rating); INSERT INTO ratings VALUES (0, 2, 9), (0, 1, 2), (0, 3, 7), (0, 99, 5);
    """
    path = database(tmp_path / "sac #1?.sqlite", script)
    before = path.read_bytes()
    texts = read_texts(path, Columns(), "rating")
    assert (texts.whole, texts.ratings) == (["a fox", "007", "a fox"], [9, 2, 7])
    assert texts.dropped == {"no text": [f"Row 4 of {path}"]}
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_any_other_database(tmp_path):
    path = database(
        tmp_path / "a.db", 'CREATE TABLE "a""b" (text); INSERT INTO "a""b" VALUES (\'x\'); CREATE TABLE c (d);'
    )
    assert load_table(path, ["text"]).to_dict() == load_table(f'{path}:a"b').to_dict() == {"text": ["x"]}


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", 'Title\ntext,rating\n"a\nb",1\n\nc,good\n', r"Row 6 of .*a\.csv: 'rating' is 'good'"),
        ("a.csv", "text,rating\na,1\nb,\n", r"Row 3 of .*a\.csv: 'rating' is missing"),
        *[("a.csv", f"text,rating\na,1\nb,{bad}\n", "Row 3 .* not a finite") for bad in ("nan", "inf", "1e999", "1_0")],
        ("a.csv", "text;rating\na;1,250\nb;2\n", "Row 2 .* decimals or thousands"),
        ("a.csv", "text;rating\na;1.250\nb;2,5\n", "Row 3 .* decimals or thousands"),
        ("a.csv", "text,rating\na,1\nb,2,5\n", "line 3 .* decimal comma"),
        ("a.csv", "text,rating,note\na,1,\nb,4,5,\n", "line 3 has 4 cells"),
        ("a.csv", "text,rating\na,NA\n", "Row 2 .* is missing"),
        ("a.csv", 'text,rating\n"a,1\nb,2\n', r"a\.csv: line 2"),
        ("a.csv", "text,rating\n,1\n", "every row has no text"),
        ("a.jsonl", '{"text": "a", "rating": 1}\n\n{"text": "b"}\n', r"Row 3 of .*a\.jsonl: 'rating' is missing"),
        ("a.jsonl", '{"text": ["a"], "rating": 1}\n', "Row 1 .* neither text nor messages"),
        *[(f"a.{suffix}", "text,rating\n" * 20, rf"Cannot read .*a\.{suffix}") for suffix in ("xlsx", "db", "parquet")],
    ],
)
def test_a_fault_is_named_by_file_row_and_cause(tmp_path, name, content, said):
    with pytest.raises(WorkbookError, match=said):
        read_texts(write(tmp_path / name, content), Columns(), "rating")


def test_in_a_folder_each_file_has_its_own_habits_and_rows(tmp_path):
    write(tmp_path / "README.txt", "About these ratings")
    write(tmp_path / "1.csv", "text;rating\na;1,5\n")
    write(tmp_path / "2.jsonl", '{"Text": "b", "rating": 2}\n{"Text": "c", "rating": null}\n')
    assert load_table(tmp_path, ["text", "rating"]).to_dict() == {"text": ["a", "b", "c"], "rating": [1.5, 2, None]}
    texts = read_texts(tmp_path, Columns(), "rating", drop_unrated=True)
    assert texts.dropped == {"no rating": [f"Row 2 of {tmp_path / '2.jsonl'}"]}


@pytest.mark.parametrize("suffix", ["csv", "txt"])
def test_a_row_past_the_limit(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", "text\n" + "a" * (cells.MAX_CELL_CHARACTERS + 9))
    with pytest.raises(WorkbookError, match=r"(line|Row) 2 .* over the limit of 2,000,000 characters"):
        load_table(path)


def test_a_file_past_the_limit_packed_or_not(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "MAX_FILE_BYTES", 1000)
    for path in (write(tmp_path / "a.txt", "a\n" * 501), write(tmp_path / "a.txt.gz", gzip.compress(b"a\n" * 501))):
        with pytest.raises(WorkbookError, match="over the limit of 1,000 bytes"):
            load_table(path)


@pytest.mark.parametrize("column", [["a" * 1000] * 2000, [["a" * 1000] * 2] * 1000, [0] * 100_000])
def test_a_small_parquet_file_of_a_huge_table(tmp_path, monkeypatch, column):
    pyarrow.parquet.write_table(pa.table({"text": column}), tmp_path / "a.parquet")
    assert (tmp_path / "a.parquet").stat().st_size < 50_000
    monkeypatch.setattr(cells, "MAX_FILE_BYTES", 1_000_000)
    with pytest.raises(WorkbookError, match="over the limit of 1,000,000 bytes"):
        load_table(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        (json.dumps([{"role": "user", "content": "a" * 900_000}] * 3), "over the limit of 2,000,000 characters"),
        *[("[" * depth + "]" * depth, "nested") for depth in (60, 900, 100_000)],
        ('[{"role": "user", "content": "\\ud800"}]', "not valid Unicode"),
    ],
    ids=["long", "60", "900", "100000", "surrogate"],
)
def test_the_limits_hold_inside_a_cell(tmp_path, cell, said):
    with pytest.raises(WorkbookError, match=said):
        read_texts(write(tmp_path / "a.jsonl", f'{{"messages": {cell}}}'), Columns())


def test_a_stray_cell_far_to_the_right_costs_no_memory(tmp_path):
    book = openpyxl.Workbook()
    for row in [["text", "rating"], *[["a", 1]] * 500]:
        book.active.append(row)
    book.active["XFD3"] = "stray"
    book.save(tmp_path / "a.xlsx")
    tracemalloc.start()
    table = load_table(tmp_path / "a.xlsx", ["text", "rating"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert table.to_dict() == {"text": ["a"] * 500, "rating": [1] * 500}
    assert peak < 500 * 16_384  # an eighth of what the full grid's pointers would take
