"""The training step."""

import operator
import warnings
from functools import partial
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from conformal.learner import Capabilities
from icl import metadata
from tasks.benchmark.learners import compute_model_digest
from tasks.benchmark.priors import PriorSpec
from tasks.engine.plugins import is_plugin, load_object
from tasks.engine.spec import Settings
from tasks.engine.steps import Label, StepFuture, get_work_directory, log_curve, step
from tasks.errors import attribute_errors
lazy from icl.networks import Network
lazy from icl.training import Job, UntrainedModelWarning, train


class JobSpec(Settings):
    """`icl.training.Job` as a table of a spec."""

    architecture: str = "set"
    prior: str = "linear"
    dim: PositiveInt = 1
    seed: NonNegativeInt = 0
    network: dict[str, Any] = {}
    prior_options: dict[str, Any] = {}
    recipe: dict[str, Any] = {}
    # Left out of dumps when empty, since a spec's digest identifies its history of runs.
    initial_model: str = Field(default="", exclude_if=operator.not_)

    def job(self) -> Job:
        for name in filter(is_plugin, (self.architecture, self.prior)):
            load_object(name)
        return Job(**{name: getattr(self, name) for name in JobSpec.model_fields})

    def _create_probe(self) -> Network:
        job = self.job()
        if self.initial_model:
            return job.create_network()  # This also refuses weights that do not fit.
        parts = job.resolve()
        return parts.network.create_probe(parts.config)

    def check_limits(self, row_count: int, column_count: int) -> None:
        """Refuse a table that the model will not take."""
        self._create_probe().check(row_count, column_count)

    def get_capabilities(self) -> Capabilities:
        """Those of the untrained network, which training does not change."""
        return self._create_probe().get_capabilities()

    def get_digests(self) -> dict[str, str]:
        if not self.initial_model:
            return {}
        return {self.initial_model: self.job().identity()["initial_weights"]}

    def fingerprint(self) -> Any:
        prior = PriorSpec(self.prior, self.dim, self.prior_options)
        return [
            self.model_dump(include=set(JobSpec.model_fields)),
            list(self.get_digests().values()),
            compute_model_digest("icl.training", self.architecture, self.prior),
            prior if is_plugin(self.prior) else None,
        ]


def read_metadata(training: StepFuture) -> dict[str, Any]:
    return metadata.read_metadata(training.directory / "checkpoint")


@step(gpu=True, skip=("icl",))
def train_model(name: Label, job: JobSpec, device: str) -> None:
    """Leaves the checkpoint in `directory / "checkpoint"`. A killed training resumes."""
    # The run reports this warning from the checkpoint, so that a stored result has it too.
    with (
        warnings.catch_warnings(action="ignore", category=UntrainedModelWarning),
        attribute_errors(),
    ):
        directory = get_work_directory() / "checkpoint"
        train(job.job(), directory, device, partial(log_curve, f"live/{name}"))
