"""The exact leave-one-out engine: encode each subset once, then ask it every query.

Algorithm 1 of the ICJ+ paper runs one prompt for each subset and query. Queries never see each
other and the context never sees a query, so a context's keys and values serve them all.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, groupby, product
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from conformal.arrays import Floats
from conformal.batch import Dataset, DatasetPrediction
from conformal.learner import Ensemble, Prediction
from conformal.subsets import Subsets
from icl.devices import copy_to_device
from icl.networks import batching
from icl.networks.base import Network
from icl.networks.batching import Prompts
from icl.threads import get_thread_count, parallel_map

CACHE_BYTES = 1 << 30
"""Contexts past this budget are encoded again for each call of `predict`."""


class Cache(NamedTuple):
    """G encoded contexts of equal length."""

    x: Tensor  # [G, N, P]
    y: Tensor  # [G, N]
    tensors: list[Tensor]
    extra: Any = ()
    """A tuple of whatever else the network keeps."""

    @property
    def nbytes(self) -> int:
        return sum(getattr(part, "nbytes", 0) for part in (*self.tensors, *self.extra))


class PromptedNetwork(Network):
    """A network whose work splits into encoding a context and answering queries from it."""

    group_rows: ClassVar[int] = 1000
    """Rows, or queries, in one pass on a CPU: enough to hide Python's share, and no more."""
    gpu_pass_factor: ClassVar[int] = 32
    """How many of a CPU's passes make one on a GPU."""

    @property
    def uses_batches(self) -> bool:
        return self.device.type != "cpu"

    def get_pass_rows(self, column_count: int) -> int:
        """The most context rows, or queries, in one pass. This bounds its memory."""
        return self.group_rows * (1 if self.device.type == "cpu" else self.gpu_pass_factor)

    def get_pass_size(self, context_size: int, query_count: int, column_count: int) -> int:
        """How many prompts of this shape make one pass of `predict_prompts`."""
        return max(1, self.get_pass_rows(column_count) // (context_size + query_count))

    def check_values(self, *arrays: Floats) -> None:
        """Refuse values that would overflow in the network's precision."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        """One query's output: a mean, or a vector of the mean, any scale and any quantiles."""
        size = 1 + self.has_scale + len(self.levels)
        return (size,) if size > 1 else ()

    def to_prediction(self, outputs: Floats) -> Prediction:
        if not self.output_shape:
            return Prediction(outputs)
        # As views, the mean and the scale would keep the quantiles in memory.
        scale = outputs[..., 1].copy() if self.has_scale else None
        quantiles = outputs[..., -len(self.levels) :] if self.levels else None
        return Prediction(outputs[..., 0].copy(), scale, quantiles, self.levels)

    def encode(self, x: Tensor, y: Tensor, reference: Cache | None = None) -> Cache:
        """x [G, N, P], y [G, N]. `reference` is one similar context, whose work may be reused."""
        raise NotImplementedError

    def decode_queries(self, cache: Cache, queries: Tensor) -> Tensor:
        """[G, Q, P], or [1, Q, P] for all contexts alike -> [G, Q, *output_shape]."""
        raise NotImplementedError

    def encode_with_query(
        self, x: Tensor, y: Tensor, query: Tensor, reference: Cache
    ) -> tuple[Cache, Tensor]:
        """Encode, and answer one query [G, 1, P] for each context, as leave-one-out must."""
        cache = self.encode(x, y, reference)
        return cache, self.decode_queries(cache, query)

    def predict(self, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
        outputs = self.decode_queries(self.encode(x, y), queries)
        return outputs[..., 0] if self.output_shape else outputs

    def predict_prompts(self, prompts: Prompts) -> Tensor:
        """`decode_queries` for one pass of prompts, without waiting for the device."""
        contexts, queries = (copy_to_device(indices, self.device) for indices in prompts[2:])
        cache = self.encode(prompts.x[contexts], prompts.y[contexts])
        return self.decode_queries(cache, prompts.x[queries])

    def predict_datasets(
        self, datasets: Sequence[Dataset], subsets: Sequence[Subsets]
    ) -> list[DatasetPrediction]:
        return batching.predict_datasets(self, datasets, subsets)

    def rows(self, X: Floats) -> Tensor:
        """X on the device, with zeros for the columns that it lacks."""
        return F.pad(copy_to_device(X, self.device), (0, self.config.dim - X.shape[1]))

    def fit_subsets(self, X: Floats, y: Floats, subsets: Subsets) -> Ensemble:
        return PromptedEnsemble(self, X, y, subsets)

    @torch.no_grad()
    def fitted_values(self, X: Floats, labels: Floats) -> Prediction:
        x, y = self.rows(X)[None], torch.tensor(labels, device=self.device)
        reference = self.encode(x, y[:1])
        outputs = np.empty((*labels.shape, *self.output_shape))
        group_size = max(1, self.get_pass_rows(X.shape[1]) // len(X))

        def fit_group(start: int) -> None:
            group = y[start : start + group_size]
            cache = self.encode(x.expand(len(group), -1, -1), group, reference)
            outputs[start : start + group_size] = _to_numpy(self.decode_queries(cache, x))

        parallel_map(fit_group, range(0, len(y), group_size), self.device)
        return self.to_prediction(outputs)


class PromptedEnsemble:
    """The predictors that one network gives when prompted with each subset."""

    @torch.no_grad()
    def __init__(self, network: PromptedNetwork, X: Floats, y: Floats, subsets: Subsets) -> None:
        self.network, self.n_models = network, subsets.n_models
        self.x, self.y = network.rows(X), torch.tensor(y, device=network.device)
        self.pass_rows = network.get_pass_rows(X.shape[1])
        self.output_shape = network.output_shape
        x, labels = (part[None, : network.config.max_context] for part in (self.x, self.y))
        # One context is too small to share among cores.
        (self.reference,) = parallel_map(partial(network.encode, x), [labels], network.device)
        self.groups = list(_groups(subsets, self.pass_rows, get_thread_count(network.device)))
        self.caches: list[Cache | None] = [None] * len(self.groups)
        sizes = np.cumsum([rows.numel() for _, rows in self.groups])
        kept = sizes * self.reference.nbytes / self.reference.y.numel() <= CACHE_BYTES

        def fit(index: int) -> list[Prediction]:
            models, rows = self.groups[index]
            unseen = [subsets.unseen(model) for model in models]
            # Repeat rows to a common length; the surplus answers are dropped.
            padded = np.stack([np.resize(u, max(map(len, unseen))) for u in unseen])
            queries = self.x[torch.as_tensor(padded)]
            if queries.shape[1] == 1:
                context = self.x[rows], self.y[rows]
                cache, answers = network.encode_with_query(*context, queries, self.reference)
                outputs = _to_numpy(answers)
            else:
                outputs = self._decode(cache := self._encode(index), queries)
            self.caches[index] = cache if kept[index] else None
            pairs = zip(outputs, unseen, strict=True)
            return [network.to_prediction(output[: len(rows)]) for output, rows in pairs]

        self._held_out = subsets.pool(
            chain(*parallel_map(fit, range(len(self.groups)), network.device))
        )

    def held_out(self) -> Prediction:
        return self._held_out

    def on_all_rows(self) -> "PromptedEnsemble":
        """The predictor whose context is the whole table, which the reference already is."""
        self.network.check(*self.x.shape)
        whole = copy.copy(self)
        whole.n_models, whole.caches = 1, [self.reference]
        whole.groups = [([0], torch.arange(len(self.y))[None])]
        whole._held_out = Prediction(np.empty(0))
        return whole

    def predict(self, X: Floats) -> Prediction:
        queries, device = self.network.rows(X), self.network.device
        outputs = np.empty((len(X), self.n_models, *self.output_shape))
        # With fewer groups than cores, the queries are shared out too.
        shares = max(1, get_thread_count(device) // max(1, len(self.groups)))
        size = max(self.pass_rows, math.ceil(len(X) / shares))

        def ask(job: tuple[int, int]) -> None:
            index, part = job[0], slice(job[1], job[1] + size)
            cache = self.caches[index] or self._encode(index)
            answers = self._decode(cache, queries[None, part])
            outputs[part, self.groups[index][0]] = answers.swapaxes(0, 1)

        parallel_map(ask, list(product(range(len(self.groups)), range(0, len(X), size))), device)
        return self.network.to_prediction(outputs)

    def _encode(self, index: int) -> Cache:
        rows = self.groups[index][1]
        return self.network.encode(self.x[rows], self.y[rows], self.reference)

    def _decode(self, cache: Cache, queries: Tensor) -> Floats:
        if queries.shape[1] == 0:
            return np.empty((len(cache.x), 0, *self.output_shape))
        chunks = queries.split(max(1, self.pass_rows // len(cache.x)), dim=1)
        return _to_numpy(
            torch.cat([self.network.decode_queries(cache, chunk) for chunk in chunks], dim=1)
        )


def _groups(subsets: Subsets, budget: int, cores: int) -> Iterator[tuple[list[int], Tensor]]:
    """Runs of neighbouring models with equally long subsets, and those subsets [G, N]."""
    seen = [subsets.seen(model) for model in range(subsets.n_models)]
    for length, run in groupby(range(len(seen)), key=lambda model: len(seen[model])):
        models = list(run)
        size = max(1, min(budget // length, math.ceil(len(models) / cores)))
        for start in range(0, len(models), size):
            group = models[start : start + size]
            yield group, torch.as_tensor(np.stack([seen[model] for model in group]))


def _to_numpy(values: Tensor) -> Floats:
    return values.double().cpu().numpy()
