import shutil

import pytest


@pytest.fixture(autouse=True)
def here(chat_folder, tiny, tmp_path, monkeypatch):
    """Work in an empty folder that holds two models: `chat`, which has a template, and `base`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(chat_folder, "chat")
    shutil.copytree(tiny / "gpt2", "base")


@pytest.fixture
def ties_allowed(monkeypatch):
    """For tests whose rewards do not vary, which a call would refuse after its last step."""
    monkeypatch.setattr("course_lib.methods.online.OnlineLearner.check_result", lambda learner, log: None)
