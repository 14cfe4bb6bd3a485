"""What PPO and GRPO share: both learn from the policy's own scored samples."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxtyping import Int
from torch import Tensor

from course_lib.core.episodes import Episodes, Tokens, build_episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.sampler import Choices, Step
from course_lib.methods.policy import N_SAMPLES, TextPolicy, continuations, prompt_texts
from course_lib.methods.rewards import Reward, score
from course_lib.runtime.config import Count, TrainingConfig, parse
from course_lib.runtime.learner import shuffled_rows


def fitting_sizes(config: TrainingConfig, given: Mapping[str, Any], least: Mapping[str, int]) -> dict[str, int]:
    """The sizes that are named in `least` must divide the batch. Those not `given` move to the nearest that fit."""
    values = {name: given.get(name, getattr(config, name)) for name in ("batch_size", *least)}
    sizes = {name: size for name, value in values.items() if (size := parse(value, Count | None, name))}
    batch = sizes.pop("batch_size", config.batch_size)
    if "batch_size" not in given:
        unit = math.lcm(*(size for name, size in sizes.items() if name in given or name == "group_size"))
        batch = unit * max(1, round(batch / unit))
    for name, size in sizes.items():
        divisors = [n for n in range(least[name], batch + 1) if batch % n == 0]
        sizes[name] = min(divisors, key=lambda n: abs(math.log(n / size)), default=size)
    return sizes | {"batch_size": batch}


def idle_online(has_adapter: bool) -> dict[str, str]:
    unused = {
        "sort_batches": "each batch is sampled anew",
        "lora.dropout": "it would spoil the ratio",
    }
    return unused | ({} if has_adapter else {"lora": "tuning is 'full'"})


def encoded_prompts(
    model: LanguageModel, texts: Sequence[str], most: int, setting: str
) -> tuple[list[list[int]], Episodes]:
    """And the longest episode that they could lead to, with `most` new tokens, as that `setting` allows."""
    prompts = [prompt or [model.eos_id] for prompt in model.encode_prompts(texts)]
    if not prompts:
        raise WorkbookError("Training needs at least one prompt.")
    longest = max(prompts, key=len)
    opening = model.decode([longest[:40]])[0][:40]
    model.check_length(len(longest), most, f"The prompt that begins {opening!r}", f"Shorten it, lower {setting}")
    return prompts, build_episodes([longest], [[model.eos_id] * most], model.eos_id)


def note_log_prob(step: Step, choices: Choices, taken: Int[Tensor, "rows"]) -> dict[str, Tensor]:
    return {"log_prob": step.logits.gather(1, taken[:, None])[:, 0] - step.logits.logsumexp(1)}


def minibatches(episodes: Episodes, size: int | None, epochs: int, seed: int) -> Iterator[Episodes]:
    """One for each update. A `size` of None is the whole batch."""
    size = size or len(episodes)
    for update in range(1, epochs * len(episodes) // size + 1):
        yield episodes[shuffled_rows(len(episodes), size, update, seed)]


def describe(episodes: Episodes) -> dict[str, float]:
    """The health of a batch, as it was sampled."""
    notes = episodes.notes
    health = {
        "reward": episodes.returns.mean(),
        "kl": (notes["log_prob"] - notes["reference_log_prob"]).sum(1).mean(),
        "entropy": -episodes.at_actions(notes["log_prob"]).mean(),
        "length": episodes.action_mask.sum(1).float().mean(),
        "ended_share": episodes.ended.float().mean(),
    }
    return {name: float(value) for name, value in health.items()}


def scored_table(policy: TextPolicy, prompts: Sequence[Tokens], reward: Reward) -> dict[str, list[Any]]:
    model, episodes = policy.model, policy.continued(prompts[:N_SAMPLES])
    texts: dict[str, list[Any]] = {"prompt": prompt_texts(model, episodes), "response": continuations(model, episodes)}
    return texts | {"score": score(reward, model, episodes).tolist()}
