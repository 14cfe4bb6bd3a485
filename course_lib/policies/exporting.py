"""A policy as an ordinary `transformers` folder, which needs nothing of this package or of `peft`."""

import copy
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from course_lib.core.chat import prompt_tokens
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import quieten_transformers
from course_lib.core.templates import tokenizing
from course_lib.policies.adapters import adapted_layers, factors, without_adapter
from course_lib.runtime.storage import atomic_folder, saving, write_record

MARK = "export.json"  # of a folder that a later export may replace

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
PROBE = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi there"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "How are you?"},
]


def export(model: LanguageModel, path: Path, max_new_tokens: int, temperature: float, top_k: int | None) -> None:
    if model.allowed is not None:
        raise WorkbookError(
            "This policy has a mask of the tokens that are allowed after each other, which transformers has no place "
            "for: exported, it would make illegal moves. Keep it with save(), and open it with load_policy."
        )
    if path.exists() and not (path / MARK).exists() and (path.is_file() or any(path.iterdir())):
        raise WorkbookError(f"{path} exists and is not an export. Nothing was overwritten. Choose another folder.")
    if model.bits == 8:
        warnings.warn(
            "An 8-bit model rounds its states too. The export does not, so its text may differ.", stacklevel=3
        )
    quieten_transformers()
    with saving(path), atomic_folder(path) as folder:
        tokenizer, network = _tokenizer(model), _merged_network(model)
        # Only what our sampler uses. A top_k that is left out would be taken for 50.
        network.generation_config = transformers.GenerationConfig(
            **({"temperature": temperature, "top_k": top_k or 0} if temperature else {}),
            do_sample=temperature > 0,
            max_new_tokens=max_new_tokens,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=model.stop_ids,
            pad_token_id=model.eos_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
            decoder_start_token_id=None if model.is_causal else model.start_id,
        )
        network.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        write_record(folder / MARK, {})
        shutil.rmtree(path / "additional_chat_templates", ignore_errors=True)  # it would be kept, as if a user's


@torch.no_grad()
def _merged_network(model: LanguageModel) -> Any:
    """In main memory, and in fp32, since fewer bits would round much of an adapter away."""
    bare, config = without_adapter(model).network, copy.deepcopy(model.network.config)
    for name in ("quantization_config", "task_specific_params"):  # pipelines take the second for sampling settings
        vars(config).pop(name, None)
    with torch.device("meta"):
        network = type(bare)._from_config(config, dtype=torch.float32)
    adapters, widened = adapted_layers(model), {}
    for name in network.state_dict():
        place, _, part = name.rpartition(".")
        theirs, ours = network.get_submodule(place), bare.get_submodule(place)
        if (stored := getattr(ours, part)) not in widened:  # tied weights stay tied
            weight, is_by_input = _widened(ours, stored), isinstance(theirs, Conv1D) and part == "weight"
            weight = weight.T if is_by_input and not isinstance(ours, Conv1D) else weight  # quantising had turned it
            if place in adapters and part == "weight":
                change = torch.mm(*factors(adapters[place])).cpu()
                weight = weight + (change.T if is_by_input else change)
            widened[stored] = nn.Parameter(weight.contiguous(), requires_grad=False)
        setattr(theirs, part, widened[stored])
    return network


def _widened(layer: nn.Module, weight: Tensor) -> Tensor:
    if type(weight).__module__.startswith("bitsandbytes"):
        from transformers.integrations.bitsandbytes import dequantize_bnb_weight

        weight = dequantize_bnb_weight(weight, getattr(layer, "state", None))  # type: ignore[arg-type]
    return weight.detach().cpu().float() if weight.is_floating_point() else weight.cpu()


def _tokenizer(model: LanguageModel) -> Any:
    """A copy, whose chat template writes what the model was trained on."""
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
    theirs = tokenizer.apply_chat_template(PROBE, add_generation_prompt=True).input_ids
    if theirs != prompt_tokens(model, [PROBE])[0]:
        warnings.warn(
            "This tokenizer splits a whole conversation into other tokens than it does turn by turn, as in training. "
            "So the export's replies to messages may differ a little from the policy's.",
            stacklevel=2,
        )
    return tokenizer
