"""TabICL and TabPFN, on small random networks, against the packages' own estimators."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import PowerTransformer

from conformal import ConformalRegressor
from conformal.errors import InputError
from conformal.plans import AllRows, Bags, KFold, LeaveOneOut
from icl import TabICL, TabPFN
from icl.pretrained import ensemble
from icl.pretrained.backend import LEVELS

DEFAULTS = ["tabicl", "tabpfn_v3_5"]
OLDER = ["tabpfn_v2", "tabpfn_v2_5", "tabpfn_v2_6", "tabpfn_v3"]
TOLERANCE = {"atol": 2e-4, "rtol": 2e-4}
RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(8, 3)), RNG.normal(size=(3, 3))
# The subset without row 0 has a constant column, so its members have another shape.
X[:, 2] = np.arange(8) == 0
Y = 5 + 2 * X[:, 0] + RNG.exponential(size=8)


@pytest.fixture(params=DEFAULTS)
def learner(request, create_pretrained_checkpoint):
    learner_class = TabICL if request.param == "tabicl" else TabPFN
    return learner_class(create_pretrained_checkpoint(request.param), n_estimators=2, device="cpu")


def stack_outputs(prediction):
    assert prediction.levels == LEVELS
    return np.concatenate([prediction.mean[..., None], prediction.quantiles], axis=-1)


def predict_with_package(learner, x, y, queries):
    """[Q, 1 + L] from the package's own estimator."""
    options = {"model_path": learner.model, "n_estimators": 2, "device": "cpu", "random_state": 0}
    if isinstance(learner, TabICL):
        from tabicl import TabICLRegressor

        regressor = TabICLRegressor(allow_auto_download=False, **options).fit(x, y)
        result = regressor.predict(queries, ["mean", "quantiles"], list(LEVELS))
        return np.column_stack([result["mean"], result["quantiles"]])
    from tabpfn import TabPFNRegressor

    regressor = TabPFNRegressor(
        fit_mode="fit_preprocessors"
        if learner.load_backend().supports_batches
        else "fit_with_cache",
        kv_cache_precision="auto",
        inference_precision=torch.float32,
        inference_config={"FINGERPRINT_FEATURE": False},
        **options,
    )
    result = regressor.fit(x, y).predict(queries, output_type="main", quantiles=list(LEVELS))
    return np.column_stack([result["mean"], *result["quantiles"]])


@pytest.mark.parametrize(
    ("learner", "plan"),
    [
        ("tabicl", LeaveOneOut()),
        ("tabicl", KFold(3)),
        ("tabpfn_v3_5", LeaveOneOut()),
        *((name, KFold(2)) for name in OLDER),
    ],
    indirect=["learner"],
    ids=str,
)
def test_batched_subsets_equal_refitting_the_package(learner, plan):
    subsets = plan.draw(len(Y), 0)
    fitted = learner.fit_subsets(X, Y, subsets, seed=0)
    held_out, queries = stack_outputs(fitted.held_out()), stack_outputs(fitted.predict(QUERIES))
    assert np.ptp(queries[..., 0], axis=0).min() > 1e-3
    for model in range(subsets.n_models):
        seen, unseen = subsets.seen(model), subsets.unseen(model)
        expected = predict_with_package(learner, X[seen], Y[seen], np.r_[QUERIES, X[unseen]])
        assert_allclose(np.r_[queries[:, model], held_out[unseen]], expected, **TOLERANCE)


def test_subsets_share_a_forward_pass_and_are_encoded_once(learner, monkeypatch):
    backend_class, batch_sizes = type(learner.load_backend()), []
    encode_members = backend_class.encode_members

    def record_batch(self, members):
        batch_sizes.append(len(members))
        return encode_members(self, members)

    monkeypatch.setattr(backend_class, "encode_members", record_batch)
    learner.fit_subsets(X[:, :2], Y, KFold(4), seed=0).predict(QUERIES[:, :2])
    assert sum(batch_sizes) == 4 * learner.n_estimators
    assert min(batch_sizes) >= 4


def test_memory_limits_do_not_change_predictions(learner, monkeypatch):
    expected = learner.fit_subsets(X, Y, Bags(3), seed=0)
    expected_queries = stack_outputs(expected.predict(QUERIES))
    monkeypatch.setattr(ensemble, "PASS_CELLS", 1)
    actual = learner.set_params(cache_bytes=0).fit_subsets(X, Y, Bags(3), seed=0)
    groups = [group for _, group in actual.ensemble.ensemble.groups]
    assert groups == [None] * Bags(3).draw(len(Y), 0).n_models
    assert_allclose(actual.held_out().quantiles, expected.held_out().quantiles, **TOLERANCE)
    assert_allclose(stack_outputs(actual.predict(QUERIES)), expected_queries, **TOLERANCE)


def test_cache_size_includes_keys_and_values(learner):
    ((_, group),) = learner.fit(X, Y).ensemble_.ensemble.ensemble.groups
    assert ensemble.count_bytes(group.passes) > 10 * ensemble.count_bytes(group.members) > 0


