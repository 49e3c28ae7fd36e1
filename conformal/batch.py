"""Predictions for many independent data sets, which some learners compute together."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from conformal.arrays import Floats
from conformal.learner import Learner, Prediction
from conformal.plans import Plan


class Dataset(NamedTuple):
    X: Floats  # [N, P]
    y: Floats  # [N]
    queries: Floats  # [Q, P]
    seed: int = 0


class DatasetPrediction(NamedTuple):
    """What `Ensemble.held_out()` and `Ensemble.predict(queries)` return."""

    held_out: Prediction  # [C]
    query: Prediction  # [Q, M]


@runtime_checkable
class SupportsDatasetBatches(Protocol):
    """A learner that is faster on many data sets at once, as on a GPU."""

    def get_batch_size(self) -> int:
        """How many data sets to pass at once; 1 if more would gain nothing."""
        ...

    def predict_datasets(self, datasets: Sequence[Dataset], plan: Plan) -> list[DatasetPrediction]:
        """The result of `predict_dataset` for each data set, up to rounding."""
        ...


def predict_dataset(learner: Learner, dataset: Dataset, plan: Plan) -> DatasetPrediction:
    """Fit on each subset of the plan, and predict the held-out rows and the queries."""
    subsets = plan.draw(len(dataset.y), dataset.seed)
    held_out = Prediction(np.full(len(subsets.calibration), np.nan))
    if not subsets.n_models:  # A binomial count of bags may be zero.
        return DatasetPrediction(held_out, Prediction(np.empty((len(dataset.queries), 0))))
    ensemble = learner.fit_subsets(dataset.X, dataset.y, subsets, seed=dataset.seed)
    held_out = ensemble.held_out() if len(subsets.calibration) else held_out
    return DatasetPrediction(held_out, ensemble.predict(dataset.queries))
