"""A learner fitted for one method, on rows that are already converted and shuffled."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from conformal.arrays import Floats, Ints, Table, chunks, exact_mean, take_rows
from conformal.autologging import suspend_autologging
from conformal.calibration import Calibration, calibrate
from conformal.design import Design, Queries
from conformal.endpoints import compute_endpoints
from conformal.errors import DataWarning
from conformal.learner import Ensemble, Learner, get_all_rows_fit
from conformal.learners.forest_bags import share_forest_bags
from conformal.methods import JackknifePlusAB, Method, Prefit, Split
from conformal.options import IntervalOptions
from conformal.plans import AllRows, draw_subsets
from conformal.prediction import Prediction
from conformal.scores import Score

REFIT_TOLERANCE = 1e-4
"""In ranges of the target."""

type Sets = tuple[Floats, list[Floats] | None]
"""Endpoints [2, Q], and for full conformal the pieces of each query's set."""


@dataclass(frozen=True)
class TrainingData:
    X: Table
    y: Floats
    names: Any
    groups: Ints | None
    strata: Ints | None
    seed: int


@dataclass(frozen=True)
class ChunkedEnsemble:
    """An ensemble whose predictions are computed in chunks of bounded memory."""

    ensemble: Ensemble
    model_count: int
    value_count: int = 1
    """The values that one model predicts for one query."""

    def stream(self, X: Table) -> Iterator[tuple[slice, Prediction]]:
        width = max(self.model_count * self.value_count, math.prod(X.shape[1:]))
        for rows in chunks(X.shape[0], width):
            yield rows, self.ensemble.predict(take_rows(X, rows))

    def stream_means(
        self, X: Table, score: Score, names: Any
    ) -> Iterator[tuple[slice, Prediction]]:
        """Chunks [Q, 1]: the mean over the models."""
        weights = np.full((self.model_count, 1), 1 / self.model_count)
        for rows, prediction in self.stream(X):
            prediction = score.prepare(prediction, names[rows])
            yield rows, prediction.map_arrays(lambda values: exact_mean(values, weights))


@dataclass(frozen=True)
class PlanPredictor:
    """For a method whose endpoints follow from the predictions of its plan's models."""

    models: ChunkedEnsemble
    point: ChunkedEnsemble
    calibration: Calibration

    @classmethod
    def fit(cls, learner: Learner, method: Method, score: Score, data: TrainingData) -> Self:
        X, y, seed, plan = data.X, data.y, data.seed, method.plan
        if type(method) is JackknifePlusAB and data.groups is None:
            learner, plan = share_forest_bags(learner, plan, len(y))
        subsets = draw_subsets(plan, len(y), seed, data.groups)
        # With no bag at all, intervals are infinite and the fit on all rows gives the predictions.
        ensemble = learner.fit_subsets(X, y, subsets if subsets.n_models else AllRows(), seed=seed)
        has_scores = subsets.has_held_out_prediction.any()
        held_out = ensemble.held_out() if has_scores else subsets.pool([])
        calibration = calibrate(subsets, y, held_out, score, data.names, strata=data.strata)
        value_count = 1 + len(held_out.levels)
        point = models = ChunkedEnsemble(ensemble, max(subsets.n_models, 1), value_count)
        if not isinstance(method, Split | Prefit | JackknifePlusAB):
            fit = get_all_rows_fit(ensemble) or learner.fit_subsets(X, y, AllRows(), seed=seed)
            point = ChunkedEnsemble(fit, 1, value_count)
        return cls(models, point, calibration)

    def __getstate__(self) -> dict[str, Any]:
        """If loading repeats the fit, the stored held-out means serve only to verify it."""
        if not self._is_refitted_on_load():
            return vars(self)
        means = Prediction(self.calibration.held_out.mean)
        return vars(self) | {"calibration": replace(self.calibration, held_out=means)}

    @suspend_autologging()
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self._is_refitted_on_load():
            return
        stored, subsets = self.calibration, self.calibration.subsets
        y = np.zeros(subsets.n_rows)
        y[subsets.calibration] = stored.y
        # The guarantee needs scores from the same models that predict the queries.
        held_out = calibrate(subsets, y, self.models.ensemble.held_out(), stored.score).held_out
        vars(self)["calibration"] = replace(stored, held_out=held_out)
        difference = np.abs(held_out.mean - stored.held_out.mean).max()
        if difference > REFIT_TOLERANCE * (np.ptp(stored.y) or abs(stored.y[0]) or 1):
            warnings.warn(
                f"The loaded model's held-out predictions differ by up to {difference:.3g} from "
                "those that were saved, because the hardware or a package version differs. It was "
                "calibrated again, so its guarantee holds, but its intervals differ.",
                DataWarning,
                stacklevel=2,
            )

    def _is_refitted_on_load(self) -> bool:
        is_refitted = getattr(self.models.ensemble, "is_refitted_on_load", False)
        return bool(is_refitted and self.calibration.has_held_out_prediction.any())

    def get_design(self, weights: Floats | None) -> Design:
        return self.calibration.with_weights(weights).design

    def get_approximations(self, options: IntervalOptions) -> tuple[str, ...]:
        return ()

    def compute_sets(
        self,
        requests: Sequence[IntervalOptions],
        X: Table,
        queries: Queries,
        weights: Floats | None,
    ) -> list[Sets]:
        source = self.point if requests[0].method.centred_on_all_rows else self.models
        calibration = self.calibration.with_weights(weights)
        endpoints = compute_endpoints(requests, calibration, source.stream(X), queries)
        return [(each, None) for each in endpoints]


def predict_means(point: ChunkedEnsemble, X: Table, names: Any) -> Floats:
    means = np.empty(X.shape[0])
    for rows, prediction in point.stream_means(X, Score(), names):
        means[rows] = prediction.mean[:, 0]
    return means
