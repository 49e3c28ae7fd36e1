"""Running an experiment from a script or a notebook.

The run has a subprocess of its own. Prefect, MLflow and Dask set environment variables, signal
handlers, logging handlers and threads that cannot all be removed from a process afterwards.
"""

import codecs
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

lazy import pandas as pd
lazy from pydantic_core import to_json

from conformal.errors import InputError
from tasks import errors
lazy from flows.launch import launch
lazy from flows.options import Options
lazy from flows.registry import load_spec

EXPECTED_ERRORS = (
    errors.AlarmError,
    errors.ContenderError,
    errors.DiskFullError,
    errors.RunError,
    InputError,
    OSError,
)
# Like the console script, this imports the project before the caller's `sys.path` applies.
CHILD_CODE = "import sys; sys.path.append(sys.argv[1]); import flows.api; flows.api.run_child()"


@dataclass(frozen=True, eq=False)
class ExperimentResult:
    metrics: pd.DataFrame
    """The contents of metrics.parquet."""
    report: Path
    """The absolute path of report.html."""
    models: dict[str, str]
    """The `models:/NAME/VERSION` URI of each trained model, by its name in the spec."""


def run_experiment(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> ExperimentResult:
    """Run an experiment as `icj run` does, and return its results.

    Args:
        spec: A preset's name, the path of a TOML file, or the spec's values.
        settings: Values by dotted key, as for `--set`. None removes a key.
        options: `fresh`, `remeasure`, `strict`, `dask`, `out` and `folder`.

    Raises:
        InputError: The spec, a setting or an option is invalid.
        RunError: The run failed, or raised an alarm under `strict`. If it still wrote its
            outputs, as when one contender fails, they are in the error's `result`.
    """
    if settings is not None and not isinstance(settings, Mapping):
        raise InputError(f"settings must be a dict such as {{'seed': 1}}; got {settings!r}.")
    request = {"spec": spec, "settings": settings or {}, "options": options, "path": sys.path}
    try:
        encoded = to_json(request, fallback=_convert_value)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot use these values in a spec: {error}") from error
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        (directory / "request.json").write_bytes(encoded)
        status = _run_subprocess(directory)
        if not (directory / "response.json").exists():
            raise errors.RunError(f"The run exited with status {status}; see its output above.")
        response = json.loads((directory / "response.json").read_bytes())
    result = None
    if "report" in response:
        report = Path(response["report"])
        metrics = pd.read_parquet(report.with_name("metrics.parquet"))
        result = ExperimentResult(metrics, report, response.get("models", {}))
    if "error" in response:
        failure = EXPECTED_ERRORS[response["error"]](response["message"])
        if isinstance(failure, errors.RunError):
            failure.result = result
        raise failure
    assert result is not None
    return result


def _convert_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars.
        return value.tolist()
    raise TypeError(f'{value!r} is not a TOML value. Name your own code as "module:name".')


def _run_subprocess(directory: Path) -> int:
    """Run the request in `directory`, relay its output, and return its exit status."""
    root = Path(__file__).parents[1]
    pipe, command = subprocess.PIPE, [sys.executable, "-P", "-u", "-c", CHILD_CODE, root, directory]
    with subprocess.Popen(
        list(map(str, command)), stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
    ) as process:
        threads = [
            threading.Thread(target=_relay_output, args=streams, daemon=True)
            for streams in ((process.stdout, sys.stdout), (process.stderr, sys.stderr))
        ]
        for thread in threads:
            thread.start()
        try:
            return process.wait()
        finally:
            assert process.stdin is not None
            process.stdin.close()  # The subprocess treats this as Ctrl-C.
            process.wait()
            for thread in threads:
                thread.join()


def _relay_output(source: IO[bytes], target: IO[str]) -> None:
    """Copy through `target`, which in a notebook has no file descriptor to inherit."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while chunk := os.read(source.fileno(), 65536):
        target.write(decoder.decode(chunk))
        target.flush()


def _interrupt_at_eof() -> None:
    """Interrupt this process when the caller closes its standard input, or dies."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def run_child() -> None:
    """The entry point of the subprocess: execute request.json, and write response.json."""
    threading.Thread(target=_interrupt_at_eof, daemon=True).start()
    directory = Path(sys.argv[2])
    request = json.loads((directory / "request.json").read_bytes())
    # Appended, so that a tasks.py of the caller does not hide the project's package.
    sys.path += [path for path in request["path"] if path and path not in sys.path]
    response: dict[str, Any]
    try:
        if isinstance(dask := request["options"].get("dask"), int):
            request["options"]["dask"] = str(dask)
        options = Options.parse(request["options"])
        os.chdir(options.folder or ".")
        outcome = launch(load_spec(request["spec"], request["settings"]), options)
        response = {"report": str(outcome.report.absolute()), "models": outcome.models}
    except EXPECTED_ERRORS as error:
        index = next(i for i, kind in enumerate(EXPECTED_ERRORS) if isinstance(error, kind))
        response = {"error": index, "message": str(error)}
        if isinstance(error, errors.RunError) and error.report:
            response["report"] = str(error.report.absolute())
    (directory / "response.json").write_text(json.dumps(response))
