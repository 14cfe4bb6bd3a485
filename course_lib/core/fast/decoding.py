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
        self.weight = torch.cat([layer.weight.to(dtype) for layer in layers])
        has_bias = layers[0].bias is not None
        self.bias = torch.cat([layer.bias for layer in layers]).to(dtype) if has_bias else None
        ups, downs = zip(*map(_factors_or_empty, layers), strict=True)
        self.down, self.up = torch.cat(downs).T.to(dtype), torch.block_diag(*ups).T.to(dtype)
        self.has_adapter = len(self.up) > 0
        if self.has_adapter and dtype == torch.float32:  # in 16 bits, the sum would round a small adapter away
            self.weight.addmm_(self.up.T, self.down.T)
            self.has_adapter = False
        self.n_outputs = len(self.weight)
        if self.weight.is_cpu and dtype == torch.float32 and not products.PREFERS_ONEDNN:
            padded = F.pad(self.weight, (0, 0, 0, -self.n_outputs % PANEL))
            self.weight = padded.unflatten(0, (-1, PANEL)).mT.contiguous()  # [panels, width, PANEL]

    def __call__(self, inputs: Float[Tensor, "rows width"]) -> Float[Tensor, "rows out"]:
        if self.weight.ndim == 3:
            by_panel = torch.bmm(inputs.expand(self.weight.shape[0], -1, -1), self.weight)
            output = by_panel.transpose(0, 1).flatten(1)[:, : self.n_outputs]
        else:
            output = products.linear(inputs, self.weight)
        if self.has_adapter:
            output.addmm_(inputs @ self.down, self.up)
        return output if self.bias is None else output.add_(self.bias)


class RMSNorm:
    def __init__(self, norm: Any) -> None:
        self.weight, self.epsilon = norm.weight, norm.variance_epsilon
        root = len(self.weight) ** 0.5
        self.gain, self.floor = root * self.weight, self.weight.new_tensor(root * self.epsilon**0.5)

    def __call__(self, inputs: Float[Tensor, "*n width"]) -> Float[Tensor, "*n width"]:
        if inputs.is_cpu:  # where `rms_norm` is no single kernel, and takes twice as long
            return (inputs * self.gain).div_(torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).hypot_(self.floor))
        return F.rms_norm(inputs, self.weight.shape, self.weight, self.epsilon)


class JoinedBlock:
    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.dtype, self.activation, self.scale = dtype, mlp.act_fn.forward, attention.scaling
        self.n_heads, self.n_key_heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self.attention_norm, self.mlp_norm = RMSNorm(block.input_layernorm), RMSNorm(block.post_attention_layernorm)
        self.head_norms = [RMSNorm(attention.q_norm), RMSNorm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        self.query_key_value = JoinedLinear([attention.q_proj, attention.k_proj, attention.v_proj], dtype)
        self.output = JoinedLinear([attention.o_proj], dtype)
        self.gate_up = JoinedLinear([mlp.gate_proj, mlp.up_proj], dtype)
        self.down = JoinedLinear([mlp.down_proj], dtype)

    def __call__(self, hidden: Float[Tensor, "rows width"], *context: Any) -> None:
        """Add the block's output to `hidden`."""
        hidden += self.attend(self.attention_norm(hidden).to(self.dtype), *context)
        gate, up = self.gate_up(self.mlp_norm(hidden).to(self.dtype)).chunk(2, dim=1)
        hidden += self.down(self.activation(gate).mul_(up))

    def attend(
        self,
        inputs: Float[Tensor, "rows width"],
        rotation: Sequence[Float[Tensor, "rows 1 1 size"]],
        bias: Float[Tensor, "rows 1 1 time"],
        cache: Any,
    ) -> Float[Tensor, "rows width"]:
        cos, signed_sin = rotation
        n_rows, size = inputs.shape[0], cos.shape[3]
        heads = self.query_key_value(inputs).view(n_rows, -1, 1, size)
        queries, keys, values = heads.split([self.n_heads, self.n_key_heads, self.n_key_heads], dim=1)
        for norm, part in zip(self.head_norms, (queries, keys), strict=False):
            part.copy_(norm(part.float()))
        both = heads[:, : -self.n_key_heads]
        torch.addcmul(both * cos, both.roll(size // 2, dims=3), signed_sin, out=both)

        keys, values = cache.update(keys, values)
        queries = queries.view(n_rows, self.n_key_heads, -1, size)  # as if a key head's queries were several tokens
        attended = F.scaled_dot_product_attention(queries, keys, values, bias, scale=self.scale)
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
        with torch.inference_mode(), self.model.computing_in(torch.float32):  # the blocks cast what they need
            for block, layer_cache in zip(self.blocks, cache.layers, strict=True):
                block(hidden, rotation, bias, layer_cache)
        return trunk.norm(hidden)[:, None]


def _factors_or_empty(layer: Any) -> tuple[Float[Tensor, "out rank"], Float[Tensor, "rank width"]]:
    return factors(layer) if hasattr(layer, "lora_A") else (layer.weight[:, :0], layer.weight[:0])
