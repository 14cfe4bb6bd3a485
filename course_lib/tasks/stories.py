"""The openings of stories, for a model to continue."""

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
