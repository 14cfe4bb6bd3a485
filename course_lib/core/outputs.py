"""Run a model's own code from hidden states to logits, without the layers before it.

Most models only multiply by the output matrix. Gemma 2 also caps the result, and Granite and Cohere
scale it.
"""

import copy
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn


def own_logits(network: Any, trunk_name: str, hidden: Float[Tensor, "n width"]) -> Float[Tensor, "n vocab"]:
    """Return the logits of a shallow copy of the network, whose trunk just returns `hidden`."""
    output = network.get_output_embeddings()
    # ZeRO-3's hooks would expect every process to make the same calls.
    parts: dict[str, Any] = {name: _unhooked(part) for name, part in network.named_children() if part is output}
    parts[trunk_name] = _FakeTrunk(getattr(network, trunk_name), hidden[None])
    patched = copy.copy(network)
    vars(patched).update(parts)
    tokens = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
    return type(network).forward(patched, input_ids=tokens).logits[0].float()


@torch.no_grad()
def has_linear_output(network: Any, trunk_name: str) -> bool:
    """Return whether the network's logits are just the product with its output matrix."""
    output = network.get_output_embeddings()
    signs = torch.randn(2, output.weight.shape[1], generator=torch.Generator().manual_seed(0)).sign()
    # Large states reveal a cap that a text may not reach. No dtype rounds a power of 2.
    hidden = (signs * torch.tensor([[1], [4096]])).to(output.weight.device)
    try:
        own, product = own_logits(network, trunk_name, hidden), output(hidden)
    except RuntimeError:  # its states have another width, so there are more layers between
        return False
    if own.shape != product.shape:
        return False
    return bool(((own - product).norm(dim=1) <= 1e-5 * product.norm(dim=1)).all())


class _FakeTrunk:
    """A mock of a trunk, of the decoder inside it, and of the output that either returns."""

    def __init__(self, trunk: nn.Module, hidden: Float[Tensor, "batch time width"]) -> None:
        self.trunk, self.last_hidden_state = trunk, hidden

    def __call__(self, *_: Any, **__: Any) -> "_FakeTrunk":
        return self

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> Any:
        return self if name == "decoder" else getattr(self.trunk, name, None)


def _unhooked(layer: nn.Module) -> nn.Module:
    bare = copy.copy(layer)
    vars(bare).update(_forward_pre_hooks={}, _forward_hooks={})
    return bare
