"""The spec of the forecasting benchmark."""

from collections.abc import Iterable
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, field_validator

from conformal.errors import InputError
from icl.options import require_known
from tasks.benchmark.learners import LearnerSpec
from tasks.benchmark.sources import TableColumns
from tasks.engine.code_digest import code_digest
from tasks.engine.spec import Alpha, Count, Settings, Spec, prefix_errors
from tasks.engine.steps import seed_for
from tasks.studies.forecast.peers import MapieForecaster
from tasks.studies.forecast.series import GENERATED_SEASONS, SUITES, RollingOrigin, generate_series
lazy from conformal import ConformalForecaster
lazy from conformal.online.seasons import detect_season
lazy from tasks.forecast.options import create_model

MIN_VALUE_COUNT = 60
MODEL_MODULES = {
    "linear": "conformal.online.forecaster",
    "chronos-2": "icl.pretrained.chronos",
    "mapie": "tasks.studies.forecast.peers",
}


class SeriesSpec(Settings):
    source: str = Field(description="A generator's name, or any source of a table, in time order.")
    target: str | int | None = Field(None, description="By default the last column.")
    season: PositiveInt | None = Field(None, description="By default it is detected.")

    def load_dataset(self, history_count: int, step_count: int, seed: int) -> RollingOrigin:
        count = history_count + step_count
        if self.source in GENERATED_SEASONS:
            values = generate_series(self.source, count, seed_for(seed, self.source))
        else:
            values = TableColumns(target=self.target).load_table(self.source).y[-count:]
        if len(values) < MIN_VALUE_COUNT:
            raise InputError(f"The series has {len(values)} values; {MIN_VALUE_COUNT} are needed.")
        step_count = max(min(step_count, len(values) // 2), len(values) - history_count)
        season = self.season or GENERATED_SEASONS.get(self.source)
        return RollingOrigin(
            values, season or detect_season(values[:-step_count]), step_count, seed
        )


class ForecasterSpec(LearnerSpec):
    """`use` may also be "linear", "chronos-2", or "mapie" for its ridge regression on lags."""

    use: str = "linear"
    method: Literal["pid", "aci", "quantile-tracking", "enbpi"] = "pid"

    @property
    def is_peer(self) -> bool:
        return self.use == "mapie"

    def checkpoint(self, other_names: Iterable[str] = ()) -> Path | None:
        return None if self.use in MODEL_MODULES else super().checkpoint(MODEL_MODULES)

    def create_forecaster(
        self, dataset: RollingOrigin, horizon: int, alpha: float, device: str
    ) -> Any:
        if self.is_peer:
            if self.method not in ("enbpi", "aci"):
                raise InputError(f"MAPIE has the methods enbpi and aci; got {self.method!r}.")
            return MapieForecaster(self.method, dataset.season, alpha, **self.options)
        return ConformalForecaster(
            create_model(self.use, self.options, device),
            self.method,
            horizon=horizon,
            season=dataset.season,
            alpha=alpha,
            random_state=dataset.seed,
        )

    def fingerprint(self) -> Any:
        code = (
            code_digest([MODEL_MODULES[self.use]])
            if self.use in MODEL_MODULES
            else super().fingerprint()
        )
        return [self.use, self.options, self.method, code]


class ForecastSpec(Spec):
    suites: list[str] = Field(["generated"], description="Named lists of series.")
    datasets: dict[str, SeriesSpec] = Field({}, description="More series, by name.")
    contenders: dict[str, ForecasterSpec] = Field({"default": ForecasterSpec()}, min_length=1)
    alpha: Alpha = 0.1
    horizon: Annotated[int, Field(ge=1, le=1000)] = Field(1, description="The step to score.")
    rows: Annotated[int, Field(ge=30)] = Field(3000, description="The most values of history.")
    steps: Count = Field(1000, description="The most origins; at most half of a short series.")

    @field_validator("suites")
    @classmethod
    def _check_suites(cls, names: list[str]) -> list[str]:
        for name in names:
            require_known(name, SUITES, "suite")
        return names

    @cached_property
    def series(self) -> dict[str, RollingOrigin]:
        specs = {
            name: SeriesSpec.parse(table)
            for suite in self.suites
            for name, table in SUITES[suite].items()
        }
        datasets = {}
        for name, spec in (specs | self.datasets).items():
            with prefix_errors(f"datasets.{name}"):
                datasets[name] = spec.load_dataset(self.rows, self.steps, self.seed)
        return datasets

    def find_omissions(self) -> dict[str, str]:
        """Why each contender that cannot run here is left out."""
        reason = "MAPIE forecasts one step ahead" if self.horizon > 1 else ""
        reason = reason if find_spec("mapie") else "it needs the peers extra"
        return {name: reason for name, each in self.contenders.items() if each.is_peer and reason}

    def check(self) -> None:
        if not self.series:
            raise InputError("There is no series. Set suites, or add a table under datasets.")
        shortest = min(self.series.values(), key=lambda dataset: dataset.step_count)
        if shortest.step_count < self.horizon:
            raise InputError(
                f"horizon={self.horizon} exceeds the {shortest.step_count} steps of a series. "
                "Lower horizon, or raise steps."
            )
        for name, contender in self.contenders.items():
            with prefix_errors(f"contenders.{name}"):
                try:
                    contender.create_forecaster(shortest, self.horizon, self.alpha, self.device)
                except TypeError as error:
                    raise InputError(f"Invalid options: {error}") from error
