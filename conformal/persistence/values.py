"""How each value type is decomposed into simpler values, and rebuilt from them.

The keys of `CODECS` are part of the stored format.
"""

import datetime as dt
import io
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from scipy import sparse


class Codec(NamedTuple):
    types: Any
    decompose: Callable[[Any], Any]
    """A value -> the arguments of `build`."""
    build: Callable[..., Any]


def _get_values(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _build_object_array(shape: tuple[int, ...], *cells: Any) -> Any:
    return np.fromiter(cells, object, len(cells)).reshape(shape)


def _build_series(values: Any, index: Any = None, name: Any = None) -> Any:
    return pd.Series(values, index, values.dtype, name)


def _build_frame(index: Any, columns: Any, *values: Any) -> Any:
    frame = pd.DataFrame(dict(enumerate(map(_build_series, values))), pd.RangeIndex(len(index)))
    return frame.set_axis(index).set_axis(columns, axis=1)


def _build_timestamp(value: Any, timezone: Any) -> Any:
    timestamp = pd.Timestamp(value)
    return timestamp if timezone is None else timestamp.tz_localize("UTC").tz_convert(timezone)


def _decompose_datetime(value: Any) -> tuple[Any, ...]:
    return value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold


def _create_datetime_builder(kind: Any) -> Callable[..., Any]:
    return lambda text, timezone, fold: kind.fromisoformat(text).replace(tzinfo=timezone, fold=fold)


def _build_sparse(is_array: bool, shape: tuple[int, int], *arrays: Any) -> Any:
    matrix = (sparse.csr_array if is_array else sparse.csr_matrix)(arrays, shape)
    matrix.check_format()
    return matrix


def _decompose_text(value: Any) -> list[str]:
    return [str(value)]


# A subclass precedes its base class.
CODECS = {
    "scalar": Codec(np.generic, lambda v: [np.asarray(v)], lambda array: array[()]),
    "float": Codec(float, _decompose_text, float),
    "list": Codec(list, iter, lambda *items: list(items)),
    "tuple": Codec(tuple, iter, lambda *items: items),
    "set": Codec(set, iter, lambda *items: set(items)),
    "frozenset": Codec(frozenset, iter, lambda *items: frozenset(items)),
    "dict": Codec(
        dict,
        lambda v: [part for item in v.items() for part in item],
        lambda *parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    ),
    "object_array": Codec(np.ndarray, lambda v: [v.shape, *v.flat], _build_object_array),
    "slice": Codec(slice, lambda v: (v.start, v.stop, v.step), slice),
    "range": Codec(range, lambda v: (v.start, v.stop, v.step), range),
    "path": Codec(Path, _decompose_text, Path),
    "decimal": Codec(Decimal, _decompose_text, Decimal),
    "fraction": Codec(Fraction, Fraction.as_integer_ratio, Fraction),
    "uuid": Codec(UUID, _decompose_text, UUID),
    "pattern": Codec(re.Pattern, lambda v: (v.pattern, v.flags), re.compile),
    "na": Codec(type(pd.NA), lambda v: (), lambda: pd.NA),
    "nat": Codec(type(pd.NaT), lambda v: (), lambda: pd.NaT),
    "timestamp": Codec(pd.Timestamp, lambda v: (v.asm8, v.tz), _build_timestamp),
    "pandas_timedelta": Codec(pd.Timedelta, lambda v: [v.asm8], pd.Timedelta),
    "period": Codec(
        pd.Period,
        lambda v: (v.ordinal, v.freqstr),
        lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    ),
    "offset": Codec(pd.offsets.BaseOffset, lambda v: [v.freqstr], pd.tseries.frequencies.to_offset),
    "interval": Codec(pd.Interval, lambda v: (v.left, v.right, v.closed), pd.Interval),
    "datetime": Codec(dt.datetime, _decompose_datetime, _create_datetime_builder(dt.datetime)),
    "time": Codec(dt.time, _decompose_datetime, _create_datetime_builder(dt.time)),
    "date": Codec(dt.date, _decompose_text, dt.date.fromisoformat),
    "timedelta": Codec(dt.timedelta, lambda v: (v.days, v.seconds, v.microseconds), dt.timedelta),
    "timezone": Codec(dt.timezone, lambda v: [v.utcoffset(None)], dt.timezone),
    "zone": Codec(ZoneInfo, lambda v: [v.key], ZoneInfo),
    "categorical": Codec(
        pd.Categorical, lambda v: (v.codes, v.categories, v.ordered), pd.Categorical.from_codes
    ),
    "datetime_array": Codec(
        pd.arrays.DatetimeArray,
        lambda v: (v.to_numpy(f"datetime64[{v.unit}]"), v.tz),
        lambda values, timezone: pd.array(values).tz_localize("UTC").tz_convert(timezone),
    ),
    "extension_array": Codec(ExtensionArray, lambda v: (list(v), str(v.dtype)), pd.array),
    "range_index": Codec(
        pd.RangeIndex,
        lambda v: (v.start, v.stop, v.step, v.name),
        lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    ),
    "multi_index": Codec(
        pd.MultiIndex,
        lambda v: [v.get_level_values(level) for level in range(v.nlevels)],
        lambda *levels: pd.MultiIndex.from_arrays(levels),
    ),
    "index": Codec(
        pd.Index,
        lambda v: (_get_values(v), v.name),
        lambda values, name: pd.Index(values, values.dtype, name=name, tupleize_cols=False),
    ),
    "series": Codec(pd.Series, lambda v: (_get_values(v), v.index, v.name), _build_series),
    "frame": Codec(
        pd.DataFrame,
        lambda v: [v.index, v.columns, *(_get_values(column) for _, column in v.items())],
        _build_frame,
    ),
    "csr": Codec(
        (sparse.csr_array, sparse.csr_matrix),
        lambda v: (isinstance(v, sparse.sparray), v.shape, v.data, v.indices, v.indptr),
        _build_sparse,
    ),
    "polars": Codec(
        (),
        lambda v: [v.write_ipc(None).getvalue()],
        lambda data: import_module("polars").read_ipc(io.BytesIO(data)),
    ),
}
_CONTAINERS = (list, tuple, set, frozenset, dict, np.ndarray)


@cache
def find_codec(kind: Any) -> str | None:
    """The key in `CODECS` for a type. A subclass of a container has none."""
    if (kind.__module__.partition(".")[0], kind.__name__) == ("polars", "DataFrame"):
        return "polars"
    if issubclass(kind, _CONTAINERS) and kind not in _CONTAINERS:
        return None
    return next((key for key, codec in CODECS.items() if issubclass(kind, codec.types)), None)
