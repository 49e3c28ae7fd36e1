"""The user's table, aligned to the training columns, in the form that a given model takes."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.utils import check_array, get_tags

from conformal.arrays import Table, get_row_names
from conformal.errors import InputError
from conformal.frames import to_pandas, wrap_frame
from conformal.schema import Schema, TypedTable
from conformal.validation import check_rows


def as_table(X: Table, minimum_rows: int = 0, any_shape: bool = False) -> Table:
    """A pandas or polars DataFrame as it is, any other as pandas, and the rest as an array.

    The array is 2-D or sparse. With `any_shape`, it may also be a list of texts or of images.
    """
    is_floats = type(X) is np.ndarray and X.dtype.kind == "f" and X.ndim == 2
    if is_floats and X.size and len(X) >= minimum_rows:
        return X
    if (wrapped := wrap_frame(X)) is not None:
        is_polars = wrapped.implementation.is_polars() and len(wrapped.shape) == 2
        X = wrapped.to_native() if is_polars else wrapped.to_pandas()
    is_frame = hasattr(X, "columns") or (any_shape and isinstance(X, pd.Series))
    if is_frame and len(X) >= minimum_rows and 0 not in X.shape[1:]:
        return X
    try:
        # A list that mixes text and numbers must not have its numbers turned into text.
        is_mixed = isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "US"
        return check_array(
            np.empty(X.shape) if is_frame else X,
            accept_sparse="csr",
            dtype=object if is_mixed else None,
            ensure_all_finite=False,
            ensure_2d=not any_shape,
            allow_nd=any_shape,
            ensure_min_samples=minimum_rows,
        )
    except ValueError as error:
        raise InputError(str(error)) from error


def stack_rows(tables: Sequence[Table]) -> Table:
    first = tables[0]
    if isinstance(first, TypedTable):
        return replace(first, values=np.concatenate([table.values for table in tables]))
    if wrap_frame(first) is not None:
        return _import_polars().concat(tables, how="vertical_relaxed")
    if not isinstance(first, pd.DataFrame | pd.Series):
        return np.concatenate(tables)
    stacked = pd.concat(tables)
    # Concatenation turns categoricals with different categories into text.
    for name, dtype in first.dtypes.items() if first.ndim == 2 else ():
        if isinstance(dtype, pd.CategoricalDtype) and stacked[name].dtype != dtype:
            categories = dtype.categories.union(stacked[name].dropna().unique(), sort=False)
            stacked[name] = stacked[name].astype(pd.CategoricalDtype(categories, dtype.ordered))
    return stacked


def _import_polars() -> Any:
    """Only for a user's polars frame, so it is installed."""
    return import_module("polars")


class InputAdapter:
    """Converts tables for a model whose `Capabilities.inputs` are `inputs`."""

    excluded: tuple[Any, ...] = ()
    """The DataFrame columns that every table must have, but that the model does not get."""

    def __init__(self, model: Any, inputs: str, X: Table, excluded: tuple[Any, ...] = ()) -> None:
        self.row_shape, self.is_polars = X.shape[1:], wrap_frame(X) is not None
        self.columns = list(X.columns) if hasattr(X, "columns") else None
        if inputs == "floats" and self.columns is not None:
            inputs = "raw" if _takes_categories(model, X) else "typed"
        if inputs == "typed" and issparse(X):
            raise InputError("This learner does not take sparse tables. Pass X.toarray().")
        self.any_shape = inputs == "raw" and len(self.row_shape) != 1
        self.needs_finite = inputs == "floats" and not get_tags(model).input_tags.allow_nan
        self.is_own_learner = hasattr(model, "fit_subsets")
        self.schema = Schema.infer(X) if inputs == "typed" else None
        if excluded and self.columns is None:
            raise InputError("LabelColumn names a column of a DataFrame. Pass X as one.")
        self.excluded = excluded
        if excluded and self.schema is not None:
            columns = tuple(each for each in self.schema.columns if each.name not in excluded)
            dropped = {k: v for k, v in self.schema.dropped.items() if k not in excluded}
            self.schema = replace(self.schema, columns=columns, dropped=dropped)

    def align(self, X: Table, required: Sequence[Any] = ()) -> Table:
        """New rows with the training columns: by name between DataFrames, else by position."""
        X = as_table(X, any_shape=self.any_shape)
        if self.columns is not None and hasattr(X, "columns") and list(X.columns) != self.columns:
            absent = [name for name in self.columns if name not in X.columns]
            unused = self.schema.dropped if self.schema else {}
            if missing := [name for name in absent if name not in unused or name in required]:
                raise InputError(f"The new rows lack the columns {missing}. Add them.")
            if absent and wrap_frame(X) is not None:
                X = X.with_columns(_import_polars().lit(None).alias(name) for name in absent)
            X = (
                X.reindex(columns=self.columns)
                if absent and hasattr(X, "iloc")
                else X[self.columns]
            )
        if X.shape[1:] != self.row_shape:
            actual, expected = (
                " x ".join(map(str, s or (1,))) for s in (X.shape[1:], self.row_shape)
            )
            raise InputError(
                f"X has {actual} features, but ConformalRegressor is expecting {expected} "
                "features as input."
            )
        if self.columns is None or hasattr(X, "columns"):
            return X
        return pd.DataFrame(X, columns=self.columns).infer_objects()

    def convert(self, X: Table) -> Table:
        """Aligned rows as the model takes them."""
        if self.schema is not None:
            return self.schema.read(X)
        if self.columns is not None:
            X = to_pandas(X).drop(columns=list(self.excluded)) if self.excluded else X
            if not self.is_polars:
                return to_pandas(X)
            return _import_polars().from_pandas(X) if isinstance(X, pd.DataFrame) else X
        names = get_row_names(X)
        X = X.to_numpy() if hasattr(X, "columns") else X
        # Checked here, while rows still have the user's order and names.
        if self.is_own_learner and isinstance(X, np.ndarray) and X.dtype.kind == "f":
            check_rows(~np.isinf(X), X, "A feature", "Correct the row.", names)
        if self.needs_finite and not issparse(X):
            try:
                X = np.asarray(X, dtype=np.float64)
            except ValueError as error:
                raise InputError(f"X holds text: {error}. Pass it as a DataFrame.") from error
            remedy = "Correct the row, or pass a DataFrame, whose missing values are filled."
            check_rows(np.isfinite(X), X, "A feature", remedy, names)
        return X


def _takes_categories(model: Any, X: Table) -> bool:
    if getattr(model, "categorical_features", None) != "from_dtype":
        return False
    dtypes = to_pandas(X).dtypes
    is_categorical = np.array([isinstance(dtype, pd.CategoricalDtype) for dtype in dtypes])
    is_numeric = np.array([dtype.kind in "fiub" for dtype in dtypes])
    return bool(is_categorical.any() and (is_categorical | is_numeric).all())
