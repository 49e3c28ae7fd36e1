"""The batch of each training step, and the curriculum that sets its shape."""

import dataclasses
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from icl.priors import Batch
from icl.priors.functions import FunctionClass
from icl.training.job import Resolved
from icl.training.recipe import GROWTH

THRESHOLD_GROWTH = 1.02
"""The factor by which each added column raises the loss that counts as low."""


class Sampler:
    """A batch depends only on the seed, the step and `state`, so that a run can resume."""

    def __init__(self, parts: Resolved, seed: int, device: torch.device) -> None:
        self.parts, self.seed, self.generator = parts, seed, torch.Generator(device)
        self.state: dict[str, Any] = {}
        """JSON values, which the trainer saves and restores."""

    def seed_generator(self, *indices: int) -> torch.Generator:
        seeds = np.random.SeedSequence([self.seed, *indices])
        return self.generator.manual_seed(int(seeds.generate_state(1, np.uint64)[0]))

    def sample(self, step: int) -> tuple[Batch, int]:
        """The batch and its context size."""
        context = self.parts.recipe.context(step, self.parts.config.max_context)
        return self._sample_prior(self.parts.prior, step, context), context

    def record_loss(self, step: int, loss: float) -> None:
        """Receive the mean loss of the steps since the last call, up to `step`."""

    def _sample_prior(self, prior: Any, step: int, context: int) -> Batch:
        recipe = self.parts.recipe
        batch_size = recipe.data_sets(context, self.parts.config.max_context)
        batch: Batch = prior.sample(batch_size, context + recipe.queries, self.seed_generator(step))
        return batch


class ColumnCurriculum(Sampler):
    """Start a function class with one column, and add another whenever the loss is low.

    GPT-2 stalls if columns arrive before it has learned the earlier ones. What is low differs
    between classes, so the threshold is measured: a stage that reaches its deadline, as the first
    always does, sets it to that stage's final loss. The deadlines are evenly spaced, so that all
    columns are in use after the fraction `GROWTH` of the steps at the latest.
    """

    def __init__(self, parts: Resolved, seed: int, device: torch.device) -> None:
        super().__init__(parts, seed, device)
        self.state = {"loss_threshold": 0.0, "column_steps": [0]}

    @property
    def column_count(self) -> int:
        return len(self.state["column_steps"])

    def sample(self, step: int) -> tuple[Batch, int]:
        prior: Any = self.parts.prior
        max_context = self.parts.config.max_context
        # Five rows for each column keep the stages about equally hard.
        context = max(self.parts.recipe.context(step, max_context), 10 + 5 * self.column_count)
        context = min(context, max_context)
        batch = self._sample_prior(dataclasses.replace(prior, dim=self.column_count), step, context)
        return batch._replace(x=F.pad(batch.x, (0, prior.dim - self.column_count))), context

    def record_loss(self, step: int, loss: float) -> None:
        steps_per_column = GROWTH * self.parts.recipe.steps / (self.parts.prior.dim - 1)
        while self.column_count < self.parts.prior.dim:
            is_overdue = step >= self.column_count * steps_per_column
            is_low = loss <= self.state["loss_threshold"] and step > self.state["column_steps"][-1]
            if not (is_low or is_overdue):
                break
            threshold = max(loss, self.state["loss_threshold"])
            self.state["loss_threshold"] = THRESHOLD_GROWTH * threshold
            self.state["column_steps"].append(step)


def create_sampler(parts: Resolved, seed: int, device: torch.device) -> Sampler:
    if parts.recipe.contexts == "tables":
        from icl.training.table_sampler import TableSampler

        sampler: Sampler = TableSampler(parts, seed, device)
        return sampler
    has_columns_to_add = isinstance(parts.prior, FunctionClass) and parts.prior.dim > 1
    is_growing = parts.recipe.contexts == "growing" and has_columns_to_add
    return (ColumnCurriculum if is_growing else Sampler)(parts, seed, device)
