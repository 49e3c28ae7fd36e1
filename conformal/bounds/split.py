"""Bounds on Pe that need no stability: split conformal with n calibration rows, and CV+."""

import math
from bisect import bisect_right

from scipy.optimize import brentq
from scipy.special import betainc, betaincinv, rel_entr

from conformal.arrays import Floats
from conformal.bounds.bound import Bound, checked, require_more_rows
from conformal.errors import InputError
from conformal.quantile import QuantileLevel


def _divergence(a: float, b: float) -> float:
    """Kullback-Leibler, between coins with these chances."""
    return float(rel_entr(a, b) + rel_entr(1 - a, 1 - b))


@checked
def beta_law(n: int, alpha: float = 0.1) -> tuple[int, int]:
    """(a, b) with Pe ~ Beta(a, b) for continuous scores. If a is 0 the interval is infinite."""
    rank = math.ceil(QuantileLevel.of(alpha, n).mass)
    return n + 1 - rank, rank


@checked
def exact(n: int, alpha: float = 0.1, delta: float = 0.05, t: float | None = None) -> Bound:
    """Split conformal: the upper delta point of the Beta law, or its tail beyond t."""
    a, b = beta_law(n, alpha)
    if not a:
        return Bound(0, subject="the interval is infinite, so miscoverage")
    return _beta_bound(a, b, delta, t)


@checked
def exact_envelope(
    n: int, alpha: float = 0.1, delta: float = 0.05, t: float | None = None
) -> Bound:
    """`exact` with its rank not rounded up: the peaks of its saw teeth, which fall steadily."""
    require_more_rows(n, math.ceil(1 / alpha) - 2, "give a finite interval")
    return _beta_bound(alpha * (n + 1), (1 - alpha) * (n + 1), delta, t)


def _beta_bound(a: float, b: float, delta: float, t: float | None) -> Bound:
    if t is not None:
        return Bound(t, float(betainc(b, a, 1 - min(t, 1))))
    return Bound(float(betaincinv(a, b, 1 - delta)), delta)


@checked
def hoeffding(n: int, alpha: float = 0.1, delta: float = 0.05) -> Bound:
    """Split conformal, by Hoeffding's inequality."""
    return Bound(alpha + math.sqrt(-math.log(delta) / (2 * n)), delta)


@checked
def cv_plus(n: int, folds: int = 10, alpha: float = 0.1, delta: float = 0.05) -> Bound:
    """CV+ with n rows in equal folds, for any learner."""
    require_more_rows(n, folds - 1, "folds")
    return Bound(2 * alpha + math.sqrt(2 * math.log(folds / delta) / (n // folds)), delta)


def _weighted_tail(n: int, threshold: float, alpha: float, ratio_bound: float) -> float:
    if threshold <= alpha:
        return 1.0
    step = math.expm1(-_divergence(alpha, min(threshold, 1))) / ratio_bound
    return math.exp(n * math.log1p(min(step, 0))) if step > -1 else 0.0


@checked
def weighted(
    n: int, ratio_bound: float, alpha: float = 0.1, delta: float = 0.05, t: float | None = None
) -> Bound:
    """Weighted split, by a Chernoff bound with no free constant; or its tail beyond t.

    P(Pe > t) <= (1 - (1 - exp(-KL(alpha, t))) / B)^n, where w <= B and E w = 1.
    """
    if t is not None:
        return Bound(t, _weighted_tail(n, t, alpha, ratio_bound))
    if _weighted_tail(n, 1, alpha, ratio_bound) >= delta:
        return Bound(1, delta)
    root = brentq(lambda t: _weighted_tail(n, t, alpha, ratio_bound) - delta, alpha, 1)
    return Bound(float(root), delta)


def conditional_rank(n: int, alpha: float = 0.1, delta: float = 0.05) -> int:
    """The smallest rank k with P(Pe > alpha) <= delta; n + 1, an infinite interval, if none."""
    # At rank n - j, that probability is the binomial distribution function at j.
    spare = bisect_right(range(n), delta, key=lambda j: betainc(n - j, j + 1, 1 - alpha))
    return n + 1 - spare


def weighted_alpha(n: int, alpha: float, delta: float, ratio_bound: float) -> float | None:
    """The largest level at which `weighted` gives P(Pe > alpha) <= delta, if there is one."""
    if _weighted_tail(n, alpha, 0, ratio_bound) >= delta:
        return None
    return float(brentq(lambda a: _weighted_tail(n, alpha, a, ratio_bound) - delta, 0, alpha))


def rows_for_confidence(alpha: float, delta: float, ratio_bound: float = 1) -> int:
    """With fewer calibration rows, no finite interval has P(Pe > alpha) <= delta by these laws."""
    return math.ceil(math.log(delta) / math.log1p(-alpha / ratio_bound))


def require_plausible_bound(weights: Floats, ratio_bound: float) -> None:
    """Refuse a bound that the weights themselves refute, by Chernoff's inequality at 1e-6."""
    if not weights.any():
        return
    seen = float((weights / weights.max()).mean())
    claimed = (1 - 1e-9) / ratio_bound
    if seen < claimed and len(weights) * _divergence(seen, claimed) > math.log(1e6):
        raise InputError(
            f"ratio_bound is {ratio_bound:g}, but the largest calibration weight is {1 / seen:.4g} "
            "times their mean. Give the ratio's largest possible value, divided by its mean."
        )
