"""Prompting through `Network.predict` alone, which is all that a new architecture must write."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from conformal.arrays import Floats, Ints
from conformal.learner import Prediction
from conformal.subsets import Subsets


@torch.no_grad()
def predict_one(network: Any, X: Floats, y: Floats, queries: Floats) -> Floats:
    """One context [N, P] and [N], and queries [Q, P] -> [Q]. Missing columns are zeros."""
    padding = ((0, 0), (0, network.config.dim - X.shape[1]))
    arrays = np.pad(X, padding), y, np.pad(queries, padding)
    tensors = [torch.tensor(a[None], dtype=torch.float32, device=network.device) for a in arrays]
    return np.asarray(network.predict(*tensors)[0].double().cpu())


@dataclass(frozen=True)
class GenericEnsemble:
    """One forward pass for each subset."""

    network: Any
    X: Floats
    y: Floats
    subsets: Subsets

    def held_out(self) -> Prediction:
        rows: Iterable[Ints] = map(self.subsets.unseen, range(self.subsets.n_models))
        return self.subsets.pool(self._predict(m, self.X[unseen]) for m, unseen in enumerate(rows))

    def predict(self, X: Any) -> Prediction:
        return Prediction.stack([self._predict(m, X) for m in range(self.subsets.n_models)], 1)

    def _predict(self, model: int, queries: Floats) -> Prediction:
        seen = self.subsets.seen(model)
        return Prediction(predict_one(self.network, self.X[seen], self.y[seen], queries))
