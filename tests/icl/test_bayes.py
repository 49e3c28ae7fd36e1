import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from conformal.errors import InputError
from conformal.plans import AllRows
from icl import bayes
from icl.priors import make_prior


def test_a_power_class_is_ridge_on_its_features(rows):
    X, y, queries = rows
    fit = bayes.BayesPredictor(make_prior("cubic", 3)).fit_subsets(X, y, AllRows(), seed=0)
    ridge = Ridge(3 * 0.15**2, fit_intercept=False).fit(X**3, y)
    assert_allclose(fit.predict(queries).mean[:, 0], ridge.predict(queries**3), atol=1e-8)


def test_the_arc_cosine_kernel_is_the_relu_class_s_covariance(rows):
    prior, x = make_prior("relu", 3), torch.tensor(rows[2])[None]
    values = prior.gain * prior.draw(20_000, torch.Generator().manual_seed(0))(x.float())
    assert_allclose(bayes._ArcCosine(prior, 7).kernel(x, x)[0], values.T.cov(), atol=0.06)


def test_the_sinusoid_mixture_comes_close_to_the_signal():
    prior = make_prior("sinusoid", 1)
    x, y, signal = (t.double().numpy() for t in prior.sample(30, 150, torch.Generator()))
    learner = bayes.BayesPredictor(prior)
    errors = [
        learner.fit_subsets(X[:100], Y[:100], AllRows(), seed=0).predict(X[100:]).mean[:, 0]
        - g[100:]
        for X, Y, g in zip(x, y, signal, strict=True)
    ]
    # Three parameters from 100 rows leave about 0.15 * sqrt(3 / 100).
    assert np.sqrt(np.mean(np.square(errors))) < 0.035


def test_no_floor_is_claimed_where_none_is_known():
    with pytest.raises(InputError, match="No Bayes predictor"):
        bayes.BayesPredictor(make_prior("sinusoid", 20))
    with pytest.raises(InputError, match="No Bayes predictor"):
        bayes.BayesPredictor(type("Own", (bayes.FunctionClass,), {})(1))
