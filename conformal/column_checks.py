"""Warnings about columns that are left out, that leak the target, or that training never varied."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from conformal.arrays import Floats, Ints, Table, take_rows
from conformal.errors import DataWarning, InputError
from conformal.frames import to_pandas
from conformal.outliers import compute_core_range, find_outliers
from conformal.schema import Schema, TypedTable
from conformal.validation import format_some


def warn_of_data(message: str) -> None:
    warnings.warn(
        message, DataWarning, skip_file_prefixes=(__file__.removesuffix("column_checks.py"),)
    )


@dataclass(frozen=True)
class ColumnChecks:
    target_copies: list[Hashable]
    """The DataFrame columns that equal the target."""
    constants: dict[int, Any]
    """By position, the value of each column of the learner's table that is constant in training."""

    @classmethod
    def fit(cls, X: Table, y: Floats, names: Any, schema: Schema | None, table: Table) -> Self:
        """Also warns about outliers, and columns that are left out or equal the target."""
        copies: list[Hashable] = []
        if hasattr(X, "columns") and np.ptp(y) > 0:
            frame = to_pandas(X)
            first_row = pd.to_numeric(frame.iloc[0].astype(object), errors="coerce")
            for position in np.flatnonzero(first_row.to_numpy(float, na_value=np.nan) == y[0]):
                column = pd.to_numeric(frame.iloc[:, position], errors="coerce")
                if np.array_equal(column.to_numpy(float, na_value=np.nan), y):
                    copies.append(frame.columns[position])
        if copies:
            warn_of_data(f"Column {format_some(copies)} equals the target. Drop it from X.")
        _warn_of_outliers(["the target"], y[:, None], names)
        if schema is not None:
            if schema.dropped:
                reasons = [f"{name!r} ({reason})" for name, reason in schema.dropped.items()]
                warn_of_data(f"Left out the columns {', '.join(reasons)}.")
            numeric = [index for index, kind in enumerate(table.kinds) if kind == "number"]
            subjects = [f"column {schema.columns[index].name!r}" for index in numeric]
            _warn_of_outliers(subjects, table.values[:, numeric], names)
        return cls(copies, _find_constants(table))

    def check_target_copies(self, X: Table) -> None:
        if not self.target_copies:
            return
        missing = to_pandas(X)[self.target_copies].isna().any()
        if missing.any():
            raise InputError(
                f"Column {format_some(missing.index[missing])} equals the target in training, and "
                "is missing in new rows. Drop it from X and fit again."
            )

    def check_constants(self, schema: Schema | None, table: Table, names: Any) -> None:
        if not self.constants:
            return
        indices = np.array(list(self.constants))
        values = _get_cells(table, indices)
        is_missing = pd.isna(values)
        differs = np.where(is_missing, None, values) != np.array([*self.constants.values()], object)
        if schema is None:
            labels = list(getattr(table, "columns", range(table.shape[1])))
            differs &= ~is_missing
        else:
            labels = [column.name for column in schema.columns]
            # An unseen category reads as NaN.
            differs &= ~is_missing | (np.array(table.kinds)[indices] == "category")
        if differs.any():
            columns = [labels[index] for index in indices[differs.any(axis=0)]]
            warn_of_data(
                f"Column {format_some(columns)} is constant in training, but has another value in "
                f"row {format_some(names[differs.any(axis=1)])}. The model cannot know its effect, "
                "so add training rows with that value."
            )


def _warn_of_outliers(subjects: list[str], values: Floats, names: Any) -> None:
    # A sample of a long table gives the same ranges, without sorting all of it.
    sample = np.sort(values[:: 1 + len(values) // 2000], axis=0)
    # The core range contains the central 80%, so this test is necessary, and much cheaper.
    central = sample[[len(sample) // 10, -1 - len(sample) // 10]]
    if (central[1] > central[0]).all() and not find_outliers(values, central).any():
        return
    is_outlier = find_outliers(values, compute_core_range(sample))
    for index in np.flatnonzero(is_outlier.any(axis=0)):
        rows = is_outlier[:, index]
        warn_of_data(
            f"The value {values[rows, index][0]:g} of {subjects[index]} is far from all others: "
            f"row {format_some(names[rows])}. If it is a mistake or stands for a missing value, "
            "correct or empty it."
        )


def _find_constants(table: Table) -> dict[int, Any]:
    if len(table.shape) != 2 or issparse(table):
        return {}
    indices = np.arange(table.shape[1])
    # The first rows rule out nearly all columns.
    for rows in (take_rows(table, slice(16)), table):
        values = _get_cells(rows, indices)
        is_scalar = np.array([not isinstance(value, np.ndarray) for value in values[0]], bool)
        values = values[:, is_scalar]
        values = np.where(pd.isna(values), np.nan, values) if values.dtype == object else values
        is_constant = (values == values[0]).all(axis=0)
        indices, first = indices[is_scalar][is_constant], values[0, is_constant]
        if not len(indices):
            break
    return dict(zip(indices.tolist(), first, strict=True))


def _get_cells(table: Table, indices: Ints) -> Any:
    """[N, len(indices)]"""
    table = table.values if isinstance(table, TypedTable) else to_pandas(table)
    return table.iloc[:, indices].to_numpy(object) if hasattr(table, "iloc") else table[:, indices]
