"""The one reading of a row, on tables as people share them. Each expected row is written out by hand."""
# ruff: noqa: E501

import json
import random

import datasets
import pandas as pd
import pytest

from course_lib import WorkbookError, load_table
from course_lib.data.columns import Columns
from course_lib.data.texts import read_texts


def says(role):
    return lambda content, **more: {"role": role, "content": content, **more}


system, user, bot, tool = map(says, ("system", "user", "assistant", "tool"))
PAIR = Columns(pair=("chosen", "rejected"))
SCHEMA = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def sides(row, columns=None, wanted="texts"):
    texts = read_texts([row], columns or Columns(), wanted=wanted)
    return [(side[0].prompt, side[0].response) for side in texts.sides]


@pytest.mark.parametrize(
    ("row", "prompt", "response"),
    [
        ({"text": "A b", "notes": "not a prompt"}, "", "A b"),
        ({"prompt": "P", "completion": "C"}, "P", "C"),
        ({"instruction": "Double it.", "input": "4", "output": "8"}, "Double it.\n\n4", "8"),
        ({"instruction": "Double it.", "input": 4, "output": 8}, "Double it.\n\n4", "8"),
        ({"instruction": "Greet.", "input": "", "output": "Hi", "text": "Greet. Hi"}, "Greet.", "Hi"),
        ({"instruction": "I", "input": "X", "output": "O", "prompt": "I X O"}, "I\n\nX", "O"),
        ({"response": "R", "context": "C", "instruction": "I", "category": "closed qa"}, "I\n\nC", "R"),
        ({"Question": "Q", "Context": "C", "Answer": "A"}, "C\n\nQ", "A"),
        ({"problem": "P", "solution": "S", "level": "Level 5"}, "P", "S"),
        ({"article": "A", "summary": "S"}, "A", "S"),
        ({"id": "7 a", "Frage": "Wie spät?", "response": "R", "source": "a forum"}, "Wie spät?", "R"),
        ({"user_prompt": "U", "response": "R", "prompt_id": "x"}, "U", "R"),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}, [user("Hi")], [bot("Yo")]),
        ({"prompt": "Hi", "messages": [user("Hi"), bot("Yo"), user("Ta")]}, [user("Hi")], [bot("Yo"), user("Ta")]),
        ({"system": "S", "messages": [user("Hi"), bot("Yo")]}, [system("S"), user("Hi")], [bot("Yo")]),
        ({"prompt": [user("a"), bot("b"), user("c")], "completion": [bot("d")]}, [user("a"), bot("b"), user("c")], [bot("d")]),
        ({"prompt": [user("a")], "completion": "d"}, [user("a")], [bot("d")]),
        ({"prompt": "a", "completion": [bot("d")]}, [user("a")], [bot("d")]),
        ({"messages": [user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), bot("c")]}, [user("ab")], [bot("c")]),
        ({"messages": [user("a", mood=1), bot("b", mood="fine")]}, [user("a")], [bot("b")]),
        ({"messages": [user("a"), bot(None, tool_calls=[CALL])]}, [user("a")], [bot("", tool_calls=[CALL])]),
        ({"prompt": "Who?", "response": '{"role": "cook", "content": "soup"}'}, "Who?", '{"role": "cook", "content": "soup"}'),
        ({"prompt": [user("a"), bot("It is")], "completion": [bot("4")]}, [user("a")], [bot("It is 4")]),
        ({"prompt": "Hi", "completion": [bot("b"), user("Hi again"), bot("c")]}, [user("Hi")], [bot("b"), user("Hi again"), bot("c")]),
        ({"prompt": [user("a")], "completion": [system("S"), user("a"), bot("b")]}, [system("S"), user("a")], [bot("b")]),
        ({"prompt": "[{'role': 'user', 'content': 'a'} {'role': 'tool', 'content': 'b'}]", "completion": "c"}, [user("a"), tool("b")], [bot("c")]),
        ({"input_text": "I", "target_text": "T"}, "I", "T"),
        ({"text": "T", "context": "C"}, "", "T"),
        ({"prompt": '[1, 2, {"role": 3}]', "completion": "{}"}, '[1, 2, {"role": 3}]', "{}"),
    ],
)  # fmt: skip
def test_texts(row, prompt, response):
    assert sides(row) == [(prompt, response)]


