"""Every method with and without weights, under synthetic shifts of growing strength."""

from dataclasses import replace
from typing import Annotated, Literal

import pandas as pd
from pydantic import Field, NonNegativeInt, PositiveInt

from conformal.errors import InputError
from conformal.methods import METHODS, Full, as_method
from tasks.benchmark.contenders import Contender
from tasks.benchmark.evaluation import Protocol
from tasks.benchmark.learners import LearnerSpec
from tasks.benchmark.priors import PriorSpec
from tasks.benchmark.submission import StoredFits, Submission, collect_metrics, submit_evaluation
from tasks.engine.spec import Alpha, Count, Spec
from tasks.report.results import Results, summarise
from tasks.studies.shift import figures
from tasks.studies.shift.tilts import CAP, KNOWN, UNWEIGHTED, ShiftTrials, Tilt

BY = ("dataset", "strength", "learner", "method", "weighting", "alpha")
SAVE_INTERVAL = 16
NOTES = [
    "Training rows have x ~ N(0, 1), and every trial draws a new function. The unbounded shift has "
    f"the ratio exp(strength x), so new rows have x ~ N(strength, 1); the bounded one stops "
    f"growing at x = {CAP:g}. Coverage is exact at each query, since the noise is known.",
    "Weights buy coverage with width, and where the training rows give out, with infinite "
    "intervals. Those count as covered; `infinite_share` is their fraction, and "
    "`finite_width` omits them.",
]


class ShiftLearner(LearnerSpec):
    trials: Count = 100
    full_trials: NonNegativeInt | None = None
    """Fewer trials for full conformal, where it needs a grid of fits for every query."""
    full_queries: PositiveInt | None = None

    def get_learner(self, prior: str) -> LearnerSpec:
        values = self.model_dump(include=set(LearnerSpec.model_fields))
        return LearnerSpec.parse(values | {"use": self.use.replace("{prior}", prior)})


class ShiftSpec(Spec):
    prior: Literal["linear", "quadratic", "cubic", "relu", "sinusoid"] = "sinusoid"
    strengths: list[Annotated[float, Field(gt=0, le=6)]] = Field([0.5, 1, 2], min_length=1)
    rows: int = Field(100, ge=2, le=100_000)
    queries: Count = Field(16, description="For each trial and shift.")
    alpha: Alpha = 0.1
    methods: list[str] = Field(list(METHODS), min_length=1)
    grid: int = Field(
        32, ge=16, le=100_000, description="Trial labels a query, for full conformal."
    )
    learners: dict[str, ShiftLearner] = Field({"ridge": ShiftLearner(use="ridge")}, min_length=1)

    def check(self) -> None:
        methods = [as_method(name) for name in self.methods]
        if len(set(methods)) < len(methods) or len(set(self.strengths)) < len(self.strengths):
            raise InputError("Name each method and each strength once.")
        for learner in [each.get_learner(self.prior) for each in self.learners.values()]:
            learner.check_regressor(self.rows + (Full() in methods), 1, self.device)


def run(spec: ShiftSpec) -> Results:
    tilts = [
        Tilt(0, False),
        *(Tilt(s, bounded) for bounded in (True, False) for s in spec.strengths),
    ]
    dataset = ShiftTrials(PriorSpec(spec.prior, 1), tilts, spec.rows, spec.queries, spec.seed)
    submissions = [each for name in spec.learners for each in _submit(spec, name, dataset)]
    metrics, failures = collect_metrics(submissions)
    means = summarise(metrics, BY)
    plots = {
        f"Coverage, {name} shift": figures.plot_coverage_by_strength(means, name)
        for name in ("unbounded", "bounded")
    }
    methods = list(means["method"].unique())
    shown = "jackknife+" if "jackknife+" in methods else methods[0]
    chosen = means[means["method"] == shown]
    plots[f"What weights cost {shown}"] = figures.plot_cost_of_weights(chosen)
    if shown != Full.name:
        own = [s for s in submissions if s.labels["method"] == shown and not s.get_failure()]
        examples = pd.concat([each.read_examples() for each in own])
        plots[f"Extrapolation, {shown}"] = figures.plot_coverage_by_position(examples, spec.alpha)
    columns = [*BY[:-1], "coverage", "coverage_se", "guarantee", "finite_width", "infinite_share"]
    summary = chosen[chosen["dataset"] != "bounded"][[*columns, "effective_rows"]]
    strongest = summary[summary["strength"] == max(spec.strengths)]
    outcome = strongest.groupby("weighting")[["coverage", "infinite_share"]].mean()
    finding = (
        f"Under the strongest unbounded shift, {shown} covers "
        f"{outcome['coverage'][UNWEIGHTED]:.1%} without weights and "
        f"{outcome['coverage'][KNOWN]:.1%} with them, against a target of "
        f"{100 * (1 - spec.alpha):g}%. The weights make {outcome['infinite_share'][KNOWN]:.0%} of "
        "the intervals infinite. These are means over the learners."
    )
    return Results(metrics, BY, {}, plots, NOTES, summary, finding=finding, failures=failures)


def _submit(spec: ShiftSpec, name: str, dataset: ShiftTrials) -> list[Submission]:
    settings = spec.learners[name]
    contender = Contender(settings.get_learner(spec.prior), device=spec.device)
    protocol = Protocol(range(settings.trials), (spec.alpha,), save_interval=SAVE_INTERVAL)
    fits = StoredFits(dataset, protocol, example_count=settings.trials)
    submissions = [
        fits.submit({"learner": name, "method": method}, replace(contender, method=method))
        for method in spec.methods
        if method != Full.name
    ]
    if Full.name in spec.methods and settings.full_trials != 0:
        submissions.append(
            submit_evaluation(
                {"learner": name, "method": Full.name},
                replace(dataset, query_limit=settings.full_queries),
                replace(contender, method=Full(spec.grid)),
                replace(protocol, trials=protocol.trials[: settings.full_trials]),
            )
        )
    return submissions
