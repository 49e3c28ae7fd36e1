"""The columns in which new rows clearly differ from the training rows."""

import math
from collections.abc import Hashable

import numpy as np

from conformal.arrays import Floats, Ints, Table
from conformal.diagnostics.tables import factorize_pair, read_frame_pair
from conformal.novelty import compute_exceedance_p_value, compute_unseen_p_value
from conformal.schema import Schema

FALSE_ALARM_RATE = 0.001
MINIMUM_DISTANCE = 0.2
"""A smaller Kolmogorov-Smirnov distance is not reported, however significant."""
MINIMUM_OUTSIDE_FRACTION = 0.1


def find_drifted_columns(X_train: Table, X_new: Table) -> list[Hashable]:
    """The names of the drifted columns, in table order; positions for arrays.

    A column has drifted if it fails a Kolmogorov-Smirnov test, or if at least a tenth of its new
    values lie far outside the training range or, significantly, in unseen categories. Columns that
    `Schema` drops, such as identifiers, are not tested.
    """
    train, new = read_frame_pair(X_train, X_new)
    schema = Schema.infer(train)
    level = FALSE_ALARM_RATE / max(len(schema.columns), 1)
    critical_distance = math.sqrt(math.log(2 / level) / 2 * (1 / len(train) + 1 / len(new)))
    columns = zip(
        schema.columns, schema.read(train).values.T, schema.read(new).values.T, strict=True
    )
    drifted = []
    for column, train_values, new_values in columns:
        if column.kind == "category":
            # Codes from the training rows alone would sort all unseen values last, which makes
            # a column of rare categories look drifted.
            train_values, new_values, _ = factorize_pair(train[column.name], new[column.name])
            is_outside = _has_unseen_categories(train_values, new_values, level)
        else:
            is_outside = _has_distant_values(train_values, new_values, level)
        distance = compute_ks_distance(train_values, new_values)
        if is_outside or distance > max(MINIMUM_DISTANCE, critical_distance):
            drifted.append(column.name)
    return drifted


def compute_ks_distance(first: Floats | Ints, second: Floats | Ints) -> float:
    """NaN sorts last, so a change in the fraction of missing values counts too."""
    points = np.concatenate([first, second])
    cdfs = [np.sort(side).searchsorted(points, "right") / len(side) for side in (first, second)]
    return float(np.abs(cdfs[0] - cdfs[1]).max())


def _has_distant_values(train: Floats, new: Floats, level: float) -> bool:
    """Whether enough values lie outside the training range by more than its length."""
    minimum, maximum = np.nanmin(train), np.nanmax(train)
    count = int(((new < 2 * minimum - maximum) | (new > 2 * maximum - minimum)).sum())
    # A constant column has no scale: a rare indicator's first 1 would count as distant.
    if minimum == maximum and compute_exceedance_p_value(count, len(new), len(train)) >= level:
        return False
    return count / len(new) >= MINIMUM_OUTSIDE_FRACTION


def _has_unseen_categories(train: Ints, new: Ints, level: float) -> bool:
    levels, level_counts = np.unique(train, return_counts=True)
    count = int(np.isin(new, levels, invert=True).sum())
    is_significant = compute_unseen_p_value(count, len(new), level_counts) < level
    return is_significant and count / len(new) >= MINIMUM_OUTSIDE_FRACTION
