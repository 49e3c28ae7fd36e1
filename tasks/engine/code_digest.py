"""A digest of the code that produces a result: a module and all that it imports from the project.

The sources are read, not imported, so a cache hit costs no import of torch. Comments, docstrings
and layout do not count.
"""

import ast
import hashlib
import importlib
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from tasks.files import json_digest

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = ("conformal", "icl")
PROJECT = (*LIBRARY, "tasks", "flows")
# Excluded from cache keys: these modules do not affect a step's output. A learner adds its own
# code to a key.
EXCLUDED_MODULES = (
    "conformal.errors",
    "tasks.benchmark.learners",
    "tasks.benchmark.priors",
    "tasks.engine",
    "tasks.errors",
    "tasks.files",
    "tasks.tracking",
    "tasks.workspace",
)
# Registries name their modules in strings, to import them late. In an f-string such as
# f"module:{name}", the constant part ends at the colon.
MODULE_NAME = re.compile(rf"((?:{'|'.join(PROJECT)})(?:\.\w+)+)(:\w*)?")
PEERS = ("mapie", "crepes")
NUMERICAL = {"sklearn": "scikit-learn"} | {
    name: name
    for name in ("numpy", "pandas", "scipy", "torch", "transformers", "tabicl", "tabpfn", *PEERS)
}


@dataclass(frozen=True)
class Source:
    path: Path
    digest: str
    imports: tuple[tuple[str, str], ...]
    """(module, name): the name is empty where the whole module is imported."""


_SOURCES: dict[str, Source | None] = {}
"""Each module as this process first read it, which is the version that it runs."""


def code_digest(modules: Iterable[str], skip: Iterable[str] = ()) -> str:
    """Digest `modules` and their imports, except for the modules and packages in `skip`."""
    return json_digest(find_dependencies(modules, skip))


def find_dependencies(modules: Iterable[str], skip: Iterable[str] = ()) -> dict[str, str]:
    """The digest of each source module that `modules` reach, and the version of each library."""
    skipped = tuple(f"{name}." for name in (*EXCLUDED_MODULES, *skip))
    pending = [(module, "", False) for module in modules]
    named = {module.partition(".")[0] for module, *_ in pending}
    digests: dict[str, str] = {}
    while pending:
        module, name, is_user_import = pending.pop()
        package = module.partition(".")[0]
        if package in NUMERICAL:
            digests[package] = _release(package)
        elif (
            package in PROJECT or package in named or (is_user_import and _find_user_root(package))
        ):
            module = _resolve_origin(module, name)
            is_required = module not in digests and not f"{module}.".startswith(skipped)
            if is_required and (source := _get_source(module)):
                digests[module] = source.digest
                pending += [(*each, package not in PROJECT) for each in source.imports]
        elif is_user_import and package not in sys.stdlib_module_names:
            # Such a library computes with the numerical ones, so their versions count too.
            digests[package] = get_installed_version(package)
            pending += [(library, "", False) for library in ("numpy", "scipy", "sklearn")]
    return digests


def find_user_sources(modules: Iterable[str]) -> dict[Path, Path]:
    """The files of the user's own code behind `modules`, by their path from the import root."""
    sources = {}
    for module in find_dependencies(modules):
        if (root := _find_user_root(module.partition(".")[0])) and (source := _SOURCES.get(module)):
            sources[source.path.relative_to(root)] = source.path
            for directory in list(source.path.relative_to(root).parents)[:-1]:
                if (root / directory / "__init__.py").is_file():
                    sources[directory / "__init__.py"] = root / directory / "__init__.py"
    return sources


_get_distributions = cache(metadata.packages_distributions)


@cache
def get_installed_version(package: str) -> str:
    """The versions of the distributions that provide a top-level package; empty if none does."""
    if versions := [each.version for each in metadata.distributions(name=package)]:
        return versions[0]
    return " ".join(map(metadata.version, _get_distributions().get(package, [])))


def _find_user_root(package: str) -> Path | None:
    """The directory that holds a top-level module or package, if that is the user's own code."""
    path = None if package in PROJECT or package in sys.stdlib_module_names else _path(package)
    return None if not path or is_installed(path) else path.parents[path.name == "__init__.py"]


def is_installed(path: Path) -> bool:
    """Whether `path` belongs to an installed distribution. An editable one does not count."""
    return "site-packages" in path.parts or "dist-packages" in path.parts


def get_source_paths() -> set[Path]:
    """The files whose code this process has digested."""
    return {source.path for source in list(_SOURCES.values()) if source}


@cache
def _release(package: str) -> str:
    """Empty for an optional package that is not installed."""
    versions = [each.version for each in metadata.distributions(name=NUMERICAL[package])]
    # The peers' results are compared directly, so their patch releases count too.
    part_count = None if package in PEERS else 2
    return ".".join(versions[0].split(".")[:part_count]) if versions else ""


def _resolve_origin(module: str, name: str) -> str:
    """The module that defines `name`, so that one import does not draw in a whole package."""
    if not name:
        return module
    if _path(f"{module}.{name}"):
        return f"{module}.{name}"
    source = _get_source(module) if module in LIBRARY else None
    exports = {export: origin for origin, export in source.imports} if source else {}
    return _resolve_origin(exports[name], name) if name in exports else module


@cache
def _path(module: str) -> Path | None:
    """A module's source file, or the directory of a top-level package with no __init__.py."""
    package, *inner = module.split(".")
    bases = [ROOT / package] if package in PROJECT else _find_locations(package)
    for base in (each.joinpath(*inner) for each in bases):
        for path in (base / "__init__.py", base.with_suffix(".py")):
            if path.is_file():
                return path
    return next((base for base in bases if base.is_dir() and not inner), None)


def _find_locations(package: str) -> list[Path]:
    """Where an import would now find `package`, whether or not it is loaded, without a suffix."""
    spec = next(filter(None, (finder.find_spec(package, None) for finder in sys.meta_path)), None)
    if spec and spec.submodule_search_locations:
        return list(map(Path, spec.submodule_search_locations))
    return [Path(spec.origin).with_suffix("")] if spec and spec.origin else []


def find_outdated_modules() -> list[str]:
    """The modules read earlier that have since been edited, or are now found somewhere else."""
    _path.cache_clear()
    importlib.invalidate_caches()
    for module in [module for module, source in _SOURCES.items() if source is None]:
        del _SOURCES[module]
    return [
        module for module, source in _SOURCES.items() if _parse_source(module) not in (source, None)
    ]


def _get_source(module: str) -> Source | None:
    if module not in _SOURCES:
        _SOURCES[module] = _parse_source(module)
    return _SOURCES[module]


def _parse_source(module: str) -> Source | None:
    path = _path(module)
    if path is None or path.is_dir():
        return None
    tree = ast.parse(path.read_bytes())
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    imports: list[tuple[str, str]] = []
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [line for line in body if not _is_docstring(line)]
        imports += _list_imports(node, package)
    return Source(path, hashlib.sha256(ast.dump(tree).encode()).hexdigest(), tuple(imports))


def _is_docstring(line: ast.AST) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


def _list_imports(node: ast.AST, package: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, ast.Import):
        yield from ((alias.name, "") for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        parents = package.rsplit(".", node.level - 1)[:1] if node.level else []
        module = ".".join([*parents, *filter(None, [node.module])])
        yield from ((module, alias.name) for alias in node.names)
    elif isinstance(node, ast.Constant) and (named := MODULE_NAME.fullmatch(str(node.value))):
        yield named[1], ""
