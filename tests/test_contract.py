"""What every learner must do for the guarantees to hold. To check another, add it to LEARNERS."""

from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import model_selection
from sklearn.linear_model import LinearRegression, Ridge, RidgeCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder

from conformal import ConformalRegressor, as_learner, contract
from conformal.errors import InfiniteIntervalWarning
from conformal.plans import Bags, HoldOut, KFold, LeaveOneOut
from icl import BatchedMLP, InContextRegressor, TabICL, TabPFN, checkpoint
from icl.bayes import BayesPredictor
from icl.metadata import list_shipped_names
from icl.networks import ARCHITECTURES, network_class
from icl.priors import make_prior


def untrained(architecture, directory):
    """Random weights mix their inputs as freely as trained ones, so they leak just as well."""
    torch.manual_seed(0)
    kind = network_class(architecture)
    network = kind(kind.configure({"dim": 1, "max_context": 30}))
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    checkpoint.save(
        network, {"architecture": architecture, "network": asdict(network.config)}, directory
    )
    return InContextRegressor(directory, device="cpu")


def one_of_each_shipped():
    return {name.partition("-")[0]: name for name in sorted(list_shipped_names())}.values()


LEARNERS = {
    "ridge": lambda _: as_learner(Ridge()),
    "least squares": lambda _: as_learner(LinearRegression()),
    "model selection": lambda _: as_learner(RidgeCV(np.logspace(-2, 2, 30))),
    "labels in a pipeline": lambda _: as_learner(
        make_pipeline(TargetEncoder(target_type="continuous", cv=model_selection.KFold(2)), Ridge())
    ),
    "scale model": lambda _: as_learner(KNeighborsRegressor(2), scaled=True),
    "ridge with a scale": lambda _: as_learner(Ridge(), scaled=True),
    "mlp": lambda _: BatchedMLP(hidden=16, steps=20, learning_rate=0.02, device="cpu"),
    **{
        f"bayes {name}": lambda _, name=name: BayesPredictor(make_prior(name, 1))
        for name in ("linear", "relu", "sinusoid")
    },
    **{name: lambda directory, name=name: untrained(name, directory) for name in ARCHITECTURES},
    **{
        f"shipped {name}": lambda _, name=name: InContextRegressor(name, device="cpu")
        for name in one_of_each_shipped()
    },
}
PRETRAINED = {"tabicl": TabICL, "tabpfn_v3_5": TabPFN}
RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(12, 1)), RNG.normal(size=(3, 1))
Y = X[:, 0] + 0.15 * RNG.normal(size=12)


@pytest.fixture(scope="module", params=[*LEARNERS, *PRETRAINED])
def learner(request, tmp_path_factory, create_pretrained_checkpoint):
    if request.param in PRETRAINED:
        path = create_pretrained_checkpoint(request.param)
        return PRETRAINED[request.param](path, n_estimators=1, device="cpu")
    return LEARNERS[request.param](tmp_path_factory.mktemp("checkpoint"))


@pytest.mark.parametrize("plan", [LeaveOneOut(), KFold(3), HoldOut(), Bags(5)], ids=repr)
@pytest.mark.parametrize("check", [contract.check_label_leak, contract.check_feature_leak])
def test_no_leak(learner, plan, check):
    check(learner, plan, X, Y, QUERIES)


def test_labels_do_reach_the_models_that_see_them(learner):
    before, after = (learner.fit_subsets(X, y, KFold(3), seed=0).held_out() for y in (Y, Y + 4))
    assert np.abs(after.mean - before.mean).max() > 1000 * contract.TOLERANCE


def test_queries_do_not_affect_each_other(learner):
    contract.check_query_independence(learner, KFold(3), X, Y, QUERIES)


def test_the_contract_catches_a_leak_through_scaling():
    class Leaky:
        def fit_subsets(self, X, y, plan, *, seed):
            return as_learner(Ridge()).fit_subsets(X, y / y.std(), plan, seed=seed)

    with pytest.raises(AssertionError, match="held-out label"):
        contract.check_label_leak(Leaky(), LeaveOneOut(), X, Y, QUERIES)


@pytest.mark.parametrize("method", ["split", "cv+", "jackknife+", "full"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_in_context_learners_take_weights_and_dataframes(architecture, method, tmp_path):
    model = ConformalRegressor(
        untrained(architecture, tmp_path), method, score="absolute", random_state=0
    )
    model.fit(pd.DataFrame(X), Y)

    def predict(likelihood_ratio):
        query = pd.DataFrame(QUERIES[:1])
        return model.predict_interval(query, 0.3, likelihood_ratio=likelihood_ratio).to_frame()

    def upweight(row, weight):
        return lambda rows: np.where(rows[0] == row[0], weight, 1.0)

    plain = predict(None)
    assert np.isfinite(plain).all(axis=None) and (plain["lower"] < plain["upper"]).all()
    assert plain.equals(predict(lambda rows: np.ones(len(rows))))
    # A calibration row that holds most of the weight determines the quantile.
    assert any(not predict(upweight(row, 100)).equals(plain) for row in X)
    # A query that holds more than alpha of the weight has an infinite interval.
    with pytest.warns(InfiniteIntervalWarning):
        assert np.isinf(predict(upweight(QUERIES[0], 100))).all(axis=None)
