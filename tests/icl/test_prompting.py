import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

from conformal.plans import AllRows, Bags, HoldOut, KFold, LeaveOneOut
from icl import literal
from icl.networks import kv_cache, prompting
from icl.priors import make_prior

PLANS = [LeaveOneOut(), KFold(4), HoldOut(), AllRows(), Bags(12), Bags(12, 9, replace=False)]
EXACT = {"atol": 1e-5, "rtol": 0}


def one_prompt_each(network, x, y, queries):
    x, y, queries = map(torch.tensor, (x, y, queries))
    if hasattr(network, "_backbone"):
        return literal.prompt_each_query(network, x, y, queries).numpy()
    return np.array([network.predict(x[None], y[None], q[None, None]).item() for q in queries])


@pytest.fixture(params=["cached", "batched"])
def engine(request):
    """Each of the CPU's path and the GPU's path, on the CPU."""
    if request.param == "batched":
        request.getfixturevalue("use_batches")


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("plan", PLANS, ids=repr)
@pytest.mark.parametrize("architecture", ["gpt2", "set"])
def test_engine_equals_one_prompt_for_each_subset_and_query(
    architecture, plan, random_network, rows, monkeypatch
):
    network, (X, y, queries) = random_network(architecture), rows
    monkeypatch.setattr(network, "group_rows", 100)
    monkeypatch.setattr(kv_cache, "BLOCK", 5)
    subsets = plan.draw(len(y), 1)
    ensemble = network.fit_subsets(X, y, subsets)
    seen = [subsets.seen(model) for model in range(subsets.n_models)]
    slow = np.array([one_prompt_each(network, X[s], y[s], np.r_[X, queries]) for s in seen])
    assert slow.std() > 0.05
    assert_allclose(ensemble.predict(queries).mean, slow[:, len(X) :].T, **EXACT)
    lacks = np.array([~np.isin(np.arange(len(X)), s) for s in seen])
    with np.errstate(invalid="ignore"):
        held_out = (slow[:, : len(X)] * lacks).sum(axis=0) / lacks.sum(axis=0)
    assert_allclose(ensemble.held_out().mean, held_out[subsets.calibration], **EXACT)


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("architecture", ["gpt2", "set"])
def test_the_fit_on_all_rows_comes_with_the_folds(architecture, random_network, rows):
    network, (X, y, queries) = random_network(architecture), rows
    whole = network.fit_subsets(X, y, KFold(3).draw(len(y), 0)).on_all_rows()
    expected = one_prompt_each(network, X, y, queries)
    assert_allclose(whole.predict(queries).mean[:, 0], expected, **EXACT)


def test_a_packed_pass_equals_one_prompt_each(random_network, rows):
    network, tensors = random_network("gpt2"), [torch.tensor(part) for part in rows]
    packed = literal.prompt_packed(network, *tensors)
    assert_allclose(packed, literal.prompt_each_query(network, *tensors), **EXACT)


def test_gpt2_trains_on_the_predictions_of_transformers_own_pass(random_network):
    network = random_network("gpt2")
    batch = make_prior("relu", 3).sample(2, 11, torch.Generator().manual_seed(0))
    with torch.enable_grad():
        trained_on = network.loss(batch, 10, lambda prediction, _: prediction)
    assert_allclose(trained_on, network(batch.x, batch.y), **EXACT)


@pytest.mark.parametrize("architecture", ["gpt2", "set"])
def test_neither_the_cache_budget_nor_onednn_changes_a_result(
    architecture, random_network, rows, monkeypatch
):
    network, (X, y, queries) = random_network(architecture), rows
    subsets = LeaveOneOut().draw(len(y), 0)
    fast = network.fit_subsets(X, y, subsets).predict(queries).mean
    monkeypatch.setattr(prompting, "CACHE_BYTES", 0)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    plain = random_network(architecture).fit_subsets(X, y, subsets)
    assert not any(plain.caches)
    assert_allclose(plain.predict(queries).mean, fast, **EXACT)


