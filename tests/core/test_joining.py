"""A prompt and its response read as one writer's text, whatever the script and the tokenizer."""

import itertools

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from course_lib.core.joining import encode_after, space_between
from course_lib.core.models import LanguageModel

# Each is written as it should read, with ¦ where the response begins.
TEXTS = [
    *["print(¦1)", "TL;DR: ¦I", "The film ¦was", "2+2=¦4", "2 + 2 = ¦4", "<answer>¦4", "4¦</answer>", "a -> ¦b"],
    *['He said "¦no', 'He said "no" ¦and', 'He said ¦"no"', 'He said "no¦" and', "say '¦a", "the dogs' ¦food"],
    *["He said “¦no", "“No” ¦he said", "„Nein“ ¦sagte er", "It¦'s", "well-¦known", "costs $¦5", "**Answer:** ¦4"],
    *["Yes¦, sir", "f(x¦)", "Why? ¦Because", "f(x) ¦is", "3 ¦4", "¿¦Qué", "cafe¦\u0301", "Nice 😀 ¦indeed", "¦a", "a¦"],
    *["你好¦世界", "问题：¦4", "これは¦ペン", "ครับ¦ผม", "OK¦。", "用Python¦写", "问题:¦答案", "Translate: ¦你好"],
    *["안녕 ¦하세요", "Привет, ¦мир", "مرحبا ¦بك", "هل¦؟", "नमस्ते ¦दुनिया", "है¦।"],
]


@pytest.mark.parametrize("text", TEXTS)
def test_the_join_adds_only_a_writers_space(text):
    prompt, response = text.split("¦")
    assert prompt.rstrip() + space_between(prompt.rstrip(), response) == prompt


def test_white_space_is_never_doubled():
    assert [space_between(*pair) for pair in [("a ", "b"), ("a", " b"), ("a\n", "b"), ("a", "\nb")]] == [""] * 4


PAIRS = list(itertools.product(["print(", "un", "the ", "the\n"], ["1)", "happy", " film", "  the", "\nthe", ""]))


def with_tokenizer(model, backend):
    return LanguageModel(model.network, transformers.PreTrainedTokenizerFast(tokenizer_object=backend))


@pytest.mark.parametrize("kind", ["first", "always", "prepend"])
def test_sentencepiece_adds_no_space(model, kind):
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)])
    if kind == "prepend":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind)
    trainer = trainers.BpeTrainer(special_tokens=["<unk>"], show_progress=False)
    backend.train_from_iterator(["print(1)", "unhappy", "the film", "the\n\nthe", "a"], trainer)
    model, pairs = with_tokenizer(model, backend), [*PAIRS, ("", "happy")]
    prompts, responses = zip(*pairs, strict=True)
    rows = zip(model.encode(prompts), encode_after(model, prompts, responses), strict=True)
    assert [backend.decode(prompt + response) for prompt, response in rows] == ["".join(pair) for pair in pairs]


def test_byte_level_responses_are_encoded_alone(model):
    prompts, responses = zip(*PAIRS, strict=True)
    assert encode_after(model, prompts, responses) == model.encode(responses)


def test_whole_words(model):
    backend = Tokenizer(models.WordLevel({str(node): node for node in range(13)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert encode_after(with_tokenizer(model, backend), ["1", "1", ""], [" 2 3", "2", "4"]) == [[2, 3], [2], [4]]
