"""`train_lhts`: tune a model toward likelier whole texts, on a corpus or on its own samples."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic.dataclasses import dataclass

from course_lib.core.chat import shown
from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.data.cells import has_all
from course_lib.data.columns import Columns
from course_lib.data.corpus import Corpus
from course_lib.data.tables import is_hub_id, read_parts
from course_lib.data.texts import read_texts
from course_lib.methods.lhts import LHTS, LHTSConfig
from course_lib.policies.loading import ModelSource
from course_lib.policies.text_policy import Sampling, TextPolicy
from course_lib.recipes.calls import Call
from course_lib.recipes.held_out import of_temperature, opening_prompts
from course_lib.recipes.reports import Recipe, announce, episodes_and_report, refuse_unused

ROW_CONTEXT = 256  # the default for rows that have a prompt. A passage of a corpus needs far fewer tokens


@dataclass(frozen=True)
class LHTSRecipe(Recipe):
    lhts: LHTSConfig = LHTSConfig(steps=60, lr=1e-3)


def train_lhts(
    model: ModelSource,
    data: Any = None,
    *,
    output_dir: str | Path | None = None,
    eval_data: Any = None,
    text: str | None = None,
    prompt: str | Sequence[str] | None = None,
    response: str | None = None,
    messages: str | None = None,
    prompts: Sequence[Any] = ("",),
    encoding: str | None = None,
    num_processes: int = 1,
    resume: bool = True,
    **settings: Any,
) -> TextPolicy:
    """`model` with a LoRA adapter for the long-horizon `temperature`, by default 0.9.

    It learns from the texts or the responses in `data`, or with none from its own continuations of `prompts`.
    `settings` change any field of `LHTSRecipe`.
    """
    tables = (data, eval_data)
    call = Call("train_lhts", LHTSRecipe(), settings, model, tables, encoding, output_dir, num_processes, resume)
    if isinstance(prompts, str) or not all(isinstance(one, str | list) for one in prompts):
        raise WorkbookError('prompts must be a list of strings, such as ["The film was"], or of conversations.')
    columns, corpus = Columns(text, prompt, response, messages), None
    if data is None:
        unused = {"text": text not in (None, "text"), "prompt": prompt, "response": response, "messages": messages}
        refuse_unused("there is no data", **(unused if eval_data is None else {}))
    else:
        corpus = _corpus(call, columns)
    if eval_data is not None and not call.eval_texts:
        names = read_parts(call.eval_data, columns.named)[0].names
        are_prompts = not (text or response or messages or has_all(names, ["text"]))
        call.eval_texts = read_texts(call.eval_data, columns, wanted="prompts" if are_prompts else "texts")

    with call.opened() as run:
        recipe, base = call.recipe, call.load_model()
        config, is_old = recipe.lhts, call.is_format_1 and data is not None
        source = Corpus(call.data, text or "text") if is_old else corpus
        report: dict[str, Any] = {"text": source.report if source else "the model's own samples"}
        rows: Episodes | None = None
        if data is not None and source is None:
            if "lhts.context" not in call.named:
                config = config.updated({"context": min(ROW_CONTEXT, base.context)})
            rows, report = episodes_and_report(base, call.texts, config.context)
        if data is not None and config.source != "mix" and list(prompts) != [""]:
            warnings.warn("prompts are not trained on, since nothing is sampled. Set source='mix'.", stacklevel=2)
        learner = LHTS(base, config, prompts=list(prompts), corpus=source or rows, seed=recipe.seed)
        if rows is not None:
            learner.sampling = Sampling(max_new_tokens=min(48, config.context - 1), seed=recipe.seed)
        else:
            report["examples"] = shown(base, learner.texts(1, 3))
        announce(report)
        asked = opening_prompts(base, call.eval_texts.rows) if call.eval_texts else []
        policy = learner.fit(run)
        return call.finish(policy, "lhts", report, partial(of_temperature, base, policy, asked, config.temperature))


def _corpus(call: Call, columns: Columns) -> Corpus | None:
    """None if the rows have prompts, and so cannot be cut into passages. They are then in `call.texts`."""
    if is_hub_id(call.data) and columns.named in ([], [columns.text]):
        with suppress(*(() if columns.text else (WorkbookError,))):
            return Corpus(call.data, columns.text or "text")  # streamed, since it may be huge
    texts = call.read(columns)
    if any(row.is_chat or row.prompt for row in texts.rows):
        return None
    return Corpus(call.data, texts.columns[0])
