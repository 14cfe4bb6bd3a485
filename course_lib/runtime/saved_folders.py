"""Save a model's folder, replacing only the files that we wrote, and storing equal weights once."""

import filecmp
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from course_lib.core.errors import WorkbookError
from course_lib.runtime.storage import (
    FILE_LIST,
    atomic_folder,
    cache_folder,
    listed_files,
    read_record,
    saving,
    write_record,
)

RUN_FOLDERS = ("policy", "sft", "reward", "checkpoints")  # which only their run may write in


def check_destination(path: Path, record_name: str, what: str) -> None:
    """Refuse a part of a run, and anything but a new or empty folder or one with `record_name`."""
    for spelling in (Path(os.path.abspath(path)), path.resolve()):  # either may go through a symlink
        for folder in (spelling, *spelling.parents):
            if folder.name.lower() in RUN_FOLDERS and (folder.parent / "run.json").exists():
                raise WorkbookError(
                    f"{folder} belongs to the run in {folder.parent}. Nothing was overwritten. "
                    f"Choose another folder, such as {folder.parent / 'my_model'}."
                )
    is_taken = path.is_file() or (path.is_dir() and any(path.iterdir()))
    if is_taken and not (path / record_name).exists():
        raise WorkbookError(f"{path} exists and is not {what}. Nothing was overwritten. Choose another folder.")


@contextmanager
def saved_folder(path: Path, link_weights: bool = True) -> Iterator[Path]:
    """Yield a scratch folder, whose files replace those that we saved in `path`. Others stay."""
    path = path.resolve()
    with saving(path), atomic_folder(path) as scratch:
        yield scratch
        files = sorted(file for file in scratch.rglob("*") if file.is_file())
        sizes = {file.relative_to(scratch).as_posix(): file.stat().st_size for file in files}
        write_record(scratch / FILE_LIST, {"files": sizes})
        if path.exists():
            ours = {path / name for name in listed_files(path)} or _unlisted_files(path, scratch, list(sizes))
            _keep_users_files(path, scratch, ours | {path / FILE_LIST})
        # Windows cannot delete a link to a file that is read-only, or that a loaded model has mapped.
        if link_weights and os.name == "posix":
            for name in sizes:
                if Path(name).match("model*.safetensors"):
                    _share_weights(scratch, path, name)


def _keep_users_files(old: Path, new: Path, ours: set[Path]) -> None:
    """Put all of `old` that is not ours into `new`. Refuse a name that `new` needs."""
    for entry in old.iterdir():
        target = new / entry.name
        is_folder = entry.is_dir() and not entry.is_symlink()
        if entry in ours and not is_folder:
            continue
        # transformers would load a single file of weights in place of our shards.
        hides_shards = entry.name == "model.safetensors" and (new / "model.safetensors.index.json").exists()
        if is_folder and not target.is_file():
            target.mkdir(entry.stat().st_mode | 0o700, exist_ok=True)
            _keep_users_files(entry, target, ours)
            if any(entry.iterdir()) and not any(target.iterdir()):
                target.rmdir()  # it held only our files
        elif target.exists() or hides_shards:
            raise WorkbookError(
                f"{entry} is not known to be one of the saved files, and is in the way of a new one. "
                "Nothing was overwritten. Rename it, or choose another folder."
            )
        elif entry.is_symlink():
            target.symlink_to(entry.readlink())
        else:
            try:
                target.hardlink_to(entry)
            except OSError:
                shutil.copy2(entry, target)


def _unlisted_files(folder: Path, scratch: Path, new_names: list[str]) -> set[Path]:
    """Return the files that may be replaced in a folder with no list, as format 1 saved them."""
    model = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    model += ["model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors"]
    adapter = ["adapter_config.json", "adapter_model.safetensors"]
    patterns = []
    if (folder / "policy.json").exists():
        record = read_record(folder / "policy.json")
        patterns = ["policy.json", *(f"model/{name}" for name in model)]
        if "ilql" in record["kind"]:
            patterns.append("heads.safetensors")
        if "adapter" in record["kind"] or record.get("has_adapter"):
            patterns += [f"adapter/{name}" for name in adapter]
    elif (folder / "export.json").exists():
        patterns = ["export.json", *model]
    elif (folder / "reward.json").exists():
        patterns = ["reward.json", *adapter]
    # A tokenizer may have more files. Replacing one by its equal loses nothing, whoever wrote it.
    unchanged, _, _ = filecmp.cmpfiles(folder, scratch, new_names, shallow=False)
    return {file for pattern in patterns for file in folder.glob(pattern)} | {folder / name for name in unchanged}


def _share_weights(scratch: Path, folder: Path, name: str) -> None:
    """Replace `scratch / name` by a hard link to an equal file that we saved earlier, if there is one.

    An index in the cache says where those are. It holds no weights, so deleting runs frees the space.
    """
    new = scratch / name
    checksum = _sha256(new)
    mode = scratch.stat().st_mode & 0o444  # links share one mode, so only equal umasks may share
    index = cache_folder() / "saved_weights" / f"{checksum}-{mode:o}.json"
    places: list[list[Any]] = []
    with suppress(WorkbookError, KeyError):  # without the index, there is just one more copy
        places = [place for place in read_record(index)["places"] if _find_saved(*place)]
    link = new.with_suffix(".link")
    for earlier in (file for place in places for file in _find_saved(*place)):
        with suppress(OSError):  # it is on another file system, say
            link.hardlink_to(earlier)
            if _sha256(link) == checksum:
                link.chmod(mode)  # read-only, since an edit in place would change every policy that has it
                link.replace(new)
                break
        link.unlink(missing_ok=True)
    place = [str(folder), name, new.stat().st_mtime_ns]
    with suppress(OSError):
        write_record(index, {"places": places if place in places else [place, *places]})


def _find_saved(folder: str, name: str, mtime: int) -> list[Path]:
    """Return where a saved file is now: in its place, or moved to `attempt-N/` with its run."""
    saved = Path(folder)
    found = []
    for parent in (saved.parent, *saved.parent.glob("attempt-*")):
        file = parent / saved.name / name
        with suppress(OSError):
            if file.lstat().st_mtime_ns == mtime:  # and so not a user's file that took its name
                found.append(file)
    return found


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
