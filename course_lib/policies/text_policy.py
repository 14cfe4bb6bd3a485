"""A trained model as its users meet it: text in, text out, and a folder to keep it in."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic.dataclasses import dataclass
from torch import nn

from course_lib.core.chat import continuations, prompt_texts, prompt_tokens
from course_lib.core.episodes import Episodes, Tokens
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import (
    Precision,
    load_language_model,
    precision_record,
    restore_precision,
    save_language_model,
)
from course_lib.core.sampler import sample
from course_lib.policies import exporting
from course_lib.policies.adapters import Tuning, has_adapter, load_adapter, save_adapter, without_adapter
from course_lib.runtime.config import Config, Count, NonNegative, Whole
from course_lib.runtime.digests import digest
from course_lib.runtime.identity import changes
from course_lib.runtime.storage import atomic_folder, is_sound, read_record, saving, write_record

MODEL_PARTS = ("model/config.json", "model/tokenizer_config.json", "model/*.safetensors")
ADAPTER_PARTS = ("adapter/adapter_config.json", "adapter/adapter_model.safetensors")
N_SAMPLES = 8  # in a tracker's table
DEFAULT: Any = ...  # "as the policy was saved"; None cannot say that, since top_k=None means every token


@dataclass(frozen=True)
class Sampling(Config):
    max_new_tokens: Count = 20
    temperature: NonNegative = 1.0
    top_k: Count | None = None
    seed: Whole = 0


class TextPolicy:
    """A language model, and the sampling settings that it uses unless told otherwise."""

    kind: ClassVar[str] = "text"
    parts: ClassVar[tuple[str, ...]] = ()  # its files beside model/ and adapter/

    def __init__(self, model: LanguageModel, sampling: Sampling | None = None) -> None:
        self.model, self.sampling = model, sampling or Sampling()
        self.base = model  # what is stored as model/, less any adapter

    def generate(
        self,
        prompts: Sequence[str],
        *,
        max_new_tokens: int = DEFAULT,
        temperature: float = DEFAULT,
        top_k: int | None = DEFAULT,
        seed: int = DEFAULT,
    ) -> list[str]:
        """One continuation for each prompt, without the prompt."""
        return self._generate(prompts, max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, seed=seed)

    def sample(self, prompts: Sequence[str], *, label: str | None = None, **changes: Any) -> Episodes:
        """Like `generate`, but returns episodes. `label` names a progress bar."""
        return self.continued(self._encode(prompts), label=label, **changes)

    def continued(self, prompts: Sequence[Tokens], *, label: str | None = None, **changes: Any) -> Episodes:
        """Like `sample`, for prompts that are tokens already."""
        return sample(self.model, prompts, **asdict(self.sampling.updated(changes)), label=label)

    def save(self, path: str | Path) -> None:
        """Write a self-contained folder of safetensors and JSON. Its `model/` also opens in plain `transformers`."""
        path = Path(path).expanduser()
        if path.exists() and not (path / "policy.json").exists() and (path.is_file() or any(path.iterdir())):
            raise WorkbookError(f"{path} exists and is not a policy. Nothing was overwritten. Choose another folder.")
        with saving(path), atomic_folder(path) as folder:
            save_language_model(without_adapter(self.base), folder / "model")
            if has_adapter(self.model):
                save_adapter(self.model, folder / "adapter", base_name=str(path.resolve() / "model"))
            self._save_more(folder, path)
            allowed = None if self.model.allowed is None else self.model.allowed.nonzero().tolist()
            more = {**precision_record(self.model), "weights": self._digest(), "allowed_pairs": allowed}
            more |= {"chat_format": self.model.chat_format, "string_prompt": self.model.string_prompt}
            more |= {"bits": self.model.bits}
            write_record(folder / "policy.json", self._record() | more)

    def export(self, folder: str | Path) -> None:
        """Write a folder for plain `transformers`: merged fp32 weights, tokenizer, chat template and stop tokens."""
        own = self.sampling
        exporting.export(self.model, Path(folder).expanduser(), own.max_new_tokens, own.temperature, own.top_k)

    def is_saved_in(self, folder: Path, by_weights: bool = True) -> bool:
        """Whether `folder` holds this policy, whole. Only `by_weights` tells it from another of the same kind."""
        with suppress(WorkbookError):
            wanted = self._record() | ({"weights": self._digest()} if by_weights else {})
            parts = (*MODEL_PARTS, *ADAPTER_PARTS * has_adapter(self.model), *self.parts)
            is_whole = all(is_sound(folder, name) for name in parts)
            return is_whole and not changes(wanted, read_record(folder / "policy.json"))
        return False

    @classmethod
    def load(cls, folder: Path, record: dict[str, Any]) -> Self:
        return cls(load_saved_model(folder, record), Sampling(**record["sampling"]))

    def _record(self) -> dict[str, Any]:
        """What `load` needs to know. A subclass adds to it."""
        # An earlier release would overlook these two. It refuses a kind that it does not know, such as "ilql+adapter".
        extras = {"adapter": has_adapter(self.model), "template": self.model.chat_format == "template"}
        kind = "+".join([self.kind, *(name for name, has_it in extras.items() if has_it and name != self.kind)])
        return {"kind": kind, "sampling": asdict(self.sampling)}

    def _digest(self) -> str:
        parts = vars(self) | {"base": without_adapter(self.base)}
        return digest([part for part in parts.values() if isinstance(part, nn.Module)])

    def _save_more(self, folder: Path, final: Path) -> None:
        """A subclass writes its own `parts` in `folder`, which is soon to be `final`."""

    def _generate(self, prompts: Sequence[str], **settings: Any) -> list[str]:
        if not isinstance(prompts, str) and len(prompts) == 0:
            return []
        changes = {name: value for name, value in settings.items() if value is not DEFAULT}
        return continuations(self.model, self.sample(prompts, **changes))

    def _encode(self, prompts: Sequence[str]) -> Sequence[Tokens]:
        return prompt_tokens(self.model, prompts)


def sample_table(policy: TextPolicy, prompts: Sequence[Tokens]) -> dict[str, list[Any]]:
    """What the policy makes of the first few prompts, for a tracker."""
    model, prompts = policy.model, prompts[:N_SAMPLES]
    room = max(1, min(policy.sampling.max_new_tokens, model.context - model.is_causal * max(map(len, prompts))))
    episodes = policy.continued(prompts, max_new_tokens=room)
    return {"prompt": prompt_texts(model, episodes), "response": continuations(model, episodes)}


def load_saved_model(folder: Path, record: dict[str, Any], bits: int | None = None) -> LanguageModel:
    """With its adapter, if it has one. It is in the bits that it was saved in, unless others are given."""
    if not (folder / "model").is_dir():
        raise WorkbookError(f"{folder} has lost its model/ folder. Copy the policy again, whole.")
    is_probed = record["precision"] == "auto" and "computes_in" not in record
    precision: Precision = "auto" if is_probed else "fp32"
    bits = bits or (16 if record.get("bits") == 16 else None)  # quantised weights say so themselves
    model = load_language_model(folder / "model", precision, bits, seq2seq=True, use_safetensors=True)
    restore_precision(model, record)
    model.chat_format, model.string_prompt = record.get("chat_format", "format_1"), record.get("string_prompt", "text")
    if record["allowed_pairs"] is not None:
        model.allowed = torch.zeros(len(model.embeddings), len(model.embeddings), dtype=torch.bool, device=model.device)
        model.allowed[tuple(torch.tensor(record["allowed_pairs"]).T)] = True
    return load_adapter(model, folder / "adapter")[0] if "adapter" in record["kind"].split("+") else model


class AdapterPolicy(TextPolicy):
    """Saved as `model/`, the base, and `adapter/`, which plain `peft` loads onto it."""

    kind = "adapter"

    def __init__(self, model: LanguageModel, base: LanguageModel, sampling: Sampling | None = None) -> None:
        super().__init__(model, sampling)
        self.base = base

    @classmethod
    def load(cls, folder: Path, record: dict[str, Any]) -> Self:
        model = load_saved_model(folder, record)
        return cls(model, without_adapter(model), Sampling(**record["sampling"]))


def tuned_policy(model: LanguageModel, base: LanguageModel, tuning: Tuning, sampling: Sampling | None) -> TextPolicy:
    return AdapterPolicy(model, base, sampling) if tuning == "lora" else TextPolicy(model, sampling)
