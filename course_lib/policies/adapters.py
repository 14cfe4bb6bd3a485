"""LoRA adapters, through `peft`.

The policy, the reward model and the value model are each a `LanguageModel` that shares the frozen
base's weights and adds its own adapter. No adapter is ever switched, so none is left in a wrong state.

Merging into weights of 16 bits or fewer would round an adapter away. Such a base keeps its adapter,
frozen, and a new one is stacked on top. After training the two become one, of their summed ranks.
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
from pydantic import Field
from pydantic.dataclasses import dataclass
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from course_lib.core.devices import within_memory
from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.fast.patches import speed_up_adapter
from course_lib.core.layers import blocks_of, factors
from course_lib.core.models import LanguageModel
from course_lib.runtime.checkpoints import fill_weights, save_weights
from course_lib.runtime.config import Config, Count, Positive
from course_lib.runtime.digests import digest

Tuning = Literal["lora", "full"]
PREFIX = "base_model.model."  # of every name in one of peft's files
ONLY_PLAIN_LORA = (
    "Only plain LoRA on the blocks, in safetensors, is read. Merge any other with peft's merge_and_unload(), "
    "and give the folder in which you save that model and its tokenizer."
)


@dataclass(frozen=True)
class Lora(Config):
    """The settings of a LoRA adapter."""

    rank: Count = 8
    alpha: Positive = 32
    dropout: Annotated[float, Field(ge=0, le=0.99)] = 0.0  # only in supervised training
    layers: Literal["attention", "all"] = "all"  # which linear layers are adapted
    top_blocks: Count | None = None  # adapt only the top blocks, which shortens the backward pass


def add_adapter(base: LanguageModel, lora: Lora) -> LanguageModel:
    """Return `base` with a new, trainable adapter that starts at zero. The weights are shared."""
    from peft import LoraConfig  # takes seconds, which lessons without adapters need not pay

    bare = without_adapter(base)
    layers = bare.adaptable_layers()
    if lora.top_blocks:
        top = {layer for stack in bare.stacks for layer in blocks_of(stack)[-lora.top_blocks :].modules()}
        layers = {name: layer for name, layer in layers.items() if layer in top}
    chosen = [name for name in layers if lora.layers == "all" or re.search("attn|attention", name.lower())]
    if not chosen:
        raise WorkbookError("This model has no attention layers to adapt. Set lora.layers to 'all'.")
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=chosen,  # by their full names, since short ones may match a vision tower
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    model = _inject(bare, config)
    new = adapted_layers(model)
    for name, old in adapted_layers(base.sharing_weights().requires_grad_(False)).items():
        old.lora_dropout["default"] = nn.Identity()
        model.network.has_stacked_adapters = True
        model.network.set_submodule(f"{name}.base_layer" if name in new else name, old)
    return model.eval()


def copy_adapter(base: LanguageModel, source: LanguageModel) -> LanguageModel:
    """Return `base` with a trainable copy of the adapter of `source`."""
    source = with_one_adapter(source)
    config = copy.deepcopy(source.network.peft_config["default"])
    config.inference_mode = False
    model = _inject(base, config)
    fill_weights(adapter_weights(model), adapter_weights(source), "the adapter")
    return model


def _inject(base: LanguageModel, config: Any) -> LanguageModel:
    """Return `base` with the adapter that `config` describes, in place of any other."""
    from peft import inject_adapter_in_model

    model = without_adapter(base).sharing_weights().requires_grad_(False)
    with warnings.catch_warnings(action="ignore"):  # peft announces each default that it corrects
        inject_adapter_in_model(config, model.network)
    for weight in adapter_weights(model).values():
        weight.data = weight.data.float()  # peft gives it its base's dtype, and small updates vanish in bf16
    speed_up_adapter(model, config)
    return model.eval()


def trainable_copy(base: LanguageModel, tuning: Tuning, lora: Lora, n_layers: int | None = None) -> LanguageModel:
    """Return `base` with a new adapter, or a copy of it whose top `n_layers` train."""
    if tuning == "lora":
        return add_adapter(base, lora)
    model = full_copy(base, "Set tuning to 'lora'")
    model.unfreeze(n_layers)
    return model


def full_copy(base: LanguageModel, fix: str) -> LanguageModel:
    """Return a copy with weights of its own. `fix` is the advice to give if they are quantised."""
    if base.bits:
        raise WorkbookError(
            f"Weights in {base.bits} bits cannot be trained. {fix}, or keep the frozen weights in fp32."
        )
    return within_memory(merged, base)


def adapted_layers(model: LanguageModel) -> dict[str, Any]:
    """Return peft's layers by name. Each wraps a linear layer, or an earlier adapter."""
    layers = model.network.named_modules()
    return {name: layer for name, layer in layers if hasattr(layer, "lora_A") and not name.endswith(".base_layer")}


def has_adapter(model: LanguageModel) -> bool:
    return hasattr(model.network, "peft_config")


