import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, Ridge

from conformal import ConformalRegressor
from conformal.learners.refit import Refit

pytestmark = pytest.mark.filterwarnings("ignore::conformal.errors.InfiniteIntervalWarning")


def ratio(rows):
    return 1 + np.tanh(rows[:, 0]) / 2


def accepts(regressor, X, y, query, labels, alpha, weighted, inflation):
    """The definition: refit with each label, and rank the query's residual."""
    rows = np.vstack([X, query])
    targets = np.vstack([np.tile(y[:, None], len(labels)), labels])
    residuals = np.abs(targets - clone(regressor).fit(rows, targets).predict(rows))
    weights = ratio(rows) if weighted else np.ones(len(rows))
    below = weights[:-1] @ (residuals[:-1] + inflation < residuals[-1] - 1e-11)
    return below < (1 - alpha) * weights.sum() - 1e-9


@pytest.mark.parametrize("weighted, inflation", [(False, 0), (True, 0), (False, 0.3), (True, 0.3)])
@pytest.mark.parametrize("p", [1, 4, 20])
@pytest.mark.parametrize(
    "regressor", [Ridge(0.5), Ridge(3, fit_intercept=False), LinearRegression()], ids=repr
)
def test_exact_sets_equal_brute_force(regressor, p, weighted, inflation):
    rng = np.random.default_rng(p)
    X, y = rng.standard_t(3, size=(14, p)), rng.normal(size=14)
    queries = rng.normal(size=(6, p)) * np.array([[0.3], [1], [2], [4], [10], [40]])
    model = ConformalRegressor(regressor, "full", random_state=0).fit(X, y)
    for alpha in (0.2, 0.6):
        found = model.predict_interval(
            queries, alpha, likelihood_ratio=ratio if weighted else None, inflation=inflation
        )
        for query, pieces in zip(queries, found.pieces, strict=True):
            edges = pieces[np.isfinite(pieces)]
            labels = np.concatenate([np.sinh(rng.uniform(-8, 8, 300)), edges - 1e-5, edges + 1e-5])
            inside = ((pieces[:, :1] <= labels) & (labels <= pieces[:, 1:])).any(axis=0)
            expected = accepts(regressor, X, y, query, labels, alpha, weighted, inflation)
            assert (inside == expected).all()


def test_a_set_can_be_a_union_which_the_ends_span():
    rng = np.random.default_rng(1)
    model = ConformalRegressor(Ridge(0.5), "full").fit(
        rng.normal(size=(14, 2)), rng.normal(size=14)
    )
    found = model.predict_interval(15 * rng.normal(size=(50, 2)), 0.4)
    assert max(map(len, found.pieces)) > 1
    assert_allclose(found.upper, [pieces.max() for pieces in found.pieces])


@pytest.mark.parametrize("options", [{}, {"likelihood_ratio": ratio, "inflation": 0.2}])
def test_the_grid_encloses_the_exact_set_closely(options):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(33, 2))
    y = 100 + X[:30, 0] + rng.normal(size=30)
    exact, grid = (
        ConformalRegressor(learner, "full").fit(X[:30], y).predict_interval(X[30:], **options)
        for learner in (Ridge(), Refit(Ridge()))
    )
    slack = np.append(exact.lower - grid.lower, grid.upper - exact.upper)
    assert (slack >= 0).all() and slack.max() < 0.01
    assert grid.guarantee.approximate and not exact.guarantee.approximate


def test_the_query_takes_a_uniform_place_among_the_rows():
    places = []

    class Spy(Refit):
        def fitted_values(self, X, labels, *, seed):
            places.append(X.argmax())
            raise StopIteration

    for seed in range(100):
        model = ConformalRegressor(Spy(Ridge()), "full", random_state=seed)
        with pytest.raises(StopIteration):
            model.fit(np.zeros((3, 1)), [1, 2, 3]).predict_interval([[1.0]], 0.5)
    assert np.bincount(places, minlength=4).min() > 12
