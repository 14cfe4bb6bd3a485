import pytest
import torch
import transformers
from torch.testing import assert_close

from course_lib import WorkbookError
from course_lib.core.episodes import build_episodes
from course_lib.core.pretrained import load_language_model, save_language_model
from course_lib.tasks.small_models import TransformerConfig, small_transformer


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama"])
def test_log_probs_match_plain_transformers_row_by_row(tiny, family, episodes):
    network, expected = transformers.AutoModelForCausalLM.from_pretrained(tiny / family).eval(), []
    for tokens, length, mask in zip(episodes.tokens, episodes.lengths, episodes.action_mask, strict=True):
        log_probs = network(tokens[None, :length]).logits[0].log_softmax(1)
        expected += [log_probs[t, tokens[t + 1]] for t in range(length - 1) if mask[t]]
    assert_close(load_language_model(tiny / family, "fp32").log_probs(episodes), torch.stack(expected))


def test_the_gradient_without_stored_logits_is_the_plain_one(any_model, episodes, monkeypatch):
    monkeypatch.setattr("course_lib.core.fast.gradients.ROWS_AT_ONCE", 4)
    states, weights = any_model.states(episodes).requires_grad_(), torch.linspace(-1, 2, episodes.n_actions)
    plain = -torch.nn.functional.cross_entropy(states @ any_model.embeddings.T, episodes.actions, reduction="none")
    gradients = [torch.autograd.grad(weights @ one, states) for one in (any_model.log_probs(episodes, states), plain)]
    assert_close(*gradients)


def test_left_padding_changes_nothing(any_model):
    alone = any_model.hidden(torch.tensor([[5, 6, 7]]), torch.ones(1, 3).bool())
    padded = any_model.hidden(torch.tensor([[0, 0, 0, 5, 6, 7]]), torch.tensor([[0, 0, 0, 1, 1, 1]]).bool())
    assert_close(padded[:, 3:], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("n_layers", "blocks"), [(0, set()), (1, {"1"}), (None, {"0", "1"})])
def test_unfreeze_trains_the_top_blocks(any_model, n_layers, blocks):
    any_model.unfreeze(n_layers)
    trained = [name for name, weight in any_model.named_parameters() if weight.requires_grad]
    assert {part for name in trained for part in name.split(".") if part.isdigit()} == blocks
    assert any_model.embeddings.requires_grad == (n_layers is None)


def test_rounding_weights_once_equals_rounding_them_in_each_pass(any_model, episodes):
    before = {name: weight.clone() for name, weight in any_model.state_dict().items()}
    any_model.dtype = torch.bfloat16
    expected = any_model.log_probs(episodes)
    with any_model.rounded_weights():
        assert_close(any_model.log_probs(episodes), expected, atol=0, rtol=0)
    assert_close(any_model.state_dict(), before, atol=0, rtol=0)


def test_text_that_spells_a_special_token_stays_text(model):
    assert model.eos_id not in model.encode(["a<eos>b"])[0]


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "EleutherAI/pythia-70m"])
def test_default_precision_stays_close_to_fp32(name):
    model = load_language_model(name)
    tokens = model.encode(["The committee met on Tuesday, and agreed that the bridge should be repaired by spring."])[0]
    episodes = build_episodes([tokens[:1]], [tokens[1:]], model.eos_id).to(model.device)
    by_default = model.log_probs(episodes)
    model.dtype = model.output_dtype = torch.float32
    assert (by_default - model.log_probs(episodes)).abs().mean() < 0.05


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(WorkbookError, match=r"Cannot load the model .*nowhere"):
        load_language_model(tmp_path / "nowhere")


def test_a_classifier_is_not_given_a_random_language_head(tiny):
    with pytest.raises(WorkbookError, match="has no weights for"):
        load_language_model(tiny / "classifier")


def test_a_model_with_a_very_short_context_passes_the_cache_probe(tmp_path):
    save_language_model(small_transformer(list("abcdefghijkl"), 6, TransformerConfig()), tmp_path)
    assert load_language_model(tmp_path, "fp32").uses_cache
