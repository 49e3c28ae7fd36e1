"""MAPIE's EnbPI and ACI, one step ahead, behind the interface of `ConformalForecaster`."""

import warnings
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal, Self

import numpy as np
lazy from mapie.regression import TimeSeriesRegressor
lazy from mapie.subsample import BlockBootstrap
lazy from sklearn.linear_model import Ridge

from conformal.arrays import Floats
lazy from conformal.online.lags import choose_lags


@dataclass
class MapieForecaster:
    """Ridge on the standardized lags that `ConformalForecaster` gives to a regressor."""

    method: Literal["enbpi", "aci"]
    season: int = 1
    alpha: float = 0.1
    gamma: float = 0.01
    bag_count: int = 10

    def fit(self, y: Floats) -> Self:
        self.level, self.unit = float(y.mean()), float(y.std()) or 1.0
        values = (y - self.level) / self.unit
        self.lags = np.array(sorted(set(choose_lags(self.season, len(y)))))
        targets = np.arange(self.lags[-1], len(y))
        bags = BlockBootstrap(self.bag_count, n_blocks=10, overlapping=False, random_state=0)
        self.regressor = TimeSeriesRegressor(
            Ridge(1e-3), method=self.method, cv=bags, agg_function="mean"
        )
        with warnings.catch_warnings(action="ignore"):
            self.regressor.fit(values[targets[:, None] - self.lags], values[targets])
        self.recent = values[-self.lags[-1] :]
        return self

    def predict_interval(self) -> SimpleNamespace:
        with warnings.catch_warnings(action="ignore"):
            _, endpoints = self.regressor.predict(
                self.recent[None, -self.lags],
                ensemble=True,
                confidence_level=1 - self.alpha,
                allow_infinite_bounds=True,
            )
        lower, upper = self.level + self.unit * endpoints[0]
        return SimpleNamespace(lower=lower, upper=upper)

    def update(self, value: float) -> Self:
        X, y = self.recent[None, -self.lags], np.array([(value - self.level) / self.unit])
        with warnings.catch_warnings(action="ignore"):
            if self.method == "aci":
                self.regressor.adapt_conformal_inference(X, y, self.gamma, ensemble=True)
            self.regressor.update(X, y, ensemble=True)
        self.recent = np.concatenate([self.recent[1:], y])
        return self
