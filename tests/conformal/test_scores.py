"""Every score under every method, against the literal definitions."""

from fractions import Fraction
from math import ceil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor
from sklearn.linear_model import BayesianRidge, QuantileRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from conformal import ConformalRegressor, calibrate, prediction_intervals
from conformal.errors import InfiniteIntervalWarning, InputError
from conformal.methods import METHODS, CVPlus, JackknifePlus, JackknifePlusAB, Method, Minmax, Split
from conformal.prediction import Prediction
from conformal.scores import SCORES, Quantile, Score

LEVELS = (0.05, 0.3, 0.5, 0.9)
RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(60, 2)), RNG.normal(size=(4, 2))
Y = X[:, 0] + RNG.exponential(size=60)


def create_prediction(rng, shape, has_quantiles):
    mean, scale = rng.normal(size=shape), rng.exponential(size=shape) + 0.1
    if not has_quantiles:
        return Prediction(mean, scale)
    return Prediction(mean, scale, np.sort(3 * rng.normal(size=(*shape, 4))), LEVELS)


def find_endpoint(score, prediction, threshold, sign):
    """The outermost target on one side whose one-sided score is at most the threshold."""
    score = type(score)(**{**vars(score), "side": "upper" if sign > 0 else "lower"})
    inner, outer = -sign * 1e6, sign * 1e6
    for _ in range(70):
        middle = (inner + outer) / 2
        is_accepted = score.compute(np.asarray(middle), prediction) <= threshold
        inner, outer = (middle, outer) if is_accepted else (inner, middle)
    return inner


@pytest.mark.parametrize(
    "method", [JackknifePlus(), CVPlus(3), JackknifePlusAB(), Split(), Minmax()]
)
@pytest.mark.parametrize("side", ["both", "lower", "upper"])
@pytest.mark.parametrize("name", SCORES)
def test_endpoints_equal_a_search_over_targets(name, side, method):
    rng, row_count = np.random.default_rng(1), 14
    subsets, y = method.plan.draw(row_count, 0), rng.normal(size=row_count)
    held_out = create_prediction(rng, subsets.calibration.shape, side != "lower")
    query = create_prediction(rng, (1, subsets.n_models), side != "lower")
    calibration = calibrate(subsets, y, held_out, name)
    result = prediction_intervals(method, calibration, query, 0.4, side=side)
    expected, query = {-1: -np.inf, 1: np.inf}, calibration.score.prepare(query)
    for score, alpha, tail_side in calibration.score.get_tails(0.4, side):
        scores = score.compute(y[subsets.calibration], calibration.held_out)
        rank = ceil((1 - Fraction(str(alpha))) * (len(scores) + 1)) - 1
        for sign in {"both": (-1, 1), "lower": (-1,), "upper": (1,)}[tail_side]:
            if isinstance(method, Split | Minmax):
                pairs, index = [([m], np.sort(scores)[rank]) for m in range(subsets.n_models)], -1
            else:
                unseen = [subsets.unseen(m) for m in range(subsets.n_models)]
                models = [[m for m, rows in enumerate(unseen) if i in rows] for i in range(14)]
                pairs, index = zip(models, scores, strict=True), rank
            candidates = [
                sign * find_endpoint(score, query[0, ms].map_arrays(lambda a: a.mean(0)), t, sign)
                for ms, t in pairs
            ]
            expected[sign] = sign * np.sort(candidates)[index]
    assert_allclose([result.lower[0], result.upper[0]], [expected[-1], expected[1]], atol=1e-6)


@given(seed=st.integers(0, 10**6), has_ties=st.booleans(), name=st.sampled_from(list(SCORES)))
def test_a_target_lies_in_the_interval_at_its_own_score(seed, has_ties, name):
    rng, score = np.random.default_rng(seed), SCORES[name]()
    prediction, y = create_prediction(rng, (50,), True), 5 * rng.normal(size=50)
    if has_ties:
        prediction, y = prediction.map_arrays(np.ceil), np.ceil(y / 3)
    prediction = score.prepare(prediction)
    lower, upper = score.invert(score.compute(y, prediction), prediction)
    assert ((lower - 1e-12 <= y) & (y <= upper + 1e-12)).all()
    assert_allclose(np.minimum(y - lower, upper - y), 0, atol=1e-6)


def test_a_point_mass_scores_low_and_bounds_the_interval_exactly():
    prediction = Prediction(np.zeros(2), None, np.tile([0, 0, 0, 5.0], (2, 1)), LEVELS)
    score = SCORES["distribution"]()
    assert_allclose(score.compute(np.array([0, 5.0]), prediction), [0, 1.281552], atol=1e-6)
    assert (score.invert(np.asarray(1.5), prediction)[0] == 0).all()


