"""Split conformal against MAPIE and crepes, given the same training and calibration rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import BayesianRidge, QuantileRegressor, Ridge

from conformal import ConformalRegressor
from conformal.methods import Split
from conformal.scores import Quantile

TRAINING_COUNT = 120


@pytest.fixture
def mapie():
    return pytest.importorskip("mapie.regression")


@pytest.fixture
def crepes():
    return pytest.importorskip("crepes")


def draw_rows(row_count, seed):
    """Skewed noise whose scale grows with the first feature."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 3, size=(row_count, 3))
    return X, X @ [1, -2, 0.5] + (2 + X[:, 0]) * rng.exponential(size=row_count)


def get_stratum(X):
    return X[:, 0].astype(int)


def fit_split(learner, training, calibration, **options):
    """Without the shuffle, the last rows calibrate."""
    X, y = (np.concatenate(parts) for parts in zip(training, calibration, strict=True))
    method = Split(len(calibration[1]) / len(y))
    return ConformalRegressor(learner, method, shuffle=False, n_jobs=1, **options).fit(X, y)


def predict_endpoints(model, X, alpha):
    return model.predict_interval(X, alpha).to_frame().to_numpy()


def fit_cqr_pair(mapie, learner, training, calibration, alpha):
    score = Quantile((alpha / 2, 0.5, 1 - alpha / 2))
    peer = mapie.ConformalizedQuantileRegressor(learner, confidence_level=1 - alpha)
    peer.fit(*training).conformalize(*calibration)
    return fit_split(learner, training, calibration, score=score), peer


@pytest.mark.parametrize("calibration_count", [39, 100])
@pytest.mark.parametrize("alpha", [0.1, 0.25])
@pytest.mark.parametrize(
    "learner",
    [
        QuantileRegressor(alpha=0.01),
        GradientBoostingRegressor(loss="quantile", n_estimators=8, max_depth=2, random_state=0),
    ],
    ids=["linear", "boosting"],
)
def test_cqr_matches_mapie_symmetric_correction(mapie, learner, alpha, calibration_count):
    training, calibration = draw_rows(TRAINING_COUNT, 0), draw_rows(calibration_count, 1)
    queries, _ = draw_rows(50, 2)
    model, peer = fit_cqr_pair(mapie, learner, training, calibration, alpha)
    expected = peer.predict_interval(queries, symmetric_correction=True)[1][..., 0]
    assert_allclose(predict_endpoints(model, queries, alpha), expected, atol=1e-9)


def test_cqr_sorts_crossed_quantiles_unlike_mapie(mapie):
    training, calibration = draw_rows(TRAINING_COUNT, 0), draw_rows(100, 1)
    model, peer = fit_cqr_pair(mapie, QuantileRegressor(alpha=0), training, calibration, 0.1)
    # The fitted quantiles converge as the first feature decreases, and then cross.
    queries = np.array([[-20.0, 1, 1]])
    lower, upper = peer.predict_interval(queries, symmetric_correction=True)[1][0, :, 0]
    assert lower > upper
    endpoints = predict_endpoints(model, queries, 0.1)[0]
    assert endpoints[0] < endpoints[1]
    assert endpoints.mean() == pytest.approx((lower + upper) / 2)


@pytest.mark.parametrize("calibration_count", [39, 100])
@pytest.mark.parametrize("alpha", [0.1, 0.25])
def test_prefit_matches_mapie(mapie, alpha, calibration_count):
    fitted = Ridge().fit(*draw_rows(TRAINING_COUNT, 0))
    calibration, (queries, _) = draw_rows(calibration_count, 1), draw_rows(50, 2)
    peer = mapie.SplitConformalRegressor(fitted, confidence_level=1 - alpha, prefit=True)
    means, expected = peer.conformalize(*calibration).predict_interval(queries)
    model = ConformalRegressor(fitted, "prefit").fit(*calibration)
    assert_allclose(predict_endpoints(model, queries, alpha), expected[..., 0], atol=1e-9)
    assert_allclose(model.predict(queries), means, atol=1e-9)


@pytest.mark.parametrize("calibration_count", [39, 100])
@pytest.mark.parametrize("alpha", [0.1, 0.25])
def test_signed_score_matches_mapie_asymmetric_score(mapie, alpha, calibration_count):
    score = pytest.importorskip("mapie.conformity_scores").AbsoluteConformityScore(sym=False)
    training, calibration = draw_rows(TRAINING_COUNT, 0), draw_rows(calibration_count, 1)
    queries, _ = draw_rows(50, 2)
    peer = mapie.SplitConformalRegressor(Ridge(), 1 - alpha, score, prefit=False)
    expected = peer.fit(*training).conformalize(*calibration).predict_interval(queries)[1][..., 0]
    model = fit_split(Ridge(), training, calibration, score="signed")
    assert_allclose(predict_endpoints(model, queries, alpha), expected, atol=1e-9)


@pytest.mark.parametrize("alpha", [0.125, 0.25])
def test_strata_match_crepes_mondrian_regressor(crepes, alpha):
    training, calibration = draw_rows(TRAINING_COUNT, 0), draw_rows(150, 1)
    queries, _ = draw_rows(50, 2)
    peer = crepes.WrapRegressor(Ridge())
    peer.fit(*training)
    peer.calibrate(*calibration, mc=get_stratum)
    endpoints = predict_endpoints(
        fit_split(Ridge(), training, calibration, by=get_stratum), queries, alpha
    )
    assert_allclose(endpoints, peer.predict_int(queries, confidence=1 - alpha), atol=1e-9)
    assert len(np.unique(np.diff(endpoints).round(6))) == 3


@pytest.mark.parametrize("by", [None, get_stratum], ids=["pooled", "strata"])
@pytest.mark.parametrize("alpha", [0.125, 0.25])
def test_normalized_score_matches_crepes(crepes, alpha, by):
    # Few training rows make the posterior scale differ between queries.
    training, (X, y), (queries, _) = draw_rows(10, 0), draw_rows(150, 1), draw_rows(50, 2)
    fitted = BayesianRidge().fit(*training)
    means, scales = fitted.predict(X, return_std=True)
    peer = crepes.ConformalRegressor().fit(y - means, scales, bins=by and by(X))
    expected = peer.predict_int(
        *fitted.predict(queries, return_std=True), bins=by and by(queries), confidence=1 - alpha
    )
    model = fit_split(BayesianRidge(), training, (X, y), score="normalized", by=by)
    assert_allclose(predict_endpoints(model, queries, alpha), expected, atol=1e-9)


def test_rank_is_exact_where_crepes_rounds_up(crepes):
    """In floats (1 - 0.9) * 100 is under 10, so crepes takes rank 91 of 99, not rank 90."""
    fitted = Ridge().fit(*draw_rows(TRAINING_COUNT, 0))
    X, y = draw_rows(99, 1)
    scores = np.sort(np.abs(y - fitted.predict(X)))
    peer = crepes.ConformalRegressor().fit(scores)
    assert peer.predict_int(np.zeros(1), confidence=0.9)[0, 1] == scores[90]
    endpoints = predict_endpoints(ConformalRegressor(fitted, "prefit").fit(X, y), X, 0.1)
    assert_allclose(np.diff(endpoints) / 2, scores[89])
