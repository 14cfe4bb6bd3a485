"""A separate model that scores text: a sentiment classifier, or a reward model with one output."""

from collections.abc import Sequence
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from course_lib.core import ranks
from course_lib.core.devices import autocast, has_native_bf16
from course_lib.core.errors import WorkbookError
from course_lib.core.pretrained import DTYPES, Precision, load_pretrained


class Classifier(nn.Module):
    """Reads text with its own tokenizer, so it can judge any language model."""

    def __init__(self, name: str | Path, precision: Precision = "auto", bits: int | None = None) -> None:
        super().__init__()
        self.network, self.tokenizer = load_pretrained(AutoModelForSequenceClassification, name, bits)
        self.positive = positive_label(self.network.config.id2label, name)
        # Decoders are left in fp32, since some of them lose all accuracy in bf16.
        is_safe = has_native_bf16(self.network.device) and "bert" in self.network.config.model_type and bits is None
        self.dtype = DTYPES.get(precision, torch.bfloat16 if is_safe else torch.float32)
        self.limit = min(self.tokenizer.model_max_length, getattr(self.network.config, "max_position_embeddings", 512))
        self.tokenizer.truncation_side = "left"  # what is being judged comes last

    @torch.no_grad()
    def log_odds(self, texts: Sequence[str], label: str | None = None) -> Float[Tensor, "texts"]:
        """log(P(positive) / P(anything else)), or a reward model's one output."""
        can_pad = self.tokenizer.pad_token is not None and self.network.config.pad_token_id is not None

        def judge(rows: ranks.Rows) -> Float[Tensor, "rows"]:
            batch, device = [texts[row] for row in rows], self.network.device
            inputs = self.tokenizer(batch, padding=can_pad, truncation=True, max_length=self.limit, return_tensors="pt")
            with autocast(device, self.dtype):
                logits = self.network(**inputs.to(device)).logits.float().cpu()
            others = logits.index_fill(1, torch.tensor(self.positive), -torch.inf)
            return logits[:, self.positive] - (others.logsumexp(1) if logits.shape[1] > 1 else 0)

        by_length = torch.tensor([len(text) for text in texts]).argsort(stable=True)  # for little padding
        return ranks.shared(judge, by_length, 32 if can_pad else 1, label)

    def probability(self, texts: Sequence[str], label: str | None = None) -> Float[Tensor, "texts"]:
        return self.log_odds(texts, label).sigmoid()

    forward = log_odds


def positive_label(labels: dict[int, str], name: object) -> int:
    for index, label in labels.items():
        if label.lower() in ("positive", "pos") or len(labels) == 1:
            return index
    if list(labels.values()) == ["LABEL_0", "LABEL_1"]:
        return 1
    raise WorkbookError(
        f"The model {str(name)!r} has the labels {list(labels.values())[:6]}, and none is 'positive'. "
        "Choose a sentiment classifier, or a reward model with one output."
    )
