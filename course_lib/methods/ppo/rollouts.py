"""The first half of a PPO step: sampling episodes, and noting what each model makes of them."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from course_lib.core.episodes import Episodes, build_episodes, per_action
from course_lib.core.heads import ScalarHead
from course_lib.core.models import LanguageModel
from course_lib.core.sampler import Choices, Step, sample
from course_lib.methods.adapters import add_adapter, copy_adapter, trainable_copy
from course_lib.methods.online import note_log_prob
from course_lib.methods.ppo.config import PPOConfig
from course_lib.methods.preferences.model import RewardModel
from course_lib.methods.rewards import Reward, score


class ActorCritic(nn.Module):
    """The policy and its value function. With LoRA, they and the reference all share the base's weights."""

    def __init__(self, base: LanguageModel, reward: Reward, config: PPOConfig) -> None:
        super().__init__()
        self.policy = trainable_copy(base, config.tuning, config.lora)
        self.value_head = ScalarHead(base.embeddings.shape[1]).to(base.device)
        self.value_trunk = None
        # A reward model knows what a finished text is worth, which is a good start on what an unfinished one is.
        self.starts_from_reward = config.value == "adapter" and isinstance(reward, RewardModel)
        if config.value == "adapter" and isinstance(reward, RewardModel):
            self.value_trunk = copy_adapter(base, reward.model)
            self.value_head.load_state_dict(reward.head.state_dict())
        elif config.value == "adapter":
            self.value_trunk = add_adapter(base, config.lora)

    def forward(self, episodes: Episodes) -> tuple[Float[Tensor, "actions"], Float[Tensor, "actions"]]:
        """log π of each action, and V of the state before it."""
        states = self.policy.states(episodes)
        values = self.value_head(states if self.value_trunk is None else self.value_trunk.states(episodes))
        return self.policy.log_probs(episodes, states), values


@torch.no_grad()
def roll_out(
    actor: ActorCritic,
    reference: LanguageModel,
    reward: Reward,
    prompts: Sequence[list[int]],
    config: PPOConfig,
    seed: tuple[int, int],
) -> Episodes:
    """Scored episodes, with `log_prob`, `reference_log_prob` and `value` in their notes.

    The processes share each part of the work, and all get the whole, which does not depend on how many they are.
    """
    policy = actor.policy
    limits = np.random.default_rng([*seed, 2]).integers(*config.response_length, len(prompts), endpoint=True)
    trusts_sampler = policy.is_exact and actor.value_trunk is None  # or else the first ratio would not be 1

    def observe(step: Step, choices: Choices, taken: Int[Tensor, "rows"]) -> dict[str, Tensor]:
        return note_log_prob(step, choices, taken) | {"value": actor.value_head(step.hidden)} if trusts_sampler else {}

    # No temperature and no top-k: the ratio and the KL are only right for samples of the policy itself.
    sampled = sample(policy, prompts, max_new_tokens=int(limits.max()), seed=seed, observe=observe)
    responses = [response[:limit] for response, limit in zip(sampled.responses, limits, strict=True)]
    episodes = build_episodes(prompts, responses, policy.eos_id, stop_ids=policy.stop_ids)

    size, mask = config.microbatch_size or config.minibatch_size, episodes.action_mask
    if trusts_sampler:
        notes = {name: note[:, : mask.shape[1]] * mask for name, note in sampled.notes.items()}
    else:
        both = per_action(lambda batch: torch.stack(actor(batch.to(policy.device)), dim=1), episodes, size)
        notes = {"log_prob": both[..., 0], "value": both[..., 1]}
    notes["reference_log_prob"] = reference.all_log_probs(episodes, size)
    return episodes.with_scores(score(reward, policy, episodes)).with_notes(**notes)
