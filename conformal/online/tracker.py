"""The state of an online method, for each horizon, and its long-run guarantee."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal.arrays import Floats
from conformal.errors import InputError
from conformal.guarantee import Claim, Guarantee
from conformal.online.buffers import DelayLine, SlidingWindow
from conformal.online.methods import as_online_method
from conformal.validation import check_fraction, check_integer


@dataclass(frozen=True)
class LongRunClaim(Claim):
    """`coverage` is the limit of the average over time, not a probability for one step."""

    step_count: int = 0
    max_excess_misses: float | None = None
    """After `step_count` steps, no horizon has more misses than this beyond alpha times its scored
    steps. None where the result is only asymptotic."""
    formula: str = ""
    condition: str = ""

    def format_sentence(self) -> str:
        nominal = f"{100 * (1 - self.alpha):.6g}%"
        if self.max_excess_misses is None:
            return (
                f"No finite-sample guarantee for {self.method}; its coverage approaches {nominal} "
                f"{self.condition}."
            )
        return (
            f"Covers at least {nominal} of steps in the long run, {self.condition}: over T "
            f"updates, each horizon misses at most {self.alpha:g} T + {self.formula} times. "
            "No single step is guaranteed."
        )


class ThresholdTracker:
    """Turns the scores of any forecaster into thresholds, with a state for each horizon.

    `thresholds[h - 1]` is the largest score that the interval h steps ahead covers. A negative
    threshold for non-negative scores means an empty set, which counts as a miss.

    Parameters
    ----------
    scores : [T, H] or [T] warm-up scores, oldest first, with NaN where there is none.
    method : "pid", "aci", "quantile-tracking", "enbpi" or an `OnlineMethod`.
    """

    def __init__(self, scores: Any, method: Any = "pid", alpha: float = 0.1) -> None:
        check_fraction("alpha", alpha)
        scores = np.asarray(scores, dtype=np.float64)
        scores = scores[:, None] if scores.ndim == 1 else scores
        if scores.ndim != 2 or np.isinf(scores).any():
            raise InputError("scores must be [steps, horizons], and hold finite values or NaN.")
        horizon = scores.shape[1]
        check_integer("The number of horizons", horizon)
        self.method, self.alpha = as_online_method(method), float(alpha)
        self.scores = SlidingWindow(horizon, self.method.window)
        for row in scores:
            self.scores.append(row)
        self.initial_thresholds = self.scores.compute_conformal_quantiles([alpha] * horizon)
        if np.isinf(self.initial_thresholds).any():
            raise InputError(
                f"alpha={alpha:g} needs {count_required_scores(alpha)} scores for each horizon; "
                f"got {min(self.scores.get_counts())} with window={self.method.window}. Add "
                "scores, or raise alpha or window."
            )
        self.maximum_score = float(np.nanmax(scores))
        self.excess = [0.0] * horizon
        self.step_count = 0
        self.issued = DelayLine(horizon)
        self._issue_thresholds()

    def update(self, scores: Any, window_scores: Floats | None = None) -> None:
        """Advance one step. scores[h - 1] is that of the forecast made h steps ago, or NaN.

        `window_scores`, if given, enter the window in their place. No bound depends on them.
        """
        scores = np.array(scores, dtype=np.float64, ndmin=1, copy=None)
        if scores.shape != (len(self.excess),):
            raise InputError(f"Expected {len(self.excess)} scores; got shape {scores.shape}.")
        for index, (score, threshold) in enumerate(
            zip(scores.tolist(), self.issued.get_due().tolist(), strict=True)
        ):
            # Both comparisons are false for a missing score, or a threshold that was never issued.
            if score > threshold:
                self.excess[index] += 1 - self.alpha
            elif score <= threshold:
                self.excess[index] -= self.alpha
            if score > self.maximum_score:
                self.maximum_score = score
        self.scores.append(scores if window_scores is None else window_scores)
        self.step_count += 1
        self._issue_thresholds()

    def get_guarantee(self, extra_miss_count: int = 0) -> Guarantee:
        """`extra_miss_count` bounds the misses of covered scores, which clipping can cause."""
        method, slack = self.method, len(self.excess) + extra_miss_count
        limit = method.compute_excess_limit(self)
        claim = LongRunClaim(
            method.name,
            self.alpha,
            coverage=None if limit is None else 1 - self.alpha,
            step_count=self.step_count,
            max_excess_misses=None if limit is None else limit + slack,
            formula=f"{method.describe_limit(self)} + {slack}",
            condition=method.describe_condition(self),
        )
        return Guarantee(claim)

    def _issue_thresholds(self) -> None:
        self.thresholds: Floats = np.array(self.method.compute_thresholds(self))
        self.issued.push(self.thresholds)


def count_required_scores(alpha: float) -> int:
    """The fewest scores whose conformal quantile is finite."""
    return max(int(np.ceil(1 / alpha - 1 - 1e-9)), 1)
