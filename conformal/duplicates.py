"""Rows that were copied, as opposed to rows that coincide because they take few values.

A copy predicts its original perfectly, so held-out scores are far too small for new rows.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from conformal.arrays import Bools, Floats, Ints, Table
from conformal.frames import to_pandas
from conformal.schema import TypedTable

MINIMUM_DISTINCT_ROWS = 8
"""With fewer, all multiplicities can share a factor by chance."""
FINE_FRACTION = 0.4
"""A fine-grained column has at least this many distinct values for each row."""
CHANCE_FACTOR = 6
"""Chance explains up to this many times the expected number of equal pairs."""


def find_copies(X: Table, y: Floats) -> Bools:
    """[N]: true for each later copy of a row and its target."""
    is_copy, rows = np.zeros(len(y), dtype=bool), np.arange(len(y))
    if np.diff(np.sort(y)).all():
        return is_copy
    keys, ignored = np.zeros(len(y), dtype=np.uint64), _find_ignored_columns(X, y)
    # Most tables have no candidate left after the target or the first feature.
    for index, column in enumerate(_iterate_columns(X, y, ignored)):
        keys += _hash_column(column[rows], index)
        is_repeated = pd.Index(keys).duplicated(keep=False)
        rows, keys = rows[is_repeated], keys[is_repeated]
        if not len(rows):
            return is_copy
    codes = np.arange(len(y))
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    codes[rows] = rows[first][inverse]
    distinct, codes, counts = np.unique(codes, return_inverse=True, return_counts=True)
    if len(distinct) >= MINIMUM_DISTINCT_ROWS:
        counts //= np.gcd.reduce(counts)
    is_suspect = _find_suspects(counts)
    if is_suspect.any():
        columns = [column[distinct] for column in _iterate_columns(X, y, ignored)]
        equal_pairs = (counts * (counts - 1) // 2)[is_suspect].sum()
        if equal_pairs > CHANCE_FACTOR * _estimate_equal_pairs(columns, counts):
            counts[is_suspect] = 1
    occurrence = pd.Series(codes).groupby(codes).cumcount().to_numpy()
    return np.asarray(occurrence >= counts[codes])


@dataclass(frozen=True)
class CopiedRows:
    """The targets of the copied rows, by their features.

    Copies cannot be told from many small point masses. If they were point masses, new rows repeat
    them, and stay covered because their intervals are extended to these targets.
    """

    targets: pd.DataFrame

    @classmethod
    def fit(cls, X: Table, y: Floats) -> Self:
        return cls(pd.Series(y).groupby(hash_rows(X)).agg(["min", "max"]))

    def find_targets(self, X: Table) -> Floats:
        """[2, Q]: the smallest and the largest target of each query's copies; NaN if none."""
        return np.asarray(self.targets.reindex(hash_rows(X)), dtype=np.float64).T


def hash_rows(X: Table) -> Any:
    """[N]: 64-bit keys that are equal for equal rows, also of different tables."""
    keys = np.zeros(X.shape[0], dtype=np.uint64)
    for index, column in enumerate(_iterate_features(X)):
        if column.dtype.kind not in "fiub":
            column = pd.util.hash_array(_format_cells(column))
        keys += _hash_column(column.astype(np.float64), index)
    return keys


def _find_ignored_columns(X: Table, y: Floats) -> set[int]:
    """The columns, counted from 1, in which copies differ, such as the name of a source file.

    There are such copies if many rows agree in a fine-grained target and a fine-grained feature.
    """
    minimum, target = FINE_FRACTION * len(y), _hash_column(y, 0)
    if (
        not minimum <= len(np.unique(y)) <= len(y) - minimum / 2
        or len(y) < 4 * MINIMUM_DISTINCT_ROWS
    ):
        return set()
    counts, fine_counts = {}, [0]
    for index, column in islice(enumerate(_iterate_columns(X, y)), 1, None):
        counts[index] = pd.Index(target + _hash_column(column, index)).duplicated(keep=False).sum()
        if len(np.unique(column)) >= minimum:
            fine_counts.append(counts[index])
    best = max(fine_counts)
    return {index for index, count in counts.items() if count < best / 2 and best >= minimum}


