"""Array types. Axes: N rows, C calibration rows, P features, M models, Q queries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.intp]
type Bools = NDArray[np.bool_]
# An array, a sparse matrix, a DataFrame or a `TypedTable`.
type Table = Any

CHUNK = 4_000_000
"""The most values that one chunk of queries may hold (32 MB)."""


def chunks(n_rows: int, width: int, budget: int = CHUNK) -> list[slice]:
    """Cut rows of `width` values each into runs that keep to the budget."""
    step = max(budget // max(width, 1), 1)
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


def take_rows(X: Table, rows: Ints | slice) -> Table:
    """Rows by position, in a table of the same kind."""
    if type(X) is np.ndarray and isinstance(rows, np.ndarray) and rows.dtype.kind == "i":
        return X.take(rows, axis=0)
    return X.iloc[rows] if hasattr(X, "iloc") else X[rows]


def copy_table(X: Table) -> Table:
    """A copy that a learner may change in place. Tables with no `copy` are immutable."""
    return X.copy() if hasattr(X, "copy") else X


def get_row_names(X: Table) -> Any:
    """What the user calls each row: its index label, or else its position from 0."""
    return X.index if hasattr(X, "iloc") else np.arange(X.shape[0])


def exact_mean(values: Floats, weights: Floats) -> Floats:
    """values [Q, M, ...] and weights [M, K], whose columns sum to 1 -> [Q, K, ...].

    Equal values come out unrounded.
    """
    minimum = values.min(axis=1, keepdims=True)
    means = np.moveaxis(values - minimum, 1, -1) @ weights
    return np.asarray(minimum + np.moveaxis(means, -1, 1))
