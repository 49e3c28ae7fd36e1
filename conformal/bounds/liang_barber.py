"""Liang and Barber's bounds on Pe, from how far a prediction moves when m rows change.

`psi` is that mean move; `conformal.stability` estimates it. The learner must be symmetric.
"""

import math
from collections.abc import Callable

from scipy.optimize import minimize_scalar
from scipy.special import digamma

from conformal.bounds.bound import Bound, checked, require_more_rows


def _bound(n: int, m: int, u: float, factor: int, alpha: float, delta: float) -> Bound:
    sampling = 3 * math.sqrt(-math.log(delta) / (2 * min(m, n)))
    return Bound(alpha + sampling + factor * u, 3 * delta + u)


def best_over_m(bound: Callable[[int], Bound], most: int) -> Bound:
    """The lowest threshold for 1 <= m <= most. It has one minimum in log m."""
    found = minimize_scalar(
        lambda log: bound(round(math.exp(log))).threshold,
        bounds=(0, math.log(most)),
        options={"xatol": 1e-3},
    )
    # Rounding makes steps on which the search can stall, so small m are all tried.
    near = min(round(math.exp(found.x)), most)
    candidates = {*range(1, min(most, 32) + 1), *range(max(near - 2, 1), min(near + 2, most) + 1)}
    return min(map(bound, candidates), key=lambda each: each.threshold)


@checked
def inflated(
    n: int, m: int, psi: float, inflation: float, alpha: float = 0.1, delta: float = 0.05
) -> Bound:
    """Inflated J+, with psi_out(m, n-1); inflated full conformal, with psi_in(m-1, n+1)."""
    return _bound(n, m, (2 * psi / inflation) ** (1 / 3), 2, alpha, delta)


@checked
def inflated_as_printed(
    n: int, m: int, psi: float, inflation: float, alpha: float = 0.1, delta: float = 0.05
) -> Bound:
    """The shift paper's eq. (11) as it seems to read, without the two inner factors of 2."""
    u = (psi / inflation) ** (1 / 3)
    return Bound(alpha + 3 * math.sqrt(-math.log(delta) / min(m, n)) + 2 * u, 3 * delta + u)


@checked
def uninflated(
    n: int, m: int, psi: float, density: float, alpha: float = 0.1, delta: float = 0.05
) -> Bound:
    """J+, with psi_out(m, n-1) and a bound on the density of y given x."""
    return _bound(n, m, (2 * density * psi) ** (1 / 4), 4, alpha, delta)


@checked
def swap(
    n: int, m: int, psi: float, density: float, alpha: float = 0.1, delta: float = 0.05
) -> Bound:
    """J+, with psi_swap(m, n-1) and a bound on the density of y given x."""
    require_more_rows(n, m, "are swapped")
    return uninflated(n, m, psi, density, alpha, delta)


@checked
def psi_from_uniform(n: int, m: int, stability: float) -> float:
    """A bound on psi_out(m, n) if c_k = stability / k: the sum of c_k / 2 for n < k <= n + m."""
    # For large n the digammas would cancel; the midpoint rule is then exact, and an upper bound.
    total = digamma(n + m + 1) - digamma(n + 1) if n < 10**5 else math.log1p(m / (n + 0.5))
    return float(stability / 2 * total)


@checked
def uniformly_stable(
    n: int,
    stability: float,
    inflation: float,
    m: int | None = None,
    alpha: float = 0.1,
    delta: float = 0.05,
) -> Bound:
    """Inflated J+ if c_n = stability / n, at the best m unless one is given."""
    require_more_rows(n, 1, "one")

    def at(m: int) -> Bound:
        return inflated(n, m, psi_from_uniform(n - 1, m, stability), inflation, alpha, delta)

    return at(m) if m else best_over_m(at, n)
