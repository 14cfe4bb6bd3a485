"""Examples of input and output text as episodes, and a model's loss on those that were held out."""

import math
from collections.abc import Sequence

import torch

from course_lib.core.episodes import Episodes, build_episodes
from course_lib.core.models import LanguageModel
from course_lib.data.examples import Example


def example_episodes(model: LanguageModel, examples: Sequence[Example]) -> Episodes:
    """The input is the prompt; the output, and EOS, are the actions. One that is too long is refused, never cut."""
    prompts = model.encode_prompts([example.input for example in examples])
    responses = [[*tokens, model.eos_id] for tokens in model.encode([example.output for example in examples])]
    for example, prompt, response in zip(examples, prompts, responses, strict=True):
        model.check_length(len(prompt), len(response), example.where)
    return build_episodes(prompts, responses, model.eos_id)


@torch.no_grad()
def held_out_loss(model: LanguageModel, episodes: Episodes, batch_size: int = 16) -> dict[str, float]:
    """Nats a token. Every token counts alike, however long its episode, and padding not at all."""
    log_probs = model.all_log_probs(episodes, batch_size)
    loss = -float(log_probs.sum()) / episodes.n_actions
    return {"eval_loss": loss, "perplexity": math.exp(min(loss, 700))}
