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
    ("row", "wanted", "said", "settled"),
    [
        ({"question": "Q", "choices": ["x", "y"], "answer": "x"}, "texts", "without choices", {"prompt": "question"}),
        ({"question": "Q", "options": [3, 4], "answer": 4}, "prompts", "without options", {"prompt": "question"}),
        ({"question": "Q", "A": 1, "B": 2, "answer": "B"}, "texts", "without A, B", {"prompt": ["question", "A", "B"]}),
        ({"question": "Q", "query": "SELECT 1"}, "prompts", "without query", {"prompt": "question"}),
        ({"prompt": "P", "context": "C", "completion": "R"}, "texts", "without context", {"prompt": ["context", "prompt"]}),
        ({"text": "T S", "summary": "S"}, "texts", "without summary", {"text": "text"}),
        ({"text": "T", "summary": "S"}, "texts", "without summary", {"prompt": "text"}),
        ({"prompt": "P", "label": "a summary"}, "texts", "without label", {"prompt": "prompt", "response": "label"}),
        ({"messages": [user("a"), bot("b")], "images": ["1.jpg"]}, "texts", "without images", {"messages": "messages"}),
        ({"messages": [user("a")], "response": "R"}, "texts", "without response", {"prompt": "messages"}),
        ({"title": "T", "body": "B", "chosen": "a", "rejected": "b"}, "pairs", "without title, body", {"prompt": []}),
        ({"Frage": "Wie spät?", "response": "R"}, "texts", "no documented layout", {"prompt": "Frage"}),
        ({"Aufgabe": "2+2", "answer": "4"}, "prompts", "no column of prompts", {"prompt": "Aufgabe"}),
        ({"essay": "A b"}, "texts", "no documented layout", {"text": "essay"}),
        ({"text": "Hi", "role": "prompter", "parent_id": None}, "texts", "single messages", {"text": "text"}),
        ({"text": "Hi", "speaker": "Ann", "conversation_id": 1}, "prompts", "single messages", {"prompt": "text"}),
    ],
)  # fmt: skip
def test_any_other_layout_is_refused_until_its_columns_are_named(row, wanted, said, settled):
    pair = PAIR.pair if wanted == "pairs" else ()
    with pytest.raises(WorkbookError, match=f"{said}.*{next(iter(settled))}=.*It has: {', '.join(row)}"):
        read_texts([row], Columns(pair=pair), wanted=wanted)
    assert len(read_texts([row], Columns(**settled, pair=pair), wanted=wanted)) == 1


def test_a_column_that_the_prompt_already_holds_is_no_reason_to_refuse():
    row = {
        "prompt": [user("Say Q.")],
        "question": "Q",
        "answer": "R",
        "prompt_id": "x",
        "input_length": 3,
        "images": [],
    }
    assert sides(row, wanted="prompts") == [([user("Say Q.")], [])]


@pytest.mark.parametrize(("good", "bad"), [(True, False), ("TRUE", "false"), (1, 0)])
@pytest.mark.parametrize("row", [{"prompt": "P", "completion": "C"}, {"messages": [user("a"), bot("b")]}])
def test_a_reply_that_is_labelled_bad_is_not_cloned(row, good, bad):
    rows = [row | {"label": good}, row | {"label": bad}]
    assert read_texts(rows, Columns()).dropped == {"a false label": ["Row 2 of the table"]}
    assert read_texts(rows, Columns(), "label").ratings == [1, 0]
    assert len(read_texts([{"text": "T", "label": label} for label in (good, bad)], Columns())) == 2


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"loss_mask": 0}, {"train": False}])
def test_a_turn_may_be_context_only(mark):
    rows = [
        {"messages": [user("a", **mark), bot("b", **mark), user("c"), bot("d", weight=1)]},
        {"messages": [user("a"), bot("b", **mark)]},
    ]
    texts = read_texts(rows, Columns())
    assert texts.rows[0].messages == [user("a"), bot("b", weight=0), user("c"), bot("d")]
    assert texts.dropped == {"no turn to train on": ["Row 2 of the table"]}


def test_a_turn_that_is_context_only_gets_no_reward():
    messages = [user("a"), bot("b", weight=0), user("c"), bot("d")]
    assert read_texts([{"messages": messages, "rewards": [3]}], Columns(), "rewards").turn_rewards == [[3]]
    with pytest.raises(WorkbookError, match=r"2 rewards.* 1 turns"):
        read_texts([{"messages": messages, "rewards": [1, 3]}], Columns(), "rewards")


def test_reasoning_is_kept_under_the_name_that_templates_read():
    assert sides({"messages": [user("a"), bot("4", reasoning="add")]})[0][1] == [bot("4", reasoning_content="add")]


