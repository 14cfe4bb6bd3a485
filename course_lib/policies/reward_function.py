"""A reward model, which is an adapter and a scalar head on a frozen base; and the function of texts that it gives."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from course_lib.core.chat import as_read, check_plain, marked_tokens, naming_row
from course_lib.core.episodes import Episodes, build_episodes, shorten
from course_lib.core.errors import WorkbookError
from course_lib.core.heads import ScalarHead
from course_lib.core.judges import Judge
from course_lib.core.messages import Row, read_messages, with_usual_roles
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import load_language_model
from course_lib.core.rewards import EpisodeReward
from course_lib.policies.adapters import load_adapter, save_adapter
from course_lib.runtime.digests import digest
from course_lib.runtime.storage import atomic_folder, read_record, saving, write_record


def last_positions(attention_mask: Bool[Tensor, "batch time"]) -> Int[Tensor, "batch"]:
    """Where each row's last real token is, whichever side the padding is on."""
    return (attention_mask * torch.arange(attention_mask.shape[1], device=attention_mask.device)).argmax(1)


class RewardModel(EpisodeReward):
    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model, self.head = model, ScalarHead(model.embeddings.shape[1]).to(model.device)

    def last_states(self, episodes: Episodes) -> Float[Tensor, "batch width"]:
        """Only the last token's state has seen the whole text."""
        episodes = episodes.to(self.model.device)
        starts = torch.arange(len(episodes), device=self.model.device) * episodes.tokens.shape[1]
        last = starts + last_positions(episodes.attention_mask)
        return self.model.states_at(episodes.tokens, episodes.lengths, last)

    def forward(self, episodes: Episodes) -> Float[Tensor, "batch"]:
        return self.head(self.last_states(episodes))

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
            reading = {"chat_format": self.model.chat_format, "string_prompt": self.model.string_prompt}
            write_record(scratch / "reward.json", {"offset": offset, "base": base, **reading})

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
        model.chat_format = record.get("chat_format", "format_1")
        model.string_prompt = record.get("string_prompt", "text")
        reward = cls(model)
        reward.head.weight.copy_(weight[0])
        reward.head.bias.fill_(record.get("offset", 0.0))
        return reward.requires_grad_(False)


def _base_digest(model: LanguageModel, whole: bool) -> str:
    """Of all the base's weights, or only of its output matrix, which quantising leaves alone."""
    weights = [weight for name, weight in model.network.named_parameters() if ".lora_" not in name]
    some = [weight.flatten()[::997] for weight in (weights if whole else [model.embeddings])]
    return digest([one.float() if one.dtype == torch.bfloat16 else one for one in some])


class RewardFunction(Judge):
    """From a list of whole texts, each with its prompt, or of conversations, to a list of numbers."""

    def __init__(self, reward: RewardModel, max_tokens: int) -> None:
        super().__init__()
        self.reward, self.max_tokens = reward, max_tokens

    def forward(self, texts: Sequence[Any]) -> list[float]:
        if isinstance(texts, str) or not all(isinstance(text, str | list) for text in texts):
            raise WorkbookError(
                'A reward function takes a list of strings, such as ["The film was good."], or of conversations.'
            )
        chats = {n: read_messages(one, f"Conversation {n}") for n, one in enumerate(texts) if isinstance(one, list)}
        return self.score_rows([Row([], chats[n]) if n in chats else Row("", one) for n, one in enumerate(texts)])

    def score_rows(self, rows: Sequence[Row]) -> list[float]:
        model = self.reward.model
        if model.string_prompt != "text" and not all(as_read(model, row).is_chat for row in rows):
            warnings.warn("This reward model was trained on conversations, but is given plain text.", stacklevel=2)
        return self.reward.score(encode_for_scoring(model, rows, self.max_tokens)).tolist() if len(rows) else []


def holds_reward_function(folder: Path) -> bool:
    return (folder / "reward" / "reward.json").exists()


def load_reward_function(output_dir: str | Path) -> RewardFunction:
    folder = Path(output_dir).expanduser()
    config = read_record(folder / "run.json")["config"]
    is_halved = read_record(folder / "reward" / "reward.json")["base"]["bits"] == 16  # quantised weights say so
    precision = config.get("precision", "auto")
    base = load_language_model(folder / "sft", precision, 16 if is_halved else None, use_safetensors=True)
    return RewardFunction(RewardModel.load(folder / "reward", base), config.get("max_tokens", base.context))


def encode_for_scoring(model: LanguageModel, rows: Sequence[Row | str], max_tokens: int) -> Episodes:
    """A long text loses its middle: two responses to one prompt differ at the end."""
    limit = max(min(max_tokens, model.context), 2)
    wholes = [_whole(model, as_read(model, row) if isinstance(row, Row) else Row("", row)) for row in rows]
    cut = [[*shorten(tokens[:-1] or [model.eos_id], limit - 1), tokens[-1]] for tokens in wholes]
    return build_episodes([row[:1] for row in cut], [row[1:] for row in cut], model.eos_id)


def _whole(model: LanguageModel, row: Row) -> list[int]:
    """With any turns after the assistant's last. The score is read at the last token."""
    if model.template and row.is_chat:
        with naming_row(row):
            return model.template.whole(with_usual_roles(row.messages), **row.options)
    if model.template and model.template.written_out(row.text) is not None:
        return [token for token, _ in marked_tokens(model, [row])[0]]
    if row.is_chat and model.chat_format == "plain":
        check_plain(row)
    return [*model.encode_prompts([row.text])[0], model.eos_id]
