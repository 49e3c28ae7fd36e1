"""Raw columns of the tables that the diagnostics compare."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from conformal.arrays import Ints, Table
from conformal.errors import InputError
from conformal.frames import to_pandas
from conformal.inputs import as_table


def read_frame(name: str, X: Table) -> pd.DataFrame:
    """Any dense table as a pandas DataFrame. An array's columns are named by position."""
    X = to_pandas(X)
    if issparse(X):
        raise InputError(f"{name} is sparse. Pass {name}.toarray().")
    if isinstance(X, pd.Series):
        X = X.to_frame()
    frame = X if isinstance(X, pd.DataFrame) else pd.DataFrame(as_table(X)).infer_objects()
    if 0 in frame.shape:
        raise InputError(f"{name} has shape {frame.shape}. Pass at least one row and one column.")
    if not frame.columns.is_unique:
        duplicates = list(frame.columns[frame.columns.duplicated()])
        raise InputError(f"{name} has several columns named {duplicates}. Rename them.")
    return frame


def read_frame_pair(X_train: Table, X_new: Table) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Columns match by name between DataFrames, and otherwise by position."""
    X_train, X_new = to_pandas(X_train), to_pandas(X_new)
    train, new = read_frame("X_train", X_train), read_frame("X_new", X_new)
    if isinstance(X_train, pd.DataFrame) and isinstance(X_new, pd.DataFrame):
        return train, new
    if train.shape[1] != new.shape[1]:
        raise InputError(
            f"X_train has {train.shape[1]} columns, but X_new has {new.shape[1]}. "
            "Pass the same columns in both."
        )
    return train, new.set_axis(train.columns, axis=1)


def factorize_pair(train: pd.Series, new: pd.Series) -> tuple[Ints, Ints, Any]:
    """Codes of both columns, -1 where missing, and the sorted values that the codes index."""
    if train.dtype.kind in "iu" and new.dtype.kind in "iu":
        pooled = pd.concat([train, new])
    elif train.dtype.kind in "fiu" and new.dtype.kind in "fiu":
        pooled = pd.concat([train.astype("float64"), new.astype("float64")])
    else:
        pooled = pd.concat([train.astype(object), new.astype(object)]).astype("string").str.strip()
        # A missing value turns a column of integers into floats.
        pooled = pooled.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True).replace("", pd.NA)
    codes, levels = pd.factorize(pooled, sort=True)
    return np.asarray(codes[: len(train)]), np.asarray(codes[len(train) :]), levels
