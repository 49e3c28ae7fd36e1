"""Any scikit-learn regressor as a learner, by refitting. It is the reference for every shortcut."""

import io
import pickle
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone

from conformal.arrays import Floats, Table, copy_table, take_rows
from conformal.errors import InputError
from conformal.learners.encoded import WithEncoding
from conformal.learners.fit_params import select_rows
from conformal.learners.inspection import (
    get_capabilities,
    get_quantile_settings,
    predicts_quantiles,
    predicts_scale,
)
from conformal.learners.outputs import predict_outputs
from conformal.learners.parallel import run_jobs
from conformal.learners.quantiles import WithQuantiles
from conformal.learners.scale import WithScale
from conformal.learners.trees import fit_model
from conformal.plans import Plan
from conformal.prediction import Prediction
from conformal.schema import TypedTable
from conformal.subsets import Subsets

MEMORY_LIMIT = 4e9
"""The default limit, in bytes, on the fitted models of a leave-one-out ensemble."""


def clone_with_seed(estimator: Any, seed: int) -> Any:
    """An unfitted copy in which every unset `random_state` is the seed."""
    estimator = clone(estimator, safe=False)
    if hasattr(estimator, "get_params"):
        unset_states = {
            name: seed % 2**32
            for name, value in estimator.get_params().items()
            if name.rpartition("__")[2] == "random_state" and value is None
        }
        if unset_states:
            estimator.set_params(**unset_states)
    return estimator


class _MemoryPickler(pickle.Pickler):
    """Measures memory: it includes the fitted state that an ensemble omits from its pickle."""

    def reducer_override(self, value: Any) -> Any:
        if getattr(type(value), "is_refitted_on_load", False):
            return dict, (vars(value),)
        return NotImplemented


@dataclass(frozen=True)
class Refit:
    """Predicts quantiles at `levels` if the regressor can fit them, or else a scale if `scaled`.

    The scale is the regressor's own standard deviation, or else that of `WithScale`.
    """

    regressor: Any
    n_jobs: int | None = None
    scaled: bool = False
    levels: tuple[float, ...] = ()
    fit_params: Mapping[str, Any] = field(default_factory=dict)
    memory_limit: float | None = MEMORY_LIMIT

    def __post_init__(self) -> None:
        regressor = self.regressor
        if self.levels and not (
            predicts_quantiles(regressor) or get_quantile_settings(regressor, 0.5)
        ):
            object.__setattr__(self, "levels", ())

    def fit_subsets(self, X: Table, y: Floats, plan: Plan, *, seed: int) -> "Refitted":
        subsets = plan.draw(len(y), seed)
        work = partial(self._fit_subset, self._create_model(X, seed), X, y, subsets)
        fits = run_jobs(work, range(subsets.n_models), self.n_jobs, "processes")
        held_out = subsets.pool(prediction for _, prediction in fits)
        return Refitted(self, [model for model, _ in fits], held_out)

    def fitted_values(self, X: Table, labels: Floats, *, seed: int) -> Prediction:
        work = partial(self._fit_labelling, self._create_model(X, seed), X)
        results = run_jobs(work, list(labels), self.n_jobs, "processes")
        valid = [result for result in results if isinstance(result, Prediction)]
        missing = (valid[0] if valid else Prediction(labels[0])).map_arrays(lambda a: a * np.nan)
        return Prediction.stack([missing if each is None else each for each in results], axis=0)

    def predict_with(self, X: Table, model: Any) -> Prediction:
        return predict_outputs(model, X, self.scaled, self.levels)

    def _create_model(self, X: Table, seed: int) -> Any:
        model = clone_with_seed(self.regressor, seed)
        if self.levels:
            model = model if predicts_quantiles(model) else WithQuantiles(model, self.levels)
        elif self.scaled and not predicts_scale(model):
            model = WithScale(model)
        takes_typed = get_capabilities(self.regressor).inputs == "typed"
        return WithEncoding(model) if isinstance(X, TypedTable) and not takes_typed else model

    def _fit_subset(
        self, template: Any, X: Table, y: Floats, subsets: Subsets, index: int
    ) -> tuple[Any, Prediction]:
        seen, unseen = subsets.seen(index), subsets.unseen(index)
        # The template is a clone already, and a plain copy takes a fraction of the time.
        model = deepcopy(template)
        # The first fit has checked the options, which for a small model is much of the cost.
        with config_context(skip_parameter_validation=index > 0):
            params = select_rows(self.fit_params, seen, len(y))
            fit_model(model, take_rows(X, seen), y[seen], **params)
            if index == 0 and subsets.is_leave_one_out:
                self._check_memory(model, subsets.n_models)
            if not len(unseen):
                return model, Prediction(np.empty(0))
            return model, self.predict_with(take_rows(X, unseen), model)

    def _fit_labelling(self, template: Any, X: Table, y: Floats) -> Prediction | None:
        """None if the regressor rejects the labels, as a Poisson regressor does negative ones."""
        model = deepcopy(template)
        with np.errstate(all="ignore"):
            try:
                fit_model(model, copy_table(X), y.copy(), **self.fit_params)
            except ValueError:
                return None
            return self.predict_with(X, model)

    def _check_memory(self, model: Any, model_count: int) -> None:
        size = 0
        # A model that cannot be pickled has no known size.
        with suppress(pickle.PicklingError, TypeError, AttributeError):
            _MemoryPickler(file := io.BytesIO(), protocol=5).dump(model)
            size = file.tell() * model_count
        if self.memory_limit is not None and size > self.memory_limit:
            raise InputError(
                f"Leave-one-out keeps {model_count:,} fitted models, which would take about "
                f"{size / 1e9:.2g} GB; memory_limit is {self.memory_limit / 1e9:.2g} GB. Use "
                'method="auto" or "cv+", or a smaller model, or raise memory_limit.'
            )


@dataclass(frozen=True)
class Refitted:
    learner: Refit
    models: list[Any]
    calibration: Prediction

    def held_out(self) -> Prediction:
        return self.calibration

    def predict(self, X: Table) -> Prediction:
        if not self.models:
            return Prediction(np.empty((X.shape[0], 0)))
        # Models are expensive to send to a process. On few rows, threads contend for the GIL.
        n_jobs = self.learner.n_jobs if X.shape[0] >= 1000 else 1
        work = partial(self.learner.predict_with, X)
        return Prediction.stack(run_jobs(work, self.models, n_jobs, "threads"), axis=1)
