"""Plain documents, from a table or streamed from the Hub, as an endless shuffled series of passages."""

import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

from course_lib.core.episodes import Episodes, build_episodes
from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.models import LanguageModel
from course_lib.data.tables import fingerprint, is_hub_id, name_of, read_table, stream_table

DOCUMENTS_AT_ONCE = 256  # their passages are shuffled together, so that a batch is not all of one document


class Corpus:
    """A Hub data set is streamed, and never downloaded whole. Rows with no text are passed over."""

    def __init__(self, source: Any, column: str = "text") -> None:
        self.fingerprint = fingerprint(source), column
        self.is_streamed = is_hub_id(source)
        table = stream_table(source, column) if self.is_streamed else read_table(source, [column])
        self.table, self.column = table, column
        texts = list(filter(_is_text, self._cells(table.take(1000) if self.is_streamed else table)))
        n_texts = len(texts)
        self.text_digest = None if self.is_streamed else _digest(texts)  # unlike the fingerprint, follows the encoding
        if n_texts == 0:
            raise WorkbookError(f"The corpus is empty: there is no text in the column {column!r} of {name_of(source)}.")
        self.report = (
            "streamed" if self.is_streamed else f"{n_texts} documents; {len(table) - n_texts} rows had no text"
        )

    def documents(self, seed: int) -> Iterator[str]:
        """One pass, in an order that `seed` decides."""
        rows = self.table.shuffle(seed=seed, **({} if self.is_streamed else {"keep_in_memory": True}))
        return (text for text in self._cells(rows) if _is_text(text))

    def _cells(self, rows: Iterable[dict[str, Any]]) -> Iterator[Any]:
        try:
            yield from (row[self.column] for row in rows)
        except Exception as error:  # the Hub client and each of its readers raise their own kinds
            raise WorkbookError(f"The corpus broke off ({first_line(error)}). Run again to go on.") from error


class Passages:
    """The corpus in pieces of `context` tokens. A passage's prompt is the token before it, or a start token."""

    def __init__(self, corpus: Corpus, model: LanguageModel, context: int, seed: int) -> None:
        self.corpus, self.model, self.context, self.seed = corpus, model, context, seed
        self._series: Iterator[list[int]] | None = None
        self._position = 0

    def __getstate__(self) -> dict[str, Any]:
        """A worker cannot be sent a generator, and finds its place as a resumed run does."""
        return vars(self) | {"_series": None}

    def take(self, first: int, count: int) -> Episodes:
        """Passage number `first` and those after it. A resumed run finds its place by reading from the start."""
        if self._series is None or first < self._position:
            self._series, self._position = self._endless(), 0
        passages = list(itertools.islice(self._series, first - self._position, first - self._position + count))
        self._position = first + count
        return build_episodes(
            [tokens[:1] for tokens in passages], [tokens[1:] for tokens in passages], self.model.eos_id
        )

    def _endless(self) -> Iterator[list[int]]:
        generator, eos_id = random.Random(self.seed), self.model.eos_id
        (bos,) = self.model.encode_prompts([""])  # a model that was trained with a start token is lost without it
        while True:
            documents = self.corpus.documents(generator.getrandbits(31))
            while some := list(itertools.islice(documents, DOCUMENTS_AT_ONCE)):
                wholes = [[*(bos or [eos_id]), *tokens, eos_id] for tokens in self.model.encode(some)]
                passages = [
                    (bos or whole[start : start + 1]) + whole[start + 1 : start + self.context]
                    for whole in wholes
                    for start in range(0, len(whole) - 1, self.context - 1)
                ]
                generator.shuffle(passages)
                yield from passages


def _digest(texts: Iterable[str]) -> str:
    hasher = hashlib.sha256()
    for text in texts:
        hasher.update(text.encode() + b"\xff")  # a byte that UTF-8 never has marks the end
    return hasher.hexdigest()[:12]


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
