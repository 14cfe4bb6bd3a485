"""Rated texts: generated captions or a user's table, a split that keeps near copies together, and a judge."""

import random
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from scipy.stats import spearmanr
from torch import Tensor

from course_lib.core.errors import WorkbookError
from course_lib.core.judges import SentenceEncoder
from course_lib.data.texts import Columns, read_texts

# What each phrase adds to a rating. No image was ever made: these tastes are invented.
SUBJECTS = {
    "lighthouse": 0.6, "forest": 0.7, "castle": 0.8, "garden": 0.4, "mountain": 0.7, "river": 0.3, "ship": 0.3,
    "fox": 0.4, "cat": 0.1, "horse": -0.1, "robot": 0.0, "bridge": 0.1, "train": -0.1, "city": 0.2, "market": -0.2,
    "dog": -0.1, "car": -0.4, "crowd": -0.8, "sandwich": -0.6, "chair": -0.5, "hand": -1.0, "computer": -0.6,
}  # fmt: skip
SETTINGS = {
    "at sunset": 0.8, "under the stars": 0.7, "in the mist": 0.5, "by the sea": 0.4, "in the snow": 0.3,
    "in the rain": 0.0, "at noon": -0.2, "on a table": -0.4, "in an office": -0.7, "in a parking lot": -0.8,
}  # fmt: skip
STYLES = {
    "oil painting": 0.9, "watercolor": 0.7, "soft light": 0.6, "highly detailed": 0.5, "concept art": 0.5,
    "pencil sketch": 0.0, "black and white": 0.0, "cartoon": -0.3, "stock photo": -0.5, "clip art": -0.8,
    "blurry": -1.0, "low resolution": -0.9,
}  # fmt: skip
OPENINGS = ("A picture of", "An image of", "A view of", "A scene with", "A study of", "A glimpse of")
NOISE = 1.0


def generated_ratings(count: int, seed: int) -> pd.DataFrame:
    """Return a table of invented captions, each rated from 1 to 10 by its phrases' effects and noise."""
    generator, rows = random.Random(seed), []
    for _ in range(count):
        subject, setting = generator.choice(list(SUBJECTS)), generator.choice(list(SETTINGS))
        styles = generator.sample(list(STYLES), generator.randint(1, 2))
        rating = 5.5 + SUBJECTS[subject] + SETTINGS[setting] + sum(map(STYLES.__getitem__, styles))
        text = f"{generator.choice(OPENINGS)} a {subject} {setting}, {', '.join(styles)}"
        rows.append((text, min(max(round(generator.gauss(rating, NOISE)), 1), 10)))
    return pd.DataFrame(rows, columns=["text", "rating"])


def read_ratings(source: Any, text: str | None, rating: str, drop_unrated: bool) -> pd.DataFrame:
    """Return the training rows of any table, with these two columns as `text` and `rating`."""
    rated = read_texts(source, Columns(text), rating, drop_unrated)
    return pd.DataFrame({"text": rated.whole, "rating": rated.ratings})


def split_ratings(rated: pd.DataFrame, share: float, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows to train on, and about `share` held out. Texts with the same first five words stay together."""
    words = [re.findall(r"\w+", text.lower()) for text in rated.text]
    shared = list(takewhile(lambda column: len(set(column)) == 1, zip(*words, strict=False)))  # such as an instruction
    keys = [tuple(one[len(shared) :][:5]) for one in words]
    distinct = list(dict.fromkeys(keys))
    if len(distinct) < 10:
        raise WorkbookError(f"Only {len(distinct)} texts begin differently. To hold some out, give at least 10.")
    held_out = set(random.Random(seed).sample(distinct, int(share * len(distinct))))
    return rated[[key not in held_out for key in keys]], rated[[key in held_out for key in keys]]


def rank_correlation(first: Float[Tensor, "n"], second: Float[Tensor, "n"]) -> float:
    """Return Spearman's correlation: that of the ranks. It is 1 if both put the rows in the same order."""
    return float(spearmanr(first, second).statistic)


class Regressor:
    """A judge: a ridge regression from the sentence vectors of `texts` to their ratings. Call it on other texts."""

    def __init__(self, encoder: SentenceEncoder, texts: Sequence[str], ratings: Sequence[float]) -> None:
        vectors, targets = encoder(texts), torch.tensor(ratings, dtype=torch.float32)
        self.encoder, self.centre, self.mean = encoder, vectors.mean(0), targets.mean()
        x, y = vectors - self.centre, targets - self.mean
        self.weights = torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ y)

    def __call__(self, texts: Sequence[str]) -> Float[Tensor, "texts"]:
        return (self.encoder(texts) - self.centre) @ self.weights + self.mean
