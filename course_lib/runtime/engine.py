"""The plain engine: every process holds the whole model, and gradients are averaged. `fsdp` and `zero` shard it."""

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
from course_lib.core.devices import arithmetic
from course_lib.core.errors import WorkbookError
from course_lib.runtime.checkpoints import OPTIMIZER, WEIGHTS, save_weights
from course_lib.runtime.trainee import Trainee, changing_weights, transformer_blocks

LOSS_SCALE = 4096.0
UPDATES_TO_REGROW = 50
DISAGREEMENT = "the processes' weights differ"


class Engine:
    """Holds a learner for training. `model` is what to call, so that gradients are exchanged."""

    def __init__(self, learner: Trainee, accelerator: Accelerator) -> None:
        self.learner, self.config, self.accelerator = learner, learner.config, accelerator
        # In fp16 the loss is scaled up, so that small gradients do not round to zero. An overflow halves that scale,
        # and a series of sound updates doubles it again.
        self.is_scaled = learner.model.dtype == torch.float16
        self.loss_scale = LOSS_SCALE if self.is_scaled else 1.0
        self.sound_updates = 0
        self.is_loss_finite = torch.tensor(True)
        self.model_shape = learner.model.embeddings.shape
        is_trained = [any(w.requires_grad for w in block.parameters()) for block in transformer_blocks(learner)]
        self.n_trained_blocks = max(1, sum(is_trained))  # only these keep their activations for the backward pass
        self.model, self.optimizer = self.prepare()

    def prepare(self) -> tuple[Any, Any]:
        """Return the model to call, and its optimiser."""
        model = self.learner.to(self.accelerator.device)
        if ranks.count() > 1:
            model = self.accelerator.prepare(model)
        return model, make_optimizer(self.learner)

    def accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        """Return the context for a microbatch. Gradients need only be exchanged after the last one."""
        return nullcontext() if is_last else self.accelerator.no_sync(self.model)

    def backward(self, loss: Float[Tensor, ""]) -> None:
        self.is_loss_finite = self.is_loss_finite & loss.isfinite()
        # A loss that is not finite spoils the gradient on purpose, so that `update` sees it on every process.
        (loss * (self.loss_scale + 0 * loss.detach())).backward()

    def set_learning_rate(self, share_of_peak: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * share_of_peak

    def update(self, step: int) -> Float[Tensor, ""] | None:
        """Clip the gradient, apply it, and return its norm; or None if it overflowed fp16 and was dropped."""
        gradients = [w.grad for group in self.optimizer.param_groups for w in group["params"] if w.grad is not None]
        if not gradients:
            raise WorkbookError("The loss has no gradient for any weight that is trained. Compute it from self.model.")
        norm = self.whole(nn.utils.get_total_norm(gradients)) / self.loss_scale
        if is_finite := bool(norm.isfinite()):
            factor = ((self.config.max_grad_norm or math.inf) / (norm + 1e-6)).clamp(max=1) / self.loss_scale
            if factor.is_cuda or factor != 1:  # on a GPU, asking costs more than multiplying
                torch._foreach_mul_([self.shard(gradient) for gradient in gradients], factor)
            self.optimizer.step()
            self.sound_updates += 1
            if self.is_scaled and self.sound_updates % UPDATES_TO_REGROW == 0:
                self.loss_scale = min(2 * self.loss_scale, LOSS_SCALE)
        elif self.loss_scale > 1 and not ranks.anyone(not self.is_loss_finite):  # a smaller scale cannot mend a loss
            self.loss_scale, self.sound_updates = self.loss_scale / 2, 0
        else:
            raise not_finite(step, self.is_scaled)
        self.optimizer.zero_grad()
        return norm if is_finite else None

    def whole(self, tensor: Tensor) -> Tensor:
        """Return all of a tensor that may be sharded."""
        return tensor

    def shard(self, tensor: Tensor) -> Tensor:
        """Return this process's part of a tensor."""
        return tensor

    def is_replicated(self, weight: Tensor) -> bool:
        """Return whether every process holds all of a weight."""
        return True

    @torch.no_grad()
    def check_weights_in_sync(self, step: int) -> None:
        """Compare the processes' weights. Those that have stopped sharing gradients show no other sign of it."""
        if ranks.count() == 1:
            return
        weights = {name: w for name, w in changing_weights(self.learner).items() if self.is_replicated(w)}
        sums = {name: (float(w.sum(dtype=torch.float64)), float(w.float().norm())) for name, w in weights.items()}
        all_sums, machines = zip(*ranks.gather((sums, arithmetic())), strict=True)
        rounding = 1e-6 if len(set(machines)) == 1 else 1e-4  # of the norm
        differing = [
            name
            for name, (total, norm) in all_sums[0].items()
            if any(math.dist(theirs[name], (total, norm)) > rounding * norm for theirs in all_sums)
        ]
        if differing:
            raise WorkbookError(
                f"At step {step} {DISAGREEMENT}, in {len(differing)} of {len(sums)} tensors, such as "
                f"{differing[0]}. Training stopped without saving them. Code of your own must treat the weights alike "
                "on every process. If you have none, run `workbook doctor --train`, and report what it prints."
            )

    def save(self, folder: Path) -> None:
        """Gather the weights and the optimiser's state from every process, and write them on rank 0."""
        weights, state = self.gathered(changing_weights(self.learner)), self.optimizer.state_dict()
        state["state"] = {index: self.gathered(entries) for index, entries in state["state"].items()}
        state["param_groups"][0] |= {"loss_scale": self.loss_scale, "sound_updates": self.sound_updates}
        if ranks.index() == 0:
            save_weights(weights, folder / WEIGHTS)
            torch.save(state, folder / OPTIMIZER)

    def gathered(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return tensors

    def load_optimizer(self, folder: Path) -> None:
        """Restore the optimiser's state, but not its settings: a run may be resumed at another learning rate."""
        stored = torch.load(folder / OPTIMIZER, "cpu", weights_only=True, mmap=True)
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        state = {
            index: {name: self.placed(value, weights[index]) for name, value in entries.items()}
            for index, entries in stored["state"].items()
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        first = stored["param_groups"][0]
        self.loss_scale, self.sound_updates = first["loss_scale"], first.get("sound_updates", 0)

    def placed(self, value: Any, weight: Tensor) -> Any:
        """Return a copy of an entry of the optimiser's state, sharded as its weight is."""
        return value.clone() if isinstance(value, Tensor) else value


def not_finite(step: int, is_fp16: bool = False) -> WorkbookError:
    fix = "Some models overflow in fp16: set precision to 'auto'. Or check" if is_fp16 else "Check"
    return WorkbookError(
        f"The loss or its gradient at step {step} is not finite, so training stopped before it reached the weights. "
        f"{fix} the loss and the rewards, or lower lr."
    )


def parameter_groups(learner: Trainee) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = []
    taken: set[Tensor] = set()
    rates = learner.learning_rates()
    for part, lr in (rates | {learner: rates.get(learner, learner.config.lr)}).items():  # a subclass may add networks
        trained = [weight for weight in part.parameters() if weight.requires_grad and weight not in taken]
        if not trained and part not in rates:
            continue
        taken.update(trained)
        matrices, vectors = [w for w in trained if w.ndim > 1], [w for w in trained if w.ndim <= 1]
        groups.append({"params": matrices, "peak_lr": lr, "weight_decay": learner.config.weight_decay})
        groups.append({"params": vectors, "peak_lr": lr, "weight_decay": 0.0})
    return groups


def make_optimizer(learner: Trainee) -> torch.optim.Optimizer:
    config, groups = learner.config, parameter_groups(learner)
    if config.optimizer == "adafactor":  # with the given learning rate, not one of its own devising
        return Adafactor(groups, lr=config.lr, scale_parameter=False, relative_step=False)
    return torch.optim.AdamW(groups, config.lr, config.adam_betas, fused=True)
