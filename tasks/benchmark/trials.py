"""A trial is one training set with its test sets. A data set is a generator of trials."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from conformal.arrays import Floats, Ints, Table
from tasks.engine.code_digest import code_digest


@dataclass(frozen=True)
class QuerySet:
    """Test rows, and how the intervals for them are requested and scored. It gives one row."""

    X: Table
    y: Floats | None
    """None if only `compute_coverage` is known."""
    labels: Mapping[str, Any] = field(default_factory=dict)
    """Columns of its row of metrics, such as `regime`."""
    has_guarantee: bool = True
    """False if the rows break the assumption of the method's theorem."""
    compute_coverage: Callable[[Floats, Floats], Floats] | None = None
    """Lower and upper endpoints [Q] -> each row's exact probability of coverage."""
    row_weights: Floats | None = None
    """[Q]: the weight of each row in the mean coverage."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of `predict_interval`, such as `likelihood_ratio`."""


@dataclass(frozen=True)
class Trial:
    index: int
    seed: int
    """Seeds the contender's shuffle, bags and learner."""
    X: Table
    y: Floats
    query_sets: Sequence[QuerySet]
    labels: Mapping[str, Any] = field(default_factory=dict)
    """Columns of all its rows of metrics, such as `instance`."""
    groups: Ints | None = None
    by: Callable[[Table], Any] | None = None
    bounds: tuple[float | None, float | None] | None = None

    @property
    def queries(self) -> Table:
        """The rows of the first set."""
        return self.query_sets[0].X


@dataclass(frozen=True)
class Dataset:
    """A subclass is a frozen dataclass whose fields determine its trials."""

    def draw_trial(self, index: int) -> Trial:
        raise NotImplementedError

    def fingerprint(self) -> Any:
        code = code_digest([type(self).__module__])
        return [type(self).__name__, [getattr(self, each.name) for each in fields(self)], code]
