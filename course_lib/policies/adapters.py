"""LoRA adapters, through `peft`.

The policy, the reward model and the value model are each a separate `LanguageModel` that shares the frozen base's
weights and adds its own adapter. The base itself is the model "with adapters off". Nothing is ever switched, so
nothing can be left in the wrong state.

Weights in 16 bits or fewer would round an adapter away if it were merged. Such a base keeps its adapter, frozen, and a
new one is stacked on top. When training is over the two become one, whose rank is the sum of theirs.
"""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import Field
from pydantic.dataclasses import dataclass
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from course_lib.core.devices import within_memory
from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.fast.layers import blocks_of, speed_up_adapter
from course_lib.core.models import LanguageModel
from course_lib.runtime.checkpoints import fill_weights, save_weights
from course_lib.runtime.config import Config, Count, Positive

Tuning = Literal["lora", "full"]
PREFIX = "base_model.model."  # of every name in one of peft's files


@dataclass(frozen=True)
class Lora(Config):
    rank: Count = 8
    alpha: Positive = 32
    dropout: Annotated[float, Field(ge=0, le=0.99)] = 0.0  # in supervised training; PPO's ratio could not bear it
    layers: Literal["attention", "all"] = "all"  # which linear layers are adapted
    top_blocks: Count | None = None  # at most so many blocks, from the top. Those below then need no backward pass


def add_adapter(base: LanguageModel, lora: Lora) -> LanguageModel:
    """`base` with a new, trainable adapter that changes nothing yet. `base` is left as it is."""
    from peft import LoraConfig  # takes seconds, which lessons without adapters need not pay

    bare = without_adapter(base)
    layers = bare.adaptable_layers()
    if lora.top_blocks:
        top = {layer for stack in bare.stacks for layer in blocks_of(stack)[-lora.top_blocks :].modules()}
        layers = {name: layer for name, layer in layers.items() if layer in top}
    chosen = [name for name in layers if lora.layers == "all" or re.search("attn|attention", name.lower())]
    if not chosen:
        raise WorkbookError("This model has no attention layers to adapt. Set lora.layers to 'all'.")
    names = {re.sub(r".*\.\d+\.", "", name) for name in chosen}
    alike = [name for name, _ in bare.network.named_modules() if f".{name}".endswith(tuple(f".{n}" for n in names))]
    names = names if alike == chosen else set(chosen)  # a short name may also be that of a layer which reads images
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=sorted(names),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    model = _inject(bare, config)
    new = adapted_layers(model)
    for name, old in adapted_layers(base.sharing_weights().requires_grad_(False)).items():
        old.lora_dropout["default"], model.network.has_stacked_adapters = nn.Identity(), True
        model.network.set_submodule(f"{name}.base_layer" if name in new else name, old)
    return model.eval()


def copy_adapter(base: LanguageModel, source: LanguageModel) -> LanguageModel:
    """`base` with a trainable copy of the adapter of `source`."""
    source = with_one_adapter(source)
    config = copy.deepcopy(source.network.peft_config["default"])
    config.inference_mode = False
    model = _inject(base, config)
    fill_weights(adapter_weights(model), adapter_weights(source), "the adapter")
    return model


def _inject(base: LanguageModel, config: Any) -> LanguageModel:
    """The new adapter takes the place of any that `base` has."""
    from peft import inject_adapter_in_model

    model = without_adapter(base).sharing_weights().requires_grad_(False)
    with warnings.catch_warnings(action="ignore"):  # peft announces each default that it corrects
        inject_adapter_in_model(config, model.network)
    speed_up_adapter(model, config)
    return model.eval()


def trainable_copy(base: LanguageModel, tuning: Tuning, lora: Lora, n_layers: int | None = None) -> LanguageModel:
    if tuning == "lora":
        return add_adapter(base, lora)
    model = full_copy(base, "Set tuning to 'lora'")
    model.unfreeze(n_layers)
    return model


