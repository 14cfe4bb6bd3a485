"""A sentence encoder: texts that mean alike get vectors that point alike."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AutoModel

from course_lib.core import ranks
from course_lib.core.pretrained import load_pretrained


class SentenceEncoder(nn.Module):
    """The mean of a BERT-like model's last states, scaled to length 1, as sentence-transformers models are trained."""

    def __init__(self, name: str | Path) -> None:
        super().__init__()
        self.network, self.tokenizer = load_pretrained(AutoModel, name)
        self.limit = min(self.tokenizer.model_max_length, self.network.config.max_position_embeddings)
        self.tokenizer.padding_side = "right"  # padding on the left would shift a short text's positions

    @torch.no_grad()
    def forward(self, texts: Sequence[str]) -> Float[Tensor, "texts width"]:
        texts = list(texts)

        def encode(rows: ranks.Rows) -> Float[Tensor, "rows width"]:
            batch = [texts[row] for row in rows]
            inputs = self.tokenizer(batch, padding=True, truncation=True, max_length=self.limit, return_tensors="pt")
            states = self.network(**inputs.to(self.network.device)).last_hidden_state
            return F.normalize((states * inputs.attention_mask[..., None]).sum(1), dim=1)

        by_length = torch.tensor([len(text) for text in texts]).argsort(stable=True)  # for little padding
        vectors = ranks.shared(encode, by_length, 64, "Encoding" if len(texts) > 1000 else None)
        return vectors.view(len(texts), self.network.config.hidden_size)
