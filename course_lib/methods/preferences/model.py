"""A reward model: an adapter and a scalar head on a frozen language model."""

import json
from pathlib import Path
from typing import Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from course_lib.core import ranks
from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.heads import ScalarHead
from course_lib.core.models import LanguageModel
from course_lib.methods.adapters import load_adapter, save_adapter
from course_lib.runtime.digests import digest
from course_lib.runtime.storage import atomic_folder, read_record, saving, write_record


def last_positions(attention_mask: Bool[Tensor, "batch time"]) -> Int[Tensor, "batch"]:
    """Where each row's last real token is, whichever side the padding is on."""
    return (attention_mask * torch.arange(attention_mask.shape[1], device=attention_mask.device)).argmax(1)


class RewardModel(nn.Module):
    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model, self.head = model, ScalarHead(model.embeddings.shape[1]).to(model.device)

    def last_states(self, episodes: Episodes) -> Float[Tensor, "batch width"]:
        """Only the last token's state has seen the whole text."""
        hidden = self.model.hidden(episodes.tokens, None)
        return hidden[torch.arange(len(episodes)), last_positions(episodes.attention_mask)]

    def forward(self, episodes: Episodes) -> Float[Tensor, "batch"]:
        return self.head(self.last_states(episodes))

    @torch.no_grad()
    def score(self, episodes: Episodes) -> Float[Tensor, "batch"]:
        """For any number of episodes, a few at a time."""
        by_length = episodes.lengths.argsort(stable=True).cpu()
        return ranks.shared(lambda rows: self(episodes[rows].to(self.model.device)), by_length, 32)

    @torch.no_grad()
    def save(self, folder: Path, base_name: str) -> None:
        """A `peft` adapter for sequence classification. Its head has no bias, so that goes in `reward.json`."""
        weight = self.head.weight / self.head.scale.std
        with saving(folder), atomic_folder(folder) as scratch:
            save_adapter(self.model, scratch, base_name, head=weight[None])
            offset = float(self.head.bias - weight @ self.head.scale.mean)
            base = {
                "bits": self.model.bits,
                "whole": _base_digest(self.model, True),
                "output": _base_digest(self.model, False),
            }
            write_record(scratch / "reward.json", {"offset": offset, "base": base})

    @classmethod
    @torch.no_grad()
    def load(cls, folder: Path, base: LanguageModel) -> Self:
        """An adapter saved by `save`, or by `peft` for a classifier with one output. It must be for this `base`."""
        record = read_record(folder / "reward.json") if (folder / "reward.json").exists() else {}
        model, weight = load_adapter(base, folder)
        theirs = json.loads((folder / "adapter_config.json").read_text(encoding="utf-8"))["base_model_name_or_path"]
        if record:
            whole = record["base"]["bits"] == base.bits
            fits = record["base"]["whole" if whole else "output"] == _base_digest(base, whole)
        else:
            fits = Path(theirs or "").name == Path(base.network.name_or_path).name
        if not fits:
            raise WorkbookError(
                f"The reward adapter in {folder} was trained on another base, {theirs!r}, whose weights are not this "
                "model's. Give that base as sft_model, or train a new reward model."
            )
        if weight is None or weight.shape != (1, base.embeddings.shape[1]):
            raise WorkbookError(f"The adapter in {folder} is no reward model: it has no head with one output.")
        reward = cls(model)
        reward.head.weight.copy_(weight[0])
        reward.head.bias.fill_(record.get("offset", 0.0))
        return reward.requires_grad_(False)


def _base_digest(model: LanguageModel, whole: bool) -> str:
    """Of all the base's weights, or only of its output matrix, which quantising leaves alone."""
    weights = [weight for name, weight in model.network.named_parameters() if ".lora_" not in name]
    return digest([weight.flatten()[::997] for weight in (weights if whole else [model.embeddings])])
