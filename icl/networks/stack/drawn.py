"""The `kernel` architecture's mixture as a component of the stack."""

import numpy as np
import torch

from conformal.arrays import Floats, Ints
from icl.networks.kernel.columns import Columns
from icl.networks.kernel.fitting import Fitter
from icl.networks.stack.features import Features


class Drawn:
    """Each fold chooses among drawn kernels by all its rows, which suits a small table."""

    def __init__(
        self, fitter: Fitter, features: Features, y: Floats, tuning_rows: Ints, folds: Ints | None
    ) -> None:
        x, labels = torch.tensor(features.encoded), torch.tensor(y)
        self.columns = Columns(x[tuning_rows], len(y))
        if folds is None:
            self.folds = torch.zeros(1, dtype=torch.long)
            self.mixture = next(fitter.fit(self.columns(x), labels[None]))
        else:
            self.folds = torch.tensor(folds)
            self.mixture = fitter.leave_one_out(self.columns(x), labels, self.folds)

    def predict_inner(self) -> Floats:
        inner = torch.stack(self.mixture.predict_inner())[:, self.folds][..., self.folds]
        inner.diagonal(dim1=1, dim2=2).copy_(torch.cat(self.mixture.held_out())[:, self.folds])
        return np.asarray(inner[None, [0, 1, 1]])

    def predict(self, features: Features) -> Floats:
        outputs = torch.stack(self.mixture.predict(self.columns(torch.tensor(features.encoded))))
        return np.asarray(outputs[..., self.folds][None, [0, 1, 1]])
