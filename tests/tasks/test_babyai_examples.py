import pickle

import numpy as np
import pytest

from course_lib import WorkbookError
from course_lib.data.tables import fingerprint
from course_lib.tasks.babyai.examples import Example, read_examples, split_by_episode, write_arrays


def test_arrays_come_back_from_either_file_or_their_folder(tmp_path):
    pair = write_arrays(["ü \n 1", "b"], ["drop", "toggle"], tmp_path, "my_bot", 3)
    assert [file.name for file in pair] == ["my_bot_prompts_3.npy", "my_bot_actions_3.npy"]
    assert np.load(pair[0], allow_pickle=False).tolist() == ["ü \n 1", "b"]
    for source in (*pair, str(tmp_path)):
        assert [example[:2] for example in read_examples(source)] == [("ü \n 1", "drop"), ("b", "toggle")]
    with pytest.raises(WorkbookError, match="Nothing was overwritten"):
        write_arrays(["c"], ["drop"], tmp_path, "my_bot", 3)


def test_editing_the_partner_file_changes_the_fingerprint(tmp_path):
    prompts, actions = write_arrays(["a"], ["drop"], tmp_path, "x")
    before = fingerprint(prompts)
    np.save(actions, np.array(["toggle"]))
    assert fingerprint(prompts) == fingerprint(tmp_path) != before


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda file: np.save(file, np.array(["drop"])), r"x_actions_0\.npy: they have 2 and 1 rows"),
        (
            lambda file: np.save(file, np.array(["a", "b"], dtype=object)),
            r"x_actions_0\.npy: .*never pickled",
        ),
        (lambda file: file.write_bytes(pickle.dumps(["a", "b"])), "pickled"),
        (lambda file: np.save(file, np.zeros((2, 2))), r"shape \(2, 2\)"),
        (lambda file: file.write_bytes(file.read_bytes()[:-4]), r"Cannot read .*x_actions_0\.npy"),
        (lambda file: file.unlink(), r"x_actions_0\.npy: .*No such file"),
    ],
)
def test_bad_arrays_are_refused_by_name(tmp_path, spoil, said):
    prompts, actions = write_arrays(["a", "b"], ["drop", "drop"], tmp_path, "x")
    spoil(actions)
    with pytest.raises(WorkbookError, match=said):
        read_examples(prompts)


def test_a_table_and_its_empty_cell(tmp_path):
    (tmp_path / "a.csv").write_text("Q,Action,Episode\n1+1,2,x\n007,NA,y\n")
    assert [e[:3] for e in read_examples(tmp_path / "a.csv", "q")] == [
        ("1+1", "2", "x"),
        ("007", "NA", "y"),
    ]
    (tmp_path / "a.csv").write_text("input,output\na,b\nc,\n")
    with pytest.raises(WorkbookError, match=r"Row 3 of .*a\.csv has no text in 'output'"):
        read_examples(tmp_path / "a.csv")


@pytest.mark.parametrize("seed", range(5))
def test_no_episode_is_in_both_splits_and_no_row_is_lost(seed):
    episodes = np.random.default_rng(seed).integers(30, size=200).tolist()
    examples = [Example(str(row), "drop", episode, "") for row, episode in enumerate(episodes)]
    training, held_out = split_by_episode(examples, 20, seed)
    assert not {e.episode for e in training} & {e.episode for e in held_out}
    assert sorted(training + held_out) == sorted(examples)
    assert 20 <= len(held_out) < 40
