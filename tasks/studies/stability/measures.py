"""Three measurements on one model: order, single rows, and coverage given the training set."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from conformal.arrays import Floats
from conformal.stability import estimate_stability
from conformal.subsets import Bagged
from tasks.benchmark.functions import create_exact_queries
from tasks.benchmark.learners import LearnerSpec
from tasks.benchmark.trials import Dataset, Trial
from tasks.engine.steps import Label, seed_for, step
lazy from icl.priors import make_prior

TEST_ROWS = 64
KINDS = {"replace one": "swap", "remove one": "out"}


@dataclass(frozen=True)
class Subject:
    """A model on the function class that it was trained on."""

    architecture: str
    source: str
    dim: int
    learner: LearnerSpec
    seed: int
    device: str

    @property
    def names(self) -> dict[str, str]:
        return {"dataset": f"{self.source}-{self.dim}d", "learner": self.architecture}

    def prior(self) -> Any:
        return make_prior(self.source, self.dim)

    def draw(self, rows: int, trial: int) -> tuple[Floats, Floats, Floats, float]:
        """X, y, the signal and the noise level of a new function. All architectures share it."""
        prior, seed = self.prior(), seed_for(self.seed, self.source, trial)
        rng = np.random.default_rng(seed)
        X = rng.standard_normal((rows, self.dim))
        signal = prior.instance(seed)(X)
        return X, signal + prior.noise * rng.standard_normal(rows), signal, prior.noise


@dataclass(frozen=True)
class Permutations:
    """The plan whose subsets are all the rows, in `count` random orders."""

    count: int

    def draw(self, n_rows: int, seed: int) -> Bagged:
        orders = np.tile(np.arange(n_rows), (self.count, 1))
        return Bagged(np.random.default_rng(seed).permuted(orders, axis=1), n_rows)


@step
def permute(name: Label, subject: Subject, sizes: list[int], count: int) -> pd.DataFrame:
    """The paper's Figure 3: each test row's standard deviation over orders of one context."""
    model, frames = subject.learner.build(subject.device), []
    X, y, _, _ = subject.draw(max(sizes) + TEST_ROWS, 0)
    for n in sizes:
        fits = model.fit_subsets(X[:n], y[:n], Permutations(count), seed=subject.seed)
        predictions = fits.predict(X[-TEST_ROWS:]).mean
        spread = predictions.std(axis=1, ddof=1)
        # Against the error, the spread is free of scale and says how much of it order causes.
        error = np.sqrt(np.square(predictions - y[-TEST_ROWS:, None]).mean())
        columns = {"spread": spread, "over error": spread / error}
        frames.append(pd.DataFrame({**subject.names, "rows": n, **columns}))
    return pd.concat(frames, ignore_index=True)


@step
def perturb(name: Label, subject: Subject, sizes: list[int], trials: int) -> pd.DataFrame:
    """The mean move of a prediction when one of n rows is replaced or removed."""
    model, rows = subject.learner.build(subject.device), []
    for trial in range(trials):
        for n in sizes:
            X, y, _, _ = subject.draw(n + 1 + TEST_ROWS, trial)
            for change, kind in KINDS.items():
                smaller = n - 1 if kind == "out" else n
                moved = estimate_stability(model, X, y, smaller, 1, kind, trials=2, seed=trial)
                rows.append({**subject.names, "change": change, "rows": n, "move": moved.psi})
    return pd.DataFrame(rows)


@dataclass(frozen=True)
class SubjectTrials(Dataset):
    """For coverage given each training set. The noise is integrated out exactly."""

    subject: Subject
    row_count: int

    def draw_trial(self, index: int) -> Trial:
        count = self.row_count
        X, y, signal, noise = self.subject.draw(count + TEST_ROWS, index)
        queries = create_exact_queries(X[count:], signal[count:], noise)
        return Trial(index, self.subject.seed, X[:count], y[:count], [queries])
