import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from conformal.learners.tuned_ridge import PENALTIES, TunedRidge


@pytest.mark.parametrize("seed", range(20))
def test_equals_the_scikit_learn_pipeline(seed):
    rng = np.random.default_rng(seed)
    row_count, column_count = rng.integers(4, 60), rng.integers(3, 30)
    X = rng.normal(size=(row_count + 5, column_count))
    y = X[:, 3:5].sum(axis=1) + rng.normal(size=len(X)) * rng.choice([0.01, 1, 10])
    X = (X + 100) * 10.0 ** rng.integers(-6, 6, column_count)
    X[:, 0], X[:, 1] = 0.1, X[:, 2]
    expected = make_pipeline(StandardScaler(), RidgeCV(PENALTIES)).fit(X[5:], y[5:])
    model = TunedRidge().fit(X[5:], y[5:])
    assert model.penalty_ == expected[-1].alpha_
    assert_allclose(model.predict(X[:5]), expected.predict(X[:5]), rtol=1e-6, atol=1e-7)
