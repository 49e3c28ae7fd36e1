"""Seeded simulations of each guarantee. Margins are three standard errors."""

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import Ridge

from conformal import ConformalRegressor, calibrate, prediction_intervals
from conformal.bounds import dkw, liang_barber, marginal, split, stable
from conformal.learner import Prediction
from conformal.methods import CVPlus, JackknifePlus, JackknifePlusAB, Split
from conformal.metrics import coverage

pytestmark = pytest.mark.filterwarnings("ignore::conformal.errors.InfiniteIntervalWarning")
SIGNIFICANCE = 0.001


def draw(rng, n, shift=0.0):
    x = rng.normal(shift, size=(n, 1))
    return x, x[:, 0] + np.exp(x[:, 0]) * rng.normal(size=n)


def tilt(rows):
    return np.exp(rows[:, 0])


class LastRows:
    """The mean of the last three labels: far from symmetric, and far from stable."""

    def fit(self, X, y):
        self.level = y[-3:].mean()

    def predict(self, X):
        return np.full(len(X), self.level)


def simulate(learner, method, n, trials, shift=0.0, ratio=None, score="absolute"):
    """Mean coverage at alpha 0.2, its margin, and the guaranteed coverage."""
    rng, result = np.random.default_rng(0), []
    for trial in range(trials):
        model = ConformalRegressor(learner, method, score=score, random_state=trial)
        X, y = draw(rng, 40, shift)
        intervals = model.fit(*draw(rng, n)).predict_interval(X, 0.2, likelihood_ratio=ratio)
        result.append(coverage(y, intervals.lower, intervals.upper))
    return np.mean(result), 3 * stats.sem(result), intervals.guarantee.coverage


@pytest.mark.parametrize(
    "method, n, score",
    [("split", 18, "absolute"), ("split", 18, "normalized"), ("full", 9, "absolute")],
)
def test_split_and_full_cover_exactly_their_rank(method, n, score):
    mean, margin, guaranteed = simulate(Ridge(), method, n, 200, score=score)
    assert guaranteed == 0.8 and abs(mean - 0.8) < margin < 0.035


@pytest.mark.parametrize("method", ["jackknife+", "minmax", CVPlus(4), JackknifePlusAB(12)])
@pytest.mark.parametrize("learner", [Ridge(), LastRows()], ids=["ridge", "order-sensitive"])
def test_resampling_methods_keep_their_promise(learner, method):
    mean, margin, guaranteed = simulate(learner, method, 20, 50)
    # The upper limit rejects infinite or needlessly wide intervals. Only minmax is conservative.
    maximum = 0.9 if method == "minmax" else 0.85
    assert max(guaranteed, 0.8) - margin < mean < maximum + margin
    assert margin < 0.06


@pytest.mark.parametrize("method", ["split", "jackknife+", "full"])
def test_weights_restore_coverage_under_shift(method):
    assert simulate(Ridge(), method, 100, 30, shift=1)[0] < 0.65
    mean, margin, _ = simulate(Ridge(), method, 100, 120, shift=1, ratio=tilt)
    assert 0.8 - margin < mean < 0.9


def test_coverage_stays_near_the_level_when_rows_are_in_every_bag():
    rng, result, unserved = np.random.default_rng(0), [], 0
    for trial in range(60):
        model = ConformalRegressor(LastRows(), JackknifePlusAB(9), random_state=trial)
        model.fit(*draw(rng, 200))
        X, y = draw(rng, 200)
        result.append(coverage(y, *model.predict_interval(X).to_frame().to_numpy().T))
        unserved += not model.calibration_.subsets.has_held_out_prediction.all()
    assert unserved > 40 and 0.89 < np.mean(result) < 0.95


def split_miscoverage(m, trials, bound=None, **options):
    """Pe in closed form: scores are uniform, and Q keeps the top 1 / bound of them."""
    rng, subsets = np.random.default_rng(0), Split(m / (m + 1)).plan.draw(m + 1, 0)
    result = np.empty(trials)
    for trial in range(trials):
        y = rng.uniform(size=m + 1)
        if bound:
            options |= {"weights": bound * (y > 1 - 1 / bound), "query_weights": [bound]}
        calibration = calibrate(subsets, y, Prediction(np.zeros(m)))
        end = prediction_intervals(
            "split", calibration, Prediction(np.zeros((1, 1))), **options
        ).upper
        result[trial] = max(1 - end[0], 0) * (bound or 1)
    return result


def assert_holds(bound, values):
    assert not bound.vacuous
    exceeded = int(np.sum(np.asarray(values) > bound.threshold))
    assert bound.failure ** len(values) < SIGNIFICANCE, "too few values to reject this bound"
    assert stats.binom.sf(exceeded - 1, len(values), bound.failure) > SIGNIFICANCE


def test_split_miscoverage_follows_the_beta_law():
    result = split_miscoverage(100, 2000)
    assert stats.kstest(result, stats.beta(*split.beta_law(100)).cdf).pvalue > 0.01
    assert_holds(split.exact(100), result)
    assert_holds(split.hoeffding(100), result)


