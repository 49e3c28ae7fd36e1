"""The prompting path for GPUs: the subsets of many data sets in few, large passes.

The host describes the prompts by row indices and queues every pass without waiting for any. It
reads the results at the end, or earlier if they exceed `MAX_QUEUED_BYTES`.

Axes: R rows of all data sets, G prompts, N context rows, Q queries, M models of one data set.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from conformal.arrays import Bools, Floats, Ints
from conformal.batch import Dataset, DatasetPrediction
from conformal.learner import Prediction
from conformal.plans import AllRows
from conformal.subsets import Folds, Subsets
from icl.devices import copy_to_device

if TYPE_CHECKING:
    from icl.networks.prompting import PromptedNetwork

MAX_PASS_QUERIES = 2048
"""A prompt with more queries is split over several passes, each of which encodes its context."""
MAX_QUEUED_BYTES = 1 << 28
"""Outputs are copied to the host once they take this much of the device's memory."""


class Prompts(NamedTuple):
    """G prompts with contexts of equal size, as indices into rows that are on the device."""

    x: Tensor  # [R, P]
    y: Tensor  # [R]; zero for a row that is only a query
    contexts: Ints  # [G, N]
    queries: Ints  # [G, Q]


class _ModelGroup(NamedTuple):
    """The models of one data set whose subsets have the same size."""

    models: Ints  # [G]
    contexts: Ints  # [G, N]
    held_out: Ints  # [G, U]: the rows that each model did not see, padded with row 0
    is_held_out: Bools  # [G, U]: false for the padding


class _Member(NamedTuple):
    """A group of models, and the rows of its data set among those on the device."""

    dataset_index: int
    group: _ModelGroup
    first_row: int
    query_rows: range


@torch.no_grad()
def run_passes(network: "PromptedNetwork", prompts: Prompts) -> Tensor:
    """`network.predict_prompts(prompts)`, in passes of bounded size."""
    x, y, contexts, queries = prompts
    query_count = min(queries.shape[1], MAX_PASS_QUERIES, network.get_pass_rows(x.shape[1]))
    pass_size = network.get_pass_size(contexts.shape[1], query_count, x.shape[1])
    # Equal passes avoid a small last one, which would leave the GPU idle.
    pass_count = math.ceil(len(contexts) / pass_size)
    outputs = []
    for context_part, query_part in zip(
        np.array_split(contexts, pass_count), np.array_split(queries, pass_count), strict=True
    ):
        chunks = np.array_split(query_part, math.ceil(queries.shape[1] / query_count), axis=1)
        parts = [network.predict_prompts(Prompts(x, y, context_part, chunk)) for chunk in chunks]
        outputs.append(torch.cat(parts, dim=1))
    return torch.cat(outputs)


def predict_datasets(
    network: "PromptedNetwork",
    datasets: Sequence[Dataset],
    subsets: Sequence[Subsets],
    with_held_out: bool = True,
) -> list[DatasetPrediction]:
    """Prompt with every subset of every data set. All data sets have the same columns.

    Without `with_held_out`, the held-out predictions are skipped and are NaN.
    """
    table = np.concatenate([rows for data in datasets for rows in (data.X, data.queries)])
    labels = np.concatenate([y for data in datasets for y in (data.y, np.zeros(len(data.queries)))])
    network.check_values(table, labels)
    x, y = network.rows(table), copy_to_device(labels, network.device)
    batches = list(_create_batches(network, datasets, _group_models(subsets, with_held_out)))
    # The indices of each batch are built while the device runs the previous one.
    queued = (run_passes(network, Prompts(x, y, *_index_rows(batch))) for batch in batches)
    outputs: list[list[tuple[_ModelGroup, Floats]]] = [[] for _ in datasets]
    for batch, output in zip(batches, _stream_to_host(queued), strict=True):
        for member, part in zip(batch, _split_by_member(output, batch), strict=True):
            outputs[member.dataset_index].append((member.group, part))
    return [
        _collect_outputs(network, len(data.queries), dataset_subsets, output)
        for data, dataset_subsets, output in zip(datasets, subsets, outputs, strict=True)
    ]


class BatchedEnsemble:
    """An ensemble that holds no activations: each call encodes its contexts again."""

    def __init__(self, network: "PromptedNetwork", X: Floats, y: Floats, subsets: Subsets) -> None:
        self.network, self.subsets = network, subsets
        self.dataset = Dataset(X.copy(), y.copy(), X[:0])
        self._held_out = predict_datasets(network, [self.dataset], [subsets])[0].held_out

    def held_out(self) -> Prediction:
        return self._held_out

    def predict(self, X: Floats) -> Prediction:
        datasets = [self.dataset._replace(queries=X)]
        return predict_datasets(self.network, datasets, [self.subsets], False)[0].query

    def on_all_rows(self) -> Self:
        self.network.check(*self.dataset.X.shape)
        ensemble = copy.copy(self)
        ensemble.subsets = AllRows().draw(len(self.dataset.y), 0)
        ensemble._held_out = Prediction(np.empty(0))
        return ensemble


