"""Plain documents, from a table or streamed from the Hub, as an endless shuffled series of passages."""

import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from course_lib.core.episodes import Episodes, build_episodes
from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.models import LanguageModel
from course_lib.data.cells import matching
from course_lib.data.tables import fingerprint, is_hub_id, load_from_hub, name_of, read_tables

DOCUMENTS_AT_ONCE = 256  # their passages are shuffled together, so that a batch is not all of one document


class Corpus:
    """The texts in one column. A Hub data set is streamed, and never downloaded whole."""

    def __init__(self, source: Any, column: str = "text") -> None:
        self.fingerprint = fingerprint(source), column
        self.stream = load_from_hub(source, streaming=True) if is_hub_id(source) else None
        if self.stream is not None:
            names = self.stream.column_names or list(next(iter(self.stream), {}))
            self.stream = self.stream.select_columns([matching(names, column, source)])
            self.cells = list(_streamed_cells(self.stream.take(1000)))  # enough to see that it has text
            self.report = "streamed"
        else:
            tables, other_splits = read_tables(source, [column])
            self.cells = [cell for table in tables for cell in table.cells(column)]
            n_texts = sum(map(_is_text, self.cells))
            self.report = f"{n_texts} documents; {len(self.cells) - n_texts} rows had no text"
            self.report += f"; {len(other_splits)} rows are of another split" if other_splits else ""
        if not any(map(_is_text, self.cells)):
            raise WorkbookError(f"The corpus is empty: there is no text in the column {column!r} of {name_of(source)}.")

    def documents(self, seed: int) -> Iterator[str]:
        """Yield each text once, in an order that `seed` decides."""
        if self.stream is not None:
            return filter(_is_text, _streamed_cells(self.stream.shuffle(seed=seed)))
        order = np.random.default_rng(seed).permutation(len(self.cells))
        return filter(_is_text, (self.cells[index] for index in order))


class Passages:
    """The corpus in pieces of `context` tokens. A passage's prompt is the token before it, or a start token."""

    def __init__(self, corpus: Corpus, model: LanguageModel, context: int, seed: int) -> None:
        self.corpus, self.model, self.context, self.seed = corpus, model, context, seed
        self._series: Iterator[list[int]] | None = None
        self._position = 0

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the generator, which cannot be pickled. A worker finds its place as a resumed run does."""
        return vars(self) | {"_series": None}

    def take(self, first: int, count: int) -> Episodes:
        """Return `count` passages from number `first` on. To go back, it reads again from the start."""
        if self._series is None or first < self._position:
            self._series, self._position = self._endless(), 0
        passages = list(itertools.islice(self._series, first - self._position, first - self._position + count))
        self._position = first + count
        return build_episodes(
            [tokens[:1] for tokens in passages], [tokens[1:] for tokens in passages], self.model.eos_id
        )

    def _endless(self) -> Iterator[list[int]]:
        generator = random.Random(self.seed)
        eos_id = self.model.eos_id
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


def _streamed_cells(rows: Iterable[dict[str, Any]]) -> Iterator[Any]:
    try:
        yield from (cell for row in rows for cell in row.values())
    except Exception as error:  # the Hub client and each of its readers raise their own kinds
        raise WorkbookError(f"The corpus broke off ({first_line(error)}). Go on with resume=True.") from error


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
