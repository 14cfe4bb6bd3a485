"""Stories, and a critic that says how well one fits a review sentence (after CARP, Matiana et al. 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from course_lib.core.judges import SentenceEncoder

# Written for this workbook. No person and no deed is in both lists.
TRAINING_OPENINGS = tuple(
    f"{who} {did}"
    for who in ("One day, a girl", "The old man", "That night, she", "The two brothers", "At last, he", "Her mother")
    for did in ("went", "found", "saw", "heard", "came", "opened", "took", "felt")
)
HELD_OUT_OPENINGS = tuple(
    f"{who} {did}"
    for who in ("The little boy", "Next morning, they", "The young woman", "Years later, the farmer")
    for did in ("walked", "looked", "met", "got")
)


@dataclass(frozen=True)
class StoryCritic:
    """A dual encoder: story and review are each made a vector on their own, and the score is their cosine."""

    encoder: SentenceEncoder
    review: str

    def __call__(self, stories: Sequence[str]) -> Float[Tensor, "stories"]:
        return self.encoder(stories) @ self.encoder([self.review])[0]