@pytest.mark.parametrize("offset", [-400.0, 400.0])
def test_scores_that_would_underflow_or_overflow_are_shifted(offset):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 9, 4, generator=generator)
    q[..., 0], k[..., 0] = 1, offset
    store = kv_cache.KVCache.empty(torch.empty(2, 9, 8), 1, 2, 8)
    store.write(0, k.numpy(), v.numpy())
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=np.log(2))
    expected = attended.transpose(1, 2).flatten(2)
    assert_allclose(store.attend_causally(0, q.numpy(), 0), expected, atol=2e-4)
    last = [part[:, :, -1:].numpy() for part in (q, k, v)]
    assert_allclose(store.attend_apart(0, *last), expected[:, -1:], atol=2e-4)


@pytest.mark.usefixtures("engine")
def test_a_network_in_training_is_prompted_with_its_latest_weights(random_network, rows):
    network = random_network("gpt2").requires_grad_()
    x, y, queries = (torch.tensor(part) for part in rows)
    for _ in range(2):
        expected = literal.prompt_each_query(network, x, y, queries)
        assert_allclose(network.predict(x[None], y[None], queries[None])[0], expected, **EXACT)
        network.hidden_matrices()[2].data *= 2


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("architecture", ["gpt2", "set"])
def test_relabelled_fits_equal_separate_prompts(architecture, random_network, rows):
    network, (X, y, _) = random_network(architecture), rows
    labels = np.tile(y, (4, 1))
    labels[:, 9] = [-2, 0, 1, 3]
    slow = [one_prompt_each(network, X, row, X) for row in labels]
    assert_allclose(network.fitted_values(X, labels).mean, slow, **EXACT)


@pytest.mark.parametrize(("architecture", "symmetric"), [("gpt2", False), ("set", True)])
def test_only_set_ignores_row_order(architecture, symmetric, random_network, rows):
    network, (X, y, queries) = random_network(architecture), rows
    forwards = one_prompt_each(network, X, y, queries)
    backwards = one_prompt_each(network, X[::-1].copy(), y[::-1].copy(), queries)
    assert np.allclose(forwards, backwards, **EXACT) == symmetric


def test_a_standardizing_set_follows_the_units(random_network, rows):
    network, (X, y, queries) = random_network("set", standardize=True), rows
    plain = one_prompt_each(network, X, y, queries)
    moved = one_prompt_each(network, 50 * X - 7, 1e4 + 0.01 * y, 50 * queries - 7)
    assert_allclose((moved - 1e4) / 0.01, plain, **EXACT)
    assert (one_prompt_each(network, X, np.full(len(X), 3.5), queries) == 3.5).all()


def test_least_squares_attention_equals_ridge_refitted_without_each_row(random_network, rows):
    solver, (X, y, _) = random_network("set").solver, rows
    features, labels = solver.features(torch.tensor(X)[None]), torch.tensor(y)[None]
    *_, mean, variance = solver.fit(features, labels)
    for row in (0, 11):
        rest = torch.arange(len(y)) != row
        solution, *_ = solver.fit(features[:, :, rest], labels[:, rest])
        refitted = solver.predict(solution, features[:, :, [row]])
        assert_allclose(refitted[0][..., 0], mean[..., row], atol=1e-7)
        assert_allclose(refitted[1][..., 0], variance[..., row], atol=1e-7)


def test_several_cores_give_the_results_of_one(random_network, rows, monkeypatch):
    network, (X, y, queries) = random_network("gpt2"), rows
    monkeypatch.setattr(network, "group_rows", 50)
    queries, before, results = np.tile(queries, (20, 1)), torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        fits = [network.fit_subsets(X, y, plan.draw(len(y), 0)) for plan in (KFold(9), AllRows())]
        results.append(np.hstack([fit.predict(queries).mean for fit in fits]))
        assert torch.get_num_threads() == threads
    torch.set_num_threads(before)
    assert_allclose(*results, **EXACT)
