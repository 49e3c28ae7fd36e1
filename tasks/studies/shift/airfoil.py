"""Two published protocols on the airfoil table of Brooks, Pope and Marcolini (UCI, 1,503 rows)."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from conformal import estimate_likelihood_ratio
from conformal.arrays import Floats, Ints
from conformal.shift import EstimatedRatio
from tasks.benchmark.trials import Dataset, QuerySet, Trial
from tasks.studies.shift.tilts import KNOWN, UNWEIGHTED

SPLIT, JAW = "airfoil-split", "airfoil-jaw"
JAW_ROWS, JAW_STRENGTH = 200, 0.85


def tilt(X: Floats, strength: float = 1.0) -> Floats:
    """The true ratio, on rows whose first and fifth columns are already logarithms."""
    return np.exp(strength * (X[:, 4] - X[:, 0]))


def _resample(rows: Ints, weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    return rng.choice(rows, count, p=weights / weights.sum())


def _estimate(kind: str, train: Floats, shifted: Floats, seed: int) -> EstimatedRatio:
    """As the authors did: a forest's out-of-bag votes, or unpenalised logistic fitted values."""
    classifier, folds = RandomForestClassifier(oob_score=True), 2
    if kind == "logistic":
        classifier, folds = LogisticRegression(alpha=0, solver="newton-cholesky"), 1
    ratio = estimate_likelihood_ratio(
        train, shifted, classifier, folds=folds, check_support=False, random_state=seed
    )
    # They clip the classifier's own probabilities, not ones balanced for the sample sizes.
    return replace(ratio, prior_odds=1.0)


def _create_queries(
    X: Floats, y: Floats, strength: float, weighting: str, ratio: Any = None
) -> QuerySet:
    return QuerySet(
        X,
        y,
        {"strength": strength, "weighting": weighting},
        has_guarantee=weighting == KNOWN or not strength,
        options={"likelihood_ratio": ratio},
    )


@dataclass(frozen=True)
class SplitTrials(Dataset):
    """Tibshirani, Barber, Candès and Ramdas (2019). With true weights come the unweighted cases."""

    X: Floats
    y: Floats
    weighting: str
    seed: int

    def draw_trial(self, index: int) -> Trial:
        X, y, rng = self.X, self.y, np.random.default_rng([self.seed, index])
        train, test = np.split(rng.permutation(len(y)), [(len(y) + 1) // 2])
        shifted = _resample(test, tilt(X[test]), round(len(test) / 4), rng)
        create = partial(_create_queries, X[shifted], y[shifted], 1.0)
        if self.weighting == KNOWN:
            unshifted = _create_queries(X[test], y[test], 0.0, UNWEIGHTED)
            query_sets = [unshifted, create(UNWEIGHTED), create(KNOWN, tilt)]
        else:
            ratio = _estimate(self.weighting, X[train], X[shifted], index)
            query_sets = [create(self.weighting, ratio)]
        return Trial(index, 0, X[train], y[train], query_sets)


@dataclass(frozen=True)
class JawTrials(Dataset):
    """Prinster, Liu and Saria (2022): half as many shifted rows as there are rows to spare."""

    X: Floats
    y: Floats
    seed: int

    def draw_trial(self, index: int) -> Trial:
        X, y, rng = self.X, self.y, np.random.default_rng([self.seed, index])
        train, rest = np.split(rng.permutation(len(y)), [JAW_ROWS])
        ratio = partial(tilt, strength=JAW_STRENGTH)
        test = _resample(rest, ratio(X[rest]), len(rest) // 2, rng)
        create = partial(_create_queries, X[test], y[test], JAW_STRENGTH)
        estimated = _estimate("logistic", X[train], X[test], index)
        query_sets = [create(UNWEIGHTED), create(KNOWN, ratio), create("logistic", estimated)]
        return Trial(index, index, X[train], y[train], query_sets)
