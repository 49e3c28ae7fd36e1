"""The `kernel` architecture, as the trainer and the regressor see it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from conformal.arrays import Floats, Ints
from conformal.errors import InputError
from conformal.learner import Capabilities, Ensemble, Prediction
from conformal.subsets import Folds, Subsets
from icl.networks.base import Network, Objective
from icl.networks.kernel.columns import Columns
from icl.networks.kernel.ensembles import Fitted, LeftOut, Separate
from icl.networks.kernel.fitting import PILOT_ROWS, Fitter
from icl.networks.kernel.large import fit_large
from icl.networks.kernel.mixture import Blend
from icl.networks.kernel.proposal import Proposal
from icl.options import require_sizes
from icl.priors import Batch

MAX_ROWS = 10_000
MAX_COLUMNS = 300
MAX_CLOSED_FORM_ROWS = 2000


@dataclass(frozen=True)
class KernelConfig:
    """`dim` and `max_context` bound the tables in training, and not those that come later."""

    dim: int = 32
    max_context: int = 256
    heads: int = 256
    """How many heads each fold draws."""
    kept: int = 8
    """How many of them it keeps."""

    def __post_init__(self) -> None:
        require_sizes(self, "dim", "max_context", "heads", "kept")


class KernelNetwork(Network):
    """Learns which kernels to try on a table, and how to blend them."""

    Config = KernelConfig
    recipe: ClassVar[Mapping[str, Any]] = {
        "steps": 800,
        "batch": 4,
        "queries": 100,
        "learning_rate": 0.02,
        "clip": 0.3,
        "optimizer": "adam",
        "bfloat16": False,
    }
    has_scale = True
    shares_statistics = True

    def __init__(self, config: KernelConfig) -> None:
        super().__init__(config)
        self.proposal, self.blend = Proposal(), Blend()

    @property
    def fitter(self) -> Fitter:
        return Fitter(self.proposal, self.blend, self.config.heads, self.config.kept)

    def get_capabilities(self) -> Capabilities:
        return Capabilities(("mean", "scale"), "typed", MAX_ROWS, *[MAX_CLOSED_FORM_ROWS] * 2)

    def check(self, n_rows: int, n_columns: int) -> None:
        if n_columns > MAX_COLUMNS:
            raise InputError(
                f"Got {n_columns} columns, counting one for each category; the kernel model takes "
                f"at most {MAX_COLUMNS}. Leave some columns out."
            )
        if n_rows > MAX_ROWS:
            raise InputError(
                f"Got {n_rows:,} rows; the kernel model is fitted on at most {MAX_ROWS:,}. "
                "Use the split method, with a share that leaves it no more than that."
            )

    def loss(self, batch: Batch, context: int, objective: Objective) -> Tensor:
        """An interval score plus the absolute error, in logarithms so that tables count alike."""
        losses = []
        for position, (x, y) in enumerate(zip(batch.x.double(), batch.y.double(), strict=True)):
            # Small tables are cheap and matter most, so most of a batch uses part of its context.
            rows = max(1, context // (1, 2, 2, 4)[position % 4])
            # New heads for each table, or training would fit one draw and not the distribution.
            seed = hash(y.sum().item()) % 2**31
            fitter = self.fitter._replace(heads=1 + self.config.heads // 2, seed=seed, blurred=True)
            mean, scale = _predict(fitter, x[:rows], y[:rows], x[context:])
            error = (y[context:] - mean).abs()
            score = 1.7 * scale + 10 * (error - 1.7 * scale).relu() + error
            losses.append((score.mean() / (y.std() + 1e-12) + 0.01).log())
        return torch.stack(losses).mean().float()

    def predict(self, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
        tables = zip(x.double(), y.double(), queries.double(), strict=True)
        return torch.stack([_predict(self.fitter, *table)[0] for table in tables]).to(y)

    @torch.no_grad()
    def fit_subsets(self, X: Floats, y: Floats, subsets: Subsets) -> Ensemble:
        is_block = isinstance(subsets, Folds) and subsets.holds_out_single_rows()
        if not (is_block and len(shared_rows := subsets.get_shared_rows())):  # type: ignore[attr-defined]
            # A repeated row would pass for proof that there is no noise.
            seen = (np.unique(subsets.seen(model)) for model in range(subsets.n_models))
            return Separate([self._fit(X[rows], y[rows]) for rows in seen], X, subsets)
        _require_closed_form(len(y))
        order = _mixed(len(y))
        x, labels, shared = self._tensors(X[order], y[order], X[shared_rows])
        columns = Columns(shared, len(y))
        folds = torch.tensor(order.argsort()[subsets.calibration], device=self.device)
        return LeftOut(Fitted(columns, self.fitter.leave_one_out(columns(x), labels, folds), folds))

    @torch.no_grad()
    def fitted_values(self, X: Floats, labels: Floats) -> Prediction:
        """Each row is predicted from the others, since some head would fit any label it is shown.

        That treats all rows alike, which is all that full conformal asks of a score.
        """
        if len(X) > PILOT_ROWS:
            raise InputError(
                f"Full conformal with the kernel model takes fewer than {PILOT_ROWS} rows; got "
                f"{len(X) - 1}. Use jackknife+ or split."
            )
        x, labellings = self._tensors(X, labels)
        inputs = Columns(x)(x)
        found = [torch.stack(fit.held_out()) for fit in self.fitter.fit(inputs, labellings)]
        return Prediction(*torch.cat(found, dim=-1).mT.cpu().numpy())

    def _fit(self, X: Floats, y: Floats) -> Fitted:
        order = _mixed(len(y))
        x, labels = self._tensors(X[order], y[order])
        columns = Columns(x)
        if len(y) > MAX_CLOSED_FORM_ROWS:
            return Fitted(columns, fit_large(self.fitter, columns(x), labels))
        return Fitted(columns, next(self.fitter.fit(columns(x), labels[None])))

    def _tensors(self, *arrays: Floats) -> list[Tensor]:
        return [torch.tensor(array, dtype=torch.float64, device=self.device) for array in arrays]


def _predict(fitter: Fitter, x: Tensor, y: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    columns = Columns(x)
    mean, scale = next(fitter.fit(columns(x), y[None])).predict(columns(queries))
    return mean[:, 0], scale[:, 0]


def _mixed(rows: int) -> Ints:
    """A fixed shuffle, so that the first rows of a sorted table are a fair pilot."""
    return np.random.default_rng(0).permutation(rows) if rows > PILOT_ROWS else np.arange(rows)


def _require_closed_form(rows: int) -> None:
    if not 2 <= rows <= MAX_CLOSED_FORM_ROWS:
        raise InputError(
            f"Leave-one-out with the kernel model takes from 2 to {MAX_CLOSED_FORM_ROWS:,} rows; "
            f'got {rows:,}. For more rows use method="auto", "split" or "cv+".'
        )
