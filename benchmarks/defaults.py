"""What the defaults of the seven calls gain on held-out film reviews, with rewards that no lesson was tuned on.

    python benchmarks/defaults.py reviews.jsonl [--seed 1] [--only ilql ppo-keyword] [--set steps=60]

The table has the columns `text`, `label` (1 is positive) and `split` ("train" or "test").
"""

import argparse
import json
import os
import random
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import course_lib
from course_lib.core.judges import Classifier

MODEL = "distilbert/distilgpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
N_TRAINING, N_SUPERVISED, N_HELD_OUT = 1500, 500, 400


def short_words(texts):
    words = (re.findall(r"[A-Za-z']+", text) or ["no words at all" * 2] for text in texts)
    return [-sum(map(len, some)) / len(some) for some in words]


def keyword(texts):
    return [float("story" in text.lower()) for text in texts]


def tables(reviews, split, size, seed):
    """Whole reviews; their first two words, as prompts; and pairs of a positive review and a negative one."""
    rows = [row for row in reviews if row["split"] == split]
    random.Random(seed).shuffle(rows)
    positive, negative = ([row["text"] for row in rows if row["label"] == label][:size] for label in (1, 0))
    texts = [row["text"] for row in rows[:size]]
    prompts = list(dict.fromkeys(" ".join(row["text"].split()[:2]) for row in rows))
    return texts, prompts, {"chosen": positive, "rejected": negative}


def cases(reviews, seed):
    texts, prompts, pairs = tables(reviews, "train", N_TRAINING, seed)
    unseen_texts, unseen_prompts, unseen_pairs = tables(reviews, "test", N_HELD_OUT, seed)
    prompts = prompts[:N_TRAINING]
    unseen_prompts = [prompt for prompt in unseen_prompts if prompt not in prompts][:N_HELD_OUT]
    rewards = {"keyword": keyword, "length": short_words, "classifier": Classifier(CLASSIFIER)}
    for name, reward in rewards.items():
        yield f"ilql-{name}", "reward", partial(course_lib.train_ilql, MODEL, texts, reward, eval_data=unseen_texts)
        for method in ("ppo", "grpo"):
            train = getattr(course_lib, f"train_{method}")
            yield f"{method}-{name}", "reward", partial(train, MODEL, prompts, reward, eval_data=unseen_prompts)
    texts, _, pairs = tables(reviews, "train", N_SUPERVISED, seed)
    yield "bc", "loss", partial(course_lib.train_bc, MODEL, texts, eval_data=unseen_texts)
    yield "dpo", "accuracy", partial(course_lib.train_dpo, MODEL, pairs, eval_data=unseen_pairs)
    yield "reward_model", "accuracy", partial(course_lib.train_reward_model, MODEL, pairs, eval_data=unseen_pairs)
    yield "lhts", "objective_from_per_token", partial(course_lib.train_lhts, MODEL, eval_data=unseen_texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reviews")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="*", default=[""], help="beginnings of the rows' names")
    parser.add_argument("--set", nargs="*", default=[], help="settings in place of the defaults, as name=value")
    arguments = parser.parse_args()
    settings = dict(one.split("=") for one in arguments.set)

    reviews, lines = course_lib.load_table(arguments.reviews).to_list(), []
    # In their default folders there, ILQL's runs share one cloning stage.
    os.chdir(tempfile.mkdtemp())
    for name, headline, train in cases(reviews, arguments.seed):
        if not name.startswith(tuple(arguments.only)):
            continue
        began = time.process_time()
        train(seed=arguments.seed, **settings)
        minutes = (time.process_time() - began) / 60
        latest = max(Path("runs").glob("*/*/results.json"), key=os.path.getmtime)
        figures = json.loads(latest.read_text())["held_out"]["figures"]
        (before, _), (after, _), (change, error) = figures[headline].values()
        kl, repeated = (figures.get(key, {}).get("after", [None])[0] for key in ("kl", "repetition"))
        others = " | ".join("" if value is None else f"{value:.2f}" for value in (kl, repeated))
        lines.append(
            f"| {name} | {headline} | {before:.2f} | {after:.2f} | {change:+.2f} ± {error:.3f} | "
            f"{abs(change) / error:.0f} | {others} | {minutes:.1f} |"
        )
        print(lines[-1], flush=True)
    print("\n| Call | Figure | Before | After | Change | In errors | KL | Repetition | CPU minutes |", *lines, sep="\n")


if __name__ == "__main__":
    main()