@pytest.mark.parametrize(
    ("row", "prompt", "chosen", "rejected"),
    [
        ({"chosen": "a b", "rejected": "a c", "source": "web site"}, "", "a b", "a c"),
        ({"question": "Q", "chosen": "a", "rejected": "b"}, "Q", "a", "b"),
        ({"story so far": "Once upon", "chosen": "a", "rejected": "b", "chosen_model": "m 1"}, "Once upon", "a", "b"),
        ({"prompt": [user("Q")], "chosen": [bot("a")], "rejected": [bot("b")]}, [user("Q")], [bot("a")], [bot("b")]),
        ({"prompt": "Q", "chosen": [user("Q"), bot("a")], "rejected": [user("Q"), bot("b")]}, [user("Q")], [bot("a")], [bot("b")]),
        (
            {"chosen": [user("Q"), bot("x"), user("R"), bot("a")], "rejected": [user("Q"), bot("x"), user("R"), bot("b")]},
            [user("Q"), bot("x"), user("R")], [bot("a")], [bot("b")],
        ),
        (
            {"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "a"}, "rejected": {"from": "gpt", "value": "b"}},
            [user("Q")], [bot("a")], [bot("b")],
        ),
    ],
)  # fmt: skip
def test_pairs(row, prompt, chosen, rejected):
    assert sides(row, PAIR, "pairs") == [(prompt, chosen), (prompt, rejected)]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"text": "T"}, "T"),
        ({"question": "Q", "answer": "4"}, "Q"),
        ({"Aufgabe": "2+2", "answer": "4"}, "2+2"),
        ({"prompt": "P", "context": "the answer key"}, "P"),
        ({"question": "Q", "query": "SELECT 1"}, "Q"),
        ({"instruction": "I", "input": "X", "output": "8", "prompt": "I X Response: 8"}, "I\n\nX"),
        ({"prompt": [system("S"), user("Q")], "answer": "4"}, [system("S"), user("Q")]),
        ({"messages": [user("a"), bot("b"), user("c"), bot("d")]}, [user("a"), bot("b"), user("c")]),
    ],
)
def test_prompts(row, prompt):
    assert sides(row, wanted="prompts")[0][0] == prompt


def test_alpacas_system_and_history_come_first():
    row = {"instruction": "I", "output": "O", "system": "S", "history": [["a", "b"]]}
    (read,) = read_texts([row], Columns()).rows
    assert read.as_chat().messages == [system("S"), user("a"), bot("b"), user("I"), bot("O")]
    assert read.text == "S\n\na\n\nb\n\nI O"


def test_sharegpts_tools_are_as_a_template_takes_them():
    turns = [("human", "Q"), ("function_call", json.dumps(CALL["function"])), ("observation", "2"), ("gpt", "Two")]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([SCHEMA])}
    (read,) = read_texts([row], Columns()).rows
    assert read.messages == [user("Q"), bot("", tool_calls=[CALL]), tool("2"), bot("Two")]
    assert read.options == {"tools": [{"type": "function", "function": SCHEMA}]}


def saved_as(kind, rows, folder):
    frame, path = pd.DataFrame(rows), folder / f"rows.{kind.rpartition(' ')[2]}"
    match kind:
        case "jsonl":
            path.write_text("\n".join(map(json.dumps, rows)))
        case "pandas csv":
            frame.to_csv(path, index=False)
        case "json csv":
            frame.map(json.dumps).to_csv(path, index=False)
        case "parquet":
            frame.to_parquet(path)
        case "dataset":
            return datasets.Dataset.from_list(rows)
        case "table":
            return load_table(rows)
    return path


@pytest.mark.parametrize("kind", ["jsonl", "pandas csv", "json csv", "parquet", "dataset", "table"])
def test_a_conversation_is_the_same_however_it_was_saved(kind, tmp_path):
    generator = random.Random(0)

    def words():
        return "x" + "".join(generator.choices("ab '\"{}[],\n\\é很", k=9)) + "x"

    def conversation(argument):
        call = {"type": "function", "function": {"name": "f", "arguments": {argument: words()}}}
        return [user(words()), bot("", tool_calls=[call]), tool(words()), bot(words())]

    rows = [{"messages": conversation(argument)} for argument in "abc"]
    assert [row.messages for row in read_texts(saved_as(kind, rows, tmp_path), Columns()).rows] == [
        row["messages"] for row in rows
    ]


