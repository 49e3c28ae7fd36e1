"""Unitless, bounded input features for each cell and row, from statistics of the context alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from icl.networks.table.statistics import Distribution, fit_distribution, replace_missing

CELL_FEATURE_COUNT = 32
ROW_FEATURE_COUNT = 8
FEATURE_LIMIT = 12
RANK_OCTAVES = 6
VALUE_OCTAVES = 3


class ContextStatistics(NamedTuple):
    columns: Distribution  # [G, P, ...]
    labels: Distribution  # [G, ...]
    label_sums: Tensor
    """[G, P, N + 1]: prefix sums of the standardized labels, in each column's sorted order."""

    @property
    def row_count(self) -> int:
        return self.labels.sorted_values.shape[-1]

    @property
    def log_size(self) -> float:
        """The context length as the network sees it: 0 at 100 rows."""
        return math.log(self.row_count / 100)

    def flatten(self) -> tuple[Tensor, ...]:
        return (*self.columns, *self.labels, self.label_sums)

    @classmethod
    def unflatten(cls, tensors: Sequence[Tensor]) -> Self:
        size = len(Distribution._fields)
        return cls(Distribution(*tensors[:size]), Distribution(*tensors[size:-1]), tensors[-1])


class Features(NamedTuple):
    cells: Tensor  # [G, P, R, CELL_FEATURE_COUNT]
    rows: Tensor  # [G, R, ROW_FEATURE_COUNT]


def fit_statistics(x: Tensor, y: Tensor) -> ContextStatistics:
    """Contexts x [G, N, P], with NaN for missing values, and y [G, N]."""
    labels = fit_distribution(replace_missing(y).sort(-1).values)
    sorted_columns, order = replace_missing(x.mT).sort(-1)
    standardized = labels.standardize(y).clamp(-FEATURE_LIMIT, FEATURE_LIMIT).to(y.dtype)
    label_sums = standardized[:, None].expand_as(order).gather(-1, order).cumsum(-1)
    return ContextStatistics(fit_distribution(sorted_columns), labels, F.pad(label_sums, (1, 0)))


def compute_features(statistics: ContextStatistics, x: Tensor, y: Tensor) -> Features:
    """x [G, R, P]. Its first rows are the context, with labels y [G, N], unless y is [G, 0]."""
    rows = _compute_row_features(statistics, y, x.shape[1])
    return Features(_compute_cell_features(statistics, x.mT.contiguous(), rows), rows)


def _compute_normal_scores(ranks: Tensor) -> Tensor:
    return math.sqrt(2) * torch.erfinv(2 * ranks - 1)


def _compute_row_features(statistics: ContextStatistics, y: Tensor, row_count: int) -> Tensor:
    """[G, R, ROW_FEATURE_COUNT]. For a query, all but the context length are 0."""
    values = statistics.labels.standardize(y).clamp(-FEATURE_LIMIT, FEATURE_LIMIT)
    start, stop = statistics.labels.find_ties(y)
    features = [
        values,
        _compute_normal_scores(statistics.labels.compute_ranks(start, stop)),
        torch.ones_like(values),
        (values.square() / 4).clamp(max=FEATURE_LIMIT),
        (stop - start - 1) / statistics.row_count,
        (3 * values).sin(),
        (3 * values).cos(),
    ]
    padded = F.pad(torch.stack(features, -1), (0, 0, 0, row_count - y.shape[1]))
    return F.pad(padded, (0, 1), value=statistics.log_size / 2)


def _compute_cell_features(statistics: ContextStatistics, x: Tensor, rows: Tensor) -> Tensor:
    """x [G, P, R] and row features [G, R, ROW_FEATURE_COUNT] -> [G, P, R, CELL_FEATURE_COUNT]."""
    columns, is_observed = statistics.columns, x.isfinite()
    label, label_score, is_context, label_square, *_, log_size = rows[:, None].unbind(-1)
    start, stop = columns.find_ties(x)
    values = columns.standardize(x).clamp(-FEATURE_LIMIT, FEATURE_LIMIT) * is_observed
    ranks = columns.compute_ranks(start, stop)
    scores = _compute_normal_scores(ranks)

    # Ties identify categories. A context row is excluded from its own ties, so that these
    # features have the same meaning for it as for a query.
    tie_count = stop - start - is_context
    tie_label_sum = statistics.label_sums.gather(-1, stop) - statistics.label_sums.gather(-1, start)
    scalars = [
        values,
        scores,
        values * label / 2,
        scores * label_score,
        tie_count / statistics.row_count,
        tie_count.log1p() / 3,
        (tie_label_sum.float() - label) / (tie_count + 1),
        columns.count_distinct().log() / 3 - 1,
        (~is_observed).float(),
        *(label, label_score, is_context, label_square, log_size),
    ]
    stacked = torch.stack(torch.broadcast_tensors(*scalars)).clamp(-FEATURE_LIMIT, FEATURE_LIMIT)
    waves = _compute_waves(ranks, values) * (is_observed / 2)
    # Features are stacked on the first axis and transposed once, which avoids strided writes.
    return torch.cat([stacked, waves]).movedim(0, -1).contiguous()


def _compute_waves(ranks: Tensor, values: Tensor) -> Tensor:
    """Fourier features [18, G, P, R], with which attention can select close values."""
    frequencies = torch.arange(RANK_OCTAVES, device=ranks.device).exp2().view(-1, 1, 1, 1)
    angles = torch.cat([math.pi * frequencies * ranks, frequencies[:VALUE_OCTAVES] * values])
    return torch.cat([angles.sin(), angles.cos()])
