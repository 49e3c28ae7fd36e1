from dataclasses import asdict

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

from conformal import ConformalRegressor
from conformal.batch import Dataset
from conformal.errors import InputError
from conformal.plans import AllRows, Bags, HoldOut, KFold, LeaveOneOut
from icl import InContextRegressor, checkpoint
from icl.networks import batching
from icl.networks.table import TableConfig, TableNetwork
from icl.networks.table.features import fit_statistics
from icl.networks.table.quantiles import TARGET_LIMIT, compute_levels, compute_moments
from icl.networks.table.statistics import expand_tails
from icl.priors import Batch, make_prior
from icl.priors.causal.columns import observe_columns
from icl.priors.causal.layout import sample_layout
from icl.priors.causal.random_source import RandomSource
from icl.training import Job, train
from icl.training.table_sampler import SHAPE_COUNT, TableSampler

TINY = {
    "max_context": 40,
    "cell_width": 16,
    "row_width": 24,
    "pooled_width": 4,
    "stages": 2,
    "row_layers": 1,
}
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
PLANS = [LeaveOneOut(), KFold(4), HoldOut(), AllRows(), Bags(6)]
CPU = torch.device("cpu")


def create_network(dim=6):
    torch.manual_seed(0)
    network = TableNetwork(TableConfig(dim, **TINY))
    # The head starts near zero, which would hide differences between inputs.
    network.head.output.data *= 10
    return network


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def create_job(**recipe):
    return Job("table", "causal-tables", dim=4, network=TINY, recipe={"batch": 1, **recipe})


@pytest.fixture(scope="module")
def network():
    return create_network().freeze()


