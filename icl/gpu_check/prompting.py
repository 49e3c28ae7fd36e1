"""Prompting and retraining on a device: agreement with the CPU, and speed against transformers."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from conformal.arrays import Floats
from conformal.batch import Dataset, DatasetPrediction
from conformal.plans import LeaveOneOut
from icl import checkpoint, literal
from icl.devices import synchronize
from icl.gpu_check.measurement import Measurement
from icl.networks import Network
from icl.networks.gpt2 import GPT2Network
from icl.priors import Prior, make_prior

ROW_COUNT, QUERY_COUNT = 100, 50
FOLDS = LeaveOneOut().draw(ROW_COUNT, 0)
COLUMN_COUNTS = {"gpt2-sinusoid-1d": 1, "set-relu-20d": 20, "kernel": 5}
BATCH_SIZE = 64
TARGETS = {"float32": (2, 1e-5), "float16": (8, 5e-3)}
"""The least speed-up of GPT-2 small over transformers, and the limit of `compute_error`."""


def sample_datasets(prior: Prior, count: int) -> list[Dataset]:
    x, y, _ = prior.sample(count, ROW_COUNT + QUERY_COUNT, torch.Generator().manual_seed(0))
    pairs = zip(x.double().numpy(), y.double().numpy(), strict=True)
    return [Dataset(X[:ROW_COUNT], labels[:ROW_COUNT], X[ROW_COUNT:]) for X, labels in pairs]


def predict_folds(network: Network, data: Dataset) -> DatasetPrediction:
    """Leave-one-out predictions, of one block if need be, as `ConformalRegressor` gets them."""
    subsets = FOLDS.select_models(np.arange(ROW_COUNT // 2)) if network.shares_statistics else FOLDS
    ensemble = network.fit_subsets(data.X, data.y, subsets)
    return DatasetPrediction(ensemble.held_out(), ensemble.predict(data.queries))


def check_agreement(device: torch.device) -> Iterator[Measurement]:
    for name, column_count in COLUMN_COUNTS.items():
        on_cpu = checkpoint.load(checkpoint.locate(name))[0]
        network = copy.deepcopy(on_cpu).to(device)
        datasets = sample_datasets(make_prior("relu", column_count), 2)
        results = [predict_folds(network, datasets[0])]
        if network.uses_batches:
            results += network.predict_datasets(datasets, [FOLDS] * 2)[:1]
        difference = np.abs(
            _stack_predictions(results) - _stack_predictions([predict_folds(on_cpu, datasets[0])])
        ).max()
        yield Measurement(f"{name}: largest difference from the CPU", difference, 1e-4)


def check_retraining(device: torch.device) -> Iterator[Measurement]:
    from icl.mlp import BatchedMLP

    datasets = sample_datasets(make_prior("relu", 1), 2)
    results = [
        _stack_predictions(
            BatchedMLP(steps=20, device=name).predict_datasets(datasets, LeaveOneOut())
        )
        for name in ("cpu", str(device))
    ]
    difference = np.ptp(results, axis=0).max()
    yield Measurement("batched MLP: largest difference from the CPU", difference, 1e-3)


def check_speed(device: torch.device, batch_size: int = BATCH_SIZE) -> Iterator[Measurement]:
    """Milliseconds for each data set. Ours include the copies from and to the host."""
    network = checkpoint.load(checkpoint.locate("gpt2-sinusoid-1d"))[0].to(device)
    assert isinstance(network, GPT2Network)
    datasets = sample_datasets(make_prior("sinusoid", 1), batch_size)
    tensors = [[torch.tensor(array, device=device) for array in data[:3]] for data in datasets]
    baseline, expected = measure_milliseconds(
        lambda: torch.stack([literal.prompt_all_folds(network, *data) for data in tensors]), device
    )
    yield Measurement("transformers, all folds in one call: ms a data set", baseline / batch_size)
    for precision, (speedup, tolerance) in TARGETS.items():
        network.precision, name = precision, f"GPT-2 small, {precision}"
        milliseconds, results = measure_milliseconds(
            lambda: network.predict_datasets(datasets, [FOLDS] * batch_size), device
        )
        difference = compute_error(_stack_predictions(results), expected.cpu().numpy())
        yield Measurement(f"{name}: ms a data set", milliseconds / batch_size)
        yield Measurement(f"{name}: speed-up", baseline / milliseconds, minimum=speedup)
        yield Measurement(f"{name}: largest difference from transformers", difference, tolerance)


def time_set(device: torch.device) -> Iterator[Measurement]:
    network = checkpoint.load(checkpoint.locate("set-relu-20d"))[0].to(device)
    datasets = sample_datasets(make_prior("relu", 20), BATCH_SIZE)
    single, _ = measure_milliseconds(lambda: predict_folds(network, datasets[0]), device)
    yield Measurement("set, 20 columns: ms for one data set", single)
    batched, _ = measure_milliseconds(
        lambda: network.predict_datasets(datasets, [FOLDS] * BATCH_SIZE), device
    )
    yield Measurement("set, 20 columns: ms a data set, in a batch", batched / BATCH_SIZE)


def compute_error(result: Floats, expected: Floats) -> float:
    """The largest difference: absolute up to a size of 1, and relative above it."""
    return float((np.abs(result - expected) / np.maximum(1, np.abs(expected))).max())


def measure_milliseconds(
    function: Callable[[], Any], device: torch.device, repeat_count: int = 5
) -> tuple[float, Any]:
    """The median time after one warm-up, and the last result."""
    seconds = []
    for _ in range(1 + repeat_count):
        start = time.perf_counter()
        result = function()
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds[1:]), result


def _stack_predictions(results: Sequence[DatasetPrediction]) -> Floats:
    """[D, N, 1 + Q]: each fold's mean at its held-out row, then at the queries."""
    return np.stack([np.c_[held_out.mean, query.mean.T] for held_out, query in results])
