"""Worst-slab coverage: a search for a region of the features in which coverage is low."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformal.arrays import Bools, Floats, Table, chunks
from conformal.diagnostics.coverage import compute_binomial_interval
from conformal.diagnostics.outcomes import check_row_count, read_outcomes
from conformal.diagnostics.tables import read_frame
from conformal.encoding import Encoder
from conformal.errors import InputError
from conformal.seeds import draw_seed
from conformal.validation import check_fraction, check_integer

QUANTILE_COUNT = 40
"""A slab's boundaries are chosen among this many quantiles of the projected rows."""


@dataclass(frozen=True)
class WorstSlab:
    """The coverage of the slab's evaluation rows, and its Clopper-Pearson interval."""

    coverage: float
    """NaN if the slab holds no evaluation row."""
    coverage_lower: float
    coverage_upper: float
    row_count: int
    """The number of evaluation rows in the slab."""
    is_inside: Bools = field(repr=False)
    """[N]: the rows in the slab, from both halves."""
    is_evaluation: Bools = field(repr=False)
    """[N]: the half of the rows whose outcomes the search did not use."""


def find_worst_slab(
    y: Any,
    intervals: Any,
    X: Table,
    *,
    minimum_fraction: float = 0.1,
    direction_count: int = 500,
    confidence: float = 0.95,
    random_state: Any = 0,
) -> WorstSlab:
    """Find the slab {a < v . x <= b} of lowest coverage on half of the rows; evaluate on the rest.

    x is the encoded, standardised row. The directions v are every coordinate axis and
    `direction_count` random ones. A slab holds at least `minimum_fraction` of the search rows.
    """
    check_fraction("minimum_fraction", minimum_fraction)
    check_integer("direction_count", direction_count, 0)
    outcomes, frame = read_outcomes(y, intervals, X=X), read_frame("X", X)
    check_row_count("X", len(frame), outcomes)
    if len(frame) < (required := 2 * math.ceil(1 / minimum_fraction)):
        raise InputError(
            f"minimum_fraction={minimum_fraction:g} requires at least {required} rows; got "
            f"{len(frame)}. Add rows or raise minimum_fraction."
        )
    features = Encoder().fit(frame).transform(frame)
    scales = np.where(np.ptp(features, axis=0) > 0, features.std(axis=0), np.inf)
    features = (features - features.mean(axis=0)) / scales
    rng = np.random.default_rng(draw_seed(random_state))
    is_evaluation = rng.permutation(len(frame)) < len(frame) // 2
    # With one column, every direction gives the same slabs.
    column_count = features.shape[1]
    random_directions = rng.normal(size=(direction_count * (column_count > 1), column_count))
    directions = np.vstack([np.eye(column_count), random_directions])

    search_rows, search_covered = features[~is_evaluation], outcomes.is_covered[~is_evaluation]
    minimum_count = math.ceil(minimum_fraction * len(search_rows))
    slabs = np.vstack(
        [
            search_slabs(_project(directions[chunk], search_rows), search_covered, minimum_count)
            for chunk in chunks(len(directions), 4 * max(len(search_rows), QUANTILE_COUNT**2))
        ]
    )
    worst = int(slabs[:, 0].argmin())
    projection = _project(directions[[worst]], features)[0]
    is_inside = (slabs[worst, 1] < projection) & (projection <= slabs[worst, 2])
    is_covered = outcomes.is_covered[is_inside & is_evaluation]
    lower, upper = compute_binomial_interval(is_covered.sum(), len(is_covered), confidence)
    coverage = float(is_covered.mean()) if len(is_covered) else math.nan
    return WorstSlab(
        coverage, float(lower), float(upper), len(is_covered), is_inside, is_evaluation
    )


def search_slabs(projections: Floats, is_covered: Bools, minimum_count: int) -> Floats:
    """projections [D, N] -> [D, 3]: the objective, a and b of each direction's worst slab.

    The objective is the coverage, less a negligible term that prefers the larger of tied slabs.
    """
    direction_count, row_count = projections.shape
    order = projections.argsort(axis=1)
    padded = np.pad(np.take_along_axis(projections, order, axis=1), ((0, 0), (1, 1)))
    padded[:, 0], padded[:, -1] = -np.inf, np.inf
    # Cut k separates the k smallest values from the rest. A cut within ties moves past them.
    cuts = np.where(padded[:, :-1] < padded[:, 1:], np.arange(row_count + 1), row_count)
    cuts = np.minimum.accumulate(cuts[:, ::-1], axis=1)[:, ::-1]
    cuts = cuts[:, np.unique(np.arange(QUANTILE_COUNT + 1) * row_count // QUANTILE_COUNT)]
    cumulative = np.pad(is_covered[order].cumsum(axis=1), ((0, 0), (1, 0)))
    cumulative = np.take_along_axis(cumulative, cuts, axis=1)

    start, stop = np.triu_indices(cuts.shape[1], 1)
    counts = cuts[:, stop] - cuts[:, start]
    coverage = (cumulative[:, stop] - cumulative[:, start]) / np.maximum(counts, 1)
    objective = np.where(counts >= minimum_count, coverage - 1e-12 * counts / row_count, np.inf)
    best, rows = objective.argmin(axis=1), np.arange(direction_count)
    boundaries = [
        (padded[rows, cut] + padded[rows, cut + 1]) / 2
        for cut in (cuts[rows, start[best]], cuts[rows, stop[best]])
    ]
    return np.column_stack([objective[rows, best], *boundaries])


def _project(directions: Floats, features: Floats) -> Floats:
    """[D, N], rounded so that identical rows tie whatever the order of summation."""
    return np.asarray(np.round(directions @ features.T, 10))
