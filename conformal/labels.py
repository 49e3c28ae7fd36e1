"""The per-row arguments of `fit`: the target, the groups and the strata."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import column_or_1d

from conformal.arrays import Floats, Ints, Table, get_row_names
from conformal.errors import InputError
from conformal.frames import to_pandas
from conformal.validation import check_finite_targets, check_rows, format_some

type Selector = Hashable | Callable[[Table], Any]


@dataclass(frozen=True)
class LabelColumn:
    """As `by`: a column of a DataFrame that defines the strata, and that the learner never sees."""

    name: Hashable


def read_target(y: Any, X: Table) -> tuple[Floats, Any]:
    """y as finite floats [N], and what the user calls each row."""
    if y is None:
        raise InputError("ConformalRegressor requires y to be passed, but the target y is None.")
    y = to_pandas(y)
    names = get_row_names(y if hasattr(y, "iloc") and not hasattr(X, "iloc") else X)
    if type(y) is np.ndarray and y.dtype == np.float64 and y.shape == X.shape[:1]:
        check_finite_targets(y, names)
        return y.copy(), names
    try:
        values = column_or_1d(np.asarray(y), warn=True)
        # NaT and masked values would otherwise become ordinary numbers.
        is_missing = pd.isna(values) | (np.ma.getmaskarray(y).ravel() if np.ma.isMA(y) else False)
        target = np.full(len(values), np.nan)
        target[~is_missing] = values[~is_missing].astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The target must be one column of numbers: {error}") from error
    if len(target) != X.shape[0]:
        raise InputError(f"X has {X.shape[0]} rows but y has {len(target)}. Give one target a row.")
    check_finite_targets(target, names)
    return target, names


def read_groups(groups: Any, X: Table, names: Any) -> Ints | None:
    """[N]: codes from 0 to G - 1 for a label for each row, or for a column's name."""
    if groups is None:
        return None
    labels = select_labels(groups, X, "groups") if isinstance(groups, str) else groups
    codes = pd.factorize(_check_labels(labels, X.shape[0], "groups"))[0]
    remedy = "Give every row a group; a row that belongs to none needs a label of its own."
    check_rows(codes >= 0, np.where(codes < 0, np.nan, codes), "The group", remedy, names)
    if codes.max() < 1:
        raise InputError("groups has one distinct value. At least two groups are needed.")
    return np.asarray(codes, dtype=np.intp)


@dataclass(frozen=True)
class Strata:
    """The strata of the training rows. Missing labels form one stratum."""

    by: Selector
    labels: pd.Index

    @classmethod
    def fit(cls, by: Selector, X: Table) -> tuple[Self, Ints]:
        codes, labels = pd.factorize(select_labels(by, X, "by"), use_na_sentinel=False)
        return cls(by, pd.Index(labels)), codes

    def encode(self, X: Table) -> tuple[Ints, Any]:
        """[N]: codes, with `UNSEEN_STRATUM` for a label that training lacks; and the labels."""
        labels = select_labels(self.by, X, "by")
        return self.labels.get_indexer(labels), labels


def select_labels(selector: Selector, X: Table, parameter: str) -> Any:
    """[N]: a column of X, by name or for an array by position, or a function's result."""
    if callable(selector):
        return _check_labels(selector(X) if X.shape[0] else [], X.shape[0], parameter)
    columns = list(X.columns) if hasattr(X, "columns") else range(X.shape[1] if X.ndim > 1 else 0)
    if not isinstance(selector, Hashable) or selector not in columns:
        raise InputError(
            f"{parameter} must name a column of X ({format_some(columns)}), or be "
            f"{'a function from rows to labels' if parameter == 'by' else 'one label a row'}; "
            f"got {selector!r:.60}."
        )
    column = X[selector] if hasattr(X, "columns") else X[:, selector]
    column = column.toarray() if hasattr(column, "toarray") else column
    return _check_labels(column, X.shape[0], parameter)


def _check_labels(labels: Any, row_count: int, parameter: str) -> Any:
    labels = to_pandas(labels)
    values = np.asarray(labels, dtype=object if isinstance(labels, list) else None)
    if values.shape not in ((row_count,), (row_count, 1)):
        raise InputError(
            f"{parameter} must give one label for each of the {row_count} rows; "
            f"got shape {values.shape}."
        )
    values = values.ravel()
    # True and 1 are one label.
    values = values.astype(np.int8) if values.dtype == bool else values
    # None, NaN and pd.NA are one label.
    return np.where(pd.isna(values), np.nan, values) if values.dtype == object else values
