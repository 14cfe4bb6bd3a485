"""`train_lhts`: tune a model toward the whole texts that it finds likely."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from course_lib.core.errors import WorkbookError
from course_lib.data.corpus import Corpus
from course_lib.methods.lhts.config import LHTSConfig
from course_lib.methods.lhts.training import fit_lhts
from course_lib.methods.policy import TextPolicy
from course_lib.recipes import common
from course_lib.recipes.calls import Call


@dataclass(frozen=True)
class LHTSRecipe(common.Recipe):
    lhts: LHTSConfig = LHTSConfig(steps=60, lr=1e-3)


def train_lhts(
    model: str | Path,
    data: Any = None,
    *,
    output_dir: str | Path | None = None,
    text: str = "text",
    prompts: Sequence[str] = ("",),
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> TextPolicy:
    """`model` with a LoRA adapter for the long-horizon `temperature`, by default 0.9.

    It learns from the corpus `data`, or with none from its own continuations of `prompts`. `settings` change any
    field of `LHTSRecipe`.
    """
    call = Call("train_lhts", LHTSRecipe(), settings, model, data, encoding, output_dir, num_processes, resume)
    if isinstance(prompts, str) or not all(isinstance(prompt, str) for prompt in prompts):
        raise WorkbookError('prompts must be a list of strings, such as ["The film was"].')
    if data is None:
        common.refuse_unused("there is no data", text=text != "text")
    corpus = None if data is None else Corpus(call.data, text)
    with call.opened() as run:
        recipe, base = call.recipe, call.load_model()
        if corpus and recipe.lhts.source != "mix" and list(prompts) != [""]:
            warnings.warn("prompts are not trained on, since nothing is sampled. Set source='mix'.", stacklevel=2)
        common.announce(report := {"text": corpus.report if corpus else "the model's own samples"})
        policy = fit_lhts(base, recipe.lhts, run, prompts=list(prompts), corpus=corpus, seed=recipe.seed)
        return call.finish(policy, "lhts", report)
