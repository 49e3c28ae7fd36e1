"""The interface between methods and models: what is predicted after a fit on subsets of rows?"""

from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from conformal.arrays import Floats, Table
from conformal.plans import Plan
from conformal.prediction import Output
from conformal.prediction import Prediction as Prediction


@dataclass(frozen=True)
class Capabilities:
    """What a learner declares through an optional method `get_capabilities()`."""

    outputs: tuple[Output, ...] = ("mean",)
    inputs: Literal["raw", "floats", "typed"] = "raw"
    """ "raw": X as the user gave it. "typed": a `TypedTable`. "floats": that for a DataFrame, and
    otherwise an array."""
    max_rows: int | None = None
    """The most rows in one fit."""
    max_leave_one_out_rows: int = 200
    """The most rows for which `method="auto"` takes jackknife+."""
    max_cross_validation_rows: int = 2000
    """The most rows for which `method="auto"` takes CV+. Beyond it, it takes split."""
    max_leave_one_out_groups: int = 200
    """The most groups for which `method="auto"` takes jackknife+."""


class Ensemble(Protocol):
    """One fitted model for each subset of a plan.

    An ensemble that gets the fit on all rows for free may also offer
    `on_all_rows() -> Ensemble | None`, which spares the estimator a second fit.
    """

    def held_out(self) -> Prediction:
        """[C]: each calibration row, by the model (or mean of models) that did not see it."""
        ...

    def predict(self, X: Table) -> Prediction:
        """[Q, M]: each query by each model."""
        ...


@runtime_checkable
class Learner(Protocol):
    """Anything that can be fitted on, or prompted with, many subsets of one table."""

    def fit_subsets(self, X: Table, y: Floats, plan: Plan, *, seed: int) -> Ensemble:
        """Fit one model on each subset of `plan.draw(len(y), seed)`, keeping the rows' order."""
        ...


@runtime_checkable
class SupportsMultiTarget(Protocol):
    """A learner that fits many labellings of one table at once, as full conformal needs."""

    def fitted_values(self, X: Table, labels: Floats, *, seed: int) -> Prediction:
        """labels [G, N] -> [G, N]: the predictions at X of the fit on each labelling.

        A labelling outside the learner's domain gets NaN throughout.
        """
        ...


def get_all_rows_fit(ensemble: Ensemble) -> Ensemble | None:
    """The fit on all rows, if the ensemble has it for free."""
    return ensemble.on_all_rows() if hasattr(ensemble, "on_all_rows") else None
