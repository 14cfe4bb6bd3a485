"""Reading a table of comparisons, for `train_reward_model` and `train_dpo`."""

from typing import Any, NamedTuple

from course_lib.core.errors import WorkbookError
from course_lib.data.names import has_all
from course_lib.data.tables import name_of, read_parts
from course_lib.data.texts import prompt_and_response, text_cells
from course_lib.recipes import common


class Comparison(NamedTuple):
    prompt: str  # may be empty
    chosen: str
    rejected: str


def read_comparisons(
    source: Any, prompt: str | None, chosen: str, rejected: str, seed: int
) -> tuple[list[Comparison], list[Comparison], dict[str, Any]]:
    """Those to train on, those held out, and what became of every row."""
    rows = []
    dropped: dict[str, list[str]] = {"no text": [], "two equal texts": []}
    for part in read_parts(source, [chosen, rejected]):
        has_prompts = prompt or has_all(part.table.column_names, ["prompt"])
        prompts = text_cells(part, prompt or "prompt") if has_prompts else [""] * len(part.table)
        cells = zip(prompts, text_cells(part, chosen), text_cells(part, rejected), strict=True)
        for index, (opening, *pair) in enumerate(cells):
            if not all(pair) or pair[0] == pair[1]:
                dropped["two equal texts" if all(pair) else "no text"].append(part.place(index))
            else:
                rows.append(Comparison(opening, *(prompt_and_response(opening, text)[1].text for text in pair)))
    if not rows:
        raise WorkbookError(f"There is nothing to compare in {name_of(source)}: no row has two different texts.")
    sides = common.split_rows([row.prompt or row.chosen for row in rows], 0.1, 256, seed)
    training, held_out = ([rows[row] for row in side] for side in sides)
    return training, held_out, common.account(len(rows), dropped)
