"""Cache the output of a module that gets the same input at every step of sampling."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from course_lib.core import fast


def _cached(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    first: list[Tensor] = []  # input and output. Holding the input stops its address being reused

    def cached_forward(given: Tensor) -> Tensor:
        if not first:
            first.extend((given, forward(given)))
        is_same = (given.data_ptr(), given.shape) == (first[0].data_ptr(), first[0].shape)
        return first[1] if is_same else forward(given)

    return cached_forward


@contextmanager
def computed_once(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Cache each module's output for its first input. That input and the weights must not change."""
    patched = modules if fast.is_on() else ()
    for module in patched:
        vars(module)["forward"] = _cached(module.forward)
    try:
        yield
    finally:
        for module in patched:
            del module.forward
