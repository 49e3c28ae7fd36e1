"""DataFrames of any library, through narwhals."""

from typing import Any

import numpy as np
import pandas as pd


def wrap_frame(X: Any) -> Any:
    """A narwhals DataFrame or Series for an object of a library other than pandas, else None."""
    if isinstance(X, np.ndarray | pd.DataFrame | pd.Series | list | tuple):
        return None
    # Imported here: GPU hosts run the library on arrays, without narwhals.
    import narwhals as nw

    wrapped = nw.from_native(X, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        return wrapped.collect()
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def to_pandas(X: Any) -> Any:
    """A DataFrame or Series of any library as that of pandas. Other objects pass through."""
    wrapped = wrap_frame(X)
    return X if wrapped is None else wrapped.to_pandas()
