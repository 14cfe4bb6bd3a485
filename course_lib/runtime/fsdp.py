"""torch's fully sharded data parallelism: each process keeps a slice of every weight, gradient and optimiser state.

A block's weights are gathered for its pass, and dropped after it. The rest, such as the output matrix, are also read
outside any pass, so they are whole at all times but during an update.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from jaxtyping import Float
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from course_lib.core import ranks
from course_lib.runtime.engine import Engine, make_optimizer
from course_lib.runtime.trainee import Trainee, sharded_units


class FSDPEngine(Engine):
    def __init__(self, learner: Trainee, accelerator: Accelerator) -> None:
        self.scalars = [name for name, weight in learner.named_parameters(remove_duplicate=False) if weight.ndim == 0]
        for name in self.scalars:  # FSDP shards along the first axis, so it needs one
            learner.get_parameter(name).data = learner.get_parameter(name).data.reshape(1)
        super().__init__(learner, accelerator)
        self.model.unshard()

    def prepare(self) -> tuple[Any, Any]:
        mesh = init_device_mesh(self.accelerator.device.type, (ranks.count(),))
        for unit in sharded_units(self.learner):  # one at a time, so no device ever holds the whole model
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        model: Any = fully_shard(self.learner, mesh=mesh, reshard_after_forward=False)
        register_fsdp_forward_method(model, "start")  # FSDP takes the first module that it sees run for the root
        return model, make_optimizer(self.learner)

    def accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext()  # putting off the exchange would mean keeping whole gradients

    def update(self, step: int) -> Float[Tensor, ""] | None:
        with self._resharded():
            return super().update(step)

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def shard(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def is_replicated(self, weight: Tensor) -> bool:
        return not isinstance(weight, DTensor)

    def check_weights_in_sync(self, step: int) -> None:
        with self._resharded():
            super().check_weights_in_sync(step)

    def save(self, folder: Path) -> None:
        with self._resharded():
            super().save(folder)

    @contextmanager
    def _resharded(self) -> Iterator[None]:
        """Shard all weights inside the block, as the optimiser and `state_dict` need."""
        self.model.reshard()
        yield
        self.model.unshard()

    def gathered(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Gather the tensors one at a time, into the main memory of rank 0."""
        kept = {}
        for name, tensor in tensors.items():
            whole = self.whole(tensor.detach())
            if ranks.index() == 0:
                kept[name] = whole.cpu().reshape(()) if name in self.scalars else whole.cpu()
        return kept

    def placed(self, value: Any, weight: Any) -> Any:
        if value.shape != weight.shape:  # the count of steps
            return value.clone()
        return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None).clone()
