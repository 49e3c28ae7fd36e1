"""Held-out intervals for a table that has none, beside intervals that use no columns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from conformal import metrics
from conformal.arrays import Floats, Ints
from conformal.errors import InputError
from tasks.evaluate.options import DEFAULT_ALPHA, EvaluateOptions
from tasks.evaluate.scored import ScoredRows, read_label_columns
from tasks.predict.inputs import read_training
from tasks.predict.model import convert_learner_errors, create_regressor
from tasks.predict.options import PredictOptions
from tasks.predict.summary import describe_columns
from tasks.predict.warning_log import WarningLog, convert_remedies

FOLD_COUNT = 5
SUFFICIENT_TEST_ROWS = 5000
"""Random folds stop once this many rows are tested: coverage is then known to within a point."""


@dataclass(frozen=True)
class Comparison:
    """The model against intervals from the quantiles of the training targets, at one level."""

    alpha: float
    mean_width: float
    baseline_width: float
    interval_score: float
    baseline_interval_score: float
    p_value: float
    """Of a one-sided paired t-test that the model's interval score is the lower."""


def cross_validate(options: EvaluateOptions) -> tuple[ScoredRows, list[Comparison]]:
    """Fit as `icj predict` does, on each fold's training rows."""
    alphas = list(options.alphas or [DEFAULT_ALPHA])
    settings = PredictOptions(
        options.file, None, options.target, alphas, group=options.group, dialect=options.dialect,
        **options.model_options,
    )  # fmt: skip
    log = WarningLog()
    with log.capture():
        learner, training = settings.create_learner(), read_training(settings)
    train = training.dataset
    rows = read_label_columns(train.sheet, options).loc[train.X.index].assign(y=train.y)
    # A copy in another fold would be predicted from itself.
    rows = rows[~training.is_copy].dropna()
    X, intervals, baselines, calibration_counts = train.X.loc[rows.index], [], [], []
    for fitted, tested in _draw_folds(rows, settings.seed):
        y, groups = rows["y"].iloc[fitted], rows["group"].iloc[fitted] if options.group else None
        _check_fold_size(settings, len(y) if groups is None else groups.nunique())
        model = create_regressor(settings, learner, len(y), groups)
        try:
            with log.capture(train.sheet.path), convert_learner_errors(settings.learner, "fit"):
                results = model.fit(X.iloc[fitted], y, groups).predict_interval(
                    X.iloc[tested], alphas
                )
        except InputError as error:
            raise InputError(convert_remedies(str(error))) from error
        intervals.append([each.to_frame() for each in results])
        baselines.append([_compute_baseline(y.to_numpy(), a, X.index[tested]) for a in alphas])
        calibration_counts.append(results[0].effective_rows)
    frames, baseline_frames = (
        {alpha: pd.concat(parts) for alpha, *parts in zip(alphas, *folds, strict=True)}
        for folds in (intervals, baselines)
    )
    rows = rows.loc[frames[alphas[0]].index]
    order = "each predicted from earlier rows" if options.time else "drawn at random"
    notes = [
        f"Cross-validated {results[0].method} with {settings.learner} on {len(rows):,} of the "
        f"{len(train.y):,} rows that have the target, in {len(intervals)} folds, {order}.",
        *describe_columns(training.dropped),
        *[f"Left out {training.is_copy.sum():,} rows that copy an earlier row."]
        * bool(training.is_copy.any()),
        *(f"Warning: {text}" for text in log.get_messages()),
    ]
    comparisons = [_compare(rows, frames[alpha], baseline_frames[alpha], alpha) for alpha in alphas]
    return ScoredRows(rows, frames, min(calibration_counts), notes), comparisons


def _draw_folds(rows: pd.DataFrame, seed: int) -> Iterator[tuple[Ints, Ints]]:
    """The positions to fit and to test. With `time`, the later half is tested, fold by fold."""
    if "time" in rows:
        ranks = (rows["time"].rank(method="min").to_numpy() - 1) / len(rows)
        if not ranks.any():
            raise InputError("The column of --time has a single value. Choose another, or drop it.")
        start = min(0.5, ranks.max())
        folds = np.floor((ranks - start) / (1 - start) * FOLD_COUNT)
        for fold in np.unique(folds[folds >= 0]):
            yield np.flatnonzero(folds < fold), np.flatnonzero(folds == fold)
        return
    units = pd.factorize(rows["group"])[0] if "group" in rows else np.arange(len(rows))
    folds = np.random.default_rng(seed).permutation(units.max() + 1)[units] % FOLD_COUNT
    for fold in np.unique(folds):
        if (folds < fold).sum() < SUFFICIENT_TEST_ROWS:
            yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)


def _check_fold_size(settings: PredictOptions, unit_count: int) -> None:
    if unit_count < (required := max(2, settings.count_required_units())):
        units = "groups" if settings.group else "rows"
        raise InputError(
            f"Too few {units} to cross-validate {settings.train}: a fold would be fitted on "
            f"{unit_count}, and alpha={min(settings.alphas):g} needs {required}. Add {units} or "
            "raise --alpha."
        )


def _compute_baseline(y: Floats, alpha: float, index: pd.Index) -> pd.DataFrame:
    """The conformal interval that uses no columns: two order statistics, at most the extremes."""
    y, rank = np.sort(y), max(math.floor((len(y) + 1) * alpha / 2), 1)
    return pd.DataFrame({"lower": y[rank - 1], "upper": y[-rank]}, index)


def _compare(
    rows: pd.DataFrame, intervals: pd.DataFrame, baseline: pd.DataFrame, alpha: float
) -> Comparison:
    y = rows["y"]
    widths = [metrics.widths(each["lower"], each["upper"]) for each in (intervals, baseline)]
    scores = [
        width + 2 / alpha * ((each["lower"] - y).clip(lower=0) + (y - each["upper"]).clip(lower=0))
        for width, each in zip(widths, (intervals, baseline), strict=True)
    ]
    gains = scores[1] - scores[0]
    gains = gains.groupby(rows["group"]).sum() if "group" in rows else gains
    p_value = 1.0
    if np.isfinite(gains).all() and gains.mean() > 0:
        statistic = gains.mean() / gains.sem() if gains.sem() > 0 else math.inf
        p_value = float(stats.t.sf(statistic, len(gains) - 1))
    width, baseline_width, score, baseline_score = (float(v.mean()) for v in (*widths, *scores))
    return Comparison(alpha, width, baseline_width, score, baseline_score, p_value)
