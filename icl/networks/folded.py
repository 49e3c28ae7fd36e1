"""A block's weights, rearranged once so that prompting needs fewer passes over the tokens.

Every reader of the residual stream is a layer norm, which ignores a token's mean. So every writer
can be centred, and a norm is then only a division by the token's length. Its scale and shift join
the next layer's weights, as does softmax's change to base 2.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from icl.networks.block import Block
from icl.networks.kv_cache import Array
from icl.products import apply_linear, pack_weight

Layer = tuple[Tensor, Tensor]
"""A weight [out, in] and a bias."""


class FoldedBlock(NamedTuple):
    """Tokens are [G, T, width], each with mean zero."""

    heads: int
    epsilon: float
    qkv: Layer
    merge: Layer
    up: Layer
    down: Layer

    @classmethod
    @torch.no_grad()
    def of(cls, block: Block, dtype: torch.dtype, pack: bool) -> Self:
        """Fold one of GPT-2's blocks, whose layers hold their weights as [in, out].

        With `pack` the weights get the CPU's fastest layout, which cannot be sliced.
        """
        width = len(block.merge.bias)
        qkv = _after_norm(block.attention_norm, block.qkv)
        qkv[:, :width] *= math.log2(math.e) / math.sqrt(width // block.heads)
        merge, down = (centred(_with_bias(layer)) for layer in (block.merge, block.down))
        matrices = (m.to(dtype) for m in (qkv, merge, _after_norm(block.mlp_norm, block.up), down))
        arrange = pack_weight if pack else Tensor.contiguous
        layers = ((arrange(matrix[:-1].T), matrix[-1].clone()) for matrix in matrices)
        return cls(block.heads, width * block.mlp_norm.eps, *layers)

    def project(self, tokens: Tensor) -> list[Array]:
        """Queries, keys and values, each [G, heads, T, width / heads]."""
        qkv = apply_linear(self.normalize(tokens), *self.qkv).numpy()
        qkv = qkv.reshape(*qkv.shape[:2], 3, self.heads, -1)
        return [qkv[:, :, part].swapaxes(1, 2) for part in range(3)]

    def finish(self, tokens: Tensor, attended: Tensor) -> Tensor:
        """Add the attention's output [G, T, width], then the MLP's."""
        tokens = apply_linear(attended, *self.merge, tokens)
        return apply_linear(
            apply_linear(self.normalize(tokens), *self.up, "gelu"), *self.down, tokens
        )

    def normalize(self, tokens: Tensor) -> Tensor:
        """Layer norm, without the scale and shift that the next layer holds."""
        length = torch.linalg.vector_norm(tokens, dim=-1, keepdim=True)
        # hypot cannot overflow in float16, as the square of the length can.
        if tokens.is_cpu:
            return tokens / torch.from_numpy(np.hypot(length.numpy(), math.sqrt(self.epsilon)))
        return tokens / length.hypot_(length.new_full((), math.sqrt(self.epsilon)))  # type: ignore[no-any-return]


def centred(values: Tensor) -> Tensor:
    return values - values.mean(-1, keepdim=True)


def _with_bias(layer: Any) -> Tensor:
    """[in + 1, out], with the bias last."""
    return torch.cat([layer.weight, layer.bias[None]]).double()


def _after_norm(norm: Any, layer: Any) -> Tensor:
    matrix = _with_bias(layer)
    matrix[-1] += norm.bias.double() @ matrix[:-1]
    matrix[:-1] *= norm.weight.double()[:, None] * math.sqrt(len(norm.weight))
    return matrix
