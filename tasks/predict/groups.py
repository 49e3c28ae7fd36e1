"""Finding a column that labels groups of rows, where the new rows come from other groups."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from conformal.diagnostics import find_group_columns
from conformal.diagnostics.groups import MINIMUM_GROUP_COUNT
from conformal.validation import format_some
from tasks.evaluate.coverage import encode_groups
from tasks.predict.inputs import Training
from tasks.predict.model import TableModel
from tasks.predict.options import PredictOptions
from tasks.spreadsheets.dataset import read_labels
from tasks.spreadsheets.new_rows import NewRows


@dataclass(frozen=True)
class DetectedGroup:
    """A column whose values repeat in the training rows, and are mostly unseen in the new rows."""

    name: str
    obstacle: str | None = None
    """Why the column is not used as groups, and the remedy."""


def apply_detected_group(
    training: Training, new: NewRows, options: PredictOptions, learner: Any
) -> tuple[Training, DetectedGroup | None]:
    """Search every column of both files, and use the best one as groups if `options` allow it."""
    train = training.dataset
    names = [name for name in new.cells if name not in (train.target, train.by)]
    labels = pd.DataFrame({name: _get_labels(train.X, train.sheet.cells, name) for name in names})
    # Every value of a copied row repeats, which is no evidence of groups.
    if not names or (name := _find_group(labels[~training.is_copy], new)) is None:
        return training, None
    if option := options.find_group_conflict():
        return training, DetectedGroup(name, f"{option} cannot take groups. Drop {option}")
    groups = encode_groups(labels[name].astype(object))
    group_count, required = groups.nunique(), options.count_required_units()
    plan = options.choose_method(learner, len(groups), group_count).plan
    if (count := len(plan.draw(group_count, 0).calibration)) < required:
        obstacle = (
            f"calibration needs {required} groups and would have {count}. Add groups, raise --alpha"
        )
        return training, DetectedGroup(name, obstacle)
    train = replace(train, group=name, groups=groups)
    if name in train.X and train.X.shape[1] > 1 and not _is_measurement(train.X[name]):
        train = replace(train, X=train.X.drop(columns=name))
    return replace(training, dataset=train), DetectedGroup(name)


def find_unused_group(model: TableModel, new: NewRows) -> DetectedGroup | None:
    """A model that was fitted without groups holds only its features to search."""
    rows = model.reference_rows
    names = [name for name in rows if name in new.X and name != model.schema.by]
    if not names or (name := _find_group(rows[names], new)) is None:
        return None
    return DetectedGroup(name, "the model was fitted without groups. Fit again with --group")


def describe_possible_groups(training: Training) -> Iterator[str]:
    """The repeating columns that a saved model does not hold, and so cannot search."""
    train, names = training.dataset, []
    for name in train.sheet.cells.columns.difference(
        [*train.X, train.target, train.by], sort=False
    ):
        counts = (
            read_labels(train.sheet.cells[name])
            .loc[train.X.index[~training.is_copy]]
            .value_counts()
        )
        if len(counts) >= MINIMUM_GROUP_COUNT and counts[counts > 1].sum() >= len(train.y) / 2:
            names.append(name)
    if names:
        yield (
            f"The values of {format_some(names)} repeat. If they label related rows, and new rows "
            "will have other values, the guarantee needs --group."
        )


def _find_group(train_labels: pd.DataFrame, new: NewRows) -> str | None:
    new_labels = pd.DataFrame({name: _get_labels(new.X, new.cells, name) for name in train_labels})
    candidates = find_group_columns(train_labels, new_labels)
    return str(candidates[0]) if candidates else None


def _get_labels(X: pd.DataFrame, cells: pd.DataFrame, name: str) -> pd.Series:
    """A feature's parsed values, or the text of any other column."""
    return X[name] if name in X else read_labels(cells[name]).loc[X.index]


def _is_measurement(column: pd.Series) -> bool:
    """Numbers other than serial integers. They may describe the groups, so they stay a feature."""
    if column.dtype.kind != "f":
        return False
    values = column.dropna().unique()
    return bool((values % 1 != 0).any() or np.ptp(values) >= 2 * len(values))