@pytest.fixture
def table():
    """20 context rows, their labels, and 7 queries, with ties and missing values."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(27, 4))
    x[:, 1], x[:, 2] = rng.integers(4, size=27), rng.random(27) < 0.2
    y = (np.sin(x[:, 0]) + x[:, 1] + rng.normal(size=27)).round(1)
    x[::5, 3] = np.nan
    return x[:20], y[:20], x[20:]


@torch.no_grad()
def predict_quantiles(network, x, y, queries):
    x, y, queries = (torch.tensor(part)[None] for part in (x, y, queries))
    return network.decode_queries(network.encode(x, y), queries)[0, :, 2:].numpy()


@torch.no_grad()
def predict_moments(network, x, y, queries):
    x, y, queries = (torch.tensor(part)[None] for part in (x, y, queries))
    return network.decode_queries(network.encode(x, y), queries)[0, :, :2].numpy()


@torch.no_grad()
def predict_without_cache(network, x, y, query):
    """The mean, scale and quantiles from the training pass: context and query in one sequence."""
    x, y, query = (torch.tensor(part)[None] for part in (x, y, query))
    statistics = fit_statistics(x, y)
    rows = network._transform_rows(statistics, torch.cat([x, query[None]], 1), y, cache=None)
    unitless = expand_tails(network.head(rows)[0, -1].double().clamp(-TARGET_LIMIT, TARGET_LIMIT))
    quantiles = statistics.labels.median[0] + statistics.labels.scale[0] * unitless
    return [*(moment.item() for moment in compute_moments(quantiles)), *quantiles.tolist()]


def stack_outputs(prediction):
    assert prediction.levels == tuple(compute_levels(CPU).tolist())
    moments = np.stack([prediction.mean, prediction.scale], -1)
    return np.concatenate([moments, prediction.quantiles], -1)


def test_predictions_are_invariant_to_context_order(network, table):
    x, y, queries = table
    order = np.random.default_rng(1).permutation(len(y))
    expected = predict_quantiles(network, x, y, queries)
    assert expected.std(axis=0).min() > 0.05
    assert_allclose(predict_quantiles(network, x[order], y[order], queries), expected, **TOLERANCE)


def test_queries_are_independent(network, table):
    x, y, queries = table
    separate = [predict_quantiles(network, x, y, query[None])[0] for query in queries]
    together = predict_quantiles(network, x, y, np.r_[queries, 1e9 * queries])
    assert_allclose(together[: len(queries)], separate, **TOLERANCE)


@pytest.mark.parametrize("plan", PLANS, ids=repr)
def test_engine_equals_uncached_pass(network, table, plan):
    x, y, queries = table
    subsets = plan.draw(len(y), 0)
    actual = network.fit_subsets(x, y, subsets).predict(queries[:3])
    contexts = [subsets.seen(model) for model in range(subsets.n_models)]
    expected = [
        [predict_without_cache(network, x[indices], y[indices], query) for indices in contexts]
        for query in queries[:3]
    ]
    assert_allclose(stack_outputs(actual), expected, **TOLERANCE)


@pytest.mark.parametrize("max_queued_bytes", [1, 1 << 28])
def test_batched_path_equals_uncached_pass(network, table, monkeypatch, max_queued_bytes):
    monkeypatch.setattr(batching, "MAX_QUEUED_BYTES", max_queued_bytes)
    x, y, queries = table
    datasets = [Dataset(x, y, queries[:2]), Dataset(x[:9], -y[:9], queries[2:4])]
    subsets = [KFold(3).draw(len(data.y), 0) for data in datasets]
    results = network.predict_datasets(datasets, subsets)
    for data, folds, result in zip(datasets, subsets, results, strict=True):
        for model in range(folds.n_models):
            seen, unseen = folds.seen(model), folds.unseen(model)
            expected = [
                predict_without_cache(network, data.X[seen], data.y[seen], query)
                for query in np.r_[data.queries, data.X[unseen]]
            ]
            assert_allclose(stack_outputs(result.query[:, model]), expected[:2], **TOLERANCE)
            assert_allclose(stack_outputs(result.held_out[unseen]), expected[2:], **TOLERANCE)


def test_fitted_values_equal_uncached_pass(network, table, monkeypatch):
    monkeypatch.setattr(TableNetwork, "group_rows", 8)  # Two labellings in a pass.
    x, y = table[0][:6], table[1][:6]
    labels = np.stack([y, -y, y**2])
    expected = [[predict_without_cache(network, x, each, row) for row in x] for each in labels]
    assert_allclose(stack_outputs(network.fitted_values(x, labels)), expected, **TOLERANCE)


@pytest.mark.parametrize("method", ["split", "cv+", "jackknife+", "jackknife+ab"])
def test_auto_score_is_distribution(network, table, tmp_path, method):
    x, y, queries = table
    checkpoint.save(network, {"architecture": "table", "network": asdict(network.config)}, tmp_path)
    model = ConformalRegressor(InContextRegressor(tmp_path, "cpu"), method, random_state=0)
    intervals = model.fit(x, y).predict_interval(queries, 0.3)
    assert model.score_.name == "distribution"
    assert np.isfinite(intervals.upper - intervals.lower).all()
    assert (intervals.lower < intervals.upper).all()


def test_held_out_prediction_equals_uncached_pass_without_its_row(network, table):
    x, y, _ = table
    actual = network.fit_subsets(x, y, LeaveOneOut().draw(len(y), 0)).held_out()
    expected = [
        predict_without_cache(network, np.delete(x, index, 0), np.delete(y, index), x[index])
        for index in range(len(y))
    ]
    assert_allclose(stack_outputs(actual), expected, **TOLERANCE)


def test_held_out_label_does_not_affect_its_prediction(network, table):
    x, y, _ = table
    subsets, is_changed = LeaveOneOut().draw(len(y), 0), np.arange(len(y)) == 3
    before = network.fit_subsets(x, y, subsets).held_out()
    after = network.fit_subsets(x, y + 100 * is_changed, subsets).held_out()
    assert (after.mean[3], after.scale[3]) == (before.mean[3], before.scale[3])
    assert (after.mean != before.mean)[~is_changed].all()


def test_quantiles_and_levels_increase(network, table):
    quantiles, levels = predict_quantiles(network, *table), network.levels
    assert quantiles.shape == (7, len(levels))
    assert (np.diff(quantiles) > 0).all()
    assert (np.diff(np.r_[0, levels, 1]) > 0).all()


def test_moments_of_normal_quantiles_are_mean_and_standard_deviation():
    mean, scale = compute_moments(5 + 2 * torch.special.ndtri(compute_levels(CPU)))
    assert (mean.item(), scale.item()) == pytest.approx((5, 2), rel=0.01)


@pytest.mark.parametrize("unit", [1e-200, 1e-9, 3.0, 1e200])
def test_predictions_are_equivariant_to_units(network, table, unit):
    x, y, queries = table
    x[:, 2] = 0  # The queries differ from this constant column.
    expected = predict_moments(network, x, y, queries)
    factors, shifts = unit * np.array([1, 7, 0.3, 50]), np.array([1e6, -3, 2, 0])
    x, queries = (x + shifts) * factors, (queries + shifts) * factors
    actual = predict_moments(network, x, (y + 1e6) * unit, queries)
    assert_allclose(actual / unit - [1e6, 0], expected, **TOLERANCE)


@pytest.mark.parametrize("row_count", [1, 2, 20])
@pytest.mark.parametrize("fill_value", [0.0, 1e300, np.nan])
@pytest.mark.parametrize("column_count", [1, 4])
def test_degenerate_tables_give_finite_predictions(
    network, table, row_count, fill_value, column_count
):
    x, y, queries = table
    x[:, 0] = fill_value
    moments = predict_moments(
        network, x[:row_count, :column_count], y[:row_count], queries[:, :column_count]
    )
    assert np.isfinite(moments).all()
    assert (moments[:, 1] > 0).all()


def test_constant_labels_are_predicted_exactly(network, table):
    x, y, queries = table
    assert (predict_moments(network, x, np.full_like(y, 0.1), queries) == [0.1, 1]).all()


def test_scale_of_rare_indicator_is_near_its_standard_deviation():
    x = (torch.arange(1000) < 10).double()[None, :, None]
    assert fit_statistics(x, x[..., 0]).columns.scale.item() == pytest.approx(0.1, rel=0.3)


@torch.no_grad()
def test_cache_size_counts_all_storage(network, table):
    cache = network.encode(*(torch.tensor(part)[None] for part in table[:2]))
    storage_sizes = [tensor.untyped_storage().nbytes() for tensor in (*cache.tensors, *cache.extra)]
    assert cache.nbytes >= sum(storage_sizes)


def test_check_rejects_tables_above_the_limits(network):
    network.check(40, 6)
    with pytest.raises(InputError, match=r"7 columns .* at most 6"):
        network.check(40, 7)
    with pytest.raises(InputError, match=r"41 rows .* at most 40"):
        network.check(41, 6)


@pytest.mark.parametrize("use_bfloat16", [False, True])
def test_loss_gives_every_parameter_a_finite_gradient(use_bfloat16):
    network = create_network()
    x, y, _ = make_prior("causal-tables", 6).sample(16, 24, create_generator())
    x[0], x[1, :8], x[2, 0], y[3], y[4, :8], y[5, 0] = np.nan, np.nan, 3e38, 1, 0, 3e38
    with torch.autocast("cpu", torch.bfloat16, use_bfloat16):
        loss = network.loss(Batch(x, y, y), 8, None)
    loss.backward()
    assert loss.isfinite()
    for name, parameter in network.named_parameters():
        assert parameter.grad.isfinite().all() and parameter.grad.any(), name


def test_loss_reads_no_values_on_the_host():
    """Meta tensors have no values, so whatever a CUDA graph cannot replay raises an error."""
    x, y = torch.empty(2, 16, 3, device="meta"), torch.empty(2, 16, device="meta")
    create_network().to("meta").loss(Batch(x, y, y), 8, None).backward()


def test_compiled_loss_equals_eager_loss_without_recompiling(table):
    compiled, eager, graphs = create_network(), create_network(), []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    compiled.compile_training(record_graph)
    for table_count, context_size, row_count, dim in [(4, 4, 16, 4), (2, 9, 24, 6), (7, 30, 40, 2)]:
        batch = make_prior("causal-tables", dim).sample(table_count, row_count, create_generator())
        assert_close(*(model.loss(batch, context_size, None) for model in (compiled, eager)))
    assert compiled.state_dict().keys() == eager.state_dict().keys()
    assert_allclose(predict_moments(compiled, *table), predict_moments(eager, *table))
    assert len(graphs) == 2


@pytest.mark.parametrize(("dim", "row_count"), [(1, 1), (1, 30), (2, 2), (9, 60), (100, 12)])
def test_prior_is_finite_and_depends_only_on_its_generator(dim, row_count):
    prior, global_state = make_prior("causal-tables", dim), torch.get_rng_state()
    first, repeated, other = (
        prior.sample(200, row_count, create_generator(seed)) for seed in (0, 0, 1)
    )
    assert first.x.shape == (200, row_count, dim)
    assert first.y.isfinite().all() and not first.x.isinf().any()
    assert_close(first, repeated, rtol=0, atol=0, equal_nan=True)
    assert not first.x.nan_to_num().equal(other.x.nan_to_num())
    assert torch.get_rng_state().equal(global_state)


def test_prior_encodes_categories_and_missing_values_in_every_form():
    rng = RandomSource(create_generator())
    layout = sample_layout(rng, 300, 12)
    x = observe_columns(rng, rng.normal(300, 50, 12), layout).observed
    is_one_hot, is_imputed = layout.is_one_hot.expand_as(x), layout.is_imputed.expand_as(x)
    assert x[~is_one_hot & ~is_imputed].isnan().any()

    run_sums = torch.zeros_like(x).scatter_add(2, layout.leader.expand_as(x), x)
    assert run_sums[is_one_hot].unique().tolist() == [0, 1]

    is_flagged = is_imputed & (layout.offset == 1) & (x == 1)
    filled, medians = layout.broadcast_leaders(x), layout.broadcast_leaders(x).median(1, True)[0]
    assert is_flagged.any()
    assert (filled == medians)[is_flagged].all()


def test_sampler_batch_depends_only_on_seed_and_step():
    parts = create_job().resolve()
    sampler = TableSampler(parts, 0, CPU)
    steps = range(1, 2 * sampler.block_cycles * SHAPE_COUNT, SHAPE_COUNT)
    batches = [sampler.sample(step) for step in steps]
    assert len({batch.y.sum().item() for batch, _ in batches}) == len(steps)
    for step, expected in zip(steps, batches, strict=True):
        resumed = TableSampler(parts, 0, CPU).sample(step)
        assert_close(resumed, expected, rtol=0, atol=0, equal_nan=True)
    assert not TableSampler(parts, 1, CPU).sample(1)[0].y.equal(batches[0][0].y)


@pytest.mark.parametrize(("dim", "max_context"), [(1, 1), (4, 8), (128, 2048)])
def test_sampler_shapes_reach_but_do_not_exceed_the_limits(dim, max_context):
    parts = Job("table", "causal-tables", dim, network={"max_context": max_context}).resolve()
    shapes = TableSampler(parts, 0, CPU).shapes
    assert max(shape.column_count for shape in shapes) == dim
    assert max(shape.context_size for shape in shapes) == max_context
    assert all(0 < shape.context_size < shape.row_count for shape in shapes)


@pytest.mark.filterwarnings("ignore::icl.training.validation.UntrainedModelWarning")
def test_training_lowers_the_loss_and_checkpoint_round_trips(tmp_path, table):
    job = create_job(steps=120, batch=2, learning_rate=0.01, bfloat16=False)
    metadata = train(job, tmp_path / "trained", device="cpu")
    trained = checkpoint.load(tmp_path / "trained")[0]
    batch = make_prior("causal-tables", 4).sample(64, 60, create_generator(1))
    with torch.no_grad():
        initial_loss = TableNetwork(trained.config).loss(batch, 30, None)
        assert trained.loss(batch, 30, None) < initial_loss - 0.1

    checkpoint.save(trained, metadata, tmp_path)
    loaded = checkpoint.load(tmp_path)[0]
    assert (predict_quantiles(loaded, *table) == predict_quantiles(trained, *table)).all()
