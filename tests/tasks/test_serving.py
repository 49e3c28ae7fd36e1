"""Saved models and checkpoints as MLflow models, loaded in this process."""

import json
import subprocess
import sys
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor

from conformal import ConformalRegressor, load_model
from conformal.errors import InputError
from conformal.methods import Full
from conformal.persistence import UntrustedTypesError
from icl import InContextRegressor
from icl.checkpoint import SHIPPED
from tasks.tracking import serving
from tasks.tracking.imports import import_mlflow
from tasks.tracking.pyfunc import export_checkpoint, export_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GENERATOR = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "area": GENERATOR.uniform(30, 200, 40),
        "rooms": GENERATOR.integers(1, 6, 40),
        "region": GENERATOR.choice(["01", "02"], 40),
        "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(GENERATOR.integers(0, 900, 40), "D"),
        "email": [f"buyer{index}@example.org" for index in range(40)],
    }
)
Y = X["area"] + 5 * X["rooms"] + GENERATOR.normal(size=40)
RELEASED_CODE = """import mlflow

from icl import InContextRegressor


class Checkpoint(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        self.folder = context.artifacts["checkpoint"]

    def predict(self, context, model_input, params=None):
        known, X = model_input["y"].notna(), model_input.drop(columns="y")
        model = InContextRegressor(self.folder).fit(X[known], model_input["y"][known])
        return model.predict(X[~known])


mlflow.models.set_model(Checkpoint())
"""
CONTEXT = pd.DataFrame({"x": np.linspace(-1, 1, 24), "y": [*np.linspace(-1, 0.8, 22), None, None]})


def create_pyfunc(model, directory, **options):
    model.save_model(directory / "saved")
    export_model(directory / "saved", directory / "mlflow", **options)
    return import_mlflow().pyfunc.load_model(directory / "mlflow")


def invoke(pyfunc, **body):
    """The handler of POST /invocations. Infinity and NaN are not JSON."""
    from mlflow.pyfunc.scoring_server import invocations

    schema = pyfunc.metadata.get_input_schema()
    response = invocations(json.dumps(body), "application/json", pyfunc, schema).response
    return pd.DataFrame(json.loads(response, parse_constant=pytest.fail)["predictions"])


def to_records(frame):
    return json.loads(json.dumps(frame.astype(object).to_dict("records"), default=str))


def assert_same_numbers(actual, model, rows, alpha=0.1):
    expected = model.predict_interval(rows, alpha).to_frame()
    expected.insert(0, "prediction", model.predict(rows))
    assert list(actual.columns) == list(expected.columns)
    np.testing.assert_allclose(actual.to_numpy(float), expected.to_numpy(), rtol=1e-12)


@pytest.fixture(scope="module")
def ridge(tmp_path_factory):
    model, directory = ConformalRegressor(by="region").fit(X, Y), tmp_path_factory.mktemp("ridge")
    return model, create_pyfunc(model, directory), directory / "mlflow"


def test_pyfunc_returns_the_library_intervals_at_the_requested_alpha(ridge):
    model, pyfunc, _ = ridge
    assert_same_numbers(pyfunc.predict(X[:5]), model, X[:5])
    assert_same_numbers(pyfunc.predict(X[:5], params={"alpha": 0.3}), model, X[:5], 0.3)
    records = to_records(X[:5].drop(columns="email"))
    assert_same_numbers(invoke(pyfunc, dataframe_records=records), model, X[:5])


def test_missing_values_in_json_are_missing_values(ridge):
    model, pyfunc, _ = ridge
    records = [to_records(X[:1])[0] | {"area": None, "rooms": None, "sold": None}]
    rows = X[:1].assign(area=np.nan, rooms=np.nan, sold=pd.NaT)
    assert_same_numbers(invoke(pyfunc, dataframe_records=records), model, rows)


def test_infinite_endpoints_are_null(ridge):
    records = to_records(X[:2])
    result = invoke(ridge[1], dataframe_records=records, params={"alpha": 0.001})
    assert result.isna().all().to_dict() == {"prediction": False, "lower": True, "upper": True}
    result = invoke(ridge[1], dataframe_records=records, params={"side": "upper"})
    assert result.isna().all().to_dict() == {"prediction": False, "lower": True, "upper": False}


def test_a_bad_request_gets_the_library_message(ridge):
    records = [to_records(X[:1])[0] | {"sold": "soon"}]
    with pytest.raises(import_mlflow().MlflowException, match="Column 'sold' holds 'soon'"):
        invoke(ridge[1], dataframe_records=records)


def test_signature_requires_only_the_used_columns(ridge):
    signature = ridge[1].metadata.signature
    assert signature.inputs.required_input_names() == ["area", "rooms", "region", "sold"]
    assert signature.outputs.input_names() == ["prediction", "lower", "upper"]
    assert {p.name: p.default for p in signature.params} == {"alpha": 0.1, "side": "both"}


def test_requirements_name_a_bundled_wheel_that_pip_installs(ridge, tmp_path):
    directory = ridge[2]
    *pins, wheel = (directory / "requirements.txt").read_text().split()
    assert f"numpy=={np.__version__}" in pins
    assert not [pin for pin in pins if pin.startswith(("icj", "torch"))]
    install = ["install", "--no-index", "--no-compile", "--quiet", "--target", tmp_path, wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], cwd=directory, check=True)
    assert (tmp_path / "conformal" / "serving.py").is_file()
    assert not list(directory.rglob("*.pkl"))


