"""Checking a stage on probes: tasks so small that each can go wrong in only one way, which its message names."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from course_lib.classroom.checker import Checked, Function, Mistake
from course_lib.classroom.projects.given import Batch, Mask, TokenIds
from course_lib.core.seeding import seeded

T, F = True, False  # for masks that are written out
N_RANDOM_CASES = 8


@dataclass(frozen=True)
class ProjectStage(Checked):
    solution: Function
    probes: Callable[[Function], str | None]  # raises a `Mistake` at the first probe that fails
    hint: str

    def examine(self, attempt: Function) -> str:
        with seeded(0):
            return self.probes(attempt) or "It passes every probe."


@contextmanager
def probe(description: str) -> Iterator[None]:
    """Whatever goes wrong inside the block is reported with its description."""
    try:
        yield
    except Mistake as mistake:
        raise Mistake(f"{mistake}\nThe probe: {description}.") from None
    except Exception as error:
        error.add_note(f"The probe: {description}.")
        raise


def require(condition: Any, message: str) -> None:
    if not condition:
        raise Mistake(message)


def is_close(got: Tensor, wanted: Any, tolerance: float = 1e-3) -> bool:
    wanted = torch.as_tensor(wanted)
    return got.shape == wanted.shape and torch.allclose(got.double(), wanted.double(), 1e-4, tolerance)


def expect(
    got: Any, wanted: Any, message: str, known: Mapping[str, Any] | None = None, tolerance: float = 1e-3
) -> None:
    """`known` has the results of particular mistakes, under their messages. Any other gets `message`."""
    require(got is not None, "It returns None. Is `return` missing?")
    require(isinstance(got, Tensor), f"This should be a tensor, and is of type {type(got).__name__}.")
    got, wanted = got.detach(), torch.as_tensor(wanted).detach()
    if is_close(got, wanted, tolerance):
        return
    named = next((said for said, result in (known or {}).items() if is_close(got, result, tolerance)), None)
    if named is None and got.shape != wanted.shape:
        raise Mistake(f"The result has the shape {tuple(got.shape)}, and should have {tuple(wanted.shape)}.")
    shown = f"\nIt gives {_listed(got)}, and should give {_listed(wanted)}." if got.numel() <= 16 else ""
    raise Mistake(f"{named or message}{shown}")


def called(attempt: Function, *arguments: Any) -> Any:
    """Lists are passed as tensors, and must come back as they were."""
    passed = [torch.tensor(value) if isinstance(value, list) else value for value in arguments]
    before = [(value, value.detach().clone()) for value in passed if isinstance(value, Tensor)]
    result = attempt(*passed)
    require(all(torch.equal(*pair) for pair in before), "This changes an argument in place. Its caller still needs it.")
    return result


def two(result: Any, names: str) -> tuple[Tensor, Tensor]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    require(is_pair and all(isinstance(part, Tensor) for part in result), f"Return two tensors: {names}.")
    return result


def gradients(result: Tensor, *leaves: Tensor) -> list[Tensor]:
    """Of its sum. They are 0 where no gradient arrives."""
    if not result.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return list(torch.autograd.grad(result.sum(), leaves, retain_graph=True, materialize_grads=True))


def agrees_at_random(attempt: Function, solution: Function, make_case: Callable[[], tuple[Any, ...]]) -> None:
    """For whatever the probes did not foresee: results and gradients, with every argument and setting varied."""
    with probe("random inputs, with prompts, padding and other settings, after the simpler probes had passed"):
        for _ in range(N_RANDOM_CASES):
            arguments = make_case()
            leaves = [leaf for value in arguments for leaf in _leaves(value)]
            results = (called(function, *arguments) for function in (attempt, solution))
            for got, wanted in zip(*(one if isinstance(one, tuple | list) else [one] for one in results), strict=True):
                expect(got, wanted, "The result is wrong. Is every argument used, and each row treated on its own?")
                for pair in zip(gradients(got, *leaves), gradients(wanted, *leaves), strict=True) if leaves else ():
                    require(is_close(*pair), "The result is right, but its gradient is not. Check each `detach`.")


def random_mask(n_rows: int = 4, width: int = 6) -> Mask:
    """Prompts and responses of several lengths."""
    first, positions = torch.randint(0, 3, (n_rows, 1)), torch.arange(width)
    return (positions >= first) & (positions < first + torch.randint(1, width, (n_rows, 1)))


def as_tensors(**columns: Any) -> Batch:
    return {name: torch.as_tensor(value) for name, value in columns.items()}


class FixedOutputs(nn.Module):
    """A network whose outputs are its weights, whatever it reads."""

    def __init__(self, *outputs: Any) -> None:
        super().__init__()
        self.outputs = nn.ParameterList(nn.Parameter(torch.as_tensor(one, dtype=torch.float32)) for one in outputs)

    def forward(self, tokens: TokenIds) -> Any:
        outputs = tuple(output.clone() for output in self.outputs)
        return outputs if len(outputs) > 1 else outputs[0]


class WatchedSGD(torch.optim.SGD):
    """Keeps the gradient of each update."""

    def __init__(self, network: nn.Module, lr: float) -> None:
        super().__init__(network.parameters(), lr)
        self.seen: list[Tensor] = []

    def step(self, closure: Any = None) -> Any:
        weights = self.param_groups[0]["params"]
        self.seen.append(torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights]))
        return super().step(closure)

    def require_fresh_gradients(self) -> None:
        """After several updates on the same data, at a learning rate of 0."""
        first, *_, last = self.seen
        require(first.any(), "The optimiser gets no gradient. The order is `zero_grad`, `backward`, `step`.")
        piles_up = is_close(last, len(self.seen) * first)
        require(not piles_up, "Gradients pile up from one update to the next. Call `optimizer.zero_grad()`.")
        require(is_close(last, first), "The same data gives another gradient. Do a minibatch's rows belong together?")


def _leaves(value: Any) -> list[Tensor]:
    if isinstance(value, nn.Module):
        return list(value.parameters())
    return [value] if isinstance(value, Tensor) and value.requires_grad else []


def _listed(values: Tensor) -> Any:
    return (values.double().round(decimals=3) + 0.0 if values.is_floating_point() else values).tolist()
