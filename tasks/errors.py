"""Failures of a run that are not mistakes in its input. The command prints each as one message."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from conformal.errors import InputError


class UnavailableError(InputError):
    """A package, a download or enough rows are missing. An optional entry is then skipped."""


class RunError(RuntimeError):
    """A run could not finish, or its results fail a check."""

    def __init__(self, message: str, report: Path | None = None) -> None:
        super().__init__(message)
        self.report = report
        """The run's report.html, if it wrote its outputs."""
        self.result: object = None
        """From `flows.run_experiment`, the `ExperimentResult` of such a run."""


class AlarmError(RunError):
    """A strict run raised an alarm. Its outputs are complete."""


class ContenderError(RunError):
    """A contender failed. The outputs hold the results of the others."""


class DiskFullError(RunError):
    """The workspace's disk has no space left."""


@contextmanager
def attribute_errors(kind: type[Exception] = ContenderError) -> Iterator[None]:
    """Turn whatever a contender's code raises into a `kind` of one line."""
    try:
        yield
    except kind:
        raise
    except (Exception, SystemExit) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        text = " ".join(str(error).split())[:300]
        location = f"{Path(frame.filename).name}, line {frame.lineno}"
        raise kind(f"{type(error).__name__}: {text} ({location})") from error
