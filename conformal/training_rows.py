"""The training rows that a fitted model keeps, for a likelihood ratio."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Self

import numpy as np
import pandas as pd

from conformal.arrays import Floats, Ints, Table, copy_table, get_row_names, take_rows
from conformal.errors import InputError
from conformal.inputs import InputAdapter
from conformal.labels import Selector
from conformal.schema import TypedTable
from conformal.shift import EstimatedRatio
from conformal.validation import format_some
from conformal.weights import as_weights


@dataclass(frozen=True)
class TrainingRows:
    adapter: InputAdapter
    rows: Table
    """As the user gave them, except that the columns at `blank_positions` have no values."""
    order: Ints
    """The positions of the rows that are fitted, in the order of the fit."""
    blank_positions: tuple[int, ...]
    """The columns that were left out. They often hold personal data, such as addresses."""
    is_index_dropped: bool = False
    """Whether saving replaced the index, which often identifies people, with positions."""

    @classmethod
    def create(cls, adapter: InputAdapter, X: Table, order: Ints, by: Selector | None) -> Self:
        positions: tuple[int, ...] = ()
        if (schema := adapter.schema) is not None and schema.dropped:
            used = {column.position for column in schema.columns}
            names = enumerate(adapter.columns or range(schema.width))
            positions = tuple(i for i, name in names if i not in used and name != by)
        return cls(adapter, _blank_columns(X, positions), order, positions)

    def get_saved_state(self) -> dict[str, Any]:
        rows = self.rows
        if not isinstance(rows, pd.DataFrame) or rows.index.equals(pd.RangeIndex(len(rows))):
            return dict(vars(self))
        return vars(self) | {"rows": rows.reset_index(drop=True), "is_index_dropped": True}

    def compute_derived_array(self) -> Any:
        """The learner's table if it is an array, which a saved model need not store again."""
        table = self.adapter.convert(self.rows)
        values = table.values if isinstance(table, TypedTable) else table
        return take_rows(values, self.order) if isinstance(values, np.ndarray) else None

    def compute_weights(
        self, ratio: Callable[[Table], Any], X: Table
    ) -> tuple[Floats, Floats, Any]:
        """The weights of the fitted rows and of X, and the cells of X outside their support."""
        if not callable(ratio):
            raise InputError(
                "likelihood_ratio must be a function from rows to weights, since both the training "
                "rows and the new rows need them."
            )
        values: Any
        if isinstance(ratio, EstimatedRatio):
            values, unsupported = ratio.evaluate(X)
        else:
            values, unsupported = ratio(X) if X.shape[0] else [], None
        read_query_weights = partial(as_weights, values, X.shape[0], "new", get_row_names(X))
        if self.blank_positions and X.shape[0]:
            self._check_ignores_blanks(ratio, X, read_query_weights())
        if self.is_index_dropped and not isinstance(ratio, EstimatedRatio):
            _check_ignores_index(ratio, self.rows)
        names = get_row_names(self.rows)
        weights = as_weights(ratio(self.rows), len(names), "training", names)
        return weights[self.order], read_query_weights(), unsupported

    def _check_ignores_blanks(self, ratio: Callable[[Table], Any], X: Table, weights: Any) -> None:
        """A ratio that reads a blank column would silently get wrong training weights."""
        names = self.adapter.columns or range(X.shape[1])
        error = InputError(
            "likelihood_ratio depends on a column that was left out, and whose training values "
            f"were not kept: {format_some([names[i] for i in self.blank_positions])}. Compute it "
            "from other columns."
        )
        try:
            blank_weights = np.asarray(ratio(_blank_columns(X, self.blank_positions)), np.float64)
        except Exception as cause:
            raise error from cause
        if not np.allclose(blank_weights, weights, rtol=1e-9, atol=0):
            raise error


def _check_ignores_index(ratio: Callable[[Table], Any], rows: pd.DataFrame) -> None:
    error = InputError(
        "likelihood_ratio fails on the training rows or depends on their index, which a saved "
        "model does not store. Compute it from the columns of X."
    )
    # A ratio that reads the index differs between these: one is negative and descending.
    try:
        first, second = (
            np.asarray(ratio(rows.set_axis(index)), np.float64)
            for index in (rows.index, -1 - rows.index)
        )
    except Exception as cause:
        raise error from cause
    if not np.array_equal(first, second, equal_nan=True):
        raise error


def _blank_columns(X: Table, positions: tuple[int, ...]) -> Table:
    """A copy in which every other column keeps its position."""
    X = copy_table(X)
    if isinstance(X, pd.DataFrame):
        for position in positions:
            X.isetitem(position, np.nan)
    elif positions and isinstance(X, np.ndarray):
        X[:, positions] = "" if X.dtype.kind in "SU" else np.nan
    elif positions:
        missing = import_module("polars").lit(float("nan"))
        X = X.with_columns(missing.alias(X.columns[position]) for position in positions)
    return X
