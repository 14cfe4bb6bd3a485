"""Pretrained models that score or embed text. Each has its own tokenizer, so it suits any policy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForSequenceClassification

from course_lib.core import ranks
from course_lib.core.devices import autocast, has_native_bf16
from course_lib.core.errors import WorkbookError
from course_lib.core.fast.products import rounding_once
from course_lib.core.messages import Row, with_usual_roles
from course_lib.core.pretrained import DTYPES, PROBE, Precision, check_accuracy, load_pretrained
from course_lib.core.templates import Template


class Judge(nn.Module):
    """A model that stays frozen while the policy trains."""


class Classifier(Judge):
    """A sentiment classifier, or a reward model with one output."""

    def __init__(self, name: str | Path, precision: Precision = "auto", bits: int | None = None) -> None:
        super().__init__()
        self.network, self.tokenizer = load_pretrained(AutoModelForSequenceClassification, name, bits)
        self.positive = positive_label(self.network.config.id2label, name)
        self.dtype = torch.float32
        self.limit = min(self.tokenizer.model_max_length, getattr(self.network.config, "max_position_embeddings", 512))
        self.tokenizer.truncation_side = "left"  # what is being judged comes last

        probe = ["ok", PROBE]
        exact = torch.cat([self._score_texts([text]) for text in probe])
        self.can_pad = self._choose_padding(probe, exact)
        self.dtype = _dtype_for(self.network, precision)
        if precision in ("bf16", "fp16"):
            check_accuracy(float((self._score_texts(probe[1:]) - exact[1:]).abs()), name, precision)

    @torch.no_grad()
    def log_odds(self, texts: Sequence[str], label: str | None = None) -> Float[Tensor, "texts"]:
        """Return log(P(positive) / P(anything else)), or a reward model's one output."""
        texts = list(texts)
        order = _by_length(self.tokenizer, texts)
        size = 32 if self.can_pad else 1
        with rounding_once():
            return ranks.shared(lambda rows: self._score_texts([texts[row] for row in rows]), order, size, label)

    def probability(self, texts: Sequence[str], label: str | None = None) -> Float[Tensor, "texts"]:
        return self.log_odds(texts, label).sigmoid()

    forward = log_odds

    def score_rows(self, rows: Sequence[Row]) -> Float[Tensor, "rows"]:
        """Return `log_odds` of rows. Conversations go through the chat template, if there is one."""
        if not (self.tokenizer.chat_template and all(row.is_chat for row in rows)):
            return self([row.text for row in rows])
        template = Template(self.tokenizer)
        size = 8 if self.can_pad else 1
        chats = [with_usual_roles(row.messages) for row in rows]
        tokens = [template.whole(chat, **row.options)[-self.limit :] for chat, row in zip(chats, rows, strict=True)]
        batches = ({"input_ids": tokens[first : first + size]} for first in range(0, len(rows), size))
        padded = (self.tokenizer.pad(batch, padding=size > 1, return_tensors="pt") for batch in batches)
        return torch.cat([self._score_tokens(batch) for batch in padded])

    def _score_texts(self, texts: list[str]) -> Float[Tensor, "texts"]:
        if not self.tokenizer.num_special_tokens_to_add():  # an empty text would have no token
            texts = [text or self.tokenizer.eos_token or " " for text in texts]
        options = {"padding": len(texts) > 1, "truncation": True, "max_length": self.limit}
        return self._score_tokens(self.tokenizer(texts, **options, return_tensors="pt"))

    @torch.no_grad()
    def _score_tokens(self, inputs: Any) -> Float[Tensor, "texts"]:
        with autocast(self.network.device, self.dtype):
            logits = self.network(**inputs.to(self.network.device)).logits.float().cpu()
        others = logits.index_fill(1, torch.tensor(self.positive), -torch.inf)
        return logits[:, self.positive] - (others.logsumexp(1) if logits.shape[1] > 1 else 0)

    def _choose_padding(self, texts: list[str], alone: Float[Tensor, "texts"]) -> bool:
        """Set the padding side that leaves the scores unchanged. Return whether there is one."""
        if self.tokenizer.pad_token is None or self.network.config.pad_token_id is None:
            return False
        rounding = 0.1 if hasattr(self.network, "hf_quantizer") else 1e-3  # int8 scales by batch
        for side in ("right", "left"):
            self.tokenizer.padding_side = side
            if torch.allclose(self._score_texts(texts), alone, atol=rounding, rtol=1e-3):
                return True
        return False


def _dtype_for(network: Any, precision: Precision) -> torch.dtype:
    """Return the dtype to compute in. "auto" is bf16 only for BERTs: some decoders fail in it."""
    if precision in DTYPES:
        return DTYPES[precision]
    is_fp32 = network.dtype == torch.float32 and not hasattr(network, "hf_quantizer")
    is_safe = "bert" in network.config.model_type and is_fp32
    return torch.bfloat16 if is_safe and has_native_bf16(network.device) else torch.float32


def _by_length(tokenizer: Any, texts: list[str]) -> ranks.Indices:
    """Return the texts' indices from the shortest up, so that batches need little padding."""
    lengths = [len(tokenizer(text, verbose=False).input_ids) for text in texts]
    return torch.tensor(lengths).argsort(stable=True)


def positive_label(labels: dict[int, str], name: object) -> int:
    """Return the index of the output that means "positive"."""
    for index, label in labels.items():
        if label.lower() in ("positive", "pos") or len(labels) == 1:
            return index
    if list(labels.values()) == ["LABEL_0", "LABEL_1"]:
        return 1
    raise WorkbookError(
        f"The model {str(name)!r} has the labels {list(labels.values())[:6]}, and none is 'positive'. "
        "Choose a sentiment classifier, or a reward model with one output."
    )


class SentenceEncoder(Judge):
    """A sentence-transformers model: the mean of the last hidden states, scaled to length 1."""

    def __init__(self, name: str | Path, precision: Precision = "fp32") -> None:
        super().__init__()
        self.network, self.tokenizer = load_pretrained(AutoModel, name)
        self.dtype = _dtype_for(self.network, precision)
        self.limit = min(self.tokenizer.model_max_length, self.network.config.max_position_embeddings)
        self.tokenizer.padding_side = "right"  # padding on the left would shift a short text's positions

    @torch.no_grad()
    def forward(self, texts: Sequence[str]) -> Float[Tensor, "texts width"]:
        texts = list(texts)

        def encode(rows: ranks.Indices) -> Float[Tensor, "rows width"]:
            batch = [texts[row] for row in rows]
            inputs = self.tokenizer(batch, padding=True, truncation=True, max_length=self.limit, return_tensors="pt")
            with autocast(self.network.device, self.dtype):
                states = self.network(**inputs.to(self.network.device)).last_hidden_state.float()
            return F.normalize((states * inputs.attention_mask[..., None]).sum(1), dim=1)

        label = "Encoding" if len(texts) > 1000 else None
        vectors = ranks.shared(encode, _by_length(self.tokenizer, texts), 64, label)
        return vectors.view(len(texts), self.network.config.hidden_size)
