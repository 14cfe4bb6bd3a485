"""`train_lhts`: tune a model toward the whole texts that it finds likely."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from course_lib.core.errors import WorkbookError
from course_lib.core.pretrained import load_language_model
from course_lib.data.corpus import Corpus
from course_lib.methods.lhts.config import LHTSConfig
from course_lib.methods.lhts.training import fit_lhts
from course_lib.methods.policy import TextPolicy
from course_lib.recipes import common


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
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> TextPolicy:
    """`model` with a LoRA adapter for the long-horizon `temperature`, by default 0.9.

    It learns from the corpus `data`, or with none from its own continuations of `prompts`. `settings` change any
    field of `LHTSRecipe`.
    """
    recipe = LHTSRecipe().updated(settings)
    if isinstance(prompts, str) or not all(isinstance(prompt, str) for prompt in prompts):
        raise WorkbookError('prompts must be a list of strings, such as ["The film was"].')
    corpus = None if data is None else Corpus(data, text)
    with common.open_run("train_lhts", model, data, recipe, output_dir, num_processes, resume) as run:
        base = load_language_model(model, recipe.precision)
        common.announce(report := {"text": corpus.report if corpus else "the model's own samples"})
        policy = fit_lhts(base, recipe.lhts, run, prompts=prompts, corpus=corpus, seed=recipe.seed)
        return common.finish(run, policy, "lhts", report)
