"""Test the ICJ+ paper's assumptions, symmetry and stability, on the shipped transformers."""

import math
from typing import Annotated

import pandas as pd
from pydantic import Field, PositiveInt

from conformal.bounds.icj import proposition_1, theorem_1
from conformal.bounds.split import exact
from tasks.benchmark.contenders import Contender
from tasks.benchmark.evaluation import Protocol
from tasks.benchmark.learners import LearnerSpec
from tasks.benchmark.submission import collect_metrics, submit_evaluation
from tasks.engine.spec import Alpha, Spec
from tasks.engine.steps import Label, read
from tasks.report.results import CONFIGURATION, Results, summarise
from tasks.studies.paper.spec import Architecture, FunctionClass
from tasks.studies.stability import figures
from tasks.studies.stability.measures import Subject, SubjectTrials, permute, perturb

Sizes = Annotated[list[Annotated[int, Field(ge=2)]], Field(min_length=1)]
NOTES = [
    "Proposition 1 assumes bounded rows and weights, and no layer norms, residual paths or "
    "positions. Neither network meets that, so its limits are shown for scale only.",
    "Coverage given a training set is averaged over 64 test rows, with the noise integrated out. "
    "The Beta law is the exact spread for split conformal with as many calibration rows.",
]


class StabilitySpec(Spec):
    architectures: list[Architecture] = Field(["gpt2", "set"], min_length=1)
    classes: list[FunctionClass] = Field(["linear", "relu", "sinusoid"], min_length=1)
    dim: PositiveInt = 1
    alpha: Alpha = 0.1
    sizes: Sizes = Field([10, 20, 50, 100], description="Context rows.")
    permutations: int = Field(100, ge=2, le=100_000)
    trials: int = Field(
        40, ge=2, le=1_000_000, description="Functions, each with one training set."
    )
    attention_norms: list[Annotated[float, Field(ge=0, le=10)]] = Field(
        [0.1, 1], min_length=1, max_length=3, description="Proposition 1's Gamma."
    )
    layers: int = Field(6, ge=1, le=50, description="Proposition 1's R.")

    def subjects(self) -> list[Subject]:
        return [
            Subject(
                kind,
                name,
                self.dim,
                LearnerSpec(use=f"{kind}-{name}-{self.dim}d"),
                self.seed,
                self.device,
            )
            for name in self.classes
            for kind in self.architectures
        ]

    def check(self) -> None:
        for subject in self.subjects():
            subject.learner.check(max(self.sizes), self.dim, self.device)


def run(spec: StabilitySpec) -> Results:
    subjects = {Label(subject.learner.use): subject for subject in spec.subjects()}.items()
    orders = [permute(*pair, spec.sizes, spec.permutations) for pair in subjects]
    changes = [perturb(*pair, spec.sizes, spec.trials) for pair in subjects]
    metrics, failures = collect_metrics(
        [
            submit_evaluation(
                {**subject.names, "method": "jackknife+", "rows": size},
                SubjectTrials(subject, size),
                Contender(subject.learner, device=spec.device),
                Protocol(range(spec.trials), (spec.alpha,), save_interval=spec.trials),
            )
            for _, subject in subjects
            for size in spec.sizes
        ]
    )
    spreads = read(orders)
    moves = summarise(read(changes), ("dataset", "learner", "change", "rows"))
    limits = pd.DataFrame(
        {
            f"Proposition 1, Gamma {norm:g}": {
                n: proposition_1(n, norm, spec.layers).threshold for n in spec.sizes
            }
            for norm in spec.attention_norms
        }
    )
    medians = spreads.groupby(["dataset", "learner", "rows"], sort=False).median().reset_index()
    return Results(
        metrics,
        (*CONFIGURATION, "rows"),
        tables={
            "Median spread over orders": medians,
            "Stability": moves.join(limits, on="rows"),
            "Coverage given the training set": _tabulate_coverage(metrics, spec),
        },
        figures={
            "Figure 3: spread over orders": figures.plot_boxes(spreads, ["spread", "over error"]),
            "Stability": figures.plot_moves(moves, limits),
            "Coverage given the training set": figures.plot_boxes(
                metrics, ["coverage"], 1 - spec.alpha
            ),
        },
        notes=NOTES,
        finding=_describe(metrics, spreads, spec),
        failures=failures,
    )


def _describe(metrics: pd.DataFrame, spreads: pd.DataFrame, spec: StabilitySpec) -> str:
    size = max(spec.sizes)
    fractions = spreads[spreads["rows"] == size].groupby("learner")["over error"].median()
    coverage = metrics[metrics["rows"] == size].groupby("learner")["coverage"].mean()
    return "\n".join(
        f"With {size} rows, reordering them moves a prediction of {name} by {fractions[name]:.1%} "
        f"of its error, and ICJ+ covers {value:.1%} against a target of "
        f"{100 * (1 - spec.alpha):g}%."
        for name, value in coverage.items()
    )


def _tabulate_coverage(metrics: pd.DataFrame, spec: StabilitySpec) -> pd.DataFrame:
    groups = metrics.groupby(["dataset", "learner", "rows"], sort=False)["coverage"]
    table = groups.agg(["mean", "std"]).assign(**{"5% point": groups.quantile(0.05)}).reset_index()
    density = 1 / (spec.subjects()[0].prior().noise * math.sqrt(2 * math.pi))
    norm = min(spec.attention_norms)
    laws = {
        n: {
            "Beta law's 5% point": 1 - exact(n, spec.alpha).threshold,
            "Theorem 1's minimum": 1
            - theorem_1(n, norm, spec.layers, density, spec.alpha).threshold,
        }
        for n in spec.sizes
    }
    return table.join(pd.DataFrame(laws).T, on="rows")
