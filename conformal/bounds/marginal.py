"""Miscoverage on average over training sets (Barber, Candès, Ramdas and Tibshirani, 2021)."""

import math

from conformal.bounds.bound import Bound, checked, require_more_rows

SUBJECT = "average miscoverage"


@checked
def cv_plus(n: int, folds: int = 10, alpha: float = 0.1) -> Bound:
    """CV+ with equal folds."""
    require_more_rows(n, folds - 1, "folds")
    excess = min(2 * (1 - 1 / folds) / (n / folds + 1), (1 - folds / n) / (folds + 1))
    return Bound(2 * alpha + excess, subject=SUBJECT)


@checked
def cv_plus_any_folds(n: int, alpha: float = 0.1) -> Bound:
    """CV+ with any number of equal folds."""
    return Bound(2 * alpha + math.sqrt(2 / n), subject=SUBJECT)


@checked
def inflated_jackknife_plus(n: int, nu: float, alpha: float = 0.1) -> Bound:
    """J+ widened by 2e, if dropping a row moves a prediction by over e with probability nu."""
    return Bound(alpha + 4 * math.sqrt(nu), subject=SUBJECT)


@checked
def inflated_jackknife(n: int, nu: float, alpha: float = 0.1) -> Bound:
    """The jackknife widened by e, with e and nu as for J+."""
    return Bound(alpha + 2 * math.sqrt(nu), subject=SUBJECT)


@checked
def blocks(n: int, folds: int = 2, alpha: float = 0.1) -> Bound:
    """J+ in `folds` blocks of any sizes, and CV+ with any folds."""
    require_more_rows(n, folds - 1, "folds")
    return Bound(max(2 * alpha * (n + 1) - 2 + folds, 0) / (n + folds), subject=SUBJECT)
