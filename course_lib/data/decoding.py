"""A file's bytes as text, in the encoding that the user names or that chardet finds."""

import codecs
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import chardet

# Unicode, and the code pages that spreadsheets write. Greek, Hebrew, Baltic and Vietnamese are left out, since
# chardet would take short Western files for them.
CANDIDATES = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1254", "cp1256", "cp874"),
    *("gb18030", "big5hkscs", "cp932", "cp949"),
)
MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@dataclass(frozen=True)
class EncodedPath:
    """A path that carries the encoding of its text files to wherever they are read."""

    path: str
    encoding: str

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path


def encoding_of(source: object) -> str | None:
    return source.encoding if isinstance(source, EncodedPath) else None


def decode(content: bytes, path: Path, encoding: str | None = None) -> str:
    """A code page can only be guessed, so the user is shown a line by which to judge the guess."""
    if encoding and content.startswith(MARKS) and not codecs.lookup(encoding).name.startswith("utf"):
        raise ValueError(f"its byte-order mark says that it is Unicode, and not {encoding}. Leave encoding= out.")
    codec = encoding or _detected(content)
    try:
        text = content.decode(codec).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(codec, "replace").count("\n") + 1
        raise ValueError(f"line {line} is not {codec}. Give the file's own encoding=, or save it as UTF-8.") from error
    if encoding is None and not codec.startswith("utf") and (found := re.search(r"[^\x00-\x7f]", text)):
        start = max(text.rfind("\n", 0, found.start()) + 1, found.start() - 40)
        line, sample = text.count("\n", 0, start) + 1, text[start : start + 100].split("\n")[0].strip("\r")
        warnings.warn(
            f"{path} is not UTF-8, and was read as {codec}. Line {line} reads {sample!r}. "
            'If that is wrong, give the right one with encoding=, as in encoding="cp1252".',
            stacklevel=2,
        )
    return text


def _detected(content: bytes) -> str:
    """chardet names none for what it takes to be no text, such as a log full of colour codes."""
    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=CANDIDATES, compat_names=False, no_match_encoding="utf-8"
    )
    return found["encoding"] or "utf-8"
