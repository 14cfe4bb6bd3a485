import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tiny_runs import CONFIGS, train

from course_lib.runtime.metrics import markdown
from course_lib.runtime.run import Run


@pytest.mark.parametrize("method", CONFIGS)
def test_tensorboard_gets_the_log_and_samples_and_changes_nothing(method, tmp_path):
    run = Run("test", {}, tmp_path)
    weights = train(method, run, is_noisy=True, tracker="tensorboard")
    events = EventAccumulator(str(tmp_path / "tensorboard" / method)).Reload()
    logged = [(record["step"], pytest.approx(record["loss"])) for record in run.log(method).read() if record["step"]]
    assert [(event.step, event.value) for event in events.Scalars("loss")] == logged
    page = markdown_to_safe_html(events.Tensors("samples/text_summary")[-1].tensor_proto.string_val[0])
    assert page.count("<tr>") >= 6
    untracked = train(method, Run("test", {}, tmp_path / "untracked"), is_noisy=True)
    assert all(weights[name].equal(untracked[name]) for name in weights)
    train(method, run, is_noisy=True)  # is not refused


def test_samples_stay_text():
    page = markdown_to_safe_html(markdown({"text": ["<b>a</b> | *b* _c_\n![d](e)"]}))
    assert page.count("<td>") == 1
    assert not any(tag in page for tag in ("<b>", "<em>", "<img"))


def test_weights_and_biases_offline_from_two_processes(tmp_path, monkeypatch):
    for name in ("CACHE_DIR", "DATA_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    train("ppo", Run("test", {}, tmp_path, num_processes=2), tracker="wandb")
    (folder,) = (tmp_path / "wandb").glob("offline-run-*")
    assert next(folder.glob("*.wandb")).read_bytes().count(b"policy_loss") >= 4
    table = json.loads(max(folder.rglob("samples_*.table.json")).read_text())
    assert table["columns"] == ["prompt", "response", "score"]
    assert all(score <= -len(response.split()) for _, response, score in table["data"])
