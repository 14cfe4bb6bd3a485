"""Find the lessons: the user's own copies if there are any here, and otherwise the package's."""

import re
from collections.abc import Sequence
from pathlib import Path

from course_lib.core.errors import WorkbookError, unknown

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the notebooks inside the package; a checkout has them beside it.
SHIPPED = PACKAGE / "notebooks" if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent / "notebooks"
START = "start_here"
OLD_COPIES = "old_copies"  # where an update keeps the files that it replaces
CHECK = re.compile(r"\.([A-Z]\w*)\.check\(")
LESSON_CALL = re.compile(r"""\bLesson\(\s*["'](\w+)["']""")


def lesson_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("[0-9][0-9]_*.py"))


def project_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("project_*.py"))


def notebook_names() -> list[str]:
    return lesson_names() + project_names()


def own_folder() -> Path | None:
    folders = (Path(), Path("notebooks"))
    return next((folder for folder in folders if any(files_of(folder, name) for name in notebook_names())), None)


def full_names(wanted: Sequence[str]) -> list[str]:
    """Return the notebooks that words such as "3" or "sentiment" name, or all of them if there are no words."""
    names = notebook_names()
    aliases = {alias: name for name in lesson_names() for alias in (name[:2], name[:2].lstrip("0"), name[3:])}
    aliases |= {name: name for name in names}
    for word in wanted:
        if word not in aliases:
            raise unknown("lesson", word, names)
    return list(dict.fromkeys(aliases[word] for word in wanted or names))


def choose(wanted: Sequence[str]) -> list[Path]:
    """Return the file to run for each lesson: of a pair, the one that was edited last."""
    folder = own_folder() or SHIPPED
    pairs = [files_of(folder, name) or files_of(SHIPPED, name) for name in full_names(wanted)]
    return [max(pair, key=lambda path: path.stat().st_mtime) for pair in pairs]


def files_of(folder: Path, name: str) -> list[Path]:
    return [path for suffix in (".ipynb", ".py") if (path := folder / f"{name}{suffix}").is_file()]


def copies_of(folder: Path, name: str) -> list[Path]:
    """Return a learner's files of a lesson, numbered ones such as 03_sentiment-2.ipynb too, the oldest first."""
    paths = [path for path in folder.glob(f"{name}*") if re.fullmatch(rf"{name}(-\d+)?\.(ipynb|py)", path.name)]
    return sorted(paths, key=lambda path: path.stat().st_mtime)


def exercises_of(name: str) -> dict[str, str]:
    """Return each exercise's title, by its name in the lesson's module."""
    text = (SHIPPED / f"{name}.py").read_text("utf-8")
    titles = re.findall(r"^# ### ((?:Exercise|Stage) \d+): (.*?) \(", text, re.MULTILINE)
    exercises = dict.fromkeys(CHECK.findall(re.sub(r"#.*", "", text)))
    if len(exercises) != len(titles):
        raise WorkbookError(f"{SHIPPED / name}.py has lost an exercise or its heading. Restore it.")
    return {exercise: ", ".join(title) for exercise, title in zip(exercises, titles, strict=True)}
