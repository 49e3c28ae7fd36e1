"""Alarms: a configuration against its guarantee, and against its own earlier runs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from tasks.report.results import OWN_METHOD

FALSE_ALARM_RATE = 1e-3
"""For each kind of check, shared among all the configurations of a run."""
WIDTH_TOLERANCE = 1.02
SPEED_TOLERANCE, SPEED_TOLERANCE_WITHOUT_HISTORY = 1.5, 2.0
"""The smallest fall of a speed-up that counts, with and without three runs to show its noise."""
TRAINING_SET_OBSERVATIONS = 10
"""Coverage given a training set varies no more than a mean of this many rows would."""


@dataclass(frozen=True)
class Verdict:
    earlier_runs: int
    alarms: list[str]
    changes: pd.DataFrame
    """For each configuration, this run's metrics beside the median of the earlier ones."""
    configurations: list[str] = field(default_factory=list)
    """The names of those with an alarm."""


def split_configurations(
    metrics: pd.DataFrame, by: Sequence[str]
) -> dict[str, tuple[dict[str, Any], pd.DataFrame]]:
    """The labels and rows of each configuration, under a name such as "ridge, alpha=0.1"."""
    result = {}
    for key, rows in metrics.groupby(list(by), sort=False, dropna=False, observed=True):
        labels = dict(zip(by, key, strict=True))
        words = (
            v if isinstance(v, str) else f"{k}={v:g}" for k, v in labels.items() if pd.notna(v)
        )
        result[", ".join(dict.fromkeys(words))] = labels, rows
    return result


def detect_regressions(
    metrics: pd.DataFrame,
    by: Sequence[str],
    history: Mapping[str, Sequence[pd.DataFrame]],
    expects_infinite: bool = False,
) -> Verdict:
    """`history` has the rows of each configuration in its earlier runs."""
    configurations = split_configurations(metrics, by)
    level = FALSE_ALARM_RATE / max(len(configurations), 1)
    alarms: dict[str, str] = {}
    changes = []
    for name, (_, rows) in configurations.items():
        earlier = history.get(name, [])
        messages = [
            *_check_coverage(rows, level),
            *(() if expects_infinite else _check_infinite_share(rows, earlier, level)),
            *_check_width(rows, earlier, level),
            *_check_speed(rows, earlier),
        ]
        alarms |= {f"{message} Configuration: {name}.": name for message in messages}
        change: dict[str, object] = {"configuration": name}
        for column in [c for c in ("coverage", "width", "speedup") if c in rows and earlier]:
            values = pd.Series(
                [run[column].mean() for run in earlier if column in run], dtype=float
            )
            change |= {column: rows[column].mean(), f"{column} before": values.dropna().median()}
        changes.append(change)
    run_count = max(map(len, history.values()), default=0)
    return Verdict(run_count, list(alarms), pd.DataFrame(changes), sorted(set(alarms.values())))


def _get_samples(rows: pd.DataFrame, column: str) -> pd.Series:
    """Independent values: trials that share a function instance count as one."""
    for unit in ("instance", "replicate"):
        if unit in rows and rows[unit].nunique() > 1:
            return rows.groupby(unit)[column].mean().dropna()
    return rows[column].dropna()


def _compute_margin(error: float, sample_count: int, level: float) -> float:
    if sample_count < 2:
        return math.inf
    return -float(special.stdtrit(sample_count - 1, level)) * error


def _is_far_below(rows: pd.DataFrame, observed: float, expected: float, level: float) -> bool:
    """Chernoff's bound for a fraction of rows. Unlike a t-test, it has power with few trials."""
    query_count = rows["queries"].min() if "queries" in rows else TRAINING_SET_OBSERVATIONS
    trial_count = rows["trial"].nunique() if "trial" in rows else len(rows)
    count = trial_count / (1 / query_count + 1 / TRAINING_SET_OBSERVATIONS)
    divergence = special.rel_entr([observed, 1 - observed], [expected, 1 - expected]).sum()
    return bool(observed < expected and count * divergence > -math.log(level))


