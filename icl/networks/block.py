"""The pre-norm transformer block that both transformers use, in halves around its attention."""

import math
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from conformal.errors import InputError
from icl.products import apply_linear


def require_whole_heads(width: int, heads: int) -> None:
    if width % heads:
        raise InputError(f"width must be a multiple of heads; got {width} and {heads}.")


def linear(layer: Any, x: Tensor, then: Literal["none", "gelu"] | Tensor = "none") -> Tensor:
    """Apply a Linear, or GPT-2's Conv1D, which holds its weight transposed."""
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
    return apply_linear(x, weight, layer.bias, then)


class Block(NamedTuple):
    """A view of one block's modules. Tokens are [G, T, width]."""

    heads: int
    attention_norm: Any
    qkv: Any
    merge: Any
    mlp_norm: Any
    up: Any
    down: Any

    def project(self, tokens: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [G, heads, T, width / heads]."""
        qkv = linear(self.qkv, self.attention_norm(tokens))
        return tuple(qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind())

    def finish(self, tokens: Tensor, attended: Tensor) -> Tensor:
        """Add the attention's output [G, heads, T, width / heads], then the MLP's."""
        tokens = linear(self.merge, attended.transpose(1, 2).flatten(2), tokens)
        return linear(self.down, linear(self.up, self.mlp_norm(tokens), "gelu"), tokens)

    def matrices(self) -> list[nn.Parameter]:
        return [layer.weight for layer in (self.qkv, self.merge, self.up, self.down)]


def attend_causally(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal softmax attention over [G, heads, T, width / heads]."""
    if not (q.is_cpu and q.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    # On a CPU the fused kernel's bfloat16 gradient is many times slower than plain products.
    length, size = q.shape[-2:]
    mask = q.new_full((length, length), -math.inf).triu(1)
    scores = torch.baddbmm(mask, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=size**-0.5)
    return (scores.softmax(-1) @ v.flatten(0, 1)).view(q.shape)
