"""The exact weighted conformal quantile, which every method goes through.

With W = sum_i w_i + w(x), the upper quantile of v is the least t for which the rows with v_i <= t
weigh at least (1 - alpha) W, and infinity if there is none. Without weights that is the
ceil((1 - alpha)(N + 1))-th smallest value. The lower quantile is minus the upper one of -v.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.weights import largest_weight

# In floats (1 - 0.7) * 10 exceeds 3, which would cost a whole rank.
TOLERANCE = 1e-12


@dataclass(frozen=True)
class QuantileLevel:
    """The weights of C rows, and the mass of them that each query's quantile must reach."""

    mass: Floats
    """[Q], or a single value if it is the same for all queries."""
    weights: Floats | None = None
    blocks: Ints | None = None
    block_factors: Floats | None = None
    """[Q, K]: for each query, the factor on the weights of each of the `blocks`."""

    @classmethod
    def of(cls, alpha: float, n_rows: int, weights: Any = None, query_weights: Any = None) -> Self:
        fraction = _get_fraction(alpha)
        if weights is None:
            return cls(np.ceil(np.asarray(fraction * (n_rows + 1))))
        # Sums of 1 / (N + 1) drift and shift the rank; sums of 1 do not.
        unit = largest_weight(weights)
        weights = weights / unit
        with np.errstate(over="ignore"):
            return cls(np.asarray(fraction * (weights.sum() + query_weights / unit)), weights)

    @classmethod
    def for_groups(cls, alpha: float, sizes: Ints) -> Self:
        """A row has mass 1 / `sizes`, the size of its whole group, and the query has mass 1.

        Within a stratum, a group's mass is then the fraction of its rows in that stratum, which is
        its likelihood ratio. The fraction of the query's group is unknown, and at most 1.
        """
        return cls(np.asarray(_get_fraction(alpha) * ((1 / sizes).sum() + 1)), 1 / sizes)

    @classmethod
    def for_blocks(cls, alpha: float, blocks: Ints, weights: Floats, query_weights: Floats) -> Self:
        """Weights are normalized within each block, as docs/reference/proofs.md requires."""
        unit, blocks = largest_weight(weights), np.unique(blocks, return_inverse=True)[1]
        weights, query_weights = weights / unit, np.minimum(query_weights, 1e100 * unit) / unit
        totals, own = np.bincount(blocks, weights), query_weights[:, None]
        factors = (np.bincount(blocks) + 1) / np.maximum(totals + own, 1e-100)
        excluded = float(alpha) * (len(blocks) + 1) - 1 + len(totals) / 2
        mass = ((factors * (totals + own / 2)).sum(axis=1) - excluded) * (1 - TOLERANCE)
        # A query that alone exceeds alpha of the weight is infinite, as it is without blocks.
        is_dominant = _get_fraction(alpha) * (totals.sum() + query_weights) > totals.sum()
        return cls(np.where(is_dominant, np.inf, mass), weights, blocks, factors)

    def __getitem__(self, queries: Any) -> Self:
        if not self.mass.ndim:
            return self
        factors = None if self.block_factors is None else self.block_factors[queries]
        return replace(self, mass=self.mass[queries], block_factors=factors)

    def quantile(self, values: Floats) -> Floats:
        """values [C] or [Q, C] -> the upper quantile for each query."""
        if self.block_factors is None or self.weights is None:
            return compute_quantile(values, self.weights, self.mass)
        weights = self.weights * self.block_factors[:, self.blocks]
        return compute_quantile(np.broadcast_to(values, weights.shape), weights, self.mass)


def compute_quantile(values: Floats, weights: Floats | None, mass: Floats) -> Floats:
    """The least value at which the cumulative weight reaches `mass`, or infinity.

    values and weights are [C] or [Q, C]; mass is [Q], or one number for all queries.
    """
    count = values.shape[-1]
    if weights is None:
        rank = int(np.ceil(mass)) - 1
        if rank >= count:
            return np.full(values.shape[:-1], np.inf)
        return np.partition(values, rank)[..., rank].copy()
    order = values.argsort()
    reached = np.take_along_axis(np.broadcast_to(weights, values.shape), order, -1).cumsum(-1)
    if values.ndim == 1:
        return np.asarray(np.append(values[order], np.inf)[reached.searchsorted(mass)])
    ranks = (reached < mass[..., None]).sum(axis=1)
    queries = np.arange(len(values))
    result = values[queries, order[queries, np.minimum(ranks, count - 1)]]
    return np.where(ranks < count, result, np.inf)


def upper_quantile(
    values: Floats, alpha: float, weights: Floats | None = None, query_weights: Any = None
) -> Floats:
    """values [N] or [Q, N], weights [N], query_weights [Q] -> [Q]."""
    return QuantileLevel.of(alpha, values.shape[-1], weights, query_weights).quantile(values)


def get_minimum_row_count(alpha: float) -> int:
    """The fewest calibration rows that give a finite unweighted quantile."""
    fraction = _get_fraction(alpha)
    return int(np.ceil(fraction / (1 - fraction)))


def _get_fraction(alpha: float) -> float:
    return (1 - float(alpha)) * (1 - TOLERANCE)