@pytest.mark.parametrize("learner", ["tabicl"], indirect=True)
def test_separately_encoded_subsets_share_cache_bytes(learner, monkeypatch):
    monkeypatch.setattr(ensemble, "count_bytes", lambda value: 100)
    x = np.where(np.eye(8, 3), np.nan, X)
    fitted = learner.set_params(cache_bytes=250).fit_subsets(x, Y, KFold(3), seed=0)
    groups = [group for part in fitted.ensemble.parts for _, group in part.ensemble.groups]
    assert [group is not None for group in groups] == [True, True, False]


@pytest.mark.parametrize("learner", DEFAULTS + OLDER, indirect=True)
def test_outlying_queries_do_not_affect_other_queries(learner):
    fitted = learner.fit_subsets(X[1:], Y[1:], AllRows(), seed=0)
    together = stack_outputs(fitted.predict(np.r_[X[1:2], 1e6 * QUERIES]))
    assert_allclose(together[:1], stack_outputs(fitted.predict(X[1:2])), **TOLERANCE)


def test_tabpfn_quantiles_equal_the_package_in_inner_and_outer_buckets():
    module = pytest.importorskip("tabpfn.architectures.shared.bar_distribution")
    from icl.pretrained.tabpfn_backend import compute_quantiles

    borders = torch.tensor([-3, -1, 0, 0.5, 4], dtype=torch.float64)
    logits = torch.tensor([[0, 1, 2, 0], [3, -np.inf, 0, 1]], dtype=torch.float64)
    distribution = module.FullSupportBarDistribution(borders)
    expected = torch.stack([distribution.icdf(logits, level) for level in LEVELS], dim=-1)
    assert_allclose(compute_quantiles(logits, borders), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:overflow encountered:RuntimeWarning")
@pytest.mark.parametrize("learner", ["tabicl"], indirect=True)
def test_overflow_in_one_query_does_not_clip_other_queries(learner, monkeypatch):
    monkeypatch.setattr(PowerTransformer, "_yeo_johnson_optimize", lambda self, x: 200.0)
    learner.fit(X[:, :1], Y)
    queries = np.array([[1.02 * X[:, 0].max()], [1e6]])
    expected = [predict_with_package(learner, X[:, :1], Y, row[None])[0, 0] for row in queries]
    assert_allclose(learner.predict(queries), expected, **TOLERANCE)


def test_constant_contexts_predict_the_distribution_of_their_labels(learner):
    assert_array_equal(learner.fit(X, np.full(8, 0.1)).predict(QUERIES), 0.1)
    # Only the first subset has no varying column.
    held_out = learner.fit_subsets(X[:3, 2:], Y[:3], LeaveOneOut(), seed=0).held_out()
    expected = [Y[1:3].mean(), *np.quantile(Y[1:3], LEVELS)]
    assert_allclose(stack_outputs(held_out)[0], expected)
    assert np.isfinite(stack_outputs(held_out)).all()


def test_defaults_give_jackknife_plus_on_a_dataframe(learner):
    frame = pd.DataFrame({"size": np.r_[np.nan, X[1:, 0]], "town": list("abababab")})
    model = ConformalRegressor(learner, "auto", random_state=0).fit(frame, Y)
    assert (model.method_.name, model.score_.name) == ("jackknife+", "distribution")
    intervals = model.predict_interval(frame[1:3], 0.4).to_frame()
    assert np.isfinite(intervals).all(axis=None)
    assert (intervals["lower"] < intervals["upper"]).all()
    restored = pickle.loads(pickle.dumps(model))
    assert_allclose(restored.predict_interval(frame[1:3], 0.4).to_frame(), intervals)


def test_too_many_rows_are_refused(learner):
    row_count = learner.get_capabilities().max_rows + 1
    with pytest.raises(InputError, match=f"Got {row_count:,} rows"):
        learner.fit(RNG.normal(size=(row_count, 1)), RNG.normal(size=row_count))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_estimators": 0}, "n_estimators"),
        ({"random_state": 0.5}, "random_state"),
        ({"cache_bytes": -1}, "cache_bytes"),
        ({"model": "absent/model.ckpt"}, "is not a file"),
        ({"device": "tpu"}, "Unknown device"),
    ],
)
def test_invalid_options_are_refused(learner, options, message):
    with pytest.raises(InputError, match=message):
        learner.set_params(**options).fit(X, Y)


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("force_unsafe_load", ["0", "1"])
def test_checkpoints_cannot_run_code(learner, tmp_path, monkeypatch, force_unsafe_load):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", force_unsafe_load)
    marker, path = tmp_path / "marker", tmp_path / "model.ckpt"
    torch.save({"config": CreatesFileWhenUnpickled(marker)}, path)
    with pytest.raises(InputError, match=r"other than weights|could run code"):
        learner.set_params(model=path).fit(X, Y)
    assert not marker.exists()


@pytest.mark.parametrize("learner_class", [TabICL, TabPFN])
def test_missing_package_error_names_the_extra(learner_class, monkeypatch):
    package = learner_class.__name__.lower()
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=rf"icj\[{package}\]"):
        ConformalRegressor(learner_class()).fit(X, Y)
