"""From the user's rows to those that a predictor takes, both for fitting and for prediction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state

from conformal.arrays import Floats, Table, get_row_names, take_rows
from conformal.column_checks import ColumnChecks, warn_of_data
from conformal.configuration import Configuration
from conformal.design import Queries
from conformal.duplicates import CopiedRows, find_copies
from conformal.imputation import Imputation, Imputer
from conformal.inputs import InputAdapter, as_table, stack_rows
from conformal.labels import LabelColumn, Selector, Strata, read_groups, read_target
from conformal.learners.fit_params import is_per_row, select_rows
from conformal.predictors import Sets, TrainingData
from conformal.schema import Schema
from conformal.seeds import draw_seed
from conformal.training_rows import TrainingRows
from conformal.validation import check_same_order, format_some


@dataclass(frozen=True)
class NewRows:
    table: Table
    """The Q queries as the learner takes them, followed by the rows of the imputation."""
    queries: Queries
    labels: Any
    """[Q]: each query's stratum as the user calls it."""
    training_weights: Floats | None
    imputation: Imputation | None
    copied_targets: Floats | None
    """[2, Q]: the range of the targets of copied rows with the query's features, or NaN."""

    def expand_queries(self) -> Queries:
        """One entry for each row of `table`."""
        if self.imputation is None:
            return self.queries
        return self.queries[self.imputation.get_sources(len(self.queries))]

    def merge_sets(self, endpoints: Floats, pieces: list[Floats] | None) -> Sets:
        """The sets of the rows of `table` -> those of the queries."""
        own = endpoints[:, : len(self.queries)]
        if self.imputation is not None:
            endpoints = self.imputation.merge_endpoints(endpoints)
        if self.copied_targets is not None:
            lower, upper = self.copied_targets
            endpoints = np.stack([np.fmin(endpoints[0], lower), np.fmax(endpoints[1], upper)])
        if pieces is not None:
            pieces = pieces[: len(self.queries)]
            for row in np.flatnonzero((endpoints != own).any(axis=0)):
                pieces[row] = endpoints[None, :, row].copy()
        return endpoints, pieces


