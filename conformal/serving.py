"""A fitted model behind a JSON interface: the columns that it takes, and the table it returns."""

import warnings
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from conformal.arrays import Table, take_rows
from conformal.errors import InputError
from conformal.estimator import ConformalRegressor
from conformal.frames import to_pandas
from conformal.schema.columns import PLAIN_FORMAT
from conformal.scores import Side


class InputColumn(NamedTuple):
    name: Any
    type: Literal["double", "string", "any"]
    """ "any" where JSON has no such type, or where integers and floats are both valid."""
    is_required: bool


class ServedModel:
    def __init__(self, model: ConformalRegressor) -> None:
        self.model, self._preparation = model, model._preparation
        self.empty_table = to_pandas(take_rows(self._preparation.training.rows, slice(0)))
        """No rows, with the dtypes and the row shape of the training table."""
        # A learner that takes raw frames needs the dtypes that JSON lacks.
        dtypes = self.empty_table.dtypes if hasattr(self.empty_table, "columns") else {}
        self._dtypes = {
            name: dtype
            for name, dtype in dtypes.items()
            if self._preparation.training.adapter.schema is None
            and (dtype.kind in "mM" or isinstance(dtype, pd.CategoricalDtype))
        }

    def describe_columns(self) -> list[InputColumn]:
        """The columns of a 2-D training table."""
        training = self._preparation.training
        schema = training.adapter.schema
        plain = {c.position for c in schema.columns if c.format == PLAIN_FORMAT} if schema else ()
        columns = []
        for position, (name, dtype) in enumerate(pd.DataFrame(self.empty_table).dtypes.items()):
            is_required = position not in training.blank_positions
            kind: Any = "any"
            if is_required and isinstance(dtype, np.dtype) and dtype.kind == "f":
                kind = "double"
            elif is_required and isinstance(dtype, pd.StringDtype) and position not in plain:
                kind = "string"
            columns.append(InputColumn(name, kind, is_required))
        return columns

    def warm_up(self) -> None:
        """Do the work that a model defers to its first prediction."""
        with warnings.catch_warnings(action="ignore"):
            self.model.predict(take_rows(self._preparation.training.rows, slice(1)))

    def predict(self, X: Table, alpha: float = 0.1, side: Side = "both") -> pd.DataFrame:
        """`prediction`, `lower` and `upper`. JSON has no infinity, so it is a missing value."""
        if isinstance(X, pd.DataFrame) and not hasattr(self.model, "feature_names_in_"):
            X = X.set_axis(self._preparation.training.adapter.columns or X.columns, axis=1)
        if self._dtypes and isinstance(X, pd.DataFrame):
            X = X.copy()
            for name, dtype in self._dtypes.items():
                X[name] = _restore_dtype(X[name], dtype)
        prediction, intervals = self.model.predict_with_interval(X, alpha, side=side)
        lower, upper = (
            pd.arrays.FloatingArray(values, np.isinf(values))
            for values in (intervals.lower, intervals.upper)
        )
        columns = {"prediction": prediction, "lower": lower, "upper": upper}
        return pd.DataFrame(columns, index=intervals.index, copy=False)


def predict_unlabelled(learner: Any, table: pd.DataFrame, alpha: float, side: Side) -> pd.DataFrame:
    """Fit on the rows of `table` that have a value of `y`, and predict the others."""
    if "y" not in getattr(table, "columns", ()):
        raise InputError("Give a DataFrame with a column y that is missing in the rows to predict.")
    is_labelled, X = table["y"].notna(), table.drop(columns="y")
    model = ConformalRegressor(learner, "auto", random_state=0)
    model.fit(X[is_labelled], table["y"][is_labelled])
    return ServedModel(model).predict(X[~is_labelled], alpha, side)


def _restore_dtype(column: pd.Series, dtype: Any) -> pd.Series:
    if not isinstance(dtype, pd.CategoricalDtype):
        return column.astype(dtype)
    categories = dtype.categories.union(column.dropna().astype(object).unique(), sort=False)
    return column.astype(pd.CategoricalDtype(categories, dtype.ordered))
