"""Objects of other packages, through skops.

skops cannot store pandas objects or networks. Those within a foreign object, such as our steps of
a scikit-learn pipeline, are replaced by placeholders, and stored as nodes of the graph.
"""

from collections.abc import Collection, Sequence
from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from conformal.errors import InputError
from conformal.persistence.trust import (
    UntrustedTypesError,
    check_importable,
    get_qualified_name,
    is_default_type,
)
from conformal.persistence.values import find_codec

_embedded: ContextVar[Sequence[Any]] = ContextVar("embedded")


class Placeholder:
    """skops rebuilds it by calling the class, which returns the embedded object instead."""

    index: int

    def __new__(cls, index: int) -> Any:
        return _embedded.get()[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return Placeholder, (self.index,)


PLACEHOLDER_NAME = get_qualified_name(Placeholder)


class ForeignArchive(NamedTuple):
    data: bytes
    embedded: list[Any]
    untrusted_types: set[str]
    packages: set[str]


def dump_foreign(value: Any) -> ForeignArchive:
    # Imported here: it imports all of scikit-learn, and GPU hosts lack it.
    import skops.io

    embedded, packages = _inspect_object(value)
    placeholders: dict[int, Any] = {id(each): object.__new__(Placeholder) for each in embedded}
    for index, placeholder in enumerate(placeholders.values()):
        placeholder.index = index
    try:
        data = skops.io.dumps(deepcopy(value, placeholders) if embedded else value)
        untrusted_types = set(skops.io.get_untrusted_types(data=data)) - {PLACEHOLDER_NAME}
        # skops writes some objects that it cannot read.
        load_foreign(data, embedded, untrusted_types)
    except Exception as error:
        raise InputError(
            f"Cannot save {get_qualified_name(type(value))}, because skops cannot store it: "
            f"{type(error).__name__}: {error}. Use a learner whose state is arrays and plain "
            "Python values."
        ) from error
    return ForeignArchive(data, embedded, untrusted_types, packages | {"skops"})


def load_foreign(data: bytes, embedded: Sequence[Any], trusted: Collection[str]) -> Any:
    import skops.io
    from skops.io.exceptions import UntrustedTypesFoundException

    token, names = _embedded.set(embedded), [*trusted, PLACEHOLDER_NAME]
    try:
        return skops.io.loads(data, trusted=names)
    except UntrustedTypesFoundException:
        raise UntrustedTypesError({*skops.io.get_untrusted_types(data=data)} - {*names}) from None
    finally:
        _embedded.reset(token)


def _inspect_object(root: Any) -> tuple[list[Any], set[str]]:
    """The objects within `root` that the graph stores, and the packages of the others."""
    embedded, packages, visited, pending = [], set(), set(), [root]
    while pending:
        value = pending.pop()
        if id(value) in visited or isinstance(value, str | int | float | np.generic | ModuleType):
            continue
        visited.add(id(value))
        definition = value if isinstance(value, FunctionType | type) else type(value)
        package = definition.__module__.partition(".")[0]
        packages.add(package)
        kind: Any = type(value)
        is_own = package != "sklearn" and is_default_type(get_qualified_name(definition))
        if value is definition:
            check_importable(value)
        elif is_own or (package in ("pandas", "polars") and find_codec(kind)):
            embedded.append(value)
        elif isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple | set):
            pending += value
        elif isinstance(value, np.ndarray):
            pending += value.flat if value.dtype == object else ()
        elif isinstance(value, partial):
            pending += [value.func, value.args, value.keywords]
        elif hasattr(value, "__dict__"):
            check_importable(definition)
            packages.update(getattr(value, "required_packages", ()) if package == "icl" else ())
            pending += vars(value).values()
    return embedded, packages
