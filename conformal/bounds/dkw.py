"""The weighted DKW inequalities of Pournaderi and Xiang, and what they give for weighted split.

The ratio w has mean 1 under P, is at most B (`ratio_bound`), and has E w^2 = K^2 (`ratio_norm`).
Each lemma takes its free parameter t, or else finds the t at which its failure is delta.
"""

import math

import numpy as np
from scipy.optimize import brentq

from conformal.arrays import Floats
from conformal.bounds.bound import Bound, checked

# The paper never gives C. Symmetrisation and Doob's inequality each cost 2, so 3C = 4 works.
THREE_C = 4.0
SUBJECT = "weighted DKW deviation"


def deviation(probabilities: Floats, weights: Floats) -> float:
    """sup_t |weighted empirical distribution - F_Q|, from F_Q at each of the N scores."""
    order = probabilities.argsort()
    steps = np.append(0, weights[order].cumsum()) / weights.sum()
    true = probabilities[order]
    return float(max((steps[1:] - true).max(), (true - steps[:-1]).max()))


@checked
def lemma_1(n: int, ratio_bound: float, delta: float = 0.05, t: float | None = None) -> Bound:
    """For a bounded ratio."""
    t = t or ratio_bound * math.sqrt(2 * math.log(4 / delta) / n)
    failure = 4 * math.exp(-n * t**2 / (2 * ratio_bound**2))
    return Bound(t + THREE_C * math.sqrt(ratio_bound / n), failure, SUBJECT)


@checked
def lemma_2(n: int, ratio_norm: float, delta: float = 0.05, t: float | None = None) -> Bound:
    """For a ratio with a second moment."""
    first, second = 2 * THREE_C * ratio_norm / math.sqrt(n), 4 * (ratio_norm**2 - 1) / n
    t = t or (first + math.sqrt(first**2 + 4 * delta * second)) / (2 * delta)
    return Bound(t, first / t + second / t**2, SUBJECT)


@checked
def lemma_3(n: int, ratio_bound: float, delta: float = 0.05, t: float | None = None) -> Bound:
    """For a bounded ratio, with no constant C. Unproved: its proof uses a false inequality."""

    def failure(t: float) -> float:
        rate = n * t**2 / (2 * ratio_bound)
        return 72 / t * math.exp(-rate / 2) + 2 * math.exp(-rate / ratio_bound)

    t = t or math.exp(brentq(lambda log: failure(math.exp(log)) - delta, -50, 50))
    return Bound(t, failure(t), SUBJECT)


@checked
def lemma_3_merged(n: int, ratio_bound: float, t: float) -> Bound:
    """Lemma 3 as one term, for t <= 1. Unproved likewise."""
    return Bound(t, 74 / t * math.exp(-n * t**2 / (2 * (ratio_bound + 1) ** 2)), SUBJECT)


@checked
def theorem_1(n: int, ratio_bound: float, alpha: float = 0.1, delta: float = 0.05) -> Bound:
    """Weighted split with a bounded ratio."""
    return Bound(alpha + lemma_1(n, ratio_bound, delta).threshold, delta)


@checked
def theorem_1_by_lemma_3(
    n: int, ratio_bound: float, alpha: float = 0.1, delta: float = 0.05
) -> Bound:
    """Weighted split with a bounded ratio, if Lemma 3 holds."""
    return Bound(alpha + lemma_3(n, ratio_bound, delta).threshold, delta)


@checked
def remark_1(n: int, ratio_norm: float, alpha: float = 0.1, delta: float = 0.05) -> Bound:
    """Weighted split with a ratio that has a second moment."""
    return Bound(alpha + 2 * ratio_norm * (THREE_C + 1) / (delta * math.sqrt(n)), delta)
