"""What a learner predicts: a mean, and perhaps a scale or quantiles."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.validation import check_rows

type Output = Literal["mean", "scale", "quantiles"]


@dataclass(frozen=True)
class Prediction:
    """Arrays of one shape: [C] for held-out rows, and [Q, M] for queries."""

    mean: Floats
    scale: Floats | None = None
    quantiles: Floats | None = None
    """[..., L], non-decreasing along the last axis."""
    levels: tuple[float, ...] = ()
    """The L increasing levels of `quantiles`."""
    blocks: Ints | None = None
    """[C]: each held-out row's block, if the models of a block share fitted statistics."""

    def get_arrays(self) -> dict[str, Floats]:
        arrays = {"mean": self.mean, "scale": self.scale, "quantiles": self.quantiles}
        return {name: array for name, array in arrays.items() if array is not None}

    def map_arrays(self, function: Callable[[Floats], Floats]) -> Self:
        arrays: dict[str, Any] = {k: function(array) for k, array in self.get_arrays().items()}
        return type(self)(**arrays, levels=self.levels)

    def __getitem__(self, index: Any) -> Self:
        return self.map_arrays(lambda array: array[index])

    @classmethod
    def concatenate(cls, predictions: Sequence[Self], axis: int = 0) -> Self:
        first, parts = predictions[0], [prediction.get_arrays() for prediction in predictions]
        arrays: dict[str, Any] = {
            name: np.concatenate([part[name] for part in parts], axis, dtype=np.float64)
            for name in parts[0]
        }
        return cls(**arrays, levels=first.levels)

    @classmethod
    def stack(cls, predictions: Sequence[Self], axis: int) -> Self:
        index = (*[slice(None)] * axis, None)
        return cls.concatenate([prediction[index] for prediction in predictions], axis)

    def validate(self, names: Any = None) -> Self:
        """The same in float64, or an error that names the first row with an invalid value."""
        result = self.map_arrays(lambda array: np.asarray(array, dtype=np.float64))
        remedy = "Check that row's features, and the learner."
        for name, array in result.get_arrays().items():
            is_valid = np.isfinite(array) & (array >= 0) if name == "scale" else np.isfinite(array)
            subject = f"The learner's {'scale' if name == 'scale' else 'prediction'}"
            check_rows(is_valid, array, subject, remedy, names)
        return result

    def to_record(self, prefix: str) -> dict[str, Any]:
        """Flat arrays for one row of a Parquet table. An absent field is an empty array."""
        return {
            f"{prefix}_{name}": np.empty(0) if value is None else np.ravel(value).astype(np.float64)
            for name, value in vars(self).items()
        }

    @classmethod
    def from_record(cls, record: Mapping[Any, Any], prefix: str, shape: tuple[int, ...]) -> Self:
        result = cls(record[f"{prefix}_mean"].reshape(shape))
        if len(scale := record[f"{prefix}_scale"]):
            result = replace(result, scale=scale.reshape(shape))
        if len(levels := record[f"{prefix}_levels"]):
            quantiles = record[f"{prefix}_quantiles"].reshape(*shape, len(levels))
            result = replace(result, quantiles=quantiles, levels=tuple(levels.tolist()))
        if len(blocks := record[f"{prefix}_blocks"]):
            result = replace(result, blocks=blocks.astype(np.intp))
        return result
