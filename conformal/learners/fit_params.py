"""Keyword arguments for a regressor's `fit`, some of which have one value for each row."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from conformal.arrays import Ints, take_rows
from conformal.frames import to_pandas

# Validation data, such as eval_set or X_val, may have the training rows' length by coincidence.
_VALIDATION_NAME = re.compile(r"(^|_)(eval|val|valid|validation)(_|$)")


def is_per_row(name: str, value: Any, row_count: int) -> bool:
    shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
    return tuple(shape[:1]) == (row_count,) and not _VALIDATION_NAME.search(name)


def select_rows(params: Mapping[str, Any], rows: Ints | slice, row_count: int) -> dict[str, Any]:
    """The parameters for a fit on these rows only."""
    selected = dict(params)
    for name, value in params.items():
        if is_per_row(name, value, row_count):
            array = np.asarray(value) if isinstance(value, list) else to_pandas(value)
            selected[name] = take_rows(array, rows)
    return selected
