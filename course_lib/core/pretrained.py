"""Loading models from the Hub or a folder, and choosing the precision that they compute in."""

import gc
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from huggingface_hub.utils import enable_progress_bars
from huggingface_hub.utils import logging as hub_logging
from jaxtyping import Float
from torch import Tensor

from course_lib.core.devices import best_device, has_native_bf16, has_tf32
from course_lib.core.episodes import Episodes, build_episodes
from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.fast.patches import speed_up
from course_lib.core.halves import keep_matrices_in_bf16
from course_lib.core.models import LanguageModel
from course_lib.core.readers import reads_rightly
from course_lib.core.seq2seq import Seq2SeqModel

Precision = Literal["auto", "fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

PROBE = (
    "It rained all week, so on Sunday we stayed in and watched an old film about a lighthouse keeper. The plot was "
    "slow and the sound was poor, but nobody left the room until the last ship had found its way home."
)
TOLERANCE = 0.05  # the mean error allowed in a token's log-probability, in nats


def quieten_transformers() -> None:
    """Silence the libraries' warnings and progress bars, except those of downloads."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    enable_progress_bars()
    hub_logging.set_verbosity_error()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    if best_device().type == "cpu":  # saving imports DeepSpeed, which warns of having no GPU
        os.environ.setdefault("DS_ACCELERATOR", "cpu")


def load_pretrained(kind: Any, name: str | Path, bits: int | None = None, **options: Any) -> tuple[Any, Any]:
    """Return a frozen model of the Auto class `kind`, in fp32 or `bits`, and its tokenizer."""
    name = os.path.expanduser(name)
    quantised = _quantised_bits(_config_of(name))
    check_quantising(quantised or bits)
    if quantised and bits not in (None, quantised):
        raise WorkbookError(f"{name!r} is stored in {quantised} bits, not in {bits}. Leave frozen_weights out.")
    if bits in (8, 4) and not quantised:
        settings = {f"load_in_{bits}bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}
        options["quantization_config"] = transformers.BitsAndBytesConfig(**settings)
    bits = quantised or bits
    options = {"dtype": torch.bfloat16 if bits == 16 else torch.float32} | options
    with _explaining_failure(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        network, report = kind.from_pretrained(
            name,
            device_map=best_device() if bits in (8, 4) else "cpu",
            use_kernels=False,  # on a GPU, it would swap layers for code that it fetches from the Hub
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are refused below
            trust_remote_code=False,
            **options,
        )
    if report["missing_keys"]:
        missing = ", ".join(sorted(report["missing_keys"])[:3])
        raise WorkbookError(f"{str(name)!r} is not a whole {type(network).__name__}: it has no weights for {missing}.")
    for key, stored, expected in sorted(report["mismatched_keys"]):
        raise WorkbookError(
            f"In {str(name)!r}, {key} has the shape {list(stored)}, but config.json implies {list(expected)}. "
            'Mend config.json: a reward model with one output needs "num_labels": 1.'
        )
    for module in network.modules():
        # bitsandbytes would repack its weights for a kernel that has no gradient.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if bits == 16:
        keep_matrices_in_bf16(network)
    network.eval().requires_grad_(False)
    if options["dtype"] == "auto":  # its weights stay memory-mapped
        return network, tokenizer
    speed_up(network)
    if bits not in (8, 4):
        n_copies = 1.2 if bits else 2.2  # only a model in fp32 may get a trainable copy
        network.to(_device_for(network, name, n_copies))
    return network, tokenizer


def _config_of(name: str | Path) -> Any:
    quieten_transformers()
    name = os.path.expanduser(name)
    with _explaining_failure(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _quantised_bits(config: Any) -> int | None:
    """Return 8 or 4 if bitsandbytes has quantised the checkpoint, and otherwise None."""
    settings = getattr(config, "quantization_config", None) or {}
    return next((bits for bits in (8, 4) if settings.get(f"load_in_{bits}bit")), None)


def _device_for(network: Any, name: str | Path, n_copies: float) -> torch.device:
    """Return the best device if it has room for `n_copies` of the model, and otherwise the CPU."""
    device = best_device()
    size = network.get_memory_footprint()
    if device.type != "cuda" or n_copies * size < torch.cuda.mem_get_info()[1]:
        return device
    warnings.warn(
        f"{str(name)!r} takes {size / 2**30:.0f} GB, which is much for this GPU, so outside training it runs on the "
        "CPU. If training runs out of memory, set frozen_weights, or use several GPUs and set sharding.",
        stacklevel=2,
    )
    return torch.device("cpu")


@contextmanager
def _explaining_failure(name: str | Path) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise WorkbookError(f"{str(name)!r} does not fit in the GPU's free memory: {first_line(error)}") from None
    except Exception as error:  # the Hub client, transformers and safetensors each raise their own kinds
        if os.path.exists(name):
            fix = "Check that the folder holds a whole model, and that you may read its files."
        else:
            fix = "Check the name and the connection (`workbook doctor`), or give a folder that holds the model."
        raise WorkbookError(f"Cannot load the model {str(name)!r}: {first_line(error)}\n{fix}") from error


def check_quantising(bits: int | None) -> None:
    if bits not in (None, 16, 8, 4):
        raise WorkbookError(f"bits must be 16, 8 or 4, or None for fp32, not {bits!r}.")
    if bits in (8, 4) and find_spec("bitsandbytes") is None:
        raise WorkbookError(f'Loading in {bits} bits needs bitsandbytes. In the checkout: pip install -e ".[quantise]"')


def load_language_model(
    name: str | Path, precision: Precision = "auto", bits: int | None = None, *, seq2seq: bool = False, **options: Any
) -> LanguageModel:
    """Return a frozen causal model. With `seq2seq`, an encoder-decoder is accepted too.

    With `precision="auto"`, it computes in bf16 or TF32 if the device can and the model stays accurate.
    `bits` is how its matrices are stored: 16 is bf16, and 8 and 4 are quantised. Only adapters train then.
    """
    config = _config_of(name)
    has_encoder = config.is_encoder_decoder
    if has_encoder and not seq2seq:
        raise WorkbookError(f"{str(name)!r} is an encoder-decoder, which only cloning trains. Choose a causal model.")
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM

    def load(**more: Any) -> LanguageModel:
        network, tokenizer = load_pretrained(kind, name, bits, **options | more)
        model = (Seq2SeqModel if has_encoder else LanguageModel)(network, tokenizer)
        if not isinstance(model.eos_id, int):
            raise WorkbookError(
                f"{str(name)!r} has no end-of-text token. Choose a causal language model, such as GPT-2."
            )
        return model

    unrounded = _unrounded_log_probs(load) if bits == 16 and config.dtype != torch.bfloat16 else None
    model = load()
    probe = _probe_for(model)
    exact = _own_log_probs(model, probe)
    error = 0.0 if unrounded is None else float((exact.cpu() - unrounded).abs().mean())
    if error > TOLERANCE:
        warnings.warn(
            f"With its weights rounded to 16 bits, the log-probabilities of {str(name)!r} are off by {error:.2f} nats "
            "on average. Keep them in fp32, if memory allows.",
            stacklevel=2,
        )

    def error_in(dtype: torch.dtype, output_dtype: torch.dtype, uses_tf32: bool = False) -> float:
        """Switch the model to this precision, and return its mean error on the probe."""
        model.dtype, model.output_dtype, model.uses_tf32 = dtype, output_dtype, uses_tf32
        with torch.no_grad():
            return float((model.log_probs(probe) - exact).abs().mean())

    if error_in(torch.float32, torch.float32) > TOLERANCE or not (has_encoder or _is_causal(model, probe, exact)):
        raise WorkbookError(
            f"The logits of {str(name)!r} do not follow from its last hidden states, or it looks ahead in the text. "
            "Choose a causal language model, or a T5."
        )
    model.uses_cache = has_encoder or reads_rightly(model, probe.tokens[0].tolist())
    if precision == "auto":
        for choice in _precisions_here():  # the last is fp32, which has passed already
            if error_in(*choice) <= TOLERANCE:
                break
    elif precision != "fp32":
        check_accuracy(error_in(DTYPES[precision], DTYPES[precision]), name, precision)
    return model


def _probe_for(model: LanguageModel) -> Episodes:
    """Return one episode on which to compare our log-probabilities with the network's own."""
    try:
        tokens = model.encode([PROBE])[0][: model.context]
    except WorkbookError:  # a made-up language, such as that of the walks
        tokens = list(range(len(model.embeddings)))[: min(model.context, 50)]
    n_prompt = 1 if model.is_causal else max(len(tokens) // 2, len(tokens) - 16)
    return build_episodes([tokens[:n_prompt]], [tokens[n_prompt:]], model.eos_id).to(model.device)


def _unrounded_log_probs(load: Callable[..., LanguageModel]) -> Float[Tensor, "actions"]:
    """Return the probe's log-probabilities under the weights as stored, which are not copied."""
    stored = load(dtype="auto")
    log_probs = _own_log_probs(stored, _probe_for(stored))
    del stored
    gc.collect()  # a model's layers refer to themselves
    return log_probs


@torch.no_grad()
def _is_causal(model: LanguageModel, probe: Episodes, exact: Float[Tensor, "actions"]) -> bool:
    """Return whether the probe's first tokens are as likely without the tokens that follow them."""
    first, *others = probe.tokens[0, :4].tolist()
    alone = model.log_probs(build_episodes([[first]], [others], model.eos_id))
    return model.bits == 8 or float((alone - exact[:3]).abs().mean()) <= TOLERANCE  # int8 scales by text


def _precisions_here() -> list[tuple[torch.dtype, torch.dtype, bool]]:
    """Return each (trunk dtype, output dtype, uses TF32) that this device has, the fastest first."""
    bf16, fp32 = torch.bfloat16, torch.float32
    has_bf16 = has_native_bf16(best_device())
    choices = [(bf16, bf16, False)] if has_bf16 else []
    for uses_tf32 in [True, False] if has_tf32(best_device()) else [False]:
        if has_bf16:  # Pythia's trunk loses its accuracy in bf16, but its output matrix does not
            choices.append((fp32, bf16, uses_tf32))
        choices.append((fp32, fp32, uses_tf32))
    return choices


def check_accuracy(error: float, name: str | Path, precision: Precision) -> None:
    """Refuse a precision that the user named if it overflows, and warn if it is inaccurate."""
    if not math.isfinite(error):
        raise WorkbookError(f"{str(name)!r} overflows in {precision}, and gives NaN. Set precision to 'auto'.")
    if error > TOLERANCE:
        warnings.warn(
            f"In {precision}, the log-probabilities of {str(name)!r} are off by {error:.2f} nats on average, where "
            f"precision='auto' allows {TOLERANCE}.",
            stacklevel=3,
        )


def set_precision(model: LanguageModel, precision: Precision) -> LanguageModel:
    """Make the model compute in this precision, and return it. "auto" leaves it as it is."""
    if precision != "auto":
        model.dtype = model.output_dtype = DTYPES[precision]
        model.uses_tf32 = False
    return model


def precision_record(model: LanguageModel) -> dict[str, Any]:
    """Return what `restore_precision` needs, as JSON."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    computes_in = {"trunk": names[model.dtype], "output": names[model.output_dtype], "tf32": model.uses_tf32}
    return {
        "precision": names[model.output_dtype].replace("bf16", "auto"),  # the next machine may lack bf16
        "computes_in": computes_in | {"had_native_bf16": has_native_bf16(best_device())},
    }


def restore_precision(model: LanguageModel, record: dict[str, Any]) -> None:
    """Set the saved precision, which a new probe may not choose. Native bf16 is never emulated."""
    saved = record.get("computes_in")
    if saved is None:  # older policies stored only the name
        set_precision(model, record["precision"])
        return
    has_lost_bf16 = saved["had_native_bf16"] and not has_native_bf16(best_device())
    dtypes = DTYPES | ({"bf16": torch.float32} if has_lost_bf16 else {})
    model.dtype, model.output_dtype = dtypes[saved["trunk"]], dtypes[saved["output"]]
    model.uses_tf32 = saved["tf32"] and has_tf32(best_device())


def save_language_model(model: LanguageModel, folder: Path) -> None:
    """Save it as a folder that `load_language_model`, or plain `transformers`, opens."""
    quieten_transformers()
    # To save, transformers reverses each conversion of loading, and cannot reverse those of bitsandbytes.
    steps = getattr(model.network, "_weight_conversions", None)
    if steps:
        model.network._weight_conversions = [one for one in steps if "Bnb" not in repr(getattr(one, "operations", ""))]
    model.network.save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)


@torch.no_grad()
def _own_log_probs(model: LanguageModel, probe: Episodes) -> Float[Tensor, "actions"]:
    """Return the probe's log-probabilities from the network's own forward pass."""
    if model.is_causal:
        logits = model.network(probe.tokens, use_cache=False).logits[0, :-1]
    else:
        logits = model.network(probe.tokens[:, : -probe.n_actions], labels=probe.actions[None]).logits[0]
    return logits.float().log_softmax(-1).gather(1, probe.actions[:, None])[:, 0]
