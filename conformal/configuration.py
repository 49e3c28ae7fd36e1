"""From the estimator's options to a method, a score and a learner."""

from collections.abc import Mapping
from typing import Any

from conformal.errors import InputError
from conformal.learner import Capabilities, Learner
from conformal.learners import as_learner
from conformal.learners.fit_params import is_per_row
from conformal.learners.inspection import get_capabilities, is_frozen, predicts_quantiles
from conformal.learners.prefit import PrefitLearner
from conformal.methods import Full, Method, Prefit, as_method, choose_method
from conformal.predictors import TrainingData
from conformal.scores import Absolute, Distribution, Normalized, Quantile, Score, as_score
from conformal.validation import check_positive


class Configuration:
    """Creating it refuses unknown options, before any row is read."""

    def __init__(self, regressor: Any, method: str | Method, score: str | Score) -> None:
        self.regressor = regressor
        self.method = None if _is_auto(method) else as_method(method)
        self.score = None if _is_auto(score) else as_score(score)
        if is_frozen(regressor):
            self.method = Prefit()
        self.is_prefit = isinstance(self.method, Prefit)
        self.capabilities = get_capabilities(regressor, is_fitted=self.is_prefit)

    def resolve(
        self,
        data: TrainingData,
        fit_params: Mapping[str, Any],
        n_jobs: int | None,
        memory_limit: float | None,
    ) -> tuple[Method, Score, Learner]:
        group_count = None if data.groups is None else int(data.groups.max()) + 1
        method = self.method or choose_method(self.capabilities, len(data.y), group_count)
        score = self.score or choose_score(self.regressor, self.capabilities, method)
        if memory_limit is not None:
            check_positive("memory_limit", memory_limit)
        if self.is_prefit:
            if fit_params:
                raise InputError(f"A prefit model is not fitted, so omit {list(fit_params)}.")
            return method, score, PrefitLearner.for_score(self.regressor, score)
        per_row = [name for name in fit_params if is_per_row(name, fit_params[name], len(data.y))]
        if per_row and isinstance(method, Full):
            raise InputError(
                f"Full conformal fits the new row too, and has no {per_row[0]} for it. "
                'Use method="jackknife+" or "split".'
            )
        options = {"n_jobs": n_jobs, "fit_params": fit_params, "memory_limit": memory_limit}
        # Full conformal fits when it predicts, and must not see a checkpoint that changed since.
        regressor = getattr(self.regressor, "create_snapshot", lambda: self.regressor)()
        return method, score, as_learner(regressor, score=score, **options)  # type: ignore[arg-type]


def choose_score(regressor: Any, capabilities: Capabilities, method: Method) -> Score:
    """The score for the learner's most informative output."""
    if "quantiles" in capabilities.outputs and method.is_general:
        # A regressor that needs one fit for each level fits the fewest for CQR.
        is_one_fit = hasattr(regressor, "fit_subsets") or predicts_quantiles(regressor)
        return Distribution() if is_one_fit else Quantile()
    return Normalized() if "scale" in capabilities.outputs else Absolute()


def _is_auto(option: Any) -> bool:
    return isinstance(option, str) and option == "auto"
