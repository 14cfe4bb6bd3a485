"""A few seeded steps of each method, through the calls of release 9ff62da. Change neither this nor `steps.json`.

That file was made by `python steps.py steps.json`, with that release installed.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from course_lib.methods.ilql.config import ILQLConfig
from course_lib.methods.ilql.training import fit_ilql
from course_lib.methods.lhts.config import LHTSConfig
from course_lib.methods.lhts.training import fit_lhts
from course_lib.methods.ppo.config import PPOConfig
from course_lib.methods.ppo.training import fit_ppo
from course_lib.methods.preferences.pairs import Pairs
from course_lib.methods.preferences.training import RewardConfig, fit_reward_model
from course_lib.tasks.walks.ppo import start_prompts
from safetensors.torch import load_file

from course_lib.methods.cloning import CloningConfig, fit_cloning
from course_lib.methods.dpo import DPOConfig, fit_dpo
from course_lib.methods.grpo import GRPOConfig, fit_grpo
from course_lib.runtime.run import Run
from course_lib.tasks.walks.graph import random_graph
from course_lib.tasks.walks.language import TransformerConfig, walk_transformer

SMALL = {"steps": 4, "batch_size": 8, "microbatch_size": 3, "lr": 3e-3, "weight_decay": 0.1, "keep_every": 1}
NOISY = {"tuning": "lora", "lora.dropout": 0.2}
PPO = {"minibatch_size": 4, "epochs": 2, "response_length": (5, 9)}
CASES = {
    "cloning": (CloningConfig, {"short_first": 0.5, "sort_batches": 2}),
    "cloning with dropout": (CloningConfig, NOISY),
    "ilql": (ILQLConfig, {"alpha": 0.5, "sync_every": 2}),
    "ilql frozen": (ILQLConfig, {"heads": "factored", "n_layers_unfrozen": 0, "rank": 4}),
    "ppo": (PPOConfig, PPO | {"tuning": "full", "target_kl": 2e-4, "missing_eos_penalty": 1}),
    "ppo with a value adapter": (PPOConfig, PPO | {"value": "adapter", "kl_control": "adaptive", "kl_horizon": 20}),
    "ppo with a reward model": (PPOConfig, PPO | {"value": "adapter", "reward_baseline": 0.5}),
    "grpo": (GRPOConfig, {"group_size": 4, "minibatch_size": 4, "epochs": 2, "max_new_tokens": 9}),
    "dpo": (DPOConfig, NOISY),
    "lhts": (LHTSConfig, {"context": 10, "temperature": 0.7}),
    "lhts in full": (LHTSConfig, {"context": 10, "temperature": 0.7, "tuning": "full", "sample_from": "model"}),
    "reward": (RewardConfig, {"lora.dropout": 0.2}),
}


def brevity(texts):
    return [-len(text) / 3 for text in texts]


def update_of(case):
    """How the weights moved from the first step to the last."""
    graph, (kind, settings) = random_graph(0), CASES[case]
    model, config = walk_transformer(graph, TransformerConfig(n_layers=2, width=16)), kind().updated(SMALL | settings)
    walks, prompts, reward = graph.random_walks(24), start_prompts(graph), brevity
    pairs, options = Pairs(walks[:12], walks[12:]), {"stage": "stage", "seed": 3}
    if "reward model" in case:
        reward = fit_reward_model(model, pairs, RewardConfig().updated(SMALL))
    with tempfile.TemporaryDirectory() as folder:
        run = Run("steps", {}, folder)
        {
            "cloning": lambda: fit_cloning(model, walks, config, run, **options),
            "ilql": lambda: fit_ilql(model, walks, config, run, **options),
            "ppo": lambda: fit_ppo(model, prompts, reward, config, run, **options),
            "grpo": lambda: fit_grpo(model, prompts, reward, config, run, **options),
            "dpo": lambda: fit_dpo(model, pairs, config, run, **options),
            "lhts": lambda: fit_lhts(model, config, run, prompts=prompts, **options),
            "reward": lambda: fit_reward_model(model, pairs, config, run, **options),
        }[case.split()[0]]()
        first, *_, last = map(load_file, sorted(Path(folder).glob("checkpoints/stage/*/weights.safetensors")))
    # Adam blows up the rounding errors of a key's bias. Tensors are known by their norms, since their names may change.
    moves = [last[name] - first[name] for name in last if "c_attn.bias" not in name]
    return sorted(float(move.norm()) for move in moves), sum(float(move.flatten()[::3].sum()) for move in moves)


if __name__ == "__main__":
    torch.set_num_threads(1)
    lines = [f"{json.dumps(case)}: {json.dumps(update_of(case))}" for case in CASES]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
