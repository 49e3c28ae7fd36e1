"""The ICJ+ paper's stability of attention, its bound on Pe, and that bound's repair."""

import math

from conformal.bounds.bound import Bound, checked, require_more_rows
from conformal.bounds.liang_barber import best_over_m, swap


@checked
def proposition_1(n: int, attention_norm: float, layers: int) -> Bound:
    """How far replacing a context row can move the output of a norm-bounded transformer.

    `attention_norm` is the paper's Gamma. Labels lie in [-1, 1], so a move of 2 says nothing.
    """
    growth = ((1 + attention_norm) * math.exp(attention_norm)) ** layers
    return Bound(2 * growth / (2 * n - 1), 0, "beta_n", ceiling=2)


@checked
def theorem_1_from_beta(
    beta: float, density: float, alpha: float = 0.1, delta: float = 0.05, root: int = 3
) -> Bound:
    """Theorem 1 for a given stability. The paper prints root 3; its source gives 4."""
    move = 2 * density * beta
    threshold = alpha + 3 * math.sqrt(-math.log(delta) / 2) + 4 * move ** (1 / 4)
    return Bound(threshold, 3 * delta + move ** (1 / root))


@checked
def theorem_1(
    n: int,
    attention_norm: float,
    layers: int,
    density: float,
    alpha: float = 0.1,
    delta: float = 0.05,
) -> Bound:
    """ICJ+, as printed. It fixes m = 1, which makes it vacuous for every n and delta."""
    beta = proposition_1(n, attention_norm, layers).threshold
    return theorem_1_from_beta(beta, density, alpha, delta)


@checked
def theorem_1_repaired(
    n: int,
    attention_norm: float,
    layers: int,
    density: float,
    alpha: float = 0.1,
    delta: float = 0.05,
) -> Bound:
    """ICJ+, from psi_swap(m, n-1) <= m beta_(n-1) at the best m."""
    require_more_rows(n, 1, "one")
    beta = proposition_1(n - 1, attention_norm, layers).threshold
    return best_over_m(lambda m: swap(n, m, m * beta, density, alpha, delta), n - 1)
