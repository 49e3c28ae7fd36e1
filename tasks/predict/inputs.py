"""The training table: which columns are features, and which rows are copies."""

from dataclasses import dataclass, replace

import numpy as np

from conformal.arrays import Bools
from conformal.duplicates import find_copies
from conformal.errors import InputError
from conformal.schema import Schema
from conformal.schema.columns import EMPTY_COLUMN
from tasks.predict.options import PredictOptions
from tasks.spreadsheets.dataset import Dataset, read_dataset
from tasks.spreadsheets.new_rows import TableSchema


@dataclass(frozen=True)
class Training:
    dataset: Dataset
    """Its `X` holds the features only."""
    dropped: dict[str, str]
    """The reason for each column that is left out without `--ignore`."""
    is_copy: Bools
    """[N]: the rows that the library leaves out unless it is given groups."""

    def create_schema(self) -> TableSchema:
        """New rows may lack a constant column, if any other column varies."""
        X = self.dataset.X
        constants = [name for name in X if X[name].nunique(dropna=False) == 1]
        optional = constants if len(constants) < X.shape[1] else []
        return TableSchema.from_dataset(self.dataset, optional=optional)


def read_training(options: PredictOptions) -> Training:
    train = read_dataset(
        options.train, options.target, options.ignore, options.dialect, options.group, options.by
    )
    if len(train.y) < (required := max(2, options.count_required_units())):
        level = f"alpha={min(options.alphas):g}"
        level += f" and delta={options.delta:g}" if options.delta else ""
        raise InputError(
            f"Too few rows: {train.sheet.path} has {len(train.y)} with a target, and at {level}, "
            f"{required} rows are needed. Add rows or raise --alpha."
        )
    dropped, is_copy = _inspect_rows(train)
    _check_features(train, dropped)
    X = train.X.drop(columns=list(dropped), errors="ignore")
    return Training(replace(train, X=X), dropped, is_copy)


def _inspect_rows(train: Dataset) -> tuple[dict[str, str], Bools]:
    """The columns that the library's schema leaves out, and the copied rows."""
    schema = Schema.infer(train.X)
    dropped, is_copy = schema.dropped, np.zeros(len(train.y), dtype=bool)
    if train.groups is None and (is_copy := find_copies(schema.read(train.X), train.y)).any():
        # Copies make unique text look like categories.
        dropped = Schema.infer(train.X[~is_copy]).dropped | dropped
    reasons = {str(name): reason for name, reason in dropped.items()}
    return reasons | dict.fromkeys(train.empty_columns, EMPTY_COLUMN), is_copy


def _check_features(train: Dataset, dropped: dict[str, str]) -> None:
    if all(name in dropped for name in train.X):
        reasons = "; ".join(f"{name!r} is {reason}" for name, reason in dropped.items())
        raise InputError(
            f"{train.sheet.path} has nothing to predict from: {reasons}. Add a column of numbers, "
            "dates or categories."
        )
