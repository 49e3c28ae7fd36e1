"""TabPFN's preprocessing and network, as separate steps. Importing this module imports `tabpfn`.

Queries always go through the key-value cache. Without it, as in `predict_batched`, versions 2 to
2.6 look for constant columns in the context and the queries together.
"""

import copy
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tabpfn import TabPFNRegressor, inference
from tabpfn.base import ModelSpecs, clean_predict_input, transform_columns
from torch import Tensor

from conformal.arrays import Floats
from conformal.errors import InputError
from icl.pretrained.backend import LEVELS, Member

MAX_ROWS = 10_000
UNSAFE_LOAD_VARIABLE = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
INFERENCE_CONFIG = {"FINGERPRINT_FEATURE": False, "REGRESSION_READOUT": "default"}
"""The fingerprint is a hash of a preprocessed row. It could turn rounding errors, which vary with
the other queries, into an unrelated feature value. `compute_quantiles` is the default readout."""


class _MemberMetadata(NamedTuple):
    categorical_indices: list[int]
    estimator_id: int


class TabPFNBackend:
    def __init__(
        self, model: Path | str | None, device: torch.device, options: dict[str, Any]
    ) -> None:
        """`model` is a checkpoint file, a published file name, or None for the default."""
        # TabPFN calls `torch.load(weights_only=None)`, which means True unless this is set.
        if os.environ.get(UNSAFE_LOAD_VARIABLE, "").lower() in ("1", "y", "yes", "true"):
            raise InputError(
                f"{UNSAFE_LOAD_VARIABLE} is set, so a TabPFN checkpoint could run code. Unset it."
            )
        options = options | {
            "device": device,
            "inference_precision": torch.float32,
            "inference_config": INFERENCE_CONFIG,
        }
        loader = TabPFNRegressor(model_path=model or "auto", **options)
        config = loader.get_inference_config()
        self.device, self.network = device, loader.model_
        specs = ModelSpecs(self.network, loader.configs_[0], config, loader.znorm_space_bardist_)
        self.options = options | {"model_path": specs}
        self.max_rows: int = min(MAX_ROWS, config.MAX_NUMBER_OF_SAMPLES)
        if device.type == "cpu":
            self.max_rows = min(self.max_rows, config.MAX_CPU_SAMPLES)
        self.supports_batches: bool = inference._batches(self.network.estimator_batch_budget)

    def fit_context(self, X: Floats, y: Floats) -> "TabPFNContext":
        # In the default fit mode, `fit` fits the preprocessing and does not run the network.
        return TabPFNContext(TabPFNRegressor(**self.options).fit(X, y), self.device)

    def encode_members(self, members: Sequence[Member]) -> Any:
        x = torch.stack([member.x for member in members], dim=1)
        return self._run_network(x, members, return_kv_cache=True)[1]

    def decode_queries(self, cache: Any, members: Sequence[Member], queries: Tensor) -> Tensor:
        x = queries.transpose(0, 1).contiguous()
        logits: Tensor = self._run_network(x, members, kv_cache=cache, x_is_test_only=True)
        return logits.transpose(0, 1)

    @torch.inference_mode()
    def _run_network(self, x: Tensor, members: Sequence[Member], **options: Any) -> Any:
        """x [N or Q, B, P]."""
        estimator_ids = [member.metadata.estimator_id for member in members]
        return self.network(
            x,
            torch.stack([member.y for member in members], dim=1),
            only_return_standard_out=True,
            categorical_inds=[member.metadata.categorical_indices for member in members],
            **inference._model_forward_kwargs(self.network, "regression", estimator_ids, None),
            **options,
        )


class TabPFNContext:
    def __init__(self, regressor: Any, device: torch.device) -> None:
        self.regressor, self.device = regressor, device
        self.preprocessors = regressor.executor_.ensemble_members
        self.members: Sequence[Member] = list(map(self._create_member, self.preprocessors))

    def transform_queries(self, X: Floats) -> list[Tensor]:
        X = clean_predict_input(self.regressor, transform_columns(self.regressor, X.copy())[0])
        return [self._transform_member(preprocessor, X) for preprocessor in self.preprocessors]

    def combine_outputs(self, X: Floats, outputs: Sequence[Tensor]) -> Floats:
        regressor = copy.copy(self.regressor)
        configs = [preprocessor.config for preprocessor in self.preprocessors]
        regressor.executor_ = _PrecomputedExecutor(outputs, configs)
        result = regressor.predict(X, output_type="full", quantiles=[])
        quantiles = compute_quantiles(result["logits"], result["criterion"].borders)
        return np.column_stack([result["mean"], quantiles.cpu().numpy()])

    def _create_member(self, preprocessor: Any) -> Member:
        if preprocessor.gpu_preprocessor is not None:
            preprocessor.gpu_preprocessor.keep_fitted_cache = True
        no_queries = np.empty((0, preprocessor.X_train.shape[1]), np.float32)
        x, y, categorical_indices = inference._prepare_member_inputs(
            preprocessor, no_queries, self.device, torch.float32, self.regressor.model_
        )
        metadata = _MemberMetadata(categorical_indices, preprocessor.config.estimator_id)
        return Member(x[:, 0], y, metadata)

    def _transform_member(self, preprocessor: Any, X: Floats) -> Tensor:
        rows = np.array(preprocessor.transform_X_test(X))
        x, _ = inference._maybe_run_gpu_preprocessing(
            torch.as_tensor(rows, dtype=torch.float32, device=self.device)[:, None],
            preprocessor.gpu_preprocessor,
            preprocessor.feature_schema,
            num_train_rows=0,
            use_fitted_cache=True,
        )
        return x[:, 0].float()  # type: ignore[no-any-return]


def compute_quantiles(logits: Tensor, borders: Tensor) -> Tensor:
    """Logits [Q, K] of the buckets between `borders` [K + 1] -> quantiles [Q, L] at `LEVELS`.

    TabPFN's own `icdf` repeats the softmax for each level. An inner bucket is uniform. An outer
    one is a half-normal that starts at its inner border, and whose median is its outer border.
    """
    probabilities = logits.double().softmax(dim=-1)
    cumulative = probabilities.cumsum(dim=-1)
    levels = cumulative.new_tensor(LEVELS).repeat(len(logits), 1)
    bucket = torch.searchsorted(cumulative, levels)
    mass_above = cumulative.gather(-1, bucket) - levels
    fraction = (1 - mass_above / probabilities.gather(-1, bucket)).clamp(1e-12, 1 - 1e-12)
    median = fraction.new_tensor(0.5).erfinv()
    offset = torch.where(bucket == 0, 1 - (1 - fraction).erfinv() / median, fraction)
    offset = torch.where(bucket == len(borders) - 2, fraction.erfinv() / median, offset)
    return borders[bucket] + offset * borders.diff()[bucket]


class _PrecomputedExecutor:
    """Replaces TabPFN's inference engine, so that its `predict` decodes the given logits."""

    def __init__(self, outputs: Sequence[Tensor], configs: Sequence[Any]) -> None:
        self.outputs, self.configs = outputs, configs

    def use_torch_inference_mode(self, *, use_inference: bool) -> None:
        """No network runs, so the mode has no effect."""

    def iter_outputs(self, X: Floats, **options: Any) -> Iterator[tuple[Tensor, Any]]:
        return zip(self.outputs, self.configs, strict=True)
