"""Several quantiles from a regressor that fits one at a time."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Self

import numpy as np
from sklearn import config_context

from conformal.arrays import Floats, Table, copy_table
from conformal.learners.inspection import get_final_step, get_quantile_settings
from conformal.learners.outputs import predict_column


class WithQuantiles:
    """One copy of an unfitted regressor for each level."""

    def __init__(self, regressor: Any, levels: Sequence[float]) -> None:
        self.regressor, self.levels = regressor, levels

    def fit(self, X: Table, y: Floats, **params: Any) -> Self:
        self.models = {level: deepcopy(self.regressor) for level in self.levels}
        for level, model in self.models.items():
            step = get_final_step(model)
            step.set_params(**get_quantile_settings(step, level))
            # The first fit has checked the options, which for a small model is much of the cost.
            with config_context(skip_parameter_validation=level != self.levels[0] or None):
                model.fit(self._protect(X), y, **params)
        return self

    def predict(self, X: Table, quantiles: Sequence[float]) -> Floats:
        columns = [predict_column(self.models[level], self._protect(X)) for level in quantiles]
        return np.column_stack(columns)

    def _protect(self, X: Table) -> Table:
        """A step of a pipeline may change its input in place."""
        return X if get_final_step(self.regressor) is self.regressor else copy_table(X)
