"""Frozen, validated settings. A wrong name, type or range fails when the config is made."""

import contextlib
import json
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from course_lib.core.errors import WorkbookError, first_line, unknown


@dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf
    strict: bool = False  # whether the ends themselves are out

    def __contains__(self, value: float) -> bool:
        return self.low < value < self.high if self.strict else self.low <= value <= self.high

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"{'above' if self.strict else 'at least'} {self.low}"
        return f"{'strictly ' * self.strict}between {self.low} and {self.high}"


Count = Annotated[int, Range(1)]
Whole = Annotated[int, Range(0)]
Positive = Annotated[float, Range(0, strict=True)]
NonNegative = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]
OpenShare = Annotated[float, Range(0, 1, strict=True)]


def parse(value: Any, kind: Any, name: str) -> Any:
    """`value` as a `kind`. Text is understood too, since papermill passes "false" and "1e-3" as strings."""
    origin, arguments = get_origin(kind), get_args(kind)
    word = value.strip().lower() if isinstance(value, str) else None
    if origin in (Union, UnionType):  # only ever `X | None`
        inner = next(argument for argument in arguments if argument is not NoneType)
        return None if value is None or word in ("none", "null") else parse(value, inner, name)
    if origin is Annotated:
        number = parse(value, arguments[0], name)
        if number not in arguments[1]:
            raise WorkbookError(f"{name} must be {arguments[1]}, not {value!r}.")
        return number
    if origin is Literal:
        if value not in arguments:
            raise unknown(name, value, arguments)
        return value
    if origin is tuple:
        items = [item for item in word.strip("[]()").split(",") if item.strip()] if word is not None else value
        any_length = arguments[-1] is ...
        if not isinstance(items, list | tuple) or not items or not (any_length or len(items) == len(arguments)):
            raise WorkbookError(
                f"{name} must be a list of {'some' if any_length else len(arguments)} numbers, not {value!r}."
            )
        return tuple(parse(item, arguments[0], name) for item in items)
    if kind is bool and word in ("true", "false"):
        return word == "true"
    if kind in (int, float):
        with contextlib.suppress(TypeError, ValueError):
            number = float(value)
            if not isinstance(value, bool) and math.isfinite(number) and (kind is float or number.is_integer()):
                return kind(value if isinstance(value, int) else number)
    elif kind is str and isinstance(value, PurePath):
        return str(value)
    elif isinstance(value, kind):
        return value
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}.get(kind)
    raise WorkbookError(f"{name} must be {wanted or 'a ' + kind.__name__}, not {value!r}.")


@dataclass(frozen=True)
class Config:
    """A field is checked against its annotation. A field that is itself a `Config` is called a section."""

    def __new__(cls, *_: Any, **values: Any) -> Self:
        names = [field.name for field in fields(cls)]
        for name in values:
            if name not in names:
                raise unknown("setting", name, names)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(type(self), include_extras=True).items():
            object.__setattr__(self, name, parse(getattr(self, name), kind, name))

    def flat(self) -> dict[str, Any]:
        """Every setting by its full name, such as "ilql.tau": its own first, then each section's."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        flat = {name: value for name, value in values.items() if not isinstance(value, Config)}
        for name, section in values.items():
            if isinstance(section, Config):
                flat |= {f"{name}.{key}": value for key, value in section.flat().items()}
        return flat

    def resolved(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """By their full names. A short one, such as "steps" or "lora.rank", means the first in `flat` that ends so."""
        full_names = {name: name for name in self.flat()}
        for name in self.flat():
            for first in range(1, name.count(".") + 1):
                full_names.setdefault(name.split(".", first)[-1], name)
        resolved: dict[str, Any] = {}
        for name, value in _dotted(overrides).items():
            if name not in full_names:
                if inner := [known for known in full_names if known.startswith(f"{name}.")]:
                    raise WorkbookError(f"{name} is a section. Give a dict of its settings, such as {inner[0]}.")
                raise unknown("setting", name, sorted({n.rpartition(".")[2] for n in full_names}))
            resolved[full_names[name]] = value
        return resolved

    def updated(self, overrides: Mapping[str, Any]) -> Self:
        """A copy with some settings changed, and with any that must follow them."""
        own: dict[str, Any] = {}
        sections: dict[str, dict[str, Any]] = {}
        for name, value in self.resolved(overrides).items():
            first, dot, rest = name.partition(".")
            if dot:
                sections.setdefault(first, {})[rest] = value
            else:
                own[first] = value
        own = self.dependent_defaults(own) | own
        return replace(self, **own, **{name: getattr(self, name).updated(new) for name, new in sections.items()})

    def dependent_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """New values for settings that would otherwise clash with those `given`."""
        return {}

    def unused_settings(self) -> dict[str, str]:
        """The settings and sections that have no effect, and why."""
        sections = {name: value for name, value in vars(self).items() if isinstance(value, Config)}
        return {
            f"{name}.{key}": why for name, section in sections.items() for key, why in section.unused_settings().items()
        }

    def warn_of_unused(self, given: Mapping[str, Any], defaults: "Config") -> None:
        """Not an error, since a sweep or a program may well hold a setting that only some of its runs use."""
        values, usual = self.flat(), defaults.flat()
        for name in defaults.resolved(given):
            reasons = [why for idle, why in self.unused_settings().items() if f"{name}.".startswith(f"{idle}.")]
            if reasons and values[name] != usual[name]:
                warnings.warn(f"{name} has no effect, since {reasons[0]}.", stacklevel=4)


def _dotted(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """{"ilql": {"tau": 0.8}} as {"ilql.tau": 0.8}."""
    flat: dict[str, Any] = {}
    for name, value in overrides.items():
        value = value.flat() if isinstance(value, Config) else value
        nested = isinstance(value, Mapping)
        flat |= {f"{name}.{key}": item for key, item in _dotted(value).items()} if nested else {name: value}
    return flat


@dataclass(frozen=True)
class TrainingConfig(Config):
    """What the training loop needs. Each method's config adds to it."""

    steps: Count = 1000
    batch_size: Count = 32  # episodes in a step, over all processes
    microbatch_size: Count | None = None  # episodes in a forward pass: saves memory, and leaves the gradient alone
    sort_batches: Count = 1  # so many batches are sorted by length together, which saves padding
    optimizer: Literal["adamw", "adafactor"] = "adamw"
    lr: Positive = 1e-3
    adam_betas: tuple[Share, Share] = (0.9, 0.95)
    weight_decay: NonNegative = 0.0  # never on biases and norms
    warmup: Share = 0.05  # of the steps
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    max_grad_norm: Positive | None = 1.0
    log_every: Count = 10
    eval_every: Count = 100
    checkpoint_every: Count = 500
    keep_checkpoints: Count = 2
    keep_every: Count | None = None  # the checkpoint of every such step is kept for good
    tracker: Literal["tensorboard", "wandb"] | None = None  # gets a copy of the log, and tables of samples
    sharding: Literal["fsdp", "zero2", "zero3"] | None = None  # None gives each process the whole model
    deepspeed_config: str | None = None  # a JSON file of DeepSpeed's own settings
    gradient_checkpointing: bool = False  # saves memory, for a third more time

    def __post_init__(self) -> None:
        super().__post_init__()
        if max(self.adam_betas) == 1:
            raise WorkbookError(f"adam_betas must be below 1, not {self.adam_betas}.")
        for extra in (self.tracker, "deepspeed" if self.uses_deepspeed else None):
            if extra and find_spec(extra) is None:
                raise WorkbookError(f'{extra} is not installed. In the checkout: pip install -e ".[{extra}]"')
        if self.is_sharded and self.optimizer == "adafactor":
            raise WorkbookError("Adafactor needs whole matrices, so it cannot be sharded. Set optimizer to 'adamw'.")
        if self.uses_deepspeed:
            zero_settings(self)

    def unused_settings(self) -> dict[str, str]:
        return super().unused_settings() | (
            {"adam_betas": "optimizer is 'adafactor'"} if self.optimizer == "adafactor" else {}
        )

    @property
    def uses_deepspeed(self) -> bool:
        return self.sharding in ("zero2", "zero3") or self.deepspeed_config is not None

    @property
    def is_sharded(self) -> bool:
        return self.sharding is not None or self.uses_deepspeed


