"""`metrics.jsonl`: one JSON object a line, each with its `stage` and `step`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from course_lib.runtime.storage import to_json, write_text

Record = dict[str, Any]


@dataclass(frozen=True)
class MetricLog:
    """One stage's view of the file, which all stages of a run share."""

    path: Path
    stage: str

    def append(self, step: int, values: dict[str, float]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(to_json({"stage": self.stage, "step": step, **values}) + "\n")

    def read(self) -> list[Record]:
        return [record for record in self.all() if record["stage"] == self.stage]

    def follow(self) -> Iterator[list[Record]]:
        """Each `next` gives what `read` would, and reads only the lines that were added since the last."""
        records: list[Record] = []
        place = 0
        while True:
            with self.path.open("ab+") as file:  # which makes it anew, should it have been deleted
                file.seek(place)
                lines, end, _ = file.read().rpartition(b"\n")
            place += len(lines + end)
            records = records + [record for record in _parsed(lines) if record["stage"] == self.stage]
            yield records

    def copy_to(self, path: Path) -> None:
        with path.open("a", encoding="utf-8") as file:
            file.writelines(to_json(record) + "\n" for record in self.read())

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step`, since a resumed run will log it again."""
        kept = [record for record in self.all() if record["stage"] != self.stage or record["step"] <= step]
        write_text(self.path, "".join(to_json(record) + "\n" for record in kept))

    def all(self) -> list[Record]:
        """Of every stage."""
        return _parsed(self.path.read_bytes()) if self.path.exists() else []


def _parsed(lines: bytes) -> list[Record]:
    records = []
    for line in lines.splitlines():
        with suppress(ValueError):  # it is still being written, or a crash has torn it
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and {"stage", "step"} <= record.keys()]
