"""What a flow returns, and its reduction to one row for each configuration."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from tasks.engine.steps import StepFuture
lazy from tasks.benchmark.training import read_metadata

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONFIGURATION = ("dataset", "learner", "method", "alpha")
IDENTIFIERS = ("trial", "instance", "replicate")
SIZES = ("alpha", "rows", "queries", "dim")
HEADLINE = ("trials", "coverage", "guarantee", "width", "seconds", "speedup")
OWN_METHOD = "own"
"""The `method` of an interval method's rows."""


class Failure(NamedTuple):
    learner: str
    dataset: str
    message: str

    @staticmethod
    def describe(failures: Sequence[Failure]) -> list[str]:
        """One sentence for each failed contender, with its first message."""
        sentences = []
        for learner in dict.fromkeys(each.learner for each in failures):
            own = [each for each in failures if each.learner == learner]
            datasets = list(dict.fromkeys(each.dataset for each in own if each.dataset))
            location = f" on {datasets[0]}" if datasets else ""
            location += f" and {len(datasets) - 1} more" * (len(datasets) > 1)
            sentences.append(f"{learner} failed{location}: {own[0].message}")
        return sentences


@dataclass(frozen=True)
class Results:
    metrics: pd.DataFrame
    """One row for each trial of each configuration."""
    by: Sequence[str] = CONFIGURATION
    """The columns that make a configuration."""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)
    notes: Sequence[str] = ()
    summary: pd.DataFrame | None = None
    """Replaces the headline columns of `means` in the terminal and at the top of the report."""
    models: dict[str, StepFuture] = field(default_factory=dict)
    """Trained checkpoints to register, by name."""
    finding: str = ""
    """The result in words, which opens the report. Each line is a paragraph."""
    alarms: Sequence[str] = ()
    """The flow's own, beside those on coverage, width and speed."""
    failures: Sequence[Failure] = ()
    medians: Sequence[str] = ()
    """Columns that are summarized by their median, not their mean."""
    expects_infinite: bool = False
    """Whether some configurations are infinite by design, so that this raises no alarm."""

    @cached_property
    def means(self) -> pd.DataFrame:
        return summarise(self.metrics, self.by, self.medians)

    @cached_property
    def warnings(self) -> list[str]:
        """A sentence for each model whose training failed to learn, stored or new."""
        messages = {name: read_metadata(ref).get("warning") for name, ref in self.models.items()}
        return [f"Warning for {name}: {message}" for name, message in messages.items() if message]

    @property
    def headline(self) -> pd.DataFrame:
        if self.summary is not None:
            return self.summary
        columns = dict.fromkeys([*self.by, *HEADLINE, "coverage_se", "width_se", "cached"])
        return self.means[[column for column in columns if column in self.means]]


def summarise(
    metrics: pd.DataFrame, by: Sequence[str] = CONFIGURATION, medians: Sequence[str] = ()
) -> pd.DataFrame:
    """For each configuration: `trials`, and the mean and `<column>_se` of each numeric column.

    The standard error is over the independent unit. That is the instance where there are several,
    since trials of one function are alike, and otherwise the trial. Replicates add their own.
    """
    numeric = metrics.select_dtypes(["number", "bool"]).columns
    columns = [name for name in numeric if name not in (*by, *IDENTIFIERS, *SIZES, "cached")]
    values = metrics.astype(dict.fromkeys(columns, float)).reset_index(drop=True)
    groups = values.groupby(list(by), sort=False, dropna=False, observed=True)
    with np.errstate(invalid="ignore"):
        means = groups[columns].mean()
        errors = _compute_standard_errors(values, groups.ngroup(), columns).set_axis(means.index)
    for name in medians:
        means[name], errors[name] = groups[name].median(), np.nan
    parts = [means, errors.add_suffix("_se")]
    if "trials" not in columns:
        parts.insert(0, groups.size().rename("trials"))
    if "cached" in metrics and "cached" not in by:
        parts.append(groups["cached"].any())
    return pd.concat(parts, axis=1).reset_index()


def _compute_standard_errors(
    values: pd.DataFrame, codes: pd.Series, columns: list[str]
) -> pd.DataFrame:
    def compute_over(units: pd.Series) -> pd.DataFrame:
        return values[columns].groupby([codes, units], dropna=False).mean().groupby(level=0).sem()

    has_replicates = "replicate" in values
    units = values["trial"] if has_replicates and "trial" in values else values.index.to_series()
    if "instance" in values:
        units = values["instance"].where(
            values["instance"].groupby(codes).transform("nunique") > 1, units
        )
    errors = compute_over(units)
    if not has_replicates:
        return errors
    between = compute_over(values["replicate"])
    # Either term may be undefined, as with one trial or one replicate.
    return (errors**2).add(between**2, fill_value=0) ** 0.5
