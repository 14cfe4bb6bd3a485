"""A policy that is a LoRA adapter on a frozen base."""

from pathlib import Path
from typing import Any, Self

from course_lib.core.models import LanguageModel
from course_lib.methods.adapters import Tuning, load_adapter, save_adapter
from course_lib.methods.policy import Sampling, TextPolicy, load_saved_model


class AdapterPolicy(TextPolicy):
    """Saved as `model/`, the base, and `adapter/`, which plain `peft` loads onto it."""

    kind = "adapter"
    parts = ("adapter/adapter_config.json", "adapter/adapter_model.safetensors")

    def __init__(self, model: LanguageModel, base: LanguageModel, sampling: Sampling | None = None) -> None:
        super().__init__(model, sampling)
        self.base = base

    @classmethod
    def load(cls, folder: Path, record: dict[str, Any]) -> Self:
        base = load_saved_model(folder, record)
        return cls(load_adapter(base, folder / "adapter")[0], base, Sampling(**record["sampling"]))

    def _save_more(self, folder: Path, final: Path) -> None:
        save_adapter(self.model, folder / "adapter", base_name=str(final.resolve() / "model"))


def tuned_policy(model: LanguageModel, base: LanguageModel, tuning: Tuning, sampling: Sampling | None) -> TextPolicy:
    return AdapterPolicy(model, base, sampling) if tuning == "lora" else TextPolicy(model, sampling)
