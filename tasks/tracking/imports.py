"""The only import of MLflow, which must follow the settings that it reads at import time."""

import importlib
import logging
import os
from typing import Any

ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",
    # By default a dead server is retried for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}


def import_mlflow(submodule: str = "") -> Any:
    """Return `mlflow` or one of its submodules. A lazy import could not set `ENVIRONMENT` first."""
    os.environ.update({name: v for name, v in ENVIRONMENT.items() if name not in os.environ})
    module = importlib.import_module(f"mlflow.{submodule}".rstrip("."))
    logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)
    return module
