"""What a learner must do for the guarantees to hold. Each check raises `AssertionError`."""

from typing import Any

import numpy as np

from conformal.arrays import Floats
from conformal.learner import Learner, Prediction
from conformal.plans import Plan

TOLERANCE = 2e-5
"""Single precision. The changes made here move a model that sees them a thousand times as far."""


def _stack_outputs(prediction: Prediction) -> Floats:
    scales = [] if prediction.scale is None else [prediction.scale]
    quantiles: Any = (
        [] if prediction.quantiles is None else np.moveaxis(prediction.quantiles, -1, 0)
    )
    return np.stack([prediction.mean, *scales, *quantiles])


def _assert_close(actual: Floats, expected: Floats, message: str) -> None:
    if not np.allclose(actual, expected, TOLERANCE, TOLERANCE, equal_nan=True):
        raise AssertionError(f"{message}, by {np.nanmax(np.abs(actual - expected)):.2g}.")


def check_label_leak(learner: Learner, plan: Plan, X: Floats, y: Floats, queries: Floats) -> None:
    """A label moves neither its own held-out prediction nor any model that did not see it."""
    subsets, before = plan.draw(len(y), seed=1), learner.fit_subsets(X, y, plan, seed=1)
    held_out, predicted = _stack_outputs(before.held_out()), _stack_outputs(before.predict(queries))
    positions = np.flatnonzero(subsets.has_held_out_prediction)
    for position in positions[[0, len(positions) // 2, -1]]:
        row = subsets.calibration[position]
        after = learner.fit_subsets(X, y + 4 * (np.arange(len(y)) == row), plan, seed=1)
        excludes_row = [row not in subsets.seen(model) for model in range(subsets.n_models)]
        message = "A held-out label moved a prediction"
        _assert_close(_stack_outputs(after.held_out())[:, position], held_out[:, position], message)
        outputs = _stack_outputs(after.predict(queries))
        _assert_close(outputs[..., excludes_row], predicted[..., excludes_row], message)


def check_feature_leak(learner: Learner, plan: Plan, X: Floats, y: Floats, queries: Floats) -> None:
    """A model treats the row that it holds out as a query: its features change nothing else."""
    subsets = plan.draw(len(y), seed=1)
    row = subsets.calibration[subsets.has_held_out_prediction][0]
    excludes_row = [row not in subsets.seen(model) for model in range(subsets.n_models)]
    ensembles = (
        learner.fit_subsets(X + shift * (np.arange(len(y)) == row)[:, None], y, plan, seed=1)
        for shift in (0, 4)
    )
    before, after = (_stack_outputs(each.predict(queries))[..., excludes_row] for each in ensembles)
    _assert_close(after, before, "A held-out row's features moved another prediction")


def check_query_independence(
    learner: Learner, plan: Plan, X: Floats, y: Floats, queries: Floats
) -> None:
    """A query's prediction does not depend on the other queries."""
    ensemble = learner.fit_subsets(X, y, plan, seed=0)
    singly = np.concatenate([_stack_outputs(ensemble.predict(q[None])) for q in queries], axis=1)
    _assert_close(_stack_outputs(ensemble.predict(queries)), singly, "One query moved another")
