"""MLflow's model registry: registering a model directory, and downloading one by its URI."""

import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from conformal.errors import InputError
from tasks.files import content_digest
from tasks.tracking import pyfunc
from tasks.tracking.imports import import_mlflow
from tasks.tracking.markdown import escape_markdown
from tasks.tracking.tracker import Run, Tracker, describe_error, sanitize_key


def register_model(
    run: Run,
    name: str,
    digest: str,
    save_model: Callable[[Path], Path | str],
    tags: Mapping[str, str] = {},
) -> str:
    """Register a model as an artifact of `run`, and return its `models:/NAME/VERSION` URI.

    Models with equal `name` and `digest` share one version. For a new version, `save_model`
    receives a temporary directory and returns the MLflow model directory that it wrote there.
    """
    name = re.sub("[/:]", "-", sanitize_key(name))
    with run.tracker.client() as client, run.tracker.workspace.lock("registry"):
        versions = client.search_model_versions(f"name = '{name}' and tag.digest = '{digest}'")
        if versions:
            return f"models:/{name}/{versions[0].version}"
        path = f"models/{name}/{digest[:12]}"
        with tempfile.TemporaryDirectory() as temporary:
            client.log_artifacts(run.id, str(save_model(Path(temporary))), path)
        if not client.search_registered_models(f"name = '{name}'"):
            client.create_registered_model(name)
        source = f"{client.get_run(run.id).info.artifact_uri}/{path}"
        version = client.create_model_version(name, source, run.id, {**tags, "digest": digest})
        uri = f"models:/{name}/{version.version}"
        facts = "".join(f", {key} {value}" for key, value in tags.items())
        client.update_model_version(name, version.version, f"URI `{uri}`{escape_markdown(facts)}")
        return uri


def register_checkpoint(run: Run, name: str, checkpoint: Path, tags: Mapping[str, str] = {}) -> str:
    """Register a checkpoint directory, and return its URI. Equal weights share one version."""
    digest = f"{content_digest(checkpoint)}-{pyfunc.VERSION}"
    return register_model(
        run, name, digest, lambda path: pyfunc.export_checkpoint(checkpoint, path / "model"), tags
    )


def download_checkpoint(uri: str) -> Path:
    """Return the checkpoint directory of a registered model."""
    return _download_checkpoint(Tracker.current(), uri)


@cache
def _download_checkpoint(tracker: Tracker, uri: str) -> Path:
    return download_model(uri, "model.json")


def download_model(uri: str, marker_name: str) -> Path:
    """Download a registered model, and return its topmost directory that has `marker_name`.

    No code of the model is run.
    """
    tracker, mlflow = Tracker.current(), import_mlflow()
    models = tracker.workspace.get_directory("models")
    match = re.fullmatch(r"models:/([^/@]+)(?:/([^/@]+)|@([\w-]+))/?", uri)
    if not match:
        raise InputError(
            f"Cannot read {uri}. Write models:/NAME/VERSION, models:/NAME/latest or "
            "models:/NAME@ALIAS."
        )
    name, version, alias = match.groups()
    with tracker.client() as client, tempfile.TemporaryDirectory(dir=models) as temporary:
        try:
            # Given the URI itself, MLflow would create a database in the current directory.
            source = client.get_model_version_download_uri(
                name, _resolve_version(client, name, version, alias)
            )
            mlflow.artifacts.download_artifacts(
                source,
                dst_path=temporary,
                tracking_uri=tracker.uri,
                registry_uri=tracker.registry_uri,
            )
        except mlflow.exceptions.MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            raise InputError(f"Cannot fetch the model {uri}: {describe_error(error)}") from error
        markers = Path(temporary).rglob(marker_name)
        marker = min(markers, key=lambda path: len(path.parts), default=None)
        if marker is None:
            raise InputError(f"{uri} has no {marker_name}. Name a model that icj registered.")
        directory = models / content_digest(marker.parent)[:32]
        with tracker.workspace.lock("models"):
            if not directory.exists() or content_digest(directory)[:32] != directory.name:
                shutil.rmtree(directory, ignore_errors=True)
                marker.parent.rename(directory)
    return directory


def _resolve_version(client: Any, name: str, version: str | None, alias: str | None) -> str:
    """Return the version number for an alias, or for a number, a stage or "latest"."""
    if version is None:
        return str(client.get_model_version_by_alias(name, alias).version)
    if version.isdecimal():
        return version
    model = client.get_registered_model(name)
    numbers = [
        int(candidate.version)
        for candidate in model.latest_versions
        if version.lower() in ("latest", candidate.current_stage.lower())
    ]
    if not numbers:
        raise InputError(f"The model {name} has no version {version!r}. Name a version's number.")
    return str(max(numbers))
