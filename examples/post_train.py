"""Post-train a chat model: cloning, then DPO, then GRPO, and an export that plain transformers answers from."""

import argparse
import random
import re
from pathlib import Path

import transformers

import course_lib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output-dir", type=Path, default=Path("runs/post_train"))
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="two steps a stage, only to see that it runs")
arguments = parser.parse_args()
folder, generator = arguments.output_dir, random.Random(arguments.seed)
shared = {"seed": arguments.seed, "max_new_tokens": 12}


def steps(count):
    return 2 if arguments.quick else count


# The questions
def question(a, b, c):
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Which is largest: {a}, {b} or {c}?"},
    ]


def reply(text):
    return [{"role": "assistant", "content": text}]


triples = list(dict.fromkeys(tuple(generator.sample(range(10, 100), 3)) for _ in range(1000)))
n_held_out = 8 if arguments.quick else 96
held_out, training = triples[:n_held_out], triples[n_held_out:]


# 1. Cloning
def demonstration(numbers):
    wording = generator.choice(["It is {}.", "Maybe {}, I guess."])
    return {"messages": question(*numbers) + reply(wording.format(generator.choice(numbers)))}


cloned = course_lib.train_bc(
    arguments.model,
    [demonstration(numbers) for numbers in training],
    eval_data=[demonstration(numbers) for numbers in held_out],
    output_dir=folder / "cloning",
    tuning="lora",
    lr=5e-4,
    steps=steps(20),
    batch_size=8,
    **shared,
)


# 2. DPO
def comparison(numbers):
    guess = generator.choice(numbers)
    sure, unsure = reply(f"It is {guess}."), reply(f"Maybe {guess}, I guess.")
    return {"prompt": question(*numbers), "chosen": sure, "rejected": unsure}


preferred = course_lib.train_dpo(
    cloned,
    [comparison(numbers) for numbers in training[:80]],
    eval_data=[comparison(numbers) for numbers in held_out],
    output_dir=folder / "dpo",
    lr=1.5e-4,
    steps=steps(8),
    batch_size=8,
    **shared,
)


# 3. GRPO
def problem(numbers):
    return {"prompt": question(*numbers), "answer": max(numbers)}


def correct(completions, answer, **kwargs):
    """The reply names the right number, and no other."""
    said = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(numbers == [str(key)]) for numbers, key in zip(said, answer, strict=True)]


def well_formed(completions, **kwargs):
    return [float(bool(re.fullmatch(r"It is \d+\.", completion[0]["content"]))) for completion in completions]


policy = course_lib.train_grpo(
    preferred,
    [problem(numbers) for numbers in training],
    [correct, well_formed],
    reward_weights=[1.0, 0.2],
    eval_data=[problem(numbers) for numbers in held_out],
    output_dir=folder / "grpo",
    lr=2e-4,
    schedule="linear",
    steps=steps(20),
    batch_size=32,
    group_size=4,
    **shared,
)

# 4. Export
policy.export(folder / "export")
chat = transformers.pipeline("text-generation", model=str(folder / "export"))
for numbers in held_out[:3]:
    *_, asked, answered = chat(question(*numbers), do_sample=False, max_new_tokens=12)[0]["generated_text"]
    print(asked["content"], answered["content"])
