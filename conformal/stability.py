"""Estimates of (m, n)-stability: how far a prediction moves when m rows are added or redrawn."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal.arrays import Floats, Ints, Table, take_rows
from conformal.errors import InputError
from conformal.inputs import InputAdapter, as_table
from conformal.learners import as_learner
from conformal.learners.inspection import get_capabilities
from conformal.plans import AllRows
from conformal.validation import check_finite_targets, check_integer

KINDS = ("out", "in", "swap")
# Moves at more rows than this would add little to what differs between trials.
PROBES = 200


@dataclass(frozen=True)
class Stability:
    moves: Floats
    """[trials, rows]: each absolute change of a prediction."""

    @property
    def psi(self) -> float:
        return float(self.moves.mean())

    @property
    def standard_error(self) -> float:
        """Over trials, for this table. It leaves out how the table differs from its population."""
        return float(self.moves.mean(axis=1).std(ddof=1) / np.sqrt(len(self.moves)))

    def nu(self, e: float) -> float:
        """The share of moves beyond e, as the bounds for inflated intervals take it."""
        return float((self.moves > e).mean())


def estimate_stability(
    learner: Any,
    X: Table,
    y: Floats,
    n: int,
    m: int = 1,
    kind: str = "out",
    *,
    trials: int = 30,
    seed: int = 0,
) -> Stability:
    """Compare fits on random subsets of the table, which must have more than n + m rows.

    "out": fits on n and on n + m rows, at rows that neither saw. "in": the same, at rows that both
    saw. "swap": two fits on n rows that differ in m places, at rows that neither saw.
    """
    for name, count, least in (("n", n, 1), ("m", m, 1), ("trials", trials, 2)):
        check_integer(name, count, least)
    if kind not in KINDS:
        raise InputError(f"Unknown kind {kind!r}. Choose from: {', '.join(KINDS)}.")
    X, y = as_table(X, minimum_rows=1), np.asarray(y, dtype=np.float64)
    if y.shape != X.shape[:1] or len(y) <= n + m or (kind == "swap" and m > n):
        raise InputError(
            f"n={n} and m={m} need more than {n + m} rows with one target each, and a swap needs "
            f"m <= n; got {X.shape[0]} rows and targets of shape {y.shape}."
        )
    check_finite_targets(y)
    X = InputAdapter(learner, get_capabilities(learner).inputs, X).convert(X)
    learner = as_learner(learner)

    def predict(seen: Ints, at: Ints) -> Floats:
        fit = learner.fit_subsets(take_rows(X, seen), y[seen], AllRows(), seed=seed)
        return np.ravel(fit.predict(take_rows(X, at)).validate(at).mean)

    rng, moves = np.random.default_rng(seed), []
    for _ in range(trials):
        order = rng.permutation(len(y))
        first, second = order[:n], order[: n + m]
        if kind == "swap":
            second = first.copy()
            second[rng.choice(n, m, replace=False)] = order[n : n + m]
        at = (first if kind == "in" else order[n + m :])[:PROBES]
        moves.append(np.abs(predict(first, at) - predict(second, at)))
    return Stability(np.array(moves))