@dataclass(frozen=True)
class Preparation:
    training: TrainingRows
    checks: ColumnChecks
    imputer: Imputer | None
    copies: CopiedRows | None
    strata: Strata | None

    @classmethod
    def fit(
        cls,
        configuration: Configuration,
        X: Table,
        y: Any,
        groups: Any,
        fit_params: Mapping[str, Any],
        by: Selector | None,
        shuffle: bool,
        random_state: Any,
    ) -> tuple[Self, TrainingData, dict[str, Any]]:
        """Also returns the training data and `fit_params`, without copied rows and shuffled."""
        # Validation tables among the parameters would not match an encoded X.
        has_tables = any(hasattr(value, "columns") for value in fit_params.values())
        inputs = "raw" if has_tables else configuration.capabilities.inputs
        X = as_table(X, minimum_rows=2, any_shape=inputs == "raw")
        per_row = {k: v for k, v in fit_params.items() if is_per_row(k, v, X.shape[0])}
        check_same_order(**{"X": X, "y": y, "groups": groups, **per_row})
        y, names = read_target(y, X)
        groups = read_groups(groups, X, names)
        by, excluded = (by.name, (by.name,)) if isinstance(by, LabelColumn) else (by, ())
        strata, codes = (None, None) if by is None else Strata.fit(by, X)
        adapter = InputAdapter(configuration.regressor, inputs, X, excluded)
        table, order = adapter.convert(X), np.arange(len(y))
        copies = None
        # With groups, the user has said which rows belong together.
        if groups is None and (is_copy := find_copies(table, y)).any():
            warn_of_data(
                f"Left out {is_copy.sum():,} of {len(y):,} rows that copy an earlier row and its "
                f"target: row {format_some(names[is_copy])}. If they are independent "
                "observations, pass a distinct value of groups for each row."
            )
            order = order[~is_copy]
            if adapter.schema is not None:
                adapter.schema = _narrow_schema(adapter.schema, take_rows(X, order))
                table = adapter.convert(X)
            copies = CopiedRows.fit(take_rows(table, np.flatnonzero(is_copy)), y[is_copy])
        checks = ColumnChecks.fit(X, y, names, adapter.schema, table)
        seed = _draw_seed(random_state)
        if shuffle:
            # A stream of its own, so that the shuffle, the bags and the blocks are independent.
            generator = np.random.default_rng([seed, 0, 1])
            order = generator.permutation(order)
            groups = None if groups is None else generator.permutation(groups.max() + 1)[groups]
        groups, codes = (None if array is None else array[order] for array in (groups, codes))
        data = TrainingData(take_rows(table, order), y[order], names[order], groups, codes, seed)
        imputer = None if adapter.schema is None else Imputer.fit(data.X, groups)
        preparation = cls(
            TrainingRows.create(adapter, X, order, by), checks, imputer, copies, strata
        )
        if inputs != "raw":
            # The learner's table has no index, and a saved model must not hold one.
            series = {k: v for k, v in per_row.items() if isinstance(v, pd.Series)}
            fit_params = {**fit_params, **{k: v.reset_index(drop=True) for k, v in series.items()}}
        return preparation, data, select_rows(fit_params, order, len(y))

    def prepare(
        self,
        X: Table,
        likelihood_ratio: Callable[[Table], Any] | None = None,
        needs_strata: bool = True,
        impute: bool = True,
    ) -> NewRows:
        adapter, strata = self.training.adapter, self.strata if needs_strata else None
        # A column that the learner does not use is still required if it defines the strata.
        X = adapter.align(X, required=[strata.by] if strata else [])
        self.checks.check_target_copies(X)
        table, names, schema = adapter.convert(X), get_row_names(X), adapter.schema
        weights = query_weights = codes = labels = imputation = None
        if likelihood_ratio is not None:
            weights, query_weights, cells = self.training.compute_weights(likelihood_ratio, X)
            _warn_of_unsupported(cells)
        if strata is not None:
            codes, labels = strata.encode(X)
        targets = None if self.copies is None else self.copies.find_targets(table)
        self.checks.check_constants(schema, table, names)
        if impute and schema and self.imputer and (imputation := self.imputer.impute(table)):
            columns = [schema.columns[i].name for i in imputation.cells.any(0).nonzero()[0]]
            warn_of_data(
                "Widened for a missing value or a category that training seldom has: row "
                f"{format_some(names[imputation.rows])}, in {format_some(columns)}."
            )
            table = stack_rows([table, imputation.table])
        queries = Queries(names, query_weights, codes)
        return NewRows(table, queries, labels, weights, imputation, targets)


def _narrow_schema(schema: Schema, X: Table) -> Schema:
    """Copies make unique text look like categories, so the types are inferred again without."""
    inferred = Schema.infer(X)
    names = {column.name for column in schema.columns}
    columns = tuple(column for column in inferred.columns if column.name in names)
    return replace(inferred, columns=columns, dropped=inferred.dropped | schema.dropped)


def _draw_seed(random_state: Any) -> int:
    """As in scikit-learn, None draws from NumPy's global state, and an integer seeds a new one."""
    if isinstance(random_state, Integral):
        return _draw_first_seed(draw_seed(random_state))
    return draw_seed(check_random_state(None) if random_state is None else random_state)


@lru_cache
def _draw_first_seed(seed: int) -> int:
    """Cached, since creating a RandomState costs as much as a small ridge fit."""
    return draw_seed(np.random.RandomState(seed))


def _warn_of_unsupported(cells: Any) -> None:
    if cells is not None and len(cells.columns):
        warn_of_data(
            f"Row {format_some(cells.index[cells.any(axis=1)])} lies outside the training rows in "
            f"column {format_some(cells.columns)}, where no weighting gives a finite interval. Add "
            "training rows with such values, or drop the column."
        )
