"""Weights of rows under covariate shift: values of dQ/dP, up to a constant factor."""

from typing import Any

import numpy as np

from conformal.arrays import Floats
from conformal.errors import InputError
from conformal.validation import check_rows


def as_weights(values: Any, n_rows: int | None, whose: str, names: Any = None) -> Floats:
    """[N] finite, non-negative floats, or an error that names the first bad row."""
    try:
        weights = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The weights of the {whose} rows must be numbers: {error}") from error
    if weights.ndim != 1 or n_rows not in (None, len(weights)):
        raise InputError(
            f"The weights of the {whose} rows have shape {weights.shape}. "
            f"Give one number for each row: shape ({'N' if n_rows is None else n_rows},)."
        )
    good = np.isfinite(weights) & (weights >= 0)
    remedy = f"The weights of the {whose} rows must be finite and not negative."
    check_rows(good, weights, "The weight", remedy, names)
    return weights


def largest_weight(weights: Floats) -> float:
    """The unit in which weights are summed: it makes equal weights exactly 1."""
    if not weights.any():
        raise InputError(
            "All weights of the calibration rows are zero, so none of them resembles the new "
            "rows. Check the likelihood ratio."
        )
    return float(weights.max())


def effective_sample_size(weights: Floats) -> float:
    """Kish's (sum w)^2 / sum w^2: how many unweighted rows these are worth."""
    weights = as_weights(weights, None, "calibration")
    weights = weights / largest_weight(weights)
    return float(weights.sum() ** 2 / (weights @ weights))
