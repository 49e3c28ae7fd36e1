"""Chronos-2 as a model for `ConformalForecaster`. The package is imported on first use."""

import os
from functools import lru_cache
from importlib.util import find_spec
from numbers import Real
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator

from conformal.arrays import Floats
from conformal.errors import InputError
from conformal.prediction import Prediction
from conformal.validation import check_integer
from icl.devices import pick_device
from icl.torch_settings import use_default_settings

BATCH_SIZE = 16
SPREAD_RATIO = 3.2
"""The width of a normal distribution's central 80%, in mean absolute deviations."""


class Chronos2(BaseEstimator):
    """Amazon's pretrained forecaster, from the `chronos` extra. An update only extends its prompt.

    Parameters
    ----------
    model : a model name on the Hugging Face Hub, or a directory.
    context_length : the number of recent values in the prompt.
    backtest_length : the number of past origins from which `fit` forecasts, for calibration.
    linear_weight : the initial weight of the default linear model in an average with Chronos-2,
        below 1. It then follows their past errors. The linear model also supplies the calibration
        errors before the backtest. 0 uses Chronos-2 alone.
    device : "auto" (CUDA where there is one), "cpu", "cuda" or "cuda:N".
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = "amazon/chronos-2",
        context_length: int = 1024,
        backtest_length: int = 32,
        linear_weight: float = 0.5,
        device: str = "auto",
    ) -> None:
        self.model = model
        self.context_length = context_length
        self.backtest_length = backtest_length
        self.linear_weight = linear_weight
        self.device = device

    @use_default_settings()
    def predict_series(self, contexts: list[Floats], horizon: int) -> Prediction:
        """The median and a scale, each [len(contexts), horizon]. No context affects another."""
        self._validate_options()
        pipeline = _load_pipeline(os.fspath(self.model), self.device)
        # The network standardizes in float32, which would round away changes on a high level.
        observed = [context[~np.isnan(context)] for context in contexts]
        levels = np.array([[values.mean() if len(values) else np.nan] for values in observed])
        units = np.array([[values.std() if len(values) else 0.0] for values in observed])
        inputs = [
            torch.tensor((context - level) / (unit or 1.0), dtype=torch.float32)
            for context, (level,), (unit,) in zip(contexts, levels, units, strict=True)
        ]
        outputs, _ = pipeline.predict_quantiles(
            inputs, horizon, quantile_levels=[0.1, 0.5, 0.9], batch_size=BATCH_SIZE
        )
        lower, median, upper = torch.cat(outputs).double().cpu().numpy().transpose(2, 0, 1)
        return Prediction(levels + units * median, units * np.abs(upper - lower) / SPREAD_RATIO)

    def _validate_options(self) -> None:
        check_integer("context_length", self.context_length, 4)
        check_integer("backtest_length", self.backtest_length, 0)
        if not (isinstance(self.linear_weight, Real) and 0 <= float(self.linear_weight) < 1):
            raise InputError(
                f"linear_weight must be from 0 to below 1; got {self.linear_weight!r}."
            )


@lru_cache(maxsize=1)
def _load_pipeline(model: str, device: str) -> Any:
    if find_spec("chronos") is None:
        raise InputError("Chronos-2 needs the chronos extra: pip install 'icj[chronos]'.")
    from chronos import Chronos2Pipeline
    from chronos.chronos2 import Chronos2Model

    torch_device = pick_device(device)
    try:
        network = Chronos2Model.from_pretrained(model, dtype=torch.float32, use_safetensors=True)
    except Exception as error:
        # The Hub client and transformers report a failed download with many exception types.
        raise InputError(
            f"Cannot load the Chronos-2 model {model!r}: {type(error).__name__}: {error}"
        ) from error
    return Chronos2Pipeline(network.to(torch_device))
