"""A model that is fitted already, as a learner that never fits."""

from dataclasses import dataclass
from typing import Any, Self

from sklearn.exceptions import NotFittedError

from conformal.arrays import Floats, Table
from conformal.errors import InputError
from conformal.learners.inspection import predicts_quantiles, predicts_scale
from conformal.learners.outputs import predict_outputs
from conformal.plans import Plan
from conformal.prediction import Prediction
from conformal.scores import Score


@dataclass(frozen=True)
class PrefitLearner:
    model: Any
    scaled: bool
    levels: tuple[float, ...]

    @classmethod
    def for_score(cls, model: Any, score: Score) -> Self:
        levels = score.levels if score.output == "quantiles" and predicts_quantiles(model) else ()
        if not hasattr(model, "predict"):
            raise InputError(f'method="prefit" needs a fitted model with predict; got {model!r}.')
        if score.output != "mean" and not levels and not predicts_scale(model):
            raise InputError(
                f"The {score.name} score needs predict(X, return_std=True) or predict(X, "
                'quantiles=...) from a fitted model. Use score="absolute" or "signed".'
            )
        return cls(model, score.output != "mean", levels)

    def fit_subsets(self, X: Table, y: Floats, plan: Plan, *, seed: int) -> "PrefitEnsemble":
        try:
            return PrefitEnsemble(self, self.predict(X))
        except NotFittedError as error:
            raise InputError(
                'method="prefit" needs a fitted model. Fit it on other rows first, and wrap it in '
                "sklearn.frozen.FrozenEstimator so that clone keeps the fit."
            ) from error

    def predict(self, X: Table) -> Prediction:
        return predict_outputs(self.model, X, self.scaled, self.levels)


@dataclass(frozen=True)
class PrefitEnsemble:
    learner: PrefitLearner
    calibration: Prediction

    def held_out(self) -> Prediction:
        return self.calibration

    def predict(self, X: Table) -> Prediction:
        return self.learner.predict(X)[:, None]
