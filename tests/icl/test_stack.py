"""The `stack` architecture: its closed forms against refits, and `tabular` on awkward tables."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_friedman1
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor

from conformal import ConformalRegressor, metrics
from conformal.errors import DataWarning, InputError
from conformal.outliers import compute_core_range, find_outliers
from conformal.plans import LeaveOneOut
from conformal.schema import Schema
from icl import InContextRegressor
from icl.networks.stack import network, process
from icl.networks.stack.components import Components
from icl.networks.stack.forest import Forest
from icl.networks.stack.target import CURVATURES, Warp

pytestmark = pytest.mark.filterwarnings("ignore::conformal.errors.DataWarning")
TABULAR = InContextRegressor("tabular", device="cpu")


def create_frame(row_count):
    rng = np.random.default_rng(0)
    level, x = rng.integers(4, size=row_count), rng.normal(size=(row_count, 2))
    y = np.exp(0.5 * x[:, 0] + 0.3 * level + 0.2 * rng.normal(size=row_count))
    x[3::9, 1] = np.nan
    return pd.DataFrame({"level": [f"L{i}" for i in level], "a": x[:, 0], "b": x[:, 1]}), y


def fit_model(X, y, learner=TABULAR, method="jackknife+"):
    return ConformalRegressor(learner, method, random_state=0).fit(X, y)


@torch.no_grad()
def test_components_without_one_or_two_rows_equal_refits():
    X, y = create_frame(24)
    table, folds = Schema.infer(X).read(X), np.arange(1, 20, 2)
    components = Components.fit(None, table[:20], y[:20], folds)
    features, y = components.scaler.transform(table), components.y
    inner, queries = components.predict_inner(), components.predict(features)

    def refit(*removed):
        rows = np.delete(np.arange(20), removed)
        arguments = features.select(rows), y[rows], None
        members = [process.Processes(components.processes.tuned, *arguments)]
        members += [Forest(forest.partition, *arguments) for forest in components.others]
        return np.concatenate([member.predict(features) for member in members])[..., 0]

    for fold, row in enumerate(folds):
        assert_allclose(queries[..., 20:, fold], refit(row)[..., 20:], atol=1e-6)
        for other in (0, 3, fold):
            expected = refit(row, folds[other])[..., folds[other]]
            assert_allclose(inner[..., other, fold], expected, atol=1e-6)


@pytest.mark.parametrize("change", ["label", "negative label", "huge label", "features", "outlier"])
def test_a_fold_is_independent_of_the_row_that_it_leaves_out(change):
    X, y = create_frame(30)
    before = TABULAR.fit_subsets(X[:24], y[:24], LeaveOneOut(), seed=0)
    for row in (y[:24].argmin(), y[:24].argmax()):
        X_changed, y_changed = X[:24].copy(), y[:24].copy()
        if "label" in change:
            y_changed[row] = {"label": 2, "negative label": -3, "huge label": 1e4}[change]
        else:
            X_changed.loc[row] = ["other", -9999 if change == "outlier" else 4, np.nan]
        after = TABULAR.fit_subsets(X_changed, y_changed, LeaveOneOut(), seed=0)
        pairs = [[each.predict(X[24:])[:, row] for each in (before, after)]]
        if "label" in change:
            pairs.append([each.held_out()[row] for each in (before, after)])
        for expected, result in pairs:
            assert_allclose(result.quantiles, expected.quantiles, rtol=1e-5, atol=1e-7)
            assert_allclose(result.mean, expected.mean, rtol=1e-5)


def test_a_held_out_prediction_is_the_folds_prediction_at_that_row():
    X, y = create_frame(24)
    ensemble = TABULAR.fit_subsets(X, y, LeaveOneOut(), seed=0)
    as_queries = ensemble.predict(X)[np.arange(24), np.arange(24)]
    assert_allclose(ensemble.held_out().quantiles, as_queries.quantiles, rtol=1e-5, atol=1e-7)
    assert (np.diff(as_queries.quantiles) >= 0).all()


@pytest.mark.parametrize("curvature", CURVATURES)
def test_warps_invert_inside_and_outside_the_range(curvature):
    warp, y = Warp.fit(np.array([2.0, 3, 9]), curvature), np.linspace(-20, 40, 61)
    assert_allclose(warp.invert(warp.apply(y)), y, atol=1e-7)


def test_units_do_not_matter():
    X, y = make_friedman1(40, 5, random_state=0)
    expected = fit_model(X[:30], y[:30]).predict_interval(X[30:]).to_frame()
    moved = X * [1e-6, 3, 1e7, 1, 1] + [0, -5, 1e8, 273, 0]
    result = fit_model(moved[:30], 1e-3 * y[:30]).predict_interval(moved[30:]).to_frame()
    assert_allclose(result * 1e3, expected, rtol=0.02)


@pytest.mark.parametrize("method", ["jackknife+", "split"])
@pytest.mark.parametrize("value", [0, 0.3, -5e6])
def test_a_constant_target_has_almost_no_width(method, value):
    X, _ = create_frame(24)
    model = fit_model(X[:20], np.full(20, value), method=method)
    assert_allclose(model.predict_interval(X[20:]).to_frame(), value, rtol=1e-9, atol=1e-12)
    assert_array_equal(model.predict(X[20:]), value)


@settings(max_examples=8)
@given(st.integers(2, 14), st.integers(1, 4), st.integers(0, 10**6))
def test_degenerate_tables_give_finite_predictions(row_count, column_count, seed):
    choices = [0, 0, 1, 1 + 1e-12, -3, 1e12]
    values = np.random.default_rng(seed).choice(choices, size=(row_count + 2, column_count + 1))
    X, y = values[:, 1:], values[:, 0]
    ensemble = TABULAR.fit_subsets(X[:row_count], y[:row_count], LeaveOneOut(), seed=0)
    ensemble.held_out().validate()
    for source in (ensemble, ensemble.on_all_rows()):
        assert (np.diff(source.predict(np.vstack([X, 1e30 * X])).validate().quantiles) >= 0).all()


def test_one_bad_cell_changes_little_and_is_named():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(0, 10, (300, 2)), columns=["a", "b"])
    y = 20 + 3 * X["a"] + 5 * np.sin(X["b"]) + 2 * rng.normal(size=300)

    def measure(model):
        result = model.predict_interval(X[100:])
        return np.median([result.upper - result.lower, abs(model.predict(X[100:]) - y[100:])], 1)

    clean = measure(fit_model(X[:100], y[:100]))
    with pytest.warns(DataWarning, match="-9999 of column 'a' is far from all others: row 5"):
        bad_feature = fit_model(X[:100].assign(a=X["a"].mask(X.index == 5, -9999)), y[:100])
    with pytest.warns(DataWarning, match="of the target is far from all others: row 7"):
        bad_target = fit_model(X[:100], y.mask(y.index == 7, 1000 * y)[:100])
    assert (measure(bad_feature) < 1.15 * clean).all() and (
        measure(bad_target) < 1.15 * clean
    ).all()


@pytest.mark.parametrize("kind", ["prices", "counts", "mostly zeros"])
def test_a_non_negative_target_gets_nothing_negative(kind):
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(400, 2)), rng.normal(size=400)
    y = {
        "prices": np.exp(X[:, 0] + 0.7 * noise),
        "counts": rng.poisson(np.exp(X[:, 0])),
        "mostly zeros": 50 * np.maximum(X[:, 0] + 0.5 * noise - 0.95, 0),
    }[kind]
    model = fit_model(X[:100], y[:100])
    result = model.predict_interval(X[100:])
    assert result.lower.min() >= 0 and model.predict(X[100:]).min() >= 0
    assert metrics.coverage(y[100:], result.lower, result.upper) > 0.82


def test_sharp_steps_score_near_boosting():
    scores = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = np.column_stack([rng.normal(size=400), rng.random(400), rng.normal(size=400)])
        y = 10 * (X[:, 0] > 0) + 5 * (X[:, 1] > 0.5) + 0.3 * rng.normal(size=400)
        for learner, method in ((TABULAR, "jackknife+"), (GradientBoostingRegressor(), "cv+")):
            result = fit_model(X[:100], y[:100], learner, method).predict_interval(X[100:])
            scores.append(metrics.interval_score(y[100:], result.lower, result.upper, 0.1))
    assert sum(scores[::2]) < 1.5 * sum(scores[1::2])


@pytest.mark.parametrize("name", ["tabular", "kernel"])
@pytest.mark.parametrize("kind", ["sparse indicators", "categories"])
def test_blocks_keep_coverage_where_held_out_rows_look_unusual(kind, name):
    coverages = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        if kind == "categories":
            row_count, level = 40, rng.integers(20, size=140)
            X = pd.DataFrame({"level": [f"L{i}" for i in level], "x": rng.normal(size=140)})
            signal = rng.normal(size=20)[level]
        else:
            row_count, X = 30, (rng.random((130, 300)) < 0.01) * 1.0
            signal = X @ rng.normal(size=300)
        y = signal + 0.1 * rng.normal(size=len(signal))
        model = fit_model(X[:row_count], y[:row_count], InContextRegressor(name, "cpu"))
        result = model.predict_interval(X[row_count:])
        coverages.append(metrics.coverage(y[row_count:], result.lower, result.upper))
    # Each block of `kernel` lacks some categories, so it covers more than it needs to.
    assert 0.86 < np.mean(coverages) < (0.97 if name == "tabular" else 1)


def test_every_category_is_used():
    rng, levels = np.random.default_rng(0), np.arange(450) % 50
    X = pd.DataFrame({"level": [f"L{i:02}" for i in levels]})
    y = 3 * rng.normal(size=50)[levels] + 0.3 * rng.normal(size=450)
    is_late = levels[250:] >= 32
    result = fit_model(X[:250], y[:250]).predict_interval(X[250:][is_late])
    assert metrics.coverage(y[250:][is_late], result.lower, result.upper) > 0.8
    assert metrics.mean_width(result.lower, result.upper) < 1.5


def test_a_panel_gives_nothing_far_outside_the_labels():
    rng, customers = np.random.default_rng(0), np.arange(120) // 6
    ages, names = rng.integers(20, 70, 20), [f"C{i}" for i in customers]
    X = pd.DataFrame({"customer": names, "month": np.arange(120) % 6 + 1, "age": ages[customers]})
    y = np.exp(4 + 0.8 * rng.normal(size=20)[customers] + 0.15 * rng.normal(size=120))
    first = X[::6]
    new = pd.concat(
        [first.assign(month=7), first.assign(age=ages[::-1]), first.assign(customer="new")]
    )
    model = fit_model(X, y)
    result = model.predict_interval(new)
    assert model.predict(new).max() < 1.1 * y.max()
    assert result.lower.min() >= 0 and result.upper.max() < 2 * y.max()


@pytest.mark.parametrize("noise", [0.7, 3])
def test_a_linear_trend_stays_covered_beyond_the_table(noise):
    coverages, X = [], pd.DataFrame({"year": np.arange(1980, 2031)})
    for seed in range(4):
        y = 2.0 * np.arange(51) + noise * np.random.default_rng(seed).normal(size=51)
        result = fit_model(X[:34], y[:34]).predict_interval(X[34:])
        coverages.append(metrics.coverage(y[34:], result.lower, result.upper))
    assert np.mean(coverages) >= 0.8


def test_a_falling_trend_may_cross_zero_beyond_the_table():
    X, noise = np.arange(51.0)[:, None], np.random.default_rng(0).normal(size=51)
    model = fit_model(X[:34], (19 - 0.5 * X[:, 0] + 0.5 * noise)[:34])
    assert model.predict_interval(X[-1:]).lower < -6


def test_several_outliers_do_not_hide_each_other():
    y = np.random.default_rng(0).uniform(20, 50, 100) * np.where(np.arange(100) < 5, 1000, 1)
    assert find_outliers(y, compute_core_range(y)).tolist() == [True] * 5 + [False] * 95


def test_a_long_fit_uses_every_row_and_beats_boosting(monkeypatch):
    monkeypatch.setattr(network, "MAX_LEAVE_ONE_OUT_ROWS", 200)
    monkeypatch.setattr(network, "VALIDATION_ROWS", 100)
    monkeypatch.setattr(process, "VARIANCE_ROWS", 100)
    monkeypatch.setattr(process, "MAX_FLOAT64_ROWS", 200)
    monkeypatch.setattr(process, "MAX_STEPS", 25)
    X, y = make_friedman1(700, 40, noise=0.3, random_state=0)
    rows = y[:300].argsort()
    ours, boosting = (
        np.abs(model.fit(X[rows], y[rows]).predict(X[300:]) - y[300:]).mean()
        for model in (InContextRegressor(device="cpu"), HistGradientBoostingRegressor())
    )
    assert ours < 0.5 * boosting


@pytest.mark.parametrize(
    "shape, method, groups, message",
    [
        ((2001, 1), "jackknife+", None, 'at most 2,000 rows.*"auto"'),
        ((20_004, 1), "split", None, "at most 10,000"),
        ((20, 501), "jackknife+", None, "at most 500"),
        ((1000, 1), "jackknife+", np.arange(1000) // 2, '500 fits.*"auto"'),
    ],
)
def test_limits_are_refused(shape, method, groups, message):
    with pytest.raises(InputError, match=message):
        ConformalRegressor(TABULAR, method).fit(np.zeros(shape), np.arange(shape[0]), groups)
