"""Writing files so that a crash leaves the old version or the new one, and reading them back with care."""

import itertools
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from course_lib.core.errors import WorkbookError, first_line
from course_lib.runtime.migration import migrate_record

FORMAT = 2
# What a saved model or policy consists of. Any other file in its folder is the user's.
MODEL_FILES = (
    *("model*.safetensors*", "adapter_model.safetensors", "heads.safetensors", "policy.json", "reward.json"),
    *("config.json", "generation_config.json", "adapter_config.json", "chat_template.*", "tokenizer.*"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*piece.model"),
)


class LaterFormatError(WorkbookError):
    """A file that is not damaged, but newer than this release."""


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""

    def clean(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: clean(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [clean(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(clean(value), indent=indent)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        if durable:
            _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    """Onto the disk, so that a power cut cannot leave the new name with no content."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def unused_path(folder: Path, stem: str) -> Path:
    return next(path for n in itertools.count(1) if not (path := folder / f"{stem}-{n}").exists())


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    """A JSON file that carries the format number."""
    write_text(path, to_json({"format": FORMAT, **record}, indent=2) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        is_newer = record["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise WorkbookError(f"Cannot read {path}: it is missing or damaged ({first_line(error)}).") from error
    if is_newer:
        raise LaterFormatError(f"{path} has format {record['format']}, from a later release. Upgrade to open it.")
    return migrate_record(path, record) if record["format"] == 1 else record


def is_sound(folder: Path, pattern: str) -> bool:
    """Whether there are such files, and none is cut short."""
    files = list(folder.glob(pattern))
    try:
        for file in files:
            safe_open(file, "pt") if file.suffix == ".safetensors" else json.loads(file.read_bytes())
    except (OSError, ValueError, SafetensorError):
        return False
    return bool(files)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder, which takes the place of `path` only if the block ends well. A user's files stay."""
    path = path.resolve()
    partial, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "old"))
    if old.exists() and not path.exists():  # a crash came between the two renamings below
        old.rename(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            with suppress(PermissionError):  # some file systems have no modes
                file.chmod(partial.stat().st_mode & 0o666)  # as the umask says; safetensors lets only the owner read
            _flush(file)
        if path.exists():
            _keep_users_files(path, partial)
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
        partial.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _keep_users_files(old: Path, new: Path) -> None:
    for path in old.iterdir():
        target = new / path.name
        if path.is_dir() and not path.is_symlink():
            if path.name in ("model", "adapter"):
                _keep_users_files(path, target)
            else:
                shutil.copytree(path, target, symlinks=True, dirs_exist_ok=True)
        elif not target.exists() and not any(map(path.match, MODEL_FILES)):
            new.mkdir(exist_ok=True)
            shutil.copy2(path, target, follow_symlinks=False)


@contextmanager
def saving(path: Path) -> Iterator[None]:
    """For what is written when training is over."""
    try:
        yield
    except WorkbookError:
        raise
    except Exception as error:  # on a full disk, safetensors and tokenizers each raise their own kinds
        raise WorkbookError(
            f"Cannot save {path}: {first_line(error)}\nIf the disk is full, make room, and run it again. "
            "Finished training is loaded from its checkpoint, and not repeated."
        ) from error


def cache_folder() -> Path:
    """Where generated data is kept. Everything in it can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rl-workbook"
    return Path(os.environ.get("WORKBOOK_CACHE") or default)


def cached(kind: str, key: str, make: Callable[[], Any]) -> Any:
    """The JSON value that `make` returns. `key` must cover everything that it depends on."""
    path = cache_folder() / kind / f"{key}.json"
    with suppress(WorkbookError, KeyError):  # a missing or damaged entry is simply made again
        return read_record(path)["value"]
    value = make()
    with suppress(OSError):  # and a cache that cannot be written costs only time
        write_text(path, to_json({"format": FORMAT, "value": value}))
    return value
