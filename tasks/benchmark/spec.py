"""The spec of a benchmark: which contenders run on which data sets."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from conformal.errors import InputError
from conformal.methods import METHODS, Method
from conformal.scores import Side
from icl.options import require_known
from tasks.benchmark.functions import Regime
from tasks.benchmark.learners import LearnerSpec
from tasks.benchmark.sources import TableColumns
from tasks.benchmark.training import JobSpec
from tasks.engine.grid import flatten, get_base_name, split_replicate
from tasks.engine.spec import (
    Alpha,
    Bounds,
    Count,
    ScoreName,
    Spec,
    create_optional_field,
    require_distinct,
)
lazy from tasks.benchmark.schedule import Schedule

TRUE_INTERVAL = "true"
MAX_ENTRY_COUNT = 10_000


class DataSpec(TableColumns):
    source: str = Field(description="A function class, a table, a file or a `module:factory`.")
    dim: PositiveInt = 1
    options: dict[str, Any] = Field({}, description="The function class's, such as `noise`.")
    instances: PositiveInt = Field(1, description="Functions drawn from the class.")
    trials: PositiveInt = Field(64, description="For each instance, or splits of a table.")
    rows: int = Field(100, ge=2)
    queries: PositiveInt = 50
    regimes: list[Regime] = Field(["in-sample"], min_length=1)
    seed: NonNegativeInt = create_optional_field(0, "Another draw of the same data set.")


class ContenderSpec(LearnerSpec):
    """`use` may also be `bayes` or a name in `models`. `{dataset}` stands for a data set's name."""

    methods: list[str] = Field(["jackknife+"], min_length=1)
    method_options: dict[str, dict[str, Any]] = Field({}, description="By the method's name.")
    score: ScoreName = "absolute"
    side: Side = create_optional_field("both", "Or `lower` or `upper`, for one endpoint.")
    bounds: Bounds = create_optional_field(None, "Limits of the target, such as [0, inf].")
    by: NonNegativeInt | str | None = create_optional_field(
        None, "Strata: a column's position from 0, or a `module:function` from X to labels."
    )
    datasets: list[str] | None = Field(None, description="Where it runs; by default everywhere.")
    first: NonNegativeInt | None = Field(None, description="Run on only this many trials of each.")
    chunk: Count | None = Field(None, description="Trials in one task.")
    baseline: bool = Field(False, description="Speed-ups are against its first method.")
    seed: NonNegativeInt = create_optional_field(0, "Another draw of its own randomness.")
    optional: bool = create_optional_field(False, "Skip it wherever it cannot run.")

    @model_validator(mode="before")
    @classmethod
    def _from_one_method(cls, values: Any) -> Any:
        if isinstance(values, dict) and "method" in values:
            values = dict(values)
            values["methods"] = [values.pop("method")]
        return values

    @model_validator(mode="after")
    def _check_methods(self) -> Self:
        require_distinct("methods", self.methods)
        for name in [*(name for name in self.methods if name != "auto"), *self.method_options]:
            self.create_method(name)
        return self

    def create_method(self, name: str) -> Method:
        if name == "auto":
            raise InputError("auto takes no options. Give them to the methods that it may choose.")
        require_known(name, [*METHODS, "auto"], "method")
        try:
            return METHODS[name](**self.method_options.get(name, {}))
        except TypeError as error:
            raise InputError(f"Bad options for {name}: {error}") from error

    def get_learner(self, dataset: str, data: DataSpec) -> LearnerSpec:
        values = self.model_dump(include=set(LearnerSpec.model_fields))
        if self.use == "bayes":
            options = {"source": data.source, "dim": data.dim, **data.options}
            return LearnerSpec(use="tasks.benchmark.bayes:create_predictor", options=options)
        return LearnerSpec.parse(
            values | {"use": self.use.replace("{dataset}", get_base_name(dataset))}
        )

    def count_trials(self, data: DataSpec) -> int:
        total = data.instances * data.trials
        return total if self.first is None else min(self.first, total)

    def runs_on(self, dataset: str) -> bool:
        return self.first != 0 and dataset in (self.datasets or [dataset])


