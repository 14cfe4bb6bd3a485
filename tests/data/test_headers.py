"""Which row is the header, and whether a `.txt` file has one."""

import openpyxl
import pytest

from course_lib import WorkbookError, load_table
from course_lib.data.tables import read_table
from course_lib.data.texts import Columns, read_texts


@pytest.fixture
def file(tmp_path):
    def write(content, name="a.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return tmp_path / name

    return write


def lines(table):
    return [",".join(table.column_names), *(",".join(row.values()) for row in table)]


@pytest.mark.parametrize("title", ["", "Survey\n", "Exported,2024-01-01\n\n"])
@pytest.mark.parametrize(
    "rows",
    [
        "sentence1,guess,stars a,b,1 summary,review,3 c,d,2 e,f,5",
        "sentence1,guess,stars summary,review,3 a,b,1 c,d,2",
        "left,right,stars a,b,1 c,d,2 summary,review,3",
        "left,right,stars a,b,1 summary,review, c,d,2",
        "left,right,stars a,b,1 summary,review,NA c,d,2",
        "sentence,guess a,b summary,review c,d",
        "question,answer summary,review a,b",
    ],
)
def test_a_row_of_data_is_never_the_header(file, title, rows):
    path = file(title + rows.replace(" ", "\n"))
    assert lines(read_table(path)) == rows.split()


def test_nor_is_it_in_a_spreadsheet(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Exported", "2024-01-01"], [], ["word", "guess", "stars"], ["a", "b", 1], ["summary", "review", 3]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert lines(read_table(tmp_path / "a.xlsx")) == ["word,guess,stars", "a,b,1", "summary,review,3"]


@pytest.mark.parametrize("is_asked", [False, True])
@pytest.mark.parametrize(
    ("title", "rows"),
    [
        *[
            (title, rows)
            for title in ("Survey\n", "My survey\nMarch\n", "survey,\n", "survey\n\n", "Exported,2024-01-01\n\n")
            for rows in ("text,rating a,1 b,2", "prompt,response a,b c,d", "essay,grade a,1 b,2")
        ],
        ("survey,\n", "essay,note a,b c,d"),
        ("survey\n\n", "essay,note a,b c,d"),
        ("Author,Bob\nRows,2\n\n", "text,rating a,1 b,2"),
        ("Author,Bob\nSource,web\n", "text,rating a,1 b,2"),
        ("Summary,March\nAuthor,Bob\n\n", "prompt,response a,b c,d"),
        ("Ratings, March\n", "text,rating a,1 b,2"),
        ("Exported,2024-01-01,\n", "id,essay,grade x,a,1 y,b,2"),
        ("Author,Bob\n\n", "question,answer a,b c,d"),
        ("Sales\n", "name,2023,2024 a,1,2 b,3,4"),
        ("Survey\n\n", "text a b"),
    ],
)
def test_titles_are_passed_over(file, title, rows, is_asked):
    columns = rows.split()[0].split(",") if is_asked else None
    assert lines(read_table(file(title + rows.replace(" ", "\n")), columns)) == rows.split()


@pytest.mark.parametrize("content", ["essay,note\na,b\n\nc,d\ne,f", "essay,grade\n\na,1\n\nb,2"])
def test_a_blank_line_inside_a_table_loses_nothing(file, content):
    assert lines(read_table(file(content))) == content.split()


@pytest.mark.parametrize(
    "content",
    [
        *("Great film,5\nDull,1", "summary,5\nDull,1", "Fine,good\nDull,bad\nFun,good"),
        *("A film to remember.\nDull", "Survey\nGreat film,5\nDull,1", "1\n2"),
    ],
)
def test_a_file_with_no_header_is_refused_with_its_top(file, content):
    with pytest.raises(WorkbookError, match=r"no(ne| header).* line 1 is \['" + content[0]):
        load_table(file(content))


@pytest.mark.parametrize(
    ("rest", "said"),
    [
        ("Total,16", "line 4, .* totals"),
        ("\nAverage:,2.5", "line 5, .* totals"),
        ("Text,Rating\nc,3", "line 4 repeats the header"),
        ("\ufefftext,rating\nc,3", "line 4 repeats the header"),
    ],
)
def test_totals_and_a_second_header_are_no_data(file, rest, said):
    with pytest.raises(WorkbookError, match=said):
        read_texts(file(f"text,rating\nTotal,1\nb,5\n{rest}"), Columns(), "rating")


@pytest.mark.parametrize(
    ("content", "said", "column", "wanted"),
    [
        (
            "word\nalpha, a\nbeta, b\ngamma, c",
            "line 1 is .*word",
            "word",
            ["alpha, a", "beta, b", "gamma, c"],
        ),
        ("word\nalpha,a\nbeta,b", "line 2 could be the header", "word", ["alpha,a", "beta,b"]),
        ("Item name\nHat\nShoes, red\nTie, blue", "line 3 could be", "item name", ["Hat", "Shoes, red", "Tie, blue"]),
        ("Price\n1,5\n2,5", "no header", "price", ["1,5", "2,5"]),
        ("left,right\na,b\nsummary,review\nc,d", "line 1 or line 3 .* by name", "left", ["a", "summary", "c"]),
        ("left,right\n\na,b\n\nsummary,review\n", "line 1 or line 5", "left", ["a", "summary"]),
        ("Ratings, March\nprompt,response\na,b", "line 1 or line 2", "prompt", ["a"]),
        ("word\nalpha\ntext\nbeta", None, "word", ["alpha", "text", "beta"]),
    ],
)
def test_a_doubt_is_told_and_naming_the_column_settles_it(file, content, said, column, wanted):
    with pytest.raises(WorkbookError, match=said or "line 1 or line 3"):
        read_table(file(content), None if said else ["text"])
    assert read_table(file(content), [column]).to_dict() == {column: wanted}


@pytest.mark.parametrize("name", ["text", "question"])
def test_a_lone_usual_name_heads_texts_with_commas(file, name):
    assert read_table(file(f"{name}\nalpha, a\nbeta, b\n")).to_dict() == {name: ["alpha, a", "beta, b"]}


@pytest.mark.parametrize(("separator", "encoding"), [("\t", "utf-16"), ("\t", "utf-8"), (",", "utf-8"), (";", "utf-8")])
@pytest.mark.parametrize("title", ["", "Survey\r\n\r\n"])
def test_a_txt_file_with_the_asked_columns_is_a_table(file, separator, encoding, title):
    content = title + 'id|Text|rating\r\n1|"é, ""b""\nc"|4.5\r\n2|007|3\r\n'.replace("|", separator)
    path, texts = file(content, "a.txt", encoding), ['é, "b"\nc', "007"]
    assert load_table(path, ["text", "rating"]).to_dict() == {"text": texts, "rating": [4.5, 3]}
    assert load_table(path, ["text"]).to_dict() == {"text": texts}
    assert read_texts(path, Columns(), "rating").ratings == [4.5, 3]


def test_with_no_columns_asked_it_takes_tabs_and_a_usual_name(file):
    assert load_table(file("review\tstars\na\t1\n", "a.txt")).to_dict() == {"review": ["a"], "stars": [1]}


@pytest.mark.parametrize("columns", [None, ["text"]])
@pytest.mark.parametrize(
    "content",
    [
        *("text\n1\n2", "a\tb\nc\td", "\tIndented\n\ttext", "text\there\nno tab", "text, please\nhello, world"),
        *("question\tWhy?\nanswer\tBecause.", "one\ntwo\nthree\ntext\trating\na\t1", '"Open\ntext', "score\t3\nage\t4"),
    ],
)
def test_plain_text_stays_a_row_a_line(file, content, columns):
    assert load_table(file(content, "a.txt"), columns).to_dict() == {"text": content.split("\n")}


@pytest.mark.parametrize(
    ("content", "columns", "said"),
    [("text\trating\na\t1\nb\n", ["text"], "line 3 has 1 cells"), ("text\trating\na\t1\n", ["ratng"], "mean 'rating'")],
)
def test_a_faulty_table_in_a_txt_file_is_not_taken_for_plain_text(file, content, columns, said):
    with pytest.raises(WorkbookError, match=said):
        load_table(file(content, "a.txt"), columns)
