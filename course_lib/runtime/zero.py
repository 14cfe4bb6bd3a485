"""DeepSpeed's ZeRO. Stage 2 shards the gradients and the optimiser's state, and stage 3 the weights as well."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import deepspeed
import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core import ranks
from course_lib.core.errors import WorkbookError
from course_lib.runtime.checkpoints import RECORD, WEIGHTS, save_weights
from course_lib.runtime.config import zero_settings
from course_lib.runtime.engine import Engine, not_finite, parameter_groups
from course_lib.runtime.storage import read_record
from course_lib.runtime.trainee import changing_weights, sharded_units, transformer_blocks


class ZeroEngine(Engine):
    def prepare(self) -> tuple[Any, Any]:
        os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # DeepSpeed builds its kernels with ninja
        learner, config, settings = self.learner, self.config, zero_settings(self.config)
        self.is_scheduled = "scheduler" in settings
        self.shards_weights = settings["zero_optimization"]["stage"] == 3

        groups = [group for group in parameter_groups(learner) if group["params"]]
        theirs = settings.get("optimizer", {}).get("params", {})
        for group in groups:
            group["lr"] = group["peak_lr"] = group["peak_lr"] * theirs.get("lr", config.lr) / config.lr
            if group["params"][0].ndim > 1:
                group["weight_decay"] = theirs.get("weight_decay", config.weight_decay)
        given: dict[str, Any] = {"model_parameters": groups}
        if "optimizer" not in settings:
            given = {"optimizer": torch.optim.AdamW(groups, config.lr, config.adam_betas)}

        if self.shards_weights:
            units = sharded_units(learner)
            in_units = {weight for unit in units for weight in unit.parameters()}
            # A head reads its layers' weights without calling them.
            for unit in set(units) - set(transformer_blocks(learner)):
                deepspeed.utils.set_z3_leaf_module(unit, True)
                # ZeRO frees a leaf too early if no gradient passes through it, as on a frozen trunk.
                unit.register_forward_pre_hook(lambda _, inputs: (inputs[0].requires_grad_(), *inputs[1:]))
            # A weight at a time, so no device ever holds the whole model.
            deepspeed.zero.Init(module=learner, config_dict_or_path=settings, dtype=torch.float32)
            for buffer in learner.buffers():
                buffer.data = buffer.data.to(self.accelerator.device)
        model, optimizer, *_ = deepspeed.initialize(model=learner, config=settings, **given)
        if self.shards_weights:
            # The output matrix and small heads are read outside their own passes, so they are kept whole.
            rest: list[Any] = [weight for weight in learner.parameters() if weight not in in_units]
            for weight in rest:
                weight.ds_persist = weight.is_external_param = True
            optimizer.persistent_parameters.extend(rest)
            rest[0].all_gather(rest)
        return model, optimizer

    def accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        self.model.set_gradient_accumulation_boundary(is_last)
        return nullcontext()

    def backward(self, loss: Float[Tensor, ""]) -> None:
        self.is_loss_finite = self.is_loss_finite & loss.isfinite()
        self.model.backward(loss)

    def set_learning_rate(self, share_of_peak: float) -> None:
        if not self.is_scheduled:
            super().set_learning_rate(share_of_peak)

    def update(self, step: int) -> Float[Tensor, ""] | None:
        if ranks.anyone(not self.is_loss_finite):
            raise not_finite(step)
        self.model.step()
        norm = torch.as_tensor(self.model.get_global_grad_norm() or 0.0).float().cpu()  # as that 0.0 is
        if not 0 <= norm < torch.inf:  # known only after the update, but these weights are never saved
            raise not_finite(step)
        return norm

    def is_replicated(self, weight: Tensor) -> bool:
        return getattr(weight, "ds_persist", True)

    def save(self, folder: Path) -> None:
        weights = {}
        for name, weight in changing_weights(self.learner).items():
            with deepspeed.zero.GatheredParameters([weight], enabled=not self.is_replicated(weight)):
                if ranks.index() == 0:
                    weights[name] = weight.detach().to("cpu", copy=True)
        if ranks.index() == 0:
            save_weights(weights, folder / WEIGHTS)
        self.model.save_checkpoint(folder, "deepspeed", save_latest=False, exclude_frozen_parameters=True)

    def load_optimizer(self, folder: Path) -> None:
        if (before := read_record(folder / RECORD)["world_size"]) != ranks.count():
            raise WorkbookError(
                f"DeepSpeed saved this run in {before} shards, and cannot resume it on {ranks.count()} processes."
            )
        peaks = [group["peak_lr"] for group in self.optimizer.param_groups]
        self.model.load_checkpoint(folder, "deepspeed", load_module_strict=False)
        for group, peak in zip(self.optimizer.param_groups, peaks, strict=True):
            group["peak_lr"] = peak
