"""The coverage of intervals in production, on the labels that have arrived."""

import tempfile
from pathlib import Path
from typing import Literal

import pandas as pd
from pydantic import Field, PositiveFloat, PositiveInt

from conformal.errors import InputError
from tasks.engine.spec import Alpha, Spec
from tasks.report.results import Results
lazy from tasks.evaluate.example import write_example
lazy from tasks.evaluate.figures import plot_coverage
lazy from tasks.evaluate.options import EvaluateOptions
lazy from tasks.evaluate.outputs import format_tables
lazy from tasks.evaluate.run import Evaluation, evaluate_file
lazy from tasks.spreadsheets.sheet import Dialect

EXAMPLE_NOTE = "These rows are simulated, because the spec has no `file`."


class MonitorSpec(Spec):
    """The keys after `file` are the options of `icj evaluate`."""

    file: str = Field("", description="Has the intervals and the target. Read anew in every run.")
    target: str = ""
    alphas: list[Alpha] = []
    by: str | None = None
    time: str | None = None
    last_days: PositiveFloat | None = None
    group: str | None = None
    calibration_rows: PositiveInt | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None

    def check(self) -> None:
        if bool(self.file) != bool(self.target):
            raise InputError("Set both `file` and `target`, the column of true values.")
        if self.file:
            self.create_options()

    def create_options(self) -> EvaluateOptions:
        values = self.model_dump(exclude=set(Spec.model_fields))
        dialect = Dialect(**{key: values.pop(key) for key in ("encoding", "decimal", "day_first")})
        return EvaluateOptions(**values, cross_validate=False, dialect=dialect)


def run(spec: MonitorSpec) -> Results:
    """No step stores the result, since the file changes between runs."""
    if spec.file:
        evaluation = evaluate_file(spec.create_options())
    else:
        with tempfile.TemporaryDirectory() as directory:
            write_example(path := Path(directory, "example.csv"), spec.seed)
            example = {"file": str(path), "target": "sales", "by": "store", "time": "day"}
            evaluation = evaluate_file(spec.model_copy(update=example).create_options())
    tables = format_tables(evaluation)
    sentences = evaluation.sentences if spec.file else [EXAMPLE_NOTE, *evaluation.sentences]
    return Results(
        _select_metrics(evaluation),
        by=("alpha", "scope", "label"),
        summary=tables.pop("Overall"),
        tables=tables,
        figures=plot_coverage(evaluation),
        notes=evaluation.notes,
        finding="\n".join(sentences),
        alarms=evaluation.alarms,
    )


def _select_metrics(evaluation: Evaluation) -> pd.DataFrame:
    """Of the periods, only the latest with labels, under a name that is the same in every run."""
    table = evaluation.coverage
    is_period = table["scope"] == "period"
    latest = table[is_period & (table["labelled_count"] > 0)].groupby("alpha").tail(1)
    metrics = pd.concat([table[~is_period], latest.assign(label="latest")], ignore_index=True)
    # MLflow plots the first metric by default.
    return metrics[["coverage", *metrics.columns.drop("coverage")]]
