"""Running a benchmark's schedule: train its models, then score each contender on each data set."""

from dataclasses import dataclass, replace

import pandas as pd

from conformal.methods import as_method
from tasks.benchmark.evaluation import Protocol
from tasks.benchmark.functions import FunctionTrials
from tasks.benchmark.intervals import score_true_intervals
from tasks.benchmark.learners import LearnerSpec, Trained
from tasks.benchmark.schedule import OWN_METHOD, Entry, Section
from tasks.benchmark.spec import TRUE_INTERVAL, BenchmarkSpec
from tasks.benchmark.submission import StoredFits, Submission, collect_metrics, submit_evaluation
from tasks.benchmark.training import train_model
from tasks.engine.grid import split_replicate
from tasks.engine.steps import Label, StepFuture
from tasks.report.results import Failure, Results

BY = ("dataset", "regime", "approach", "learner", "method", "alpha", "rows", "dim")
PAPER_NAMES = {"jackknife+": "J+", "jackknife+ab": "J+aB", "cv+": "CV+"}
CLOSED_FORM = ("ridge", "least-squares", "bayes")
RETRAINING_CHUNK_SIZE, CHEAP_SAVE_INTERVAL = 16, 32


@dataclass(frozen=True)
class Benchmark:
    results: Results
    """Metrics, models, failures and omissions. A study adds its own figures and text."""
    submissions: list[Submission]


def run_benchmark(spec: BenchmarkSpec) -> Benchmark:
    models = {name: train_model(Label(name), job, spec.device) for name, job in spec.models.items()}
    submissions = []
    for section in spec.schedule.sections:
        for entry in section.entries:
            submissions += _submit_entry(spec, section, entry, models)
        dataset = section.dataset
        if isinstance(dataset, FunctionTrials) and dataset.prior.has_instances():
            submissions += [] if spec.is_leaderboard else [_submit_truth(spec, section, dataset)]
    metrics, failures = collect_metrics(submissions)
    for name in list(models):
        if message := models[name].get_failure():
            failures.append(Failure(name, "", message))
            del models[name]
    results = Results(_add_speedups(spec, metrics), BY, models=models, failures=failures)
    if skipped := spec.schedule.skipped:
        groups = pd.DataFrame(skipped).groupby(["learner", "reason"], sort=False)["dataset"]
        results.tables["Skipped"] = groups.agg(
            lambda names: ", ".join(names.unique())
        ).reset_index()
    return Benchmark(results, submissions)


def _submit_entry(
    spec: BenchmarkSpec, section: Section, entry: Entry, models: dict[str, StepFuture]
) -> list[Submission]:
    is_cheap = entry.is_in_context or entry.spec.use in CLOSED_FORM
    protocol = Protocol(
        range(entry.spec.count_trials(section.spec)),
        tuple(spec.alphas),
        ("seconds", "crps", "slab") if spec.is_leaderboard else ("seconds",),
        CHEAP_SAVE_INTERVAL if is_cheap and entry.stores_predictions else 1,
    )
    chunk_size = entry.spec.chunk or (None if is_cheap else RETRAINING_CHUNK_SIZE)
    fits, submissions = StoredFits(section.dataset, protocol, chunk_size), []
    for method_name, contender in entry.contenders.items():
        assert isinstance(contender.learner, LearnerSpec)
        if (use := contender.learner.use) in models:
            trained = Trained(models[use], spec.models[use].architecture, entry.spec.timeout)
            contender = replace(contender, learner=trained)
        approach = PAPER_NAMES.get(name := as_method(contender.method).name, name)
        approach = f"IC{approach}" if entry.is_in_context and approach[:2] == "J+" else approach
        labels = {"dataset": section.name, "learner": entry.name, "method": method_name}
        labels["approach"] = OWN_METHOD if method_name == OWN_METHOD else approach
        if entry.stores_predictions:
            submissions.append(fits.submit(labels, contender))
        else:
            submissions.append(
                submit_evaluation(labels, section.dataset, contender, protocol, chunk_size)
            )
    return submissions


def _submit_truth(spec: BenchmarkSpec, section: Section, dataset: FunctionTrials) -> Submission:
    trials = range(section.spec.instances * section.spec.trials)
    step = score_true_intervals(Label(section.name), dataset, trials, tuple(spec.alphas))
    labels = {"dataset": section.name, "learner": TRUE_INTERVAL, "method": TRUE_INTERVAL}
    return Submission(labels | {"approach": "true interval"}, [step])


def _add_speedups(spec: BenchmarkSpec, metrics: pd.DataFrame) -> pd.DataFrame:
    """The baseline's mean seconds over each contender's, on the trials that both ran."""
    metrics = metrics.assign(cached=metrics.reindex(columns=["cached"])["cached"].eq(True))
    baselines = {
        split_replicate(section.name)[0]: (
            split_replicate(entry.name)[0],
            next(iter(entry.contenders)),
        )
        for section in spec.schedule.sections
        for entry in section.entries
        if entry.spec.baseline
    }
    keys = zip(metrics["dataset"], metrics["learner"], metrics["method"], strict=True)
    is_baseline = [baselines.get(dataset) == (name, method) for dataset, name, method in keys]
    if not any(is_baseline):
        return metrics
    trial_keys = ["dataset", "rows", "trial"]
    theirs = metrics[is_baseline].groupby(trial_keys)["seconds"].mean().rename("theirs")
    paired = metrics.join(theirs, on=trial_keys)
    paired["seconds"] = paired["seconds"].where(paired["theirs"].notna())
    means = paired.groupby(["dataset", "rows", "learner", "method"])[
        ["theirs", "seconds"]
    ].transform("mean")
    return metrics.assign(speedup=means["theirs"] / means["seconds"])
