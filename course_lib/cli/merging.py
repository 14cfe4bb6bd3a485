"""Carry a learner's work from old copies of a lesson into today's notebook.

A copy keeps the hashes of the cells that it was made with, which tell the learner's cells from the lesson's.
released_cells.json has those of the copies that were made without any.
"""

import hashlib
import json
import re
import uuid
from collections import defaultdict
from pathlib import Path

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell

from course_lib.cli.notebooks import CHECK, LESSON_CALL

HANDOUT_LINE = re.compile(r"Open it in \[Colab\].*\)\.|from \S+ import hide_solutions|hide_solutions\(kit\)")
NEXT_STATEMENT = re.compile(r"\n(?=[^\s)\]}])")
DEFINITION = re.compile(r"import |from |def |class |@|[A-Z_]+ =")
OTHERS_IMPORT = re.compile(r"(import|from) (?!course_lib)")
RESUMING = re.compile(r"^resume *= *True", re.MULTILINE)
APPENDIX = "## From your old copy\n\nYou changed these cells, but another version of each now runs above."


def hash_lines(source: str) -> str:
    """Return a short hash of each line, but for blank ones and those that differ in a handout."""
    lines = [line.rstrip() for line in source.splitlines()]
    lines = [line for line in lines if line and not HANDOUT_LINE.fullmatch(line)]
    return " ".join(hashlib.sha256(line.encode()).hexdigest()[:6] for line in lines)


def hash_cells(notebook: NotebookNode) -> list[str]:
    return [hash_lines(cell.source) for cell in notebook.cells]


def carry_over(copies: list[NotebookNode], notebook: NotebookNode, name: str) -> None:
    """Put every cell that the learner added or changed into `notebook`. Where copies differ, the last one counts."""
    today = hash_cells(notebook)
    released = json.loads(Path(__file__).with_name("released_cells.json").read_text("utf-8")).get(name, [])
    editions = [*(copy.metadata.get("cell_hashes", []) for copy in copies), *released, today]
    places = {role_of(cell) or today[place]: place for place, cell in enumerate(notebook.cells)}
    added: dict[int, list[NotebookNode]] = defaultdict(list)  # by the place of today's cell that follows them
    appendix = []
    # The later half of a pair may be its .py, which has no outputs or pasted pictures.
    cells = [cell for copy in copies for cell in copy.cells]
    stored = {cell.source: cell for cell in cells if cell.get("outputs") or "attachments" in cell}

    for age, copy in enumerate(copies):
        in_later_copies = {hashes for later in copies[age + 1 :] for hashes in hash_cells(later)}
        originals = find_originals(hash_cells(copy), editions)
        free = dict(places)
        matches = [free.pop(role_of(cell) or one, None) for cell, one in zip(copy.cells, originals, strict=True)]
        for index, (cell, original, place) in enumerate(zip(copy.cells, originals, matches, strict=True)):
            hashes = hash_lines(cell.source)
            role = role_of(cell)
            # An added cell goes above every cell that followed it, since any of those may use it.
            following = min((one for one in matches[index + 1 :] if one is not None), default=len(today))
            if cell.source in stored and stored[cell.source].cell_type == cell.cell_type:
                cell.update(stored[cell.source])
            cell.id = uuid.uuid4().hex[:8]  # today's notebook may use the old one
            if role in ("parameters", "lesson"):
                if place is None or not merge_setup(cell, original, notebook.cells[place]):
                    appendix.append(cell)
            elif hashes in (original, "") or (original and hashes in today) or hashes in in_later_copies:
                continue
            elif place is not None:  # an answer, or a change to a cell that the lesson still has
                if hash_lines(notebook.cells[place].source) != today[place]:
                    appendix.append(notebook.cells[place])
                notebook.cells[place] = cell
            elif original and original not in today and role not in places:  # the lesson changed or dropped it
                appendix.append(cell)
                definitions = [one for one in new_statements(cell.source, original) if DEFINITION.match(one)]
                if definitions and cell.cell_type == "code":
                    added[following].append(new_code_cell("\n".join(definitions).strip()))
            else:
                added[following].append(cell)

    for place in sorted(added, reverse=True):
        notebook.cells[place:place] = added[place]
    for cell in [*notebook.cells, *appendix]:
        if cell.cell_type == "code":
            cell.source = re.sub(r"\bexercises(?=\.[A-Z])", "kit", cell.source)  # its name in the first release
    appendix = [cell for cell in appendix if hash_lines(cell.source) not in hash_cells(notebook)]
    if appendix:
        add_appendix(notebook, appendix)


def add_appendix(notebook: NotebookNode, cells: list[NotebookNode]) -> None:
    """Append the cells as text, which does not run. Leave out those that an earlier update put there."""
    for cell in [new_markdown_cell(APPENDIX), *cells]:
        text = new_markdown_cell(f"````python\n{cell.source}\n````") if cell.cell_type == "code" else cell
        if hash_lines(text.source) not in hash_cells(notebook):
            notebook.cells.append(text)


def role_of(cell: NotebookNode) -> str:
    """Return "parameters", "lesson" or an exercise's name for the cells that every edition has, and otherwise ""."""
    if cell.cell_type != "code":
        return ""
    if LESSON_CALL.search(cell.source):
        return "lesson"
    if "parameters" in cell.metadata.get("tags", []) or re.search(r"^resume *=", cell.source, re.MULTILINE):
        return "parameters"
    check = CHECK.search(cell.source)
    return check[1] if check else ""


def find_originals(cells: list[str], editions: list[list[str]]) -> list[str]:
    """Return the hashes that each cell of a copy had when the copy was made, or "" if the learner added it."""
    lines = set(" ".join(cells).split())
    edition = min(editions, key=lambda one: len(lines ^ set(" ".join(one).split())))
    missing = [original for original in edition if original not in cells]
    originals = []
    for index, cell in enumerate(cells):
        if cell in edition and cell not in cells[:index]:
            originals.append(cell)
            continue
        kept = {one: len(set(one.split()) & set(cell.split())) / len(set(one.split())) for one in missing if one}
        closest = max(kept, key=kept.__getitem__, default="")
        originals.append(closest if kept.get(closest, 0) >= 0.5 else "")
    return originals


def new_statements(source: str, original: str) -> list[str]:
    """Return the top-level statements that have a line which the original cell lacks."""
    return [one for one in NEXT_STATEMENT.split(source) if set(hash_lines(one).split()) - set(original.split())]


def merge_setup(old: NotebookNode, original: str, today: NotebookNode) -> bool:
    """Add the learner's statements to today's parameters or Lesson cell. Return whether all of them could go in."""
    own = new_statements(old.source, original)
    stale = [one for one in own if LESSON_CALL.search(one) or RESUMING.search(one)]
    merged = NEXT_STATEMENT.split(today.source)
    place = next((index for index, one in enumerate(merged) if LESSON_CALL.search(one)), len(merged))
    for statement in NEXT_STATEMENT.split(old.source):
        is_wanted = statement in own or OTHERS_IMPORT.match(statement)  # the learner's cells may rely on an import
        if LESSON_CALL.search(statement):
            place = len(merged)
        elif is_wanted and statement not in stale and without_comment(statement) not in map(without_comment, merged):
            merged.insert(place, statement)
            place += 1
    if role_of(today) == "parameters":  # the learner's value takes the default's line
        merged = list({one.partition("=")[0].strip(): one for one in merged}.values())
    today.source = "\n".join(merged)
    return not stale


def without_comment(statement: str) -> str:
    """Return an import without its comment, and any other statement whole."""
    return (statement.partition("#")[0] if OTHERS_IMPORT.match(statement) else statement).strip()
