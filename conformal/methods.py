"""Methods: a plan, a pure function from predictions to endpoints, and the proved coverage."""

from dataclasses import dataclass
from itertools import takewhile
from typing import ClassVar

import numpy as np

from conformal.arrays import Floats
from conformal.bounds import marginal
from conformal.calibration import Calibration
from conformal.design import Design
from conformal.errors import InputError
from conformal.learner import Capabilities
from conformal.plans import AllRows, Bags, HoldOut, HoldOutAll, KFold, LeaveOneOut, Plan
from conformal.plus import compute_plus_endpoints
from conformal.prediction import Prediction
from conformal.quantile import QuantileLevel
from conformal.validation import check_integer


@dataclass(frozen=True)
class Method:
    """Jackknife+'s plan and endpoints, with no guarantee until a subclass states one."""

    name: ClassVar[str] = "custom"
    centred_on_all_rows: ClassVar[bool] = False
    """Whether `ends` takes the prediction of the fit on all rows, not the plan's models."""
    is_general: ClassVar[bool] = False
    """Whether `ends` takes any score, and `coverage` also holds with groups and blocks."""

    def __init_subclass__(cls) -> None:
        # A theorem is about one plan and one rule, so changing either does not inherit it.
        mixins = takewhile(lambda base: not issubclass(base, Method), cls.__mro__[1:])
        overridden = set(vars(cls)).union(*map(vars, mixins))
        if {"ends", "plan", "centred_on_all_rows"} & overridden:
            for name in {"coverage", "get_coverage", "is_general"} - overridden:
                setattr(cls, name, vars(Method)[name])

    def __post_init__(self) -> None:
        # A plan checks its own options.
        _ = self.plan

    @property
    def plan(self) -> Plan:
        return LeaveOneOut()

    def ends(self, calibration: Calibration, query: Prediction, level: QuantileLevel) -> Floats:
        """query [Q, M] -> [2, Q]: lower and upper endpoints."""
        return compute_plus_endpoints(calibration, query, level)

    def coverage(self, alpha: float, n_rows: int, weighted: bool) -> float | None:
        """The proved marginal coverage, or None where there is no theorem."""
        return None

    def get_coverage(self, alpha: float, design: Design) -> float | None:
        """`coverage` for calibration rows that may have groups, strata or blocks."""
        if not self.is_general and (design.groups is not None or design.blocks is not None):
            return None
        return self.coverage(alpha, design.count_units(), design.weights is not None)


@dataclass(frozen=True)
class _Envelope(Method):
    """The hull of every model's interval at the quantile of the scores."""

    is_general = True

    def ends(self, calibration: Calibration, query: Prediction, level: QuantileLevel) -> Floats:
        threshold = level.quantile(calibration.scores)
        is_finite = np.isfinite(threshold)
        lower, upper = calibration.score.invert(np.where(is_finite, threshold, 0)[..., None], query)
        return np.where(is_finite, [lower.min(axis=1), upper.max(axis=1)], [[-np.inf], [np.inf]])


@dataclass(frozen=True)
class Split(_Envelope):
    """Fit once, and calibrate on a held-out `share` of the rows."""

    name = "split"
    is_general = True
    share: float = 0.5

    @property
    def plan(self) -> Plan:
        return HoldOut(self.share)

    def coverage(self, alpha: float, n_rows: int, weighted: bool) -> float:
        return 1 - alpha


@dataclass(frozen=True)
class Prefit(_Envelope):
    """Split conformal for a model that is fitted already: all rows calibrate."""

    name = "prefit"
    is_general = True

    @property
    def plan(self) -> Plan:
        return HoldOutAll()

    def coverage(self, alpha: float, n_rows: int, weighted: bool) -> float:
        return 1 - alpha


@dataclass(frozen=True)
class Jackknife(_Envelope):
    """Leave-one-out scores around the fit on all rows. It fails for unstable learners."""

    name = "jackknife"
    centred_on_all_rows = True
    is_general = True


@dataclass(frozen=True)
class Minmax(_Envelope):
    """The conservative jackknife: it contains the jackknife+ interval."""

    name = "minmax"

    def coverage(self, alpha: float, n_rows: int, weighted: bool) -> float:
        # With weights, only what it inherits from the JAW interval that it contains.
        return 1 - 2 * alpha if weighted else 1 - alpha

    def get_coverage(self, alpha: float, design: Design) -> float | None:
        return super().get_coverage(alpha, design) if design.blocks is None else 1 - 2 * alpha


