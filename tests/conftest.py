"""Tiny models with random weights, so that most tests download nothing."""

import os
import re
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from course_lib.core import fast, ranks
from course_lib.core.episodes import build_episodes
from course_lib.core.pretrained import load_language_model

SHAPE = {"vocab_size": 257, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
FAMILIES = {
    "gpt2": transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=128, **SHAPE),
    "neox": transformers.GPTNeoXConfig(max_position_embeddings=128, **LAYERS, **SHAPE),
    "llama": transformers.LlamaConfig(max_position_embeddings=128, **LAYERS, **SHAPE),
}
CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def byte_tokenizer():
    """A token for each byte. Token 0 is both EOS and padding."""
    symbols = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", pad_token="<eos>")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a language model of each family, an encoder-decoder, and a sentiment classifier."""
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    networks = {name: transformers.AutoModelForCausalLM.from_config(config) for name, config in FAMILIES.items()}
    labels = {0: "POSITIVE", 1: "NEUTRAL", 2: "NEGATIVE"}
    bert = transformers.BertConfig(id2label=labels, max_position_embeddings=64, **LAYERS, **SHAPE)
    networks["classifier"] = transformers.BertForSequenceClassification(bert)
    t5 = transformers.T5Config(
        vocab_size=257, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, eos_token_id=0, decoder_start_token_id=0
    )
    networks["t5"] = transformers.T5ForConditionalGeneration(t5)
    wide = LAYERS | SHAPE | {"hidden_size": 2 * fast.WIDE, "num_key_value_heads": 1, "initializer_range": 0.1}
    networks["wide"] = transformers.LlamaForCausalLM(transformers.LlamaConfig(**wide))  # enough to have its rows packed
    for name, network in networks.items():
        network.save_pretrained(folder / name)
        byte_tokenizer().save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="session")
def chat_folder(tiny, tmp_path_factory):
    """Its turns end with a token that is not its EOS, and its tags for thinking are special."""
    folder, tokenizer = tmp_path_factory.mktemp("chat"), transformers.AutoTokenizer.from_pretrained(tiny / "llama")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<s>", "</s>", "<think>", "</think>"]})
    tokenizer.chat_template = CHATML
    config = transformers.AutoConfig.from_pretrained(tiny / "llama", vocab_size=len(tokenizer))
    config.max_position_embeddings = 512
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def model(tiny):
    return load_language_model(tiny / "gpt2", "fp32")


@pytest.fixture(params=FAMILIES)
def any_model(tiny, request):
    return load_language_model(tiny / request.param, "fp32")


@pytest.fixture(params=["gpt2", "llama", "t5"])
def either_kind(tiny, request):
    return load_language_model(tiny / request.param, "fp32", seq2seq=True)


@pytest.fixture
def episodes():
    """Uneven prompts and responses, some of them ended."""
    prompts = [[5], [6, 7, 8], [9, 10], [11], [12, 13]]
    responses = [[0], [20, 21, 22, 23, 24, 25, 26, 27, 0], [30, 31], [40, 41, 42, 0], [50]]
    return build_episodes(prompts, responses, eos_id=0).with_scores([1.0, -2.0, 0.5, 3.0, 0.0])


@pytest.hookimpl(tryfirst=True)  # before tests are chosen by their marks
def pytest_collection_modifyitems(items):
    for item in items:
        if re.search("zero[23]|deepspeed", item.name):
            item.add_marker(pytest.mark.ci)
            if find_spec("deepspeed") is None:
                item.add_marker(pytest.mark.skip('DeepSpeed is not installed: pip install ".[deepspeed]"'))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBOOK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(ranks, "workers", None)  # a run that a test left unfinished may have lent them


@pytest.fixture
def real_data():
    if not os.environ.get("WORKBOOK_REAL_DATA"):
        pytest.skip("WORKBOOK_REAL_DATA does not name a folder of real samples")
    return Path(os.environ["WORKBOOK_REAL_DATA"]).resolve()


@pytest.fixture
def first_step():
    """The batches of a learner's first step, and the metrics that it returns. Nothing is updated."""

    @torch.no_grad()
    def take(learner):
        batches = []
        return batches, learner.step(1, lambda batch: batches.append(batch) or defaultdict(float))

    return take
