"""Fitted mixtures behind the `Ensemble` protocol: arrays in, arrays out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from conformal.arrays import Floats, chunks
from conformal.learner import Prediction
from conformal.subsets import Subsets
from icl.networks.kernel.columns import Columns
from icl.networks.kernel.mixture import Mixture
from icl.threads import parallel_map

_CELLS = 250_000
"""The size of one chunk of kernel values, which should stay in the processor's cache."""


@dataclass(frozen=True)
class Fitted:
    """A mixture, with the scaling of the columns that it was fitted on."""

    columns: Columns
    mixture: Mixture
    folds: torch.Tensor | None = None
    """The mixture's folds that were solved, if not all."""

    @torch.no_grad()
    def predict(self, X: Floats) -> Prediction:
        """[Q, F]"""
        labels = self.mixture.labels
        x = torch.tensor(X).to(labels.low)
        folds = torch.arange(len(labels.low)) if self.folds is None else self.folds
        result = x.new_empty(2, len(x), len(folds))
        cells = min(labels.seen * len(self.mixture.parts[0].weight), 1000)

        def fill(rows: slice) -> None:
            result[:, rows] = torch.stack(self.mixture.predict(self.columns(x[rows])))[..., folds]

        parallel_map(fill, chunks(len(x), cells, _CELLS), x.device)
        return Prediction(*result.cpu().numpy())


@dataclass(frozen=True)
class LeftOut:
    """The leave-one-out folds of one block, from one closed-form fit."""

    fitted: Fitted

    @torch.no_grad()
    def held_out(self) -> Prediction:
        outputs = torch.cat(self.fitted.mixture.held_out())
        return Prediction(*outputs[:, self.fitted.folds].cpu().numpy())

    def predict(self, X: Floats) -> Prediction:
        return self.fitted.predict(X)


@dataclass(frozen=True)
class Separate:
    """One fit for each subset, each with a scaling of its own."""

    models: Sequence[Fitted]
    X: Floats
    subsets: Subsets

    def held_out(self) -> Prediction:
        return self.subsets.pool(
            model.predict(self.X[self.subsets.unseen(m)])[:, 0]
            for m, model in enumerate(self.models)
        )

    def predict(self, X: Floats) -> Prediction:
        result = np.empty((2, len(X), len(self.models)))
        for m, model in enumerate(self.models):
            found = model.predict(X)[:, 0]
            result[0, :, m], result[1, :, m] = found.mean, found.scale
        return Prediction(*result)
