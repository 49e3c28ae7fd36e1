import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.svm import LinearSVC

from conformal import ConformalRegressor, effective_sample_size, estimate_likelihood_ratio
from conformal.errors import InfiniteIntervalWarning, InputError
from conformal.methods import METHODS, Split

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(39, 2)), RNG.normal(0.5, size=(6, 2))
Y = X[:, 0] ** 2 + RNG.normal(size=39)


def tilt(rows):
    return np.exp(rows[:, 0] / 2)


def flat(rows):
    return np.full(len(rows), 0.3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("learner", [Ridge(), KNeighborsRegressor()], ids=repr)
def test_equal_weights_reproduce_the_unweighted_method_exactly(learner, method):
    model = ConformalRegressor(learner, method, random_state=0).fit(X, Y)
    plain, weighted = (model.predict_interval(NEW[:2], likelihood_ratio=r) for r in (None, flat))
    assert_array_equal(plain.to_frame(), weighted.to_frame())
    assert plain.effective_rows == weighted.effective_rows


@pytest.mark.parametrize("learner", [Ridge(), KNeighborsRegressor()], ids=repr)
def test_jaw_equals_brute_force(learner):
    model = ConformalRegressor(learner, random_state=0).fit(X, Y)
    found = model.predict_interval(NEW, 0.2, likelihood_ratio=tilt)
    means, errors = np.empty((6, 39)), np.empty(39)
    for i in range(39):
        learner.fit(np.delete(X, i, 0), np.delete(Y, i))
        means[:, i], errors[i] = learner.predict(NEW), abs(Y[i] - learner.predict(X[[i]])[0])
    for q, mean in enumerate(means):
        needed = 0.8 * (tilt(X).sum() + tilt(NEW)[q])
        low, high = mean - errors, mean + errors
        assert_allclose(found.upper[q], min(t for t in high if tilt(X) @ (high <= t) >= needed))
        assert_allclose(found.lower[q], max(t for t in low if tilt(X) @ (low >= t) >= needed))


@pytest.mark.parametrize("method", ["split", "jackknife+", "full"])
@pytest.mark.parametrize(
    "ratio, message",
    [
        (lambda rows: rows[:, 0], "not negative"),
        (lambda rows: tilt(rows) * np.nan, "weight is NaN in row 0"),
        (lambda rows: np.where(len(rows) == 6, np.inf, tilt(rows)), "inf in row 0.*new rows"),
        (lambda rows: 0 * tilt(rows), "All weights .* are zero"),
        (lambda rows: 1.0, r"shape \(\)"),
        (lambda rows: rows**2, r"shape \(39, 2\)"),
        (lambda rows: np.ones(39), r"new rows have shape \(39,\)"),
        (lambda rows: ["a"] * len(rows), "must be numbers"),
        (np.ones(39), "must be a function"),
    ],
)
def test_bad_weights_get_a_clear_error(method, ratio, message):
    with pytest.raises(InputError, match=message):
        ConformalRegressor(method=method).fit(X, Y).predict_interval(NEW, likelihood_ratio=ratio)


def test_results_report_the_effective_size_and_the_infinite_share():
    assert effective_sample_size([1, 1, 2, 0]) == pytest.approx(16 / 6)
    with pytest.warns(InfiniteIntervalWarning, match="is too large beside"):
        model = ConformalRegressor().fit(X, Y)
        found = model.predict_interval([[0, 0], [9, 0]], likelihood_ratio=tilt)
    assert found.infinite_share == 0.5
    assert found.effective_rows == pytest.approx(effective_sample_size(tilt(X)))


@pytest.mark.parametrize("n_target", [2000, 60_000])
def test_the_estimated_ratio_approaches_the_true_one(n_target):
    rng = np.random.default_rng(1)
    ratio = estimate_likelihood_ratio(rng.normal(size=(2000, 1)), rng.normal(1, size=(n_target, 1)))
    x = np.linspace(-1, 2, 5)
    assert_allclose(np.log(ratio(x[:, None])), x - 0.5, atol=0.25)


@pytest.mark.parametrize("classifier", [None, RandomForestClassifier(5)], ids=repr)
def test_estimated_ratios_take_dataframes_and_make_the_guarantee_approximate(classifier):
    train = pd.DataFrame({"x": X[:, 0], "kind": [*"aab" * 12, None, "a", "a"]})
    target = pd.DataFrame({"kind": list("bbbbba" * 5), "x": X[:30, 0]})
    ratio = estimate_likelihood_ratio(train, target, classifier)
    weights = ratio(train)
    assert weights[train["kind"] == "b"].mean() > 2 * weights[train["kind"] == "a"].mean()
    assert weights.min() > 0.01 and weights.max() < 100
    found = (
        ConformalRegressor()
        .fit(train, Y)
        .predict_interval(train, 0.5 - 0.1, likelihood_ratio=ratio)
    )
    assert found.guarantee.approximate and "estimated" in found.guarantee


@pytest.mark.parametrize("bagged", [False, True])
def test_a_flexible_classifier_sees_no_shift_where_there_is_none(bagged):
    train, target = np.random.default_rng(2).normal(size=(2, 200, 3))
    forest = RandomForestClassifier(30 if bagged else 10, oob_score=bagged)
    for folds, (least, most) in ((5, (0.6, 1.6)), (1, (5, np.inf))):
        ratio = estimate_likelihood_ratio(train, target, forest, folds=folds)
        assert least < np.median(ratio(target)) / np.median(ratio(train)) < most
        mixed = np.vstack([train[:2], NEW[:2, [0, 1, 1]], target[:2]])
        assert_allclose(ratio(mixed), [ratio(row[None])[0] for row in mixed])


def test_a_classifier_without_probabilities_is_refused():
    with pytest.raises(InputError, match="predict_proba"):
        estimate_likelihood_ratio(X, NEW, LinearSVC())


@pytest.mark.parametrize("method", ["cv+", "jackknife+ab", "jackknife"])
def test_weighted_methods_without_a_theorem_claim_none(method):
    model = ConformalRegressor(method=method, random_state=0).fit(X, Y)
    assert model.predict_interval(NEW, 0.2, likelihood_ratio=tilt).guarantee.coverage is None


@pytest.mark.parametrize("m, rank", [(100, 96), (1000, 916)])
def test_delta_takes_the_exact_rank(m, rank):
    y = np.append(np.zeros(m), np.arange(1, m + 1))
    model = ConformalRegressor(method=Split(), shuffle=False).fit(np.zeros((2 * m, 1)), y)
    found = model.predict_interval([[0]], delta=0.05)
    assert found.upper[0] == rank
    assert "at least 90% of new rows for 95% of training sets" in found.guarantee


@pytest.mark.parametrize("options", [{}, {"likelihood_ratio": flat, "ratio_bound": 1}])
def test_delta_with_too_few_rows_says_how_many_are_needed(options):
    with pytest.warns(InfiniteIntervalWarning, match="29 rows are needed"):
        found = (
            ConformalRegressor(method="split")
            .fit(X, Y)
            .predict_interval(NEW, delta=0.05, **options)
        )
    assert found.infinite_share == 1


@pytest.mark.parametrize("method", [name for name in METHODS if name != "split"])
def test_delta_without_a_usable_theorem_points_to_split(method):
    with pytest.raises(InputError, match='"split" has one'):
        ConformalRegressor(method=method).fit(X, Y).predict_interval(NEW, delta=0.05)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"delta": 0.05, "likelihood_ratio": tilt}, "needs ratio_bound"),
        ({"delta": 0.05, "likelihood_ratio": tilt, "ratio_bound": 0.5}, "at least 1"),
        ({"delta": 0.05, "likelihood_ratio": tilt, "ratio_bound": 1}, "times their mean"),
        ({"likelihood_ratio": tilt, "ratio_bound": 5}, "only applies"),
        ({"delta": 5}, "delta must"),
    ],
)
def test_bad_confidence_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        ConformalRegressor(method="split").fit(X, Y).predict_interval(NEW, **options)