@pytest.mark.parametrize(
    ("row", "columns", "missed"),
    [
        ({"prompt": "P", "context": "C", "completion": "R"}, Columns(), "context"),
        ({"instruction": "I", "input": "X", "output": "O"}, Columns(prompt="input"), "instruction"),
        ({"question": "Q", "choices": ["a", "b"], "answer": "a"}, Columns(), "choices"),
        ({"messages": [user("a"), bot("b")], "images": ["1.jpg"]}, Columns(), "images"),
        ({"title": "A b", "body": "C d", "chosen": "a", "rejected": "b"}, PAIR, "title, body"),
        ({"prompt": "P", "completion": "R", "tools": "a hammer"}, Columns(), "tools"),
        (
            {"question": "Q", "A": "x", "B": "y", "schema": "S", "text": "T", "answer": "B"},
            Columns(),
            "schema, text, A, B",
        ),
        ({"prompt": "P", "chosen": "a", "rejected": "b"}, Columns(), "chosen, rejected"),
        ({"text": "T", "summary": "S"}, Columns(), "summary"),
        ({"text": "T", "summary": "S"}, Columns("text"), ""),
        ({"instruction": "I", "input": "X", "output": "O", "text": "### I ### X ### O"}, Columns(), ""),
        (
            {"prompt": "Q", "messages": [system("Be brief."), user("Q"), bot("a")], "chosen": "a", "rejected": "b"},
            PAIR,
            "messages",
        ),
        ({"prompt": "Say Q.", "question": "Q", "completion": "R", "prompt_id": "x", "input_length": 3}, Columns(), ""),
    ],
)
def test_what_looks_like_a_prompt_is_never_left_out_in_silence(row, columns, missed):
    remarks = read_texts([row], columns, wanted="pairs" if columns.pair else "texts").remarks
    assert remarks.get("columns left out", "").partition(", which")[0] == missed


def test_named_columns_are_joined_in_their_order_or_none_is_taken():
    row = {"title": "T", "body": "B", "question": "Q", "response": "R"}
    assert sides(row, Columns(prompt=["body", "title"])) == [("B\n\nT", "R")]
    assert sides(row, Columns(prompt=[])) == [("", "R")]


def test_an_empty_turn_is_not_taught():
    rows = [{"messages": [user("a"), bot(text), user("b"), bot("c")]} for text in (None, "", "fine")]
    assert read_texts(rows, Columns()).dropped == {"an empty turn": ["Row 1 of the table", "Row 2 of the table"]}


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"messages": [user([{"type": "image_url", "image_url": "a.png"}]), bot("b")]}, "message 1 has a part that is not text"),
        ({"messages": [user("a"), bot("", tool_calls=[{"function": {"name": "f", "arguments": "{oops"}}])]}, "message 2 has a tool call"),
        ({"conversations": [{"value": "a"}]}, "message 1 needs a role and a content"),
        ({"messages": [{"role": "user", "text": "a"}]}, "message 1 needs a role and a content"),
        ({"prompt": '[{"role": "user", "content": "cut sh', "completion": "b"}, "is not a list of messages"),
        ({"prompt": "a", "completion": ["b", "c"]}, "'completion' is .* neither text nor messages"),
    ],
)  # fmt: skip
def test_a_row_that_cannot_be_read_is_named(row, said):
    with pytest.raises(WorkbookError, match=f"Row 1 of the table:? {said}"):
        read_texts([row], Columns())


def test_other_columns_reach_a_reward_as_load_table_reads_them(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer,code\n1,4,007\n2,5,010\n")
    rows = read_texts(tmp_path / "a.csv", Columns(), wanted="prompts", for_reward=True).rows
    assert [(row.prompt, row.columns) for row in rows] == [
        ("1", {"answer": 4, "code": "007"}),
        ("2", {"answer": 5, "code": "010"}),
    ]
    mixed = [{"prompt": "a", "answer": answer} for answer in (4, "four", [4], {"value": 4}, None)]
    rows = read_texts(mixed, Columns(), wanted="prompts", for_reward=True).rows
    assert [row.columns["answer"] for row in rows] == [row["answer"] for row in mixed]


def test_rows_of_another_kind_are_not_read_as_half_a_row():
    texts = read_texts(
        [{"instruction": "I", "output": "8"}, {"prompt": "P", "output": 18}, {"prompt": "Q", "output": 2.5}], Columns()
    )
    assert texts.whole == ["P 18", "Q 2.5"]
    assert "first: Row 1 of the table" in texts.remarks["rows of another kind"]


def test_a_prompt_that_begins_the_reply_is_refused_where_replies_are_sampled():
    with pytest.raises(WorkbookError, match="ends with the assistant's turn"):
        read_texts([{"prompt": [user("a"), bot("Let me")]}], Columns(), wanted="prompts")
