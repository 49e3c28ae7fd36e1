"""Significance of the number of new rows whose value the training rows do not contain."""

import numpy as np
from scipy import stats

from conformal.arrays import Floats, Ints

MAX_DISPERSION = 4.0


def compute_exceedance_p_value(count: int, new_count: int, train_count: int) -> float:
    """P(at least `count` new rows exceed the training maximum), for exchangeable rows.

    That is the probability that the `count` largest of all rows are new. Ties only lower it.
    """
    steps = np.arange(count)
    return float(np.prod((new_count - steps) / (train_count + new_count - steps)))


def compute_unseen_p_value(count: int, new_count: int, level_counts: Ints | Floats) -> float:
    """Approximately P(at least `count` new rows have an unseen value), for i.i.d. rows.

    `level_counts` [levels] holds the number of training rows with each value. If f1 values occur
    once and f2 twice among N rows, Good and Turing estimate the unseen mass as f1 / N, with a
    variance of about (f1 + 2 f2) / N^2: that of a binomial fraction, times 1 + 2 f2 / f1. So the
    count is taken as beta-binomial, with N divided by that dispersion. For f1 = f2 = 0 this equals
    `compute_exceedance_p_value`.
    """
    singletons, doubletons = np.sum(level_counts == 1), np.sum(level_counts == 2)
    repeated = level_counts.sum() - singletons
    if not (count and repeated):
        return 1.0
    dispersion = min(1 + 2 * doubletons / (singletons + 1), MAX_DISPERSION)
    tail = np.arange(count, new_count + 1)
    shapes = 1 + singletons / dispersion, repeated / dispersion
    return float(stats.betabinom.pmf(tail, new_count, *shapes).sum())
