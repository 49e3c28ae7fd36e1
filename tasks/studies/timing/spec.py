"""Which contenders meet on which problems."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from conformal.errors import InputError
from icl.options import require_known
from tasks.benchmark.learners import LearnerSpec
from tasks.engine.plugins import is_plugin
from tasks.engine.spec import Count, Settings, Spec
from tasks.studies.timing.problem import Problem
lazy from icl.devices import pick_device
lazy from tasks.studies.timing.contenders import CONTENDERS

Axis = Literal["rows", "queries", "dim", "size"]


class SpeedComparison(Settings):
    ours: str
    against: str
    at_least: PositiveFloat = Field(description="The target: their seconds over ours.")
    memory_at_least: PositiveFloat | None = Field(None, description="Their memory over ours.")
    same: bool = Field(False, description="Whether both must give the same intervals.")
    finish: bool = Field(True, description="Whether a slow baseline runs to its end.")
    problem: Problem = Problem()


class Sweep(Settings):
    axis: Axis
    values: list[Any] = Field(min_length=1)
    contenders: list[str] = Field(min_length=1)

    def list_problems(self) -> list[Problem]:
        return [Problem.parse({self.axis: value}) for value in self.values]

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        self.list_problems()
        return self


class TimingSpec(Spec):
    races: dict[str, SpeedComparison] = {}
    sweeps: dict[str, Sweep] = {}
    costs: list[Literal["gpt2", "set", "kernel", "mlp"]] = Field(
        [], description="Learners whose interval is set beside their point prediction."
    )
    repeats: Count = 7
    budget: PositiveFloat = Field(4, description="Seconds after which no further repeat starts.")
    patience: PositiveFloat = Field(1, description="Seconds for a contender in a sweep.")

    def list_entries(self) -> dict[tuple[str, Problem], bool]:
        """Each contender and problem once, and whether it must be finished."""
        entries = {
            (name, problem): False
            for sweep in self.sweeps.values()
            for problem in sweep.list_problems()
            for name in sweep.contenders
        }
        entries |= {(name + end, Problem()): True for name in self.costs for end in ("", "-point")}
        compared: dict[tuple[str, Problem], bool] = {}
        for comparison in self.races.values():
            for key in (
                (comparison.ours, comparison.problem),
                (comparison.against, comparison.problem),
            ):
                compared[key] = comparison.finish or compared.get(key, False)
        return compared | {key: finish for key, finish in entries.items() if key not in compared}

    def check(self) -> None:
        pick_device(self.device)
        if not self.list_entries():
            raise InputError("There is nothing to time. Add a race, a sweep or costs.")
        for name, _ in self.list_entries():
            if is_plugin(name):
                LearnerSpec(use=name).build(self.device)
            else:
                require_known(name, CONTENDERS, "contender")

    def _collect_settings(self, configuration: Mapping[str, Any]) -> dict[str, Any]:
        """A speed-up is against the first baseline, so another one starts a new history."""
        baselines = [r.against for r in self.races.values() if r.ours == configuration["learner"]]
        return {"device": self.device, "against": "".join(baselines[:1])}