@given(seed=st.integers(0, 10**6), spread=st.sampled_from([0, 0.01, 1]), weighted=st.booleans())
def test_windows_are_exact_for_negative_scores(seed, spread, weighted):
    rng, subsets = np.random.default_rng(seed), JackknifePlus().plan.draw(39, 0)
    y, weights = rng.normal(size=39) - 3, rng.integers(1, 4, 39) if weighted else np.ones(39, int)
    query = Prediction(spread * rng.normal(size=(5, 39)), np.exp(spread * rng.normal(size=(5, 39))))
    calibration = calibrate(subsets, y, Prediction(np.zeros(39), np.ones(39)), "normalized")
    options = {"weights": weights, "query_weights": np.ones(5)} if weighted else {}
    result = prediction_intervals("jackknife+", calibration, query, 0.25, side="upper", **options)
    candidates = np.sort((query.mean + query.scale * y).repeat(weights, axis=1))
    assert_allclose(result.upper, candidates[:, ceil(0.75 * (weights.sum() + 1)) - 1])


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("method", METHODS)
def test_several_levels_equal_single_calls_and_sides_are_half_lines(method, name):
    model = ConformalRegressor(BayesianRidge(), method, score=name, random_state=0)
    model.fit(X[:24], Y[:24])
    queries = NEW[:1] if method == "full" else NEW
    wide, narrow = model.predict_interval(queries, [0.2, 0.5])
    assert_array_equal(narrow.to_frame(), model.predict_interval(queries, 0.5).to_frame())
    assert np.isfinite(wide.to_frame()).all(axis=None)
    assert (wide.upper - wide.lower > narrow.upper - narrow.lower).all()
    upper = model.predict_interval(queries, 0.2, side="upper")
    assert np.isneginf(upper.lower).all() and np.isfinite(upper.upper).all()
    assert upper.infinite_share == 0
    assert upper.guarantee.coverage == pytest.approx(wide.guarantee.coverage, abs=0.25)


@pytest.mark.parametrize("constant", np.arange(31, 70) / 100)
def test_rounding_excludes_no_tied_target(constant):
    subsets, y = Split().plan.draw(40, 0), np.tile([0.1, 0.9], 20)
    calibration = calibrate(subsets, y, Prediction(np.full(20, constant)))
    result = prediction_intervals("split", calibration, Prediction(np.full((1, 1), constant)))
    assert result.lower <= 0.1 and result.upper >= 0.9


def test_signed_scores_follow_skew_and_need_twice_the_rows():
    model = ConformalRegressor(score="signed", random_state=0).fit(X, Y)
    result, center = model.predict_interval(NEW), model.predict(NEW)
    assert (result.upper - center > 1.3 * (center - result.lower)).all()
    assert result.guarantee.coverage == pytest.approx(0.8)
    with pytest.warns(InfiniteIntervalWarning, match="19 rows are needed"):
        model.fit(X[:18], Y[:18]).predict_interval(NEW)


def test_an_empty_quantile_set_is_a_point():
    subsets, levels = Split().plan.draw(40, 0), (0.05, 0.95)
    held_out = Prediction(np.zeros(20), None, np.tile([-9.0, 9], (20, 1)), levels)
    query = Prediction(np.zeros((1, 1)), None, np.array([[[1.0, 2]]]), levels)
    calibration = calibrate(subsets, np.zeros(40), held_out, "quantile")
    result = prediction_intervals("split", calibration, query)
    assert_allclose([result.lower, result.upper], 1.5)


@pytest.mark.parametrize(
    "learner, expected",
    [
        (Ridge(), "absolute"),
        (BayesianRidge(), "normalized"),
        (make_pipeline(StandardScaler(), BayesianRidge()), "normalized"),
        (GradientBoostingRegressor(n_estimators=2), "absolute"),
        (GradientBoostingRegressor(loss="quantile", n_estimators=2), "quantile"),
        (
            make_pipeline(HistGradientBoostingRegressor("quantile", quantile=0.5, max_iter=2)),
            "quantile",
        ),
        (QuantileRegressor(alpha=0), "quantile"),
    ],
)
def test_auto_takes_the_best_declared_output(learner, expected):
    assert ConformalRegressor(learner, "split").fit(X, Y).score_.name == expected


def test_a_pipelines_own_scale_is_used():
    bare, wrapped = (
        ConformalRegressor(learner, "cv+", score="normalized", random_state=0).fit(X, Y)
        for learner in (BayesianRidge(), make_pipeline(BayesianRidge()))
    )
    assert_allclose(wrapped.predict_interval(NEW).upper, bare.predict_interval(NEW).upper)


def test_a_regressor_that_predicts_any_quantiles_is_fitted_once():
    class Empirical:
        def fit(self, X, y):
            self.y = y

        def predict(self, X, quantiles=0.5):
            return np.tile(np.quantile(self.y, quantiles), (len(X), 1))

    model = ConformalRegressor(Empirical(), "split", shuffle=False).fit(X, Y)
    assert model.score_.name == "distribution"
    result = model.predict_interval(NEW[:1], 0.2)
    is_inside = (result.lower <= Y[30:]) & (Y[30:] <= result.upper)
    assert is_inside.sum() == ceil(0.8 * 31)


