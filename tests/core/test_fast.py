"""Each fast path against the plain one, in values and gradients."""

import copy
from types import SimpleNamespace

import pytest
import textbook
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from operations import Operations
from torch.testing import assert_close
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.pytorch_utils import Conv1D

from course_lib.core.devices import has_native_bf16
from course_lib.core.fast import attention, gradients, key_values, packing, patches, products
from course_lib.core.pretrained import load_language_model
from course_lib.core.sampler import sample
from course_lib.data.corpus import Corpus
from course_lib.methods.cloning import Cloning, CloningConfig
from course_lib.methods.ilql import ILQL, ILQLConfig
from course_lib.methods.lhts import LHTS, LHTSConfig
from course_lib.methods.ppo import PPO, PPOConfig
from course_lib.policies.adapters import Lora, add_adapter
from course_lib.runtime.engine import Engine
from course_lib.runtime.updates import accumulate_gradients
from course_lib.tasks.small_models import DENSE_ILQL


@pytest.fixture(autouse=True)
def shortcuts_even_for_tiny_models(monkeypatch):
    monkeypatch.setattr("course_lib.core.fast.WIDE", 0)
    monkeypatch.setattr(key_values, "SPARE_POSITIONS", 2)


def scrambled(module):
    torch.manual_seed(0)
    for weight in module.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.2)
    return module


def without_shortcuts(network):
    plain = copy.deepcopy(network)
    for layer in plain.modules():
        vars(layer).pop("forward", None)
    return plain


