"""Saving a `TableModel`, and loading one from a directory or from MLflow's registry."""

import os
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

import pandas as pd

from conformal import ConformalRegressor
from conformal.errors import InputError
from conformal.frames import to_pandas
from conformal.labels import LabelColumn
from conformal.persistence import UntrustedTypesError, load_model, read_manifest
from tasks.predict.model import FitRecord, TableModel
from tasks.spreadsheets.new_rows import TableSchema
from tasks.spreadsheets.sheet import Dialect, Sheet, name_key
from tasks.spreadsheets.values import parse
lazy from tasks.tracking import serving

METADATA_KEY = "icj_fit"
RECORD_VERSION = 1
BUILT_IN_TYPES = frozenset(
    {
        "tasks.tables.peers.FloatPipeline",
        "tasks.tables.peers.GaussianProcess",
        *(
            f"sklearn.gaussian_process.kernels.{name}"
            for name in ("ConstantKernel", "Matern", "Product", "Sum", "WhiteKernel")
        ),
    }
)
"""Trusted for the command's named learners. scikit-learn's trees are not: they index their nodes
unchecked, so a crafted file could read any memory."""


def check_model_directory(directory: Path) -> None:
    nearest = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot save the model in {directory}: name a writable directory.")


def save_table_model(model: TableModel, directory: Path) -> None:
    stored = {"version": RECORD_VERSION, "schema": model.schema.to_dict(), **asdict(model.record)}
    model.regressor.save_model(directory, {METADATA_KEY: stored})


def describe_trust(directory: Path) -> Iterator[str]:
    if names := set(read_manifest(directory)["untrusted_types"]) - BUILT_IN_TYPES:
        yield f"To load it, pass {_format_trust(names)}."


def register_table_model(directory: Path, name: str) -> str:
    """Register a model that this process saved, so its types are trusted. Returns its URI."""
    manifest = read_manifest(directory)
    stored = manifest["metadata"][METADATA_KEY]
    return serving.register_model(
        directory, name, manifest["untrusted_types"], stored["alphas"][0], stored["side"]
    )


def load_table_model(source: str, trusted: Iterable[str], target: str | None) -> TableModel:
    """`target` names the column of true values, which a model of `icj fit` knows already."""
    directory = serving.download_model(source) if source.startswith("models:/") else Path(source)
    try:
        regressor = load_model(directory, [*BUILT_IN_TYPES, *trusted])
    except UntrustedTypesError as error:
        raise InputError(
            f"{source} uses types that are not trusted by default, and loading them can run code. "
            f"If you trust its source, pass {_format_trust(error.names)}."
        ) from error
    if not isinstance(regressor, ConformalRegressor):
        raise InputError(f"{source} holds a {type(regressor).__name__}, which predicts no table.")
    if (stored := vars(regressor)["metadata_"].get(METADATA_KEY)) is None:
        return _wrap_library_model(regressor, source, target or "")
    try:
        fields = dict(stored)
        if fields.pop("version") > RECORD_VERSION:
            raise InputError(f"{source} was written by a newer `icj fit`. Upgrade icj.")
        schema = TableSchema.from_dict(fields.pop("schema"))
        model = TableModel(regressor, schema, FitRecord(**fields))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The metadata of {source} is damaged ({error!r}). Fit again.") from error
    if target is not None and name_key(target) != name_key(schema.target):
        raise InputError(f"{source} predicts {schema.target!r}, not {target!r}. Drop --target.")
    return model


def _wrap_library_model(regressor: ConformalRegressor, source: str, target: str) -> TableModel:
    """For a model that Python code saved. Its text columns reach the library unparsed."""
    if len((rows := to_pandas(regressor.training_rows_)).shape) != 2 or hasattr(rows, "toarray"):
        raise InputError(f"{source} was not fitted on a dense table. Load it with load_model.")
    rows, has_header = pd.DataFrame(rows), hasattr(regressor, "feature_names_in_")
    if not has_header:
        rows = rows.set_axis([str(position + 1) for position in range(rows.shape[1])], axis=1)
    if target in rows:
        raise InputError(f"{target!r} is a feature of {source}. Name the column of true values.")
    by = str(regressor.by.name) if isinstance(regressor.by, LabelColumn) else None
    # The columns that the fit left out are blank.
    features = [
        name for name in rows if not has_header or (rows[name].notna().any() and name != by)
    ]
    typed = rows[features].select_dtypes(["number", "bool", "datetime", "datetimetz", "timedelta"])
    typed = typed.assign(**({target: 0.0} if target else {}), **({by: rows[by]} if by else {}))
    notation = parse(Sheet(Path(source), typed.reset_index(drop=True), None), Dialect())
    names = [*rows, *filter(None, [target])]
    schema = TableSchema(names, has_header, target, features, [], None, by, notation)
    learner = "Ridge" if regressor.learner is None else type(regressor.learner).__name__
    return TableModel(regressor, schema, FitRecord(source, learner))


def _format_trust(names: Iterable[str]) -> str:
    return " ".join(f"--trust {shlex.quote(name)}" for name in sorted(names))