def test_a_score_of_the_users_own():
    class Squared(Score):
        def compute(self, y, prediction):
            return (y - prediction.mean) ** 2

        def invert(self, threshold, prediction):
            return prediction.mean - threshold**0.5, prediction.mean + threshold**0.5

    for method in ("split", "jackknife+", "jackknife+ab"):
        own, absolute = (
            ConformalRegressor(method=method, score=score, random_state=0).fit(X, Y)
            for score in (Squared(), "absolute")
        )
        assert_allclose(*(model.predict_interval(NEW).to_frame() for model in (own, absolute)))


@pytest.mark.parametrize("uses_mixin", [False, True])
@pytest.mark.parametrize("base", [Method, JackknifePlus, CVPlus, Minmax, Split])
def test_a_method_that_changes_its_endpoints_inherits_no_guarantee(base, uses_mixin):
    class Mixin:
        def ends(self, calibration, query, level):
            return np.stack([query.mean[:, 0]] * 2)

    class ZeroWidth(*((Mixin, base) if uses_mixin else (base,))):
        if not uses_mixin:
            ends = Mixin.ends

    model = ConformalRegressor(method=ZeroWidth()).fit(X, Y)
    guarantee = model.predict_interval(NEW).guarantee
    assert guarantee.coverage is None and guarantee.startswith("No guarantee")
    with pytest.raises(InputError, match="only two-sided"):
        model.predict_interval(NEW, side="upper")


@pytest.mark.parametrize("method", ["split", "jackknife+", "full"])
def test_bounds_clip_every_output(method):
    y = np.maximum(Y, 0)
    free, bounded = (
        ConformalRegressor(method=method, bounds=bounds, random_state=0).fit(X, y)
        for bounds in (None, (0, None))
    )
    queries = np.vstack([NEW, [-9, 0]])
    expected = free.predict_interval(queries).to_frame()
    assert expected["upper"].min() < 0
    assert_array_equal(bounded.predict_interval(queries).to_frame(), expected.clip(0))
    assert_array_equal(bounded.predict(queries), free.predict(queries).clip(0))
    assert (bounded.predict_interval(queries, side="upper").lower == 0).all()


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("method", ["split", "cv+", "jackknife+ab"])
def test_quantiles_are_finite_increasing_calibrated_and_inverse_to_the_cdf(method, name):
    rng = np.random.default_rng(2)
    x = rng.uniform(size=(2500, 1))
    y = x[:, 0] + rng.exponential(size=2500)
    learner = BayesianRidge() if method == "jackknife+ab" else QuantileRegressor(alpha=0)
    model = ConformalRegressor(learner, CVPlus(2) if method == "cv+" else method, score=name)
    model.set_params(random_state=0).fit(x[:500], y[:500])
    levels = np.array([1e-9, 0.1, 0.5, 0.9, 1 - 1e-9])
    quantiles = model.predict_quantiles(x[500:], levels)
    assert np.isfinite(quantiles).all() and (np.diff(quantiles) > 0).all()
    assert_allclose((y[500:, None] <= quantiles).mean(axis=0), levels, atol=0.07)
    assert_allclose(model.predict_cdf(x[500:], quantiles) - levels, 0, atol=1e-6)
    assert_array_equal(model.predict_cdf(x[:1], [-np.inf, np.inf]), [[0, 1]])


@pytest.mark.parametrize(
    "act, message",
    [
        (lambda model: model.set_params(bounds=(1, 0)).fit(X, Y), "must be below"),
        (lambda model: model.set_params(bounds=(np.nan, 0)).fit(X, Y), "must be below"),
        (lambda model: model.set_params(bounds=0).fit(X, Y), "two numbers"),
        (lambda model: model.set_params(bounds=(0, None)).fit(X, Y), "contradicts bounds"),
        (lambda model: model.predict_interval(NEW, []), "empty list"),
        (lambda model: model.predict_interval(NEW, [0.1, 1]), "alpha must"),
        (lambda model: model.predict_interval(NEW, side="left"), "side must"),
        (lambda model: model.predict_quantiles(NEW, [0.9, 0.1]), "must increase"),
        (lambda model: model.predict_quantiles(NEW, [0, 0.5]), "strictly between"),
        (lambda model: model.predict_cdf(NEW, [np.nan]), "NaN"),
        (lambda model: model.predict_cdf(NEW, np.zeros((3, 2))), "of shape"),
        (lambda model: model.set_params(method="full").fit(X, Y).predict_cdf(NEW, 0), "split"),
        (lambda model: Quantile(levels=[0.5]), "at least two"),
    ],
)
def test_contradictory_options_get_a_clear_message(act, message):
    with pytest.raises(InputError, match=message):
        act(ConformalRegressor().fit(X, Y))
