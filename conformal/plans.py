"""Resampling plans: rules for which rows each model is fitted on."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from conformal.arrays import Ints
from conformal.errors import InputError
from conformal.subsets import NEVER_HELD_OUT, Bagged, Folds, Subsets
from conformal.validation import check_fraction, check_integer

MAX_BAGS = 100_000


class Plan(Protocol):
    """A rule for subsets. It never looks at the data, and the same seed gives the same draw."""

    def draw(self, n_rows: int, seed: int) -> Subsets: ...


@dataclass(frozen=True)
class AllRows:
    """One model on every row, and no calibration."""

    def draw(self, n_rows: int, seed: int) -> Folds:
        return Folds(np.full(n_rows, NEVER_HELD_OUT), 1)


@dataclass(frozen=True)
class HoldOut:
    """One model on the first rows; the last `share` of them calibrate it."""

    share: float = 0.5

    def __post_init__(self) -> None:
        check_fraction("share", self.share)

    def draw(self, n_rows: int, seed: int) -> Folds:
        held = min(max(round(self.share * n_rows), 1), n_rows - 1)
        return Folds(np.where(np.arange(n_rows) < n_rows - held, NEVER_HELD_OUT, 0), 1)


@dataclass(frozen=True)
class HoldOutAll:
    """One model that is fitted already; every row calibrates it."""

    def draw(self, n_rows: int, seed: int) -> Folds:
        return Folds(np.zeros(n_rows, dtype=np.intp), 1)


@dataclass(frozen=True)
class LeaveOneOut:
    """Model i sees every row but i."""

    def draw(self, n_rows: int, seed: int) -> Folds:
        return Folds(np.arange(n_rows), n_rows)


@dataclass(frozen=True)
class KFold:
    """Consecutive folds whose sizes differ by at most one row."""

    folds: int = 10

    def __post_init__(self) -> None:
        check_integer("folds", self.folds, minimum=2)

    def draw(self, n_rows: int, seed: int) -> Folds:
        folds = min(self.folds, n_rows)
        sizes = n_rows // folds + (np.arange(folds) < n_rows % folds)
        return Folds(np.repeat(np.arange(folds), sizes), folds)


@dataclass(frozen=True)
class Bags:
    """About `bags` resamples of `size` rows each (all N by default).

    The count is binomial, as the jackknife+-after-bootstrap guarantee requires: it is the number
    of bags, among a fixed total drawn from N + 1 rows, that miss the test row. It can
    be zero.
    """

    bags: int = 30
    size: int | None = None
    replace: bool = True

    def __post_init__(self) -> None:
        check_integer("bags", self.bags, maximum=MAX_BAGS)
        if self.size is not None:
            check_integer("size", self.size, maximum=10_000_000)

    def get_exclusion_probability(self, n_rows: int) -> float:
        """The probability that a bag drawn from N + 1 rows lacks a given one."""
        size = self.size or n_rows
        return (1 - 1 / (n_rows + 1)) ** size if self.replace else 1 - size / (n_rows + 1)

    def draw(self, n_rows: int, seed: int) -> Bagged:
        size, misses = self.size or n_rows, self.get_exclusion_probability(n_rows)
        if not self.replace and size >= n_rows:
            raise InputError(
                f"Bags of {size} rows without replacement leave none of the {n_rows} rows out. "
                "Use a smaller size."
            )
        if misses < 1e-6:
            raise InputError(
                f"Bags of {size} rows would almost never leave out one of the {n_rows} rows. "
                "Use a smaller size."
            )
        rng = np.random.default_rng(seed)
        count = rng.binomial(round(self.bags / misses), misses)
        bags = [np.sort(rng.choice(n_rows, size, replace=self.replace)) for _ in range(count)]
        return Bagged(np.array(bags, dtype=np.intp).reshape(count, size), n_rows)


def draw_subsets(plan: Plan, row_count: int, seed: int, groups: Ints | None = None) -> Subsets:
    """With `groups` [N], coded from 0 to G - 1, the plan is drawn over groups and not rows."""
    if groups is None:
        return plan.draw(row_count, seed)
    return plan.draw(int(groups.max()) + 1, seed).expand_groups(groups)
