"""Measure what each shortcut saves on the workload that it serves, and print a table.

    python benchmarks/speed/shortcuts.py [--seconds 6] [SHORTCUT ...]

A shortcut is turned off by patching it from outside. Timed rounds alternate between on and off, and
the saving is the median over the pairs. Peak memory is that of a new process for each side. It
needs Linux, and an otherwise idle machine.
"""

import argparse
import multiprocessing
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import ours
import torch
import torch.nn.functional as F
from transformers import DynamicCache
from transformers.activations import NewGELUActivation
from workloads import CHAT_MODEL, conversations, prompts_of, reward, text_of, token_rows

from course_lib import rollout
from course_lib.core.chat import prompt_tokens
from course_lib.core.devices import best_device, has_native_bf16
from course_lib.core.episodes import build_episodes
from course_lib.core.fast.packing import AttentionCall
from course_lib.core.fast.products import PREFERS_ONEDNN
from course_lib.core.pretrained import load_language_model
from course_lib.core.sampler import sample
from course_lib.data.corpus import Corpus
from course_lib.methods.grpo import GRPO
from course_lib.methods.ilql import ILQL
from course_lib.methods.lhts import LHTS

DISTILGPT2, PYTHIA = "distilbert/distilgpt2", "EleutherAI/pythia-70m"
Workload = Callable[[], Iterator[Any]]  # sets itself up and yields, and then yields after each round
Patches = dict[str, Any]


def repeating(work: Callable[[], Any]) -> Iterator[None]:
    while True:
        yield
        work()


def grpo(model: str, precision: str, prompt: int, **settings: Any) -> Iterator[None]:
    """Train on one prompt with eight answers of four tokens."""
    base = load_language_model(model, precision)
    sizes = {"batch_size": 8, "group_size": 8, "max_new_tokens": 4}
    return ours.stepping(GRPO(base, prompts_of(prompt, 1), reward, kl_coef=0.04, lr=1e-5, **sizes, **settings))


def sampling(precision: str, lengths: Sequence[int], copies: int, n_tokens: int) -> Iterator[None]:
    model = load_language_model(DISTILGPT2, precision)
    prompts = token_rows(list(lengths)) * copies
    return repeating(lambda: sample(model, prompts, max_new_tokens=n_tokens))


def chat_sampling() -> Iterator[None]:
    model = load_language_model(CHAT_MODEL, "auto")
    prompts = prompt_tokens(model, [row["prompt"] for row in conversations()[:8]])
    return repeating(lambda: sample(model, prompts, max_new_tokens=4))


class Chatter:
    """An environment that says 30 words, and then 10 more after each turn."""

    def reset(self, seed: int) -> str:
        self.generator = random.Random(seed)
        return text_of(30, self.generator)

    def step(self, action: str) -> tuple[str, float, bool]:
        return text_of(10, self.generator), 0.0, False


def games() -> Iterator[None]:
    model = load_language_model(DISTILGPT2, "fp32")
    rows = [{"seed": seed} for seed in range(4)]
    return repeating(lambda: rollout(model, rows, environment=Chatter, max_turns=6, max_new_tokens=2, seed=0))


def frozen_ilql(**settings: Any) -> Iterator[None]:
    base = load_language_model(DISTILGPT2, "auto")
    rows = token_rows([24] * 16)
    episodes = build_episodes([row[:4] for row in rows], [row[4:] for row in rows], base.eos_id)
    episodes = episodes.with_scores(torch.linspace(-1, 1, len(rows)))
    return ours.stepping(ILQL(base, episodes, heads="factored", n_layers_unfrozen=0, batch_size=16, **settings))


def lhts_with_lora() -> Iterator[None]:
    base = load_language_model(DISTILGPT2, "auto")
    return ours.stepping(LHTS(base, batch_size=8, context=32, corpus=Corpus(ours.lhts_corpus(300))))


