"""Checked construction of settings from the plain values of a command line, TOML or JSON."""

import dataclasses
import difflib
import pkgutil
from collections.abc import Collection, Mapping
from typing import Any, get_type_hints

from conformal.errors import InputError
from conformal.validation import check_integer


def require_known(name: str, known: Collection[str], what: str) -> None:
    """Refuse a name that is not in `known`, suggesting the nearest one."""
    if name not in known:
        nearest = difflib.get_close_matches(str(name), list(known), n=1)
        hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
        raise InputError(f"Unknown {what} {name!r}. {hint}Choose from: {', '.join(known)}.")


def look_up(name: str, registry: Mapping[str, str], what: str) -> Any:
    """Import the `module:attribute` that `registry` lists under `name`, or that `name` is."""
    if ":" not in name:
        require_known(name, registry, what)
        return pkgutil.resolve_name(registry[name])
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot load the {what} {name!r}: {error}.") from error


def build[T](settings: type[T], values: Mapping[str, Any], what: str) -> T:
    """A dataclass from `values`, refusing unknown keys and plain values of the wrong type."""
    hints = get_type_hints(settings)
    names = [field.name for field in dataclasses.fields(settings)]  # type: ignore[arg-type]
    for key, value in values.items():
        require_known(key, names, f"{what} setting")
        expected = hints[key]
        allowed = (int, float) if expected is float else (expected,)
        if expected in (bool, int, float, str) and type(value) not in allowed:
            raise InputError(f"The {what} setting {key} takes {expected.__name__}, not {value!r}.")
    return settings(**values)


def require_sizes(settings: object, *names: str) -> None:
    """Refuse any of the named attributes that is not a whole number of at least 1."""
    for name in names:
        check_integer(name, getattr(settings, name))
