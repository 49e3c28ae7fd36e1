"""A labelled table, and its random splits as a data set."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal.arrays import Floats, Ints, take_rows
from tasks.benchmark.trials import Dataset, QuerySet, Trial
from tasks.engine.steps import seed_for
from tasks.engine.store import canonical
from tasks.files import json_digest


@dataclass(frozen=True)
class LabelledTable:
    name: str
    X: pd.DataFrame
    y: Floats
    groups: Ints | None = None
    """[N]: codes from 0."""
    strata: Ints | None = None
    """[N]: codes from 0."""
    bounds: tuple[float | None, float | None] | None = None

    @cached_property
    def digest(self) -> str:
        hashes = pd.util.hash_pandas_object(self.X).to_numpy()
        types = {str(name): repr(dtype) for name, dtype in self.X.dtypes.items()}
        parts = [list(types.items()), hashes, self.y, self.groups, self.strata, self.bounds]
        return json_digest(canonical(parts))

    def fingerprint(self) -> str:
        return self.digest

    def get_digests(self) -> dict[str, str]:
        return {self.name: self.digest}

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the table is a complete array of numbers, with nothing else declared."""
        is_plain = self.groups is None and self.strata is None and self.bounds is None
        has_numbers = self.X.select_dtypes(["number", "bool"]).shape == self.X.shape
        return is_plain and has_numbers and bool(self.X.notna().all(axis=None))

    def count_splittable_rows(self) -> int:
        """The fewest rows that a split can use: it may cut short its last training group."""
        return len(self.y) - (0 if self.groups is None else int(np.bincount(self.groups).max()) - 1)

    def draw_split(
        self, row_count: int, query_count: int, generator: np.random.Generator
    ) -> tuple[Ints, Ints]:
        """The positions of the training rows and of the test rows, which share no group."""
        order = generator.permutation(len(self.y))
        if self.groups is None:
            return order[:row_count], order[row_count : row_count + query_count]
        ranks = generator.permutation(self.groups.max() + 1)[self.groups]
        train = order[np.sort(ranks[order].argsort(kind="stable")[:row_count])]
        return train, order[ranks[order] > ranks[train].max()][:query_count]

    def get_strata(self, rows: pd.DataFrame) -> Ints:
        """The codes of some rows of `X`."""
        return np.asarray(pd.Series(self.strata, self.X.index).loc[rows.index], dtype=np.intp)


@dataclass(frozen=True)
class TableTrials(Dataset):
    table: LabelledTable
    row_count: int
    query_count: int
    """The maximum: a short table gives fewer."""
    split_seed: int
    seed_names: tuple[Any, ...]
    """With a trial's index, these determine its seed."""
    as_array: bool = False

    def draw_trial(self, index: int) -> Trial:
        table, generator = self.table, np.random.default_rng([self.split_seed, index])
        train, test = table.draw_split(self.row_count, self.query_count, generator)
        X = table.X.to_numpy(dtype=float) if self.as_array else table.X
        return Trial(
            index,
            seed_for(*self.seed_names, index),
            take_rows(X, train),
            table.y[train],
            [QuerySet(take_rows(X, test), table.y[test], {"regime": "in-sample"})],
            {"instance": 0},
            groups=None if table.groups is None else table.groups[train],
            by=None if table.strata is None else table.get_strata,
            bounds=table.bounds,
        )