def log_prob_gradient(has_linear_output: bool) -> Iterator[None]:
    """Take the gradient of 1,024 actions' log-probabilities, under a frozen output matrix."""
    model = load_language_model(PYTHIA)
    model.unfreeze(1)
    model.has_linear_output = has_linear_output
    episodes = build_episodes(token_rows([4] * 16), token_rows([64] * 16), model.eos_id)
    return repeating(lambda: model.log_probs(episodes).sum().backward())


def nothing(*_: Any, **__: Any) -> nullcontext:
    return nullcontext()


def one_call(places, is_new):
    return [AttentionCall(places, places, None)], torch.arange(places.numel()).view_as(places)[is_new]


def unpacked_prompts(model, tokens, mask, cache):
    return model.hidden(tokens, mask, cache)[:, -1]


def plain_forward(layer, inputs):
    return type(layer).forward(layer, inputs)


def plain_log_probs(model, states, previous, actions):
    return -F.cross_entropy(model.logits(states, previous), actions, reduction="none")


@torch.no_grad()
def fresh_states(cache, batch):
    return cache.model.states(batch)


@dataclass
class Shortcut:
    workload: Workload
    off: Patches
    both: Patches = field(default_factory=dict)  # on both sides
    acts_on_loading: bool = False  # if so, each side loads a model of its own


CORE, FAST = "course_lib.core.", "course_lib.core.fast."
SWITCHED_OFF = SimpleNamespace(is_on=lambda: False)  # in place of one module's `fast`
MKL = {FAST + "products.PREFERS_ONEDNN": False}  # as on a processor that oneDNN does not serve
SMALL_PPO = partial(ours.ppo, PYTHIA, "fp32", batch=4, response=4, epochs=1)

TIME = {
    "packing": Shortcut(partial(grpo, DISTILGPT2, "auto", 60), {CORE + "models.can_pack": lambda *_: False}),
    "prompt_attention": Shortcut(partial(grpo, DISTILGPT2, "fp32", 256), {FAST + "packing._attention_calls": one_call}),
    "packed_prompts": Shortcut(chat_sampling, {CORE + "readers.read_prompts": unpacked_prompts}),
    "shared_blocks": Shortcut(
        partial(grpo, CHAT_MODEL, "auto", 60, top_blocks=6), {"course_lib.runtime.loop.sharing_blocks": nothing}
    ),
    "sampled_log_probs": Shortcut(SMALL_PPO, {CORE + "rollouts.fast": SWITCHED_OFF}),
    "kept_caches": Shortcut(games, {CORE + "readers.can_keep": lambda _: False}),
    "roomy_cache": Shortcut(
        partial(sampling, "fp32", [160], 32, 32),
        {CORE + "readers.key_value_cache": lambda config: DynamicCache(config=config)},
    ),
    "frozen_states": Shortcut(frozen_ilql, {FAST + "caches.FrozenStates.__call__": fresh_states}),
    "scored_states": Shortcut(lhts_with_lora, {FAST + "caches.ScoredStates.__call__": fresh_states}),
    "taken_and_total": Shortcut(partial(frozen_ilql, cql_scale=0.1), {FAST + "gradients.fast": SWITCHED_OFF}),
    "cloning_and_kl": Shortcut(lhts_with_lora, {FAST + "gradients.fast": SWITCHED_OFF}),
    "computed_once": Shortcut(
        partial(ours.steered, DISTILGPT2, ["The film was"] * 8, 4, None), {FAST + "repeats.fast": SWITCHED_OFF}
    ),
    "joined_trunk": Shortcut(partial(ours.long_sampling, 32, "fp32"), {CORE + "models.can_join": lambda *_: False}),
    "few_rows": Shortcut(
        partial(sampling, "fp32", [2] * 8, 1, 6), {FAST + "products.FEW": 0, FAST + "products.FEW_TRANSPOSED": 0}, MKL
    ),
    "fused_lora": Shortcut(SMALL_PPO, {FAST + "patches.fused_lora": plain_forward}, acts_on_loading=True),
    "gelu": Shortcut(
        partial(ours.ppo, DISTILGPT2, "auto", batch=4, response=4, epochs=1),
        {"torch.nn.GELU.forward": NewGELUActivation.forward},
    ),
}
if has_native_bf16(best_device()):
    TIME["rounding_once"] = Shortcut(partial(sampling, "bf16", [2] * 8, 1, 8), {CORE + "models.rounding_once": nothing})
    TIME["bf16_attention"] = Shortcut(partial(grpo, DISTILGPT2, "bf16", 128), {FAST + "attention.SHORT": 0})
