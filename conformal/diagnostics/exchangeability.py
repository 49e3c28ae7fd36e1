"""A permutation test of exchangeability, on held-out scores in row order."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import rankdata

from conformal.arrays import Floats, chunks
from conformal.errors import InputError
from conformal.metrics import read_floats
from conformal.seeds import draw_seed
from conformal.validation import check_integer, check_rows

MINIMUM_SCORE_COUNT = 4


@dataclass(frozen=True)
class ExchangeabilityResult:
    p_value: float
    """For all three alternatives together. The others are not corrected for multiple testing."""
    drift_p_value: float
    level_shift_p_value: float
    serial_dependence_p_value: float
    score_count: int


def assess_exchangeability(
    scores: Any, *, permutation_count: int = 999, random_state: Any = 0
) -> ExchangeabilityResult:
    """Test whether the order of `scores` [N], or of a fitted ConformalRegressor's, is random.

    Each of three rank statistics gets a permutation p-value. The smallest of them is itself ranked
    among those of the permutations, so P(p_value <= t) <= t for exchangeable scores, at any N and
    with any ties.
    """
    check_integer("permutation_count", permutation_count)
    values = _read_scores(scores)
    ranks = rankdata(values) - (len(values) + 1) / 2
    ranks /= np.linalg.norm(ranks) or 1.0
    rng = np.random.default_rng(draw_seed(random_state))
    blocks = [compute_statistics(ranks[None])]
    for chunk in chunks(permutation_count, len(ranks)):
        permuted = np.tile(ranks, (chunk.stop - chunk.start, 1))
        blocks.append(compute_statistics(rng.permuted(permuted, axis=1, out=permuted)))
    # Rounded, so that statistics that are equal in exact arithmetic tie.
    statistics = np.vstack(blocks).round(12)
    p_values = rankdata(-statistics, "max", axis=0) / len(statistics)
    smallest = p_values.min(axis=1)
    drift, level_shift, serial_dependence = p_values[0].tolist()
    p_value = float(np.mean(smallest <= smallest[0]))
    return ExchangeabilityResult(p_value, drift, level_shift, serial_dependence, len(values))


def compute_statistics(ranks: Floats) -> Floats:
    """Centred ranks of unit norm [B, N] -> [B, 3]: drift, level shift and serial dependence.

    Drift is the R^2 of a quadratic in the row position: a trend in the target makes absolute
    errors large at both ends. Level shift is the largest standardised partial sum. Serial
    dependence is the absolute autocorrelation at lag 1.
    """
    count = ranks.shape[1]
    basis = np.linalg.qr(np.vander(np.linspace(-1, 1, count), 3))[0]
    drift = ((ranks @ basis) ** 2).sum(axis=1)
    sizes = np.arange(1.0, count)
    partial_sums = np.abs(ranks[:, :-1].cumsum(axis=1)) / np.sqrt(sizes * (1 - sizes / count))
    autocorrelation = np.einsum("bn,bn->b", ranks[:, 1:], ranks[:, :-1])
    return np.column_stack([drift, partial_sums.max(axis=1), np.abs(autocorrelation)])


def _read_scores(source: Any) -> Floats:
    if hasattr(source, "predict_interval"):
        if (calibration := getattr(source, "calibration_", None)) is None:
            raise InputError(
                "This model has no held-out scores. Fit it first, with a method other than "
                '"full", or pass an array of scores.'
            )
        source = calibration.scores[source.order_[calibration.subsets.calibration].argsort()]
    scores = read_floats("scores", source)
    if scores.ndim != 1 or len(scores) < MINIMUM_SCORE_COUNT:
        raise InputError(
            f"scores has shape {scores.shape}. Pass one column of at least "
            f"{MINIMUM_SCORE_COUNT} scores, in row order."
        )
    check_rows(~np.isnan(scores), scores, "The score", "Drop the row.")
    return scores