def without_adapter(model: LanguageModel) -> LanguageModel:
    """Return the base of `model`, which shares its weights."""
    if not has_adapter(model):
        return model
    bare = model.sharing_weights()
    for name, layer in adapted_layers(bare).items():
        bare.network.set_submodule(name, layer.get_base_layer())
    del bare.network.peft_config
    vars(bare.network).pop("has_stacked_adapters", None)
    return bare


@torch.no_grad()
def with_one_adapter(model: LanguageModel) -> LanguageModel:
    """Return `model` with stacked adapters as one, frozen: B₁A₁ + B₂A₂ = [B₁ B₂][A₁; A₂]."""
    if not hasattr(model.network, "has_stacked_adapters"):
        return model
    pairs = {name: factors(layer) for name, layer in adapted_layers(model).items()}
    rank = max(len(down) for _, down in pairs.values())
    config = type(model.network.peft_config["default"])(r=rank, lora_alpha=rank, target_modules=sorted(pairs))
    with torch.random.fork_rng(devices=[]):  # leave the caller's random numbers as they were
        one = _inject(model, config).requires_grad_(False)
    for name, layer in adapted_layers(one).items():
        up, down = pairs[name]  # a layer that only one of the adapters covers is padded with zeros
        layer.lora_B["default"].weight.copy_(F.pad(up, (0, rank - len(down))))
        layer.lora_A["default"].weight.copy_(F.pad(down, (0, 0, 0, rank - len(down))))
    return one


def merged(model: LanguageModel) -> LanguageModel:
    """Return a copy with its adapter merged in. In 16 bits or fewer, the adapter stays apart."""
    if model.bits:
        return with_one_adapter(model)
    model = copy.deepcopy(with_one_adapter(model)).requires_grad_(False)
    for layer in adapted_layers(model).values():
        layer.merge()
    return without_adapter(model)


@contextmanager
def adapter_dropout(model: LanguageModel) -> Iterator[None]:
    """Turn on the adapter's dropout inside the block. All else stays in eval mode."""
    dropouts = nn.ModuleList(layer for name, layer in model.named_modules() if name.endswith("lora_dropout"))
    dropouts.train()
    try:
        yield
    finally:
        dropouts.eval()


def adapter_weights(model: LanguageModel) -> dict[str, Tensor]:
    """Return the adapter's weights, under the names that they have in peft's files."""
    weights = model.network.named_parameters()
    return {PREFIX + name.replace(".default.", "."): weight for name, weight in weights if ".lora_" in name}


def weights_checksum(model: LanguageModel) -> str:
    """Return a quick checksum of all the base's weights, which is the same on every device."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}
    weights = [weight.data.view(integers[weight.itemsize]) for weight in without_adapter(model).parameters()]
    sums = [bits.sum(axis, dtype=bits.dtype) for bits in weights for axis in (0, -1)]
    samples = [bits.flatten()[::997] for bits in weights]  # sums wrap around, and may miss a doubling
    return digest(sums, samples)


def hub_source(model: LanguageModel) -> dict[str, str] | None:
    """Return the Hub `id` and `checksum` noted at loading, if the base is unchanged since."""
    source = getattr(model.network, "hub_source", None)
    return source if source and source["checksum"] == weights_checksum(model) else None


def save_adapter(model: LanguageModel, folder: Path, base_name: str, head: Tensor | None = None) -> None:
    """Save the adapter as `peft` would: with a `head`, as that of a sequence classifier."""
    model = with_one_adapter(model)
    weights = adapter_weights(model)
    config = copy.deepcopy(model.network.peft_config["default"])
    config.base_model_name_or_path = base_name
    config.inference_mode = True
    config.task_type = "CAUSAL_LM" if model.is_causal else "SEQ_2_SEQ_LM"
    if head is not None:
        config.task_type = "SEQ_CLS"
        config.modules_to_save = ["score"]
        weights[f"{PREFIX}score.weight"] = head
    config.save_pretrained(folder)
    save_weights(weights, folder / "adapter_model.safetensors")


def load_adapter(base: LanguageModel, folder: Path) -> tuple[LanguageModel, Tensor | None]:
    """Return `base` with the adapter in `folder` in place of its own, frozen, and any head."""
    from peft import LoraConfig

    try:
        stored = load_file(folder / "adapter_model.safetensors")
        config = LoraConfig.from_pretrained(str(folder))
        config.task_type = config.modules_to_save = None
        model = _inject(base, config)
        head = stored.pop(f"{PREFIX}score.weight", None)
        fill_weights(adapter_weights(model), stored, "It")
    except (OSError, SafetensorError, ValueError, TypeError) as error:
        raise WorkbookError(
            f"The adapter in {folder} is damaged, or for another base: {first_line(error)} {ONLY_PLAIN_LORA}"
        ) from error
    embeddings = (model.network.get_input_embeddings(), model.network.get_output_embeddings())
    if any(hasattr(layer, "base_layer") for layer in embeddings):
        raise WorkbookError(f"The adapter in {folder} adapts the embeddings or lm_head. {ONLY_PLAIN_LORA}")
    return model.requires_grad_(False), head
