"""Pairs of input and output text: reading, writing, splitting and tokenizing them."""

import random
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from course_lib.core.episodes import Episodes, build_episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.data.cells import is_missing
from course_lib.data.tables import read_tables

INPUTS = ("input", "prompt", "question", "instruction")
OUTPUTS = ("output", "action", "response", "completion", "answer", "summary", "text")


class Example(NamedTuple):
    input: str
    output: str
    episode: Hashable  # None if it is not known
    where: str  # for messages: its file and row


def read_examples(source: Any, input_column: str | None = None, output_column: str | None = None) -> list[Example]:
    """Return the examples in either file of a `.npy` pair, a folder of such pairs, or whatever `load_table` takes.

    A column that is not named is the first of `INPUTS` or `OUTPUTS` that the table has. One called "episode" is used.
    """
    examples = []
    tables, _ = read_tables(source, [name for name in (input_column, output_column) if name])
    for table in tables:
        columns = [
            input_column or next(iter(table.having(*INPUTS)), "input"),
            output_column or next(iter(table.having(*OUTPUTS)), "output"),
        ]
        episodes = map(str, table.cells("episode")) if table.having("episode") else [None] * len(table)
        for index, (episode, *cells) in enumerate(zip(episodes, *map(table.cells, columns), strict=True)):
            where = table.place(index)
            for column, cell in zip(columns, cells, strict=True):
                if is_missing(cell) or not isinstance(cell, str | int | float):
                    raise WorkbookError(f"{where} has no text in {column!r}. Fill it in, or remove the row.")
            examples.append(Example(str(cells[0]), str(cells[1]), episode, where))
    return examples


def write_arrays(
    prompts: Sequence[str], actions: Sequence[str], folder: str | Path, name: str, id: int | str = 0
) -> tuple[Path, Path]:
    """Save the texts as a `.npy` pair of plain strings, with no pickles. Return the two files."""
    folder = Path(folder).expanduser()
    pair = folder / f"{name}_prompts_{id}.npy", folder / f"{name}_actions_{id}.npy"
    if taken := [file for file in pair if file.exists()]:
        raise WorkbookError(f"{taken[0]} exists. Nothing was overwritten. Choose another name or id.")
    folder.mkdir(parents=True, exist_ok=True)
    for file, texts in zip(pair, (prompts, actions), strict=True):
        np.save(file, np.array(texts, dtype=str), allow_pickle=False)
    return pair


def split_by_episode(examples: Sequence[Example], n_held_out: int, seed: int) -> tuple[list[Example], list[Example]]:
    """Return the examples to train on, and about `n_held_out` others, or a fifth if that is fewer.

    Steps of one episode are so alike that a split by rows would leak. With no episodes, equal inputs stay together.
    """
    groups: dict[Hashable, list[Example]] = {}
    for example in examples:
        groups.setdefault(example.input if example.episode is None else example.episode, []).append(example)
    if len(groups) < 2:
        raise WorkbookError(
            f"The data has {len(groups)} episode or distinct input. Holding one out takes at least two."
        )
    remaining = list(groups.values())
    held_out: list[Example] = []
    random.Random(seed).shuffle(remaining)
    while len(held_out) < min(n_held_out, len(examples) / 5) and len(remaining) > 1:
        held_out += remaining.pop()
    return [example for group in remaining for example in group], held_out


def example_episodes(model: LanguageModel, examples: Sequence[Example]) -> Episodes:
    """Tokenize examples, with the output and EOS as the actions. One that is too long is refused, never cut."""
    prompts = model.encode_prompts([example.input for example in examples])
    responses = [[*tokens, model.eos_id] for tokens in model.encode([example.output for example in examples])]
    for example, prompt, response in zip(examples, prompts, responses, strict=True):
        model.check_length(len(prompt), len(response), example.where)
    return build_episodes(prompts, responses, model.eos_id)
