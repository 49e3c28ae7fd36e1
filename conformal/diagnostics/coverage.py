"""Coverage within groups of rows, with exact confidence intervals."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from conformal.arrays import Floats, Ints
from conformal.diagnostics.outcomes import Outcomes, check_row_count, read_outcomes
from conformal.errors import InputError
from conformal.frames import to_pandas
from conformal.validation import check_fraction, check_integer


def compute_coverage_by_group(
    y: Any, intervals: Any, groups: Any, *, confidence: float = 0.95
) -> pd.DataFrame:
    """One row for each label in `groups` [N], or for each combination if it is a DataFrame.

    Missing labels form a group. The columns are `row_count`, `covered_count`, `coverage`, its
    Clopper-Pearson interval `coverage_lower` to `coverage_upper`, `mean_width` and
    `infinite_fraction`.
    """
    outcomes = read_outcomes(y, intervals, groups=groups)
    labels = to_pandas(groups)
    if not isinstance(labels, pd.DataFrame):
        if np.ndim(labels) != 1:
            raise InputError(
                f"groups has shape {np.shape(labels)}. Pass one label for each row, such as "
                "X['region'], or a DataFrame of label columns."
            )
        labels = pd.Series(labels)
        labels = labels.to_frame("group" if labels.name is None else labels.name)
    check_row_count("groups", len(labels), outcomes)
    if not labels.shape[1]:
        raise InputError("groups has no columns. Pass at least one column of labels.")
    keys = [column for _, column in labels.reset_index(drop=True).items()]
    return _summarise_outcomes(outcomes, keys, confidence)


def compute_coverage_by_width(
    y: Any, intervals: Any, bins: int = 5, *, confidence: float = 0.95
) -> pd.DataFrame:
    """As `compute_coverage_by_group`, for up to `bins` quantile bins of the finite widths.

    Equal widths share a bin, and infinite intervals get an additional one. The columns
    `minimum_width` and `maximum_width` give each bin's range.
    """
    check_integer("bins", bins)
    outcomes = read_outcomes(y, intervals)
    labels = pd.Series(_assign_width_bins(outcomes, bins), name="bin")
    summary = _summarise_outcomes(outcomes, [labels], confidence)
    widths = pd.Series(outcomes.widths).groupby(labels)
    summary.insert(0, "minimum_width", widths.min())
    summary.insert(1, "maximum_width", widths.max())
    return summary


def compute_binomial_interval(count: Any, total: Any, confidence: float) -> tuple[Floats, Floats]:
    """The Clopper-Pearson interval for `count` successes in `total` trials, elementwise."""
    check_fraction("confidence", confidence)
    tail = (1 - confidence) / 2
    lower = np.where(count > 0, stats.beta.ppf(tail, count, total - count + 1), 0.0)
    upper = np.where(count < total, stats.beta.isf(tail, count + 1, total - count), 1.0)
    return lower, upper


def _summarise_outcomes(
    outcomes: Outcomes, keys: list[pd.Series], confidence: float
) -> pd.DataFrame:
    is_infinite = np.isinf(outcomes.widths)
    rows = pd.DataFrame(
        {"covered": outcomes.is_covered, "width": outcomes.widths, "infinite": is_infinite}
    )
    grouped = rows.groupby(keys, dropna=False, observed=True)
    total, count, means = grouped.size(), grouped["covered"].sum(), grouped.mean()
    lower, upper = compute_binomial_interval(count.to_numpy(), total.to_numpy(), confidence)
    return total.to_frame("row_count").assign(
        covered_count=count.to_numpy(),
        coverage=means["covered"].to_numpy(),
        coverage_lower=lower,
        coverage_upper=upper,
        mean_width=np.where(means["infinite"] > 0, np.inf, means["width"]),
        infinite_fraction=means["infinite"].to_numpy(),
    )


def _assign_width_bins(outcomes: Outcomes, bins: int) -> Ints:
    """[N] consecutive bin numbers from 0, increasing with the width."""
    labels = np.full(len(outcomes.widths), bins)
    finite = np.flatnonzero(np.isfinite(outcomes.widths))
    if len(order := finite[outcomes.widths[finite].argsort()]):
        widths = outcomes.widths[order]
        # Subtracting the endpoints adds rounding error to widths that are equal by construction.
        magnitudes = widths + np.abs(np.where(widths > 0, outcomes.lower[order], 0))
        tolerance = 8 * np.finfo(np.float64).eps * magnitudes.max()
        starts = np.flatnonzero(np.diff(widths, prepend=-np.inf) > tolerance)
        tie_counts = np.diff(starts, append=len(order))
        midranks = starts + tie_counts / 2
        labels[order] = np.repeat((midranks * bins / len(order)).astype(int), tie_counts)
    return np.asarray(np.unique(labels, return_inverse=True)[1])
