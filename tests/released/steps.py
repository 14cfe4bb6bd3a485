"""A few seeded steps of each method. `steps.json` holds what earlier releases made of them: never change an entry.

To record new cases, run `python steps.py steps.json` with a release installed. The settings are spelled out, so that
no case rests on a default.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from course_lib.core.episodes import Pairs
from course_lib.methods.cloning import Cloning
from course_lib.methods.dpo import DPO
from course_lib.methods.grpo import GRPO
from course_lib.methods.ilql import ILQL
from course_lib.methods.lhts import LHTS
from course_lib.methods.ppo import PPO
from course_lib.methods.reward_model import BradleyTerry
from course_lib.runtime.run import Run
from course_lib.tasks.small_models import TransformerConfig, small_transformer
from course_lib.tasks.walks.frontier import start_prompts
from course_lib.tasks.walks.graph import random_graph
from course_lib.tasks.walks.language import walk_transformer

SMALL = {"steps": 4, "batch_size": 8, "microbatch_size": 3, "sort_batches": 1, "keep_every": 1}
SMALL |= {"lr": 3e-3, "weight_decay": 0.1, "schedule": "cosine"}

ADAPTER = {"lora.rank": 8, "lora.alpha": 32, "lora.layers": "all"}
LORA = ADAPTER | {"tuning": "lora"}
DROPOUT = {"lora.dropout": 0.2}

FOR_ILQL = {"tau": 0.7, "td_lambda": 0, "cql_scale": 0.1, "alpha": 0.1, "trunk_lr": None}
DENSE = FOR_ILQL | {"heads": "dense", "n_layers_unfrozen": None}
FROZEN = FOR_ILQL | {"heads": "factored", "n_layers_unfrozen": 0, "rank": 4}

FOR_PPO = LORA | {"minibatch_size": 4, "epochs": 2, "response_length": (5, 9), "head_lr": 1e-3}
FOR_PPO |= {"kl_coef": 0.2, "kl_control": "fixed", "kl_goal": 6, "value": "head"}

FOR_GRPO = LORA | {"group_size": 4, "minibatch_size": 4, "epochs": 2, "max_new_tokens": 9}
FOR_GRPO |= {"kl_coef": 0.04, "loss_type": "dapo", "kl_estimator": "weighted_k3"}
ONE_UPDATE = FOR_GRPO | {"minibatch_size": None, "epochs": 1}
TIGHT_CLIPS = FOR_GRPO | {"clip": 0.002, "clip_high": 0.003}  # so that so few updates reach them

FOR_LHTS = LORA | {"start": "base", "context": 10, "temperature": 0.7, "horizon": 8, "kl_weight": 0.05}

CASES = {
    "cloning": {"tuning": "full", "short_first": 0.5, "sort_batches": 2},
    "cloning with dropout": LORA | DROPOUT,
    "cloning of the top block": LORA | {"top_blocks": 1},
    "ilql": DENSE | {"alpha": 0.5, "sync_every": 2},
    "ilql frozen": FROZEN,
    "ilql with lambda returns": FROZEN | {"td_lambda": 0.8, "gamma": 0.9, "cql_scale": 0},
    "ppo": FOR_PPO | {"tuning": "full", "target_kl": 2e-4, "missing_eos_penalty": 1},
    "ppo with a value adapter": FOR_PPO | {"value": "adapter", "kl_control": "adaptive", "kl_horizon": 20},
    "ppo with a reward model": FOR_PPO | {"value": "adapter", "reward_baseline": 0.5},
    "ppo with a rising kl_coef": FOR_PPO | {"kl_control": "rising", "kl_goal": 0.002, "lr": 2e-2},
    "ppo of the top block": FOR_PPO | {"top_blocks": 1},
    "ppo in an environment": FOR_PPO | {"response_length": (2, 2), "max_turns": 3},
    "grpo": FOR_GRPO,
    **{
        f"grpo with the {name} loss": TIGHT_CLIPS | {"loss_type": name}
        for name in ("grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo")
    },
    "grpo on policy": ONE_UPDATE,
    "grpo on policy with no kl": ONE_UPDATE | {"kl_coef": 0},
    "grpo with filters": FOR_GRPO | {"drop_tied": True, "mask_truncated": True},
    "grpo of the top block": FOR_GRPO | {"top_blocks": 1},
    "grpo in an environment": FOR_GRPO | {"max_new_tokens": 2, "max_turns": 3},
    "dpo": LORA | DROPOUT | {"kl_coef": 0.1},
    "dpo of the top block": LORA | {"kl_coef": 0.1, "top_blocks": 1},
    "lhts": FOR_LHTS,
    "lhts in full": FOR_LHTS | {"tuning": "full", "sample_from": "model"},
    "reward": ADAPTER | DROPOUT,
}


def brevity(texts):
    return [-len(text) / 3 for text in texts]


class Countdown:
    """Pays for the digit 1 on each of `turns` turns."""

    def reset(self, turns):
        self.left = turns
        return str(self.left)

    def step(self, action):
        self.left -= 1
        return str(self.left), action.count("1") - len(action) / 10, self.left == 0


def learner_of(case):
    graph = random_graph(0)
    shape = TransformerConfig(n_layers=2, width=16)
    model = walk_transformer(graph, shape)
    walks, prompts = graph.random_walks(24), start_prompts(graph)
    pairs = Pairs(walks[:12], walks[12:])
    settings = SMALL | CASES[case] | {"seed": 3}

    reward = brevity
    if "reward model" in case:
        reward = BradleyTerry(model, pairs, **SMALL | ADAPTER).fit()
    if "environment" in case:
        model = small_transformer(["end", "User:", "Assistant:", "0", "1", "2", "3"], 64, shape)
        prompts = [{"turns": 2}, {"turns": 3}]
        reward = None
        settings["environment"] = Countdown
    return {
        "cloning": lambda: Cloning(model, walks, **settings),
        "ilql": lambda: ILQL(model, walks, **settings),
        "ppo": lambda: PPO(model, prompts, reward, **settings),
        "grpo": lambda: GRPO(model, prompts, reward, **settings),
        "dpo": lambda: DPO(model, pairs, **settings),
        "lhts": lambda: LHTS(model, prompts=prompts, **settings),
        "reward": lambda: BradleyTerry(model, pairs, **settings),
    }[case.split()[0]]()


def update_of(case):
    """Return how far each tensor moved from the first step to the last, and a signed sum of those moves."""
    with tempfile.TemporaryDirectory() as folder:
        learner_of(case).fit(Run("steps", {}, folder), "stage")
        first, *_, last = map(load_file, sorted(Path(folder).glob("checkpoints/stage/*/weights.safetensors")))
    # Adam blows up the rounding errors of a key's bias. Tensors are known by their norms, since their names may change.
    moves = [last[name] - first[name] for name in last if "c_attn.bias" not in name]
    return sorted(float(move.norm()) for move in moves), sum(float(move.flatten()[::3].sum()) for move in moves)


if __name__ == "__main__":
    torch.set_num_threads(1)
    path = Path(sys.argv[1])
    recorded = json.loads(path.read_text())
    recorded |= {case: update_of(case) for case in CASES if case not in recorded}
    lines = [f"{json.dumps(case)}: {json.dumps(update)}" for case, update in recorded.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
