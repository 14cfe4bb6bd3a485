import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from course_lib import WorkbookError, load_policy
from course_lib.methods.ilql import ILQL, ILQLConfig
from course_lib.policies.steering import Steering
from course_lib.policies.text_policy import Sampling, TextPolicy
from course_lib.tasks.walks.graph import graph_from_edges
from course_lib.tasks.walks.language import TransformerConfig, walk_transformer

PROMPTS = ["The film", "", "é"]


@pytest.fixture
def saved(model, episodes, tmp_path):
    ILQL(model, episodes, n_q_heads=2).policy.save(tmp_path / "policy")
    return tmp_path / "policy"


@pytest.mark.parametrize(("heads", "n_q_heads", "n_layers"), [("dense", 1, 1), ("dense", 2, None), ("factored", 2, 0)])
def test_a_policy_trains_samples_saves_and_loads(any_model, episodes, tmp_path, heads, n_q_heads, n_layers):
    config = ILQLConfig(steps=5, lr=0.01, heads=heads, n_q_heads=n_q_heads, n_layers_unfrozen=n_layers)
    policy = ILQL(any_model, episodes, config, steering=Steering(max_new_tokens=6, top_k=9, beta=500, seed=4)).fit()
    policy.save(tmp_path / "policy")
    loaded = load_policy(tmp_path / "policy")
    assert_close(loaded.heads.state_dict(), policy.heads.state_dict(), atol=0, rtol=0)
    assert (
        loaded.generate(PROMPTS, seed=4) == policy.generate(PROMPTS, seed=4) != loaded.generate(PROMPTS, seed=4, beta=0)
    )
    assert loaded.sampling == policy.sampling
    assert {path.suffix for path in tmp_path.glob("policy/**/*.*")} == {".json", ".safetensors"}


def test_a_walk_policy_keeps_its_graph(tmp_path):
    graph = graph_from_edges([(3, 2), (2, 1), (1, 0)])
    TextPolicy(walk_transformer(graph, TransformerConfig()), Sampling(9)).save(tmp_path / "policy")
    policy = load_policy(tmp_path)
    assert policy.generate(["3", "1"]) == [" 2 1 0", " 0"]
    with pytest.raises(WorkbookError, match="cannot read"):
        policy.generate(["hello"])


@pytest.mark.parametrize("head", ["v_head", "target_heads.1"])
def test_a_missing_head_is_an_error(saved, head):
    weights = load_file(saved / "heads.safetensors")
    save_file(
        {name: w.clone() for name, w in weights.items() if not name.startswith(head)}, saved / "heads.safetensors"
    )
    with pytest.raises(WorkbookError, match=head):
        load_policy(saved)


@pytest.mark.parametrize("lost", ["heads.safetensors", "model/model.safetensors", "policy.json"])
def test_a_missing_file_is_an_error(saved, lost):
    (saved / lost).unlink()
    with pytest.raises(WorkbookError, match="policy"):
        load_policy(saved)


def test_a_later_format_asks_for_an_upgrade(saved):
    (saved / "policy.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(WorkbookError, match="Upgrade"):
        load_policy(saved)


def test_saving_never_replaces_another_folder(model, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(WorkbookError, match="Nothing was overwritten"):
        TextPolicy(model).save(tmp_path)
    assert (tmp_path / "thesis.txt").read_text() == "mine"


@pytest.mark.parametrize("kind", ["text", "ilql"])
def test_generate_samples_anew_unless_it_is_seeded(model, episodes, kind):
    policy = TextPolicy(model) if kind == "text" else ILQL(model, episodes).policy

    def program():
        torch.manual_seed(0)
        return [policy.generate(["a"])[0] for _ in range(8)]

    texts = program()
    assert len(set(texts)) == 8
    assert program() == texts
    assert policy.generate(PROMPTS, seed=0) == policy.generate(PROMPTS, seed=0) != policy.generate(PROMPTS, seed=1)
    assert policy.sample(PROMPTS).responses == policy.sample(PROMPTS).responses


def test_a_bare_string_is_not_read_as_many_prompts(model):
    with pytest.raises(WorkbookError, match="list of strings"):
        TextPolicy(model).generate("The film")
