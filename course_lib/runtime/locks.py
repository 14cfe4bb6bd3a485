"""One run at a time in a folder. The system frees the lock when its process ends, however it ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar
from weakref import WeakValueDictionary

from filelock import FileLock, Timeout

from course_lib.core.errors import WorkbookError


class FolderLock:
    """Runs in one process share it, since running a notebook's first cell again opens the folder a second time."""

    _known: ClassVar[WeakValueDictionary[Path, "FolderLock"]] = WeakValueDictionary()

    def __init__(self, folder: Path) -> None:
        self.folder, self._file, self._is_training = folder, FileLock(folder / ".lock", thread_local=False), False

    @classmethod
    def of(cls, folder: Path) -> "FolderLock":
        folder.mkdir(parents=True, exist_ok=True)
        lock = cls._known.setdefault(folder.resolve(), cls(folder.resolve()))
        lock.hold()
        return lock

    def hold(self) -> None:
        if self._is_training:
            raise self._in_use()
        if not (self.folder / ".lock").exists():  # the folder was deleted, and a lock on its old file guards nothing
            self.release()
        try:
            if not self._file.is_locked:
                self._file.acquire(timeout=0)
        except Timeout as error:
            raise self._in_use() from error

    def release(self) -> None:
        self._file.release(force=True)

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """While a stage is being trained, another thread is refused as well."""
        self.hold()
        self._is_training = True
        try:
            yield
        finally:
            self._is_training = False

    def _in_use(self) -> WorkbookError:
        return WorkbookError(
            f"Another run is using {self.folder}. Wait for it, shut its kernel down, or choose another output_dir."
        )