if PREFERS_ONEDNN:
    TIME["onednn"] = Shortcut(SMALL_PPO, MKL)
MEMORY = {
    "frozen_log_probs": Shortcut(partial(log_prob_gradient, True), {CORE + "models.frozen_log_probs": plain_log_probs}),
    "recomputed_log_probs": Shortcut(
        partial(log_prob_gradient, False), {CORE + "models.recomputed_log_probs": plain_log_probs}
    ),
    "small_caches": Shortcut(partial(sampling, "auto", [128] * 4, 64, 4), {CORE + "sampler.MAX_CACHE_NUMBERS": 2**50}),
    "trim_heap": Shortcut(
        partial(sampling, "auto", range(8, 72, 2), 32, 8), {CORE + "sampler.trim_heap": lambda: None}
    ),
}


def patched(patches: Patches) -> ExitStack:
    stack = ExitStack()
    for target, replacement in patches.items():
        stack.enter_context(patch(target, replacement))
    return stack


def started(workload: Workload, patches: Patches) -> Iterator[Any]:
    """Return the workload's rounds, after its set-up and one round to warm up."""
    with patched(patches):
        rounds = workload()
        next(rounds)
        next(rounds)
    return rounds


def seconds_of(rounds: Iterator[Any], patches: Patches) -> float:
    with patched(patches):
        began = time.perf_counter()
        next(rounds)
        return time.perf_counter() - began


def time_pairs(shortcut: Shortcut, seconds: float) -> list[tuple[float, float]]:
    """Return the seconds of rounds (on, off): at least three pairs, and more while time is left."""
    on, off = shortcut.both, shortcut.both | shortcut.off
    rounds_on = started(shortcut.workload, on)
    rounds_off = started(shortcut.workload, off) if shortcut.acts_on_loading else rounds_on
    pairs = []
    while len(pairs) < 3 or sum(map(sum, pairs)) < seconds:
        pairs.append((seconds_of(rounds_on, on), seconds_of(rounds_off, off)))
    return pairs


def peak_gigabytes(name: str, is_on: bool) -> float:
    """Return this process's peak memory during one round."""
    shortcut = MEMORY[name]
    with patched({} if is_on else shortcut.off):
        rounds = shortcut.workload()
        next(rounds)
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading
        next(rounds)
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def memory_pair(name: str) -> tuple[float, float]:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return pool.apply(peak_gigabytes, (name, True)), pool.apply(peak_gigabytes, (name, False))


def line(name: str, pairs: list[tuple[float, float]], unit: str) -> str:
    savings = [1 - on / off for on, off in pairs]
    on, off = (statistics.median(side) for side in zip(*pairs, strict=True))
    spread = f" ({min(savings):.0%} to {max(savings):.0%}, {len(pairs)} pairs)" if len(pairs) > 1 else ""
    return f"| `{name}` | {on:.2f} {unit} | {off:.2f} {unit} | {statistics.median(savings):.0%}{spread} |"


if __name__ == "__main__":
    names = [*TIME, *MEMORY]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SHORTCUT", help=f"of {', '.join(names)}; none means all")
    parser.add_argument("--seconds", type=float, default=6, help="to spend on the rounds of each shortcut")
    arguments = parser.parse_args()
    unknown = set(arguments.names) - set(names)
    if unknown:
        parser.error(f"unknown shortcut: {', '.join(unknown)}")
    print("| Shortcut | On | Off | Saves |\n|---|---|---|---|")
    for name in arguments.names or names:
        if name in TIME:
            print(line(name, time_pairs(TIME[name], arguments.seconds), "s"), flush=True)
        else:
            print(line(name, [memory_pair(name)], "GB"), flush=True)
