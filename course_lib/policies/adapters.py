"""LoRA adapters, through `peft`.

The policy, the reward model and the value model are each a separate `LanguageModel` that shares the frozen base's
weights and adds its own adapter. The base itself is the model "with adapters off". Nothing is ever switched, so
nothing can be left in the wrong state.
"""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from course_lib.core.devices import within_memory
from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.fast.layers import speed_up_adapter
from course_lib.core.models import LanguageModel
from course_lib.runtime.checkpoints import fill_weights, save_weights
from course_lib.runtime.config import Config, Count, Positive, Range

Tuning = Literal["lora", "full"]
PREFIX = "base_model.model."  # of every name in one of peft's files


@dataclass(frozen=True)
class Lora(Config):
    rank: Count = 8
    alpha: Positive = 32
    dropout: Annotated[float, Range(0, 0.99)] = 0.0  # in supervised training; PPO's ratio could not bear it
    layers: Literal["attention", "all"] = "all"  # which linear layers are adapted


def add_adapter(base: LanguageModel, lora: Lora) -> LanguageModel:
    """`base` with a new, trainable adapter that changes nothing yet. `base` is left as it is."""
    from peft import LoraConfig  # takes seconds, which lessons without adapters need not pay

    layers = {
        name: layer for name, layer in base.network.base_model.named_modules() if isinstance(layer, nn.Linear | Conv1D)
    }
    chosen = [name for name in layers if lora.layers == "all" or re.search("attn|attention", name.lower())]
    names = {re.sub(r".*\.\d+\.", "", name) for name in chosen}
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=sorted(names),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    return _inject(base, config)


def copy_adapter(base: LanguageModel, source: LanguageModel) -> LanguageModel:
    """`base` with a trainable copy of the adapter of `source`."""
    config = copy.deepcopy(source.network.peft_config["default"])
    config.inference_mode = False
    model = _inject(base, config)
    fill_weights(adapter_weights(model), adapter_weights(source), "the adapter")
    return model


def _inject(base: LanguageModel, config: Any) -> LanguageModel:
    from peft import inject_adapter_in_model

    model = base.sharing_weights().requires_grad_(False)
    with warnings.catch_warnings(action="ignore"):  # peft announces each default that it corrects
        inject_adapter_in_model(config, model.network)
    speed_up_adapter(model, config)
    return model.eval()


def trainable_copy(base: LanguageModel, tuning: Tuning, lora: Lora, n_layers: int | None = None) -> LanguageModel:
    if tuning == "lora":
        return add_adapter(base, lora)
    if base.bits:
        raise WorkbookError("The weights of an 8-bit or 4-bit model cannot be trained. Set tuning to 'lora'.")
    model = within_memory(copy.deepcopy, base)
    model.unfreeze(n_layers)
    return model


def merged(model: LanguageModel) -> LanguageModel:
    """A plain model, with the adapter folded into weights of its own."""
    model = copy.deepcopy(model).requires_grad_(False)
    for name, layer in list(model.network.named_modules()):
        if hasattr(layer, "base_layer"):
            layer.merge()
            model.network.set_submodule(name, layer.base_layer)
    del model.network.peft_config
    return model


@contextmanager
def adapter_dropout(model: LanguageModel) -> Iterator[None]:
    """Models are always in evaluation mode. This turns on the adapter's dropout, and no other, for a while."""
    dropouts = nn.ModuleList(layer for name, layer in model.named_modules() if name.endswith("lora_dropout"))
    dropouts.train()
    try:
        yield
    finally:
        dropouts.eval()


def adapter_weights(model: LanguageModel) -> dict[str, Tensor]:
    """By the names that they have in peft's files."""
    weights = model.network.named_parameters()
    return {PREFIX + name.replace(".default.", "."): weight for name, weight in weights if ".lora_" in name}


def save_adapter(model: LanguageModel, folder: Path, base_name: str, head: Tensor | None = None) -> None:
    """As `peft` would. With a `head`, it is the adapter of a sequence classifier with one output."""
    config = copy.deepcopy(model.network.peft_config["default"])
    config.base_model_name_or_path, config.inference_mode = base_name, True
    config.task_type, config.modules_to_save = ("CAUSAL_LM", None) if head is None else ("SEQ_CLS", ["score"])
    config.save_pretrained(folder)
    heads = {} if head is None else {f"{PREFIX}score.weight": head}
    save_weights(adapter_weights(model) | heads, folder / "adapter_model.safetensors")


def load_adapter(base: LanguageModel, folder: Path) -> tuple[LanguageModel, Tensor | None]:
    """`base` with the LoRA adapter in `folder`, frozen, and its head's weight if it has one."""
    from peft import LoraConfig

    try:
        stored = load_file(folder / "adapter_model.safetensors")
        config = LoraConfig.from_pretrained(str(folder))
        config.task_type = config.modules_to_save = None
        model = _inject(base, config)
        head = stored.pop(f"{PREFIX}score.weight", None)
        fill_weights(adapter_weights(model), stored, "It")
    except (OSError, SafetensorError, ValueError, TypeError) as error:
        raise WorkbookError(f"The adapter in {folder} is damaged, or for another base. {first_line(error)}") from error
    return model.requires_grad_(False), head
