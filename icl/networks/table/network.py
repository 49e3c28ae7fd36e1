"""The `table` architecture, as the trainer and the prompting engine see it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from conformal.arrays import Floats
from conformal.errors import InputError
from icl.devices import copy_to_device
from icl.networks.base import Objective
from icl.networks.prompting import Cache, PromptedNetwork
from icl.networks.table.compilation import compile_dynamic
from icl.networks.table.config import TableConfig
from icl.networks.table.features import (
    CELL_FEATURE_COUNT,
    ROW_FEATURE_COUNT,
    ContextStatistics,
    compute_features,
    fit_statistics,
)
from icl.networks.table.layers import (
    AttentionLayer,
    CellLayer,
    Context,
    LayerCache,
    create_column_codes,
    create_weight,
)
from icl.networks.table.quantiles import (
    TARGET_LIMIT,
    QuantileHead,
    compute_levels,
    compute_loss,
    compute_moments,
)
from icl.networks.table.statistics import expand_tails
from icl.priors import Batch
from icl.products import apply_linear

ROW_COST = 6
"""The memory of a row's own keys and values, in units of one cell's."""
MIN_RELATIVE_SCALE = 1e-3
"""The smallest predicted scale, as a fraction of the scale of the context's labels."""


class TableNetwork(PromptedNetwork):
    """Attention within each column alternates with attention between whole rows.

    Every statistic, key and value comes from the context, and rows have no positions. The output
    is therefore independent of the order of the context rows, and of the other queries.
    """

    Config = TableConfig
    recipe: ClassVar[Mapping[str, Any]] = {
        "steps": 24_000,
        "batch": 96,
        "queries": 32,
        "learning_rate": 1.5e-3,
        "weight_decay": 0.04,
        "momentum": 0.95,
        "contexts": "tables",
        "compile": True,
        "half_storage": True,
    }
    graphable = True
    has_scale = True
    levels = tuple(compute_levels(torch.device("cpu")).tolist())
    column_codes: Tensor

    def __init__(self, config: TableConfig) -> None:
        super().__init__(config)
        self.cell_embedding = create_weight(CELL_FEATURE_COUNT, config.cell_width, gain=1.3)
        self.cell_bias = nn.Parameter(0.1 * torch.randn(config.cell_width))
        self.row_embedding = create_weight(ROW_FEATURE_COUNT, config.row_width, gain=0.7)
        self.row_bias = nn.Parameter(0.2 * torch.randn(config.row_width))
        self.layers = nn.ModuleList()
        for _ in range(config.stages):
            self.layers.append(CellLayer(config))
            for _ in range(config.row_layers):
                self.layers.append(AttentionLayer(config.row_width, config.row_heads))
        self.head = QuantileHead(config.row_width)
        self.register_buffer("column_codes", create_column_codes(config.dim))
        self._compiled_forwards: dict[type[nn.Module], Callable[..., Any]] = {}

    def check(self, n_rows: int, n_columns: int) -> None:
        if n_columns > self.config.dim:
            raise InputError(
                f"Got {n_columns} columns after encoding; this table model takes at most "
                f"{self.config.dim}. Remove columns, or merge rare categories."
            )
        if n_rows > self.config.max_context:
            raise InputError(
                f"Got {n_rows:,} rows in one context; this table model takes at most "
                f"{self.config.max_context:,}. Use the split method or bags with smaller subsets."
            )

    def rows(self, X: Floats) -> Tensor:
        """X on the device, without padding: the network takes any number of columns."""
        return copy_to_device(X, self.device)

    def get_pass_rows(self, column_count: int) -> int:
        """The budget of `group_rows` rows at 10 columns, since memory grows with the cells."""
        cost_ratio = (10 + ROW_COST) / (column_count + ROW_COST)
        return max(1, int(super().get_pass_rows(column_count) * cost_ratio))

    def hidden_matrices(self) -> list[nn.Parameter]:
        return [*(p for p in self.layers.parameters() if p.ndim == 2), self.head.hidden]

    def compile_training(self, backend: str = "inductor") -> None:
        """Compile the layers for `loss`. All layers of a class and all shapes share one graph."""
        self._compiled_forwards = {
            CellLayer: compile_dynamic(CellLayer.forward, backend),
            AttentionLayer: compile_dynamic(AttentionLayer.forward, backend),
        }

    def loss(self, batch: Batch, context: int, objective: Objective) -> Tensor:
        """The log pinball loss on the rows after the first `context`; `objective` is unused."""
        labels = batch.y[:, :context]
        statistics = fit_statistics(batch.x[:, :context], labels)
        rows = self._transform_rows(statistics, batch.x, labels, cache=None)
        targets = statistics.labels.standardize(batch.y[:, context:])
        return compute_loss(self.head(rows[:, context:]), targets)

    def encode(self, x: Tensor, y: Tensor, reference: Cache | None = None) -> Cache:
        """x [G, N, P], with NaN for missing values, and y [G, N]. `reference` is unused."""
        x, y, layer_cache = x.double(), y.double(), LayerCache()
        statistics = fit_statistics(x, y)
        self._transform_rows(statistics, x, y, layer_cache)
        return Cache(x, y, layer_cache.tensors, statistics.flatten())

    def decode_queries(self, cache: Cache, queries: Tensor) -> Tensor:
        """queries [G or 1, Q, P] -> [G, Q, 2 + L] in the units of y: mean, scale and quantiles."""
        labels = ContextStatistics.unflatten(cache.extra).labels
        quantiles = self._predict_unitless_quantiles(cache, queries)
        mean, scale = compute_moments(quantiles)
        scale = labels.scale * scale.clamp(min=MIN_RELATIVE_SCALE)
        # Constant labels define no unit. With scale 1, normalized scores equal absolute ones.
        scale = scale.masked_fill(scale == 0, 1)
        moments = torch.stack([labels.median + labels.scale * mean, scale], -1)
        quantiles = labels.median[..., None] + labels.scale[..., None] * quantiles
        return torch.cat([moments, quantiles], -1)

    def _predict_unitless_quantiles(self, cache: Cache, queries: Tensor) -> Tensor:
        """Quantiles [G, Q, L] of (y - median) / scale, in float64."""
        statistics = ContextStatistics.unflatten(cache.extra)
        queries = queries.double().expand(len(cache.y), -1, -1)
        rows = self._transform_rows(statistics, queries, cache.y[:, :0], LayerCache(cache.tensors))
        return expand_tails(self.head(rows).double().clamp(-TARGET_LIMIT, TARGET_LIMIT))

    def _transform_rows(
        self, statistics: ContextStatistics, x: Tensor, y: Tensor, cache: LayerCache | None
    ) -> Tensor:
        """x [G, R, P] -> row tokens [G, R, row_width]; x and y are as for `compute_features`.

        Training passes no `cache`, encoding an empty one, and querying a filled one.
        """
        features = compute_features(statistics, x, y)
        # A linear layer returns a view, for which the first layer would be compiled separately.
        cells = apply_linear(features.cells, self.cell_embedding, self.cell_bias).clone()
        # Under autocast the rows' residual stream stays in float32, and the cells' does not.
        rows = apply_linear(features.rows, self.row_embedding, self.row_bias).float().clone()
        codes = self.column_codes[: x.shape[2]] / math.sqrt(x.shape[2])
        context = Context(y.shape[1], rows.new_full((), statistics.log_size), cache)
        compiled_forwards = self._compiled_forwards if cache is None else {}
        for layer in self.layers:
            forward = compiled_forwards.get(type(layer), type(layer).forward)
            if isinstance(layer, CellLayer):
                cells, rows = forward(layer, cells, rows, codes, context)
            else:
                rows = forward(layer, rows, context)
        return rows
