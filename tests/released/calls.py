"""The program that made each release's archive of runs: `python calls.py RELEASE.tar.xz`, with that release installed.

Never make an archive again. The calls in `LATER_CALLS` need release 8fdee43.
"""

import json
import os
import random
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import course_lib

WORDS = ["x" + "".join(random.Random(n).choices("abé", k=5)) for n in range(40)]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
PROMPTS = ["x", "xab", "Double it."]
SMALL = {"steps": 2, "batch_size": 8, "minibatch_size": 4}


def count_a(texts):
    return [text.count("a") + len(text) / 10 for text in texts]


def brevity(prompts, responses):
    return [-len(response) for response in responses]


def call(name, *arguments, **settings):
    return partial(getattr(course_lib, name), *arguments, **settings)


# Those that name no steps rest on the release's defaults. Two that differ only in their reward share a folder's name.
CALLS = {
    "conversation": call("train_bc", "chat_model", "chats.jsonl"),
    "conversation_briefly": call("train_bc", "chat_model", "chats.jsonl", steps=2, lr=0.01),
    "alpaca": call("train_bc", "chat_model", "alpaca.json", tuning="lora", rank=2, lr=0.01),
    "agent": call("train_bc", "t5", {"input": ["aaa", "zz"], "output": ["go", "no"]}, actions=["no", "go"], steps=2),
    "ilql_ratings": call("train_ilql", "model", "ratings.csv", "stars", rank=2),
    "ilql_function": call("train_ilql", "model", "ratings.csv", count_a, rank=2),
    "reward_model": call("train_reward_model", "model", "pairs.jsonl"),
    "ppo": call("train_ppo", "model", WORDS, count_a),
    "ppo_reward_model": call("train_ppo", "model", WORDS, "named/reward_model", **SMALL),
    "grpo": call("train_grpo", "chat_model", WORDS, count_a, **SMALL),
    "grpo_other_reward": call("train_grpo", "chat_model", WORDS, brevity, **SMALL),
    "dpo": call("train_dpo", "chat_model", "pairs.jsonl"),
    "lhts": call("train_lhts", "model", "corpus.txt"),
}


class Counting:
    def reset(self, word):
        self.turns = 0
        return word

    def step(self, action):
        self.turns += 1
        return "more", len(action) / 10, self.turns == 2


GAMES = [{"messages": [*CHAT, {"role": "assistant", "content": word}], "rewards": [word.count("b")]} for word in WORDS]
QUICK_ILQL = {"rank": 2, "steps": 2, "cloning": {"steps": 2}}
LATER_CALLS = {
    "chained": call("train_dpo", "named/conversation", "pairs.jsonl", steps=2, as_chat=True, eval_data="pairs.jsonl"),
    "ilql_games": call("train_ilql", "chat_model", GAMES, "rewards", **QUICK_ILQL),
    "grpo_environment": call("train_grpo", "chat_model", [{"word": "x"}], environment=Counting, **SMALL),
    "bf16_weights": call("train_bc", "chat_model", "chats.jsonl", steps=2, frozen_weights="bf16", lr=0.01),
}


def behaviour(result):
    """Greedy texts, or a reward function's scores."""
    if not hasattr(result, "generate"):
        return result(PROMPTS)
    return result.generate([*PROMPTS, *([CHAT] if result.model.is_causal else [])], temperature=0, max_new_tokens=8)


def make_models():
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    symbols = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    shape = {"vocab_size": 257, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.5}
    layers = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    t5 = {"d_model": 4, "d_kv": 4, "d_ff": 4, "num_layers": 1, "num_heads": 1, "decoder_start_token_id": 0}
    torch.manual_seed(0)
    networks = {
        "model": transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=64, **layers, **shape)),
        "chat_model": transformers.LlamaForCausalLM(transformers.LlamaConfig(**layers, **shape)),
        "t5": transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=257, eos_token_id=0, **t5)),
    }
    for name, network in networks.items():
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="<eos>", pad_token="<eos>")
        if name == "chat_model":
            tokenizer.chat_template = (
                "{% for m in messages %}[{{ m.role }}]{{ m.content }}<eos>{% endfor %}"
                "{% if add_generation_prompt %}[assistant]{% endif %}"
            )
        network.save_pretrained(name)
        tokenizer.save_pretrained(name)


def make_data():
    def lines(rows):
        return "".join(json.dumps(row) + "\n" for row in rows)

    replies = [[{"role": "assistant", "content": word}, {"role": "user", "content": "Thanks"}] for word in WORDS]
    Path("chats.jsonl").write_text(lines({"messages": CHAT + reply} for reply in replies))
    alpaca = [{"instruction": "Double it.", "input": str(n), "output": str(2 * n)} for n in range(300)]
    Path("alpaca.json").write_text(json.dumps(alpaca))
    rated = "".join(f"{word};{word.count('b')},5\r\n" for word in WORDS * 10)
    Path("ratings.csv").write_bytes(f"Café notes\r\ntext;stars\r\n{rated}".encode("cp1252"))
    pairs = [{"prompt": f"{word}(", "chosen": "good", "rejected": "bad"} for word in WORDS]
    cut = {"prompt": "y", "chosen": f"{'a' * 40}b{'a' * 40}", "rejected": "a" * 81}  # equal once they are cut
    Path("pairs.jsonl").write_text(lines([*pairs, cut]))
    Path("corpus.txt").write_text("\n".join(WORDS), encoding="utf-8")


def store(archive):
    make_models()
    make_data()
    expected = {}
    for name, train in (CALLS | (LATER_CALLS if hasattr(course_lib, "collect") else {})).items():
        expected[name] = {"behaviour": behaviour(train(output_dir=f"named/{name}"))}
    CALLS["conversation_briefly"]()  # and one in its default folder
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    with tarfile.open(archive, "w:xz") as file:
        for path in sorted(Path().iterdir()):
            file.add(path)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        store(target)
