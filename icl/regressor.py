"""A pretrained network as a scikit-learn regressor: fitting is prompting."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from conformal.arrays import Floats, Table
from conformal.batch import Dataset, DatasetPrediction
from conformal.encoding import Encoding
from conformal.errors import InputError
from conformal.learner import Capabilities, Ensemble, Prediction
from conformal.schema import TypedTable
from conformal.subsets import Subsets
from icl import checkpoint
from icl.estimator import GPU_BATCH_SIZE, SubsetRegressor, read_table
from icl.networks import Network
from icl.torch_settings import use_default_settings
from icl.weights import Weights


class InContextRegressor(SubsetRegressor):
    """Predict from a frozen network, with the training rows as its prompt.

    Parameters
    ----------
    model : a shipped name, a checkpoint directory, or a run directory in Garg et al.'s format.
    device : "auto" (CUDA where there is one), "cpu", "cuda" or "cuda:N".
    precision : "float32", or for `gpt2` models "float16", which is faster and less exact. It
        applies on a GPU only.
    """

    _pinned: tuple[str | os.PathLike[str], Weights | None] | None = None
    """In a snapshot or a loaded copy: a value of `model`, and the weights that it referred to."""

    def __init__(
        self,
        model: str | os.PathLike[str] = "tabular",
        device: str = "auto",
        precision: str = "float32",
    ) -> None:
        self.model = model
        self.device = device
        self.precision = precision

    def network(self) -> Network:
        return self._get_weights().network

    def create_snapshot(self) -> Self:
        snapshot = super().create_snapshot()
        snapshot._pinned = self.model, self._get_weights()
        return snapshot

    def __sklearn_clone__(self) -> Self:
        clone: Self = super().__sklearn_clone__()
        if self._pinned is not None:
            clone._pinned = self._pinned
        return clone

    def __getstate__(self) -> dict[str, Any]:
        """With the weights, since `model` may not exist where the state is loaded."""
        state = dict(super().__getstate__())
        if "ensemble_" in state:
            return state | {"_pinned": state["ensemble_"].learner._pinned}
        # An invalid `model` is reported by `fit`.
        with suppress(InputError):
            state["_pinned"] = self.model, self._get_weights()
        return state

    def restrict_to_stored_state(self) -> None:
        """Called by `load_model`, which must not read a directory that the file names."""
        if self._pinned is None or self._pinned[0] != self.model:
            self._pinned = self.model, None

    def _get_weights(self) -> Weights:
        """Unless they are pinned, they are read again when their files change."""
        if self._pinned is not None and self._pinned[0] == self.model:
            if self._pinned[1] is None:
                raise InputError(
                    f"The saved model has no weights for model={self.model!r}. Create a new "
                    "InContextRegressor."
                )
            weights = self._pinned[1].with_options(self.device, self.precision)
            self._pinned = self.model, weights
            return weights
        directory = checkpoint.locate(self.model).resolve()
        stamps = tuple(
            (f.stat().st_mtime_ns, f.stat().st_size) for f in sorted(directory.iterdir())
        )
        return _load(directory, stamps, self.device, self.precision)

    def check(self, n_rows: int, n_columns: int) -> None:
        """Refuse, before any long work, a damaged checkpoint or a table too large for it."""
        self.network().check(n_rows, n_columns)

    def get_capabilities(self) -> Capabilities:
        return self.network().get_capabilities()

    def get_batch_size(self) -> int:
        return GPU_BATCH_SIZE if self.network().uses_batches else 1

    def _fit_table(self, table: TypedTable, y: Floats, subsets: Subsets, seed: int) -> Ensemble:
        return self.network().fit_table(table, y, subsets, seed)

    def _predict_floats(
        self, datasets: Sequence[Dataset], subsets: Sequence[Subsets]
    ) -> list[DatasetPrediction]:
        network = self.network()
        network.check(
            max(dataset_subsets.get_largest_size() for dataset_subsets in subsets),
            datasets[0].X.shape[1],
        )
        return network.predict_datasets(datasets, subsets)

    @use_default_settings()
    def fitted_values(self, X: Table, labels: Floats, *, seed: int) -> Prediction:
        network, table = self.network(), read_table(X)[1]
        values = Encoding.fit(table).transform(table)
        network.check(*values.shape)
        return network.fitted_values(values, labels)


@lru_cache(maxsize=8)
def _load(directory: Path, stamps: object, device: str, precision: str) -> Weights:
    return Weights(*checkpoint.load(directory), device, precision)
