"""The path made for GPUs: its results on the CPU, and its device traffic on the meta device."""

from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from conformal.batch import Dataset, predict_dataset
from conformal.errors import InputError
from conformal.plans import AllRows, Bags, HoldOut, KFold, LeaveOneOut
from icl import BatchedMLP, InContextRegressor, checkpoint, literal, mlp
from icl.gpu_check.prompting import TARGETS, compute_error, sample_datasets
from icl.networks import batching, fused, gpt2
from icl.priors import make_prior
from icl.training import Job

PLANS = [LeaveOneOut(), KFold(4), HoldOut(), AllRows(), Bags(6), Bags(1, 5, replace=False)]


def create_datasets(shapes, column_count=3):
    rng, datasets = np.random.default_rng(0), []
    for seed, (row_count, query_count) in enumerate(shapes):
        X, queries = np.split(rng.normal(size=(row_count + query_count, column_count)), [row_count])
        datasets.append(Dataset(X, np.sin(X).sum(axis=1), queries, seed))
    return datasets


def assert_same_predictions(results, expected, tolerance=1e-5):
    for result, other in zip(results, expected, strict=True):
        for actual, reference in zip(result, other, strict=True):
            assert_allclose(actual.mean, reference.mean, atol=tolerance, rtol=0, strict=True)
            assert (actual.scale is None) == (reference.scale is None)
            if reference.scale is not None:
                assert_allclose(actual.scale, reference.scale, atol=tolerance, rtol=0)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shapes=st.lists(st.tuples(st.integers(6, 14), st.integers(0, 12)), min_size=1, max_size=3),
    plan=st.sampled_from(PLANS),
    pass_rows=st.sampled_from([1, 70, 10_000]),
)
def test_batched_gpt2_equals_algorithm_1(
    use_batches, random_network, monkeypatch, shapes, plan, pass_rows
):
    network, datasets = random_network("gpt2"), create_datasets(shapes * 2)
    monkeypatch.setattr(gpt2, "PASS_ACTIVATIONS", pass_rows * network.config.width)
    subsets = [plan.draw(len(data.y), data.seed) for data in datasets]
    results = network.predict_datasets(datasets, subsets)
    for data, dataset_subsets, (held_out, query) in zip(datasets, subsets, results, strict=True):
        x, y = torch.tensor(np.r_[data.X, data.queries]), torch.tensor(data.y)
        expected = np.zeros((len(x), dataset_subsets.n_models))
        is_unseen = np.zeros((len(y), dataset_subsets.n_models))
        for model in range(dataset_subsets.n_models):
            seen = dataset_subsets.seen(model)
            expected[:, model] = literal.prompt_each_query(network, x[seen], y[seen], x)
            is_unseen[dataset_subsets.unseen(model), model] = 1
        assert_allclose(query.mean, expected[len(y) :], atol=1e-5, rtol=0, strict=True)
        with np.errstate(invalid="ignore"):
            pooled = (expected[: len(y)] * is_unseen).sum(1) / is_unseen.sum(1)
        assert_allclose(held_out.mean, pooled[dataset_subsets.calibration], atol=1e-5, rtol=0)


def test_shipped_gpt2_at_full_size_equals_algorithm_1(monkeypatch):
    monkeypatch.setattr(gpt2.GPT2Network, "uses_batches", True)
    monkeypatch.setattr(fused, "MIN_SHARING_PROMPTS", 1)
    network = checkpoint.load(checkpoint.locate("gpt2-sinusoid-1d"))[0]
    (data,) = sample_datasets(make_prior("sinusoid", 1), 1)
    ((held_out, query),) = network.predict_datasets([data], [LeaveOneOut().draw(100, 0)])
    for row in (0, 15, 16, 57, 98, 99):
        context = (torch.tensor(np.delete(array, row, axis=0)) for array in data[:2])
        queries = torch.tensor(np.r_[data.X[[row]], data.queries[::10]])
        expected = literal.prompt_each_query(network, *context, queries)
        assert_allclose([held_out.mean[row], *query.mean[::10, row]], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("plan", PLANS, ids=repr)
@pytest.mark.parametrize("name", ["gpt2-relu-1d", "set-relu-1d"])
def test_regressor_batches_equal_single_fits(name, plan, request):
    learner = InContextRegressor(name, "cpu")
    datasets = create_datasets([(9, 4), (12, 4), (9, 4), (9, 2), (9, 4)], column_count=1)
    datasets[2].X[:] = 0.5
    datasets[4].queries[1] = np.nan
    expected = [predict_dataset(learner, data, plan) for data in datasets]
    assert learner.get_batch_size() == 1
    request.getfixturevalue("use_batches")
    assert learner.get_batch_size() > 1
    assert_same_predictions(learner.predict_datasets(datasets, plan), expected)


@pytest.mark.usefixtures("use_batches")
def test_regressor_batches_refuse_invalid_data_sets():
    learner = InContextRegressor("gpt2-relu-1d", "cpu")
    with pytest.raises(InputError, match="Got 102 rows"):
        learner.predict_datasets(create_datasets([(103, 1)] * 2, 1), LeaveOneOut())
    datasets = create_datasets([(9, 1)] * 2, 1)
    datasets[1].y[3] = np.nan
    with pytest.raises(InputError, match="target is NaN in row 3"):
        learner.predict_datasets(datasets, LeaveOneOut())


@pytest.mark.parametrize("plan", PLANS, ids=repr)
@pytest.mark.parametrize("activation_count", [10**6, 5000, 100])
def test_mlp_batches_equal_single_fits(plan, activation_count, monkeypatch):
    learner, datasets = BatchedMLP(16, 30, 0.01, "cpu"), create_datasets([(9, 4)] * 5)
    expected = [predict_dataset(learner, data, plan) for data in datasets]
    monkeypatch.setattr(BatchedMLP, "get_batch_size", lambda self: 8)
    monkeypatch.setitem(mlp.ACTIVATIONS, "cpu", activation_count)
    assert_same_predictions(learner.predict_datasets(datasets, plan), expected, 1e-4)


@pytest.mark.usefixtures("use_batches")
@pytest.mark.parametrize("name", ["cubic-1d", "sinusoid-1d", "linear-20d"])
def test_float16_is_within_its_stated_error(name, monkeypatch):
    monkeypatch.setattr(fused, "CHUNK_QUERIES", 64)
    network, metadata = checkpoint.load(checkpoint.locate(f"gpt2-{name}"))
    datasets = sample_datasets(make_prior(metadata["prior"]["name"], network.config.dim), 12)
    subsets, means = [AllRows().draw(100, 0)] * 12, {}
    for network.precision in ("float32", "float16"):
        results = network.predict_datasets(datasets, subsets)
        means[network.precision] = np.array([result.query.mean for result in results])
    assert 1e-5 < compute_error(means["float16"], means["float32"]) < TARGETS["float16"][1]
    with pytest.raises(InputError, match="precision='float32'"):
        network.predict_datasets([datasets[0]._replace(y=datasets[0].y + 1e5)], subsets[:1])


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [("gpt2", "float32"), ("gpt2", "float16"), ("set", "float32"), ("table", "float32")],
)
def test_the_branches_for_gpu_tensors_give_the_cpus_results(
    architecture, precision, random_network, request, monkeypatch
):
    network, datasets = random_network(architecture), create_datasets([(9, 4)] * 2)
    subsets = KFold(4).draw(9, 0)
    ensembles = [network.fit_subsets(data.X, data.y, subsets) for data in datasets]
    expected = [
        (e.held_out(), e.predict(d.queries)) for e, d in zip(ensembles, datasets, strict=True)
    ]
    request.getfixturevalue("use_batches")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    network.precision = precision
    results = network.predict_datasets(datasets, [subsets] * 2)
    assert_same_predictions(results, expected, TARGETS[precision][1])


