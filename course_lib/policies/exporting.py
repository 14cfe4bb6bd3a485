"""Export a policy as a plain `transformers` folder, which needs neither this package nor `peft`."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import quieten_transformers
from course_lib.core.templates import tokenizing
from course_lib.policies.adapters import adapted_layers, factors, without_adapter
from course_lib.runtime.storage import write_record

# "User: Hi\nAssistant: yo<eos>\nUser: ...", as core/chat.py writes it. {end} follows each of the assistant's turns.
PLAIN_TEMPLATE = r"""{%- for message in messages -%}
    {%- if message['role'] == 'assistant' -%}
        {{- 'Assistant: ' + message['content'] + {end} -}}
        {%- if add_generation_prompt or not loop.last -%}{{- '\n' -}}{%- endif -%}
    {%- else -%}
        {{- (message['role'] | capitalize) + ': ' + message['content'] + '\n' -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- 'Assistant:' -}}{%- endif -%}"""


def export_model(model: LanguageModel, temperature: float, top_k: int | None, folder: Path) -> None:
    """Write the merged model, its tokenizer and its generation config in the empty `folder`."""
    if model.allowed is not None:
        raise WorkbookError(
            "This policy has a mask of the tokens that are allowed after each other, which transformers has no place "
            "for: exported, it would make illegal moves. Keep it with save(), and open it with load_policy."
        )
    quieten_transformers()
    tokenizer = _tokenizer(model)
    network = _merged_network(model)
    # Only what our sampler uses, and the base's own limits. A missing top_k would be read as 50.
    network.generation_config = transformers.GenerationConfig(
        **({"temperature": temperature, "top_k": top_k or 0} if temperature else {}),
        do_sample=temperature > 0,
        max_new_tokens=model.network.generation_config.max_new_tokens,
        max_length=model.network.generation_config.max_length,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=model.stop_ids,
        pad_token_id=model.eos_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        decoder_start_token_id=None if model.is_causal else model.start_id,
    )
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_record(folder / "export.json", {})  # marks a folder that a later export may replace


@torch.no_grad()
def _merged_network(model: LanguageModel) -> Any:
    """Return the merged network, on the CPU and in fp32: fewer bits would round an adapter away."""
    bare = without_adapter(model).network
    config = copy.deepcopy(model.network.config)
    for name in ("quantization_config", "task_specific_params"):  # pipelines take the second for sampling settings
        vars(config).pop(name, None)
    with torch.device("meta"):
        network = type(bare)._from_config(config, dtype=torch.float32)
    adapters = adapted_layers(model)
    converted: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
    for name in network.state_dict():
        layer_name, _, attribute = name.rpartition(".")
        source, target = bare.get_submodule(layer_name), network.get_submodule(layer_name)
        stored = getattr(source, attribute)
        if stored not in converted:
            weight = _in_fp32(source, stored)
            is_transposed = isinstance(target, Conv1D) and attribute == "weight"
            if is_transposed and not isinstance(source, Conv1D):  # quantising made it a Linear
                weight = weight.T
            if layer_name in adapters and attribute == "weight":
                delta = torch.mm(*factors(adapters[layer_name])).cpu()
                weight = weight + (delta.T if is_transposed else delta)
            converted[stored] = nn.Parameter(weight.contiguous(), requires_grad=False)
        setattr(target, attribute, converted[stored])
    return network


def _in_fp32(layer: nn.Module, weight: Tensor) -> Tensor:
    if type(weight).__module__.startswith("bitsandbytes"):
        from transformers.integrations.bitsandbytes import dequantize_bnb_weight

        weight = dequantize_bnb_weight(weight, getattr(layer, "state", None))  # type: ignore[arg-type]
    return weight.detach().cpu().float() if weight.is_floating_point() else weight.cpu()


def _tokenizer(model: LanguageModel) -> Any:
    """Return a copy of the tokenizer, whose chat template writes what the model was trained on."""
    with tokenizing:
        tokenizer = copy.deepcopy(model.tokenizer)
    if model.chat_format == "template":
        return tokenizer
    tokenizer.eos_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(model.eos_id)
    if model.is_causal:
        start = "{{- bos_token -}}\n" if model.encode_prompts([""])[0] else ""
        tokenizer.chat_template = start + PLAIN_TEMPLATE.replace("{end}", "eos_token")
    else:  # its encoder reads one text, with one EOS
        tokenizer.chat_template = PLAIN_TEMPLATE.replace(" + {end}", "") + "\n{{- eos_token -}}"
    return tokenizer
