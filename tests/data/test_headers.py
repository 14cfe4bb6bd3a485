"""Which row is the header, and whether a `.txt` file has one."""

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


@pytest.mark.parametrize(
    "rows", ["left,right,stars a,b,1 summary,review,3", "question,answer summary,review a,b", "essay,grade text,1 b,2"]
)
def test_a_row_of_data_is_not_the_header(file, rows):
    assert lines(read_table(file(rows.replace(" ", "\n")))) == rows.split()


@pytest.mark.parametrize(
    "title", ["Survey\n", "My survey\nMarch\n", "survey,\n", "Review\n\n", "Exported,2024-01-01\n\n", "Author,Bob\n"]
)
def test_a_title_is_passed_over_if_the_names_are_documented_or_asked_for(file, title):
    assert lines(read_table(file(f"{title}text,rating\na,1\nb,2"))) == ["text,rating", "a,1", "b,2"]
    assert lines(read_table(file(f"{title}essay,2024\na,1\nb,2"), ["essay", "2024"])) == ["essay,2024", "a,1", "b,2"]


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
    with pytest.raises(WorkbookError, match=r"no header.* line 1 is \['" + content[0]):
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
    ("content", "column", "wanted"),
    [
        ("word\nalpha, a\nbeta, b", "word", ["alpha, a", "beta, b"]),
        ("Price\n1,5\n2,5", "price", ["1,5", "2,5"]),
        ("Survey\nessay;grade\na;1\nb;2", "essay", ["a", "b"]),
        ("kind,body\nremark,Hello\nquestion,Why\nremark,Bye", "body", ["Hello", "Why", "Bye"]),
    ],
)
def test_a_doubt_quotes_the_top_and_naming_the_column_settles_it(file, content, column, wanted):
    with pytest.raises(WorkbookError, match=rf"by name.* line 1 is \['{content[:4]}"):
        read_table(file(content))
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
        *("text\n1\n2", "a\tb\nc\td", "\tIndented\n\ttext", "text, please\nhello, world"),
        *("question\tWho knows.\nanswer\tBecause.", '"Open\ntext', "score\t3\nage\t4"),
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
