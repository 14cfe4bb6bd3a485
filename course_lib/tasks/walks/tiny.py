"""Every method on the walks, small enough to train in a second: for checking an installation, and for tests."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core.episodes import Pairs
from course_lib.core.models import LanguageModel
from course_lib.methods.cloning import Cloning, CloningConfig
from course_lib.methods.dpo import DPO, DPOConfig
from course_lib.methods.grpo import GRPO, GRPOConfig
from course_lib.methods.ilql import ILQL, ILQLConfig
from course_lib.methods.learner import Learner
from course_lib.methods.lhts import LHTS, LHTSConfig
from course_lib.methods.ppo import PPO, PPOConfig
from course_lib.methods.reward_model import BradleyTerry, RewardConfig
from course_lib.policies.steering import Steering
from course_lib.policies.text_policy import Sampling, TextPolicy
from course_lib.runtime.checkpoints import WEIGHTS, Checkpoints, read_weights
from course_lib.runtime.run import Run
from course_lib.tasks.small_models import DENSE_ILQL, WHOLE_BATCHES
from course_lib.tasks.walks.frontier import start_prompts
from course_lib.tasks.walks.graph import random_graph
from course_lib.tasks.walks.language import TransformerConfig, walk_transformer

GRAPH = random_graph(0)
ONLINE: dict[str, Any] = {"epochs": 2, "minibatch_size": None, "schedule": "cosine"}
CONFIGS: dict[str, Any] = {  # the caller sets the steps, the batch size and the learning rate
    "cloning": CloningConfig(**WHOLE_BATCHES),
    "ilql": ILQLConfig(alpha=0.5, weight_decay=0, log_every=10, tau=0.7, cql_scale=0.1, trunk_lr=None, **DENSE_ILQL),
    "ppo": PPOConfig(
        response_length=(9, 9),
        kl_coef=0.2,
        kl_control="adaptive",
        kl_horizon=20,
        value="adapter",
        head_lr=1e-3,
        **ONLINE,
    ),
    "lhts": LHTSConfig(context=10, temperature=0.7),
    "reward": RewardConfig(**WHOLE_BATCHES),
    "dpo": DPOConfig(**WHOLE_BATCHES),
    "grpo": GRPOConfig(group_size=5, max_new_tokens=9, kl_coef=0.04, **ONLINE),
}


def tiny_model() -> LanguageModel:
    return walk_transformer(GRAPH, TransformerConfig(n_layers=2, width=16))


def fit_tiny(
    method: str, model: LanguageModel, config: Any, run: Run, reward: Callable[..., Any] = GRAPH.returns_of
) -> None:
    """Train a method, as a stage of its name. The offline ones sample in their evaluation, as a user's would."""
    walks, prompts = GRAPH.random_walks(24), start_prompts(GRAPH)
    pairs = Pairs(walks[:12], walks[12:])

    def sampled(policy: TextPolicy) -> dict[str, float]:
        return {"n_sampled": float(len(policy.sample(prompts[:3], max_new_tokens=2)))}

    learners: dict[str, Callable[[], Learner]] = {
        "cloning": lambda: Cloning(model, walks, config, evaluate=sampled),
        "ilql": lambda: ILQL(model, walks, config, steering=Steering(), evaluate=sampled),
        "ppo": lambda: PPO(model, prompts, reward, config),
        "lhts": lambda: LHTS(model, config, prompts=prompts, evaluate=sampled),
        "reward": lambda: BradleyTerry(model, pairs, config, held_out=pairs[:5]),
        "dpo": lambda: DPO(model, pairs, config, held_out=pairs[:5], sampling=Sampling(9), evaluate=sampled),
        "grpo": lambda: GRPO(model, prompts, reward, config),
    }
    learners[method]().fit(run)


def update_in(checkpoints: Checkpoints) -> Float[Tensor, "weights"]:
    """Return how the weights moved from the first checkpoint to the last."""
    steps = checkpoints.steps()
    first, last = (read_weights(checkpoints.path(step) / WEIGHTS) for step in (steps[0], steps[-1]))
    # The first two are no weights. The true gradient of a key's bias is 0, and there Adam blows rounding errors up.
    names = [name for name in sorted(last) if not any(word in name for word in ("kl_coef", "baselines", "c_attn.bias"))]
    return torch.cat([(last[name] - first[name]).flatten() for name in names])


def agreement(one: Float[Tensor, "weights"], other: Float[Tensor, "weights"]) -> float:
    """Return 1 for equal updates: it is their cosine, lowered by any difference in length."""
    return float(2 * one @ other / (one @ one + other @ other))
