"""Simulated coverage over learners, methods, scores, sides and awkward i.i.d. tables.

python benchmarks/coverage.py [--cells 8] [--seed 0] [--table NAME] [--learner NAME]

A cell is one combination of these. A cell whose mean coverage is under MINIMUM_COVERAGE is
simulated again on more, independent trials, and fails if a one-sided t-test confirms the shortfall,
with Bonferroni's correction for the number of such cells. Coverage counts only finite intervals,
and a cell with many infinite ones fails too. The exit status is 1 if any cell fails.
"""

import argparse
import itertools
import sys
import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from coverage_tables import TABLES, Generator
from scipy import stats
from sklearn.base import clone
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from conformal import ConformalRegressor
from conformal.arrays import take_rows
from conformal.encoding import Encoder
from conformal.errors import DataWarning, InfiniteIntervalWarning
from conformal.intervals import find_infinite
from conformal.methods import CVPlus, JackknifePlusAB, Method
from conformal.scores import SCORES, Side

ALPHA = 0.1
MINIMUM_COVERAGE = 1 - ALPHA - 0.02
CONSERVATIVE_COVERAGE = 0.97
"""Cells above this are listed, but do not fail."""
MAXIMUM_INFINITE_FRACTION = 0.05
SIGNIFICANCE = 0.01
"""The probability that any cell with a true coverage of MINIMUM_COVERAGE fails."""
CONFIRMATION_FACTOR = 4
"""The trials of a second simulation, as a multiple of those of the first."""
QUERY_COUNT = 100
CELL_COST = 1000
"""The budget of a cell, in the units of `LearnerSpec.fit_cost`."""
MINIMUM_TRIALS, MAXIMUM_TRIALS = 10, 50


@cache
def create_tabular() -> Any:
    # Imported here, so that the other learners run without torch.
    from icl import InContextRegressor

    return InContextRegressor("tabular")


class LearnerSpec(NamedTuple):
    create: Callable[[], Any]
    fit_cost: float
    """Roughly the milliseconds of one fit and prediction. It only sets the number of trials."""
    has_closed_form: bool = False


LEARNERS = {
    "ridge": LearnerSpec(Ridge, 1, has_closed_form=True),
    "least squares": LearnerSpec(LinearRegression, 1, has_closed_form=True),
    "k-NN": LearnerSpec(lambda: KNeighborsRegressor(2), 1.5),
    "tree": LearnerSpec(DecisionTreeRegressor, 1),
    "forest": LearnerSpec(lambda: RandomForestRegressor(4), 6),
    "boosting": LearnerSpec(
        lambda: GradientBoostingRegressor(
            loss="quantile", alpha=0.5, n_estimators=4, learning_rate=0.5, max_depth=2
        ),
        6,
    ),
    "pipeline": LearnerSpec(lambda: make_pipeline(Encoder(), StandardScaler(), Ridge()), 6),
    "tabular": LearnerSpec(create_tabular, 20, has_closed_form=True),
}
METHODS: dict[str, str | Method] = {
    "split": "split",
    "prefit": "prefit",
    "jackknife+": "jackknife+",
    "minmax": "minmax",
    "cv+": CVPlus(5),
    "jackknife+ab": JackknifePlusAB(20),
    "full": "full",
}
SIDES: tuple[Side, ...] = ("both", "lower", "upper")


class Cell(NamedTuple):
    table: str
    learner: str
    method: str
    score: str = "absolute"
    side: Side = "both"

    def is_supported(self) -> bool:
        """Whether it has a theorem, and enough calibration rows for finite intervals."""
        table = TABLES[self.table]
        if self.method == "full":
            # Only these have an exact solver. Least squares fits any label of a rare indicator.
            is_exact = (self.learner, self.score, self.side) == ("ridge", "absolute", "both")
            return is_exact and self.table != "groups"
        if self.method == "prefit" and self.learner != "tabular" and self.needs_scale():
            return False
        if table.likelihood_ratio and self.method in ("cv+", "jackknife+ab"):
            return False
        count = table.size * table.effective_fraction * (0.5 if self.method == "split" else 1)
        tail_count = 2 if (self.score, self.side) == ("signed", "both") else 1
        return count + 1 >= tail_count / ALPHA

    def needs_scale(self) -> bool:
        return self.score not in ("absolute", "signed")

    def estimate_cost(self) -> float:
        """The cost of one trial, in the units of `LearnerSpec.fit_cost`."""
        learner, is_tabular = LEARNERS[self.learner], self.learner == "tabular"
        fit_count = {"cv+": 6, "jackknife+ab": 20, "full": 20}.get(self.method, 1)
        if self.method in ("jackknife+", "minmax"):
            is_refitted = self.table == "groups" and (is_tabular or self.needs_scale())
            fit_count = (
                3 if learner.has_closed_form and not is_refitted else TABLES[self.table].size
            )
        return 10 + learner.fit_cost * fit_count * (
            4 if self.needs_scale() and not is_tabular else 1
        )

    def get_trial_count(self) -> int:
        return int(np.clip(CELL_COST / self.estimate_cost(), MINIMUM_TRIALS, MAXIMUM_TRIALS))


