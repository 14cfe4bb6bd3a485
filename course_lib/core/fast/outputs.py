"""A model's own last step, from hidden states to logits, run without the layers before it. It needs no switch.

Most models only multiply by the output matrix. Gemma 2 also caps the result, and Granite and Cohere scale it.
"""

import copy
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn


def own_logits(network: Any, trunk_name: str, hidden: Float[Tensor, "n width"]) -> Float[Tensor, "n vocab"]:
    """The network's forward pass, in a shallow copy whose trunk answers with these states."""
    output = network.get_output_embeddings()
    # ZeRO-3's hooks would expect every process to make the same calls.
    parts = {name: _unhooked(part) for name, part in network.named_children() if part is output}
    stand_in = copy.copy(network)
    vars(stand_in).update(parts | {trunk_name: _Answer(getattr(network, trunk_name), hidden[None])})
    tokens = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
    return type(network).forward(stand_in, input_ids=tokens).logits[0].float()


@torch.no_grad()
def has_linear_output(network: Any, trunk_name: str) -> bool:
    """Whether its logits are just the product with the output matrix. Large states show a cap that a text may not."""
    output = network.get_output_embeddings()
    signs = torch.randn(2, output.weight.shape[1], generator=torch.Generator().manual_seed(0)).sign()
    hidden = (signs * torch.tensor([[1], [4096]])).to(output.weight.device)  # powers of 2, which no dtype rounds
    try:
        own, product = own_logits(network, trunk_name, hidden), output(hidden)
    except RuntimeError:  # its states have another width, so there are more layers between
        return False
    return own.shape == product.shape and bool(((own - product).norm(dim=1) <= 1e-5 * product.norm(dim=1)).all())


class _Answer:
    """Stands for a trunk, or for the decoder in it, and also for what that returns."""

    def __init__(self, trunk: nn.Module, hidden: Float[Tensor, "batch time width"]) -> None:
        self.trunk, self.last_hidden_state = trunk, hidden

    def __call__(self, *_: Any, **__: Any) -> "_Answer":
        return self

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> Any:
        return self if name == "decoder" else getattr(self.trunk, name, None)


def _unhooked(layer: nn.Module) -> nn.Module:
    bare = copy.copy(layer)
    vars(bare).update(_forward_pre_hooks={}, _forward_hooks={})
    return bare
