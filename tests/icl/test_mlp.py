import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from conformal.errors import InputError
from conformal.learner import Prediction
from conformal.plans import Bags, KFold, LeaveOneOut
from icl import BatchedMLP, mlp


def single_network(X, y, seed):
    start = mlp.fresh_network(X.shape[1], 16, seed)
    network = nn.Sequential(nn.Linear(X.shape[1], 16), nn.ReLU(), nn.Linear(16, 1))
    values = (start.inner[0, :, :-1], start.inner[0, :, -1], start.outer[0], start.offset[0, 0])
    for parameter, value in zip(network.parameters(), values, strict=True):
        parameter.data = value.clone()
    adam = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(40):
        adam.zero_grad()
        (network(torch.tensor(X).float())[:, 0] - torch.tensor(y)).square().mean().backward()
        adam.step()
    return lambda rows: network(torch.tensor(rows).float())[:, 0].detach().numpy()


@pytest.mark.parametrize("plan", [LeaveOneOut(), KFold(4), Bags(8)], ids=repr)
def test_batch_equals_a_loop_over_single_networks(plan, rows, monkeypatch):
    monkeypatch.setitem(mlp.ACTIVATIONS, "cpu", 1200)
    X, y, queries = rows
    queries = np.tile(queries, (30, 1))
    ensemble = BatchedMLP(16, 40, 0.01, "cpu").fit_subsets(X, y, plan, seed=3)
    subsets = plan.draw(len(y), 3)
    singles = [
        single_network(X[seen], y[seen], 3) for seen in map(subsets.seen, range(subsets.n_models))
    ]
    expected = np.transpose([single(queries) for single in singles])
    assert_allclose(ensemble.predict(queries).mean, expected, atol=1e-4)
    held_out = subsets.pool(Prediction(f(X[subsets.unseen(m)])) for m, f in enumerate(singles))
    assert_allclose(ensemble.held_out().mean, held_out.mean, atol=1e-4)


def test_it_learns(rows):
    X, y, _ = rows
    assert BatchedMLP(64, 300, 0.01).fit(X, y).score(X, y) > 0.95


@pytest.mark.parametrize("setting", [{"hidden": 0}, {"steps": 1.5}, {"learning_rate": -1}])
def test_impossible_settings_are_named(setting, rows):
    with pytest.raises(InputError, match=next(iter(setting))):
        BatchedMLP(**setting).fit(*rows[:2])
