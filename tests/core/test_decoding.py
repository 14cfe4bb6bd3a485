"""The sampler's joined pass, against `transformers` reading each whole text."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from operations import Operations, per_token
from peft import LoraConfig
from torch.testing import assert_close

from course_lib import rollout
from course_lib.core.fast import decoding
from course_lib.core.pretrained import load_language_model
from course_lib.core.sampler import sample
from course_lib.policies.adapters import Lora, _inject, add_adapter

PROMPTS = [[5, 6, 7, 8], [9], [5, 6, 7, 8], [10, 11]] * 3
SHAPE = {"vocab_size": 257, "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
SHAPE |= {"num_attention_heads": 6, "num_key_value_heads": 2, "eos_token_id": 0, "initializer_range": 0.1}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 16}
CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "num_attention_heads": 4},
    "mistral": {"sliding_window": None},
    "qwen2": {"rope_parameters": YARN, "max_position_embeddings": 64},
    "qwen3": {},
}


@pytest.fixture
def make(tiny, tmp_path):
    def make(family="llama", **changes):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SHAPE | CONFIGS[family] | changes)
        network = transformers.AutoModelForCausalLM.from_config(config)
        for weight in network.parameters():
            if weight.ndim == 1:  # norms and biases start as ones and zeros, which would hide their absence
                weight.data += 0.2 * torch.randn_like(weight)
        network.save_pretrained(tmp_path)
        transformers.AutoTokenizer.from_pretrained(tiny / "llama").save_pretrained(tmp_path)
        model = load_language_model(tmp_path, "fp32")
        model.network.config.eos_token_id = list(range(12))  # so that rows stop at different times
        return model

    return make


def trained(model, std=0.05):
    for name, weight in model.named_parameters():
        if "lora_B" in name and weight.requires_grad:
            weight.data.normal_(std=std)
    return model


def sampled_and_true(model):
    def observe(step, choices, taken):
        return {"log_prob": step.log_probs(taken[:, None])[:, 0]}

    episodes = sample(model, PROMPTS, max_new_tokens=40, observe=observe)
    assert len(set(map(len, episodes.responses))) > 3
    with torch.no_grad():
        log_probs = model.network(episodes.tokens[:, :-1]).logits.log_softmax(2)
    return episodes.note("log_prob"), episodes.at_actions(log_probs.gather(2, episodes.tokens[:, 1:, None])[..., 0])


ADAPTERS = {
    "none": lambda base: base,
    "all": lambda base: trained(add_adapter(base, Lora())),
    "stacked": lambda base: trained(add_adapter(trained(add_adapter(base, Lora(top_blocks=1))), Lora(rank=2))),
    "some": lambda base: trained(_inject(base, LoraConfig(target_modules=["q_proj", "v_proj", "up_proj"]))),
}


@pytest.mark.parametrize("family", decoding.FAMILIES)
@pytest.mark.parametrize("prefers_onednn", [False, torch.backends.mkldnn.is_available()])
def test_its_log_probabilities_are_those_of_transformers(make, family, prefers_onednn, monkeypatch):
    monkeypatch.setattr(decoding.products, "PREFERS_ONEDNN", prefers_onednn)
    base = make(family)
    for adapted in ADAPTERS.values():
        model = adapted(base)
        assert decoding.can_join(model, 40)
        assert_close(*sampled_and_true(model), atol=2e-4, rtol=0)


def test_it_leaves_the_weights_alone_and_follows_an_update(make):
    model = trained(add_adapter(make(), Lora()))
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    sampled_and_true(model)
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert_close(*sampled_and_true(trained(model, 0.1)), atol=2e-4, rtol=0)


def test_in_bf16_it_stays_within_the_probes_limit(make):
    model = trained(add_adapter(make(), Lora()))
    model.dtype = torch.bfloat16
    sampled, true = sampled_and_true(model)
    assert 0 < (sampled - true).abs().mean() < 0.05


def test_bf16_does_not_round_a_small_adapter_away(make):
    layer = add_adapter(make(), Lora(rank=1, alpha=1)).trunk.layers[0].mlp.up_proj
    layer.weight.data = torch.ones_like(layer.weight) * torch.tensor([1, -1]).repeat(64)
    layer.bias.data.zero_()
    layer.lora_A["default"].weight.data.fill_(1)
    layer.lora_B["default"].weight.data.fill_(2**-10)  # in bf16, ±1 + 2⁻¹⁰ is ±1
    output = decoding.JoinedLinear([layer], torch.bfloat16)(torch.ones(1, 128, dtype=torch.bfloat16))
    assert output.unique().tolist() == [128 * 2**-10]


@pytest.mark.parametrize("change", ["window", "hook", "dora", "lora_bias"])
def test_a_model_that_computes_something_else_takes_the_plain_path(make, change):
    model = make("mistral", sliding_window=6) if change == "window" else make()
    if change == "hook":
        model.trunk.layers[0].mlp.register_forward_hook(lambda _, inputs, output: output + 1)
    elif change != "window":
        config = LoraConfig(target_modules=["q_proj"], use_dora=change == "dora", lora_bias=change == "lora_bias")
        model = trained(_inject(model, config))
    assert_close(*sampled_and_true(model), atol=2e-4, rtol=0)


def test_a_cache_that_is_kept_between_turns_holds_nothing_past_a_stop_token(make):
    class Echo:
        def reset(self, text):
            return text

        def step(self, action):
            return "on", 0.0, False

    model = make("qwen3")
    episodes = rollout(model, [{"text": "a" * n} for n in range(1, 7)], environment=Echo, max_turns=3, seed=0)
    assert_close(episodes.note("log_prob"), model.log_probs(episodes), atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_token_with_lora_takes_fewer_operations_than_generate_without_and_an_eighth_of_a_wait(make, dtype):
    base = make("qwen2", num_hidden_layers=8)
    base.network.config.eos_token_id = base.network.generation_config.eos_token_id = None
    base.allowed = (torch.arange(257) > 0).expand(257, 257)  # so that no row stops
    model = add_adapter(base, Lora())
    model.dtype = dtype
    ours = per_token(lambda n: sample(model, PROMPTS, max_new_tokens=n))
    network, tokens = base.network.to(dtype), torch.tensor([PROMPTS[0]])
    theirs = per_token(lambda n: network.generate(tokens, min_new_tokens=n, max_new_tokens=n, do_sample=True))
    assert ours["all"] <= theirs["all"] and ours["kernels"] <= theirs["kernels"]
    assert ours["waits"] == 1 / 8


def test_inference_mode_hides_no_operation():
    counts = []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), Operations() as counted:
            torch.nn.functional.rms_norm(torch.ones(2, 3).T.reshape(-1), [6])
        counts.append(counted.counts["kernels"])
    assert counts[0] == counts[1] > 4


def test_the_norm_is_that_of_torch_also_for_states_near_zero():
    norm = SimpleNamespace(weight=torch.randn(16), variance_epsilon=1e-5)
    inputs = torch.randn(4, 16) * torch.tensor([[0], [1e-3], [1], [1e4]])
    assert_close(decoding.RMSNorm(norm)(inputs), torch.nn.functional.rms_norm(inputs, [16], norm.weight, 1e-5))


def test_waits_are_counted():
    with Operations() as counted:
        (torch.ones(3) > 0).nonzero().sum().item()
    assert counted.counts["waits"] == 2
