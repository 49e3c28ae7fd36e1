"""The capabilities of a regressor: those that it declares, or those of its scikit-learn API."""

import inspect
import math
from numbers import Real
from typing import Any

from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, QuantileRegressor, Ridge
from sklearn.pipeline import Pipeline

from conformal.errors import InputError
from conformal.learner import Capabilities
from conformal.prediction import Output

LINEAR_LEAVE_ONE_OUT_ROWS = 20_000
_COLUMN_OPTIONS = ("categorical_features", "monotonic_cst", "interaction_cst")


def check_regressor(regressor: Any, is_fitted: bool = False) -> None:
    """Refuse an object that is neither a regressor nor a learner."""
    # scikit-learn hides some methods until `fit`, so the class is inspected too.
    methods = ("fit", "predict", "fit_subsets")
    names = {
        name for name in methods if hasattr(regressor, name) or _defines(type(regressor), name)
    }
    required = {"predict"} if is_fitted else {"fit", "predict"}
    if isinstance(regressor, type) or not ("fit_subsets" in names or required <= names):
        raise InputError(
            f"The learner must be a scikit-learn regressor such as Ridge(), or have fit_subsets; "
            f"got {regressor!r}."
        )


def get_capabilities(regressor: Any, is_fitted: bool = False) -> Capabilities:
    check_regressor(regressor, is_fitted)
    if hasattr(regressor, "get_capabilities") and not is_fitted:
        return regressor.get_capabilities()  # type: ignore[no-any-return]
    if has_closed_form(regressor) and not is_fitted:
        return Capabilities(("mean",), "floats", None, *[LINEAR_LEAVE_ONE_OUT_ROWS] * 3)
    outputs: list[Output] = ["mean"]
    if predicts_scale(regressor):
        outputs.append("scale")
    step = get_final_step(regressor)
    settings = get_quantile_settings(step, 0.5)
    uses_quantile_loss = settings and getattr(step, "loss", "quantile") == "quantile"
    if predicts_quantiles(regressor) or (uses_quantile_loss and not is_fitted):
        outputs.append("quantiles")
    return Capabilities(tuple(outputs), "floats" if is_bare(regressor) and not is_fitted else "raw")


def has_closed_form(regressor: Any) -> bool:
    """Not for subclasses, constraints, or iterative solvers, which stop short of the optimum."""
    if type(regressor) not in (Ridge, LinearRegression) or regressor.positive:
        return False
    return type(regressor) is LinearRegression or (
        isinstance(regressor.alpha, Real)
        and 0 < float(regressor.alpha) < math.inf
        and regressor.solver in ("auto", "cholesky", "svd")
    )


def get_final_step(model: Any) -> Any:
    """The regressor inside any pipelines and frozen wrappers."""
    if isinstance(model, FrozenEstimator):
        return get_final_step(model.estimator)
    return get_final_step(model.steps[-1][1]) if isinstance(model, Pipeline) else model


def predicts_scale(model: Any) -> bool:
    """Whether `predict(X, return_std=True)` works."""
    step = get_final_step(model)
    is_declared = (
        not hasattr(step, "get_capabilities") or "scale" in step.get_capabilities().outputs
    )
    return is_declared and _predict_takes(step, "return_std")


def predicts_quantiles(model: Any) -> bool:
    """Whether `predict(X, quantiles=[...])` works, as for a quantile forest."""
    return _predict_takes(get_final_step(model), "quantiles")


def get_quantile_settings(model: Any, level: float) -> dict[str, Any]:
    """The parameters that make the final step fit this quantile; empty if none are known."""
    step = get_final_step(model)
    settings: dict[str, Any] = {}
    if isinstance(step, GradientBoostingRegressor):
        settings = {"loss": "quantile", "alpha": level}
    elif isinstance(step, HistGradientBoostingRegressor):
        settings = {"loss": "quantile", "quantile": level}
    elif isinstance(step, QuantileRegressor):
        settings = {"quantile": level}
    elif getattr(step, "objective", None) == "quantile":  # LightGBM
        settings = {"alpha": level}
    elif getattr(step, "objective", None) == "reg:quantileerror":  # XGBoost
        settings = {"quantile_alpha": level}
    return settings


def is_frozen(model: Any) -> bool:
    """Whether the final regressor ignores `fit`."""
    if isinstance(model, Pipeline):
        return is_frozen(model.steps[-1][1])
    return isinstance(model, FrozenEstimator)


def has_frozen_part(model: Any) -> bool:
    return any(isinstance(part, FrozenEstimator) for part in _get_parts(model))


def is_bare(model: Any) -> bool:
    """Whether this is one of scikit-learn's own models, with no step that may need a DataFrame."""
    return hasattr(model, "get_params") and all(
        type(part).__module__.startswith("sklearn.")
        and not isinstance(part, Pipeline | FrozenEstimator)
        and all(isinstance(getattr(part, name, None), str | None) for name in _COLUMN_OPTIONS)
        for part in _get_parts(model)
    )


def _get_parts(model: Any) -> list[Any]:
    """The model, and the estimators among its parameters at any depth."""
    # get_params is slow, and a model whose attributes are all scalars has no parts.
    attributes = getattr(model, "__dict__", {}).values()
    is_flat = all(isinstance(value, str | Real | None) for value in attributes)
    has_parameters = hasattr(model, "get_params") and not isinstance(model, type) and not is_flat
    values = model.get_params().values() if has_parameters else ()
    return [model, *(value for value in values if hasattr(value, "fit"))]


def _defines(cls: type, name: str) -> bool:
    return any(name in vars(base) for base in cls.__mro__)


def _predict_takes(model: Any, parameter: str) -> bool:
    return hasattr(model, "predict") and parameter in inspect.signature(model.predict).parameters
