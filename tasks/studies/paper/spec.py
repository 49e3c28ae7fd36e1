"""The ICJ+ paper's protocol, as a comparison."""

import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveInt

from tasks.benchmark.functions import Regime
from tasks.benchmark.spec import BenchmarkSpec
from tasks.benchmark.training import JobSpec
from tasks.engine.spec import Alpha, Spec
lazy from icl.devices import pick_device
lazy from icl.training.trainer import estimate_seconds

FunctionClass = Literal["linear", "quadratic", "cubic", "relu", "sinusoid"]
CLASSES: tuple[FunctionClass, ...] = get_args(FunctionClass)
Architecture = Literal["gpt2", "set"]
SHIPPED_DIMS = (1, 20)
SWEEP = "sweep"
"""Begins the names of the data sets that show J+ against the dimension."""


class PaperSpec(Spec):
    classes: list[FunctionClass] = Field(list(CLASSES), min_length=1)
    dims: list[PositiveInt] = Field([1, 20], min_length=1)
    prior_options: dict[str, Any] = Field({}, description="Such as `noise` and `scaled`.")
    instances: PositiveInt = 5
    trials: PositiveInt = Field(64, description="Data sets for each instance.")
    rows: int = Field(100, ge=2)
    queries: PositiveInt = 50
    regimes: list[Regime] = Field(["in-sample", "extrapolation"], min_length=1)
    alphas: list[Alpha] = Field([0.06, 0.1], min_length=1)
    methods: list[str] = Field(["jackknife+", "jackknife+ab"], min_length=1)
    architectures: list[Architecture] = ["gpt2", "set"]
    recipes: dict[Architecture, dict[str, Any]] = Field(
        {}, description="Train these architectures, by these recipes; the others are shipped."
    )
    networks: dict[Architecture, dict[str, Any]] = Field({}, description="For those trained.")
    mlp: dict[str, Any] = Field({}, description="Options of the retrained baseline.")
    retrained: NonNegativeInt | None = Field(None, description="The baseline's data sets a class.")
    sweep_dims: list[PositiveInt] = [1, 2, 5, 10, 15, 20]
    sweep_trials: PositiveInt = 64

    @cached_property
    def comparison(self) -> BenchmarkSpec:
        shape = {"rows": self.rows, "queries": self.queries, "options": self.prior_options}
        counts = {"instances": self.instances, "trials": self.trials, "regimes": self.regimes}
        datasets: dict[str, Any] = {
            f"{name}-{dim}d": {"source": name, "dim": dim, **shape, **counts}
            for dim in self.dims
            for name in self.classes
        }
        sweep = {
            f"{SWEEP}-{dim}d": {"source": "linear", "dim": dim, **shape}
            | {"instances": self.sweep_trials, "trials": 1}
            for dim in self.sweep_dims
        }
        learners, models = self._in_context(datasets)
        baseline = {"use": "mlp", "options": self.mlp}
        floors = [n for n, d in datasets.items() if d["source"] != "sinusoid" or d["dim"] == 1]
        learners |= {
            "mlp": baseline
            | {"datasets": list(datasets), "methods": self.methods, "first": self.retrained}
            | {"baseline": True},
            "bayes": {"use": "bayes", "datasets": floors},
            "fresh": baseline | {"datasets": list(sweep)},
            "carried": baseline
            | {"use": "tasks.studies.paper.carried:CarriedMLP", "datasets": list(sweep)},
        }
        return BenchmarkSpec.parse(
            {
                **self.model_dump(include={"name", "seed", "device", "alphas"}),
                "datasets": datasets | sweep,
                "learners": {name: entry for name, entry in learners.items() if entry["datasets"]},
                "models": models,
            }
        )

    def _in_context(self, datasets: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The prompted learners, and the models that must be trained for them."""
        learners: dict[str, Any] = {}
        models = {}
        for kind in self.architectures:
            trained = kind in self.recipes
            # A dimension without a shipped model is skipped for gpt2, and is an error for set.
            names = [
                name
                for name, data in datasets.items()
                if trained or kind == "set" or data["dim"] in SHIPPED_DIMS
            ]
            learners[kind] = {
                "use": kind + "-{dataset}",
                "datasets": names,
                "methods": self.methods,
            }
            for name in names if trained else ():
                prior, dim = datasets[name]["source"], datasets[name]["dim"]
                size = {"size": "small" if dim == 1 else "standard"} if kind == "gpt2" else {}
                models[f"{kind}-{name}"] = JobSpec(
                    architecture=kind,
                    prior=prior,
                    dim=dim,
                    network=size | self.networks.get(kind, {}),
                    prior_options=self.prior_options,
                    recipe=self.recipes[kind],
                )
        return learners, models

    def _collect_settings(self, configuration: Mapping[str, Any]) -> dict[str, Any]:
        return self.comparison.get_settings(configuration)

    def check(self) -> None:
        self.comparison.check()
        if self.comparison.models and pick_device(self.device).type == "cpu":
            # The classes cost the same, so one of each size is timed.
            jobs = {(job.architecture, job.dim): job for job in self.comparison.models.values()}
            seconds = len(self.classes) * sum(
                estimate_seconds(j.job(), "cpu") for j in jobs.values()
            )
            print(
                f"On this CPU, training alone would take about {_duration(seconds)}. "
                "Ctrl-C stops it; `icj run paper-cpu` uses the shipped models instead.",
                file=sys.stderr,
            )


def _duration(seconds: float) -> str:
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    name, size = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    return f"{seconds / size:,.0f} {name}"