def _group_models(subsets: Sequence[Subsets], with_held_out: bool) -> list[list[_ModelGroup]]:
    """The groups of each data set. Data sets with the same folds share them."""
    keys = [
        (dataset_subsets.n_models, dataset_subsets.fold.tobytes())
        if isinstance(dataset_subsets, Folds)
        else index
        for index, dataset_subsets in enumerate(subsets)
    ]
    groups: dict[object, list[_ModelGroup]] = {}
    for key, dataset_subsets in dict(zip(keys, subsets, strict=True)).items():
        seen = [dataset_subsets.seen(model) for model in range(dataset_subsets.n_models)]
        sizes, groups[key] = np.array([len(rows) for rows in seen]), []
        for size in np.unique(sizes):
            models = np.flatnonzero(sizes == size)
            unseen = [
                dataset_subsets.unseen(m) if with_held_out else models[:0] for m in models.tolist()
            ]
            counts = np.array([len(rows) for rows in unseen])
            is_held_out = np.arange(counts.max()) < counts[:, None]
            held_out = np.zeros(is_held_out.shape, np.intp)
            held_out[is_held_out] = np.concatenate(unseen)
            contexts = np.array([seen[model] for model in models])
            groups[key].append(_ModelGroup(models, contexts, held_out, is_held_out))
    return [groups[key] for key in keys]


def _create_batches(
    network: "PromptedNetwork", datasets: Sequence[Dataset], groups: list[list[_ModelGroup]]
) -> Iterator[Sequence[_Member]]:
    """Members with prompts of one shape: as many as fit in a pass, and at least one."""
    by_shape: dict[tuple[int, int], list[_Member]] = defaultdict(list)
    stop = 0
    for index, data in enumerate(datasets):
        start, stop = stop, stop + len(data.y) + len(data.queries)
        query_rows = range(start + len(data.y), stop)
        for group in groups[index]:
            if group.held_out.size or query_rows:
                shape = group.contexts.shape[1], len(query_rows)
                by_shape[shape].append(_Member(index, group, start, query_rows))
    for (context_size, query_count), members in by_shape.items():
        model_count = max(len(member.group.models) for member in members)
        held_out_count = max(member.group.held_out.shape[1] for member in members)
        pass_size = network.get_pass_size(
            context_size, query_count + held_out_count, datasets[0].X.shape[1]
        )
        size = max(1, pass_size // model_count)
        yield from (members[start : start + size] for start in range(0, len(members), size))


def _index_rows(batch: Sequence[_Member]) -> tuple[Ints, Ints]:
    """The contexts [G, N] and queries [G, Q + U] of a batch, with the held-out rows last."""
    contexts = np.concatenate([member.group.contexts + member.first_row for member in batch])
    query_count = len(batch[0].query_rows)
    held_out_count = max(member.group.held_out.shape[1] for member in batch)
    queries = np.zeros((len(contexts), query_count + held_out_count), np.intp)
    for (_, group, first_row, rows), part in zip(
        batch, _split_by_member(queries, batch), strict=True
    ):
        part[:, :query_count] = np.arange(rows.start, rows.stop)
        part[:, query_count:][:, : group.held_out.shape[1]] = group.held_out + first_row
    return contexts, queries


def _split_by_member(values: NDArray[Any], batch: Sequence[_Member]) -> list[Any]:
    """[G, ...] -> a view for each member."""
    return np.split(values, np.cumsum([len(member.group.models) for member in batch])[:-1])


def _stream_to_host(tensors: Iterator[Tensor]) -> Iterator[NDArray[Any]]:
    """Each tensor on the host, with one copy for every `MAX_QUEUED_BYTES`."""
    queued, byte_count = [], 0
    for tensor in tensors:
        queued.append(tensor)
        byte_count += tensor.nbytes
        if byte_count >= MAX_QUEUED_BYTES:
            yield from _copy_to_host(queued)
            queued, byte_count = [], 0
    yield from _copy_to_host(queued)


def _copy_to_host(tensors: list[Tensor]) -> list[NDArray[Any]]:
    """All tensors in one copy, which is the only wait for the device."""
    if not tensors:
        return []
    parts = torch.cat([t.flatten() for t in tensors]).cpu().split([t.numel() for t in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]


def _collect_outputs(
    network: "PromptedNetwork",
    query_count: int,
    subsets: Subsets,
    outputs: list[tuple[_ModelGroup, Floats]],
) -> DatasetPrediction:
    """Each group's outputs [G, Q + U, ...] -> predictions by query and model, and by held-out row.

    A row that several models did not see gets their mean, as in `Subsets.pool`.
    """
    output_shape = network.output_shape
    query = np.empty((query_count, subsets.n_models, *output_shape))
    totals, counts = np.zeros((2, subsets.n_rows, *output_shape))
    for group, output in outputs:
        query[:, group.models] = output[:, :query_count].swapaxes(0, 1)
        values = output[:, query_count:][:, : group.held_out.shape[1]][group.is_held_out]
        np.add.at(totals, group.held_out[group.is_held_out], values.astype(np.float64))
        np.add.at(counts, group.held_out[group.is_held_out], 1.0)
    held_out = (totals / np.where(counts > 0, counts, np.nan))[subsets.calibration]
    return DatasetPrediction(network.to_prediction(held_out), network.to_prediction(query))