# The loop divides up the batch, and the model chooses its own precision, with its weights in fp32.
NOT_THEIRS = ("train_batch_size", "fp16", "bf16", "bfloat16", "amp", "torch_autocast")
LOOP = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1, "zero_allow_untested_optimizer": True}


def zero_settings(config: TrainingConfig) -> dict[str, Any]:
    """What DeepSpeed is given: our settings, or a user's file with its "auto" entries filled in."""
    theirs = users_settings(config)
    automatic = {
        "lr": config.lr,
        "betas": list(config.adam_betas),
        "weight_decay": config.weight_decay,
        "warmup_max_lr": config.lr,
        "warmup_num_steps": round(config.warmup * config.steps),
        "total_num_steps": config.steps,
    }
    settings = {name: value for name, value in _filled(theirs, automatic).items() if name not in NOT_THEIRS}
    zero = {"stage": 3 if config.sharding == "zero3" else 2} | settings.get("zero_optimization", {})
    if config.sharding and config.sharding != f"zero{zero['stage']}":
        raise WorkbookError(f"sharding is {config.sharding!r}, but deepspeed_config has stage {zero['stage']}.")
    if zero["stage"] not in (1, 2, 3):
        raise WorkbookError(f"deepspeed_config has the ZeRO stage {zero['stage']!r}. Choose 1, 2 or 3.")
    defaults = {"gradient_clipping": config.max_grad_norm or 0.0, "zero_force_ds_cpu_optimizer": False}
    # Which weights stay whole is decided by how they are used, not by their size.
    return defaults | settings | LOOP | {"zero_optimization": zero | {"stage3_param_persistence_threshold": 0}}


def users_settings(config: TrainingConfig) -> dict[str, Any]:
    if config.deepspeed_config is None:
        return {}
    path = Path(config.deepspeed_config).expanduser()
    try:
        settings = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise WorkbookError(f"Cannot read deepspeed_config, {path}, as JSON: {first_line(error)}") from error
    sections = ("zero_optimization", "optimizer", "scheduler")
    if not isinstance(settings, dict) or not all(isinstance(settings.get(name, {}), dict) for name in sections):
        raise WorkbookError(f"{path} is no DeepSpeed config: it, and each of its sections, must be a JSON object.")
    return settings


def _filled(section: dict[str, Any], automatic: dict[str, Any]) -> dict[str, Any]:
    """An "auto" for which we have no setting is left out, and so gets its default."""
    return {
        name: _filled(value, automatic) if isinstance(value, dict) else automatic[name] if value == "auto" else value
        for name, value in section.items()
        if value != "auto" or name in automatic
    }
