"""Comparing contenders on the trials that they share: differences, ranks and the frontier."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
lazy from scipy import stats

from tasks.report.results import summarise

SIGNIFICANCE_LEVEL = 0.05


def compute_paired_differences(
    rows: pd.DataFrame, reference: pd.DataFrame, columns: Sequence[str], by: Sequence[str]
) -> pd.DataFrame:
    """For each group of `by`, the mean of its `columns` less the reference's, trial by trial.

    Both frames are from one data set at one level. Trials that the reference lacks are dropped.
    """
    keys = [name for name in ("trial", "data_replicate") if name in rows]
    means = reference.groupby(keys, as_index=False)[list(columns)].mean()
    shared = rows.merge(means, on=keys, suffixes=("", "_reference"))
    with np.errstate(invalid="ignore"):
        differences = {name: shared[name] - shared[f"{name}_reference"] for name in columns}
    units = [name for name in ("trial", "instance", "replicate") if name in shared]
    return summarise(shared[[*by, *units]].assign(**differences), by)


def compute_mean_ranks(scores: pd.DataFrame) -> pd.Series:
    """scores [data sets, contenders], lower being better -> each contender's mean rank from 1."""
    return scores.rank(axis=1).mean().sort_values()


def compute_critical_difference(contender_count: int, dataset_count: int) -> float:
    """Nemenyi's: mean ranks that are further apart differ significantly (Demšar, 2006)."""
    quantile = stats.studentized_range.ppf(1 - SIGNIFICANCE_LEVEL, contender_count, np.inf)
    return float(
        quantile * math.sqrt(contender_count * (contender_count + 1) / (12 * dataset_count))
    )


def find_frontier(quality: pd.Series, seconds: pd.Series) -> pd.Series:
    """Whether each contender has a lower `quality` value than every faster one."""
    ordered = quality[seconds.sort_values().index]
    return (ordered < ordered.cummin().shift(fill_value=np.inf)).reindex(quality.index)
