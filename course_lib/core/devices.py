"""Which device to compute on, and which shorter number formats pay there."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is several times slower than fp32, so only the real thing counts."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def has_tf32(device: torch.device) -> bool:
    """NVIDIA's GPUs since Ampere multiply fp32 matrices several times faster if they may round the factors first."""
    return device.type == "cuda" and torch.cuda.is_tf32_supported()


def arithmetic() -> str:
    """What decides the last digits of a model's outputs on this machine."""
    device = best_device()
    chip = torch.cuda.get_device_name() if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    return f"{device.type} ({chip}), {'with' if has_native_bf16(device) else 'no'} bf16, torch {torch.__version__}"


@contextmanager
def tf32_products(is_allowed: bool) -> Iterator[None]:
    """torch has one switch for the whole process, so it is on only while a model that bears it is computing."""
    if not is_allowed or (before := torch.backends.cuda.matmul.fp32_precision) == "tf32":
        yield
        return
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Matrix products inside the block are computed in `dtype`."""
    return torch.autocast(device.type, enabled=False) if dtype == torch.float32 else torch.autocast(device.type, dtype)
