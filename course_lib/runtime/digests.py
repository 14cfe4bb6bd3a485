"""Short hashes of data and weights, for a run's record and the cache's keys."""

import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Scalar = str | int | float | bytes | PurePath | None


def digest(*values: Any) -> str:
    """Hash tensors, models, tables, numbers, texts and containers. Any other object counts by its plain attributes.

    Stored reward models hold digests of tensors, so those must never change.
    """
    hasher = hashlib.sha256()
    for piece in _pieces(values):
        hasher.update(len(piece).to_bytes(8) + piece)
    return hasher.hexdigest()[:12]


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        yield str(tuple(value.shape)).encode()
        yield flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, nn.Module):
        for tensor in _sample_weights(value):
            yield from _pieces(tensor)
    elif isinstance(value, Mapping):
        yield from _pieces(list(value.items()))
    elif isinstance(value, list) and value and all(type(item) is int for item in value):  # tokens, at one go
        yield str(list(value)).encode()
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}".encode()
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, set | frozenset):
        yield from _pieces(sorted(map(repr, value)))
    elif isinstance(value, np.ndarray | np.generic):
        yield from _pieces(value.tolist())
    elif is_dataclass(type(value)):
        yield from _pieces([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, Scalar):
        yield repr(value).encode()
    elif "fingerprint" in getattr(value, "__dict__", {}):  # a corpus, which may be too large to read
        yield from _pieces(value.fingerprint)
    elif hasattr(value, "to_dict") and not isinstance(value, type):  # a data frame or a data set
        yield from _pieces(value.to_dict())
    else:
        attributes = getattr(value, "__dict__", {})
        yield from _pieces((type(value).__name__, {k: v for k, v in attributes.items() if isinstance(v, Scalar)}))


def _sample_weights(model: nn.Module) -> list[Tensor]:
    """Return a thousand weights of each tensor. Training moves nearly every weight, so these tell models apart."""
    return [tensor.flatten()[:: tensor.numel() // 1000 + 1] for tensor in model.state_dict().values()]


def summarize_weights(model: nn.Module) -> list[float]:
    """Return a few sums of the weights. Unlike a hash, they hardly move when another machine rounds differently."""
    weights = torch.cat([sample.cpu().double() for sample in _sample_weights(model)])
    return [float(weights[first::4].sum()) for first in range(4)]


def describe_function(function: Any) -> str:
    """Return the name of a function, class or callable object, with a hash of its source and its plain arguments.

    This only keeps runs apart in `compare_runs`. It cannot tell whether two functions compute the same.
    """
    bound: dict[Any, Any] = {}
    while isinstance(function, functools.partial):
        bound |= dict(enumerate(function.args)) | function.keywords
        function = function.func
    if inspect.isfunction(function):
        with suppress(ValueError):  # a variable that is not assigned yet
            bound |= inspect.getclosurevars(function).nonlocals
    elif not inspect.isclass(function):
        owner = getattr(function, "__self__", function)
        bound |= getattr(owner, "__dict__", {}) | {"self": owner if isinstance(owner, nn.Module) else None}
    code = function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
    # A class that was written in a notebook's cell has no source, but its methods do.
    parts = [part for part in vars(code).values() if inspect.isfunction(part)] if inspect.isclass(code) else [code]
    sources = []
    for part in parts:
        with suppress(OSError, TypeError):  # built in, or typed at a prompt
            sources.append(inspect.getsource(part))
    plain = {name: value for name, value in bound.items() if isinstance(value, Scalar | tuple | nn.Module)}
    return f"{code.__name__}#{digest(sources, plain)[:6]}"
