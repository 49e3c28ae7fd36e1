"""The jackknife collapses where least squares is unstable, and jackknife+ holds."""

from pydantic import Field, PositiveInt

from conformal.methods import as_method
from tasks.benchmark.contenders import Contender
from tasks.benchmark.evaluation import Protocol
from tasks.benchmark.learners import LearnerSpec
from tasks.benchmark.submission import collect_metrics, submit_evaluation
from tasks.engine.spec import Alpha, Count, Spec
from tasks.report.results import Results, summarise
from tasks.studies.shift import figures
from tasks.studies.shift.unstable import GaussianTrials

BY = ("dataset", "learner", "dim", "method", "alpha")
NOTES = [
    "Minimum-norm least squares on Gaussian rows with unit noise (Barber, Candès, Ramdas and "
    "Tibshirani, 2021). With as many columns as rows, the fit on all rows is far worse than those "
    "that leave one out. The jackknife centres their residuals on it, and so undercovers. "
    "Jackknife+ never uses that fit."
]


class UnstableSpec(Spec):
    rows: int = Field(100, ge=2, le=100_000)
    queries: Count = 100
    dims: list[PositiveInt] = Field([5, 50, 95, 100, 105, 200], min_length=1)
    methods: list[str] = Field(["jackknife", "jackknife+"], min_length=1)
    trials: Count = 200
    alpha: Alpha = 0.1

    def check(self) -> None:
        for method in self.methods:
            as_method(method)


def run(spec: UnstableSpec) -> Results:
    learner = LearnerSpec(use="least-squares", options={"fit_intercept": False})
    metrics, failures = collect_metrics(
        [
            submit_evaluation(
                {"dataset": "gaussian", "learner": learner.use, "method": method, "dim": dim},
                GaussianTrials(dim, spec.rows, spec.queries, spec.seed),
                Contender(learner, method),
                Protocol(range(spec.trials), (spec.alpha,), save_interval=spec.trials),
            )
            for dim in sorted(set(spec.dims))
            for method in dict.fromkeys(spec.methods)
        ]
    )
    means = summarise(metrics, BY)
    columns = [
        "dim",
        "method",
        "trials",
        "coverage",
        "coverage_se",
        "guarantee",
        "width",
        "width_se",
    ]
    lowest = means.loc[means.groupby("method", sort=False)["coverage"].idxmin()].to_dict("records")
    cases = [f"{row['coverage']:.1%} for {row['method']} ({row['dim']} columns)" for row in lowest]
    finding = (
        f"With {spec.rows} rows and a target of {100 * (1 - spec.alpha):g}%, the lowest coverage "
        f"is {', '.join(cases)}."
    )
    plots = {"Coverage and width against dimension": figures.plot_by_dimension(means)}
    return Results(
        metrics, BY, {}, plots, NOTES, means[columns], finding=finding, failures=failures
    )
