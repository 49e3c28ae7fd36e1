"""Predicting chunks of new rows, and the totals that the checks of a whole file need."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from conformal.arrays import Floats
from conformal.diagnostics import compute_coverage_p_value, find_drifted_columns
from conformal.errors import InfiniteIntervalWarning, InputError
from conformal.inputs import stack_rows
from conformal.intervals import Intervals, find_infinite
from conformal.shift import EstimatedRatio
from conformal.validation import check_bounds
from tasks.evaluate.coverage import FALSE_ALARM_RATE, count_independent_rows
from tasks.predict.model import TableModel, convert_learner_errors, sample_each_group
from tasks.predict.options import PredictOptions
from tasks.predict.warning_log import WarningLog
from tasks.spreadsheets.dataset import read_labels
from tasks.spreadsheets.new_rows import NewRows
from tasks.spreadsheets.sentinels import warn_of_sentinels

SAMPLE_ROWS = 20_000
"""The test of drift and the plot use a random sample of a longer file."""


@dataclass
class LevelTotals:
    first: Intervals
    """The first chunk's intervals, whose guarantee holds for all chunks."""
    covered_count: int = 0
    infinite_count: int = 0
    uninformative_count: int = 0
    """The intervals that are infinite on both sides, or would be without bounds."""


@dataclass
class Scorer:
    """Its memory does not grow with the rows, except by a count for each group."""

    model: TableModel
    options: PredictOptions
    log: WarningLog
    ratio: EstimatedRatio | None = None
    row_count: int = 0
    labelled_count: int = 0
    levels: list[LevelTotals] = field(default_factory=list)
    skipped_rows: list[int] = field(default_factory=list)
    _group_sizes: Counter[Hashable] = field(default_factory=Counter)
    _is_infinite_by_support: bool = True
    _sample: pd.DataFrame | None = None
    """The `features`, `results` and `labels` of the rows that have the smallest random keys."""

    def score_chunk(self, new: NewRows) -> Floats:
        """[Q, 1 + 2 L]: the prediction, then the lower and upper endpoint of each level."""
        options, regressor, X = self.options, self.model.regressor, self.model.select_features(new)
        with (
            self.log.capture(new.sheet.path, is_chunk=True),
            convert_learner_errors(options.learner, "predict"),
        ):
            warn_of_sentinels(new.sheet.path, new.X)
            means = regressor.predict(X)
            levels = regressor.predict_interval(
                X,
                list(options.alphas),
                side=options.side,
                likelihood_ratio=self.ratio,
                delta=options.delta,
                ratio_bound=options.ratio_bound,
            )
        results = np.column_stack([means, *(e for i in levels for e in (i.lower, i.upper))])
        labels = pd.DataFrame({"y": np.nan if new.y is None else new.y, "group": None}, X.index)
        if self.model.schema.group in new.cells:
            labels["group"] = read_labels(new.cells[self.model.schema.group])
        self._update_totals(X, levels, labels)
        self._update_sample(X, results, labels)
        self.skipped_rows += new.sheet.skipped_rows
        if levels[0].effective_rows < options.count_required_units():
            # No later chunk can have a finite interval either.
            self.check_informative()
        return results

    def _update_totals(
        self, X: pd.DataFrame, levels: list[Intervals], labels: pd.DataFrame
    ) -> None:
        y, is_unsupported = labels["y"].to_numpy(), np.zeros(len(X), bool)
        if self.ratio is not None:
            is_unsupported = self.ratio.find_unsupported(X).to_numpy(dtype=bool).any(axis=1)
        minimum, maximum = check_bounds(self.model.regressor.bounds)
        self.levels = self.levels or [LevelTotals(each) for each in levels]
        for totals, each in zip(self.levels, levels, strict=True):
            is_uninformative = (each.lower <= minimum) & (each.upper >= maximum)
            totals.covered_count += int(((each.lower <= y) & (y <= each.upper)).sum())
            totals.infinite_count += int(find_infinite(each.lower, each.upper, each.side).sum())
            totals.uninformative_count += int(is_uninformative.sum())
            self._is_infinite_by_support &= bool((is_uninformative == is_unsupported).all())
        self.row_count += len(X)
        self.labelled_count += int(labels["y"].count())
        self._group_sizes.update(labels.dropna()["group"])

    def _update_sample(self, X: pd.DataFrame, results: Floats, labels: pd.DataFrame) -> None:
        parts = {"features": X, "results": pd.DataFrame(results, X.index), "labels": labels}
        keys = np.random.default_rng(self.row_count).random(len(X))
        rows = pd.concat(parts, axis=1).set_axis(keys)
        rows = rows if self._sample is None else stack_rows([self._sample, rows])
        self._sample = rows.iloc[np.sort(rows.index.argsort()[:SAMPLE_ROWS])]

    def get_sample(self) -> tuple[Floats, list[Intervals], Floats | None]:
        """The predictions, intervals and targets of the sampled rows."""
        assert self._sample is not None
        means, *endpoints = self._sample["results"].to_numpy().T
        pairs = zip(self.levels, endpoints[::2], endpoints[1::2], strict=True)
        levels = [replace(each.first, lower=lower, upper=upper) for each, lower, upper in pairs]
        return (
            means,
            levels,
            self._sample["labels", "y"].to_numpy() if self.labelled_count else None,
        )

    def check_informative(self) -> None:
        """Refuse a level at which every interval is infinite, or is so but for `--bounds`."""
        if not self.log.get_messages(InfiniteIntervalWarning):
            return
        counts = [each.uninformative_count for each in self.levels]
        if self._is_infinite_by_support and any(counts):
            # The warning about the training support names the same rows, with the true cause.
            self.log.discard_category(InfiniteIntervalWarning)
        if self.row_count in counts:
            # Widening never makes an interval infinite.
            raise InputError(" ".join(t for t in self.log.get_messages() if "Widened" not in t))

    def find_drift(self, path: Path) -> list[Hashable]:
        """The drifted columns, other than the constants that another warning names."""
        assert self._sample is not None
        X, X_new = self.model.reference_rows, self._sample["features"]
        # The test assumes independent rows, so each group contributes a random one.
        X_new = X_new.iloc[sample_each_group(self._sample["labels", "group"])]
        with self.log.capture(path):
            return [
                name
                for name in find_drifted_columns(X, X_new)
                if X[name].nunique(dropna=False) > 1 or X_new[name].isna().any()
            ]

    def find_low_coverage(self) -> list[LevelTotals]:
        """The levels that fail the test of `icj evaluate`."""
        if not self.labelled_count:
            return []
        sizes = pd.Series(list(self._group_sizes.values()), dtype=int)
        # A row with no label is a group of its own.
        count = count_independent_rows(sizes, self.labelled_count - int(sizes.sum()))
        if sizes.empty and self.model.record.independent_rows:
            count *= len(self.model.record.independent_rows) / len(self.model.regressor.order_)
        return [
            each
            for each in self.levels
            if compute_coverage_p_value(
                each.covered_count / self.labelled_count,
                max(count, 1),
                each.first.alpha,
                each.first.effective_rows,
            )
            < FALSE_ALARM_RATE / len(self.levels)
        ]
