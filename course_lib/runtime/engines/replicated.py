"""The plain engine: every process holds the whole model, and gradients are averaged. With one process, it is all."""

import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from jaxtyping import Float
from torch import Tensor, nn
from transformers import Adafactor

from course_lib.core import ranks
from course_lib.core.errors import WorkbookError
from course_lib.runtime.checkpoints import OPTIMIZER, WEIGHTS, save_weights
from course_lib.runtime.learner import Learner


class Engine:
    """Holds a learner for training. `model` is what to call, so that gradients are exchanged."""

    def __init__(self, learner: Learner, accelerator: Accelerator) -> None:
        self.learner, self.config, self.accelerator = learner, learner.config, accelerator
        # In fp16 the loss is scaled up, so that small gradients do not round to zero. An overflow halves that scale.
        self.loss_scale = 4096.0 if learner.model.dtype == torch.float16 else 1.0
        self.model, self.optimizer = self.prepare()

    def prepare(self) -> tuple[Any, Any]:
        model = self.accelerator.prepare(self.learner.to(self.accelerator.device))
        return model, make_optimizer(self.learner)

    def accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        """Around a microbatch's two passes. Gradients need only be exchanged after the last."""
        return nullcontext() if is_last else self.accelerator.no_sync(self.model)

    def backward(self, loss: Float[Tensor, ""]) -> None:
        # A loss that is not finite spoils the gradient on purpose, so that `update` sees it on every process.
        (loss * (self.loss_scale + 0 * loss.detach())).backward()

    def set_learning_rate(self, share_of_peak: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * share_of_peak

    def update(self, step: int) -> Float[Tensor, ""] | None:
        """Clip the gradient, apply it, and return its norm; or None if it overflowed fp16 and was dropped."""
        gradients = [w.grad for group in self.optimizer.param_groups for w in group["params"] if w.grad is not None]
        norm = self.whole(nn.utils.get_total_norm(gradients)) / self.loss_scale
        if is_finite := bool(norm.isfinite()):
            factor = ((self.config.max_grad_norm or math.inf) / (norm + 1e-6)).clamp(max=1) / self.loss_scale
            if factor.is_cuda or factor != 1:  # on a GPU, asking costs more than multiplying
                torch._foreach_mul_([self.shard(gradient) for gradient in gradients], factor)
            self.optimizer.step()
            self.learner.after_update(step)
        elif self.loss_scale > 1:
            self.loss_scale /= 2
        else:
            raise not_finite(step)
        self.optimizer.zero_grad()
        return norm if is_finite else None

    def whole(self, tensor: Tensor) -> Tensor:
        """All of a tensor that may be sharded."""
        return tensor

    def shard(self, tensor: Tensor) -> Tensor:
        """This process's part of it."""
        return tensor

    def save(self, folder: Path) -> None:
        """Every process calls this, and the first one writes."""
        weights, state = self.gathered(self.learner.changing_weights()), self.optimizer.state_dict()
        state["state"] = {index: self.gathered(entries) for index, entries in state["state"].items()}
        state["param_groups"][0]["loss_scale"] = self.loss_scale
        if ranks.index() == 0:
            save_weights(weights, folder / WEIGHTS)
            torch.save(state, folder / OPTIMIZER)

    def gathered(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return tensors

    def load_optimizer(self, folder: Path) -> None:
        """Its state, but not its settings: a run may be resumed at another learning rate."""
        stored = torch.load(folder / OPTIMIZER, "cpu", weights_only=True, mmap=True)
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        state = {
            index: {name: self.placed(value, weights[index]) for name, value in entries.items()}
            for index, entries in stored["state"].items()
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.loss_scale = stored["param_groups"][0]["loss_scale"]

    def placed(self, value: Any, weight: Tensor) -> Any:
        """An entry of the optimiser's state, out of its file and laid out as its weight is."""
        return value.clone() if isinstance(value, Tensor) else value


def not_finite(step: int) -> WorkbookError:
    return WorkbookError(
        f"The loss or its gradient at step {step} is not finite, so training stopped before it reached the weights. "
        "Check the loss and the rewards, or lower lr."
    )


def parameter_groups(learner: Learner) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = []
    taken: set[Tensor] = set()
    for part, lr in learner.learning_rates().items():
        trained = [weight for weight in part.parameters() if weight.requires_grad and weight not in taken]
        taken.update(trained)
        matrices, vectors = [w for w in trained if w.ndim > 1], [w for w in trained if w.ndim <= 1]
        groups.append({"params": matrices, "peak_lr": lr, "weight_decay": learner.config.weight_decay})
        groups.append({"params": vectors, "peak_lr": lr, "weight_decay": 0.0})
    return groups


def make_optimizer(learner: Learner) -> torch.optim.Optimizer:
    config, groups = learner.config, parameter_groups(learner)
    if config.optimizer == "adafactor":  # with the given learning rate, not one of its own devising
        return Adafactor(groups, lr=config.lr, scale_parameter=False, relative_step=False)
    return torch.optim.AdamW(groups, config.lr, config.adam_betas, fused=True)
