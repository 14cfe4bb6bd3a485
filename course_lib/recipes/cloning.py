"""`train_bc`: fine-tune a model to imitate texts, responses, or the agent's turns in conversations."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from course_lib.core.errors import WorkbookError, unknown
from course_lib.data.arrays import array_pairs
from course_lib.data.texts import Columns, read_texts
from course_lib.methods.agent import Agent
from course_lib.methods.cloning import CloningConfig, fit_cloning
from course_lib.methods.policy import Sampling, TextPolicy
from course_lib.methods.text_examples import held_out_loss
from course_lib.recipes import common
from course_lib.recipes.calls import Call
from course_lib.runtime.config import Count


@dataclass(frozen=True)
class CloningRecipe(common.TextRecipe):
    max_tokens: Count = 512
    cloning: CloningConfig = CloningConfig(batch_size=16, microbatch_size=8, sort_batches=8, lr=1e-4)
    sampling: Sampling = Sampling(max_new_tokens=48)

    def sized_for(self, n_rows: int) -> dict[str, Any]:
        return super().sized_for(n_rows) | {"steps": common.steps_for(n_rows, self.cloning.batch_size, 2, 30, 5000)}

    def idle(self) -> dict[str, str]:
        return super().idle() | {"drop_unrated": "cloning reads no ratings"}


def train_bc(
    model: str | Path,
    data: Any,
    *,
    output_dir: str | Path | None = None,
    text: str | None = None,
    prompt: str | None = None,
    response: str | None = None,
    messages: str | None = None,
    actions: Sequence[str] | None = None,
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> TextPolicy:
    """`model`, causal or encoder-decoder, fine-tuned on `data`. A twentieth is held out, for `eval_loss`.

    `data` and its columns are as for `train_ilql`, or `.npy` pairs. With `actions`, the list of possible responses,
    the result is an agent that also has `action_probabilities`. `settings` change any field of `CloningRecipe`.
    """
    call = Call("train_bc", CloningRecipe(), settings, model, data, encoding, output_dir, num_processes, resume)
    if array_pairs(data):
        common.refuse_unused("arrays have no columns", text=text, prompt=prompt, response=response, messages=messages)
    texts = read_texts(call.data, Columns(text, prompt, response, messages))
    if actions is not None:
        if isinstance(actions, str) or not all(isinstance(action, str) and action.strip() for action in actions):
            raise WorkbookError('actions must be a list of texts, such as ["yes", "no"].')
        actions = list(actions)
        for row in texts.rows:
            if row[-1].text.strip() not in actions:
                raise unknown("action", row[-1].text.strip()[:60], actions, f" after {row[0].text[-60:]!r}")
            row[-1] = row[-1]._replace(text=row[-1].text.strip())  # as the agent will score it

    with call.opened(len(texts)) as run:
        recipe, base = call.recipe, call.load_model(seq2seq=True)
        if base.is_causal and (recipe.cloning.frozen_encoder_share or recipe.cloning.encoder_lr):
            warnings.warn("frozen_encoder_share and encoder_lr have no effect on a causal model.", stacklevel=2)
        episodes, report = common.episodes_and_report(base, texts, recipe.max_tokens)
        keys = ["".join(turn.text for turn in row[:-1] or row) for row in texts.rows]  # equal prompts stay together
        training, held_out = common.split_rows(keys, 0.05, 256, recipe.seed)
        common.announce(report := report | {"rows held out": len(held_out)})
        evaluate = partial(held_out_loss, episodes=episodes[held_out]) if held_out else None
        tuned = fit_cloning(base, episodes[training], recipe.cloning, run, seed=recipe.seed, evaluate=evaluate)
        policy = TextPolicy(tuned, recipe.sampling) if actions is None else Agent(tuned, actions, recipe.sampling)
        return call.finish(policy, "cloning", report)
