"""Any regressor or in-context model as a forecaster, on the lagged values of a series."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from conformal.arrays import Bools, Floats, Ints
from conformal.errors import InputError
from conformal.learner import Ensemble, Learner
from conformal.learners import as_learner
from conformal.learners.inspection import get_capabilities
from conformal.online.models import check_forecasts, fill_forward
from conformal.plans import AllRows
from conformal.prediction import Prediction

MAX_TRAINING_ROWS = 1000
MIN_TRAINING_ROWS = 10
BACKTEST_LENGTH = 500
BACKTEST_FIT_COUNT = 5
RETRAINING_INTERVAL = 50
BLOCK_COUNT = 20


@dataclass(frozen=True)
class LagFit:
    """Models of the next change, given the lags' differences from the last value.

    Differences let trees follow a trend. The last feature is the training mean minus the last
    value. Features and target are divided by `unit`.
    """

    ensembles: list[Ensemble]
    lags: Ints
    level: float
    unit: float

    def compute_features(self, windows: Floats) -> Floats:
        """The latest values [Q, max lag] -> [Q, P]."""
        others = np.full((len(windows), len(self.lags) + 1), self.level)
        others[:, :-1] = windows[:, -self.lags]
        return np.asarray((others - windows[:, -1:]) / self.unit)

    def predict_recursively(self, windows: Floats, horizon: int, mask: Bools | None) -> Floats:
        """[Q, H]. `mask` [Q, models] selects the models that each query averages."""
        length = windows.shape[1]
        paths = np.empty((len(windows), length + horizon))
        paths[:, :length] = windows
        for step in range(horizon):
            X = self.compute_features(paths[:, step : step + length])
            means = [ensemble.predict(X).mean for ensemble in self.ensembles]
            change = means[0][:, 0]
            if len(means) > 1:
                change = np.average(np.hstack(means), axis=1, weights=mask)
            paths[:, step + length] = paths[:, step + length - 1] + self.unit * change
            check_forecasts(paths[:, step + length])
        return paths[:, length:]


class LagStream:
    """Refits on the latest rows every `refit_interval` steps, or with `bag_count` bags only once.

    For an in-context model a refit is a new prompt, so by default it happens at every step.
    """

    def __init__(
        self,
        regressor: Any,
        horizon: int,
        lags: Sequence[int],
        refit_interval: int | None,
        bag_count: int | None,
        seed: int,
    ) -> None:
        self.regressor, self.horizon = regressor, horizon
        self.bag_count, self.seed = bag_count, seed
        self.window_length = max(lags)
        self.lags = np.array(sorted(set(lags) - {1}), dtype=np.intp)
        max_rows = get_capabilities(self._create_learner()).max_rows
        self.max_rows = min(max_rows or MAX_TRAINING_ROWS, MAX_TRAINING_ROWS)
        is_in_context = hasattr(regressor, "fit_subsets")
        self.refit_interval = refit_interval or (1 if is_in_context else RETRAINING_INTERVAL)
        self.steps_since_fit = 0

    def run_backtest(self, values: Floats) -> Prediction:
        """Without bags, each block of origins is forecast by a model of the rows before it."""
        means, filled = np.full((len(values), self.horizon), np.nan), fill_forward(values)
        targets = self._find_targets(values, len(values), limit=len(values))
        if len(targets) <= MIN_TRAINING_ROWS:
            return Prediction(means)
        if self.bag_count:
            self.fit, origins, is_out_of_bag = self._fit_bags(values, filled, self.bag_count)
            means[origins] = self._predict(self.fit, filled, origins, is_out_of_bag)
        else:
            first = targets[max(MIN_TRAINING_ROWS, len(targets) // 4) - 1]
            first = max(first, len(values) - BACKTEST_LENGTH - 2 * self.horizon)
            edges = np.unique(
                np.linspace(first, len(values) - 1, BACKTEST_FIT_COUNT + 1, dtype=int)
            )
            for start, stop in pairwise(edges):
                fit = self._fit_until(values, filled, start + 1)
                means[start:stop] = self._predict(fit, filled, np.arange(start, stop))
            self.fit = self._fit_until(values, filled, len(values))
        means[-1] = self._predict(self.fit, filled, np.array([len(values) - 1]))
        self._store_history(values, filled)
        return Prediction(means)

    def advance(self, values: Floats) -> Prediction:
        offset, history = len(self.history), np.concatenate([self.history, values])
        filled = fill_forward(np.concatenate([self.filled, values]))
        first_refit = offset + self.refit_interval - self.steps_since_fit - 1
        refits = (
            range(0) if self.bag_count else range(first_refit, len(history), self.refit_interval)
        )
        fit, blocks = self.fit, []
        for start, stop in pairwise(sorted({offset, *refits, len(history)})):
            # During a long gap the previous fit stays.
            if start in refits and len(self._find_targets(history, start + 1)) >= MIN_TRAINING_ROWS:
                fit = self._fit_until(history, filled, start + 1)
            blocks.append(self._predict(fit, filled, np.arange(start, stop)))
        self.fit = fit
        self.steps_since_fit = (self.steps_since_fit + len(values)) % self.refit_interval
        self._store_history(history, filled)
        return Prediction(np.concatenate(blocks))

    def _create_learner(self) -> Learner:
        return as_learner(self.regressor, n_jobs=1)

    def _store_history(self, values: Floats, filled: Floats) -> None:
        length = self.max_rows + self.window_length
        self.history, self.filled = values[-length:].copy(), filled[-length:].copy()

    def _find_targets(self, values: Floats, stop: int, limit: int | None = None) -> Ints:
        """The observed steps, among the last `limit` before `stop`, that have all their lags."""
        start = max(self.window_length, stop - (limit or self.max_rows))
        return np.asarray(start + np.flatnonzero(~np.isnan(values[start:stop])))

    def _get_windows(self, filled: Floats, origins: Ints) -> Floats:
        return filled[origins[:, None] + np.arange(1 - self.window_length, 1)]

    def _predict(
        self, fit: LagFit, filled: Floats, origins: Ints, mask: Bools | None = None
    ) -> Floats:
        return fit.predict_recursively(self._get_windows(filled, origins), self.horizon, mask)

    def _fit_until(self, values: Floats, filled: Floats, stop: int) -> LagFit:
        targets = self._find_targets(values, stop)
        return self._fit_samples(filled, targets, np.ones((len(targets), 1), dtype=bool))

    def _fit_bags(self, values: Floats, filled: Floats, count: int) -> tuple[LagFit, Ints, Bools]:
        """The fit, the origins of its rows, and which bags omit each row."""
        targets, rng = self._find_targets(values, len(values)), np.random.default_rng(self.seed)
        # As in a bootstrap, a block is absent from 1/e of the bags.
        is_block_sampled = np.arange(count) >= round(count * np.exp(-1))
        is_block_sampled = rng.permuted(np.tile(is_block_sampled, (BLOCK_COUNT, 1)), axis=1)
        is_sampled = is_block_sampled[np.arange(len(targets)) * BLOCK_COUNT // max(len(targets), 1)]
        is_sampled = is_sampled[:, is_sampled.sum(axis=0) >= 2]
        return self._fit_samples(filled, targets, is_sampled), targets - 1, ~is_sampled

    def _fit_samples(self, filled: Floats, targets: Ints, is_sampled: Bools) -> LagFit:
        """One model for each column of `is_sampled` [rows, models]."""
        if len(targets) < 2:
            raise InputError(
                f"The series has a gap of about {self.max_rows} steps, which leaves the model no "
                "rows to train on. Start the series after the gap, or use the default model."
            )
        changes = filled[targets] - filled[targets - 1]
        unit = float(np.sqrt(np.mean(changes**2))) or 1.0
        fit = LagFit([], self.lags, float(filled[targets].mean()), unit)
        X, learner = (
            fit.compute_features(self._get_windows(filled, targets - 1)),
            self._create_learner(),
        )
        fit.ensembles.extend(
            learner.fit_subsets(X[rows], changes[rows] / unit, AllRows(), seed=self.seed)
            for rows in is_sampled.T
        )
        return fit


def choose_lags(season: int, value_count: int) -> list[int]:
    """Recent lags, and seasonal ones that cost at most a third of the history."""
    recent = range(1, max(min(8, value_count // 10), 1) + 1)
    seasonal = (season, season + 1, 2 * season, 2 * season + 1) if season > 1 else ()
    return [*recent, *(lag for lag in seasonal if 3 * lag <= value_count)]
