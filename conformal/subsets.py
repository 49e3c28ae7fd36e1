"""A drawn plan: which rows each model is fitted on, and which rows it then predicts."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

import numpy as np

from conformal.arrays import Bools, Floats, Ints, exact_mean
from conformal.errors import InputError
from conformal.prediction import Prediction

NEVER_HELD_OUT = -1


class Subsets:
    """M ordered subsets of N rows, one for each model. It is a plan that always draws itself."""

    n_rows: int
    n_models: int
    calibration: Ints
    """[C]: the rows that get a held-out prediction, in order."""
    predictor: Ints
    """[C]: the column of `predictors` that predicts each calibration row."""
    has_held_out_prediction: Bools
    """[C]: false for a row that every model has seen."""
    groups: Ints | None = None
    """[N]: each row's group, if groups are held out together."""
    is_leave_one_out = False
    """Whether there is one model for each row, or for each group."""

    def draw(self, n_rows: int, seed: int) -> Self:
        if n_rows != self.n_rows:
            raise InputError(f"These subsets were drawn for {self.n_rows} rows; got {n_rows}.")
        return self

    def seen(self, model: int) -> Ints:
        """The rows that this model is fitted on, in order. A bag may repeat a row."""
        raise NotImplementedError

    def unseen(self, model: int) -> Ints:
        """The calibration rows that this model predicts, in order."""
        raise NotImplementedError

    def get_largest_size(self) -> int:
        """The most rows that any model is fitted on."""
        return max((len(self.seen(model)) for model in range(self.n_models)), default=0)

    def holds_out_single_rows(self) -> bool:
        """Whether there are several models, and model m lacks only the row `calibration[m]`."""
        return False

    def holds_out_each_row(self) -> bool:
        """Whether this is leave-one-out over all rows, as closed forms and blocks require."""
        return self.is_leave_one_out and self.holds_out_single_rows()

    def expand_groups(self, groups: Ints) -> "Subsets":
        """Subsets of G groups -> subsets of the N rows whose groups are `groups`."""
        return Grouped(self, groups)

    def pool(self, predictions: Iterable[Prediction]) -> Prediction:
        """Each model's predictions at its `unseen` rows -> [C] held-out predictions.

        A row that is in every bag has no model: its mean is NaN, which methods read as an
        infinite score.
        """
        count, levels = np.zeros(self.n_rows), ()
        means: dict[str, Any] = {"mean": np.zeros(self.n_rows)}
        for model, prediction in enumerate(predictions):
            rows, levels = self.unseen(model), prediction.levels or levels  # type: ignore[assignment]
            count[rows] += 1
            for name, values in prediction.get_arrays().items():
                if name not in means:
                    means[name] = np.zeros((self.n_rows, *np.shape(values)[1:]))
                # A running mean, unlike a sum, leaves equal predictions exactly as they are.
                with np.errstate(invalid="ignore"):
                    means[name][rows] += ((values - means[name][rows]).T / count[rows]).T
        for array in means.values():
            array[count == 0] = np.nan
        return Prediction(**means, levels=levels)[self.calibration]

    def predictors(self, values: Floats) -> Floats:
        """[Q, M, ...] by model -> [Q, K, ...] by predictor: a model, or the mean of several."""
        return values