class BenchmarkSpec(Spec):
    is_leaderboard: ClassVar[bool] = False
    """Whether each contender is timed end to end, and skipped on the data sets beyond it."""

    alphas: list[Alpha] = Field([0.1], min_length=1)
    models: dict[str, JobSpec] = Field({}, description="In-context models to train first.")
    datasets: dict[str, DataSpec] = {}
    learners: dict[str, ContenderSpec] = Field({}, description="The same as `contenders`.")
    contenders: dict[str, ContenderSpec] = create_optional_field({}, "What is compared.")

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        require_distinct("alphas", self.alphas)
        require_distinct("contenders", [*self.learners, *self.contenders])
        contenders = self.list_contenders()
        if TRUE_INTERVAL in contenders:
            raise InputError("The learner name 'true' is taken by the true interval. Use another.")
        datasets = dict(self.list_datasets())
        if not datasets or not contenders:
            raise InputError("A spec needs a [datasets.NAME] and a [contenders.NAME]. Add them.")
        variant_count = math.prod(map(len, self.variants.values()))
        if (count := variant_count * len(self.list_datasets()) * len(contenders)) > MAX_ENTRY_COUNT:
            raise InputError(
                f"That is {count:,} pairs of a data set and a contender, and the limit is "
                f"{MAX_ENTRY_COUNT:,}. Use smaller grids, or several specs."
            )
        for contender in (self.learners | self.contenders).values():
            for name in contender.datasets or ():
                require_known(name, datasets, "data set")
        if not any(each.runs_on(name) for each in contenders.values() for name in datasets):
            raise InputError("No learner runs on any data set. See their `datasets` and `first`.")
        for name in datasets:
            if len(baselines := self.list_baselines(name)) > 1:
                raise InputError(
                    f"{' and '.join(baselines)} are each a baseline on {name}. Keep `baseline` on "
                    "one of them."
                )
        return self

    def list_datasets(self) -> list[tuple[str, DataSpec]]:
        return list(self.datasets.items())

    def list_fallback_datasets(self) -> list[tuple[str, DataSpec]]:
        """What runs instead if none of the spec's tables is available."""
        return []

    def is_required(self, dataset: str) -> bool:
        """Whether it is an error, and not an omission, if this data set is unavailable."""
        return True

    def list_contenders(self) -> dict[str, ContenderSpec]:
        return self.learners | self.contenders

    def list_baselines(self, dataset: str) -> list[str]:
        """Their names, with replicates counted once."""
        contenders = self.list_contenders().items()
        names = [name for name, each in contenders if each.baseline and each.runs_on(dataset)]
        return list(dict.fromkeys(split_replicate(name)[0] for name in names))

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.create(self)

    def check(self) -> None:
        _ = self.schedule

    def _collect_settings(self, configuration: Mapping[str, Any]) -> dict[str, Any]:
        """Under `data.`, `contender.` and `model.`, so that equal keys can be charted together."""
        settings: dict[str, Any] = {"device": self.device}
        for name, data in self.list_datasets():
            is_named = split_replicate(name)[0] == configuration["dataset"]
            if is_named and data.rows == configuration["rows"]:
                settings |= {"data": data.model_dump(mode="json", exclude={"regimes", "seed"})}
                settings |= {"baseline": "".join(self.list_baselines(name))}
        for name, contender in self.list_contenders().items():
            if split_replicate(name)[0] == configuration["learner"]:
                excluded = {"methods", "datasets", "chunk", "baseline", "seed", "timeout"}
                settings["contender"] = contender.model_dump(mode="json", exclude=excluded)
                settings["contender"]["use"] = split_replicate(contender.use)[0]
                use = contender.use.replace("{dataset}", get_base_name(configuration["dataset"]))
                if use in self.models:
                    settings["model"] = self.models[use].model_dump(mode="json")
        return flatten(settings)
