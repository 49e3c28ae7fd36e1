"""The awkward i.i.d. tables on which coverage.py simulates intervals."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal.arrays import Floats, Table

type Generator = np.random.Generator


class Sample(NamedTuple):
    X: Table
    y: Floats
    groups: Any = None


def draw_sparse_indicators(rng: Generator, row_count: int) -> Sample:
    X = (rng.random((row_count, 300)) < 0.01).astype(float)
    return Sample(X, X @ np.cos(np.arange(300)) + 0.1 * rng.normal(size=row_count))


def create_category_sample(rng: Generator, codes: Any) -> Sample:
    """Each level has a fixed effect; the effects have a standard deviation of about 1."""
    X = pd.DataFrame({"x": rng.normal(size=len(codes)), "level": [f"level {c}" for c in codes]})
    return Sample(X, 1.4 * np.sin(codes**2) + 0.1 * rng.normal(size=len(codes)))


def draw_text_levels(rng: Generator, row_count: int) -> Sample:
    return create_category_sample(rng, rng.integers(20, size=row_count))


def draw_rare_categories(rng: Generator, row_count: int) -> Sample:
    probabilities = 1 / np.arange(1, 101)
    codes = rng.choice(100, row_count, p=probabilities / probabilities.sum())
    return create_category_sample(rng, codes)


def draw_linear(rng: Generator, row_count: int) -> Sample:
    X = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=list("abc"))
    return Sample(X, (2 * X["a"] - X["b"]).to_numpy() + rng.normal(size=row_count))


def draw_missing_values(rng: Generator, row_count: int) -> Sample:
    """Whether column `a` is missing depends on its value."""
    X, y, _ = draw_linear(rng, row_count)
    probabilities = np.column_stack([0.4 * (X["a"] > 0), *[np.full(row_count, 0.05)] * 2])
    return Sample(X.mask(rng.random(X.shape) < probabilities), y)


def draw_heavy_tails(rng: Generator, row_count: int) -> Sample:
    X = rng.standard_t(1.5, size=(row_count, 3))
    return Sample(X, X[:, 0] + rng.standard_cauchy(row_count))


def draw_counts(rng: Generator, row_count: int) -> Sample:
    X = rng.integers(4, size=(row_count, 2)).astype(float)
    return Sample(X, rng.poisson(0.5 + X[:, 0]).astype(float))


def draw_few_distinct_rows(rng: Generator, row_count: int) -> Sample:
    """Eight distinct rows, so that every score ties with many others."""
    X = rng.integers(2, size=(row_count, 2)).astype(float)
    return Sample(X, 0.1 + 0.7 * X[:, 0] * X[:, 1] + 0.3 * rng.integers(2, size=row_count))


def draw_zero_inflated(rng: Generator, row_count: int) -> Sample:
    X, y, _ = draw_linear(rng, row_count)
    return Sample(X, np.exp(y / 2) * (rng.random(row_count) < 0.25))


def draw_point_mass(rng: Generator, row_count: int) -> Sample:
    """30% of the rows are identical, and far from the regression line of the others."""
    X, y, _ = draw_linear(rng, row_count)
    is_identical = rng.random(row_count) < 0.3
    X.loc[is_identical] = 0.0
    return Sample(X, np.where(is_identical, 6.1, y))


def draw_several_point_masses(rng: Generator, row_count: int) -> Sample:
    """As `draw_point_mass`, but the identical rows take three distinct values."""
    X, y, _ = draw_linear(rng, row_count)
    is_identical, index = rng.random(row_count) < 0.3, rng.integers(3, size=row_count)
    X.loc[is_identical] = np.sin(np.outer(index + 1, [1, 2, 3]))[is_identical]
    return Sample(X, np.where(is_identical, np.array([8.1, -7.3, 9.7])[index], y))


def draw_constant_columns(rng: Generator, row_count: int) -> Sample:
    """Two columns are constant, and a third is constant in about a third of the samples."""
    X, y, _ = draw_linear(rng, row_count)
    flag = (rng.random(row_count) < 0.025).astype(float)
    return Sample(X.assign(one=1.0, site="north", flag=flag), y + 8 * flag)


def draw_dates(rng: Generator, row_count: int) -> Sample:
    days = rng.uniform(0, 900, row_count)
    times = pd.Timestamp("2022-01-01") + pd.to_timedelta(days, "D")
    X = pd.DataFrame({"time": times.where(rng.random(row_count) > 0.05)})
    return Sample(X, days / 300 + np.sin(days / 58) + 0.3 * rng.normal(size=row_count))


def draw_groups(rng: Generator, group_count: int, is_query: bool = False) -> Sample:
    """Groups of 1 to 8 rows. Small groups have larger effects. A query group gives one row."""
    sizes = rng.choice([1, 2, 8], group_count)
    groups = np.repeat(np.arange(group_count), 1 if is_query else sizes)
    effects, traits = rng.normal(size=group_count) * 3 / sizes, rng.normal(size=group_count)
    X = pd.DataFrame({"trait": traits[groups], "x": rng.normal(size=len(groups))})
    X["kind"] = rng.choice(["north", "south", "east"], group_count)[groups]
    y = effects[groups] + X["x"].to_numpy() + 0.1 * rng.normal(size=len(groups))
    return Sample(X, y, groups)


def draw_strata(rng: Generator, row_count: int, is_query: bool = False) -> Sample:
    """All queries come from the smaller stratum, whose noise is five times as large."""
    X, y, _ = draw_linear(rng, row_count)
    is_noisy = is_query | (rng.random(row_count) < 0.4)
    noise = 5 * is_noisy * rng.normal(size=row_count)
    return Sample(X.assign(site=np.where(is_noisy, "noisy", "quiet")), y + noise)


def draw_shifted(rng: Generator, row_count: int, is_query: bool = False) -> Sample:
    """The noise is larger where `x` is positive: 30% of training rows and 70% of queries."""
    X, y, _ = draw_text_levels(rng, row_count)
    is_positive = rng.random(row_count) < (0.7 if is_query else 0.3)
    X["x"] = X["x"].abs() * np.where(is_positive, 1, -1)
    return Sample(X, y + 3 * is_positive * rng.normal(size=row_count))


def compute_likelihood_ratio(X: Table) -> Floats:
    return np.where(X["x"] > 0, 0.7 / 0.3, 0.3 / 0.7)


@dataclass(frozen=True)
class TableSpec:
    draw: Callable[..., Sample]
    size: int
    """The number of training rows, or of groups."""
    query_options: dict[str, bool] = field(default_factory=dict)
    by: str | None = None
    likelihood_ratio: Callable[[Table], Floats] | None = None
    effective_fraction: float = 1
    """A low estimate of the calibration mass over the query's mass, divided by `size`."""


QUERY = {"is_query": True}
TABLES = {
    "sparse indicators": TableSpec(draw_sparse_indicators, 30),
    "text levels": TableSpec(draw_text_levels, 40),
    "rare categories": TableSpec(draw_rare_categories, 60),
    "missing values": TableSpec(draw_missing_values, 40),
    "heavy tails": TableSpec(draw_heavy_tails, 40),
    "counts": TableSpec(draw_counts, 60),
    "few distinct rows": TableSpec(draw_few_distinct_rows, 60),
    "zero-inflated": TableSpec(draw_zero_inflated, 40),
    "point mass": TableSpec(draw_point_mass, 50),
    "constant columns": TableSpec(draw_constant_columns, 40),
    "dates": TableSpec(draw_dates, 40),
    "groups": TableSpec(draw_groups, 30, QUERY),
    "strata": TableSpec(draw_strata, 100, QUERY, by="site", effective_fraction=0.3),
    "weights": TableSpec(
        draw_shifted, 100, QUERY, likelihood_ratio=compute_likelihood_ratio, effective_fraction=0.3
    ),
    "several point masses": TableSpec(draw_several_point_masses, 100),
}
