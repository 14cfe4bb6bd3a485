"""A few steps of any method on the walks. The kill benchmark and the tests of scale use these."""

import random

from torch import Tensor

from course_lib.core.pretrained import DTYPES
from course_lib.runtime.checkpoints import WEIGHTS, Checkpoints, read_weights
from course_lib.runtime.run import Run
from course_lib.tasks.walks.tiny import CONFIGS, GRAPH, fit_tiny, tiny_model

# Five walks of uneven length, two at a time: on two processes, one makes a pass more than the other has rows for.
SMALL = {"steps": 4, "batch_size": 5, "microbatch_size": 2, "lr": 3e-3, "log_every": 1, "weight_decay": 0.1}


def train(
    method: str, run: Run, is_noisy: bool = False, precision: str = "fp32", **changes: object
) -> dict[str, Tensor]:
    """The weights of the last checkpoint. `is_noisy` adds dropout and a random reward, where the method has them."""
    model, config = tiny_model(), CONFIGS[method].updated(SMALL | changes)
    model.dtype = model.output_dtype = DTYPES[precision]
    if is_noisy and hasattr(config, "lora"):
        config = config.updated({"lora.dropout": 0.2} | ({"tuning": "lora"} if hasattr(config, "tuning") else {}))

    def reward(texts: list[str]) -> list[float]:
        return [value + is_noisy * random.random() for value in GRAPH.returns_of(texts).tolist()]

    fit_tiny(method, model, config, run, reward)
    return read_weights(Checkpoints(run.directory / "checkpoints" / method).path(config.steps) / WEIGHTS)
