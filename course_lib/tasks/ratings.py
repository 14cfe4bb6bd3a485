"""Rated image captions: generated ones, and two ways to judge a policy that has only ratings to go on."""

import random
from collections.abc import Callable, Sequence

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core.judges import SentenceEncoder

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
OPENINGS = ("A picture of", "An image of", "A view of", "A scene with", "A study of", "A close look at")
NOISE = 1.0


def generated_ratings(count: int, seed: int) -> pd.DataFrame:
    """Captions with ratings from 1 to 10: the sum of their phrases' effects, and noise."""
    generator, rows = random.Random(seed), []
    for _ in range(count):
        subject, setting = generator.choice(list(SUBJECTS)), generator.choice(list(SETTINGS))
        styles = generator.sample(list(STYLES), generator.randint(1, 2))
        rating = 5.5 + SUBJECTS[subject] + SETTINGS[setting] + sum(map(STYLES.__getitem__, styles))
        text = f"{generator.choice(OPENINGS)} a {subject} {setting}, {', '.join(styles)}"
        rows.append((text, min(max(round(generator.gauss(rating, NOISE)), 1), 10)))
    return pd.DataFrame(rows, columns=["text", "rating"])


def rank_correlation(first: Float[Tensor, "n"], second: Float[Tensor, "n"]) -> float:
    """Spearman's: the correlation of the ranks. Equal values share the mean of their ranks."""

    def ranks(values: Tensor) -> Tensor:
        ordered = values.sort().values
        return (torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)).float()

    return float(torch.corrcoef(torch.stack([ranks(first), ranks(second)]))[0, 1])


def ridge(features: Float[Tensor, "n width"], targets: Float[Tensor, "n"], penalty: float) -> Float[Tensor, "width"]:
    """The weights w that minimise |features·w − targets|² + penalty·|w|²."""
    return torch.linalg.solve(features.T @ features + penalty * torch.eye(features.shape[1]), features.T @ targets)


class Regressor:
    """Predicts a rating from a sentence vector. It shares neither its model nor its rows with the policy."""

    def __init__(
        self,
        encoder: SentenceEncoder,
        texts: Sequence[str],
        ratings: Sequence[float],
        ridge: Callable[..., Tensor] = ridge,
    ) -> None:
        vectors, targets = encoder(texts), torch.tensor(ratings)
        self.encoder, self.centre, self.mean = encoder, vectors.mean(0), targets.mean()
        self.weights = ridge(vectors - self.centre, targets - self.mean, 1.0)

    def __call__(self, texts: Sequence[str]) -> Float[Tensor, "texts"]:
        return (self.encoder(texts) - self.centre) @ self.weights + self.mean
