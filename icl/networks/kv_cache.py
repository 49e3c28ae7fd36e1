"""The keys and values of causal prompts, and attention over them, with scores in base 2.

This is the CPU's path. It works on NumPy's views of tensors: NumPy multiplies stacks of small
matrices faster, and slices without releasing the GIL, whereas each call into torch hands the GIL to
another thread and then sleeps until it comes back.

Axes: L layers, G prompts, H heads, S shared tokens, T tokens of each prompt, D the size of a head.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type Array = NDArray[np.float32]

BLOCK = 64
"""Tokens that attend at once: their scores stay in the cache, and skip most of what is masked."""
SAFE_TOTALS = (2.0**-100, 2.0**110)
"""With its denominators in this range, softmax is exact in float32 without the usual shift."""


@dataclass(frozen=True)
class KVCache:
    """The slot past the prompt is for a query that is encoded with it. No other query sees it."""

    keys: Array  # [L, G, H, D, T + 1]
    values: Array  # [L, G, H, T + 1, D]
    shared_keys: Array  # [L, 1, H, D, S]
    shared_values: Array  # [L, 1, H, S, D]

    @classmethod
    def empty(cls, like: Tensor, layers: int, heads: int, length: int) -> Self:
        """Room for `length` tokens like these [G, any, H * D], with none before them."""
        stack, size = (layers, len(like), heads), like.shape[-1] // heads
        # NumPy asks for huge pages, which spares most page faults.
        keys, values = _empty(2, *stack, size * (length + 1))
        keys, values = keys.reshape(*stack, size, -1), values.reshape(*stack, -1, size)
        return cls(keys, values, keys[:, :1, ..., :0], values[:, :1, ..., :0, :])

    @property
    def nbytes(self) -> int:
        return int(self.keys.nbytes + self.values.nbytes)

    def after(self, other: Self, count: int) -> Self:
        """Preceded by the first tokens of another prompt, which are not copied."""
        keys, values = other.keys[..., :count], other.values[..., :count, :]
        return replace(self, shared_keys=keys, shared_values=values)

    def write(self, layer: int, k: Array, v: Array) -> None:
        """k and v are [G, H, T, D], or one token longer."""
        self.keys[layer, ..., : k.shape[2]] = k.swapaxes(2, 3)
        self.values[layer, ..., : v.shape[2], :] = v

    def attend_causally(self, layer: int, q: Array, start: int) -> Tensor:
        """For the written tokens from `start` on: each sees itself and those before it."""
        out, totals, blocks = self._outputs(q)
        for part in blocks:
            seen = start + min(part.stop, q.shape[2])
            weights, totals[:, :, part] = self._softmax(layer, q[:, :, part], seen)
            self._mix(layer, weights, out[:, :, part])
        return _joined(out, totals)

    def attend_apart(self, layer: int, q: Array, k: Array, v: Array) -> Tensor:
        """For queries: each sees the whole prompt and itself, but no other query."""
        out, totals, blocks = self._outputs(q)
        own, seen = np.einsum("ghtd,ghtd->ght", q, k), self.keys.shape[-1] - 1
        q = np.broadcast_to(q, out.shape)  # All prompts may share the same queries.
        for part in blocks:
            weights, totals[:, :, part] = self._softmax(layer, q[:, :, part], seen, own[..., part])
            self._mix(layer, weights[..., :-1], out[:, :, part])
            mixed, *itself = map(
                torch.as_tensor, (out[:, :, part], weights[..., -1:], v[:, :, part])
            )
            mixed.addcmul_(*itself)
        return _joined(out, totals)

    def _outputs(self, q: Array) -> tuple[Array, Array, list[slice]]:
        """Room for sums of values [G, H, T, D] and for their totals, and the blocks of tokens."""
        _, heads, count, size = q.shape
        # Laid out by token, as the next product reads it.
        out, totals = (_empty(self.keys.shape[1], count, heads, last) for last in (size, 1))
        blocks = [slice(start, start + BLOCK) for start in range(0, count, BLOCK)]
        return out.swapaxes(1, 2), totals.swapaxes(1, 2), blocks

    def _softmax(
        self, layer: int, q: Array, seen: int, own: Array | None = None, shift: bool = False
    ) -> tuple[Array, Array]:
        """Numerators and denominators over the shared tokens and `seen` others.

        Either q are the last of those tokens, or `own` gives their scores with themselves.
        """
        shared = self.shared_keys.shape[-1]
        end, causal = shared + seen, own is None
        scores = _empty(*self.keys.shape[1:3], q.shape[2], end + (not causal))
        np.matmul(q, self.shared_keys[layer], out=scores[..., :shared])
        np.matmul(q, self.keys[layer, ..., :seen], out=scores[..., shared:end])
        if not causal:
            scores[..., end] = own
        weights, diagonal = torch.as_tensor(scores), end - q.shape[2]
        if shift:
            if causal:
                weights += weights.new_full(weights.shape[2:], -math.inf).triu_(diagonal + 1)
            weights -= weights.amax(-1, keepdim=True)
        weights.exp2_()
        totals = (weights.tril_(diagonal) if causal else weights).sum(-1, keepdim=True).numpy()
        if shift or (SAFE_TOTALS[0] < totals.min() and totals.max() < SAFE_TOTALS[1]):
            return scores, totals
        return self._softmax(layer, q, seen, own, shift=True)

    def _mix(self, layer: int, weights: Array, out: Array) -> None:
        shared = self.shared_keys.shape[-1]
        values = self.values[layer, ..., : weights.shape[-1] - shared, :]
        np.matmul(weights[..., shared:], values, out=out)
        if shared:
            before = weights[..., :shared] @ self.shared_values[layer]
            torch.as_tensor(out).add_(torch.as_tensor(before))


def _empty(*shape: int) -> Array:
    return np.empty(shape, np.float32)


def _joined(sums: Array, totals: Array) -> Tensor:
    """Weighted means with the heads side by side: [G, T, H * D]."""
    torch.as_tensor(sums).div_(torch.as_tensor(totals))
    return torch.as_tensor(sums.swapaxes(1, 2).reshape(len(sums), sums.shape[2], -1))
