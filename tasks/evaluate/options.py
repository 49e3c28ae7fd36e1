"""The options of `icj evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from conformal.errors import InputError
from tasks.spreadsheets.sheet import Dialect

DEFAULT_ALPHA = 0.1


@dataclass(frozen=True)
class EvaluateOptions:
    file: str
    target: str
    alphas: Sequence[float] = ()
    """If empty, the levels in the names of the interval columns, or else `DEFAULT_ALPHA`."""
    by: str | None = None
    time: str | None = None
    last_days: float | None = None
    group: str | None = None
    calibration_rows: int | None = None
    cross_validate: bool | None = None
    """If None, whether the file lacks interval columns."""
    model_options: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `PredictOptions` that were given for cross-validation."""
    dialect: Dialect = field(default_factory=Dialect)

    def __post_init__(self) -> None:
        if len(set(self.alphas)) < len(self.alphas):
            raise InputError(f"--alpha repeats a value: {list(self.alphas)}. Give each once.")
        if self.last_days is not None and self.time is None:
            raise InputError("--last-days needs --time, a column of dates.")