def _check_coverage(rows: pd.DataFrame, level: float) -> Iterator[str]:
    if not {"coverage", "guarantee"} <= set(rows):
        return
    values, guarantee = rows["coverage"].dropna(), rows["guarantee"].astype(float).mean()
    kind = "guaranteed"
    if math.isnan(guarantee) and _is_interval_method_in_sample(rows):
        # It states no guarantee, so it is held to the coverage that `icj check` requires.
        guarantee, kind = max(1 - 2 * rows["alpha"].mean(), 0), "minimum of 1 - 2 alpha ="
    if "replicate" in rows and "trial" in rows:
        values = values.groupby(rows["trial"]).mean()  # Replicates share their trials.
    # A few trials can tie by chance, which would look like no noise at all.
    error = max(values.std(), 0.02) / max(len(values), 1) ** 0.5
    mean = values.mean()
    is_low = mean + _compute_margin(error, len(values), level) < guarantee
    if is_low or _is_far_below(rows, mean, guarantee, level):
        yield f"Coverage {mean:.3f} is significantly below the {kind} {guarantee:.3f}."


def _is_interval_method_in_sample(rows: pd.DataFrame) -> bool:
    labels = rows.reindex(columns=["method", "regime"]).iloc[0].tolist()
    return "alpha" in rows and labels == [OWN_METHOD, "in-sample"]


def _check_infinite_share(
    rows: pd.DataFrame, earlier: Sequence[pd.DataFrame], level: float
) -> Iterator[str]:
    if "infinite_share" not in rows:
        return
    fraction = rows["infinite_share"].mean()
    fractions = [run["infinite_share"].mean() for run in earlier if "infinite_share" in run]
    if fraction == 1:
        yield "Every interval is infinite. Use more rows or a larger alpha."
    elif fractions:
        usual = float(np.median(fractions))
        # One training set can make all its intervals infinite, so each counts as one row.
        if _is_far_below(rows.assign(queries=1), 1 - fraction, 0.95 * (1 - usual), level):
            yield f"{fraction:.0%} of the intervals are infinite, against the usual {usual:.0%}."


def _check_width(
    rows: pd.DataFrame, earlier: Sequence[pd.DataFrame], level: float
) -> Iterator[str]:
    def get_widths(run: pd.DataFrame) -> pd.Series:
        column = "finite_width" if "finite_width" in run else "width"
        return _get_samples(run[np.isfinite(run[column])], column)

    past = [values for run in earlier if "width" in run and len(values := get_widths(run))]
    if "width" not in rows or not past:
        return
    current, means = get_widths(rows), pd.Series([values.mean() for values in past])
    usual = means.median()
    within = math.hypot(current.sem(), np.median([values.sem() for values in past]))
    # Either estimate of the noise will do; with few samples its margin is wide.
    margin = min(
        _compute_margin(within, len(current), level),
        _compute_margin(means.std() * math.sqrt(2), len(means), level),
    )
    if current.mean() - usual > max(margin, (WIDTH_TOLERANCE - 1) * abs(usual)):
        yield f"Width {current.mean():.4g} exceeds the usual {usual:.4g} beyond noise."


def _check_speed(rows: pd.DataFrame, earlier: Sequence[pd.DataFrame]) -> Iterator[str]:
    def is_measured(run: pd.DataFrame) -> bool:
        is_cached = "cached" in run and run["cached"].any()
        return "speedup" in run and run["speedup"].mean() > 0 and not is_cached

    past = np.log([run["speedup"].mean() for run in earlier if is_measured(run)])
    if not is_measured(rows) or not len(past):
        return
    tolerance = SPEED_TOLERANCE_WITHOUT_HISTORY
    if len(past) > 2:
        tolerance = max(SPEED_TOLERANCE, math.exp(4 * past.std(ddof=1)))
    current, usual = rows["speedup"].mean(), math.exp(np.median(past))
    if current * tolerance < usual:
        yield f"Speed-up {current:.3g} is below the usual {usual:.3g} beyond noise."
