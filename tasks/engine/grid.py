"""`grid`: one table of a spec stands for every combination of some values.

A named table such as `[models.small]` becomes several, named like `small[network.width=32]`.
Tables whose names differ only in a seed are replicates of one configuration.
"""

import copy
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from conformal.errors import InputError

MAX_GRID_SIZE = 256
"""The most combinations in one grid, and the most tables in one section after expansion."""
_SEED_SETTING = re.compile(r"(?<=[\[,])(?:\w+\.)*(?:seed|random_state)=(\d+)(?:,|(?=\]))")

type Table = dict[str, Any]


def flatten(values: Mapping[str, Any], prefix: str = "") -> Table:
    """Nested tables as the dotted keys that `--set` takes."""
    flat: Table = {}
    for key, value in values.items():
        is_nested = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat


def list_combinations(grid: Mapping[str, Any]) -> list[Table]:
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"grid.{key} must be a list of at least one value; got {values!r}.")
    _check_size(math.prod(map(len, grid.values())))
    for key, values in grid.items():
        if len(set(map(format_value, values))) < len(values):
            raise InputError(f"grid.{key} repeats a value: {values}. List each once.")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def apply_settings(table: Table, settings: Mapping[str, Any]) -> Table:
    """A copy of `table` with each dotted key set."""
    result = copy.deepcopy(table)
    for key, value in settings.items():
        *parents, last = key.split(".")
        inner = result
        for name in parents:
            if not isinstance(inner := inner.setdefault(name, {}), dict):
                raise InputError(f"Cannot set {key}: {name} is not a table. Set {name} as a whole.")
        inner[last] = value
    return result


def format_value(value: Any) -> str:
    return (
        value if isinstance(value, str) else json.dumps(value, default=str, separators=(",", ":"))
    )


def format_name(name: str, settings: Mapping[str, Any]) -> str:
    text = ",".join(f"{key}={format_value(value)}" for key, value in settings.items())
    return f"{name.removesuffix(']')}{',' if name.endswith(']') else '['}{text}]" if text else name


def list_labels(values: list[Any]) -> list[Any]:
    """The values of one key of a grid as cells of a column, which must have one scalar type."""
    types = set(map(type, values))
    is_scalar = types <= {int, float} or types == {bool}
    return values if is_scalar else list(map(format_value, values))


def get_base_name(name: str) -> str:
    return name.partition("[")[0]


def split_replicate(name: str) -> tuple[str, str]:
    """The name without its seeds, and those seeds: ("small[width=32]", "1")."""
    pooled = _SEED_SETTING.sub("", name)
    if pooled == name:
        return name, ""
    return pooled.replace(",]", "]").removesuffix("[]"), " ".join(_SEED_SETTING.findall(name))


def expand_grids(values: Table, sections: list[str]) -> Table:
    """Expand the named tables of `sections`. Any other grid moves to the key `variants`."""
    result = dict(values)
    expansions: dict[str, dict[str, Table]] = {}
    # Models and data sets come first, since other tables refer to them.
    for section in sorted(sections, key=lambda name: name not in ("models", "datasets")):
        if isinstance(tables := result.pop(section, None), dict):
            expansions[section] = {
                name: dict(_expand_table(name, table, expansions)) for name, table in tables.items()
            }
            _check_size(sum(map(len, expansions[section].values())), len(tables))
        elif section in values:
            expansions[section] = {}
    result, grid = _extract_grid(result)
    for section, expanded in expansions.items():
        merged = {name: table for tables in expanded.values() for name, table in tables.items()}
        result[section] = merged or values[section]
    if "flow" in grid:
        raise InputError("grid.flow is not supported: a spec has one flow. Use several specs.")
    for key in grid:
        section, name, *_ = *key.split("."), ""
        if name in expansions.get(section, {}) and name not in result[section]:
            raise InputError(
                f"grid.{key} sets a key of {section}.{name}, which a grid already expands. "
                "Move the key into that table's `grid`."
            )
    if grid:
        result = apply_settings(result, list_combinations(grid)[0]) | {"variants": grid}
    return result


def _expand_table(
    name: str, table: Any, expansions: Mapping[str, dict[str, Table]]
) -> Iterator[tuple[str, Any]]:
    models, datasets = (expansions.get(section, {}) for section in ("models", "datasets"))
    table = {"use": table} if isinstance(table, str) and table in models else table
    if not isinstance(table, dict):
        yield name, table
        return
    table, grid = _extract_grid(table)
    for settings in list_combinations(grid):
        entry, label = apply_settings(table, settings), format_name(name, settings)
        if isinstance(names := entry.get("datasets"), list):
            entry["datasets"] = [each for key in names for each in datasets.get(str(key), [key])]
        use = entry.get("use")
        if not isinstance(use, str) or use not in models:
            yield label, entry
            continue
        for model in models[use]:
            suffix = model.removeprefix(use)
            joined = f"{label[:-1]},{suffix[1:]}" if suffix and settings else label + suffix
            yield joined, entry | {"use": model}


def _extract_grid(table: Table) -> tuple[Table, Table]:
    """The table without grids, and its grids at any depth under dotted keys."""
    remainder: Table = {}
    grid: Table = {}
    for key, value in table.items():
        if key == "grid" and isinstance(value, dict):
            grid |= flatten(value)
        # `options` are a factory's own arguments, and one of those may be called grid.
        elif isinstance(value, dict) and key not in ("options", "variants"):
            remainder[key], inner = _extract_grid(value)
            grid |= {f"{key}.{name}": values for name, values in inner.items()}
        else:
            remainder[key] = value
    return remainder, grid


def _check_size(count: int, unexpanded_count: int = 0) -> None:
    if count > max(MAX_GRID_SIZE, unexpanded_count):
        raise InputError(
            f"The grid has {count:,} combinations, and the limit is {MAX_GRID_SIZE}. "
            "Use fewer values, or several specs."
        )