def test_a_pipeline_gets_the_training_dtypes(tmp_path):
    rows = X.astype({"region": "category"})
    encoder = make_column_transformer((OneHotEncoder(), ["region"]), ("passthrough", ["area"]))
    model = ConformalRegressor(make_pipeline(encoder, Ridge()), "split").fit(rows, Y)
    pyfunc = create_pyfunc(model, tmp_path, alpha=0.2)
    result = invoke(pyfunc, dataframe_records=to_records(rows[:3]))
    assert_same_numbers(result, model, rows[:3], 0.2)


def test_an_array_model_with_trusted_types(tmp_path):
    rows = X[["area", "rooms"]].to_numpy()
    model = ConformalRegressor(DecisionTreeRegressor(), "split").fit(rows, Y)
    with pytest.raises(UntrustedTypesError):
        create_pyfunc(model, tmp_path)
    pyfunc = create_pyfunc(model, tmp_path, trusted=["sklearn.tree._tree.Tree"])
    assert_same_numbers(invoke(pyfunc, inputs=rows[:3].tolist()), model, rows[:3])
    assert "skops==" in (tmp_path / "mlflow" / "requirements.txt").read_text()


def test_the_wheel_has_the_users_own_module(tmp_path, monkeypatch):
    (tmp_path / "my_strata.py").write_text("def is_large(X):\n    return X['area'] > 100\n")
    monkeypatch.syspath_prepend(tmp_path)
    function = __import__("my_strata").is_large
    create_pyfunc(ConformalRegressor(by=function).fit(X, Y), tmp_path, trusted=[function])
    (wheel,) = (tmp_path / "mlflow" / "wheels").iterdir()
    assert "my_strata.py" in ZipFile(wheel).namelist()


def test_a_checkpoint_returns_intervals(tmp_path):
    directory = export_checkpoint(SHIPPED / "set-linear-1d", tmp_path / "mlflow")
    assert "torch==" in (directory / "requirements.txt").read_text()
    pyfunc = import_mlflow().pyfunc.load_model(directory)
    model = ConformalRegressor(InContextRegressor("set-linear-1d"), "auto", random_state=0)
    model.fit(CONTEXT[["x"]][:22], CONTEXT["y"][:22])
    result = pyfunc.predict(CONTEXT, params={"alpha": 0.2})
    assert_same_numbers(result, model, CONTEXT[["x"]][22:], 0.2)


def test_a_checkpoint_that_version_0_1_0_registered_still_predicts(tmp_path):
    (tmp_path / "model.py").write_text(RELEASED_CODE)
    mlflow = import_mlflow()
    mlflow.pyfunc.save_model(
        tmp_path / "mlflow",
        python_model=str(tmp_path / "model.py"),
        artifacts={"checkpoint": str(SHIPPED / "set-linear-1d")},
        pip_requirements=["torch"],
    )
    expected = InContextRegressor("set-linear-1d").fit(CONTEXT[["x"]][:22], CONTEXT["y"][:22])
    actual = mlflow.pyfunc.load_model(tmp_path / "mlflow").predict(CONTEXT)
    assert_array_equal(actual, expected.predict(CONTEXT[["x"]][22:]))


def test_register_and_download(ridge, tmp_path):
    model = ridge[0]
    model.save_model(tmp_path, {"target": "price"})
    (tmp_path / "notes.txt").write_text("private")
    uris = [serving.register_model(tmp_path, "houses", alpha=alpha) for alpha in (0.1, 0.1, 0.2)]
    assert uris == ["models:/houses/1", "models:/houses/1", "models:/houses/2"]
    directory = serving.download_model(uris[0])
    assert [path.name for path in directory.iterdir()] == ["model.zip"]
    loaded = load_model(directory)
    assert loaded.metadata_ == {"target": "price"}
    assert_array_equal(loaded.predict_interval(X).upper, model.predict_interval(X).upper)
    with pytest.raises(InputError, match="not a saved model"):
        serving.register_model(tmp_path / "absent", "houses")


@pytest.mark.parametrize("learner", [Ridge(), DecisionTreeRegressor()], ids=repr)
def test_the_sklearn_flavor_stores_a_model_fitted_on_a_frame(learner, tmp_path):
    flavor, model = import_mlflow().sklearn, ConformalRegressor(learner, "split").fit(X, Y)
    trusted = ["conformal.estimator.ConformalRegressor", "sklearn.tree._tree.Tree"]
    flavor.save_model(model, tmp_path / "model", pip_requirements=[], skops_trusted_types=trusted)
    loaded = flavor.load_model(tmp_path / "model")
    assert_array_equal(loaded.predict_interval(X).upper, model.predict_interval(X).upper)


def test_autologging_creates_no_run_for_the_fits_within_a_conformal_fit(monkeypatch):
    mlflow, runs = import_mlflow(), []

    def start_run(*arguments, **options):
        runs.append(options)
        raise RuntimeError("No tracking store")  # Autologging then calls the original method.

    monkeypatch.setattr(mlflow, "start_run", start_run)
    monkeypatch.setattr(mlflow.tracking.fluent, "start_run", start_run)
    mlflow.sklearn.autolog(silent=True)
    try:
        rows = X[["area"]].to_numpy()[:20]
        for method in ("jackknife+", Full(grid=20)):
            model = ConformalRegressor(DecisionTreeRegressor(max_depth=1), method, n_jobs=1)
            model.fit(rows, Y[:20].to_numpy()).predict_interval(rows[:1])
        assert not runs
        DecisionTreeRegressor().fit(rows, Y[:20])
        assert len(runs) == 1
    finally:
        mlflow.sklearn.autolog(disable=True)
