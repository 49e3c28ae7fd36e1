"""The scikit-learn estimator: any regressor or learner, with prediction intervals."""

import copyreg
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, overload

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import Ridge
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from conformal.arrays import Floats, Table
from conformal.autologging import suspend_autologging
from conformal.calibration import Calibration
from conformal.configuration import Configuration
from conformal.endpoints import ESTIMATED_RATIO, create_intervals
from conformal.errors import InputError
from conformal.full import FullPredictor
from conformal.intervals import Intervals
from conformal.labels import Selector
from conformal.learner import Ensemble
from conformal.learners.inspection import has_frozen_part
from conformal.learners.refit import MEMORY_LIMIT
from conformal.methods import Full, Method
from conformal.options import IntervalOptions
from conformal.persistence import save_model
from conformal.persistence.archive import pack_state, unpack_state
from conformal.prediction import Prediction
from conformal.predictive import MINIMUM_ROWS, Recalibration
from conformal.predictors import PlanPredictor, predict_means
from conformal.preparation import NewRows, Preparation
from conformal.scores import Score, Side
from conformal.shift import EstimatedRatio
from conformal.validation import check_bounds, check_levels, check_within_bounds


class ConformalRegressor(RegressorMixin, BaseEstimator):
    """Prediction intervals with a coverage guarantee, around any regressor.

    Parameters
    ----------
    learner : a scikit-learn regressor or pipeline, or a `Learner`. The default is `Ridge()`.
    method : "split", "jackknife", "jackknife+", "minmax", "cv+", "jackknife+ab", "full", "prefit",
        "auto", or an object from `conformal.methods` that carries the method's options.
    score : "absolute", "normalized", "signed", "quantile", "distribution", or a `Score`. "auto"
        takes the learner's quantiles or scale if it has any, and otherwise "absolute".
    by : a column's name, or a function from rows to labels. The guarantee holds within each label.
    bounds : the lower and upper limit that every target obeys, such as (0, None).
    shuffle : whether to shuffle the rows once. Turn it off only if their order is already random.
    random_state : seeds the shuffle, the bags, the blocks, and any unset seed of the learner.
    n_jobs : workers for refitting. By default all cores, but only if the fits are slow.
    memory_limit : the most bytes that the models of a leave-one-out refit may take, or None.
    """

    def __init__(
        self,
        learner: Any = None,
        method: str | Method = "jackknife+",
        *,
        score: str | Score = "auto",
        by: Selector | None = None,
        bounds: tuple[float | None, float | None] | None = None,
        shuffle: bool = True,
        random_state: Any = None,
        n_jobs: int | None = None,
        memory_limit: float | None = MEMORY_LIMIT,
    ) -> None:
        self.learner = learner
        self.method = method
        self._score = score
        self.by = by
        self.bounds = bounds
        self.shuffle = shuffle
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.memory_limit = memory_limit

    # `score` is both an option and scikit-learn's R^2 method, so the option is kept as `_score`.
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__("_score" if name == "score" else name, value)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {**super().get_params(deep), "score": self._score}

    @suspend_autologging()
    def fit(self, X: Table, y: Any, groups: Any = None, **fit_params: Any) -> Self:
        """Do all the fitting. Level, side, weights and inflation then change without another fit.

        groups : a label for each row, or a column's name. Rows of one group are held out together,
            and the guarantee is for rows of new groups.
        fit_params : for the learner's `fit`. Those with one value a row follow their rows.
        """
        bounds = check_bounds(self.bounds)
        configuration = Configuration(self._get_regressor(), self.method, self._score)
        preparation, data, fit_params = Preparation.fit(
            configuration, X, y, groups, fit_params, self.by, self.shuffle, self.random_state
        )
        check_within_bounds(data.y, bounds, data.names)
        method, score, learner = configuration.resolve(
            data, fit_params, self.n_jobs, self.memory_limit
        )
        self._options = IntervalOptions(
            method,
            score,
            alpha=0.1,
            bounds=bounds,
            grouped=groups is not None,
            pretrained=has_frozen_part(configuration.regressor),
        )
        predictor: FullPredictor | PlanPredictor = (
            FullPredictor.fit(learner, method, score, data)
            if isinstance(method, Full)
            else PlanPredictor.fit(learner, method, score, data)
        )
        # In this order, a saved model stores the predictor's table as a reference to the rows.
        self._preparation, self._predictor = preparation, predictor
        self.method_, self.score_, adapter = method, score, preparation.training.adapter
        self.order_, columns = preparation.training.order, adapter.columns
        for name in ("n_features_in_", "feature_names_in_", "metadata_"):
            self.__dict__.pop(name, None)
        if row_shape := adapter.row_shape:
            self.n_features_in_ = row_shape[0]
        if columns is not None and all(isinstance(name, str) for name in columns):
            self.feature_names_in_ = np.asarray(columns, dtype=object)
        return self

    @property
    def calibration_(self) -> Calibration:
        """The held-out scores, in the order `order_`. Full conformal has none."""
        return self._predictor.calibration  # type: ignore[union-attr]

    @property
    def training_rows_(self) -> Table:
        """X as given to `fit`, with no values in the columns that were left out."""
        return self._preparation.training.rows

    @property
    def ensemble_(self) -> Ensemble:
        return self._predictor.models.ensemble  # type: ignore[union-attr]

    def predict(self, X: Table) -> Floats:
        """[Q]: by the fit on all rows; for split, by its one model; for bags, by their mean."""
        self._check_fitted()
        return self._compute_means(self._preparation.prepare(X, needs_strata=False))

    @suspend_autologging()
    def _compute_means(self, rows: NewRows) -> Floats:
        means = predict_means(self._predictor.point, rows.table, rows.expand_queries().names)
        means = rows.imputation.merge_means(means) if rows.imputation else means
        return means.clip(*self._options.bounds)

    @overload
    def predict_interval(self, X: Table, alpha: float = ..., **options: Any) -> Intervals: ...
    @overload
    def predict_interval(
        self, X: Table, alpha: Sequence[float], **options: Any
    ) -> list[Intervals]: ...
    def predict_interval(  # type: ignore[misc]
        self,
        X: Table,
        alpha: Any = 0.1,
        *,
        side: Side = "both",
        likelihood_ratio: Callable[[Table], Any] | None = None,
        delta: float | None = None,
        ratio_bound: float | None = None,
        inflation: float = 0.0,
    ) -> Intervals | list[Intervals]:
        """Intervals that aim to miss a fraction `alpha` of the rows like X.

        alpha : a list gives a list of `Intervals`, from one pass over the models.
        side : "upper" or "lower" gives one endpoint, which takes all of alpha.
        likelihood_ratio : a function from rows to dQ/dP, up to a constant factor, where X comes
            from Q and the training rows from P.
        delta : cover 1 - alpha for all but this fraction of training sets, not just on average.
        ratio_bound : for `delta` with a ratio, its largest possible value over its mean under P.
        inflation : widen both ends by this much. Full conformal raises its score threshold by it.
        """
        self._check_fitted()
        is_list = isinstance(alpha, list | tuple) or np.ndim(alpha) > 0
        if is_list and not len(alpha):
            raise InputError("alpha is an empty list. Give at least one level, such as [0.1].")
        requests = [
            replace(
                self._options,
                alpha=each,
                side=side,
                inflation=inflation,
                delta=delta,
                ratio_bound=ratio_bound,
                weighted=likelihood_ratio is not None,
            )
            for each in (alpha if is_list else [alpha])
        ]
        rows = self._preparation.prepare(X, likelihood_ratio)
        results = self._compute_intervals(
            rows, requests, isinstance(likelihood_ratio, EstimatedRatio)
        )
        return results if is_list else results[0]

    def predict_with_interval(
        self, X: Table, alpha: float = 0.1, *, side: Side = "both"
    ) -> tuple[Floats, Intervals]:
        """The results of `predict` and `predict_interval`, from one conversion of X."""
        self._check_fitted()
        request, rows = replace(self._options, alpha=alpha, side=side), self._preparation.prepare(X)
        return self._compute_means(rows), self._compute_intervals(rows, [request], False)[0]

    @suspend_autologging()
    def _compute_intervals(
        self, rows: NewRows, requests: list[IntervalOptions], is_estimated: bool
    ) -> list[Intervals]:
        predictor, weights = self._predictor, rows.training_weights
        all_sets = predictor.compute_sets(requests, rows.table, rows.expand_queries(), weights)
        estimated = (ESTIMATED_RATIO,) * is_estimated
        design, results = predictor.get_design(weights), []
        for options, sets in zip(requests, all_sets, strict=True):
            approximations = (*estimated, *predictor.get_approximations(options))
            options = replace(options, approximations=approximations)
            endpoints, pieces = rows.merge_sets(*sets)
            results.append(
                create_intervals(options, endpoints, design, rows.queries, pieces, rows.labels)
            )
        return results

    @suspend_autologging()
    def predict_quantiles(self, X: Table, levels: Any) -> Floats:
        """[Q, L]: finite, increasing quantiles of the target. They carry no guarantee."""
        levels = check_levels(levels)
        count, parts = self._stream_distributions(X)
        quantiles = np.empty((count, len(levels)))
        for rows, recalibration, prediction in parts:
            quantiles[rows] = recalibration.compute_quantiles(prediction, levels)
        return quantiles.clip(*self._options.bounds)

    @suspend_autologging()
    def predict_cdf(self, X: Table, values: Any) -> Floats:
        """[Q, V]: the probability that the target is at most each of values [V] or [Q, V]."""
        count, parts = self._stream_distributions(X)
        try:
            values = np.atleast_1d(np.asarray(values, dtype=np.float64))
            values = np.broadcast_to(values, (count, values.shape[-1]))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"values must be numbers of shape (values,) or ({count}, values): {error}"
            ) from error
        if np.isnan(values).any():
            raise InputError("values holds NaN. Remove it.")
        probabilities = np.empty(values.shape)
        for rows, recalibration, prediction in parts:
            probabilities[rows] = recalibration.compute_cdf(prediction, values[rows])
        lower, upper = self._options.bounds
        return np.where(values < lower, 0.0, np.where(values >= upper, 1.0, probabilities))

    def save_model(
        self, directory: str | os.PathLike[str], metadata: Mapping[str, Any] | None = None
    ) -> None:
        """Write the fitted model to `directory`, from which `conformal.load_model` reads it.

        metadata : JSON data, which the loaded model has as `metadata_`.
        """
        self._check_fitted()
        save_model(self, directory, metadata)

    def _stream_distributions(
        self, X: Table
    ) -> tuple[int, Iterator[tuple[Any, Recalibration, Prediction]]]:
        """The number of queries, and chunks of them with their predictions [Q, 1]."""
        self._check_fitted()
        if not isinstance(predictor := self._predictor, PlanPredictor):
            raise InputError(
                "Full conformal holds out no rows, so it cannot recalibrate a distribution. "
                'Use method="jackknife+" or "split".'
            )
        rows, calibration = self._preparation.prepare(X, impute=False), predictor.calibration
        pooled, queries = Recalibration.fit(calibration), rows.queries
        by_stratum = {
            code: Recalibration.fit(calibration.select(members))
            for code, members in calibration.design.get_strata_rows().items()
            if calibration.has_held_out_prediction[members].sum() >= MINIMUM_ROWS
        }

        def stream() -> Iterator[tuple[Any, Recalibration, Prediction]]:
            for chunk, mean in predictor.point.stream_means(rows.table, self.score_, queries.names):
                if queries.strata is None:
                    yield chunk, pooled, mean
                    continue
                for code in np.unique(queries.strata[chunk]).tolist():
                    members = np.flatnonzero(queries.strata[chunk] == code)
                    yield chunk.start + members, by_stratum.get(code, pooled), mean[members]

        return len(queries), stream()

    def _get_regressor(self) -> Any:
        return Ridge() if self.learner is None else self.learner

    def __reduce_ex__(self, protocol: Any) -> Any:
        """For pickle and copy, which would otherwise call `__getstate__`."""
        return copyreg.__newobj__, (type(self),), super().__getstate__()  # type: ignore[attr-defined]

    def __getstate__(self) -> Any:
        """For skops, MLflow's default for scikit-learn models, which cannot store pandas."""
        return {"packed": pack_state(super().__getstate__())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(unpack_state(**state["packed"]) if "packed" in state else state)

    def _check_fitted(self) -> None:
        # `check_is_fitted` computes the tags, which is slow beside the prediction of one query.
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "method_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if hasattr(regressor := self._get_regressor(), "__sklearn_tags__"):
            inner = get_tags(regressor)
            for name in ("allow_nan", "sparse", "string", "categorical", "positive_only"):
                setattr(tags.input_tags, name, getattr(inner.input_tags, name))
            tags.input_tags.sparse &= not (self.method == "full" or isinstance(self.method, Full))
            tags.target_tags.positive_only = inner.target_tags.positive_only
            tags.regressor_tags = inner.regressor_tags or tags.regressor_tags
        return tags