def full_copy(base: LanguageModel, fix: str) -> LanguageModel:
    """With weights of its own, which can be unfrozen."""
    if base.bits:
        raise WorkbookError(
            f"Weights in {base.bits} bits cannot be trained. {fix}, or keep the frozen weights in fp32."
        )
    return within_memory(merged, base)


def adapted_layers(model: LanguageModel) -> dict[str, Any]:
    """Each is one of peft's. It wraps a `base_layer`: a linear layer, or an earlier adapter's."""
    layers = model.network.named_modules()
    return {name: layer for name, layer in layers if hasattr(layer, "lora_A") and not name.endswith(".base_layer")}


def has_adapter(model: LanguageModel) -> bool:
    return hasattr(model.network, "peft_config")


def without_adapter(model: LanguageModel) -> LanguageModel:
    """It shares the weights of `model`."""
    if not has_adapter(model):
        return model
    bare = model.sharing_weights()
    for name, layer in adapted_layers(bare).items():
        bare.network.set_submodule(name, layer.get_base_layer())
    del bare.network.peft_config
    vars(bare.network).pop("has_stacked_adapters", None)
    return bare


@torch.no_grad()
def factors(layer: Any) -> tuple[Float[Tensor, "out rank"], Float[Tensor, "rank width"]]:
    """B and A, whose product is all that the layer's adapters add to its matrix."""
    up, down = layer.lora_B["default"].weight * layer.scaling["default"], layer.lora_A["default"].weight
    if not hasattr(layer.base_layer, "lora_A"):
        return up, down
    earlier_up, earlier_down = factors(layer.base_layer)
    return torch.cat([earlier_up, up], 1), torch.cat([earlier_down, down])


@torch.no_grad()
def with_one_adapter(model: LanguageModel) -> LanguageModel:
    """Stacked adapters as one, frozen: B₁A₁ + B₂A₂ is [B₁ B₂] times [A₁; A₂]. Any other model is returned as it is."""
    if not hasattr(model.network, "has_stacked_adapters"):
        return model
    pairs = {name: factors(layer) for name, layer in adapted_layers(model).items()}
    rank = max(len(down) for _, down in pairs.values())
    config = type(model.network.peft_config["default"])(r=rank, lora_alpha=rank, target_modules=sorted(pairs))
    with torch.random.fork_rng(devices=[]):  # its random start is overwritten, and should shift nobody's numbers
        one = _inject(model, config).requires_grad_(False)
    for name, layer in adapted_layers(one).items():
        up, down = pairs[name]  # a layer that only one of the adapters covers is padded with zeros
        layer.lora_B["default"].weight.copy_(F.pad(up, (0, rank - len(down))))
        layer.lora_A["default"].weight.copy_(F.pad(down, (0, 0, 0, rank - len(down))))
    return one


def merged(model: LanguageModel) -> LanguageModel:
    """A plain model, with any adapter folded into weights of its own. In 16 bits or fewer, the adapter stays apart."""
    if model.bits:
        return with_one_adapter(model)
    model = copy.deepcopy(with_one_adapter(model)).requires_grad_(False)
    for layer in adapted_layers(model).values():
        layer.merge()
    return without_adapter(model)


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
    model = with_one_adapter(model)
    config = copy.deepcopy(model.network.peft_config["default"])
    config.base_model_name_or_path, config.inference_mode = base_name, True
    task = "CAUSAL_LM" if model.is_causal else "SEQ_2_SEQ_LM"
    config.task_type, config.modules_to_save = (task, None) if head is None else ("SEQ_CLS", ["score"])
    config.save_pretrained(folder)
    heads = {} if head is None else {f"{PREFIX}score.weight": head}
    save_weights(adapter_weights(model) | heads, folder / "adapter_model.safetensors")


def load_adapter(base: LanguageModel, folder: Path) -> tuple[LanguageModel, Tensor | None]:
    """`base` with the LoRA adapter in `folder` in place of any other, frozen; and its head's weight if it has one."""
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
