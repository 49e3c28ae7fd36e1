"""Scores of held-out rows: all that a method needs from the training data."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from conformal.arrays import Bools, Floats, Ints
from conformal.design import Design
from conformal.errors import InputError
from conformal.prediction import Prediction
from conformal.scores import Score, as_score
from conformal.subsets import Subsets
from conformal.validation import check_finite_targets


@dataclass(frozen=True)
class Calibration:
    """The C calibration rows of some subsets, or those of one stratum."""

    subsets: Subsets
    score: Score
    design: Design
    y: Floats
    held_out: Prediction
    predictor: Ints
    """[C]: the column of `subsets.predictors` that predicts each row."""
    has_held_out_prediction: Bools

    @cached_property
    def scores(self) -> Floats:
        """[C]: infinite for a row that every model has seen, which can only widen an interval."""
        if self.has_held_out_prediction.all():
            return self.score.compute(self.y, self.held_out)
        scores, rows = np.full(len(self.y), np.inf), self.has_held_out_prediction
        scores[rows] = self.score.compute(self.y[rows], self.held_out[rows])
        return scores

    def select(self, rows: Ints) -> Self:
        arrays = self.y, self.held_out, self.predictor, self.has_held_out_prediction
        selected: list[Any] = [array[rows] for array in arrays]
        return type(self)(self.subsets, self.score, self.design.select(rows), *selected)

    def with_weights(self, weights: Floats | None) -> Self:
        """weights [N] are the likelihood ratios of all rows, in the order of the fit."""
        if weights is None:
            return self
        return replace(self, design=replace(self.design, weights=weights[self.subsets.calibration]))


def calibrate(
    subsets: Subsets,
    y: Floats,
    held_out: Prediction,
    score: str | Score = "absolute",
    names: Any = None,
    *,
    strata: Ints | None = None,
) -> Calibration:
    """y [N] and its held-out predictions [C] -> scores.

    `strata` [N] are non-negative integer codes. Errors call the rows by `names` [N].
    """
    score, y, rows = as_score(score), np.asarray(y, dtype=np.float64), subsets.calibration
    if y.shape != (subsets.n_rows,) or held_out.mean.shape != rows.shape:
        raise InputError(
            f"These subsets need {subsets.n_rows} targets and {len(rows)} held-out "
            f"predictions; got shapes {y.shape} and {held_out.mean.shape}."
        )
    check_finite_targets(y, names)
    groups = None if subsets.groups is None else subsets.groups[rows]
    strata = None if strata is None else np.asarray(strata)[rows]
    sizes = None if groups is None else np.bincount(groups)[groups]
    design = Design(len(rows), None, groups, strata, held_out.blocks, sizes)
    is_predicted = subsets.has_held_out_prediction
    if is_predicted.all():
        held_out = score.prepare(held_out, rows if names is None else names[rows])
    elif is_predicted.any():
        # A row with no prediction borrows another's, which `scores` ignores.
        sources = np.where(is_predicted, np.arange(len(rows)), is_predicted.argmax())
        labels = rows[sources] if names is None else names[rows[sources]]
        held_out = score.prepare(held_out[sources], labels)
    return Calibration(subsets, score, design, y[rows], held_out, subsets.predictor, is_predicted)
