"""Saved and pickled models over networks: small, self-contained, and equal after loading."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from conformal import ConformalRegressor, load_model
from conformal.errors import DataWarning, InputError
from conformal.methods import Full
from conformal.persistence import MODEL_FILE, UntrustedTypesError, save_model
from conformal.predictors import PlanPredictor
from icl import BatchedMLP, InContextRegressor, TabICL, mlp
from icl.checkpoint import SHIPPED
from icl.weights import Weights

GENERATOR = np.random.default_rng(0)
X, NEW = GENERATOR.normal(size=(16, 1)), GENERATOR.normal(size=(2, 1))
Y = 2 * X[:, 0] + GENERATOR.normal(size=16)


def assert_same_intervals(actual, expected, rows=NEW):
    intervals = [model.predict_interval(rows, 0.3).to_frame() for model in (actual, expected)]
    assert np.isfinite(intervals[1]).all(axis=None)
    assert intervals[0].equals(intervals[1])
    assert_array_equal(actual.predict(rows), expected.predict(rows))


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("tabular", "jackknife+"),
        ("tabular", "split"),
        ("kernel", "jackknife+"),
        ("table", "cv+"),
        ("set-linear-1d", "jackknife+ab"),
        ("gpt2-linear-1d", "jackknife+"),
    ],
)
def test_every_architecture_round_trips(name, method, tmp_path):
    model = ConformalRegressor(InContextRegressor(name, "cpu"), method, random_state=0).fit(X, Y)
    model.save_model(tmp_path)
    assert_same_intervals(load_model(tmp_path), model)
    weight_bytes = (SHIPPED / name / "model.safetensors").stat().st_size
    assert (tmp_path / MODEL_FILE).stat().st_size < weight_bytes + 20_000


@pytest.mark.parametrize(
    ("method", "in_pipeline"),
    [("jackknife+", False), (Full(grid=20), False), ("split", True), ("prefit", False)],
    ids=["jackknife+", "full", "pipeline", "prefit"],
)
def test_a_model_outlives_its_checkpoint_directory(method, in_pipeline, tmp_path):
    checkpoint = shutil.copytree(SHIPPED / "set-linear-1d", tmp_path / "checkpoint")
    learner = InContextRegressor(checkpoint, "cpu")
    learner = make_pipeline(StandardScaler(), learner) if in_pipeline else learner
    model = ConformalRegressor(learner.fit(-X, -Y) if method == "prefit" else learner, method)
    model.fit(X, Y).save_model(tmp_path / "saved")
    pickled = pickle.dumps(model)
    shutil.rmtree(checkpoint)
    for loaded in (load_model(tmp_path / "saved"), pickle.loads(pickled)):
        assert_same_intervals(loaded, model)
        loaded.fit(X, Y)


def test_a_checkpoint_that_changes_after_the_fit_changes_nothing(tmp_path):
    checkpoint = shutil.copytree(SHIPPED / "set-linear-1d", tmp_path / "checkpoint")
    model = ConformalRegressor(InContextRegressor(checkpoint, "cpu"), Full(grid=20)).fit(X, Y)
    expected = model.predict_interval(NEW, 0.3).upper
    shutil.copytree(SHIPPED / "set-cubic-1d", checkpoint, dirs_exist_ok=True)
    model.save_model(tmp_path / "saved")
    assert_array_equal(load_model(tmp_path / "saved").predict_interval(NEW, 0.3).upper, expected)


def test_a_1000_row_tabular_model_is_about_the_size_of_its_data(tmp_path):
    rows = pd.DataFrame(GENERATOR.normal(size=(1000, 3)), columns=["a", "b", "c"])
    model = ConformalRegressor(InContextRegressor()).fit(rows, rows["a"] + np.sin(rows["b"]))
    model.save_model(tmp_path)
    data_bytes = 8 * 1000 * 4
    assert (tmp_path / MODEL_FILE).stat().st_size < data_bytes + 50_000
    assert len(pickle.dumps(model)) < 3 * data_bytes + 100_000


def test_a_different_refit_is_recalibrated_with_a_warning():
    model = ConformalRegressor(InContextRegressor("kernel", "cpu")).fit(X, Y)
    state, loaded = model._predictor.__getstate__(), object.__new__(PlanPredictor)
    vars(state["calibration"].held_out)["mean"] = state["calibration"].held_out.mean + 1
    with pytest.warns(DataWarning, match="differ by up to 1 "):
        loaded.__setstate__(state)
    assert_array_equal(loaded.calibration.scores, model.calibration_.scores)


def test_a_stored_architecture_must_be_a_known_one():
    state = InContextRegressor("kernel", "cpu")._get_weights().__getstate__()
    with pytest.raises(InputError, match="architecture"):
        object.__new__(Weights).__setstate__(state | {"architecture": "my_module:Network"})


def test_a_loaded_learner_reads_no_directory_that_the_file_names(tmp_path):
    save_model(InContextRegressor(tmp_path / "checkpoint"), tmp_path)
    shutil.copytree(SHIPPED / "kernel", tmp_path / "checkpoint")
    with pytest.raises(InputError, match="has no weights"):
        load_model(tmp_path).fit(X, Y)


def test_the_memory_limit_counts_what_the_pickle_omits():
    learner = make_pipeline(StandardScaler(), InContextRegressor())
    limit = 2 * len(X) * len(pickle.dumps(learner.fit(X, Y)))
    with pytest.raises(InputError, match="memory_limit"):
        ConformalRegressor(learner, memory_limit=limit, n_jobs=1).fit(X, Y)


def test_a_trained_mlp_is_not_trained_again(tmp_path, monkeypatch):
    model = ConformalRegressor(BatchedMLP(8, 5, device="cpu")).fit(X, Y)
    model.save_model(tmp_path)
    monkeypatch.delattr(mlp, "_train")
    assert_same_intervals(load_model(tmp_path), model)


def test_a_pretrained_learner_needs_trust(create_pretrained_checkpoint, tmp_path):
    learner = TabICL(create_pretrained_checkpoint("tabicl"), 1, "cpu")
    model = ConformalRegressor(learner, "split").fit(X, Y)
    model.save_model(tmp_path)
    with pytest.raises(UntrustedTypesError, match="TabICL") as error:
        load_model(tmp_path)
    assert_same_intervals(load_model(tmp_path, error.value.names), model)
