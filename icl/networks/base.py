"""What the trainer, checkpoints and the regressor need from an architecture."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from conformal.arrays import Floats, Table
from conformal.batch import Dataset, DatasetPrediction
from conformal.errors import InputError
from conformal.learner import Capabilities, Ensemble, Prediction
from conformal.prediction import Output
from conformal.subsets import Subsets
from icl.networks.generic import GenericEnsemble, predict_one
from icl.options import build
from icl.priors import Batch

Objective = Callable[[Tensor, Batch], Tensor]
"""Predictions [B, T] for the last T rows of a batch -> a loss."""


class Network(nn.Module):
    """A frozen learning algorithm: from a context of labelled rows to predictions at queries."""

    Config: ClassVar[type[Any]]
    """A frozen dataclass of plain values, with at least `dim` and `max_context`."""
    recipe: ClassVar[Mapping[str, Any]] = {}
    """Where this architecture's default recipe differs from `TrainingConfig`'s."""
    graphable: ClassVar[bool] = False
    """Whether a training step can be captured as a CUDA graph."""
    precisions: ClassVar[tuple[str, ...]] = ("float32",)
    """The precisions in which it can be prompted on a GPU."""
    precision = "float32"
    has_scale: ClassVar[bool] = False
    """Whether it predicts a scale beside the mean."""
    runs_on_gpu: ClassVar[bool] = True
    """Whether it can predict on a GPU. Training always can."""
    levels: ClassVar[tuple[float, ...]] = ()
    """The increasing levels of the quantiles that it predicts, if any."""
    shares_statistics: ClassVar[bool] = False
    """Whether its leave-one-out folds share statistics, and so must come in blocks."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    @classmethod
    def configure(cls, settings: Mapping[str, Any]) -> Any:
        return build(cls.Config, settings, "network")

    @classmethod
    def create_probe(cls, config: Any) -> Self:
        """Return an instance for `check` and `get_capabilities` only. It may have no weights."""
        with torch.random.fork_rng(devices=[]):
            return cls(config)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def check(self, n_rows: int, n_columns: int) -> None:
        """Refuse a context that is larger than any the network was trained on."""
        if n_columns > self.config.dim:
            raise InputError(
                f"Got {n_columns} columns; this checkpoint takes at most {self.config.dim}. "
                "Use fewer columns, or a checkpoint trained on more."
            )
        if n_rows > self.config.max_context:
            raise InputError(
                f"Got {n_rows} rows; this checkpoint takes at most {self.config.max_context}. "
                "Use fewer rows, or a checkpoint with a longer context."
            )

    def get_capabilities(self) -> Capabilities:
        row_count = self.config.max_context
        outputs: tuple[Output, ...] = ("mean", "scale") if self.has_scale else ("mean",)
        if self.levels:
            outputs = (*outputs, "quantiles")
        return Capabilities(outputs, "typed", row_count, min(row_count, 200), row_count)

    @property
    def uses_batches(self) -> bool:
        """Whether `predict_datasets` is implemented, and faster than one data set at a time."""
        return False

    def freeze(self) -> Self:
        """Make the network ready to predict, and no longer trainable."""
        return self.eval().requires_grad_(False)

    def hidden_matrices(self) -> list[nn.Parameter]:
        """The weights that Muon trains; Adam takes the rest."""
        return []

    def compile_training(self) -> None:
        """Compile the parts of `loss` that gain from it. Called once, on CUDA, if requested."""

    def loss(self, batch: Batch, context: int, objective: Objective) -> Tensor:
        """The first `context` rows of each data set are the context; the rest are queries."""
        x, y = batch.x, batch.y
        return objective(self.predict(x[:, :context], y[:, :context], x[:, context:]), batch)

    def predict(self, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
        """Contexts x [B, N, P] and y [B, N], queries [B, Q, P] -> means [B, Q]."""
        raise NotImplementedError

    def fit_table(self, table: Table, y: Floats, subsets: Subsets, seed: int) -> Ensemble:
        """`fit_subsets` on the encoding of a `TypedTable`."""
        # Imported here, so that networks load without scikit-learn.
        from conformal.learners.encoded import fit_encoded

        def fit(X: Floats, y: Floats, part: Subsets) -> Ensemble:
            self.check(part.get_largest_size(), X.shape[1])
            return self.fit_subsets(X, y, part)

        use_blocks = subsets.holds_out_each_row()
        return fit_encoded(fit, table, y, subsets, seed, use_blocks, self.shares_statistics)

    def fit_subsets(self, X: Floats, y: Floats, subsets: Subsets) -> Ensemble:
        """The predictors that these subsets of X [N, P] and y [N] give as contexts."""
        return GenericEnsemble(self, X, y, subsets)

    def predict_datasets(
        self, datasets: Sequence[Dataset], subsets: Sequence[Subsets]
    ) -> list[DatasetPrediction]:
        """The predictions of `fit_subsets` for many data sets with the same columns."""
        raise NotImplementedError

    def fitted_values(self, X: Floats, labels: Floats) -> Prediction:
        """labels [G, N] -> [G, N]: the predictions at X with each labelling as the context."""
        return Prediction(np.stack([predict_one(self, X, y, X) for y in labels]))
