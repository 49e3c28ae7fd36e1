"""Learners made from scikit-learn regressors."""

from collections.abc import Mapping
from typing import Any

from conformal.errors import InputError
from conformal.learner import Learner
from conformal.learners.inspection import (
    check_regressor,
    get_capabilities,
    has_closed_form,
    is_frozen,
)
from conformal.learners.linear import Linear
from conformal.learners.refit import MEMORY_LIMIT, Refit
from conformal.learners.scaled_linear import ScaledLinear
from conformal.scores import Score, as_score


def as_learner(
    regressor: Any,
    *,
    scaled: bool = False,
    score: str | Score | None = None,
    n_jobs: int | None = None,
    fit_params: Mapping[str, Any] | None = None,
    memory_limit: float | None = MEMORY_LIMIT,
) -> Learner:
    """The fastest exact learner whose predictions suit `score`, or carry a scale if `scaled`."""
    if is_frozen(regressor):
        raise InputError(
            'A frozen model cannot be fitted on subsets. Use ConformalRegressor(model, "prefit").'
        )
    score = as_score(score or ("normalized" if scaled else "absolute"))
    check_regressor(regressor)
    if hasattr(regressor, "fit_subsets"):
        outputs = get_capabilities(regressor).outputs
        is_declared = score.output in outputs or (
            score.output == "quantiles" and "scale" in outputs
        )
        if fit_params:
            name = type(regressor).__name__
            raise InputError(f"{name} takes no fit parameters; got {list(fit_params)}. Omit them.")
        # A learner with no `fit` cannot be refitted. The score reports an output that it lacks.
        if is_declared or not hasattr(regressor, "fit"):
            return regressor  # type: ignore[no-any-return]
    needs_scale = score.output != "mean"
    if has_closed_form(regressor) and not fit_params:
        return (ScaledLinear if needs_scale else Linear)(regressor, n_jobs)
    levels = score.levels if score.output == "quantiles" else ()
    return Refit(regressor, n_jobs, needs_scale, levels, fit_params or {}, memory_limit)
