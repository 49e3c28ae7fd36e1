"""Likelihood ratios dQ/dP, estimated from unlabelled rows of the target population."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline

from conformal.arrays import Floats, Ints, Table, take_rows
from conformal.autologging import suspend_autologging
from conformal.duplicates import hash_rows
from conformal.encoding import Encoder, Encoding
from conformal.errors import InputError
from conformal.frames import to_pandas
from conformal.inputs import InputAdapter, as_table, stack_rows
from conformal.learners.inspection import is_bare
from conformal.learners.refit import clone_with_seed
from conformal.schema import Schema
from conformal.seeds import draw_seed
from conformal.shift_classifier import ShiftClassifier
from conformal.support import Support
from conformal.validation import check_integer

UNSUPPORTED_FACTOR = 1e30
"""A row outside the training support has this multiple of 1 / clip as its weight."""


@dataclass(frozen=True)
class EstimatedRatio:
    """A function from rows to dQ/dP. Intervals that use it say that they are approximate."""

    classifiers: list[Any]
    """Empty if no target row is supported. All supported rows then have weight 1."""
    features: InputAdapter
    encoding: Encoding | None
    held_out: pd.Series | None
    """For the rows that were fitted, by hash: the probability from models that did not see them."""
    prior_odds: float
    clip: float
    support: Support
    hashed_positions: list[int] | None = None
    """The columns that identify a row in `held_out`, if not all: a model keeps no identifiers."""

    def __call__(self, X: Table) -> Floats:
        return self.evaluate(X)[0]

    def evaluate(self, X: Table) -> tuple[Floats, pd.DataFrame]:
        """The weights, and the result of `find_unsupported`."""
        X = self.features.align(to_pandas(X))
        cells = self.support.find_unsupported(X)
        weights = np.full(len(X), UNSUPPORTED_FACTOR / self.clip)
        if len(supported := np.flatnonzero(~cells.to_numpy(dtype=bool).any(axis=1))):
            weights[supported] = self._compute_odds(take_rows(X, supported))
        return weights, cells

    def find_unsupported(self, X: Table) -> pd.DataFrame:
        """Booleans [Q, columns] under the index of X: the cells outside the training support.

        Only columns with such a cell are present. `.any(axis=1)` gives the unsupported rows.
        """
        return self.support.find_unsupported(self.features.align(to_pandas(X)))

    def _compute_odds(self, X: Table) -> Floats:
        if not self.classifiers:
            return np.ones(len(X))
        X = _convert(X, self.features, self.encoding)
        probability = np.full(len(X), np.nan)
        if self.held_out is not None:
            probability[:] = self.held_out.reindex(_hash_rows(X, self.hashed_positions))
        if len(new := np.flatnonzero(np.isnan(probability))):
            rows = take_rows(X, new)
            probability[new] = np.mean(
                [fit.predict_proba(rows)[:, 1] for fit in self.classifiers], 0
            )
        # Clipped as if both samples had one size: a large target sample is no sign of a shift.
        balanced = probability / (probability + (1 - probability) * self.prior_odds)
        balanced = balanced.clip(self.clip, 1 - self.clip)
        return np.asarray(balanced / (1 - balanced))


def estimate_likelihood_ratio(
    X_train: Table,
    X_target: Table,
    classifier: Any = None,
    *,
    folds: int = 5,
    clip: float = 0.01,
    check_support: bool = True,
    random_state: Any = 0,
) -> EstimatedRatio:
    """The odds of a classifier that tells target rows from training rows.

    The default is `ShiftClassifier` on the encoded columns. A flexible classifier remembers its
    own rows, and would see a shift where there is none. So each of them is weighed by a fit that
    left it out: one of `folds` fits, or with `oob_score=True` the bags of a single one. `folds=1`
    turns that off. Probabilities are kept within [clip, 1 - clip].

    With `check_support`, rows outside the training `Support` are left out of the fit, and get a
    weight that makes their intervals infinite.
    """
    check_integer("folds", folds)
    if not 0 < clip < 0.5:
        raise InputError(f"clip must lie strictly between 0 and 0.5; got {clip!r}.")
    seed = draw_seed(random_state)
    if classifier is None:
        classifier = make_pipeline(Encoder(), ShiftClassifier())
    if not hasattr(classifier, "predict_proba"):
        raise InputError(f"{classifier!r} gives no probabilities. Use one with predict_proba.")
    if issparse(X_train) or issparse(X_target):
        raise InputError("A ratio cannot be estimated from sparse tables. Pass X.toarray().")
    X_train = as_table(to_pandas(X_train), minimum_rows=1)
    features = InputAdapter(classifier, "floats" if is_bare(classifier) else "raw", X_train)
    encoding = None if features.schema is None else Encoding.fit(features.convert(X_train))
    X_target = features.align(as_table(to_pandas(X_target), minimum_rows=1))
    support = Support.fit(X_train, X_target) if check_support else Support()
    if not len(supported := support.find_supported_rows(X_target)):
        return EstimatedRatio([], features, encoding, None, 1.0, clip, support)
    both = [_convert(X, features, encoding) for X in (X_train, take_rows(X_target, supported))]
    sizes = len(X_train), len(supported)
    fits, probability = _cross_fit(
        classifier, stack_rows(both), np.repeat([0, 1], sizes), min(folds, *sizes), seed
    )
    held_out, positions = None, None if encoding else _find_used_positions(X_train)
    if probability is not None:
        hashes = np.concatenate([_hash_rows(X, positions) for X in both])
        held_out = pd.Series(probability).groupby(hashes).mean()
    prior_odds = sizes[1] / sizes[0]
    return EstimatedRatio(fits, features, encoding, held_out, prior_odds, clip, support, positions)


def _convert(X: Table, features: InputAdapter, encoding: Encoding | None) -> Table:
    X = features.convert(X)
    return X if encoding is None else encoding.transform(X)


@suspend_autologging()
def _cross_fit(
    classifier: Any, rows: Table, labels: Ints, folds: int, seed: int
) -> tuple[list[Any], Floats | None]:
    """The fitted classifiers, and each row's held-out probability of being a target row."""
    if folds == 1 or getattr(classifier, "oob_score", False):
        fitted = clone_with_seed(classifier, seed).fit(rows, labels)
        return [fitted], None if folds == 1 else fitted.oob_decision_function_[:, 1]
    fits, probability = [], np.empty(len(labels))
    for seen, unseen in StratifiedKFold(folds, shuffle=True, random_state=seed).split(rows, labels):
        fits.append(clone_with_seed(classifier, seed).fit(take_rows(rows, seen), labels[seen]))
        probability[unseen] = fits[-1].predict_proba(take_rows(rows, unseen))[:, 1]
    return fits, probability


def _find_used_positions(X: Table) -> list[int] | None:
    """None unless a model leaves out some, but not all, of the columns."""
    schema = Schema.infer(X)
    return [column.position for column in schema.columns] or None if schema.dropped else None


def _hash_rows(X: Table, positions: list[int] | None) -> Any:
    return hash_rows(X if positions is None else pd.DataFrame(X, copy=False).iloc[:, positions])
