"""Submitting the steps of contenders on data sets, and collecting their metrics and failures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from conformal.methods import as_method
from conformal.plans import AllRows, Plan
from tasks.benchmark.contenders import Contender
from tasks.benchmark.evaluation import Protocol, evaluate_trials
from tasks.benchmark.fits import fit_subsets
from tasks.benchmark.intervals import score_predictions
from tasks.benchmark.metrics import EXAMPLES
from tasks.benchmark.trials import Dataset
from tasks.engine.grid import split_replicate
from tasks.engine.isolation import stop_worker
from tasks.engine.steps import Label, StepFuture
from tasks.errors import ContenderError
from tasks.report.results import Failure


@dataclass(frozen=True)
class Submission:
    """The steps of one contender on one data set."""

    labels: Mapping[str, Any]
    """Columns of its rows: at least `learner`."""
    steps: Sequence[StepFuture]
    timed_steps: Sequence[StepFuture] = ()
    """The steps that its seconds come from."""

    def get_failure(self) -> str | None:
        return next(filter(None, (step.get_failure() for step in self.steps)), None)

    def read_metrics(self) -> pd.DataFrame:
        frame = pd.concat([step.read() for step in self.steps], ignore_index=True)
        if "seconds" in frame:
            frame["cached"] = any(step.cached for step in self.timed_steps)
        return self._add_labels(frame)

    def read_examples(self) -> pd.DataFrame:
        """The rows and endpoints of the first 1-D trials; empty for other data."""
        has_examples = (self.steps[0].directory / f"{EXAMPLES}.parquet").exists()
        return self._add_labels(self.steps[0].read(EXAMPLES) if has_examples else pd.DataFrame())

    def _add_labels(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame.assign(**self.labels)[list(dict.fromkeys([*self.labels, *frame]))]


def _create_label(labels: Mapping[str, Any]) -> Label:
    words = (value if isinstance(value, str) else f"{key}={value}" for key, value in labels.items())
    return Label(" ".join(dict.fromkeys(words)))


def _split_trials(trials: range, chunk_size: int | None) -> list[range]:
    size = chunk_size or len(trials)
    return [trials[start : start + size] for start in range(0, len(trials), size)]


def submit_evaluation(
    labels: Mapping[str, Any],
    dataset: Dataset,
    contender: Contender,
    protocol: Protocol,
    chunk_size: int | None = None,
) -> Submission:
    """Any contender on any data set. Each chunk of trials is one task."""
    steps = [
        evaluate_trials(_create_label(labels), dataset, contender, replace(protocol, trials=trials))
        for trials in _split_trials(protocol.trials, chunk_size)
    ]
    return Submission(labels, steps, steps)


@dataclass
class StoredFits:
    """One learner on a numeric data set. Each plan is fitted once, for every method and level."""

    dataset: Dataset
    protocol: Protocol
    chunk_size: int | None = None
    example_count: int = 1
    _fits: dict[tuple[Plan, str], list[StepFuture]] = field(default_factory=dict)

    def submit(self, labels: Mapping[str, Any], contender: Contender) -> Submission:
        method, label = as_method(contender.method), _create_label(labels)
        fits = self._submit_fits(label, contender, method.plan)
        centers = (
            self._submit_fits(label, contender, AllRows()) if method.centred_on_all_rows else []
        )
        scores = score_predictions(
            label, self.dataset, contender, fits, centers, self.protocol.alphas, self.example_count
        )
        return Submission(labels, [scores], fits)

    def _submit_fits(self, label: Label, contender: Contender, plan: Plan) -> list[StepFuture]:
        # Both scores need only a mean, so they share their stored predictions.
        score = "absolute" if contender.score == "signed" else contender.score
        if (plan, score) not in self._fits:
            fitted = Contender(
                contender.learner, score=score, device=contender.device, seed=contender.seed
            )
            self._fits[plan, score] = [
                fit_subsets(label, self.dataset, fitted, plan, trials, self.protocol.save_interval)
                for trials in _split_trials(self.protocol.trials, self.chunk_size)
            ]
        return self._fits[plan, score]


def collect_metrics(submissions: Iterable[Submission]) -> tuple[pd.DataFrame, list[Failure]]:
    """The rows of the submissions that finished, and the failures of the others."""
    frames, failures = [], []
    for submission in submissions:
        if message := submission.get_failure():
            labels = submission.labels
            failures.append(Failure(labels["learner"], labels.get("dataset", ""), message))
        else:
            frames.append(submission.read_metrics())
    stop_worker()
    failures = list(dict.fromkeys(failures))
    if not frames:
        raise ContenderError("\n".join(["Every contender failed.", *Failure.describe(failures)]))
    return pool_replicates(pd.concat(frames, ignore_index=True)), failures


def pool_replicates(metrics: pd.DataFrame) -> pd.DataFrame:
    """Move the seeds of a grid from the names of data sets and learners to `replicate`.

    `data_replicate` has the data set's seed alone: trials are shared only where it is equal.
    """
    seeds = pd.Series("", metrics.index)
    for column in [name for name in ("dataset", "learner") if name in metrics]:
        parts = {name: split_replicate(name) for name in metrics[column].unique()}
        own = metrics[column].map({name: part[1] for name, part in parts.items()})
        seeds += " " + own
        if column == "dataset" and (own != "").any():
            metrics["data_replicate"] = own
        metrics[column] = metrics[column].map({name: part[0] for name, part in parts.items()})
    seeds = seeds.str.strip()
    return metrics.assign(replicate=seeds) if (seeds != "").any() else metrics
