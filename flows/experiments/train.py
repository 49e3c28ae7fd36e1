"""Train one in-context model, and register it in MLflow."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from tasks.benchmark.training import JobSpec, read_metadata, train_model
from tasks.engine.grid import flatten
from tasks.engine.spec import Spec
from tasks.engine.steps import Label
from tasks.report.figures import grid
from tasks.report.results import Results
lazy from icl.devices import pick_device


class TrainSpec(Spec, JobSpec):
    model: str = ""
    """The name to register it under; by default such as `set-linear-1d`."""

    def _collect_settings(self, configuration: Mapping[str, Any]) -> dict[str, Any]:
        keys = set(JobSpec.model_fields) - {"seed"}
        return flatten(self.model_dump(mode="json", include=keys))

    def check(self) -> None:
        pick_device(self.device)
        self.job().resolve()


def run(spec: TrainSpec) -> Results:
    name = spec.model or f"{spec.architecture}-{spec.prior}-{spec.dim}d"
    job = JobSpec(**spec.model_dump(include=set(JobSpec.model_fields)))
    trained = train_model(Label(name), job, spec.device)
    metadata = read_metadata(trained)
    row = {"architecture": spec.architecture, "prior": spec.prior, "dim": spec.dim}
    outcome = metadata["validation"] | {"seconds": metadata["seconds"], "cached": trained.cached}
    metrics, history = pd.DataFrame([row | outcome]), pd.DataFrame(metadata["history"])
    figure, axes = grid(1, 1, (6, 3.5), subplot_kw={"xlabel": "step", "ylabel": "loss"})
    axes[0, 0].plot(history["step"], history["loss"])
    return Results(
        metrics,
        by=tuple(row),
        tables={"Training history": history},
        figures={"Training loss": figure},
        summary=metrics,
        finding=f"{name} was trained in {metadata['seconds']:.0f} s. On new data, the 90% quantile "
        f"of its absolute error is {metadata['validation']['error_q90']:.3g}.",
        models={name: trained},
    )