def test_precision_is_validated_and_is_float32_on_a_cpu():
    assert InContextRegressor("gpt2-relu-1d", "cpu", "float16").network().precision == "float32"
    with pytest.raises(InputError, match="Unknown set precision 'float16'"):
        InContextRegressor("set-relu-1d", "cpu", "float16").check(5, 1)


class WithoutPinning(TorchFunctionMode):
    """Pinned memory needs a GPU driver."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


class DeviceCounter(TorchDispatchMode):
    """Count the work of the meta device, which stands in for a GPU and holds no values.

    An operation whose result or shape depends on values, such as `item`, raises there.
    """

    def __init__(self):
        super().__init__()
        self.counts, self.events, self.largest_bytes = Counter(), [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.record("synchronization")
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        result = operation(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if getattr(leaf, "is_meta", False)]
        if outputs and not operation.is_view:
            is_upload = any(tensor.is_cpu and tensor.ndim for tensor in inputs)
            is_blocking = is_upload and not kwargs.get("non_blocking")
            self.record("synchronization" if is_blocking else "launch")
            self.largest_bytes = max(self.largest_bytes, *(tensor.nbytes for tensor in outputs))
        return result

    def record(self, event):
        self.counts[event] += 1
        self.events.append(event)


@pytest.fixture
def count_device_work(monkeypatch):
    """100 folds on the meta device, with attention as one kernel, as it is on a GPU."""
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda q, *_, **__: q.clone()
    )

    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())

    monkeypatch.setattr("torch.nn.attention.bias.causal_lower_right", lambda *_: None)

    def count(architecture, dataset_count, query_count=50, row_count=100):
        job = Job(architecture, network={"max_context": row_count})
        network = job.create_network().freeze().to("meta")
        datasets = create_datasets([(row_count, query_count)] * dataset_count, column_count=1)
        subsets = [KFold(100).draw(row_count, 0)] * dataset_count
        with WithoutPinning():
            with DeviceCounter():  # The first call also folds the weights.
                network.predict_datasets(datasets[:1], subsets[:1])
            with DeviceCounter() as counter:
                network.predict_datasets(datasets, subsets)
        return counter

    return count


@pytest.mark.parametrize("name", ["gpt2", "set"])
def test_launch_count_is_independent_of_the_data_set_count(name, count_device_work):
    few, many = count_device_work(name, 2), count_device_work(name, 5)
    assert few.counts == many.counts
    assert 50 < many.counts["launch"] < 300


@pytest.mark.parametrize("name", ["gpt2", "set"])
def test_the_host_synchronizes_once_after_all_passes(name, count_device_work):
    one_pass, several_passes = count_device_work(name, 2), count_device_work(name, 40)
    assert several_passes.counts["launch"] > 2 * one_pass.counts["launch"]
    assert several_passes.counts["synchronization"] == 1
    assert several_passes.events[-1] == "synchronization"


@pytest.mark.parametrize("sizes", [(60, 50, 100), (1, 10_000, 100), (1, 2000, 500)])
def test_no_tensor_grows_with_the_job(sizes, count_device_work):
    counter = count_device_work("gpt2", *sizes)
    assert 2**26 < counter.largest_bytes < 40 * gpt2.PASS_ACTIVATIONS


def test_leave_one_out_computes_about_half_of_the_context_tokens():
    subsets = LeaveOneOut().draw(100, 0)
    contexts = np.array([subsets.seen(m) + start for start in (0, 100) for m in range(100)])
    prompts = batching.Prompts(torch.zeros(200, 1), torch.zeros(200), contexts, contexts[:, :1])
    assert 0.5 < len(fused.create_layout(prompts).values) / (2 * contexts.size) < 0.6