def assert_same_gradients(ours, plain):
    weights = [[w for w in model.parameters() if w.requires_grad] for _, model in (ours, plain)]
    assert_close(ours[0], plain[0], atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(side[0].sum(), own) for side, own in zip((ours, plain), weights, strict=True)]
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(not products.HAS_ONEDNN, reason="oneDNN does not serve this processor")
@pytest.mark.parametrize(
    ("layer", "most"),
    [(torch.nn.Linear(256, 256), 256), (torch.nn.Linear(256, 256, False), 256), (Conv1D(256, 256), 8)],
)
def test_a_few_rows_without_a_gradient_go_to_onednn(layer, most, monkeypatch):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", False)
    monkeypatch.setattr(products, "FEW_TRANSPOSED", 8)  # as on AMD
    for n_rows, has_gradient, expected in ((most, False, True), (most, True, False), (most + 2, False, False)):
        inputs = torch.randn(2, n_rows // 2, 256)
        with torch.set_grad_enabled(has_gradient), torch.profiler.profile() as profile:
            assert_close(patches.quick_forward(layer, inputs), layer(inputs))
        assert any("mkldnn" in event.key for event in profile.key_averages()) == expected


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("layer", [torch.nn.Linear(8, 12), torch.nn.Linear(8, 12, bias=False), Conv1D(12, 8)])
@pytest.mark.parametrize("shape", [(8,), (5, 8), (3, 2, 8)])
def test_products_by_onednn(layer, shape, monkeypatch):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(products, "LARGE", 0)
    before, inputs = torch.nn.Linear(3, 8), torch.randn(*shape[:-1], 3)
    both = scrambled(torch.nn.Sequential(before, layer))
    ours = patches.quick_forward(layer, before(inputs))
    assert "OneDnn" in ours.grad_fn.name()
    assert_same_gradients((ours**2, both), (both(inputs) ** 2, both))
    rows, matrix = torch.randn(4, 6), torch.randn(6, 10)
    for laid_out in (matrix, matrix.T.contiguous().T, matrix[:, ::2]):
        assert_close(products.linear(rows, laid_out.T), rows @ laid_out)


@pytest.mark.parametrize(("new", "has_mask"), [(5, False), (5, True), (1, False), (2, True)])
@pytest.mark.parametrize("key_heads", [2, 6])
def test_attention_in_bf16_is_nearly_that_of_transformers_in_fp32(new, has_mask, key_heads):
    torch.manual_seed(0)
    inputs = [torch.randn(3, *shape, 4, requires_grad=True) for shape in ((6, new), (key_heads, 5), (key_heads, 5))]
    mask = (torch.rand(3, 1, new, 5) < 0.5).index_fill(3, torch.tensor(0), True) if has_mask else None
    layer = SimpleNamespace(num_key_value_groups=6 // key_heads)
    plain, _ = sdpa_attention_forward(layer, *inputs, mask, scaling=0.7)
    with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile() as profile:
        ours, _ = attention.attend(layer, *inputs, mask, scaling=0.7)
    assert not any("attention" in event.key for event in profile.key_averages())
    found = [(one.float(), *torch.autograd.grad(one.float().square().sum(), inputs)) for one in (ours, plain)]
    assert all((one - other).norm() < 0.02 * other.norm() for one, other in zip(*found, strict=True))


def test_t5_in_bf16_needs_no_fused_attention_for_nearly_the_gradient_of_fp32(tiny, episodes, monkeypatch):
    found = []
    for precision in ("fp32", "bf16"):
        monkeypatch.setenv("WORKBOOK_FAST", str(int(precision == "bf16")))
        model = load_language_model(tiny / "t5", precision, seq2seq=True).requires_grad_(True)
        with torch.profiler.profile() as profile:
            log_probs = model.log_probs(episodes)
        assert any("attention" in event.key for event in profile.key_averages()) == (precision == "fp32")
        found.append([log_probs, *torch.autograd.grad(log_probs.sum(), list(model.parameters()))])
    assert all((ours - plain).norm() < 0.1 * plain.norm() for plain, ours in zip(*found, strict=True))


def test_the_taken_score_and_the_total_with_illegal_tokens():
    layer, rows, taken = torch.nn.Linear(3, 7), torch.randn(5, 3), torch.tensor([1, 6, 2, 2, 3])
    ours, plain = (layer(rows).index_fill(1, torch.tensor(0), -torch.inf) for _ in range(2))
    score, total = gradients.taken_and_total(ours, taken, torch.tensor([2.5]))
    expected = (2.5 * plain[range(5), taken]) ** 2 + 3 * (2.5 * plain).logsumexp(1)
    assert_same_gradients((score**2 + 3 * total, layer), (expected, layer))


def test_t5_has_the_gradient_of_transformers_row_by_row(tiny, episodes):
    model = load_language_model(tiny / "t5", "fp32", seq2seq=True).requires_grad_(True)
    network = without_shortcuts(model.network)
    rows = zip(episodes.tokens, episodes.prompt_lengths, episodes.responses, strict=True)
    plain = [-len(ys) * network(xs[None, :n], labels=torch.tensor([ys])).loss for xs, n, ys in rows]
    assert_same_gradients(
        (episodes.at_positions(model.log_probs(episodes)).sum(1), model), (torch.stack(plain), network)
    )


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_packing_and_fused_adapters_change_no_gradient(any_model, episodes, tuning):
    model = scrambled(add_adapter(any_model, Lora()) if tuning == "lora" else any_model.requires_grad_(True))
    plain = without_shortcuts(model.network)
    logits = plain(episodes.tokens, attention_mask=episodes.attention_mask).logits[:, :-1][episodes.action_mask]
    expected = -F.cross_entropy(logits, episodes.actions, reduction="none")
    assert_same_gradients((model.log_probs(episodes), model), (expected, plain))


@torch.no_grad()
def test_a_cache_that_outgrows_its_room_and_loses_rows(any_model):
    texts = [[5, 6, 7], [8], [5, 6, 7], [9, 10]]
    reader = any_model.read(texts)
    for token in range(20, 29):
        if rows := {21: [2, 1, 1], 23: [0, 2, 1, 0], 25: [0, 3, 2], 27: [1, 0]}.get(token):
            reader.keep(torch.tensor(rows))
            texts = [texts[row] for row in rows]
        reader.advance(token + torch.arange(len(texts)))
        texts = [[*text, token + row] for row, text in enumerate(texts)]
        plain = [any_model.network.base_model(torch.tensor([text])).last_hidden_state[0, -1] for text in texts]
        assert_close(reader.hidden, torch.stack(plain), atol=1e-4, rtol=1e-4)


def test_the_samplers_notes_are_those_of_a_fresh_pass(any_model, first_step):
    config = PPOConfig(batch_size=6, response_length=(1, 9))
    learner = PPO(any_model, ["a", "longer one"], lambda texts: list(map(len, texts)), config)
    (batch, *_), _ = first_step(scrambled(learner))
    outputs = learner.model.log_probs(batch), learner.critic(batch, learner.model.states(batch))
    fresh = [batch.at_positions(values.detach()) for values in outputs]
    assert_close([batch.notes["log_prob"], batch.notes["value"]], fresh, atol=1e-3, rtol=1e-3)


def test_ilql_is_the_benchmarks_textbook(model, episodes):
    learner = ILQL(model, episodes, ILQLConfig(gamma=0.9, cql_scale=0.1, **DENSE_ILQL))
    scrambled(learner.heads)
    learner.heads.move_targets(0.5)
    with torch.no_grad():
        learner.calibrate()
    plain = textbook.ilql_loss(learner.model.network, learner.heads, episodes, learner.config)
    assert_same_gradients((learner(episodes)["loss"].mean(), learner), (plain, learner))


def test_lhts_is_the_benchmarks_textbook(model, first_step):
    config = LHTSConfig(batch_size=2, context=12, tuning="full", start="base")
    learner = LHTS(model, config, corpus=Corpus(["ten tokens", "also ten!!"]))
    scrambled(learner.model)
    (batch,), _ = first_step(learner)
    plain = textbook.lhts_loss(learner.model.network, model.network, batch.tokens, learner.config)
    assert_same_gradients((learner(batch)["loss"].mean(), learner), (plain, learner))


@pytest.mark.parametrize("method", ["cloning", "ilql", "ppo", "lhts"])
def test_the_passes_of_a_step_wait_for_the_device_only_once(any_model, episodes, method, first_step, monkeypatch):
    monkeypatch.setattr(packing, "ATTENTION", None)  # to pack, a pass first fetches its tokens
    learner = {
        "cloning": lambda: Cloning(any_model, episodes, CloningConfig()),
        "ilql": lambda: ILQL(any_model, episodes, ILQLConfig(cql_scale=0.1, **DENSE_ILQL)),
        "ppo": lambda: PPO(any_model, ["a"], lambda texts: list(map(len, texts)), PPOConfig(batch_size=2)),
        "lhts": lambda: LHTS(any_model, LHTSConfig(batch_size=2)),
    }[method]()
    (batch, *_), _ = first_step(learner)
    assert batch.n_actions  # found while the batch is still in main memory, as on its way to a GPU
    with Operations() as counted:
        learner(batch)["loss"].sum().backward()
    n_models = 2 if method == "lhts" else 1  # its KL term runs the scorer too
    assert counted.counts["waits"] == n_models  # transformers asks whether texts are packed together


def test_bf16_gives_nearly_the_gradient_of_fp32(tiny, episodes):
    found = []
    for precision in ("fp32", "bf16"):
        learner = ILQL(load_language_model(tiny / "gpt2", precision), episodes, ILQLConfig(cql_scale=0.1, **DENSE_ILQL))
        scrambled(learner.heads)
        accumulate_gradients(Engine(learner, Accelerator(cpu=True)), episodes)
        found.append(torch.cat([weight.grad.flatten() for weight in learner.heads.q_heads.parameters()]))
    assert 0 < (found[1] - found[0]).norm() < 0.1 * found[0].norm()


@pytest.mark.parametrize(
    ("name", "has_amx", "expected"),
    [("Intel", False, False), ("Intel", True, True), ("AMD", False, True)],
)
def test_bf16_counts_only_where_it_is_quicker(name, has_amx, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name}, raising=False)
    assert has_native_bf16(torch.device("cpu")) == expected


def test_without_native_bf16_the_default_is_fp32(tiny, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    model = load_language_model(tiny / "gpt2")
    assert has_native_bf16(model.device) or model.dtype == model.output_dtype == torch.float32


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama", "t5"])
def test_with_the_switch_off_nothing_is_patched_and_nothing_changes(tiny, family, episodes, monkeypatch):
    results = []
    for is_fast in ("1", "0"):
        monkeypatch.setenv("WORKBOOK_FAST", is_fast)
        model = scrambled(add_adapter(load_language_model(tiny / family, "fp32", seq2seq=True), Lora()))
        assert any("forward" in vars(layer) for layer in model.modules()) == (is_fast == "1")
        log_probs, weights = model.log_probs(episodes), [w for w in model.parameters() if w.requires_grad]
        written = sample(model, [[5], [6, 7, 8]], max_new_tokens=6).tokens
        results.append(
            [log_probs, *torch.autograd.grad(log_probs.square().mean(), weights, allow_unused=True), written]
        )
    assert_close(*results, atol=1e-3, rtol=1e-3)
