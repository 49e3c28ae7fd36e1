"""All components, tuned on some rows of a table and solved on all of them.

A component's `predict(features)` is [H, 3, Q, F]: for each of its H models and each fold, a median
and a scale on each side. `predict_inner()` is [H, 3, F, F]: row j by the models that leave out both
row j and fold f's own row, so that the diagonal is the folds' held-out prediction.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from conformal.arrays import Floats, Ints
from conformal.outliers import compute_core_range, find_outliers
from conformal.schema import TypedTable
from icl.networks.kernel.fitting import Fitter
from icl.networks.stack.drawn import Drawn
from icl.networks.stack.features import Features, Scaler
from icl.networks.stack.forest import Forest, Partition
from icl.networks.stack.process import Processes, Tuned

TREE_COUNT, NEIGHBORHOOD_TREE_COUNT = 32, 16
PRIOR = np.array([[1, 1, 1, 0.7, 0.3, 4], [1e-3, 1e-3, 1e-3, 0.1, 0.1, 1e-3]])
"""For the three tuned kernels, the two forests and the drawn kernels: the prior weight, and the
fraction of the mean error that is added to the scale."""


@dataclass(frozen=True)
class Components:
    scaler: Scaler
    origin: float
    unit: float
    """The components predict (y - origin) / unit."""
    y: Floats
    """[N], in those units and with outliers replaced."""
    processes: Processes
    others: list[Forest | Drawn]
    neighborhoods: Partition
    leaf_weights: csr_array
    """[nodes, N]: each row's share of the tuning rows' weight in its leaves."""

    @classmethod
    def fit(cls, fitter: Fitter | None, table: TypedTable, y: Floats, folds: Ints | None) -> Self:
        """Tune on the rows outside `folds`, and leave each row of `folds` out in turn."""
        rows = np.setdiff1d(np.arange(len(y)), [] if folds is None else folds)
        scaler, core_range = Scaler.fit(table[rows]), compute_core_range(y[rows])
        features = scaler.transform(table)
        is_outlier = find_outliers(y, core_range) | scaler.find_outlying_rows(table)
        clean_rows = rows[~is_outlier[rows]] if not is_outlier[rows].all() else rows
        origin, unit = float(np.median(y[clean_rows])), float(np.ptp(y[clean_rows]))
        unit = unit or abs(origin) or 1.0
        y, tuning = (y - origin) / unit, features.select(clean_rows)
        tuned = Tuned.fit(tuning, y[clean_rows])
        # The best splits of a long table are slow to find, so they try fewer columns.
        partitions = [
            Partition.fit(
                tuning, y[clean_rows], TREE_COUNT, splitter=splitter, max_features=fraction
            )
            for splitter, fraction in (("random", 0.8), ("best", min(1.0, 3000 / len(rows))))
        ]
        if is_outlier.any():
            # A predicted label neutralizes the row, and keeps the closed forms as they are.
            forest = Forest(partitions[0], tuning, y[clean_rows], None)
            y[is_outlier] = forest.predict(features.select(is_outlier))[0, 0, :, 0]
        processes = Processes(tuned, features, y, folds)
        others: list[Forest | Drawn] = [Forest(each, features, y, folds) for each in partitions]
        if fitter is not None:
            others.append(Drawn(fitter, features, y, rows, folds))
        leaf_size = max(5, int(0.7 * len(rows) ** 0.5))
        options = {"splitter": "random", "max_features": 0.8, "min_samples_leaf": leaf_size}
        neighborhoods = Partition.fit(tuning, y[clean_rows], NEIGHBORHOOD_TREE_COUNT, **options)
        leaves = neighborhoods.find_leaves(features)
        leaf_weights = (
            leaves * (1 / NEIGHBORHOOD_TREE_COUNT / np.maximum(leaves[clean_rows].sum(axis=0), 1))
        ).T
        return cls(
            scaler, origin, unit, y, processes, others, neighborhoods, csr_array(leaf_weights)
        )

    def predict(self, features: Features) -> Floats:
        return np.concatenate(
            [member.predict(features) for member in (self.processes, *self.others)]
        )

    def predict_inner(self) -> Floats:
        return np.concatenate([member.predict_inner() for member in (self.processes, *self.others)])

    def predict_tuned(self, table: TypedTable) -> Floats:
        """[H, 3, Q]: the tuned kernels, solved on all rows, in the target's units."""
        features = self.scaler.transform(table)
        return self.to_target(self.processes.predict(features, use_folds=False)[..., 0])

    def to_target(self, predictions: Floats) -> Floats:
        """[H, 3, J] in the components' units -> in the target's."""
        return predictions * self.unit + np.array([[self.origin], [0], [0]])

    def from_target(self, predictions: Floats) -> Floats:
        return (predictions - np.array([[self.origin], [0], [0]])) / self.unit
