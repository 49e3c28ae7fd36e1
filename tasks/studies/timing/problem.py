"""What is timed: a problem's size, its data, and what a contender hands back."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field, PositiveInt

from conformal.arrays import Floats
from tasks.benchmark.trials import QuerySet, Trial
from tasks.engine.spec import Alpha, Settings
from tasks.engine.steps import seed_for
lazy from icl.priors import make_prior


class Problem(Settings):
    rows: int = Field(default=100, ge=10, le=100_000)
    queries: PositiveInt = Field(default=50, le=1_000_000)
    dim: PositiveInt = Field(default=1, le=1000)
    size: Literal["small", "standard"] = Field(default="small", description="GPT-2's.")
    alpha: Alpha = 0.1

    def draw(self, seed: int, repeat: int) -> Trial:
        """A linear data set. Every contender gets the same one for the same repeat."""
        prior, seed = make_prior("linear", self.dim), seed_for(seed, repeat)
        rng = np.random.default_rng(seed)
        X = rng.standard_normal((self.rows + self.queries, self.dim))
        y = prior.instance(seed)(X) + prior.noise * rng.standard_normal(len(X))
        queries = QuerySet(X[self.rows :], y[self.rows :])
        return Trial(repeat, 0, X[: self.rows], y[: self.rows], [queries])


class Solution(NamedTuple):
    endpoints: Floats | None
    """[2, Q]; None from a point prediction, or from a job that was only partly done."""
    completed_fraction: float = 1.0
    """The fraction of the job that was done; above 1 if it was done several times in a batch."""


Solver = Callable[[Trial], Solution]
