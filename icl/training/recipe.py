"""How a network is trained: the settings, and the schedules and loss that they imply."""

import math
import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformal.validation import check_at_least, check_fraction
from icl.options import require_known, require_sizes
from icl.priors import Batch

PAPER: dict[str, Any] = {
    "steps": 500_000,
    "batch": 64,
    "learning_rate": 1e-4,
    "optimizer": "adam",
    "objective": "squared",
    "contexts": "full",
    "decay": False,
    "clip": 0.0,
    "bfloat16": False,
    "half_storage": False,
}
GROWTH = 0.6
"""The share of the steps over which a growing context reaches its full length."""
STAGES = 6
"""The context grows in few stages, since each size needs a CUDA graph of its own."""


@dataclass(frozen=True)
class TrainingConfig:
    steps: int = 2000
    batch: int = 8
    queries: int = 64
    """Rows to predict after each context."""
    learning_rate: float = 3e-3
    optimizer: str = "muon"
    """`muon` on the hidden matrices with Adam on the rest, or `adam` on all."""
    objective: str = "robust"
    """`robust`: a smoothed absolute error against the noise-free signal; `squared`: against y."""
    contexts: str = "random"
    """The context size of each step: `random`, `growing`, `full`, or `tables`, which also varies
    the number of columns."""
    decay: bool = True
    """Warm the learning rate up, then lower it linearly to zero."""
    decay_start: float = 0.0
    """The fraction of the steps for which the learning rate stays at its peak."""
    clip: float = 1.0
    """The largest gradient norm; 0 for no limit."""
    bfloat16: bool = True
    """Products in bfloat16, on hardware that has it."""
    half_storage: bool = False
    """Store the hidden matrices in float16, which halves the checkpoint."""
    momentum: float = 0.9
    """Muon's."""
    weight_decay: float = 0.0
    """On Muon's matrices, decoupled from the gradient."""
    position_power: float = 0.0
    """Weigh the loss at the t-th predicted row by t ** position_power. For `gpt2`, which predicts
    every row from those before it, this favours long contexts."""
    compile: bool = False
    """On CUDA, compile the layers first, if the architecture offers that, as `table` does."""

    def __post_init__(self) -> None:
        require_sizes(self, "steps", "batch", "queries")
        check_fraction("learning_rate", self.learning_rate)
        check_at_least("clip", self.clip)
        check_at_least("position_power", self.position_power)
        if self.decay_start:
            check_fraction("decay_start", self.decay_start)
        check_fraction("momentum", self.momentum)
        check_at_least("weight_decay", self.weight_decay)
        require_known(self.optimizer, ("muon", "adam"), "optimizer")
        require_known(self.objective, ("robust", "squared"), "objective")
        require_known(self.contexts, ("random", "growing", "full", "tables"), "context schedule")

    def rate(self, step: int) -> float:
        if not self.decay:
            return self.learning_rate
        warm_up = (step + 1) / max(1, 0.02 * self.steps)
        decay = (1 - step / self.steps) / (1 - self.decay_start)
        return self.learning_rate * min(warm_up, 1, decay)

    def growth(self, step: int) -> float:
        """How far the curriculum has come, in STAGES even stages from 0 to 1."""
        if self.contexts != "growing":
            return 1.0
        return min(1.0, math.floor(STAGES * step / (GROWTH * self.steps)) / STAGES)

    def context(self, step: int, longest: int) -> int:
        if self.contexts == "random":
            return math.ceil(longest * random.Random(step).triangular(0, 1, 0.8))
        shortest = min(12, longest)
        return round(shortest * math.pow(longest / shortest, self.growth(step)))

    def data_sets(self, context: int, longest: int) -> int:
        """The batch size. A growing context starts short and cheap, so more of them fit."""
        return self.batch * (min(4, longest // context) if self.contexts == "growing" else 1)

    def loss(self, prediction: Tensor, batch: Batch) -> Tensor:
        """Compare predictions [B, T] with the last T rows."""
        rows = prediction.shape[1]
        if self.objective == "squared":
            losses = (prediction - batch.y[:, -rows:]).square()
        else:
            # The signal has the same minimiser as y, with less noise in the gradient; the absolute
            # error keeps rare huge values from drowning the precision that narrow intervals need.
            losses = ((prediction - batch.signal[:, -rows:]).square() + 0.03**2).sqrt()
        if self.position_power:
            weights = (
                torch.arange(1, rows + 1, device=losses.device) / rows
            ) ** self.position_power
            losses = losses * (weights / weights.mean())
        return losses.mean()
