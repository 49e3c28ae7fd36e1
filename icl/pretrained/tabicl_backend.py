"""TabICL's preprocessing and network, as separate steps. Importing this module imports `tabicl`."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabicl import TabICLRegressor
from tabicl._sklearn.preprocessing import EnsembleGenerator
from torch import Tensor

from conformal.arrays import Floats
from icl.pretrained.backend import LEVELS, Member

_NETWORK_LOCK = threading.Lock()
"""The network holds the cache in an attribute during a forward pass."""


class TabICLBackend:
    max_rows = 10_000
    supports_batches = True

    def __init__(
        self, model: Path | str | None, device: torch.device, options: dict[str, Any]
    ) -> None:
        """`model` is a checkpoint file, a published file name, or None for the default."""
        source: dict[str, Any] = {} if model is None else {"checkpoint_version": model}
        if isinstance(model, Path):
            source = {"model_path": model, "allow_auto_download": False}
        regressor = TabICLRegressor(
            device=device, use_amp=False, use_fa3=False, **source, **options
        )
        # Only a fit loads the checkpoint, which it does with `weights_only=True`.
        regressor.fit(np.arange(3.0)[:, None], np.arange(3.0))
        if regressor.model_.max_classes:
            raise ValueError("it is a classification checkpoint")
        self.device, self.network = device, regressor.model_
        self.inference_config = regressor.inference_config_
        self.preprocessing_options = regressor.ensemble_generator_.get_params()

    def fit_context(self, X: Floats, y: Floats) -> "TabICLContext":
        return TabICLContext(EnsembleGenerator(**self.preprocessing_options), X, y, self.device)

    def encode_members(self, members: Sequence[Member]) -> Any:
        x, y = torch.stack([m.x for m in members]), torch.stack([m.y for m in members])
        with _NETWORK_LOCK:
            try:
                self.network.forward_with_cache(x, y, inference_config=self.inference_config)
                return self.network._cache
            finally:
                self.network.clear_cache()

    def decode_queries(self, cache: Any, members: Sequence[Member], queries: Tensor) -> Tensor:
        with _NETWORK_LOCK:
            try:
                outputs = self.network.predict_stats_with_cache(
                    X_test=queries,
                    cache=cache,
                    output_type=["mean", "quantiles"],
                    alphas=list(LEVELS),
                    inference_config=self.inference_config,
                )
            finally:
                self.network.clear_cache()
        return torch.cat([outputs["mean"][..., None], outputs["quantiles"]], dim=-1)


class TabICLContext:
    def __init__(self, generator: Any, X: Floats, y: Floats, device: torch.device) -> None:
        self.device, self.label_mean, self.label_scale = device, float(y.mean()), float(y.std())
        self.generator = generator.fit(X, (y - self.label_mean) / self.label_scale)
        for pipeline in generator.preprocessors_.values():
            if pipeline.normalizer_ is not None:
                pipeline.normalizer_ = RowwiseNormalizer(pipeline)
        self.members: Sequence[Member] = [
            Member(self._to_tensor(x), self._to_tensor(labels))
            for arrays in generator.transform(None, mode="train").values()
            for x, labels in zip(*arrays, strict=True)
        ]

    def transform_queries(self, X: Floats) -> list[Tensor]:
        by_method = self.generator.transform(X, mode="test")
        return [self._to_tensor(x) for (tables,) in by_method.values() for x in tables]

    def combine_outputs(self, X: Floats, outputs: Sequence[Tensor]) -> Floats:
        average = torch.stack(list(outputs)).double().mean(dim=0).cpu().numpy()
        return np.asarray(self.label_mean + self.label_scale * average)

    def _to_tensor(self, values: Floats) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)


class RowwiseNormalizer:
    """Clips only the rows whose transform overflows. TabICL would clip all the queries."""

    def __init__(self, pipeline: Any) -> None:
        self.normalizer, self.bounds = pipeline.normalizer_, (pipeline.X_min_, pipeline.X_max_)

    def transform(self, X: Floats) -> Floats:
        try:
            with np.errstate(over="ignore"):
                return np.asarray(self.normalizer.transform(X))
        except ValueError:
            if len(X) == 1:
                return np.asarray(self.normalizer.transform(np.clip(X, *self.bounds)))
            return np.concatenate([self.transform(half) for half in np.array_split(X, 2)])
