"""Tuned Gaussian processes as components of the stack."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal.arrays import Floats, Ints, chunks
from icl.networks.stack.features import Features
from icl.networks.stack.kernels import Embedding, Kernels, Rows
from icl.networks.stack.likelihood import factorize
from icl.networks.stack.target import Warp, find_least_skewed_curvature
from icl.torch_settings import enable_gradients

VARIANCE_ROWS = 1200
"""Means use every row. Variances, which cost N^2 for each query, use this many."""
MAX_FLOAT64_ROWS = 2000
"""Beyond this, kernel values are computed in float32. The algebra stays in float64."""
TILE_SIZE = 200
"""Covariances are computed in square tiles, which should stay in the processor's cache."""
MIN_STEPS, MAX_STEPS = 12, 50


@dataclass(frozen=True)
class Tuned:
    """One kernel for the plain target, one for a warped one, and one with a learned metric."""

    kernels: Kernels
    warps: list[Warp]

    @classmethod
    @enable_gradients()
    def fit(cls, features: Features, y: Floats) -> Self:
        curvature = find_least_skewed_curvature(y)
        warps = [Warp.fit(y, k) for k in (1e-6, curvature, np.sqrt(1 + curvature) - 1)]
        # Repeated rows would pass for proof that there is no noise.
        values = np.column_stack([features.standardized, features.codes, y])
        distinct = np.sort(np.unique(values, axis=0, return_index=True)[1])
        rows = Rows.of(features.select(distinct))
        tuned = cls(Kernels(rows, [False, False, True]), warps)
        step_count = min(max(len(y) // 4, MIN_STEPS), MAX_STEPS)
        tuned.kernels.tune(rows, tuned.warp(y[distinct]).float(), step_count)
        return tuned

    def select(self, index: int) -> "Tuned":
        return Tuned(self.kernels.select(index), [self.warps[index]])

    def warp(self, y: Floats) -> Tensor:
        return torch.tensor(np.stack([warp.apply(y) for warp in self.warps]))

    def summarize(self, mean: Tensor, variance: Tensor) -> Floats:
        """[H, ...] in warped units -> [H, 3, ...] in the target's."""
        parts = zip(self.warps, mean.numpy(), variance.sqrt().numpy(), strict=True)
        return np.stack([warp.summarize(*moments) for warp, *moments in parts])

    def embed(self, features: Features, dtype: torch.dtype) -> Embedding:
        return self.kernels.embed(Rows.of(features, dtype), self.kernels.compute_weights(dtype))

    def compute_covariance(self, a: Embedding, b: Embedding) -> Tensor:
        weights = self.kernels.compute_weights(a.noise.dtype)
        covariance = a.noise.new_empty(*a.noise.shape, len(b.codes), dtype=torch.float64)
        for rows, columns in product(*(chunks(len(each.codes), 1, TILE_SIZE) for each in (a, b))):
            if a is b and rows.start > columns.start:
                covariance[:, rows, columns] = covariance[:, columns, rows].mT
                continue
            tile = self.kernels.compute_covariance(a.select(rows), b.select(columns), weights)
            covariance[:, rows, columns] = tile
        return covariance

    def compute_variance(self, a: Embedding) -> Tensor:
        return self.kernels.compute_variance(a, self.kernels.compute_weights(a.noise.dtype))


class Processes:
    """The tuned kernels solved on all rows, or with each row of `folds` left out in turn.

    With A the inverse covariance, leaving out row i subtracts A_i A_i' / A_ii from it.
    """

    def __init__(self, tuned: Tuned, features: Features, y: Floats, folds: Ints | None) -> None:
        dtype = torch.float64 if len(y) <= MAX_FLOAT64_ROWS else torch.float32
        self.tuned, self.rows, self.folds = tuned, tuned.embed(features, dtype), folds
        self.targets, inverses, duals = tuned.warp(y), [], []
        size = len(y) if folds is not None else min(len(y), VARIANCE_ROWS)
        # One kernel at a time: a long table's covariance takes most of a gigabyte.
        for index, targets in enumerate(self.targets):
            kernel, rows = tuned.select(index), self.rows.select_kernel(index)
            covariance = kernel.compute_covariance(rows, rows)[0]
            covariance.diagonal().add_(rows.noise[0])
            lower = factorize(covariance)
            inverses.append(torch.cholesky_inverse(lower[:size, :size]))
            duals.append(torch.cholesky_solve(targets[:, None], lower))
        self.inverse, self.dual = torch.stack(inverses), torch.stack(duals)

    def predict_inner(self) -> Floats:
        inverse, dual = self.inverse[:, self.folds][..., self.folds], self.dual[:, self.folds]
        diagonal = inverse.diagonal(dim1=1, dim2=2)[:, None]
        ratios = inverse / diagonal
        ratios.diagonal(dim1=1, dim2=2).zero_()
        precision = diagonal.mT - ratios * inverse
        errors = (dual - ratios * dual.mT) / precision
        return self.tuned.summarize(self.targets[:, self.folds, None] - errors, 1 / precision)

    def predict(self, features: Features, use_folds: bool = True) -> Floats:
        queries = self.tuned.embed(features, self.rows.noise.dtype)
        covariance = self.tuned.compute_covariance(queries, self.rows)
        mean, covariance = covariance @ self.dual, covariance[..., : self.inverse.shape[1]]
        weights = covariance @ self.inverse
        variance = self.tuned.compute_variance(queries) - (weights * covariance).sum(-1)
        variance = variance.maximum(queries.noise)[..., None]
        if self.folds is not None and use_folds:
            weights = weights[..., self.folds]
            ratios = weights / self.inverse.diagonal(dim1=1, dim2=2)[:, None, self.folds]
            mean, variance = (
                mean - ratios * self.dual[:, self.folds].mT,
                variance + ratios * weights,
            )
        return self.tuned.summarize(mean, variance)
