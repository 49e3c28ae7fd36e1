"""A regressor together with how its table was read, and fitting one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import pandas as pd

from conformal import ConformalRegressor
from conformal.arrays import Ints
from conformal.diagnostics import find_serial_dependence
from conformal.errors import InputError
from conformal.frames import to_pandas
from conformal.labels import LabelColumn
from conformal.scores import Side
from tasks.predict.inputs import Training
from tasks.predict.options import PredictOptions
from tasks.predict.summary import describe_training
from tasks.predict.warning_log import WarningLog
from tasks.spreadsheets.dataset import Dataset, read_labels
from tasks.spreadsheets.new_rows import NewRows, TableSchema


@dataclass(frozen=True)
class FitRecord:
    """What the command reports of a fit, and the defaults of its predictions. It is JSON data."""

    source: str
    learner: str
    alphas: Sequence[float] = (0.1,)
    side: Side = "both"
    delta: float | None = None
    skipped_count: int = 0
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    independent_rows: Sequence[int] | None = None
    """With groups, the position in `training_rows_` of a random row of each."""


@dataclass(frozen=True)
class TableModel:
    regressor: ConformalRegressor
    schema: TableSchema
    record: FitRecord

    @cached_property
    def reference_rows(self) -> pd.DataFrame:
        """The features of the fitted rows, in the file's order; with groups, of one row of each."""
        rows = pd.DataFrame(to_pandas(self.regressor.training_rows_))
        if not hasattr(self.regressor, "feature_names_in_"):
            rows = rows.set_axis(self.schema.features, axis=1)
        positions = self.record.independent_rows or np.sort(self.regressor.order_)
        return rows[self.schema.features].iloc[positions]

    def select_features(self, new: NewRows) -> pd.DataFrame:
        """The columns of `reference_rows`, and that of the strata."""
        columns = {}
        for name in self.schema.features:
            if name in new.X:
                columns[name] = new.X[name]
            elif name in new.cells:
                columns[name] = read_labels(new.cells[name])
            else:
                columns[name] = self.reference_rows[name].iloc[[0] * len(new.X)].array
        if self.schema.by is not None:
            columns.setdefault(self.schema.by, new.strata)
        return pd.DataFrame(columns, new.X.index, copy=False)


def create_regressor(
    options: PredictOptions, learner: Any, row_count: int, groups: pd.Series | None, by: Any = None
) -> ConformalRegressor:
    return ConformalRegressor(
        learner,
        options.choose_method(learner, row_count, None if groups is None else groups.nunique()),
        score=options.choose_score(learner),
        by=by,
        bounds=options.bounds,
        random_state=options.seed,
    )


def fit_model(
    options: PredictOptions, learner: Any, training: Training, log: WarningLog
) -> TableModel:
    train = training.dataset
    X, by = train.X, cast(Any, train.by)
    if train.by is not None and train.by not in X:
        X, by = X.assign(**{train.by: train.strata}), LabelColumn(train.by)
    row_count = int((~training.is_copy | (train.groups is not None)).sum())
    regressor = create_regressor(options, learner, row_count, train.groups, by)
    with log.capture(train.sheet.path), convert_learner_errors(options.learner, "fit"):
        regressor.fit(X, train.y, train.groups)
    record = FitRecord(
        options.train,
        options.learner,
        options.alphas,
        options.side,
        options.delta,
        train.skipped,
        list(describe_training(training, options)),
        [*log.get_messages(), *describe_serial_dependence(train)],
        None if train.groups is None else sample_each_group(train.groups).tolist(),
    )
    return TableModel(regressor, training.create_schema(), record)


def describe_serial_dependence(train: Dataset) -> Iterator[str]:
    """The rows of a group are expected to be dependent, so grouped tables are not tested."""
    if train.groups is None and (result := find_serial_dependence(train.X, train.y)):
        order = "file order" if result.time_column is None else f"order of {result.time_column!r}"
        yield (
            f"The training rows look serially dependent: in {order}, adjacent targets are more "
            "alike than the features explain, so the guarantee may not hold. For a time series use "
            "`icj forecast` (docs/forecasting.md); for clusters of related rows, --group."
        )


def sample_each_group(groups: pd.Series) -> Ints:
    """The position of a random row of each group. A row with no label is a group of its own."""
    groups = groups.reset_index(drop=True).sample(frac=1, random_state=0)
    return np.asarray(groups.index[~groups.duplicated() | groups.isna()])


@contextmanager
def convert_learner_errors(name: str, action: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The learner {name} cannot {action} this table. Choose another. It says: {error}"
        ) from error
