import pytest

from course_lib import WorkbookError, load_table
from course_lib.data.tables import fingerprint

RECORD = '{"format": 1, "config": {}}'
RUN = ["run.json", "results.json", "metrics.jsonl", "checkpoints/bc/step-1/state.json", "policy/policy.json"]


def fill(folder, names, content):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


@pytest.mark.parametrize(
    "written",
    [
        [*RUN, "sft/vocab.txt", "reward/reward.json", "wandb/run/requirements.txt", "attempt-12/metrics.jsonl"],
        [*RUN, "stages/sft/log.jsonl", "rollouts/step-1.jsonl", "attempt-1/rollouts/step-1.jsonl"],
        [f"runs/bc/one/{name}" for name in RUN],
        ["best/policy.json", "best/model/config.json"],
        ["more/tiny/config.json", "more/tiny/model.safetensors"],
        ["adapter/adapter_config.json"],
        ["tokens/tokenizer_config.json", "tokens/merges.txt"],
    ],
)
def test_runs_and_models_are_not_data(tmp_path, written):
    fill(tmp_path, ["a.txt", "more/results.json", "attempt-one/b.txt"], '"a"')
    before = fingerprint(tmp_path)
    fill(tmp_path, written, RECORD)
    assert load_table(tmp_path).to_dict() == {"text": ['"a"', '"a"', "a"]}
    assert fingerprint(tmp_path) == before


def test_with_no_run_such_names_are_the_users_own(tmp_path):
    names = ["results.json", "sft/a.json", "attempt-1/a.json", "topics/config.json"]
    fill(tmp_path, names, '[{"text": "a"}]')
    assert load_table(tmp_path).to_dict() == {"text": ["a"] * 4}


def test_files_with_other_columns_are_refused_until_the_columns_are_named(tmp_path):
    fill(tmp_path, ["a.csv"], "text\na")
    fill(tmp_path, ["b.csv"], "Text,stars\nb,1")
    with pytest.raises(WorkbookError, match=r"'stars' in .*a\.csv"):
        load_table(tmp_path)
    assert load_table(tmp_path, ["text"]).to_dict() == {"text": ["a", "b"]}
