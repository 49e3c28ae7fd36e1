"""The row of metrics: every study scores its intervals here."""

from typing import Any

import numpy as np
import pandas as pd

from conformal import metrics
from conformal.arrays import Floats
from conformal.intervals import find_infinite
from conformal.scores import Side
from tasks.benchmark.trials import QuerySet, Trial
from tasks.engine.steps import MAIN

CRPS_LEVELS = (np.arange(20) + 0.5) / 20
"""CRPS is twice the integral of the pinball loss over levels; these give its midpoint rule."""
THIRDS = ("coverage_low", "coverage_middle", "coverage_high")
EXAMPLES = "examples"
"""The frame of a step that holds the rows and endpoints of its first trials, for figures."""

type Row = dict[str, Any]


def compute_metrics(
    y: Floats | None, lower: Floats, upper: Floats, alpha: float, side: Side = "both"
) -> dict[str, float]:
    """Means over the rows. `width` is infinite if any interval is; `finite_width` omits those.

    A one-sided interval's width is the signed distance from the target to its endpoint. Its
    `interval_score` adds 1 / alpha times the distance of a miss: the pinball loss over alpha.
    """
    if side == "both" or y is None:
        widths = metrics.widths(lower, upper)
    else:
        widths = upper - y if side == "upper" else y - lower
    is_infinite = find_infinite(lower, upper, side)
    row = {
        "coverage": np.nan if y is None else metrics.coverage(y, lower, upper),
        "width": float(widths.mean()),
        "finite_width": np.nan if is_infinite.all() else float(widths[~is_infinite].mean()),
        "median_width": float(np.median(widths)),
        "infinite_share": float(is_infinite.mean()),
    }
    if y is not None and side == "both":
        row["interval_score"] = metrics.interval_score(y, lower, upper, alpha)
    elif y is not None:
        row["interval_score"] = row["width"] + float(np.maximum(-widths, 0).mean()) / alpha
    return row


def compute_crps(y: Floats, quantiles: Floats) -> float:
    """y [Q] and its predicted quantiles [Q, L] at `CRPS_LEVELS`."""
    errors = y[:, None] - quantiles
    return float(2 * np.maximum(CRPS_LEVELS * errors, (CRPS_LEVELS - 1) * errors).mean())


def create_row(trial: Trial, queries: QuerySet, intervals: Any, alpha: float) -> Row:
    """`intervals` has `lower` and `upper`, and perhaps the other attributes of `Intervals`.

    The row also holds each query's values as arrays, which `collect_rows` sets apart.
    """
    lower, upper = intervals.lower, intervals.upper
    side: Side = getattr(intervals, "side", "both")
    row: Row = {**trial.labels, "trial": trial.index, **queries.labels}
    row |= {"alpha": alpha, "side": side, "rows": len(trial.y), "queries": len(lower)}
    row |= {"dim": trial.X.shape[1], **compute_metrics(queries.y, lower, upper, alpha, side)}
    if queries.compute_coverage:
        covered = queries.compute_coverage(lower, upper)
        row["coverage"] = float(np.average(covered, weights=queries.row_weights))
    else:
        covered = ((lower <= queries.y) & (queries.y <= upper)).astype(float)
    guarantee = getattr(getattr(intervals, "guarantee", None), "coverage", None)
    row["guarantee"] = (queries.has_guarantee and guarantee) or np.nan
    row["effective_rows"] = getattr(intervals, "effective_rows", np.nan)
    if isinstance(trial.X, np.ndarray) and trial.X.shape[1] == 1:
        arrays = {"x": queries.X[:, 0], "y": queries.y, "lower": lower, "upper": upper}
        row[EXAMPLES] = arrays | {"covered": covered, "x_train": trial.X[:, 0], "y_train": trial.y}
    return row


def collect_rows(rows: list[Row], example_count: int) -> dict[str, pd.DataFrame]:
    """A step's frames: all metrics, and the arrays of the first `example_count` 1-D trials."""
    arrays = [row.pop(EXAMPLES, None) for row in rows]
    examples = [
        row | values
        for row, values in zip(rows, arrays, strict=True)
        if values and row["trial"] < example_count
    ]
    return {MAIN: pd.DataFrame(rows)} | ({EXAMPLES: pd.DataFrame(examples)} if examples else {})
