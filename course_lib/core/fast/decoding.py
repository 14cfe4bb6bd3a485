"""The pass for one new token through a Llama-like model, on a copy of its weights that is laid out for that.

With one token a row, a pass is bound by its number of operations on a GPU, and by reading the weights on a CPU. So the
products that share an input are joined, adapters are folded in, and query heads read a shared key head together.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from course_lib.core import fast
from course_lib.core.fast import products
from course_lib.core.layers import factors

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # the tests cover each
MIN_TOKENS = 16  # fewer do not repay the copying
MAX_FP32_WEIGHTS = 2**30  # in 16 bits the sampler makes a copy anyway
PANEL = 48  # columns. MKL's threads share a product of few rows poorly, unless it is cut into panels


def can_join(model: Any, n_tokens: int) -> bool:
    """Return whether `JoinedTrunk` computes what this model does, and pays for so many new tokens."""
    config, trunk = model.network.config, model.trunk
    if config.model_type not in FAMILIES or n_tokens < MIN_TOKENS or not fast.pays_for(model):
        return False
    is_altered = any(
        part._forward_hooks
        or part._forward_pre_hooks
        or getattr(part, "lora_variant", None)  # such as DoRA
        or any(getattr(part, "lora_bias", {}).values())
        for part in trunk.modules()
    )
    has_room = model.dtype != torch.float32 or sum(map(torch.numel, trunk.layers.parameters())) <= MAX_FP32_WEIGHTS
    has_window = getattr(config, "sliding_window", None)
    return model.uses_cache and has_room and not (is_altered or has_window or model.bits or model.is_sharded)


class JoinedLinear:
    """Linear layers that read the same input, as one product. Their outputs come side by side."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self.matrix = torch.cat([layer.weight.to(dtype).T for layer in layers], dim=1)
        has_bias = layers[0].bias is not None
        self.bias = torch.cat([layer.bias for layer in layers]).to(dtype) if has_bias else None
        ups, downs = zip(*map(_factors_or_empty, layers), strict=True)
        self.down, self.up = torch.cat(downs).T.to(dtype), torch.block_diag(*ups).T.to(dtype)
        self.has_adapter = len(self.up) > 0
        if self.has_adapter and dtype == torch.float32:  # in 16 bits, the sum would round a small adapter away
            self.matrix.addmm_(self.down, self.up)
            self.has_adapter = False
        self.n_outputs = self.matrix.shape[1]
        if self.matrix.is_cpu and dtype == torch.float32 and not products.PREFERS_ONEDNN:
            padded = F.pad(self.matrix, (0, -self.n_outputs % PANEL))
            self.matrix = padded.unflatten(1, (-1, PANEL)).transpose(0, 1).contiguous()  # [panels, width, PANEL]

    def __call__(self, inputs: Float[Tensor, "rows width"]) -> Float[Tensor, "rows out"]:
        if self.matrix.ndim == 3:
            by_panel = torch.bmm(inputs.expand(len(self.matrix), -1, -1), self.matrix)
            output = by_panel.transpose(0, 1).flatten(1)[:, : self.n_outputs]
        else:
            output = products.product(inputs, self.matrix)
        if self.has_adapter:
            output.addmm_(inputs @ self.down, self.up)
        return output if self.bias is None else output.add_(self.bias)


class JoinedBlock:
    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.block, self.dtype = block, dtype
        self.query_key_value = JoinedLinear([attention.q_proj, attention.k_proj, attention.v_proj], dtype)
        self.output = JoinedLinear([attention.o_proj], dtype)
        self.gate_up = JoinedLinear([mlp.gate_proj, mlp.up_proj], dtype)
        self.down = JoinedLinear([mlp.down_proj], dtype)

    def __call__(self, hidden: Float[Tensor, "rows width"], *context: Any) -> Float[Tensor, "rows width"]:
        block = self.block
        hidden = hidden + self.attend(rms_norm(block.input_layernorm, hidden).to(self.dtype), *context)
        gate, up = self.gate_up(rms_norm(block.post_attention_layernorm, hidden).to(self.dtype)).chunk(2, dim=1)
        return hidden + self.down(block.mlp.act_fn(gate).mul_(up))

    def attend(
        self,
        inputs: Float[Tensor, "rows width"],
        rotation: Sequence[Float[Tensor, "rows 1 1 size"]],
        bias: Float[Tensor, "rows 1 1 time"],
        cache: Any,
    ) -> Float[Tensor, "rows width"]:
        layer = self.block.self_attn
        n_rows, size = len(inputs), layer.head_dim
        n_heads, n_key_heads = layer.config.num_attention_heads, layer.config.num_key_value_heads
        heads = self.query_key_value(inputs).view(n_rows, -1, 1, size)
        queries, keys, values = heads.split([n_heads, n_key_heads, n_key_heads], dim=1)
        if hasattr(layer, "q_norm"):
            queries.copy_(rms_norm(layer.q_norm, queries.float()))
            keys.copy_(rms_norm(layer.k_norm, keys.float()))
        both, (cos, signed_sin) = heads[:, : n_heads + n_key_heads], rotation
        torch.addcmul(both * cos, both.roll(size // 2, dims=3), signed_sin, out=both)

        keys, values = cache.update(keys, values)
        queries = queries.view(n_rows, n_key_heads, -1, size)  # as if a key head's queries were several tokens
        attended = F.scaled_dot_product_attention(queries, keys, values, bias, scale=layer.scaling)
        return self.output(attended.reshape(n_rows, -1))


class JoinedTrunk:
    """A copy of a model's blocks as they are now. Make another after an update."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.blocks = [JoinedBlock(block, model.dtype) for block in model.trunk.layers]

    def hidden(
        self, tokens: Int[Tensor, "rows 1"], mask: Bool[Tensor, "rows time"], cache: Any
    ) -> Float[Tensor, "rows 1 width"]:
        """Return what `LanguageModel.hidden` does, for one new token in each row."""
        trunk = self.model.trunk
        hidden = trunk.embed_tokens(tokens[:, 0])
        cos, sin = trunk.rotary_emb(hidden, mask.sum(1, keepdim=True) - 1)
        sin[..., : sin.shape[2] // 2] *= -1  # so that a roll does what `rotate_half` does
        rotation = cos[:, None], sin[:, None]
        bias = torch.where(mask, 0.0, -torch.inf).to(self.model.dtype)[:, None, None]
        with self.model.computing_in(torch.float32):  # no autocast: the blocks cast what they need
            for block, layer_cache in zip(self.blocks, cache.layers, strict=True):
                hidden = block(hidden, rotation, bias, layer_cache)
        return rms_norm(trunk.norm, hidden)[:, None]


def _factors_or_empty(layer: Any) -> tuple[Float[Tensor, "out rank"], Float[Tensor, "rank width"]]:
    return factors(layer) if hasattr(layer, "lora_A") else (layer.weight[:, :0], layer.weight[:0])


def rms_norm(norm: Any, inputs: Float[Tensor, "*n width"]) -> Float[Tensor, "*n width"]:
    return F.rms_norm(inputs, inputs.shape[-1:], norm.weight, norm.variance_epsilon)
