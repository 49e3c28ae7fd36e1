"""Weighted split and JAW on the airfoil table, beside their authors' results."""

from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import Field

from conformal.arrays import Floats
from conformal.bounds import dkw, split
from tasks.benchmark.contenders import Contender
from tasks.benchmark.evaluation import Protocol
from tasks.benchmark.learners import LearnerSpec
from tasks.benchmark.submission import StoredFits, collect_metrics, submit_evaluation
from tasks.engine.spec import Alpha, Count, Spec
from tasks.engine.steps import seed_for
from tasks.report.results import Results, summarise
from tasks.studies.shift import figures
from tasks.studies.shift.airfoil import JAW, SPLIT, JawTrials, SplitTrials, tilt
from tasks.studies.shift.airfoil_table import load_airfoil
from tasks.studies.shift.tilts import KNOWN, UNWEIGHTED

BY = ("dataset", "strength", "learner", "method", "weighting", "alpha")
CHUNK_SIZE, SAVE_INTERVAL = 1250, 250
MEDIANS = ("median_width",)
"""It is infinite in some trials, so the authors report its median."""
PUBLISHED = pd.DataFrame(
    [
        (SPLIT, 0, "split", UNWEIGHTED, 0.902, 16.09),
        (SPLIT, 1, "split", UNWEIGHTED, 0.822, 16.08),
        (SPLIT, 1, "split", KNOWN, 0.909, 20.94),
        (SPLIT, 1, "split", "logistic", 0.910, 20.93),
        (SPLIT, 1, "split", "forest", 0.910, 19.84),
        (JAW, 0.85, "split", UNWEIGHTED, 0.813, np.nan),
        (JAW, 0.85, "jackknife", UNWEIGHTED, 0.812, np.nan),
        (JAW, 0.85, "jackknife+", UNWEIGHTED, 0.843, np.nan),
        (JAW, 0.85, "cv+", UNWEIGHTED, 0.854, np.nan),
        (JAW, 0.85, "jackknife+", KNOWN, 0.933, np.nan),
        (JAW, 0.85, "jackknife+", "logistic", 0.935, np.nan),
    ],
    columns=["dataset", "strength", "method", "weighting", "authors_coverage", "authors_width"],
).assign(alpha=0.1)


class AirfoilSpec(Spec):
    file: Path | None = Field(None, description="The table; by default OpenML's copy.")
    alpha: Alpha = 0.1
    trials: Count = Field(5000, description="Of weighted split with the true ratio.")
    logistic_trials: Count | Literal[0] = 5000
    forest_trials: Count | Literal[0] = 5000
    jaw_trials: Count | Literal[0] = 100
    jaw_learner: LearnerSpec = LearnerSpec(use="forest", options={"n_estimators": 20})

    def check(self) -> None:
        load_airfoil(self.file)
        self.jaw_learner.check_regressor(200, 5, self.device)


def run(spec: AirfoilSpec) -> Results:
    X, y = load_airfoil(spec.file)
    counts = {KNOWN: spec.trials, "logistic": spec.logistic_trials, "forest": spec.forest_trials}
    seed = seed_for(spec.seed, SPLIT)
    split = Contender(LearnerSpec(use="least-squares"), "split", shuffle=False)
    submissions = [
        submit_evaluation(
            {"dataset": SPLIT, "learner": "least-squares", "method": "split"},
            SplitTrials(X, y, weighting, seed),
            split,
            Protocol(range(count), (spec.alpha,), save_interval=SAVE_INTERVAL),
            CHUNK_SIZE,
        )
        for weighting, count in counts.items()
        if count
    ]
    dataset = JawTrials(X, y, seed_for(spec.seed, JAW))
    fits = StoredFits(dataset, Protocol(range(spec.jaw_trials), (spec.alpha,)))
    for method in ["split", "jackknife", "jackknife+", "cv+"] if spec.jaw_trials else []:
        labels = {"dataset": JAW, "learner": spec.jaw_learner.use, "method": method}
        submissions.append(
            fits.submit(labels, Contender(spec.jaw_learner, method, device=spec.device))
        )
    metrics, failures = collect_metrics(submissions)
    summary = _join_published(metrics)
    plots = {"Coverage over trials": figures.plot_coverage_spread(metrics, summary)}
    notes = [
        f"{SPLIT} is the protocol of Tibshirani, Barber, Candès and Ramdas (2019), and {JAW} that "
        "of Prinster, Liu and Saria (2022). The former ran 5,000 trials of every case; `trials` "
        "gives the counts here. The latter's lower end is one rank too low, so exact JAW covers "
        "a little less than theirs. Estimated weights make the guarantee approximate.",
        _describe_bounds(tilt(X), len(y) // 4 + 1, spec.alpha),
    ]
    own = summary[summary["dataset"] == SPLIT].set_index(["strength", "weighting"])["coverage"]
    finding = (
        f"Under the shift, split conformal covers {own[1, UNWEIGHTED]:.1%} without weights and "
        f"{own[1, KNOWN]:.1%} with the true ones, against a target of {100 * (1 - spec.alpha):g}%."
    )
    return Results(
        metrics, BY, {}, plots, notes, summary, finding=finding, failures=failures, medians=MEDIANS
    )


def _join_published(metrics: pd.DataFrame) -> pd.DataFrame:
    means = summarise(metrics, BY, MEDIANS)
    columns = ["dataset", "strength", "method", "weighting", "trials", "coverage", "coverage_se"]
    columns += ["authors_coverage", "median_width", "authors_width", "infinite_share"]
    return means.astype({"strength": float}).merge(PUBLISHED, how="left")[columns]


def _describe_bounds(weights: Floats, rows: int, alpha: float) -> str:
    bound = float(weights.max() / weights.mean())
    norm = float(np.sqrt(np.mean(weights**2)) / weights.mean())
    return (
        f"Over the table, the ratio has B = {bound:.3f} and K = {norm:.3f}. For weighted split "
        f"with {rows} calibration rows, Theorem 1 gives {dkw.theorem_1(rows, bound, alpha)}; the "
        f"sharper bound gives {split.weighted(rows, bound, alpha)}."
    )
