"""The settings that DeepSpeed is given: ours, or a user's file with its "auto" entries filled in."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from course_lib.core.errors import WorkbookError, first_line

if TYPE_CHECKING:  # the config checks its file when it is made
    from course_lib.runtime.config import TrainingConfig

# The loop divides up the batch, and the model chooses its own precision, with its weights in fp32.
NOT_THEIRS = ("train_batch_size", "fp16", "bf16", "bfloat16", "amp", "torch_autocast")
LOOP = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1, "zero_allow_untested_optimizer": True}


def zero_settings(config: "TrainingConfig") -> dict[str, Any]:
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


def users_settings(config: "TrainingConfig") -> dict[str, Any]:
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