def test_delta_holds_for_split_and_is_not_wasteful():
    assert 0.01 < np.mean(split_miscoverage(100, 1500, delta=0.05) > 0.1) < 0.05


def test_delta_holds_for_weighted_split():
    assert np.mean(split_miscoverage(1000, 300, 4) > 0.1) > 0.3
    result = split_miscoverage(1000, 1000, 4, delta=0.05, ratio_bound=4)
    assert np.mean(result > 0.1) < 0.05 and result.mean() > 0.04


def test_bounds_for_weighted_split():
    result = split_miscoverage(400, 2000, 4)
    assert 0.002 < np.mean(result > 0.18) < 0.03 < split.weighted(400, 4, t=0.18).failure
    assert_holds(split.weighted(400, 4), result)
    result = split_miscoverage(20_000, 60, 2)
    for bound in (dkw.theorem_1, dkw.theorem_1_by_lemma_3, split.weighted):
        assert_holds(bound(20_000, 2), result)
    assert_holds(dkw.remark_1(20_000, np.sqrt(2), delta=0.2), result)


def test_the_weighted_dkw_lemmas_and_their_constant():
    rng, n = np.random.default_rng(0), 10_000
    u = rng.uniform(size=50)
    assert dkw.deviation(u, np.ones(50)) == pytest.approx(stats.kstest(u, "uniform").statistic)
    # Q has density 2u, so B = 2 and K^2 = 4/3.
    result = [dkw.deviation(u**2, 2 * u) for u in rng.uniform(size=(100, n))]
    assert np.mean(result) < dkw.THREE_C * np.sqrt(4 / 3 / n)
    for bound in (dkw.lemma_1(n, 2), dkw.lemma_2(n, np.sqrt(4 / 3), 0.2), dkw.lemma_3(n, 2)):
        assert_holds(bound, result)


@pytest.fixture(scope="module")
def ridge_on_the_ball():
    """Pe of each method over training sets, with |x| <= 1, |y| <= 1 and a penalty of 4 a row.

    y is uniform given x, so its density is 1/2 and Pe is exact at each query. Q has density 1 + x.
    """
    rng, n, result = np.random.default_rng(0), 20_000, {}
    grid = np.linspace(-0.95, 0.95, 20)[:, None]
    for _ in range(12):
        x, y = rng.uniform(-1, 1, size=(n, 1)), rng.uniform(-1, 1, size=n)
        for method in (JackknifePlus(), CVPlus(10), "full"):
            model = ConformalRegressor(Ridge(4 * n, fit_intercept=False), method).fit(x, y)
            for ratio in (None, lambda rows: 1 + rows[:, 0]):
                ends = model.predict_interval(grid, likelihood_ratio=ratio).to_frame().clip(-1, 1)
                missed = 1 - (ends["upper"] - ends["lower"]) / 2
                pe = np.average(missed, weights=ratio and ratio(grid))
                result.setdefault((model.method_.name, bool(ratio)), []).append(pe)
    return n, stable.ridge_stability(1, 1, 1, 4).threshold, result


def test_bounds_for_stable_learners(ridge_on_the_ball):
    n, constant, result = ridge_on_the_ball
    learner = stable.Stable(constant, features=1, density=1)
    assert_holds(stable.theorem_2(n, learner), result["jackknife+", False])
    assert_holds(stable.theorem_3(n, learner, 2), result["jackknife+", True])
    assert_holds(stable.theorem_4(n, learner), result["full", False])
    assert_holds(stable.theorem_5(n, learner, 2), result["full", True])
    assert_holds(stable.corollary_1_rederived(n, learner, n // 10), result["cv+", False])
    assert_holds(split.cv_plus(n, 10), result["cv+", False])
    assert np.mean(result["cv+", False]) < marginal.cv_plus(n, 10).threshold


@pytest.mark.parametrize("method", ["jackknife+", "full"])
def test_inflated_methods_keep_the_bounds_for_their_stability(method):
    rng, n, m, inflation, result = np.random.default_rng(0), 2000, 500, 0.3, []
    # A ridge this strong has c_n = constant / n, which bounds psi in and out of sample.
    constant = stable.ridge_stability(1, 1, 1, 1e6).threshold
    for _ in range(20):
        model = ConformalRegressor(Ridge(1e6 * n, fit_intercept=False), method)
        model.fit(rng.uniform(-1, 1, size=(n, 1)), rng.uniform(-1, 1, size=n))
        ends = [model.predict_interval([[0.5]], 0.4, inflation=e) for e in (inflation, 0)]
        result.append([1 - (each.upper[0] - each.lower[0]) / 2 for each in ends])
    wide, plain = np.transpose(result)
    assert np.allclose(plain - wide, inflation)
    psi = liang_barber.psi_from_uniform(n - 1, m, constant)
    assert_holds(liang_barber.inflated(n, m, psi, inflation, alpha=0.4), wide)
    assert wide.mean() < marginal.inflated_jackknife_plus(n, 0, 0.4).threshold
    if method == "jackknife+":
        assert_holds(liang_barber.uninflated(n, m, psi, 0.5, alpha=0.4, delta=0.1), plain)
