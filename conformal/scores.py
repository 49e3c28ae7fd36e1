"""Nonconformity scores. The targets whose score is at most a threshold form an interval."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from conformal.arrays import Floats
from conformal.distribution import MINIMUM_SCALE, get_quantile, standardize, unstandardize
from conformal.errors import InputError
from conformal.prediction import Output, Prediction
from conformal.validation import check_levels

type Side = Literal["both", "lower", "upper"]


class Tail(NamedTuple):
    """A score, and the miscoverage at which it gives the endpoints on `side`."""

    score: "Score"
    alpha: float
    side: Side


class Score:
    """Subclass it with `compute` and `invert`. Both must work elementwise, with broadcasting."""

    name = "custom"
    output: Output = "mean"
    """What the score needs from a prediction. A scale can stand in for quantiles."""
    levels: tuple[float, ...] = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
    """The quantiles to fit, for a regressor that must be told them before fitting."""

    def compute(self, y: Floats, prediction: Prediction) -> Floats:
        """The score of each target."""
        raise NotImplementedError

    def invert(self, threshold: Floats, prediction: Prediction) -> tuple[Floats, Floats]:
        """The smallest and the largest target whose score is at most the finite `threshold`."""
        raise NotImplementedError

    def get_tails(self, alpha: float, side: Side) -> list[Tail]:
        """By default one side keeps that endpoint of the two-sided interval: conservative."""
        return [Tail(self, alpha, side)]

    def prepare(self, prediction: Prediction, names: Any = None) -> Prediction:
        """A validated prediction with only the outputs that this score needs."""
        if self.output == "mean":
            return Prediction(prediction.mean).validate(names)
        if self.output == "quantiles" and prediction.quantiles is not None:
            return replace(prediction, scale=None).validate(names)
        prediction = Prediction(prediction.mean, prediction.scale).validate(names)
        if prediction.scale is None:
            raise InputError(
                f"{self.name.capitalize()} scores need a scale, and these predictions have none. "
                'Use score="absolute", or a learner from as_learner(regressor, scaled=True).'
            )
        return Prediction(prediction.mean, np.maximum(prediction.scale, MINIMUM_SCALE))


@dataclass(frozen=True)
class _SidedScore(Score):
    """The larger of a lower and an upper score, each of which also serves alone."""

    side: Side = field(default="both", kw_only=True, repr=False)

    def get_tails(self, alpha: float, side: Side) -> list[Tail]:
        return [Tail(replace(self, side=side), alpha, side)]

    def _select_side(self, below: Floats, above: Floats) -> Floats:
        if self.side == "both":
            return np.maximum(below, above)
        return above if self.side == "upper" else below


@dataclass(frozen=True)
class BandScore(_SidedScore):
    """The signed distance outside a band, over a scale. Jackknife+ has a fast path for these."""

    def get_band(self, prediction: Prediction) -> tuple[Floats, Floats, Floats | None]:
        """The band's lower and upper edges, and the scale if there is one."""
        return prediction.mean, prediction.mean, prediction.scale

    def compute(self, y: Floats, prediction: Prediction) -> Floats:
        lower, upper, scale = self.get_band(prediction)
        distance = self._select_side(lower - y, y - upper)
        score = distance if scale is None else distance / scale
        # Rounding must not put a target outside the interval of its own score: ties would all miss.
        margin = score if scale is None else score * scale
        is_outside = self._select_side(lower - margin - y, y - (upper + margin)) > 0
        return np.where(is_outside, score + 1e-15 * np.abs(score), score)

    def invert(self, threshold: Floats, prediction: Prediction) -> tuple[Floats, Floats]:
        lower, upper, scale = self.get_band(prediction)
        margin = threshold if scale is None else threshold * scale
        return lower - margin, upper + margin

    def __init_subclass__(cls) -> None:
        if {"compute", "invert"} & vars(cls).keys():
            raise TypeError("Subclass Score to override compute or invert, or override get_band.")


@dataclass(frozen=True)
class Absolute(BandScore):
    """|y - mean|"""

    name = "absolute"


@dataclass(frozen=True)
class Normalized(BandScore):
    """|y - mean| / scale"""

    name = "normalized"
    output = "scale"


@dataclass(frozen=True)
class Signed(BandScore):
    """y - mean, calibrated separately on each side at alpha / 2, for skewed errors."""

    name = "signed"

    def get_tails(self, alpha: float, side: Side) -> list[Tail]:
        sides: list[Side] = ["lower", "upper"] if side == "both" else [side]
        return [Tail(replace(self, side=each), alpha / len(sides), each) for each in sides]


@dataclass(frozen=True)
class _QuantileScore(_SidedScore):
    output = "quantiles"

    def __post_init__(self) -> None:
        levels = check_levels(self.levels)
        if len(levels) < 2:
            raise InputError(f"levels must hold at least two values; got {self.levels!r}.")
        object.__setattr__(self, "levels", tuple(levels.tolist()))


@dataclass(frozen=True)
class Quantile(_QuantileScore, BandScore):
    """Conformalized quantile regression: max(lower quantile - y, y - upper quantile)."""

    name = "quantile"
    levels: tuple[float, ...] = (0.05, 0.5, 0.95)
    tail_probability: float = field(default=0.05, kw_only=True, repr=False)

    def get_tails(self, alpha: float, side: Side) -> list[Tail]:
        probability = alpha / 2 if side == "both" else alpha
        return [Tail(replace(self, side=side, tail_probability=probability), alpha, side)]

    def get_band(self, prediction: Prediction) -> tuple[Floats, Floats, None]:
        lower = get_quantile(prediction, self.tail_probability)
        return lower, get_quantile(prediction, 1 - self.tail_probability), None


@dataclass(frozen=True)
class Distribution(_QuantileScore):
    """|F(y) - 1/2| for the predicted distribution F, on the scale of normal scores."""

    name = "distribution"
    levels: tuple[float, ...] = Score.levels

    def compute(self, y: Floats, prediction: Prediction) -> Floats:
        # A target at a point mass gets the smallest threshold whose interval contains it.
        return self._select_side(
            -standardize(y, prediction, "right"), standardize(y, prediction, "left")
        )

    def invert(self, threshold: Floats, prediction: Prediction) -> tuple[Floats, Floats]:
        # The margin keeps a target whose score ties with the threshold inside, despite rounding.
        threshold = threshold + 1e-12 * (1 + np.abs(threshold))
        return unstandardize(-threshold, prediction), unstandardize(threshold, prediction)


SCORES: dict[str, type[Score]] = {
    score.name: score for score in (Absolute, Normalized, Signed, Quantile, Distribution)
}


def as_score(score: str | Score) -> Score:
    """A score object as it is, or the named score with its default options."""
    if isinstance(score, Score):
        return score
    if not isinstance(score, str) or score not in SCORES:
        raise InputError(f"Unknown score {score!r}. Choose from: {', '.join(SCORES)}.")
    return SCORES[score]()
