"""MLflow model directories for saved models and checkpoints. Loading them unpickles nothing."""

import json
import shutil
import tempfile
import warnings
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

lazy import numpy as np

from conformal.errors import InputError
from tasks.tracking.imports import import_mlflow
from tasks.tracking.wheel import read_sources, write_wheel
lazy from conformal.persistence import MODEL_FILE, load_model, read_manifest
lazy from conformal.serving import ServedModel

VERSION = 2
"""Of the code below. It is part of the digest of a registered version."""
BASE_REQUIREMENTS = ("mlflow", "narwhals", "numpy", "pandas", "scikit-learn", "scipy")
MODEL_CODE = """import mlflow
import pandas as pd

from conformal import load_model
from conformal.errors import InputError
from conformal.serving import ServedModel


class SavedModel(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        model = load_model(context.artifacts["model"], context.model_config["trusted"])
        self.model = ServedModel(model)
        self.model.warm_up()

    def predict(self, context, model_input: pd.DataFrame, params=None):
        try:
            return self.model.predict(model_input, **params)
        except InputError as error:
            # The server hides the message of any other exception.
            raise mlflow.MlflowException.invalid_parameter_value(str(error)) from error


mlflow.models.set_model(SavedModel())
"""
CHECKPOINT_CODE = """import mlflow
import pandas as pd

from conformal.errors import InputError
from conformal.serving import predict_unlabelled
from icl import InContextRegressor


class Checkpoint(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        self.learner = InContextRegressor(context.artifacts["checkpoint"])

    def predict(self, context, model_input: pd.DataFrame, params=None):
        try:
            return predict_unlabelled(self.learner, model_input, **params)
        except InputError as error:
            # The server hides the message of any other exception.
            raise mlflow.MlflowException.invalid_parameter_value(str(error)) from error


mlflow.models.set_model(Checkpoint())
"""


def export_model(
    directory: Path,
    output_directory: Path,
    trusted: Iterable[Any] = (),
    alpha: float = 0.1,
    side: str = "both",
) -> Path:
    """Write a saved model as an MLflow model. `alpha` and `side` are its default parameters."""
    manifest = read_manifest(directory)
    if manifest["kind"] != "ConformalRegressor":
        raise InputError(
            f"{directory} holds a {manifest['kind']}. Only a ConformalRegressor can be served."
        )
    model = ServedModel(load_model(directory, trusted))
    with tempfile.TemporaryDirectory() as temporary:
        # Other files in `directory` are not part of the model.
        artifact = Path(temporary, "model")
        artifact.mkdir()
        shutil.copy(Path(directory, MODEL_FILE), artifact)
        return _write_pyfunc(
            output_directory,
            MODEL_CODE,
            artifact,
            manifest["packages"],
            signature=_create_signature(_create_input_schema(model), alpha, side),
            model_config={"trusted": manifest["untrusted_types"]},
        )


def export_checkpoint(checkpoint: Path, output_directory: Path) -> Path:
    """Write a checkpoint as an MLflow model. It takes any columns, so it has no input schema."""
    packages = ["conformal", "icl", "safetensors", "torch"]
    if json.loads((checkpoint / "model.json").read_bytes())["architecture"] == "gpt2":
        packages.append("transformers")
    with tempfile.TemporaryDirectory() as temporary:
        artifact = shutil.copytree(checkpoint, Path(temporary, "checkpoint"))
        signature = _create_signature(None, 0.1, "both")
        return _write_pyfunc(
            output_directory, CHECKPOINT_CODE, artifact, packages, signature=signature
        )


def _write_pyfunc(
    output_directory: Path, code: str, artifact: Path, packages: list[str], **options: Any
) -> Path:
    """The wheel has our packages and the user's own modules. All others are pinned."""
    temporary, installed = artifact.parent, metadata.packages_distributions()
    published = {
        package: installed[package]
        for package in packages
        if any(map(_is_from_index, installed.get(package, ())))
    }
    wheel = write_wheel(read_sources(sorted({*packages} - {*published})), temporary)
    names = sorted(set(BASE_REQUIREMENTS).union(*published.values()))
    requirements = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in names]
    (temporary / "model.py").write_text(code)
    # MLflow forces out a request for an input example, which would publish a training row.
    with warnings.catch_warnings(record=True):
        import_mlflow().pyfunc.save_model(
            output_directory,
            python_model=str(temporary / "model.py"),
            artifacts={artifact.name: str(artifact)},
            pip_requirements=[*requirements, f"wheels/{wheel.name}"],
            **options,
        )
    (output_directory / "wheels").mkdir()
    shutil.copy(wheel, output_directory / "wheels")
    return output_directory


def _is_from_index(name: str) -> bool:
    """A distribution that was installed from a path or a URL records it in direct_url.json."""
    return name != "icj" and metadata.distribution(name).read_text("direct_url.json") is None


def _create_input_schema(model: ServedModel) -> Any:
    types, table = import_mlflow().types, model.empty_table
    if not hasattr(table, "columns") and table.dtype.kind in "biuf":
        return types.Schema([types.TensorSpec(np.dtype(table.dtype), (-1, *table.shape[1:]))])
    columns, has_names = model.describe_columns(), hasattr(model.model, "feature_names_in_")
    specs = [
        types.ColSpec(
            types.schema.AnyType() if column.type == "any" else column.type,
            column.name if has_names else None,
            column.is_required or not has_names,
        )
        for column in columns
    ]
    return types.Schema(specs)


def _create_signature(inputs: Any, alpha: float, side: str) -> Any:
    mlflow = import_mlflow()
    types = mlflow.types
    outputs = [
        types.ColSpec("double", name, required=name == "prediction")
        for name in ("prediction", "lower", "upper")
    ]
    params = [types.ParamSpec("alpha", "double", alpha), types.ParamSpec("side", "string", side)]
    return mlflow.models.ModelSignature(inputs, types.Schema(outputs), types.ParamSchema(params))
