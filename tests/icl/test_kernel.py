import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from conformal import ConformalRegressor
from conformal.errors import InputError
from conformal.learner import Prediction
from conformal.metrics import covered, interval_score
from conformal.plans import AllRows, Bags, HoldOut, KFold, LeaveOneOut
from icl import InContextRegressor
from icl.networks.kernel import KernelNetwork, fitting, large, network
from icl.networks.kernel.columns import Columns
from icl.networks.kernel.evidence import fold_evidence
from icl.networks.kernel.labels import Labels
from icl.networks.kernel.mixture import solve
from icl.networks.kernel.proposal import draw
from icl.networks.kernel.warps import BENDS, log_slope, unwarp, warp
from icl.priors import make_prior

KERNEL = InContextRegressor("kernel", device="cpu")


def table(rows, columns=4, seed=0):
    """Skewed and noisy, with a binary and a useless column."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    X[:, 1] = X[:, 1] > 0
    return X, np.exp(0.6 * X[:, 0] + X[:, 1] + 0.2 * rng.normal(size=rows))


def both(prediction):
    return np.stack([prediction.mean, prediction.scale])


def assert_folds_equal_refits(X, y, queries):
    """Every fold of a block is drawn, ranked and solved anew, on the scaling that they share."""
    fitter, x, y = KERNEL.network().fitter._replace(heads=32), torch.tensor(X), torch.tensor(y)
    columns = Columns(x)
    inputs, queries = columns(x), columns(torch.tensor(np.vstack([X, queries])))
    block = torch.arange(len(y))[torch.arange(len(y)) % 4 != 1]
    folds = fitter.leave_one_out(inputs, y, block)
    fast, held_out = torch.stack(folds.predict(queries)), torch.cat(folds.held_out())
    for row in block.tolist():
        seen = torch.arange(len(y)) != row
        slow = torch.stack(next(fitter.fit(inputs.rows(seen), y[None, seen])).predict(queries))
        assert_allclose(fast[..., row], slow[..., 0], rtol=1e-6)
        assert_allclose(held_out[:, row], slow[:, row, 0], rtol=1e-6)


@pytest.mark.parametrize("ties", [False, True])
def test_leave_one_out_equals_refitting(ties):
    X, y = table(33)
    assert_folds_equal_refits(X[:30], np.ceil(y[:30]) if ties else y[:30], X[30:])


def test_leave_one_out_equals_refitting_past_the_pilot(monkeypatch):
    monkeypatch.setattr(fitting, "PILOT_ROWS", 14)
    X, y = table(27)
    assert_folds_equal_refits(X[:24], y[:24], X[24:])


def test_a_mixed_table_gives_each_row_its_own_fold(monkeypatch):
    X, y = table(20)
    plain = KERNEL.fit_subsets(X, y, LeaveOneOut(), seed=0)
    monkeypatch.setattr(network, "PILOT_ROWS", 10)
    mixed = KERNEL.fit_subsets(X, y, LeaveOneOut(), seed=0)
    assert_allclose(both(mixed.held_out()), both(plain.held_out()), rtol=1e-6)
    assert_allclose(both(mixed.predict(X[:3])), both(plain.predict(X[:3])), rtol=1e-6)


def test_a_head_is_the_textbook_gaussian_process():
    X, y = map(torch.tensor, table(25))
    net, inputs, labels = KERNEL.network(), Columns(X)(X), Labels(y[:20], False)
    seen, new = inputs.rows(slice(20)), inputs.rows(slice(20, None))
    head = net.proposal.heads(draw(1, inputs, 3), inputs, torch.ones(1, 4))
    K = (head.kernel(inputs, inputs)[0][0] + head.noise_at(inputs)[0].diag()).numpy()
    A, target = np.linalg.inv(K[:20, :20]), labels.warped[:, 0, 2].numpy()
    rules = net.blend(inputs.size)
    solved, left_out = solve(head, torch.tensor([0]), torch.tensor([[2]]), seen, labels, rules)
    mean, variance, _ = solved.at(new, seen, rules)
    assert_allclose(mean.ravel(), K[20:, :20] @ A @ target, rtol=1e-6)
    assert_allclose(variance.ravel(), np.diag(K[20:, 20:] - K[20:, :20] @ A @ K[:20, 20:]), 1e-6)
    dropped = K[0, 1:20] @ np.linalg.solve(K[1:20, 1:20], target[1:])
    assert_allclose(left_out[0, 0, 0], dropped, rtol=1e-6)
    expected = np.linalg.slogdet(A)[1] / 2 - 19 / 2 * np.log(target @ A @ target)
    found = fold_evidence(head, seen, [labels]) - labels.log_jacobian
    assert_allclose(found[0, 0, 2], expected, rtol=1e-6)


@pytest.mark.parametrize("bend", BENDS)
def test_warps_invert_and_have_their_slopes(bend):
    u = torch.linspace(0.01, 0.99, 9, dtype=torch.float64, requires_grad=True)
    bend = torch.tensor(bend, dtype=torch.float64)
    (slope,) = torch.autograd.grad(warp(u, bend).sum(), u)
    assert_allclose(unwarp(warp(u, bend), bend).detach(), u.detach())
    assert_allclose(log_slope(u, bend).detach(), slope.log(), atol=1e-12)


def fit_and_predict(X, y, queries):
    """The reference for `fit_subsets`: one direct call of the fitter, with no plan or ensemble."""
    x, fitter = torch.tensor(X), KERNEL.network().fitter
    columns = Columns(x)
    mixture = next(fitter.fit(columns(x), torch.tensor(y)[None]))
    mean, scale = mixture.predict(columns(torch.tensor(queries)))
    return Prediction(mean[:, 0].numpy(), scale[:, 0].numpy())


@pytest.mark.parametrize("plan", [KFold(3), HoldOut(), Bags(3), AllRows()], ids=repr)
def test_other_plans_equal_refitting(plan):
    X, y = table(24)
    subsets, ensemble = plan.draw(24, 0), KERNEL.fit_subsets(X, y, plan, seed=0)
    refits = []
    for model in range(subsets.n_models):
        rows = np.unique(subsets.seen(model))
        slow = fit_and_predict(X[rows], y[rows], X)
        assert_allclose(both(ensemble.predict(X)[:, model]), both(slow))
        refits.append(slow[subsets.unseen(model)])
    assert_allclose(ensemble.held_out().mean, subsets.pool(refits).mean)


def test_full_conformal_treats_rows_alike_and_is_finite():
    X, y = table(31)
    labels, order = np.stack([y, np.append(y[:-1], 40), -y]), np.roll(np.arange(31), 7)
    found = KERNEL.fitted_values(X, labels, seed=0)
    for at, labelling in enumerate(labels):
        alone = KERNEL.fitted_values(X[order], labelling[None, order], seed=0)
        assert_allclose(both(found[at][order]), both(alone[0]), rtol=1e-6)
    full, plus = (intervals(X[1:], y[1:], X[:1], method=name) for name in ("full", "jackknife+"))
    assert_allclose(full, plus, atol=0.5 * np.ptp(plus))


@pytest.mark.parametrize("label", [-1e9, 2.0, 1e9])
def test_not_even_an_extreme_label_reaches_its_own_fold(label):
    X, y = table(25)
    before = KERNEL.fit_subsets(X, y, LeaveOneOut(), seed=0)
    for row in (y.argmin(), y.argmax(), 7):
        after = KERNEL.fit_subsets(
            X, np.where(np.arange(25) == row, label, y), LeaveOneOut(), seed=0
        )
        assert_allclose(both(after.held_out()[row]), both(before.held_out()[row]), rtol=1e-8)
        assert_allclose(both(after.predict(X)[:, row]), both(before.predict(X)[:, row]), rtol=1e-8)


def intervals(X, y, queries, **options):
    model = ConformalRegressor(KERNEL, score="normalized", random_state=0, **options)
    return model.fit(X, y).predict_interval(queries).to_frame().to_numpy()


def test_units_and_the_order_of_rows_and_columns_do_not_matter():
    X, y = table(40)
    expected = intervals(X[:30], y[:30], X[30:])
    moved = (X * [1e-6, 3, 1e7, 1] + [0, -5, 1e8, 273])[:, ::-1]
    result = intervals(moved[:30], 1e4 + 1e-3 * y[:30], moved[30:])
    assert_allclose((result - 1e4) / 1e-3, expected, atol=1e-5)
    # The order of the rows decides the blocks, so only a single fit is independent of it.
    forward, backward = (clone(KERNEL).fit(X[:30][::step], y[:30][::step]) for step in (1, -1))
    assert_allclose(forward.predict(X[30:]), backward.predict(X[30:]), atol=1e-5)


def test_a_frozen_model_keeps_its_prompt_and_its_scale():
    X, y = table(50)
    fitted = clone(KERNEL).fit(X[:30], y[:30])
    model = ConformalRegressor(FrozenEstimator(fitted)).fit(X[30:], y[30:])
    mean, scale = fitted.predict(X[30:], return_std=True)
    threshold = np.sort(np.abs(y[30:] - mean) / scale)[18]
    assert_allclose(model.predict_interval(X[30:]).upper, mean + threshold * scale)


def test_queries_never_see_each_other():
    X, y = table(39)
    ensemble = KERNEL.fit_subsets(X[:30], y[:30], LeaveOneOut(), seed=0)
    singly = np.concatenate([both(ensemble.predict(row[None])) for row in X[30:]], axis=1)
    assert_allclose(both(ensemble.predict(X[30:])), singly, rtol=1e-8)


@pytest.mark.parametrize("method", ["jackknife+", "split"])
def test_a_constant_target_has_zero_width(method):
    X, _ = table(24)
    assert_array_equal(intervals(X[:20], np.full(20, 0.3), X[20:], method=method), 0.3)


@settings(max_examples=25)
@given(st.integers(2, 14), st.integers(1, 5), st.integers(0, 10**6))
def test_degenerate_tables_give_finite_predictions(rows, columns, seed):
    rng = np.random.default_rng(seed)
    values = rng.choice([0, 0, 1, 1 + 1e-12, -3, 1e12], size=(rows + 2, columns + 1))
    X, y = values[:, 1:], values[:, 0]
    ensemble = KERNEL.fit_subsets(X[:rows], y[:rows], LeaveOneOut(), seed=0)
    for prediction in (ensemble.held_out(), ensemble.predict(X), ensemble.predict(1e30 * X)):
        assert np.isfinite(both(prediction)).all() and (prediction.scale >= 0).all()


def test_intervals_cover_on_tables_from_the_prior():
    batch = make_prior("tables", 6).sample(30, 130, torch.Generator().manual_seed(5))
    shares = [
        covered(y[30:], *intervals(x[:30], y[:30], x[30:]).T).mean()
        for x, y in zip(batch.x.numpy(), batch.y.numpy(), strict=True)
    ]
    assert 0.875 < np.mean(shares) < 0.94


def test_widths_follow_the_noise():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(120, 3))
    y = X[:, 1] + (0.05 + X[:, 0]) * rng.normal(size=120)
    quiet, loud = np.diff(intervals(X, y, [[0.1, 0.5, 0.5], [0.9, 0.5, 0.5]])).ravel()
    assert loud > 2.5 * quiet


def test_finds_the_few_useful_columns_of_a_wide_table():
    X, y = make_friedman1(400, 30, noise=1, random_state=0)
    ridge = ConformalRegressor().fit(X[:100], y[:100]).predict_interval(X[100:])
    ours = interval_score(y[100:], *intervals(X[:100], y[:100], X[100:]).T, 0.1)
    assert ours < 0.7 * interval_score(y[100:], ridge.lower, ridge.upper, 0.1)


def test_a_large_fit_uses_every_row_and_beats_boosting(monkeypatch):
    for module in (fitting, large, network):
        monkeypatch.setattr(module, "PILOT_ROWS", 100)
    monkeypatch.setattr(large, "SCALE_ROWS", 120)
    monkeypatch.setattr(network, "MAX_CLOSED_FORM_ROWS", 200)
    X, y = make_friedman1(900, 12, noise=0.3, random_state=0)
    rows = y[:600].argsort()
    ours, boosting = (
        np.abs(model.fit(X[rows], y[rows]).predict(X[600:]) - y[600:]).mean()
        for model in (clone(KERNEL), HistGradientBoostingRegressor())
    )
    assert ours < 0.4 * boosting


@pytest.mark.parametrize(
    ("shape", "method", "message"),
    [
        ((2001, 1), "jackknife+", "split"),
        ((20_004, 1), "split", "at most 10,000"),
        ((20, 301), "jackknife+", "at most 300"),
    ],
)
def test_limits_are_refused(shape, method, message):
    with pytest.raises(InputError, match=message):
        ConformalRegressor(KERNEL, method).fit(np.zeros(shape), np.zeros(shape[0]))


def test_every_parameter_learns():
    torch.manual_seed(0)
    net = KernelNetwork(KernelNetwork.configure({"heads": 24}))
    net.loss(make_prior("tables", 8).sample(8, 80, torch.Generator()), 60, None).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in net.parameters())


def test_the_prior_is_seeded_and_varied():
    x, y, signal = make_prior("tables", 12).sample(200, 40, torch.Generator().manual_seed(1))
    again = make_prior("tables", 12).sample(200, 40, torch.Generator().manual_seed(1))
    assert again.y.equal(y) and x.shape == (200, 40, 12)
    assert all(part.isfinite().all() for part in (x, y, signal))
    assert len((x.std(1) > 0).sum(1).unique()) > 8
    noise = (y - signal).std(1)
    assert noise.min() < 0.1 and noise.max() > 0.8


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("wrapped", [False, True])
def test_scikit_learn_estimator_checks(wrapped, monkeypatch):
    # The checks fit some hundred times, and none depends on the number of heads.
    few = KERNEL.network().fitter._replace(heads=8)
    monkeypatch.setattr(KernelNetwork, "fitter", few)
    check_estimator(ConformalRegressor(KERNEL, score="normalized") if wrapped else KERNEL)


def test_dataframes_as_they_come_in_pipelines():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "id": np.arange(70),
            "town": pd.array(rng.choice(["a", "b", None], 70), dtype="string"),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=70), "D"),
            "open": rng.random(70) < 0.5,
            "size": np.where(rng.random(70) < 0.1, np.nan, rng.normal(size=70)),
        }
    )
    y = (
        5 * frame["town"].eq("a").fillna(False).astype(int)
        + 3 * frame["open"]
        + 0.1 * rng.normal(size=70)
    )
    select = make_column_transformer(("passthrough", list(frame))).set_output(transform="pandas")
    inside = ConformalRegressor(make_pipeline(select, KERNEL), "split")
    for model in (ConformalRegressor(KERNEL), make_pipeline(select, KERNEL), inside):
        model = pickle.loads(pickle.dumps(model.fit(frame[:50], y[:50])))
        assert model.score(frame[50:], y[50:]) > 0.98
    assert np.isfinite(intervals(frame, y, frame[:2].assign(town="unseen"))).all()
