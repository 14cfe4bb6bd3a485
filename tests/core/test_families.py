"""Causal models of many designs, tiny and random, against plain `transformers` reading one row at a time."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

from course_lib import WorkbookError, load_policy, rollout
from course_lib.core.episodes import build_episodes
from course_lib.core.fast import packing
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import load_language_model
from course_lib.core.sampler import sample
from course_lib.methods.cloning import Cloning, CloningConfig
from course_lib.methods.ilql import ILQL, ILQLConfig
from course_lib.methods.lhts import LHTS, LHTSConfig, at_temperature
from course_lib.methods.ppo import PPO, PPOConfig
from course_lib.policies.adapters import Lora, add_adapter
from course_lib.policies.reward_function import RewardModel
from course_lib.policies.text_policy import TextPolicy
from course_lib.runtime.recomputing import recomputing
from course_lib.runtime.run import Run
from course_lib.runtime.trainee import transformer_blocks
from course_lib.tasks.small_models import DENSE_ILQL

TOKENS = {"vocab_size": 257, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "initializer_range": 0.3}
SMALL = TOKENS | {"hidden_size": 16, "num_hidden_layers": 2}
BASIC = SMALL | {"num_attention_heads": 2}
LLAMA = BASIC | {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
WINDOW = LLAMA | {"sliding_window": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
HYBRID = LLAMA | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
SIGHT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
FAMILIES = {
    "bloom": BASIC,
    "cohere": LLAMA | {"logit_scale": 0.5},
    "falcon": BASIC,
    "gemma2": WINDOW | {"final_logit_softcapping": 30.0},
    "gemma3": {"text_config": WINDOW, "vision_config": SIGHT, "mm_tokens_per_image": 4},
    "gpt_oss": WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gptj": BASIC | {"rotary_dim": 4},
    "granite": LLAMA | {"logits_scaling": 4.0},
    "jamba": LLAMA | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "mamba_d_state": 4},
    "lfm2": LLAMA | {"full_attn_idxs": [1], "block_multiple_of": 8},
    "mamba": SMALL | {"state_size": 4},
    "mamba2": SMALL | {"state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 8},
    "mistral": WINDOW,
    "mixtral": LLAMA | {"num_local_experts": 4},
    "olmo2": LLAMA,
    "opt": BASIC | {"ffn_dim": 32, "word_embed_proj_dim": 8, "init_std": 0.3},
    "phi": LLAMA,
    "phi3": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "qwen3_5": {"text_config": HYBRID, "vision_config": {"depth": 1, "hidden_size": 8, "num_heads": 1}},
    "qwen3_next": HYBRID | EXPERTS,
    "rwkv": SMALL,
}
ODD = ["cohere", "gemma2", "granite", "jamba", "mamba2", "opt", "qwen3_5", "rwkv"]
PROMPTS = [[5, 6, 7], [9], [1, 2, 3, 4, 5, 6, 7], [5, 6, 7]]


def every_family(*quick):
    """Only the families named are in `make test`. With none named, all are."""
    is_quick = set(quick or FAMILIES)
    marked = [pytest.param(name, marks=() if name in is_quick else pytest.mark.slow) for name in FAMILIES]
    return pytest.mark.parametrize("family", marked)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny / "llama")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory, tokenizer):
    @cache
    def make(family):
        torch.manual_seed(0)
        config, folder = transformers.AutoConfig.for_model(family, **FAMILIES[family]), tmp_path_factory.mktemp(family)
        kind = transformers.AutoModelForImageTextToText if "vision_config" in FAMILIES[family] else None
        (kind or transformers.AutoModelForCausalLM).from_config(config).bfloat16().save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return make


@pytest.fixture(autouse=True)
def shortcuts_even_for_tiny_models(monkeypatch):
    monkeypatch.setattr("course_lib.core.fast.WIDE", 0)


@pytest.fixture
def model(folder_of, family):
    return load_language_model(folder_of(family), "fp32")


@pytest.fixture
def plain(folder_of, family):
    return transformers.AutoModelForCausalLM.from_pretrained(folder_of(family), dtype=torch.float32)


def logits_of(network, tokens):
    return network(torch.tensor([tokens]), use_cache=False).logits[0]


def log_probs_of(network, episodes):
    texts = [tokens[:length].tolist() for tokens, length in zip(episodes.tokens, episodes.lengths, strict=True)]
    logits = [logits_of(network, text)[n - 1 : -1] for text, n in zip(texts, episodes.prompt_lengths, strict=True)]
    return -F.cross_entropy(torch.cat(logits), episodes.actions, reduction="none")


def gradient(total, network):
    grads = torch.autograd.grad(total, [w for w in network.parameters() if w.requires_grad], allow_unused=True)
    return torch.cat([grad.flatten() for grad in grads if grad is not None])


@every_family()
@torch.no_grad()
def test_log_probs_and_greedy_text_are_those_of_transformers(model, plain, family, episodes):
    assert_close(model.log_probs(episodes), log_probs_of(plain, episodes), atol=1e-4, rtol=1e-4)
    assert model.uses_cache == (family != "rwkv")
    assert model.has_linear_output == (family not in ("cohere", "gemma2", "granite"))

    expected = [[] for _ in PROMPTS]
    for prompt, response in zip(PROMPTS, expected, strict=True):
        while len(response) < 6:
            response.append(int(logits_of(plain, prompt + response)[-1].argmax()))
    model.network.generation_config.eos_token_id = stops = [0, expected[1][1]]  # so that a row finishes early
    expected = [row[: next((n + 1 for n, token in enumerate(row) if token in stops), 6)] for row in expected]
    written = sample(model, PROMPTS, max_new_tokens=6, temperature=0, observe=lambda step, *_: {"logits": step.logits})
    assert written.responses == expected
    found = -F.cross_entropy(written.note("logits"), written.actions, reduction="none")
    assert_close(found, log_probs_of(plain, written), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ODD)
def test_gradients_are_those_of_transformers_also_when_blocks_are_recomputed(model, plain, episodes):
    expected, calls = gradient(log_probs_of(plain, episodes).sum(), plain), []
    blocks = transformer_blocks(model.requires_grad_(True))
    for block in blocks:
        first = next(layer for layer in block.modules() if isinstance(layer, torch.nn.Linear))
        first.register_forward_pre_hook(lambda layer, _: calls.append(layer))

    when_kept = gradient(model.log_probs(episodes).sum(), model)
    once = len(calls)
    with recomputing(blocks):
        when_recomputed = gradient(model.log_probs(episodes).sum(), model)
    assert len(blocks) == 2
    assert len(calls) == 3 * once > 0
    assert max((when_kept - expected).norm(), (when_recomputed - expected).norm()) < 1e-4 * expected.norm()


@every_family("gemma2", "mamba", "mixtral")
def test_an_adapter_learns_on_a_base_in_16_bits(folder_of, family, plain, episodes):
    base = load_language_model(folder_of(family), "fp32", 16)
    model = add_adapter(base, Lora(rank=2))
    narrow = [{w.data_ptr() for w in one.parameters() if w.dtype == torch.bfloat16} for one in (base, model)]
    assert narrow[0] == narrow[1]  # experts are shared too

    before = model.log_probs(episodes)
    assert_close(before, log_probs_of(plain, episodes), atol=0.03, rtol=0)  # Gemma rounds its scaled embeddings
    before.sum().backward()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    grads = [model.network.get_parameter(f"{name}.lora_B.default.weight").grad for name in base.adaptable_layers()]
    assert {grad.dtype for grad in grads} == {torch.float32}
    torch.optim.Adam(trained, 1e-4, maximize=True).step()
    assert model.log_probs(episodes).sum() > before.sum()


@every_family("gemma2", "gemma3", "phi")
def test_a_temperature_goes_into_the_weights_and_is_saved_with_them(model, episodes, tmp_path):
    def log_softmax(one, temperature=1):
        return (one.logits(one.states(episodes), episodes.previous) / temperature).log_softmax(1)

    wanted, tempered = log_softmax(model, 0.5), at_temperature(model, 0.5)
    TextPolicy(tempered).save(tmp_path / "policy")
    found = [log_softmax(tempered), log_softmax(load_policy(tmp_path / "policy").model), log_softmax(model, 0.5)]
    assert_close(found, [wanted] * 3, atol=1e-4, rtol=1e-4)


def test_a_temperature_is_refused_under_an_unknown_cap_on_the_logits(tokenizer):
    config = transformers.RecurrentGemmaConfig(**LLAMA, lru_width=16, block_types=["attention"], logits_soft_cap=3.0)
    model = LanguageModel(transformers.RecurrentGemmaForCausalLM(config), tokenizer)
    with pytest.raises(WorkbookError, match="start='base'"):
        LHTS(model, context=8, tuning="full")
    LHTS(model, context=8, tuning="full", start="base")


@pytest.mark.parametrize("family", ["gemma2", "mamba", "opt"])
def test_methods_with_heads_read_the_models_own_numbers(model, plain, episodes, first_step):
    ppo = PPO(model, ["a", "longer"], lambda texts: list(map(len, texts)), PPOConfig(batch_size=4, tuning="full"))
    (batch, *_), _ = first_step(ppo)
    assert_close(batch.note("log_prob"), log_probs_of(plain, batch), atol=1e-4, rtol=1e-4)
    lhts = LHTS(model, LHTSConfig(batch_size=2, context=8, tuning="full"))
    pairs = [
        (ppo, batch),
        (ILQL(model, episodes, ILQLConfig(cql_scale=0.1, **DENSE_ILQL)), episodes),
        (lhts, first_step(lhts)[0][0]),
    ]
    assert all(gradient(learner(batch)["loss"].sum(), learner).isfinite().all() for learner, batch in pairs)
    last = plain.base_model(episodes.tokens[:1, :2]).last_hidden_state[0, -1]
    assert_close(RewardModel(model).last_states(episodes)[0], last, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "top"),
    [
        ("opt", {"model.decoder.layers.1", "model.decoder.final_layer_norm", "model.decoder.project_out"}),
        ("gemma3", {"model.language_model.layers.1", "model.language_model.norm"}),
        ("mamba", {"backbone.layers.1", "backbone.norm_f"}),
    ],
)
def test_the_top_block_and_what_follows_it_are_unfrozen(model, top):
    model.unfreeze(1)
    assert all(w.requires_grad == name.startswith(tuple(top)) for name, w in model.network.named_parameters())


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["fsdp", "zero2", "zero3"])
@pytest.mark.parametrize(("family", "bits"), [("opt", None), ("opt", 16), ("mixtral", 16)])
def test_sharded_blocks_learn_what_whole_ones_do(folder_of, family, bits, sharding, episodes, tmp_path):
    def held(policy):
        weight = next(w for name, w in policy.model.named_parameters() if "layers.1.self_attn.q_proj" in name)
        local = weight.to_local() if hasattr(weight, "to_local") else getattr(weight, "ds_tensor", weight)
        return {"bytes": local.nbytes}

    base, found = load_language_model(folder_of(family), "fp32", bits), []
    for n_processes, how in ((1, None), (2, sharding)):
        config = CloningConfig(steps=2, batch_size=4, lr=0.01, tuning="lora" if bits else "full", sharding=how)
        run = Run("test", {}, tmp_path / str(how), num_processes=n_processes)
        found.append(Cloning(base, episodes, config, evaluate=held).fit(run).model.log_probs(episodes))
    assert_close(*found, atol=1e-2, rtol=0)
    assert run.log("cloning").read()[-1]["bytes"] == 16 * 16 * (bits or 32) / 8 / (1 if sharding == "zero2" else 2)


def test_a_model_that_padding_misleads_is_read_without_a_cache(tmp_path, tokenizer):
    """BART's decoder counts the padding among its positions."""
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "init_std": 0.3}
    network = transformers.BartForCausalLM(transformers.BartConfig(**TOKENS, **sizes)).eval()
    network.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = load_language_model(tmp_path, "fp32")
    found = model.logits(model.read(PROMPTS).hidden, torch.zeros(4, dtype=torch.long))
    assert_close(found, torch.stack([logits_of(network, prompt)[-1] for prompt in PROMPTS]), atol=1e-4, rtol=1e-4)


