"""`module:factory`: a user's own method, learner, data set, prior or flow."""

import pkgutil
import re
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

from conformal.errors import InputError
from tasks.engine.code_digest import NUMERICAL, PROJECT, ROOT, code_digest, find_outdated_modules

_SEARCHED: list[str] = []


def is_plugin(name: str) -> bool:
    return re.fullmatch(r"[\w.]+:[\w.]+", name) is not None


def is_user_plugin(name: str) -> bool:
    """Whether `name` is in a module of neither this project nor its numerical libraries."""
    return is_plugin(name) and re.split(r"[.:]", name)[0] not in (*PROJECT, *NUMERICAL)


def get_plugin_digest(name: str) -> str:
    """The digest of the code behind `module:name`."""
    add_search_directory(Path.cwd())
    return code_digest([name.partition(":")[0]])


def add_search_directory(directory: Path) -> None:
    """Search `directory` for modules last, so that its `tasks.py` never hides the project's."""
    # Child processes inherit this order. An editable install is otherwise searched after it.
    new = [path for path in dict.fromkeys([str(ROOT), str(directory)]) if path not in sys.path]
    sys.path += new
    _SEARCHED.extend(new)


def get_search_directories() -> tuple[Path, ...]:
    """The directories in which this process looks for plug-ins, the current one first."""
    return tuple(dict.fromkeys([Path.cwd(), *(Path(p) for p in _SEARCHED if p != str(ROOT))]))


@lru_cache(maxsize=1)
def serve_run(driver: str, directories: tuple[Path, ...]) -> None:
    """Ready a worker for the run of the process `driver`, whose modules are in `directories`.

    A worker may outlive many runs, and it cannot unload the code of earlier ones.
    """
    others = {*_SEARCHED, "", str(Path.cwd())} - {str(ROOT)}
    sys.path[:] = [path for path in sys.path if path not in others]
    for directory in directories:
        add_search_directory(directory)
    if stale := find_outdated_modules():
        raise InputError(
            f"A Dask worker has already loaded another version of the module {stale[0]}. "
            "Restart the workers, and repeat the command."
        )


def load_object(name: str) -> Any:
    """Import `module:name` from the installed packages or the current directory."""
    add_search_directory(Path.cwd())
    if name.startswith("__main__:"):
        raise InputError(
            f"A run has its own process, which cannot see {name}. Move it to a module."
        )
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(
            f"Cannot load {name!r}: {error}. Write module:name, with the module installed or in "
            "the current directory, and not itself called tasks or flows."
        ) from error