class Folds(Subsets):
    """Model m sees every row whose fold is not m."""

    def __init__(self, fold: Ints, n_models: int, groups: Ints | None = None) -> None:
        self.fold, self.groups = fold, groups
        self.n_rows, self.n_models = len(fold), n_models
        self.calibration = np.flatnonzero(fold != NEVER_HELD_OUT)
        self.predictor = fold[self.calibration]
        self.has_held_out_prediction = np.ones(len(self.calibration), dtype=bool)
        self.is_leave_one_out = 1 < n_models == (len(fold) if groups is None else groups.max() + 1)

    def seen(self, model: int) -> Ints:
        return np.flatnonzero(self.fold != model)

    def unseen(self, model: int) -> Ints:
        return np.flatnonzero(self.fold == model)

    def get_largest_size(self) -> int:
        fold_sizes = np.bincount(self.predictor, minlength=self.n_models)
        return self.n_rows - int(fold_sizes.min(initial=self.n_rows))

    def holds_out_single_rows(self) -> bool:
        return self.n_models > 1 and np.array_equal(self.predictor, np.arange(self.n_models))

    def expand_groups(self, groups: Ints) -> "Folds":
        return Folds(self.fold[groups], self.n_models, groups)

    def get_shared_rows(self) -> Ints:
        """The rows that every model sees. Statistics of these may be shared by all models."""
        return np.flatnonzero(self.fold == NEVER_HELD_OUT)

    def pool(self, predictions: Iterable[Prediction]) -> Prediction:
        parts = list(predictions)
        sizes = np.bincount(self.predictor, minlength=self.n_models)
        if not sizes.all() or [np.shape(part.mean) for part in parts] != [
            (size,) for size in sizes
        ]:
            return super().pool(parts)
        # Each row has one model, so there is nothing to average.
        pooled = Prediction.concatenate(parts)
        if (np.diff(self.predictor) >= 0).all():
            return pooled
        return pooled[self.predictor.argsort(kind="stable").argsort()]

    def select_models(self, models: Ints) -> "Folds":
        """The subsets of these models only."""
        renumbered = np.full(self.n_models + 1, NEVER_HELD_OUT)
        renumbered[models] = np.arange(len(models))
        return Folds(renumbered[self.fold], len(models), self.groups)


class Bagged(Subsets):
    """Model m sees the rows `bags[m]`; a row is predicted by the mean of the bags that lack it."""

    def __init__(self, bags: Ints, n_rows: int) -> None:
        self.bags = bags
        self.n_rows, self.n_models = n_rows, len(bags)
        self.calibration = self.predictor = np.arange(n_rows)
        self.lacks: Bools = np.ones((self.n_models, n_rows), dtype=bool)
        """[M, N]: whether each bag lacks each row."""
        np.put_along_axis(self.lacks, bags, False, axis=1)
        self.has_held_out_prediction = np.asarray(self.lacks.any(axis=0))

    @cached_property
    def _model_weights(self) -> Floats:
        # A row that is in every bag has an infinite score, so any finite predictor will do for it.
        members = self.lacks | ~self.has_held_out_prediction
        return np.asarray(members / np.maximum(members.sum(axis=0), 1))

    def seen(self, model: int) -> Ints:
        return np.asarray(self.bags[model])

    def unseen(self, model: int) -> Ints:
        return np.flatnonzero(self.lacks[model])

    def predictors(self, values: Floats) -> Floats:
        return exact_mean(values, self._model_weights)


class Grouped(Subsets):
    """Subsets of groups, in which each group stands for all its rows."""

    groups: Ints

    def __init__(self, units: Subsets, groups: Ints) -> None:
        self.units, self.groups = units, groups
        self.n_rows, self.n_models = len(groups), units.n_models
        self.calibration = np.flatnonzero(np.isin(groups, units.calibration))
        positions = units.calibration.searchsorted(groups[self.calibration])
        self.predictor = units.predictor[positions]
        self.has_held_out_prediction = units.has_held_out_prediction[positions]

    def seen(self, model: int) -> Ints:
        counts = np.bincount(self.units.seen(model), minlength=self.units.n_rows)
        return np.repeat(np.arange(self.n_rows), counts[self.groups])

    def unseen(self, model: int) -> Ints:
        return np.flatnonzero(np.isin(self.groups, self.units.unseen(model)))

    def predictors(self, values: Floats) -> Floats:
        return self.units.predictors(values)


class SingleModel(Subsets):
    """One model of other subsets."""

    def __init__(self, subsets: Subsets, model: int) -> None:
        self.n_rows, self.n_models = subsets.n_rows, 1
        self.rows, self.calibration = subsets.seen(model), subsets.unseen(model)
        self.predictor = np.zeros(len(self.calibration), dtype=np.intp)
        self.has_held_out_prediction = np.ones(len(self.calibration), dtype=bool)

    def seen(self, model: int) -> Ints:
        return self.rows

    def unseen(self, model: int) -> Ints:
        return self.calibration
