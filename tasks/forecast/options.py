"""The options of `icj forecast`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformal import ConformalForecaster
from tasks.spreadsheets.sheet import Dialect
lazy from icl.pretrained.chronos import Chronos2
lazy from tasks.benchmark.learners import LearnerSpec

SERIES_MODELS = ("linear", "chronos-2")


@dataclass(frozen=True)
class ForecastOptions:
    file: str
    target: str
    time: str | None
    by: str | None
    horizon: int
    season: int | None
    alphas: tuple[float, ...]
    bounds: tuple[float | None, float | None] | None
    learner: str
    out: Path | None
    plot: Path | None
    seed: int
    device: str
    dialect: Dialect

    def create_forecaster(self) -> ConformalForecaster:
        return ConformalForecaster(
            create_model(self.learner, {}, self.device),
            horizon=self.horizon,
            season=self.season,
            alpha=list(dict.fromkeys(self.alphas)),
            bounds=self.bounds,
            random_state=self.seed,
        )


def create_model(name: str, options: dict[str, Any], device: str) -> Any:
    """The `model` of a `ConformalForecaster`: one of `SERIES_MODELS`, or any learner's name."""
    if name == "linear":
        return None
    if name == "chronos-2":
        defaults: dict[str, Any] = {"device": device}
        return Chronos2(**defaults | options)
    spec = LearnerSpec(use=name, options=options)
    spec.checkpoint(other_names=SERIES_MODELS)
    return spec.build(device)
