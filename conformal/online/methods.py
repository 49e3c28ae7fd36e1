"""Online methods: rules that set the next threshold from past scores and misses.

Write X for a horizon's *excess*: its misses minus alpha times its scored steps. Each method's
threshold rises with X. Once X reaches a limit L, no newly issued interval can miss, and at most
h intervals of horizon h are still unscored. So X <= L + h at all times, for any sequence. By the
same argument X is bounded below, because a low enough threshold gives an empty set.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from conformal.errors import InputError
from conformal.online.buffers import compute_rank
from conformal.validation import check_fraction, check_integer, check_positive

if TYPE_CHECKING:
    from conformal.online.tracker import ThresholdTracker


@dataclass(frozen=True, kw_only=True)
class OnlineMethod:
    """`window` is the number of recent scores that each horizon keeps."""

    name: ClassVar[str]
    window: int = 500

    def __post_init__(self) -> None:
        check_integer("window", self.window, 2)

    def compute_thresholds(self, tracker: "ThresholdTracker") -> list[float]:
        """[H]: the largest score that the next intervals cover."""
        raise NotImplementedError

    def compute_excess_limit(self, tracker: "ThresholdTracker") -> float | None:
        """An excess at which no interval issued so far could miss, or None with no theorem."""
        return None

    def describe_limit(self, tracker: "ThresholdTracker") -> str:
        """`compute_excess_limit` as a formula in the step count T."""
        return f"{math.ceil(self.compute_excess_limit(tracker) or 0)}"

    def describe_condition(self, tracker: "ThresholdTracker") -> str:
        return "for any sequence"


@dataclass(frozen=True, kw_only=True)
class ACI(OnlineMethod):
    """Adaptive conformal inference (Gibbs and Candes, 2021).

    The window's quantile at a level that moves by `step_size * (alpha - miss)` after each step.
    Intervals are infinite while that level is too small for the window.
    """

    name = "aci"
    step_size: float = 0.005

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("step_size", self.step_size)

    def compute_thresholds(self, tracker: "ThresholdTracker") -> list[float]:
        levels = [tracker.alpha - self.step_size * excess for excess in tracker.excess]
        return tracker.scores.compute_conformal_quantiles(levels)

    def compute_excess_limit(self, tracker: "ThresholdTracker") -> float:
        return tracker.alpha / self.step_size


@dataclass(frozen=True, kw_only=True)
class QuantileTracking(OnlineMethod):
    """Online gradient descent on the pinball loss (Angelopoulos, Candes and Tibshirani, 2023).

    The threshold starts at the warm-up scores' quantile, and moves by `step_size * (miss - alpha)`.
    `step_size` is in the units of the scores. Intervals are always finite.
    """

    name = "quantile-tracking"
    step_size: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("step_size", self.step_size)

    def compute_thresholds(self, tracker: "ThresholdTracker") -> list[float]:
        pairs = zip(tracker.initial_thresholds, tracker.excess, strict=True)
        return [initial + self.step_size * excess for initial, excess in pairs]

    def compute_excess_limit(self, tracker: "ThresholdTracker") -> float:
        distance = tracker.maximum_score - min(tracker.initial_thresholds)
        return max(distance, 0) / self.step_size

    def describe_condition(self, tracker: "ThresholdTracker") -> str:
        return f"while no score exceeds {tracker.maximum_score:.3g}, the largest so far"


@dataclass(frozen=True, kw_only=True)
class PID(OnlineMethod):
    """Conformal PID control (Angelopoulos, Candes and Tibshirani, 2023).

    At horizon h, with an excess X after T steps, the threshold is the sum of three terms: the
    window's quantile, which forecasts the score; quantile tracking, `step_size * X / h`; and a
    saturating integrator, `gain * tan(pi/2 * X / L)`, which is infinite beyond the limit
    L = `saturation * sqrt(h (T + 25))`. `step_size` and `gain` are in the units of the scores.
    """

    name = "pid"
    step_size: float = 0.05
    gain: float = 2.0
    saturation: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("step_size", "gain", "saturation"):
            check_positive(name, getattr(self, name))

    def compute_thresholds(self, tracker: "ThresholdTracker") -> list[float]:
        # Errors h steps ahead overlap, so the finite-sample correction of 1 rank is (h + 1) / 2.
        ranks = [
            min(compute_rank(tracker.alpha, count) + index // 2, count)
            for index, count in enumerate(tracker.scores.get_counts())
        ]
        thresholds = tracker.scores.select_ranks(ranks)
        for index, excess in enumerate(tracker.excess):
            fraction = excess / self._compute_limit(index + 1, tracker.step_count)
            if abs(fraction) >= 1:
                thresholds[index] = math.copysign(math.inf, fraction)
            else:
                integral = self.gain * math.tan(math.pi / 2 * fraction)
                thresholds[index] += self.step_size * excess / (index + 1) + integral
        return thresholds

    def compute_excess_limit(self, tracker: "ThresholdTracker") -> float:
        return self._compute_limit(len(tracker.excess), tracker.step_count)

    def describe_limit(self, tracker: "ThresholdTracker") -> str:
        factor = self.saturation * math.sqrt(len(tracker.excess))
        return f"{math.ceil(100 * factor) / 100:g} sqrt(T + 25)"

    def _compute_limit(self, horizon: int, step_count: int) -> float:
        return self.saturation * math.sqrt(horizon * (step_count + 25))


@dataclass(frozen=True, kw_only=True)
class EnbPI(OnlineMethod):
    """Ensemble batch prediction intervals (Xu and Xie, 2021): the window's quantile alone.

    A regressor is fitted once on each of `bag_count` block-bootstrap samples, and the window starts
    with its out-of-bag errors. Any other model starts it with its backtest errors.
    """

    name = "enbpi"
    bag_count: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("bag_count", self.bag_count, 5)

    def compute_thresholds(self, tracker: "ThresholdTracker") -> list[float]:
        return tracker.scores.compute_conformal_quantiles([tracker.alpha] * len(tracker.excess))

    def describe_condition(self, tracker: "ThresholdTracker") -> str:
        return "if the errors are stationary and their dependence decays"


ONLINE_METHODS: dict[str, type[OnlineMethod]] = {
    method.name: method for method in (PID, ACI, QuantileTracking, EnbPI)
}


def as_online_method(method: Any) -> OnlineMethod:
    if isinstance(method, OnlineMethod):
        return method
    if isinstance(method, str) and method in ONLINE_METHODS:
        return ONLINE_METHODS[method]()
    raise InputError(
        f"method must be one of {list(ONLINE_METHODS)} or an OnlineMethod; got {method!r}."
    )
