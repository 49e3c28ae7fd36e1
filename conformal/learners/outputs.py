"""The `Prediction` of one fitted scikit-learn regressor."""

from dataclasses import replace
from typing import Any

import numpy as np

from conformal.arrays import Floats, Table, copy_table
from conformal.distribution import get_quantile
from conformal.errors import InputError
from conformal.learners.trees import predict_model
from conformal.prediction import Prediction


def predict_column(model: Any, X: Table) -> Floats:
    return _to_column(predict_model(model, X), X.shape[0])


def predict_outputs(model: Any, X: Table, scaled: bool, levels: tuple[float, ...]) -> Prediction:
    """[Q]: quantiles at `levels` if there are any, and otherwise a scale if `scaled`."""
    # A step with copy=False would otherwise alter the rows for every later model.
    X, row_count = copy_table(X), X.shape[0]
    if levels:
        quantiles = np.reshape(model.predict(X, quantiles=list(levels)), (row_count, len(levels)))
        # Separately fitted quantiles can cross.
        prediction = Prediction(np.empty(0), None, np.sort(quantiles, axis=1), levels)
        return replace(prediction, mean=get_quantile(prediction, 0.5))
    if scaled:
        mean, scale = model.predict(X, return_std=True)
        return Prediction(_to_column(mean, row_count), _to_column(scale, row_count))
    return Prediction(predict_column(model, X))


def _to_column(values: Any, row_count: int) -> Floats:
    values = np.asarray(values)
    if values.size != row_count:
        raise InputError(
            f"The learner predicted shape {values.shape} for {row_count} rows, and one value a row "
            "is required. Wrap it so that predict returns only the target's column."
        )
    return values.reshape(row_count)  # type: ignore[no-any-return]