def sample_cells(
    tables: Sequence[str], learners: Sequence[str], cell_count: int, seed: int
) -> list[Cell]:
    """For each table: the defaults of ridge and tabular, and `cell_count` random cells."""
    rng, cells = np.random.default_rng(seed), []
    for table in tables:
        defaults = [
            Cell(table, "ridge", "jackknife+"),
            Cell(table, "tabular", "jackknife+", "distribution"),
        ]
        cells += [cell for cell in defaults if cell.learner in learners]
        grid = itertools.starmap(Cell, itertools.product([table], learners, METHODS, SCORES, SIDES))
        options = [
            cell
            for cell in grid
            if cell.is_supported()
            and cell not in defaults
            and cell.estimate_cost() * MINIMUM_TRIALS <= 2 * CELL_COST
        ]
        # Methods are equally likely, however few of their cells are supported or affordable.
        weights = 1 / pd.Series(1, [c.method for c in options]).groupby(level=0).transform("size")
        size, probabilities = min(cell_count, len(options)), weights / weights.sum()
        cells += [options[i] for i in rng.choice(len(options), size, False, probabilities)]
    return cells


def run_trial(cell: Cell, rng: Generator) -> tuple[int, int, int]:
    """The numbers of intervals, of finite ones, and of finite ones that cover their target."""
    table, learner = TABLES[cell.table], LEARNERS[cell.learner].create()
    seed = int(rng.integers(2**31))
    if cell.method == "prefit":
        learner = clone(learner)
        if "random_state" in learner.get_params():
            learner.set_params(random_state=seed)
        if cell.learner not in ("tabular", "pipeline"):
            learner = make_pipeline(Encoder(), learner)
        learner.fit(*table.draw(rng, table.size)[:2])
    training, queries = (
        table.draw(rng, table.size),
        table.draw(rng, QUERY_COUNT, **table.query_options),
    )
    model = ConformalRegressor(
        learner, METHODS[cell.method], score=cell.score, by=table.by, random_state=seed, n_jobs=1
    )
    # Full conformal solves one problem for each query.
    rows = slice(QUERY_COUNT // 4 if cell.method == "full" else None)
    intervals = model.fit(*training).predict_interval(
        take_rows(queries.X, rows), ALPHA, side=cell.side, likelihood_ratio=table.likelihood_ratio
    )
    is_finite = ~find_infinite(intervals.lower, intervals.upper, cell.side)
    is_covered = (intervals.lower <= queries.y[rows]) & (queries.y[rows] <= intervals.upper)
    return len(intervals), int(is_finite.sum()), int((is_covered & is_finite).sum())


class Estimate(NamedTuple):
    trial_count: int
    coverage: float
    """Among finite intervals; NaN if there are none."""
    standard_error: float
    infinite_fraction: float

    def compute_p_value(self) -> float:
        """For the hypothesis that the true coverage is at least MINIMUM_COVERAGE."""
        statistic = (self.coverage - MINIMUM_COVERAGE) / max(self.standard_error, 1e-12)
        return float(stats.t.cdf(statistic, self.trial_count - 1))


def estimate_coverage(cell: Cell, trial_count: int, seed: int, stage: int = 0) -> Estimate:
    """Trials are the independent units: the queries of one trial share their training rows."""
    rng = np.random.default_rng([seed, stage, zlib.crc32(" ".join(cell).encode())])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        warnings.simplefilter("ignore", InfiniteIntervalWarning)
        total, finite, covered = np.transpose([run_trial(cell, rng) for _ in range(trial_count)])
    if not finite.any():
        return Estimate(trial_count, np.nan, np.nan, 1.0)
    coverage = covered.sum() / finite.sum()
    # The delta method's standard error of a ratio of sums.
    error = stats.sem(covered - coverage * finite) / finite.mean()
    return Estimate(trial_count, coverage, error, 1 - finite.sum() / total.sum())


def evaluate_cells(
    cells: Sequence[Cell], seed: int, trial_count: int | None = None
) -> pd.DataFrame:
    """One row for each cell, with its first estimate, any second coverage, and a `status`."""
    estimates = [estimate_coverage(c, trial_count or c.get_trial_count(), seed) for c in cells]
    results = pd.concat([pd.DataFrame(cells), pd.DataFrame(estimates)], axis=1)
    results = results.assign(second_coverage=np.nan, status="ok")
    results.loc[results["coverage"] > CONSERVATIVE_COVERAGE, "status"] = "conservative"
    results.loc[results["infinite_fraction"] > MAXIMUM_INFINITE_FRACTION, "status"] = "infinite"
    suspects = np.flatnonzero(results["coverage"] < MINIMUM_COVERAGE)
    for index in suspects:
        count = CONFIRMATION_FACTOR * estimates[index].trial_count
        second = estimate_coverage(cells[index], count, seed, stage=1)
        results.loc[index, "second_coverage"] = second.coverage
        if second.compute_p_value() < SIGNIFICANCE / len(suspects):
            results.loc[index, "status"] = "undercovers"
    return results


def select_failures(results: pd.DataFrame) -> pd.DataFrame:
    return results[results["status"].isin(["undercovers", "infinite"])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=8, help="random cells for each table")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--table", action="append", choices=TABLES)
    parser.add_argument("--learner", action="append", choices=LEARNERS)
    options = parser.parse_args()
    tables, learners = options.table or list(TABLES), options.learner or list(LEARNERS)
    results = evaluate_cells(
        sample_cells(tables, learners, options.cells, options.seed), options.seed
    )
    summaries = [
        results.groupby(name)["coverage"].agg(["size", "min", "mean", "max"]).reset_index()
        for name in Cell._fields
    ]
    for frame in (results, *summaries):
        print(frame.to_string(index=False, float_format="{:.3f}".format, na_rep=""), end="\n\n")
    print(results["status"].value_counts().to_string(header=False))
    return int(len(select_failures(results)) > 0)


if __name__ == "__main__":
    sys.exit(main())