@dataclass(frozen=True)
class JackknifePlus(Method):
    """Jackknife+. Over an in-context learner it is ICJ+, and with weights it is JAW."""

    name = "jackknife+"
    is_general = True

    def coverage(self, alpha: float, n_rows: int, weighted: bool) -> float:
        return 1 - 2 * alpha


@dataclass(frozen=True)
class CVPlus(Method):
    """Jackknife+ with one fit for each fold."""

    name = "cv+"
    is_general = True
    folds: int = 10

    @property
    def plan(self) -> Plan:
        return KFold(self.folds)

    def coverage(self, alpha: float, n_rows: int, weighted: bool) -> float | None:
        return self.get_coverage(alpha, Design(n_rows, np.ones(n_rows) if weighted else None))

    def get_coverage(self, alpha: float, design: Design) -> float | None:
        count = design.count_units()
        if self.folds >= count and design.strata is None:
            return 1 - 2 * alpha
        if design.weights is not None:
            return None
        miscoverage = marginal.blocks(count, min(self.folds, count), alpha).threshold
        if design.groups is None and design.strata is None and count % self.folds == 0:
            miscoverage = min(miscoverage, marginal.cv_plus(count, self.folds, alpha).threshold)
        return 1 - max(miscoverage, 2 * alpha)


@dataclass(frozen=True)
class JackknifePlusAB(Method):
    """Jackknife+-after-bootstrap: each row is predicted by the mean of the bags that lack it."""

    name = "jackknife+ab"
    is_general = True
    bags: int = 30
    size: int | None = None
    replace: bool = True

    @property
    def plan(self) -> Plan:
        return Bags(self.bags, self.size, self.replace)

    def coverage(self, alpha: float, n_rows: int, weighted: bool) -> float | None:
        return None if weighted else 1 - 2 * alpha


@dataclass(frozen=True)
class Full(Method):
    """Full conformal: exact for ridge and least squares, else on `grid` trial labels a query."""

    name = "full"
    is_general = True
    grid: int = 64

    @property
    def plan(self) -> Plan:
        check_integer("grid", self.grid, minimum=16, maximum=100_000)
        return AllRows()

    def ends(self, calibration: Calibration, query: Prediction, level: QuantileLevel) -> Floats:
        raise InputError(
            "Full conformal refits with trial labels, so stored predictions cannot give it. "
            'Use ConformalRegressor(learner, method="full").'
        )

    def coverage(self, alpha: float, n_rows: int, weighted: bool) -> float:
        return 1 - alpha


METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (Split, Jackknife, JackknifePlus, Minmax, CVPlus, JackknifePlusAB, Full)
}
"""The methods that fit the learner."""


def as_method(method: str | Method) -> Method:
    """A method object as it is, or the named method with its default options."""
    if isinstance(method, Method):
        return method
    classes = METHODS | {Prefit.name: Prefit}
    if not isinstance(method, str) or method not in classes:
        raise InputError(f"Unknown method {method!r}. Choose from: {', '.join(classes)}, auto.")
    return classes[method]()


def choose_method(capabilities: Capabilities, row_count: int, group_count: int | None) -> Method:
    """The method with the shortest intervals among those that the learner's limits allow."""
    max_rows = capabilities.max_rows or row_count
    if row_count <= max_rows:
        is_cheap = (group_count or 0) <= capabilities.max_leave_one_out_groups
        if is_cheap and row_count <= capabilities.max_leave_one_out_rows:
            return JackknifePlus()
        # Split would leave too few groups for calibration.
        has_few_groups = group_count is not None and group_count < 40
        if has_few_groups or row_count <= capabilities.max_cross_validation_rows:
            return CVPlus()
    return choose_split(capabilities, row_count, group_count)


def choose_split(capabilities: Capabilities, row_count: int, group_count: int | None) -> Split:
    # A fifth of a large table calibrates well, and leaves more rows to learn from.
    share = 0.2 if (group_count or row_count) > 2000 else 0.5
    # Groups of uneven sizes make the number of training rows random.
    max_rows = (capabilities.max_rows or np.inf) * (1 if group_count is None else 0.8)
    return Split(max(share, 1 - max_rows / row_count))
