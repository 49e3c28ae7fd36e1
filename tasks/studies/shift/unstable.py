"""The unstable case of Barber, Candès, Ramdas and Tibshirani (2021): least squares at d = n."""

from dataclasses import dataclass

import numpy as np

from tasks.benchmark.trials import Dataset, QuerySet, Trial

SIGNAL = 10.0
"""The squared norm of the coefficients, beside unit noise."""


@dataclass(frozen=True)
class GaussianTrials(Dataset):
    dim: int
    row_count: int
    query_count: int
    seed: int

    def draw_trial(self, index: int) -> Trial:
        rng, count = np.random.default_rng([self.seed, self.dim, index]), self.row_count
        X, beta = rng.normal(size=(count + self.query_count, self.dim)), rng.normal(size=self.dim)
        y = X @ beta * np.sqrt(SIGNAL / (beta @ beta)) + rng.normal(size=len(X))
        return Trial(index, index, X[:count], y[:count], [QuerySet(X[count:], y[count:])])
