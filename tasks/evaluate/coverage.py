"""Coverage overall, by label and by period, each tested against the level."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from conformal import metrics
from conformal.diagnostics import compute_coverage_p_value
from conformal.diagnostics.coverage import compute_binomial_interval

CONFIDENCE = 0.95
FALSE_ALARM_RATE = 0.01
"""For all the tests of one evaluation together."""
ASSUMED_CALIBRATION_ROWS = 100


def encode_groups(labels: pd.Series) -> pd.Series:
    """Integer codes. A row with no label is a group of its own."""
    codes = pd.factorize(labels.mask(labels == ""))[0]
    return pd.Series(np.where(codes < 0, -1 - np.arange(len(codes)), codes), labels.index)


def count_independent_rows(group_sizes: pd.Series, singleton_count: int = 0) -> float:
    """Kish's effective sample size, if the rows of a group are all covered or all missed."""
    sizes = group_sizes.to_numpy(float)
    return float((sizes.sum() + singleton_count) ** 2 / (sizes @ sizes + singleton_count))


def compute_coverage_table(
    rows: pd.DataFrame, intervals: Mapping[float, pd.DataFrame], calibration_count: float | None
) -> pd.DataFrame:
    """A row for each alpha and each of: all rows, a value of `by`, a `period`.

    `rows` has `y` and any of `by`, `period` and `group`. `p_value` is adjusted by Bonferroni's
    method: the levels and scopes get equal parts of the false alarm rate, and the tests of a scope
    equal parts of that.
    """
    scopes = {"overall": pd.Series("all", rows.index, "category")}
    scopes |= {scope: rows[scope] for scope in ("by", "period") if scope in rows}
    tables = []
    for alpha, endpoints in intervals.items():
        outcomes = _compute_outcomes(rows, endpoints)
        for scope, labels in scopes.items():
            table = _summarise_outcomes(outcomes, labels)
            counts = np.full(len(table), calibration_count or ASSUMED_CALIBRATION_ROWS, float)
            if scope == "by" and calibration_count:
                # A model that is calibrated within each label has only that label's rows.
                counts *= (table["row_count"] / len(rows)).to_numpy()
            is_tested = table["labelled_count"] > 0
            table["p_value"] = [
                compute_coverage_p_value(coverage, size, alpha, count) if size > 0 else np.nan
                for coverage, size, count in zip(
                    table["coverage"], table.pop("effective_count"), counts, strict=True
                )
            ]
            table["p_value"] *= is_tested.sum() * len(scopes) * len(intervals)
            tables.append(table.assign(alpha=alpha, scope=scope))
    table = pd.concat(tables, ignore_index=True)
    table["p_value"] = table["p_value"].clip(upper=1)
    table["is_low"] = table["p_value"] < FALSE_ALARM_RATE
    return table[["alpha", "scope", *table.columns.drop(["alpha", "scope"])]]


def _compute_outcomes(rows: pd.DataFrame, endpoints: pd.DataFrame) -> pd.DataFrame:
    y, lower, upper = rows["y"], endpoints["lower"], endpoints["upper"]
    widths = pd.Series(metrics.widths(lower, upper), rows.index)
    # An endpoint that is infinite in every row is the open side of a one-sided interval.
    is_infinite = np.isinf(endpoints)
    is_open = is_infinite.all()
    closed = is_infinite if is_open.all() else is_infinite.loc[:, ~is_open]
    return rows.filter(["group"]).assign(
        labelled=y.notna(),
        covered=(lower <= y) & (y <= upper),
        below=y < lower,
        above=(y > upper) & (y >= lower),
        infinite=closed.any(axis=1),
        width=widths.mask(np.isinf(widths)),
    )


def _summarise_outcomes(outcomes: pd.DataFrame, labels: pd.Series) -> pd.DataFrame:
    aggregations: dict[str, Any] = {"row_count": ("labelled", "size")}
    aggregations |= {
        f"{name}_count": (name, "sum")
        for name in ("labelled", "covered", "below", "above", "infinite")
    }
    table = outcomes.groupby(labels, observed=True).agg(
        **aggregations, mean_width=("width", "mean")
    )
    sizes = table["labelled_count"].astype(float)
    if "group" in outcomes:
        groups = outcomes["group"][outcomes["labelled"]].groupby(labels, observed=True)
        counts = {label: count_independent_rows(each.value_counts()) for label, each in groups}
        sizes = pd.Series([counts.get(label, 0.0) for label in table.index], table.index)
    coverage = table["covered_count"] / table["labelled_count"]
    endpoints = compute_binomial_interval(
        (coverage * sizes).to_numpy(), sizes.to_numpy(), CONFIDENCE
    )
    table = table.assign(
        coverage=coverage,
        coverage_lower=np.where(sizes > 0, endpoints[0], np.nan),
        coverage_upper=np.where(sizes > 0, endpoints[1], np.nan),
        effective_count=sizes,
    )
    return table.set_axis(table.index.astype(str)).rename_axis("label").reset_index()
