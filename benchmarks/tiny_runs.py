"""Every method on the walks, small enough to train in a second. The kill benchmark and the tests of scale use these."""

import random

from torch import Tensor

from course_lib.methods.cloning import CloningConfig, fit_cloning
from course_lib.methods.dpo import DPOConfig, fit_dpo
from course_lib.methods.grpo import GRPOConfig, fit_grpo
from course_lib.methods.ilql.config import ILQLConfig
from course_lib.methods.ilql.training import fit_ilql
from course_lib.methods.lhts.config import LHTSConfig
from course_lib.methods.lhts.training import fit_lhts
from course_lib.methods.ppo.config import PPOConfig
from course_lib.methods.ppo.training import fit_ppo
from course_lib.methods.preferences.pairs import Pairs
from course_lib.methods.preferences.training import RewardConfig, fit_reward_model
from course_lib.runtime.checkpoints import WEIGHTS, Checkpoints, read_weights
from course_lib.runtime.run import Run
from course_lib.tasks.walks.graph import random_graph
from course_lib.tasks.walks.language import TransformerConfig, walk_transformer
from course_lib.tasks.walks.ppo import start_prompts

CONFIGS = {
    "cloning": CloningConfig(),
    "ilql": ILQLConfig(alpha=0.5),
    "ppo": PPOConfig(epochs=2, response_length=(9, 9), kl_control="adaptive", kl_horizon=20, value="adapter"),
    "lhts": LHTSConfig(context=10, temperature=0.7),
    "reward": RewardConfig(),
    "dpo": DPOConfig(),
    "grpo": GRPOConfig(batch_size=5, group_size=5, epochs=2, max_new_tokens=9),
}
# Five walks of uneven length, two at a time: on two processes, one makes a pass more than the other has rows for.
SMALL = {"steps": 4, "batch_size": 5, "microbatch_size": 2, "lr": 3e-3, "log_every": 1, "weight_decay": 0.1}


def train(method: str, run: Run, is_noisy: bool = False, **changes: object) -> dict[str, Tensor]:
    """The weights of the last checkpoint. `is_noisy` adds dropout and a random reward, where the method has them."""
    graph, config = random_graph(0), CONFIGS[method].updated(SMALL | changes)
    model, walks = walk_transformer(graph, TransformerConfig(n_layers=2, width=16)), graph.random_walks(24)
    if is_noisy and hasattr(config, "lora"):
        config = config.updated({"lora.dropout": 0.2} | ({"tuning": "lora"} if hasattr(config, "tuning") else {}))

    def reward(texts: list[str]) -> list[float]:
        return [value + is_noisy * random.random() for value in graph.returns_of(texts).tolist()]

    pairs, prompts = Pairs(walks[:12], walks[12:]), start_prompts(graph)
    {
        "cloning": lambda: fit_cloning(model, walks, config, run),
        "ilql": lambda: fit_ilql(model, walks, config, run),
        "ppo": lambda: fit_ppo(model, prompts, reward, config, run),
        "lhts": lambda: fit_lhts(model, config, run, prompts=prompts),
        "reward": lambda: fit_reward_model(model, pairs, config, run, held_out=pairs[:5]),
        "dpo": lambda: fit_dpo(model, pairs, config, run, held_out=pairs[:5]),
        "grpo": lambda: fit_grpo(model, prompts, reward, config, run),
    }[method]()
    return read_weights(Checkpoints(run.directory / "checkpoints" / method).path(config.steps) / WEIGHTS)
