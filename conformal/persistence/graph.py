"""An object graph as a JSON list of nodes and one binary buffer.

A node is `[tag, *arguments]`. An argument is a JSON scalar, or `[index]` of an earlier node, so
shared objects stay shared and one pass rebuilds the graph. The last node is the root.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np

from conformal.errors import InputError
from conformal.persistence.foreign import dump_foreign, load_foreign
from conformal.persistence.trust import (
    check_importable,
    get_qualified_name,
    import_definition,
    is_default_type,
)
from conformal.persistence.values import CODECS, find_codec


class GraphWriter:
    def __init__(self, external: list[Any] | None = None) -> None:
        """Given a list `external`, objects that would need trust are appended to it instead."""
        self.external = external
        self.nodes: list[list[Any]] = []
        self.buffer = bytearray()
        self.untrusted_types: set[str] = set()
        self.packages: set[str] = set()
        """The top-level modules that loading imports."""
        # Holding each object keeps its id from being reused.
        self._references: dict[int, tuple[Any, list[int] | None]] = {}
        self._sources: list[tuple[Any, Any]] = []
        """Written objects, each with an array that it can compute again."""

    def encode(self, value: Any) -> Any:
        """A JSON scalar, or a reference to the value's node."""
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if id(value) not in self._references:
            self._references[id(value)] = value, None
            tag, *arguments = self._decompose(value)
            self.nodes.append([tag, *map(self.encode, arguments)])
            self._references[id(value)] = value, [len(self.nodes) - 1]
            if tag == "object" and hasattr(value, "compute_derived_array"):
                self._sources.append((value, value.compute_derived_array()))
        if (reference := self._references[id(value)][1]) is None:
            raise InputError(f"Cannot save a {kind.__name__} that refers to itself.")
        return reference

    def _decompose(self, value: Any) -> tuple[Any, ...]:
        kind: Any = type(value)
        if kind is bytes:
            self.buffer += value
            return "bytes", len(self.buffer) - len(value), len(self.buffer)
        if kind is np.ndarray and value.dtype.kind in "biufcmMSU":
            order = "F" if value.flags.fnc else "C"
            for source, array in self._sources:
                if _is_prefix(value, array):
                    return "derived_array", source, len(value), order
            return "array", value.tobytes(order), value.dtype.str, order, *value.shape
        if is_default_type(get_qualified_name(kind)):
            self.packages.add(kind.__module__.partition(".")[0])
            self.packages.update(getattr(value, "required_packages", ()))
            return "object", kind.__module__, kind.__qualname__, _get_state(value)
        if tag := find_codec(kind):
            self.packages.update({tag} & {"polars"})
            return tag, *CODECS[tag].decompose(value)
        return self._decompose_foreign(value)

    def _decompose_foreign(self, value: Any) -> tuple[Any, ...]:
        if self.external is not None:
            self.external.append(value)
            return "external", len(self.external) - 1
        if isinstance(value, FunctionType | type):
            check_importable(value)
            self.untrusted_types.add(get_qualified_name(value))
            self.packages.add(value.__module__.partition(".")[0])
            return "definition", value.__module__, value.__qualname__
        archive = dump_foreign(value)
        self.untrusted_types |= archive.untrusted_types
        self.packages |= archive.packages
        return "skops", archive.data, *archive.embedded


def read_graph(
    nodes: list[list[Any]], buffer: bytes, trusted: Collection[str], external: Sequence[Any] = ()
) -> Any:
    def build_array(data: bytes, dtype: str, order: Any, *shape: int) -> Any:
        return np.frombuffer(data, dtype).reshape(shape, order=order).copy(order)

    builders: dict[str, Any] = {tag: codec.build for tag, codec in CODECS.items()} | {
        "bytes": lambda start, stop: buffer[start:stop],
        "array": build_array,
        "derived_array": lambda source, row_count, order: source.compute_derived_array()[
            :row_count
        ].copy(order),
        "definition": lambda module, name: import_definition(module, name, trusted, False),
        "object": lambda module, name, state: _build_object(
            import_definition(module, name, trusted, True), state
        ),
        "external": external.__getitem__,
        "skops": lambda data, *embedded: load_foreign(data, embedded, trusted),
    }
    values: list[Any] = []
    for tag, *arguments in nodes:
        arguments = [values[each[0]] if isinstance(each, list) else each for each in arguments]
        values.append(builders[tag](*arguments))
    return values[-1]


def _is_prefix(value: Any, array: Any) -> bool:
    """Whether `value` is a table that equals the first rows of `array`, bit for bit."""
    return (
        array is not None
        and value.ndim > 1
        and (value.dtype, value.shape[1:]) == (array.dtype, array.shape[1:])
        and value.tobytes() == array[: len(value)].tobytes()
    )


def _get_state(instance: Any) -> Any:
    kind: Any = type(instance)
    if isinstance(instance, tuple):
        return instance._asdict()  # type: ignore[attr-defined]
    if hasattr(kind, "get_saved_state"):
        return instance.get_saved_state()
    if kind.__getstate__ is not object.__getstate__:
        return instance.__reduce_ex__(2)[2]  # The state that pickle would store.
    items = vars(instance).items()
    return {k: v for k, v in items if not isinstance(getattr(kind, k, None), cached_property)}


def _build_object(kind: Any, state: dict[str, Any]) -> Any:
    """No constructor runs, except that of a named tuple."""
    if issubclass(kind, tuple):
        return kind(**state)
    instance = object.__new__(kind)
    if hasattr(instance, "__setstate__"):
        instance.__setstate__(state)
        if hasattr(kind, "restrict_to_stored_state"):
            kind.restrict_to_stored_state(instance)
        return instance
    # A field that was added since, with a default, reads that default from the class.
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    if missing := [f.name for f in fields if f.name not in state and not hasattr(kind, f.name)]:
        raise ValueError(f"{kind.__name__} lacks the fields {missing}")
    instance.__dict__.update(state)
    return instance
