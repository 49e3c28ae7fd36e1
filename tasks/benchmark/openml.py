"""Tables from OpenML, downloaded once into the workspace."""

import json
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.request import urlopen

import pandas as pd
from sklearn import datasets

from conformal.errors import InputError
from tasks.errors import UnavailableError
from tasks.files import write_json
from tasks.workspace.directory import Workspace

TASK_URL = "https://api.openml.org/api/v1/json/task/{}"
TIMEOUT_SECONDS = 30.0


@contextmanager
def _guard_download(name: str) -> Iterator[None]:
    """scikit-learn sets no timeout, and a truncated download raises any of a dozen types."""
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise UnavailableError(
            f"Cannot get {name} from OpenML ({cause}). Check the id and the network, and retry."
        ) from error
    finally:
        socket.setdefaulttimeout(previous_timeout)


def fetch_table(name: str) -> tuple[pd.DataFrame, str]:
    """All columns and the default target, by a data set's id or the name of its first version."""
    identifier = {"data_id": int(name)} if name.isdecimal() else {"name": name, "version": 1}
    directory = Workspace.current().root / "openml"
    with _guard_download(name):
        result = datasets.fetch_openml(
            **identifier, data_home=str(directory), as_frame=True, n_retries=1
        )
    return result.frame, (result.target_names or result.frame.columns)[-1]


def fetch_task(identifier: str) -> tuple[pd.DataFrame, str]:
    if not identifier.isdecimal():
        raise InputError(f"An OpenML task has a numeric id; got {identifier!r}.")
    path = Workspace.current().root / "openml" / f"task-{identifier}.json"
    if not path.exists():
        with _guard_download(f"task {identifier}"), urlopen(TASK_URL.format(identifier)) as reply:
            inputs = json.load(reply)["task"]["input"]
            data = next(each["data_set"] for each in inputs if each["name"] == "source_data")
        write_json(Workspace.current().get_directory("openml") / path.name, data)
    data = json.loads(path.read_bytes())
    return fetch_table(str(data["data_set_id"]))[0], data["target_feature"]
