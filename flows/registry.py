"""Finding flows and presets, and turning TOML and `--set` into a validated spec."""

import copy
import difflib
import importlib
import inspect
import json
import pkgutil
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from conformal.errors import InputError
from flows import experiments, presets
from icl.options import require_known
from tasks.engine.plugins import add_search_directory, is_plugin, load_object
from tasks.engine.spec import Spec
from tasks.report.bundle import restore_digests
from tasks.report.results import Results

PARSERS: dict[str, Callable[[str], Any]] = {".toml": tomllib.loads, ".json": json.loads}


@dataclass(frozen=True)
class Experiment:
    name: str
    description: str
    spec: type[Spec]
    run: Callable[[Any], Results]


def flow_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(experiments.__path__)]


def find_experiment(name: str) -> Experiment:
    """A module of `flows.experiments`, or a user's `module:function`."""
    if is_plugin(name):
        run = load_object(name)
        spec = get_type_hints(run).get("spec") if inspect.isfunction(run) else None
        if not (isinstance(spec, type) and issubclass(spec, Spec)):
            raise InputError(f"The flow {name} must be a function like run(spec: MySpec).")
        return Experiment(name, run.__doc__ or "", spec, run)
    require_known(name, flow_names(), "flow")
    module = importlib.import_module(f"flows.experiments.{name}")
    return Experiment(name, module.__doc__ or "", get_type_hints(module.run)["spec"], module.run)


def load_spec(
    source: str | dict[str, Any], settings: Sequence[str] | Mapping[str, Any] = (), flow: str = ""
) -> Spec:
    """A preset's name, a TOML file or plain values, changed by `key=value` strings or a dict."""
    values = _read_values(source) if isinstance(source, str) else copy.deepcopy(source)
    pairs = settings.items() if isinstance(settings, Mapping) else map(parse_setting, settings)
    hints = [hint for key, value in pairs for hint in _apply_setting(values, key, value)]
    values["flow"] = values.get("flow") or flow or "compare"
    if flow and values["flow"] != flow and not is_plugin(str(values["flow"])):
        raise InputError(f"That spec is for the flow {values['flow']}, not for {flow}.")
    values["name"] = values.get("name") or values["flow"]
    try:
        spec = find_experiment(str(values["flow"])).spec.parse(values)
    except InputError as error:
        raise InputError("\n".join([*hints, str(error)])) from None
    if isinstance(source, str) and Path(source).name == "spec.json":
        restore_digests(spec, Path(source).parent)
    return spec


def _read_values(source: str) -> dict[str, Any]:
    known = presets.available()
    if (suffix := Path(source).suffix.lower()) not in PARSERS:
        require_known(source, known, "preset")
    path, suffix = known.get(source, Path(source)), suffix if suffix in PARSERS else ".toml"
    try:
        values = dict(PARSERS[suffix](path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        kind = suffix[1:].upper()
        raise InputError(f"Cannot read the spec {source} as {kind} in UTF-8: {error}") from error
    if suffix == ".json" and (path.parent / "plugins").is_dir():
        # A run's outputs hold the plug-ins that it ran with. The user's own modules come first.
        add_search_directory(Path.cwd())
        add_search_directory(path.parent.absolute() / "plugins")
    return {"name": path.stem} | values


def parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, text = (piece.strip() for piece in setting.partition("="))
    if not equals or not key:
        raise InputError(f"Cannot read --set {setting!r}. Write key=value, such as seed=1.")
    return key, _parse_value(text) if text else None


def _apply_setting(values: dict[str, Any], key: str, value: Any) -> list[str]:
    """Set one dotted key, or drop it if `value` is None. Returns hints on new, suspect tables."""
    *parents, last = key.split(".")
    hints = []
    for name in parents:
        if name not in values:
            nearest = difflib.get_close_matches(name, list(values), n=1)
            hints += [f"{key} makes a new table. Did you mean {near!r}?" for near in nearest]
        values = values.setdefault(name, {})
        if not isinstance(values, dict):
            raise InputError(f"Cannot set {key}: {name} is not a table. Set {name} as a whole.")
    if value is not None:
        values[last] = value
    else:
        require_known(last, values, "key")
        del values[last]
    return hints


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        # The shell has usually eaten the quotes of a string, or of the strings in a list.
        if text.startswith("[") and text.endswith("]"):
            return [_parse_value(item.strip()) for item in text[1:-1].split(",")]
        return text