def test_a_model_that_looks_ahead_is_refused(tmp_path, tokenizer):
    torch.manual_seed(0)
    transformers.BertLMHeadModel(transformers.BertConfig(**BASIC, intermediate_size=8)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(WorkbookError, match="looks ahead"):
        load_language_model(tmp_path)


@every_family("gemma2", "mistral", "qwen3")
@pytest.mark.parametrize("length", [4, 9], ids=["within any window", "beyond a window"])
def test_shared_prompts_give_the_plain_gradient_and_are_read_once_where_they_can_be(model, plain, family, length):
    prompt, read = list(range(5, 3 + length)), []
    episodes = build_episodes([prompt, [9], prompt, prompt], [[1, 2, 3], [4], [1, 7], [8, 2, 3]], eos_id=0)
    model.network.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    ours, expected = model.requires_grad_(True).log_probs(episodes), log_probs_of(plain, episodes)
    assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    assert_close(gradient(ours.sum(), model.network), gradient(expected.sum(), plain), atol=2e-3, rtol=2e-3)
    is_packed = family in packing.FAMILIES and not (family == "mistral" and length > 4)
    assert read == [len(prompt) + 5 if is_packed else 4 * length]


def test_every_family_that_is_packed_is_tested():
    assert set(packing.FAMILIES) <= {*FAMILIES, "gpt2", "gpt_neox", "llama"}  # those three are in test_packing.py


@every_family("lfm2", "mistral", "qwen3", "rwkv")
def test_later_turns_are_sampled_from_the_models_own_numbers(model, family):
    class Echo:
        def reset(self, reply):
            self.reply = reply
            return "a"

        def step(self, action):
            return self.reply, 0, False

    rows = [{"reply": ""}, {"reply": "a longer one"}]
    episodes = rollout(model, rows, environment=Echo, max_turns=2, max_new_tokens=[1, 3], seed=0)
    assert episodes.note("turn").max() == 2
    assert_close(episodes.note("log_prob"), model.log_probs(episodes), atol=1e-3, rtol=1e-3)
