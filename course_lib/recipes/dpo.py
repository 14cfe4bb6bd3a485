"""`train_dpo`: tune a model straight on comparisons, with no reward model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from course_lib.core.episodes import Episodes, build_episodes, shorten
from course_lib.core.models import LanguageModel
from course_lib.methods.dpo import DPOConfig, fit_dpo
from course_lib.methods.policy import Sampling, TextPolicy
from course_lib.methods.preferences.pairs import Pairs
from course_lib.recipes import common
from course_lib.recipes.calls import Call
from course_lib.recipes.comparisons import Comparison, read_comparisons
from course_lib.runtime.config import Count


@dataclass(frozen=True)
class DPORecipe(common.Recipe):
    max_tokens: Count = 256  # of a prompt and a response together
    dpo: DPOConfig = DPOConfig(batch_size=16, microbatch_size=4, sort_batches=8, lr=3e-4)
    sampling: Sampling = Sampling(max_new_tokens=48)

    def sized_for(self, n_rows: int) -> dict[str, Any]:
        return super().sized_for(n_rows) | {"steps": common.steps_for(n_rows, self.dpo.batch_size, 1, 30, 5000)}


def train_dpo(
    model: str | Path,
    data: Any,
    *,
    output_dir: str | Path | None = None,
    prompt: str | None = None,
    chosen: str = "chosen",
    rejected: str = "rejected",
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> TextPolicy:
    """`model` with a LoRA adapter that prefers the chosen responses. A tenth of the data is held out, for its accuracy.

    `data` has the columns `chosen` and `rejected`, and perhaps a prompt. `settings` change any field of `DPORecipe`.
    """
    call = Call("train_dpo", DPORecipe(), settings, model, data, encoding, output_dir, num_processes, resume)
    training, held_out, report = read_comparisons(call.data, prompt, chosen, rejected, call.recipe.seed)

    with call.opened(len(training)) as run:
        recipe, base = call.recipe, call.load_model()
        limit = max(2, min(recipe.max_tokens, base.context))
        pairs, n_cut = pairs_of(base, training, limit)
        report |= {
            "pairs to train on": len(pairs),
            "pairs held out": len(held_out),
            f"pairs cut at {limit} tokens": n_cut,
            "pairs of equal tokens, which teach nothing": len(pairs) - len(pairs.distinct() or ()),
        }
        common.announce(report)
        watched = pairs_of(base, held_out, limit)[0] if held_out else None
        policy = fit_dpo(base, pairs, recipe.dpo, run, seed=recipe.seed, sampling=recipe.sampling, held_out=watched)
        return call.finish(policy, "dpo", report)


def pairs_of(model: LanguageModel, rows: list[Comparison], limit: int) -> tuple[Pairs, int]:
    """And how many were cut. What two responses begin with alike cancels in the loss, so it is made part of the prompt.

    Both keep the very same prompt, even when it has to be shortened.
    """
    texts = [model.encode_prompts([row.prompt for row in rows])]
    texts += [model.encode([getattr(row, side) for row in rows]) for side in ("chosen", "rejected")]
    prompts, responses, n_cut = [], [], 0
    for prompt, *pair in zip(*texts, strict=True):
        better, worse = ([*tokens, model.eos_id] for tokens in pair)
        alike = next((at for at, (a, b) in enumerate(zip(better, worse, strict=False)) if a != b), 0)
        prompt, longer = [*prompt, *better[:alike]], max(len(better), len(worse)) - alike
        n_cut += len(prompt) + longer > limit
        prompts.append(shorten(prompt, max(limit - longer, limit // 2)))
        responses.append((better[alike:], worse[alike:]))

    def side(which: int) -> Episodes:
        return build_episodes(prompts, [pair[which] for pair in responses], model.eos_id, limit)

    return Pairs(side(0), side(1)), n_cut
