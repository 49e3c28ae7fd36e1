"""Other libraries' interval methods."""

import warnings
from typing import Any, Literal

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from conformal.arrays import Floats, Ints, chunks
from icl.options import require_known

type Pair = tuple[Floats, Floats]


class Mapie:
    """MAPIE's CV+ with `folds`, or its jackknife+ with `folds=0`, on absolute residuals."""

    def __init__(
        self, learner: Literal["forest", "ridge"] = "forest", folds: int = 10, random_state: int = 0
    ) -> None:
        # Imported here, so that a missing package is an error of this contender alone.
        from mapie.regression import CrossConformalRegressor

        learners = {
            "forest": RandomForestRegressor(random_state=random_state),
            "ridge": make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 3, 13))),
        }
        require_known(learner, learners, "learner")
        self.folds, self.learner, self.factory = folds, learners[learner], CrossConformalRegressor

    def fit(self, X: Floats, y: Floats, groups: Ints | None = None) -> None:
        splitter: Any = KFold(self.folds) if self.folds else LeaveOneOut()
        if groups is not None:
            splitter = GroupKFold(min(self.folds or len(y), len(np.unique(groups))))
        self.model = self.factory(self.learner, cv=splitter).fit_conformalize(X, y, groups)
        self.minimum_alpha = 1 / (len(y) - 1)

    def predict_interval(self, X: Floats, alpha: float) -> Pair:
        lower, upper = self._predict(X, np.array([alpha]))[..., 0].T
        return lower, upper

    def predict_quantiles(self, X: Floats, levels: Floats) -> Floats:
        alphas = (2 * levels[levels < 0.5]).clip(self.minimum_alpha, 1 - self.minimum_alpha)
        return np.sort(self._predict(X, alphas).reshape(len(X), -1))

    def _predict(self, X: Floats, alphas: Floats) -> Floats:
        """[Q, 2, A]. MAPIE takes its levels at construction; another would otherwise refit."""
        self.model._alphas = alphas.tolist()
        return np.asarray(self.model.predict_interval(X)[1])


class Crepes:
    """crepes' intervals around a forest, calibrated on its out-of-bag residuals."""

    def __init__(self, random_state: int = 0) -> None:
        from crepes import WrapRegressor

        self.forest = RandomForestRegressor(oob_score=True, random_state=random_state)
        self.regressor, self.system = WrapRegressor(self.forest), WrapRegressor(self.forest)

    def fit(self, X: Floats, y: Floats) -> None:
        self.regressor.fit(X, y)
        self.regressor.calibrate(X, y, oob=True)
        self.rows = X, y

    def predict_interval(self, X: Floats, alpha: float) -> Pair:
        lower, upper = self.regressor.predict_int(X, confidence=1 - alpha).T
        return lower, upper

    def predict_quantiles(self, X: Floats, levels: Floats) -> Floats:
        """From its conformal predictive system."""
        self.system.calibrate(*self.rows, oob=True, cps=True)
        percentiles = {"lower_percentiles": list(100 * levels[levels < 0.5])}
        percentiles["higher_percentiles"] = list(100 * levels[levels > 0.5])
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return np.asarray(self.system.predict_cps(X, **percentiles))


class QuantileForest:
    """Meinshausen's (2006) quantile regression forest. It is not calibrated."""

    def __init__(self, min_samples_leaf: int = 5, random_state: int = 0) -> None:
        self.forest = RandomForestRegressor(
            min_samples_leaf=min_samples_leaf, random_state=random_state
        )

    def fit(self, X: Floats, y: Floats) -> None:
        order = y.argsort()
        self.targets, self.leaves = y[order], self.forest.fit(X, y).apply(X[order])

    def predict_interval(self, X: Floats, alpha: float) -> Pair:
        lower, upper = self.predict_quantiles(X, np.array([alpha / 2, 1 - alpha / 2])).T
        return lower, upper

    def predict_quantiles(self, X: Floats, levels: Floats) -> Floats:
        leaves, parts = self.forest.apply(X), []
        for rows in chunks(len(X), self.leaves.size):
            is_shared = leaves[rows, None, :] == self.leaves  # [Q, N, trees]
            cdf = (is_shared / is_shared.sum(axis=1, keepdims=True)).mean(axis=2).cumsum(axis=1)
            parts.append(self.targets[(cdf[:, :, None] < levels - 1e-12).sum(axis=1)])
        return np.concatenate(parts)