@pytest.mark.parametrize("kind", ["jsonl", "json csv", "parquet"])
def test_openais_preference_rows(kind, tmp_path):
    request = {"messages": [user("Q")], "tools": [SCHEMA], "parallel_tool_calls": True}
    row = {"input": request, "preferred_output": [bot("a")], "non_preferred_output": [bot("b")]}
    texts = read_texts(saved_as(kind, [row], tmp_path), PAIR, wanted="pairs")
    assert [side[0].messages for side in texts.sides] == [[user("Q"), bot("a")], [user("Q"), bot("b")]]
    assert texts.rows[0].options == {"tools": [{"type": "function", "function": SCHEMA}]}


DIALOGUE = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
TURNS = [user("a"), bot("b"), user("c")]


@pytest.mark.parametrize(
    ("row", "prompt", "response"),
    [
        ({"prompt": DIALOGUE, "response": " d"}, TURNS, [bot("d")]),
        ({"prompt": DIALOGUE.strip(), "response": "d"}, TURNS, [bot("d")]),
        ({"prompt": f"{DIALOGUE} It is ", "response": "d"}, TURNS, [bot("It is d")]),
        ({"prompt": f"Be brief.{DIALOGUE}", "response": "d"}, [system("Be brief."), *TURNS], [bot("d")]),
        ({"prompt": "Human: a", "response": "\n\nAssistant: b\n\nAssistant: c"}, [user("a")], [bot("b\n\nc")]),
        ({"text": f"{DIALOGUE} d"}, [user("a")], [bot("b"), user("c"), bot("d")]),
        ({"prompt": "Who said Human: a?", "response": "b"}, [user("Who said Human: a?")], [bot("b")]),
    ],
)
def test_a_written_out_dialogue_has_turns(row, prompt, response):
    (read,) = read_texts([row], Columns()).rows
    assert (read.as_chat().prompt, read.as_chat().response) == (prompt, response)


def test_two_written_out_dialogues_share_a_prompt():
    row = {"chosen": f"{DIALOGUE} do", "rejected": f"{DIALOGUE} don't"}
    chosen, rejected = (side[0] for side in read_texts([row], PAIR, wanted="pairs").sides)
    assert [chosen.text, rejected.text] == list(row.values())
    assert chosen.as_chat().prompt == rejected.as_chat().prompt == TURNS
    assert rejected.as_chat().response == [bot("don't")]
    assert read_texts([DIALOGUE], Columns(), wanted="prompts").rows[0].as_chat().messages == TURNS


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
        ({"messages": [user("a"), bot("b", weight=0.5)]}, "message 2 has the weight 0.5"),
        ({"prompt": "a", "completion": "b", "tools": "a hammer"}, "its tools are .* rename the column"),
        ({"prompt": "a", "completion": ["b", "c"]}, "'completion' is .* neither text nor messages"),
    ],
)  # fmt: skip
def test_a_row_that_cannot_be_read_is_named(row, said):
    with pytest.raises(WorkbookError, match=f"Row 1 of the table:? {said}"):
        read_texts([row], Columns())


def test_other_columns_reach_a_reward(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer,code\n1,4,007\n2,5,010\n")
    rows = read_texts(tmp_path / "a.csv", Columns(), wanted="prompts", for_reward=True).rows
    assert [(row.prompt, row.columns) for row in rows] == [
        ("1", {"answer": 4, "code": "007"}),
        ("2", {"answer": 5, "code": "010"}),
    ]
    mixed = [{"prompt": "a", "answer": answer} for answer in (4, "four", [4], {"value": 4}, None)]
    rows = read_texts(mixed, Columns(), wanted="prompts", for_reward=True).rows
    assert [row.columns["answer"] for row in rows] == [row["answer"] for row in mixed]


def test_a_cell_is_worth_the_same_whatever_the_other_rows_hold(tmp_path):
    keys = {"4": 4, "42": 42, "2.50": 2.5, "1,2": "1,2", "four": "four", "NA": "NA", "": None, "[1, 2]": [1, 2]}
    keys["51090942171709440000"] = 51090942171709440000
    (tmp_path / "a.csv").write_text("prompt,answer\n" + "".join(f'Q,"{key}"\n' for key in keys))
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "Q", "answer": key} for key in keys.values()]))
    for name in ("a.csv", "a.json"):
        rows = read_texts(tmp_path / name, Columns(), wanted="prompts", for_reward=True).rows
        assert repr([row.columns["answer"] for row in rows]) == repr(list(keys.values()))


def test_rows_of_two_layouts_are_not_read_as_half_rows():
    with pytest.raises(WorkbookError, match="without prompt"):
        read_texts([{"instruction": "I", "output": "8"}, {"prompt": "P", "output": "18"}], Columns())


def test_a_prompt_that_begins_the_reply_is_refused_where_replies_are_sampled():
    with pytest.raises(WorkbookError, match="ends with the assistant's turn"):
        read_texts([{"prompt": [user("a"), bot("Let me")]}], Columns(), wanted="prompts")
