import json
import shlex

import numpy as np
import pytest
import torch
from sklearn.datasets import make_friedman2
from sklearn.linear_model import Ridge

from conformal import ConformalRegressor, metrics
from conformal.methods import JackknifePlusAB
from conformal.plans import AllRows
from flows.registry import load_spec
from icl import BatchedMLP, InContextRegressor
from icl.bayes import BayesPredictor, is_known
from icl.metadata import SHIPPED, list_shipped_names
from icl.priors import FUNCTION_CLASSES, make_prior
from icl.training.job import read_identity

MODELS = [
    (architecture, name, dim)
    for architecture, dim in (("set", 1), ("set", 20), ("gpt2", 1), ("gpt2", 20))
    for name in FUNCTION_CLASSES
]
# The paper's width over the floor's, except for relu (1.9 over the floor's).
GPT2_20D_ERROR_RATIOS = {"linear": 1.11, "quadratic": 1.22, "cubic": 2.11, "relu": 1.16}


def test_everything_promised_is_shipped_within_30_megabytes():
    assert set(list_shipped_names()) == {
        "tabular",
        "kernel",
        "table",
        *(f"{a}-{n}-{d}d" for a, n, d in MODELS),
    }
    assert sum(f.stat().st_size for f in SHIPPED.glob("*/*")) <= 30e6


@pytest.mark.parametrize("name", list_shipped_names())
def test_the_recorded_command_asks_for_the_recorded_model(name):
    metadata = json.loads((SHIPPED / name / "model.json").read_text())
    words = shlex.split(metadata["command"])
    assert words[:2] == ["icj", "train"]
    job = load_spec({}, words[3::2], "train").job()
    assert job.identity() == read_identity(metadata)


@pytest.mark.parametrize(("architecture", "name", "dim"), MODELS)
def test_errors_are_close_to_the_bayes_predictor_s(architecture, name, dim):
    prior = make_prior(name, dim)
    x, y, signal = (t.double().numpy() for t in prior.sample(24, 160, torch.Generator()))

    def error(learner):
        fits = (
            learner.fit_subsets(X[:100], Y[:100], AllRows(), seed=0)
            for X, Y in zip(x, y, strict=True)
        )
        means = np.array([fit.predict(X[100:]).mean[:, 0] for fit, X in zip(fits, x, strict=True)])
        return np.quantile(np.abs(means - y[:, 100:]), 0.9)

    ours = error(InContextRegressor(f"{architecture}-{name}-{dim}d", "cpu"))
    is_20d_gpt2 = (architecture, dim) == ("gpt2", 20)
    if is_known(prior):
        limit = GPT2_20D_ERROR_RATIOS[name] if is_20d_gpt2 else 1.08
        assert ours < limit * error(BayesPredictor(prior))
    elif is_20d_gpt2:
        assert ours < error(BatchedMLP(device="cpu"))
    else:
        assert ours < 2 * np.quantile(np.abs(y - signal), 0.9)


def test_the_table_model_beats_ridge_on_a_nonlinear_table_and_covers():
    X, y = make_friedman2(400, noise=30, random_state=0)
    ours, ridge = (
        ConformalRegressor(learner, random_state=0).fit(X[:80], y[:80]).predict_interval(X[80:])
        for learner in (InContextRegressor("table", "cpu"), Ridge())
    )
    scores = [metrics.interval_score(y[80:], r.lower, r.upper, 0.1) for r in (ours, ridge)]
    assert scores[0] < 0.8 * scores[1] and metrics.coverage(y[80:], ours.lower, ours.upper) > 0.8


@pytest.mark.parametrize("name", ["set-linear-1d", "gpt2-linear-1d"])
@pytest.mark.parametrize("method", ["jackknife+", "jackknife+ab"])
def test_coverage_holds_on_data_unlike_the_prior(name, method):
    rng, covered = np.random.default_rng(0), []
    for seed in range(40):
        X = rng.uniform(-1, 3, size=(34, 1))
        y = np.sign(X[:, 0] - 1) + 0.3 * rng.standard_t(3, size=34)
        how = JackknifePlusAB(bags=12) if method == "jackknife+ab" else method
        model = ConformalRegressor(InContextRegressor(name, "cpu"), how, random_state=seed)
        ends = model.fit(X[:14], y[:14]).predict_interval(X[14:], alpha=0.2)
        covered.append((ends.lower <= y[14:]) & (y[14:] <= ends.upper))
    assert 0.75 < np.mean(covered) < 0.92