def _find_suspects(counts: Ints) -> Bools:
    """Repeated rows, except a point mass of the distribution, such as a row of zeros."""
    repeated = counts[counts > 1]
    limit = 3 * np.median(repeated) if len(repeated) > 2 else 3
    return np.asarray((counts > 1) & (counts <= limit))


def _estimate_equal_pairs(columns: list[Floats], counts: Ints) -> float:
    """How many pairs of rows are equal by chance. `columns` hold the distinct rows, y first."""
    hashes = [_hash_column(column, index) for index, column in enumerate(columns)]
    keys, estimates, cell_count = np.sum(hashes, axis=0, dtype=np.uint64), [0.0], 1.0
    for index, column in enumerate(columns):
        step = _find_step(column)
        # On a lattice, pairs one step apart in one column are about twice as common as equal ones.
        if np.isfinite(step) and step > 0:
            positions = np.round((column - np.nanmin(column)) / step)
            others = keys - hashes[index]
            cells = (
                pd.Series(counts, others + _hash_column(positions, index)).groupby(level=0).sum()
            )
            neighbors = cells.reindex(others + _hash_column(positions + 1, index), fill_value=0)
            estimates.append(float((counts * neighbors.to_numpy())[~np.isnan(column)].sum()) / 2)
        if index and np.isfinite(step):
            span = float(np.nanmax(column) - np.nanmin(column))
            cell_count *= span / step + 1 if step else np.inf
    # If the features determine the target, rows are equal as often as their features are.
    if pd.Index(keys - hashes[0]).is_unique:
        estimates.append(float(counts.sum()) ** 2 / 2 / cell_count)
    return max(estimates)


def _find_step(column: Floats) -> float:
    """The spacing of the values: 0 if they are continuous, and infinity if they are constant."""
    gaps = np.diff(np.unique(column[np.isfinite(column)]))
    if not len(gaps):
        return np.inf
    is_smallest = gaps <= gaps.min() * (1 + 1e-3)
    return float(gaps.min()) if is_smallest.sum() > 1 or len(gaps) <= 3 else 0.0


def _iterate_columns(X: Table, y: Floats, ignored: Container[int] = ()) -> Iterator[Floats]:
    """The target, then each feature, as floats that are equal where the cells are."""
    yield y
    for index, column in enumerate(_iterate_features(X), start=1):
        if index not in ignored:
            yield _to_floats(column)


def _iterate_features(X: Table) -> Iterator[Any]:
    X = X.values if isinstance(X, TypedTable) else to_pandas(X)
    if issparse(X):
        yield X.sorted_indices() @ np.random.default_rng(0).normal(size=X.shape[1])
    elif isinstance(X, pd.DataFrame):
        yield from (column.to_numpy() for _, column in X.items())
    else:
        yield from np.asarray(X).reshape(len(X), math.prod(X.shape[1:])).T


def _to_floats(column: Any) -> Floats:
    if column.dtype.kind in "fiub":
        values = np.asarray(column, dtype=np.float64)
        # A copy may have passed through single precision. Integers may be too large for that.
        with np.errstate(over="ignore"):
            return np.where(values == np.floor(values), values, values.astype(np.float32))
    codes = pd.factorize(_format_cells(column))[0]
    # Text that is mostly distinct, such as a document, is not one of a few categories.
    return np.asarray(np.sqrt(codes) if codes.max() > len(codes) / 4 else codes, dtype=np.float64)


def _format_cells(column: Any) -> Any:
    """Any cell as text, since some are not hashable."""
    return np.array([str(cell) for cell in column], dtype=object)


def _hash_column(column: Floats, index: int) -> Any:
    # Adding zero turns -0.0 into 0.0.
    hashes = pd.util.hash_array(np.where(np.isnan(column), np.inf, column) + 0.0)
    return pd.util.hash_array(hashes + np.uint64(index))
