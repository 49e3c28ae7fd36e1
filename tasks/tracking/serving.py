"""Saved models in MLflow's registry."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tasks.tracking import pyfunc, registry
from tasks.tracking.tracker import Tracker
lazy from conformal.persistence import MODEL_FILE, read_manifest

EXPERIMENT = "models"


def register_model(
    directory: str | Path,
    name: str,
    trusted: Iterable[Any] = (),
    alpha: float = 0.1,
    side: str = "both",
) -> str:
    """Register a saved model, and return its `models:/NAME/VERSION` URI.

    `trusted` is as for `load_model`. `alpha` and `side` apply to requests that omit them.
    """
    directory, tracker = Path(directory), Tracker.current()
    kind = read_manifest(directory)["kind"]
    digest = hashlib.sha256((directory / MODEL_FILE).read_bytes())
    digest.update(f"{pyfunc.VERSION} {alpha} {side}".encode())

    def export(temporary: Path) -> Path:
        return pyfunc.export_model(directory, temporary / "model", trusted, alpha, side)

    experiment = tracker.get_or_create_experiment(EXPERIMENT)
    with tracker.create_run(experiment, name, {"icj.kind": kind}).running() as run:
        return registry.register_model(run, name, digest.hexdigest(), export)


def download_model(uri: str) -> Path:
    """The directory of a registered saved model, for `load_model`. None of its code is run."""
    return registry.download_model(uri, MODEL_FILE)
