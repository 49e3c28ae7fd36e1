"""Tables, targets and learners as users really pass them."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor, StackingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import BayesianRidge, LinearRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from conformal import ConformalRegressor, estimate_likelihood_ratio, metrics
from conformal.duplicates import find_copies
from conformal.errors import DataWarning, InfiniteIntervalWarning, InputError
from conformal.learner import Capabilities
from conformal.methods import CVPlus, Full, JackknifePlus, Split, choose_method
from conformal.schema import Schema

pytestmark = pytest.mark.filterwarnings("ignore::conformal.errors.DataWarning")


def create_line(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(0, 10, (row_count, 2)), columns=["a", "b"])
    return X, 20 + 3 * X["a"] - X["b"] + rng.normal(size=row_count)


def predict_frame(X, y, X_new, learner=None, method="jackknife+", **options):
    model = ConformalRegressor(learner, method, random_state=0).fit(X, y, **options)
    return model.predict_interval(X_new).to_frame()


X, Y = create_line(50)
NEW, Y_NEW = create_line(400, seed=1)


@pytest.mark.parametrize(
    "rows",
    [
        np.tile(range(50), 2),
        np.tile(range(50), 5),
        np.r_[:50, :25],
        np.r_[:50, 7],
        np.r_[:50, :50, :9],
    ],
)
@pytest.mark.parametrize("convert", [pd.DataFrame, np.asarray, sparse.csr_array])
def test_copied_rows_give_the_result_of_the_distinct_rows(rows, convert):
    with pytest.warns(DataWarning, match=f"Left out {len(rows) - 50} of {len(rows)} rows"):
        result = predict_frame(convert(X.iloc[rows]), Y.to_numpy()[rows], convert(NEW), None, "cv+")
    assert_array_equal(result, predict_frame(convert(X), Y, convert(NEW), None, "cv+"))


@pytest.mark.parametrize("kind", ["source", "identifier", "single precision"])
def test_copies_that_differ_in_a_detail_are_found(kind):
    first, second = {
        "source": (X.assign(source="a.csv"), X.assign(source="b.csv")),
        "identifier": (X.assign(id=range(50)), X.assign(id=range(50, 100))),
        "single precision": (X, X.astype("float32")),
    }[kind]
    assert find_copies(pd.concat([first, second]), np.tile(Y, 2)).tolist() == [0] * 50 + [1] * 50


def test_serial_numbers_are_left_out_and_years_are_not():
    schema = Schema.infer(X.assign(Obs=range(1001, 1051), year=range(1971, 2021)))
    assert list(schema.dropped) == ["Obs"]


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_a_constant_column_is_named_for_arrays_and_pipelines(convert):
    model = ConformalRegressor(make_pipeline(Ridge()), "split").fit(convert(X.assign(site=1)), Y)
    with pytest.warns(DataWarning, match="Column (2|'site') is constant in training"):
        model.predict_interval(convert(NEW.assign(site=2)))


def test_a_polars_frame_without_an_unused_column_stays_polars():
    polars = pytest.importorskip("polars")
    model = ConformalRegressor(by=lambda rows: rows.get_column("a") > 5, random_state=0)
    expected = model.fit(polars.from_pandas(X), Y).predict_interval(polars.from_pandas(NEW))
    model.fit(polars.from_pandas(X.assign(id=range(50))), Y)
    assert_allclose(model.predict_interval(polars.from_pandas(NEW)).upper, expected.upper)


def test_copies_are_found_beside_a_counter_and_names():
    named = X.assign(name=[f"item {i}" for i in range(50)]).round(1)
    twice = pd.concat([named, named], ignore_index=True).assign(Obs=range(1, 101))
    new = NEW.assign(name="other", Obs=range(1, 401))
    with pytest.warns(DataWarning, match="'Obs' .a row counter"):
        result = predict_frame(twice, np.tile(Y, 2), new)
    assert_allclose(result, predict_frame(X.round(1), Y, NEW))


@pytest.mark.parametrize("row_count", [40, 100, 1000])
@pytest.mark.parametrize("kind", ["ratings", "noiseless", "rounded", "zeros", "counts"])
def test_repeats_that_chance_explains_stay(kind, row_count):
    fractions = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X, noise = rng.integers(5, size=(row_count, 2)) * 1.0, rng.normal(size=row_count)
        if kind == "zeros":
            X = rng.normal(size=X.shape) * (noise > -0.5)[:, None]
        y = {
            "ratings": rng.integers(1, 6, row_count) * 1.0,
            "rounded": (X @ [1, 3] + 0.2 * noise).round(1),
            "counts": rng.poisson(0.3 * abs(X[:, 0])) * 1.0,
        }.get(kind, X @ [1, np.pi])
        fractions.append(find_copies(X, y).mean())
    assert np.mean(fractions) < 0.01


@pytest.mark.parametrize("atom_count", [3, 8, 30])
def test_point_masses_that_look_like_copies_stay_covered(atom_count):
    coverages = []
    for seed in range(10):
        rng, (rows, y) = np.random.default_rng(seed), create_line(600, seed)
        atoms = rng.uniform(0, 40, (atom_count, 3))[rng.integers(atom_count, size=600)]
        is_atom = rng.random(600) < 0.3
        rows[is_atom], y[is_atom] = atoms[is_atom, :2] / 4, atoms[is_atom, 2]
        result = predict_frame(rows[:200], y[:200], rows[200:])
        coverages.append(metrics.coverage(y[200:], result["lower"], result["upper"]))
    assert np.mean(coverages) > 0.88


def test_copies_of_coarse_features_are_found_by_a_continuous_target():
    rng, rows = np.random.default_rng(0), np.r_[:75, :25]
    assert find_copies(rng.integers(3, size=(75, 2))[rows], rng.normal(size=75)[rows]).sum() == 25


@pytest.mark.parametrize("library", ["polars", "arrow", "lazy"])
@pytest.mark.parametrize("method", ["cv+", Full(16)])
@pytest.mark.parametrize(
    "learner", [Ridge(), make_pipeline(make_column_transformer((StandardScaler(), ["a"])), Ridge())]
)
def test_any_frame_behaves_as_pandas_does(learner, method, library):
    polars = pytest.importorskip("polars")
    convert = {"polars": polars.from_pandas, "arrow": pa.table, "lazy": polars.LazyFrame}[library]
    train, new = (
        rows.assign(size=np.where(rows["b"] > 4, "big", "small")) for rows in (X, NEW[:2])
    )
    model = ConformalRegressor(learner, method, by="size", random_state=0)
    expected = model.fit(train, Y).predict_interval(new).to_frame()
    reordered = new[["size", "b", "a"]]
    assert_allclose(model.predict_interval(convert(reordered)).to_frame(), expected)
    model.fit(convert(train), polars.Series(Y))
    for rows in (convert(reordered), reordered):
        assert_allclose(model.predict_interval(rows).to_frame(), expected)


@pytest.mark.parametrize("method", ["jackknife+", "split", "full", "auto", "prefit"])
@pytest.mark.parametrize("wrap", [lambda model: model, make_pipeline])
def test_a_frozen_model_is_never_refitted_and_all_rows_calibrate(wrap, method):
    forest = RandomForestRegressor(3, random_state=0).fit(NEW, Y_NEW)
    result = ConformalRegressor(wrap(FrozenEstimator(forest)), method).fit(X, Y).predict_interval(X)
    assert_allclose(result.upper, forest.predict(X) + np.sort(abs(Y - forest.predict(X)))[45])
    assert result.method == "prefit" and result.guarantee.coverage == 0.9
    assert "must be new to the pretrained model" in result.guarantee


def test_prefit_takes_a_fitted_model_with_its_own_scale():
    fitted = BayesianRidge().fit(NEW, Y_NEW)
    model = ConformalRegressor(fitted, "prefit").fit(X, Y)
    mean, scale = fitted.predict(X, return_std=True)
    assert_allclose(
        model.predict_interval(X).upper, mean + scale * np.sort(abs(Y - mean) / scale)[45]
    )
    assert "95% of training sets" in model.predict_interval(X, delta=0.05).guarantee
    with pytest.raises(InputError, match="needs a fitted model"):
        clone(model).fit(X, Y)
    with pytest.raises(InputError, match="return_std"):
        ConformalRegressor(Ridge().fit(X, Y), "prefit", score="normalized").fit(X, Y)


@pytest.mark.parametrize(
    "capabilities, row_count, expected",
    [
        (Capabilities(), 200, JackknifePlus()),
        (Capabilities(), 201, CVPlus()),
        (Capabilities(), 100_000, Split(0.2)),
        (Capabilities(max_rows=10_000), 100_000, Split(0.9)),
        (Capabilities(max_rows=100), 150, Split(0.5)),
    ],
)
def test_auto_follows_the_learners_limits(capabilities, row_count, expected):
    assert choose_method(capabilities, row_count, None) == expected


def test_auto_does_not_split_a_few_large_groups():
    assert choose_method(Capabilities(), 5000, 12) == CVPlus()


def test_a_column_that_is_left_out_is_not_required():
    model = ConformalRegressor().fit(X.assign(name=[f"item {i}" for i in range(50)]), Y)
    assert_array_equal(model.predict(NEW), model.predict(NEW.assign(name="other")))


def test_auto_keeps_jackknife_plus_for_a_closed_form():
    learners = Ridge(), DecisionTreeRegressor()
    names = [ConformalRegressor(each, "auto").fit(NEW, Y_NEW).method_.name for each in learners]
    assert names == ["jackknife+", "cv+"]


def test_an_ensemble_too_large_for_memory_is_refused_after_one_fit(monkeypatch):
    fit_sizes, fit = [], RandomForestRegressor.fit
    monkeypatch.setattr(
        RandomForestRegressor, "fit", lambda self, X, y: fit_sizes.append(len(y)) or fit(self, X, y)
    )
    with pytest.raises(InputError, match=r'about [\d.]+ GB.*method="auto"'):
        ConformalRegressor(RandomForestRegressor()).fit(*create_line(1000))
    assert fit_sizes == [999]


@pytest.mark.parametrize("missing_count", [0, 4, 5, 6])
def test_rows_with_a_missing_value_stay_covered(missing_count):
    coverages = []
    for seed in range(10):
        train, y = create_line(100, seed + 2)
        train.loc[: missing_count - 1, "a"] = np.nan
        with pytest.warns(DataWarning, match="Widened.*in 'a'"):
            result = predict_frame(train, y, NEW.assign(a=np.nan))
        coverages.append(metrics.coverage(Y_NEW, result["lower"], result["upper"]))
    assert np.mean(coverages) > 0.9


def test_widening_fades_without_a_step_and_ignores_other_queries():
    new, widths = NEW[:20].assign(a=[np.nan, 5.0] * 10), []
    for missing_count in range(3, 17):
        train, y = create_line(100)
        train.loc[: missing_count - 1, "a"] = np.nan
        model = ConformalRegressor(random_state=0).fit(train, y)
        result = model.predict_interval(new).to_frame()
        widths.append((result["upper"] - result["lower"])[::2].mean())
        assert_allclose(model.predict_interval(new[4:7]).to_frame(), result[4:7])
    assert np.abs(np.diff(np.log(widths))).max() < 0.25 and widths[-1] < 0.8 * widths[0]


def test_a_missing_value_that_other_columns_determine_costs_little():
    train, y = create_line(400)
    model = ConformalRegressor(random_state=0).fit(train.assign(c=train["a"]), y)
    new = NEW.assign(c=NEW["a"], a=np.nan)
    result = model.predict_interval(new)
    assert metrics.mean_width(result.lower, result.upper) < 12  # 33 without column c.
    assert np.abs(model.predict(new) - Y_NEW).mean() < 1.1


@pytest.mark.parametrize("values", [(1.0, 2.0), ("old", "new"), (False, True)])
def test_another_value_in_a_constant_column_is_named(values):
    model = ConformalRegressor().fit(X.assign(site=values[0]), Y)
    with warnings.catch_warnings(action="error"):
        model.predict_interval(NEW.assign(site=values[0]))
    with pytest.warns(DataWarning, match="'site' is constant in training"):
        model.predict_interval(NEW.assign(site=values[1]))


def test_rows_outside_the_support_of_a_ratio_are_named_and_infinite():
    new = NEW.assign(a=1.5 * NEW["a"])
    model = ConformalRegressor().fit(*create_line(300, seed=2))
    ratio = estimate_likelihood_ratio(create_line(300, seed=2)[0], new)
    with pytest.warns(DataWarning, match="outside.*'a'"), pytest.warns(InfiniteIntervalWarning):
        result = model.predict_interval(new, likelihood_ratio=ratio)
    assert np.isinf(result.upper[new["a"] > 10]).all()
    assert np.isfinite(result.upper[new["a"] < 9]).all()


@pytest.mark.parametrize("name", ["y", "groups", "sample_weight"])
def test_series_in_another_order_are_refused(name):
    arguments = {"y": Y, "groups": pd.Series(range(50)), "sample_weight": Y * 0 + 1}
    with pytest.raises(InputError, match=f"X and {name} have the same index labels"):
        ConformalRegressor().fit(X, **arguments | {name: arguments[name][::-1]})


@pytest.mark.parametrize(
    "y",
    [
        pd.to_timedelta(Y.where(Y.index != 3), unit="s"),
        pd.to_timedelta(Y.where(Y.index != 3), unit="s").to_numpy(),
        pd.to_datetime(Y.where(Y.index != 3), unit="D").to_numpy(),
        np.ma.masked_array(Y, Y.index == 3),
        [None if index == 3 else value for index, value in Y.items()],
        pd.Categorical(Y.round().where(Y.index != 3)),
    ],
)
def test_a_missing_target_of_any_type_is_refused(y):
    with pytest.raises(InputError, match="The target is NaN in row 3"):
        ConformalRegressor().fit(X, y)


@pytest.mark.parametrize(
    "learner", [Ridge(), make_pipeline(HistGradientBoostingRegressor(max_iter=2))]
)
def test_the_target_among_the_columns_is_named(learner):
    with pytest.warns(DataWarning, match="'price' equals the target"):
        model = ConformalRegressor(learner, "split").fit(X.assign(price=Y), Y)
    with pytest.raises(InputError, match="'price' equals the target in training"):
        model.predict_interval(NEW.assign(price=np.nan))


def test_numbered_labels_are_categories():
    labels = np.where(X["a"] > 9, "2. Large", "1. Small")
    assert Schema.infer(X.assign(size=labels)).columns[2].kind == "category"


def test_stacking_with_its_default_final_estimator():
    stack = StackingRegressor([("ridge", Ridge()), ("tree", DecisionTreeRegressor())], cv=2)
    result = predict_frame(X, Y, NEW, stack, CVPlus(3))
    assert metrics.coverage(Y_NEW, result["lower"], result["upper"]) > 0.8


@pytest.mark.parametrize("convert", [list, np.array, pd.Series])
@pytest.mark.parametrize("method", ["cv+", Full(16)])
def test_a_list_of_texts(convert, method):
    texts = [f"{'good' if value > 30 else 'bad'} item{index}" for index, value in Y.items()]
    learner = make_pipeline(TfidfVectorizer(), Ridge())
    result = predict_frame(convert(texts), Y, convert(["good thing", "bad"]), learner, method)
    assert np.isfinite(result).all(axis=None) and result["upper"].is_monotonic_decreasing


def test_an_array_with_three_axes():
    learner = make_pipeline(FunctionTransformer(lambda a: a.reshape(len(a), -1)), Ridge())
    result = predict_frame(X.to_numpy()[:, None], Y, NEW.to_numpy()[:, None], learner, "cv+")
    assert_allclose(result, predict_frame(X, Y, NEW, method="cv+"))


@pytest.mark.parametrize(
    "learner",
    [PoissonRegressor(), TransformedTargetRegressor(Ridge(), func=np.log, inverse_func=np.exp)],
)
def test_full_conformal_with_a_learner_that_rejects_negative_labels(learner):
    result = predict_frame(X / 10, Y / 10, NEW[:2] / 10, learner, Full(32))
    assert (result["lower"] < Y_NEW[:2] / 10).all() and (result["upper"] > Y_NEW[:2] / 10).all()
    assert (result["upper"] < 20).all()


def test_full_conformal_keeps_the_training_categories():
    train = X.assign(kind=pd.Categorical(["a", "b"] * 25))
    new = NEW[:1].assign(kind=pd.Categorical(["b"]))
    learner = HistGradientBoostingRegressor(max_iter=2)
    result, expected = (
        predict_frame(train, Y, rows, learner, Full(16))
        for rows in (new, new.astype({"kind": train["kind"].dtype}))
    )
    assert_array_equal(result, expected)


def test_full_conformal_with_categories_equals_the_grid():
    class Refitted(Ridge):
        pass

    Refitted.__module__ = Ridge.__module__
    train = X.assign(kind=["rare", *"abcdefg" * 7])
    new = NEW[:2].assign(kind=["a", "b"])
    exact, grid = (predict_frame(train, Y, new, each, Full(200)) for each in (Ridge(), Refitted()))
    assert_allclose(exact, grid, atol=0.01)


@pytest.mark.parametrize("method", ["split", "jackknife+", "full"])
def test_a_learner_that_predicts_two_columns_is_named(method):
    class TwoColumns(LinearRegression):
        def predict(self, X):
            return np.column_stack([super().predict(X)] * 2)

    with pytest.raises(InputError, match=r"predicted shape \(\d+, 2\)"):
        predict_frame(X, Y, NEW[:1], TwoColumns(), method)


def test_fit_parameters_reach_the_learner_and_follow_their_rows():
    class Checked(Ridge):
        def fit(self, X, y, eval_set, sample_weight):
            assert len(eval_set[0][0]) == 50
            assert_array_equal(sample_weight, X["a"])
            return super().fit(X, y, sample_weight)

    options = {"eval_set": [(X, Y)], "sample_weight": X["a"].tolist()}
    result = predict_frame(X, Y, NEW, Checked(), "cv+", **options)
    assert_allclose(result, predict_frame(X, Y, NEW, Ridge(), "cv+", sample_weight=X["a"]))
    assert not np.allclose(result, predict_frame(X, Y, NEW, Ridge(), "cv+"))
    with pytest.raises(InputError, match="no sample_weight for it"):
        predict_frame(X, Y, NEW, Ridge(), "full", sample_weight=X["a"])


def test_a_generator_is_a_random_state():
    first, second, third = (
        ConformalRegressor(random_state=np.random.default_rng(seed)).fit(X, Y).order_.tolist()
        for seed in (0, 0, 1)
    )
    assert first == second != third
    for invalid in (-1, "seed"):
        with pytest.raises(InputError, match="random_state must"):
            ConformalRegressor(random_state=invalid).fit(X, Y)
