"""Which classes and functions a saved model may name."""

import sys
from collections.abc import Collection, Iterable
from functools import reduce
from importlib import import_module
from typing import Any

from conformal.errors import InputError

DEFAULT_TYPES = frozenset(
    {
        "icl.estimator.AllRowsEnsemble",
        "icl.estimator.TableEnsemble",
        "icl.mlp.BatchedMLP",
        "icl.mlp.TrainedNetworks",
        "icl.regressor.InContextRegressor",
        "icl.weights.Weights",
        "sklearn.linear_model._base.LinearRegression",
        "sklearn.linear_model._ridge.Ridge",
    }
)
"""Trusted, like the classes of `conformal`. With the last two, a linear model needs no skops."""


class UntrustedTypesError(InputError):
    """A saved model names classes or functions that the caller has not trusted."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = sorted(names)
        super().__init__(self.names)

    def __str__(self) -> str:
        return (
            "The model uses types that are not trusted by default, and loading them can run code. "
            f"If you trust the model's source, pass trusted={self.names}."
        )


def get_qualified_name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def is_default_type(name: str) -> bool:
    is_own = name.startswith("conformal.") and not name.startswith("conformal.persistence.")
    return is_own or name in DEFAULT_TYPES


def check_importable(definition: Any) -> None:
    """Refuse a class or function that another process could not import by its name."""
    try:
        module = sys.modules[definition.__module__]
        is_importable = reduce(getattr, definition.__qualname__.split("."), module) is definition
    except (AttributeError, KeyError):
        is_importable = False
    if not is_importable:
        raise InputError(
            f"Cannot save {get_qualified_name(definition)}: a lambda, or a function or class that "
            "is defined inside a function, cannot be imported by name. Define it at the top level "
            "of a module, and fit again."
        )


def import_definition(module: str, name: str, trusted: Collection[str], is_instance: bool) -> Any:
    """A trusted class or function. The default types are trusted only as types of instances."""
    qualified_name = f"{module}.{name}"
    is_trusted = qualified_name in trusted
    if not (is_trusted or (is_instance and is_default_type(qualified_name) and "." not in name)):
        raise UntrustedTypesError([qualified_name])
    definition = reduce(getattr, name.split("."), import_module(module))
    # A module of `conformal` also exposes the names that it imports.
    if not is_trusted and not (isinstance(definition, type) and definition.__module__ == module):
        raise UntrustedTypesError([qualified_name])
    return definition
