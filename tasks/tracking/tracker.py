"""The MLflow client: experiments, runs and the errors that they raise."""

import math
import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

lazy from sqlalchemy.exc import SQLAlchemyError

from conformal.errors import InputError
from tasks.tracking.database import get_artifact_root, make_sqlite_uri, prepare_database
from tasks.tracking.imports import import_mlflow
from tasks.tracking.markdown import escape_markdown, format_exception
from tasks.workspace.databases import Database
from tasks.workspace.directory import Workspace
from tasks.workspace.processes import LOOPBACK, get_process_identity, is_process_running

VIEW_QUERY = "?workflowType=machine_learning"
DESCRIPTION_TAG = "mlflow.note.content"
HEARTBEAT_SECONDS = 60
HEARTBEAT_TIMEOUT_SECONDS = 30 * HEARTBEAT_SECONDS
"""A run on another host counts as dead after this long without a heartbeat."""
PAGE_SIZE = 1000
REMEDIES = {
    401: "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN",
    403: "Your MLflow user lacks permission. Ask the owner of the experiment or model for EDIT "
    "permission, or choose another name (--set name=NAME)",
}


class TrackingError(InputError):
    """MLflow could not be reached, or refused a request."""

    def __init__(self, message: str, status_code: int | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code


def describe_error(error: BaseException) -> str:
    """Return the message as one line, without the credentials of any URL."""
    return re.sub(r"//[^/@\s]+@", "//", " ".join(str(error).split()))[:200]


def sanitize_key(text: str) -> str:
    """Replace the characters that MLflow refuses in the name of a metric or parameter."""
    return re.sub(r"[^\w\-.:/ ]|\.(?=\.)|^[./]|/(?=[/.]|$)", "_", text)[:250]


def read_all_pages(search: Callable[..., Any]) -> list[Any]:
    """Call one of the client's `search_*` methods until it returns no page token."""
    page = search(max_results=PAGE_SIZE)
    items = list(page)
    while page.token:
        page = search(max_results=PAGE_SIZE, page_token=page.token)
        items += page
    return items


@dataclass(frozen=True)
class Tracker:
    """`MLFLOW_TRACKING_URI`, or else the workspace's own SQLite database."""

    workspace: Workspace
    team_uri: str | None = None
    team_registry_uri: str | None = None

    @classmethod
    def current(cls) -> Tracker:
        workspace, uri = Workspace.current(), os.environ.get("MLFLOW_TRACKING_URI") or None
        if uri == make_sqlite_uri(workspace.root / "mlflow" / "mlflow.db"):
            uri = None
        return cls(workspace, uri, os.environ.get("MLFLOW_REGISTRY_URI") or None)

    @property
    def uri(self) -> str:
        return self.team_uri or make_sqlite_uri(Database(self.workspace, "mlflow").path)

    @property
    def registry_uri(self) -> str:
        return self.team_registry_uri or self.uri

    @property
    def is_remote(self) -> bool:
        return self.uri.startswith(("http:", "https:", "databricks"))

    @property
    def address(self) -> str:
        """The base URL of the web interface, without credentials."""
        if not self.is_remote:
            return f"http://{LOOPBACK}:{self.workspace.get_port('mlflow')}"
        parts = urlsplit(self.uri)
        return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")

    @contextmanager
    def client(self) -> Iterator[Any]:
        """Yield an `MlflowClient`, and raise its failures as TrackingError."""
        mlflow = import_mlflow()
        try:
            yield _connect(self)
        except (mlflow.exceptions.MlflowException, SQLAlchemyError, sqlite3.Error) as error:
            raise self._make_error(error) from error

    def _make_error(self, error: Exception) -> TrackingError:
        cause = describe_error(error)
        status_code = getattr(error, "get_http_status_code", lambda: None)()
        if not self.team_uri and re.search("image is malformed|is not a database", str(error)):
            return TrackingError(str(Database(self.workspace, "mlflow").make_damage_error(cause)))
        if self.is_remote:
            location, remedy = self.address, "Start the server, or correct or unset {}"
        elif self.team_uri:
            location, remedy = "its database", "Check the database, or correct or unset {}"
        else:
            location, remedy = str(Database(self.workspace, "mlflow").path), "Check that file"
        remedy = REMEDIES.get(status_code or 0, remedy.format("MLFLOW_TRACKING_URI"))
        if self.team_registry_uri and status_code not in REMEDIES:
            remedy += ", check MLFLOW_REGISTRY_URI"
        return TrackingError(
            f"MLflow at {location} failed: {cause}\n"
            f"Finished steps are stored. {remedy}, and repeat the command.",
            status_code,
        )

    def search_experiment_ids(self) -> list[str]:
        with self.client() as client:
            return [item.experiment_id for item in read_all_pages(client.search_experiments)]

    def reconcile_runs(self) -> None:
        """Mark this workspace's runs as KILLED if their process has died.

        Raises only if MLflow cannot be used at all. A run that cannot be updated is skipped.
        """
        experiment_ids = self.search_experiment_ids()
        query = "attributes.status = 'RUNNING' and tags.`icj.process` LIKE '%'"
        runs = []
        for start in range(0, len(experiment_ids), PAGE_SIZE):
            with suppress(TrackingError), self.client() as client:
                batch = experiment_ids[start : start + PAGE_SIZE]
                runs += read_all_pages(partial(client.search_runs, batch, query))
        for run in runs:
            with suppress(TrackingError, KeyError, ValueError), self.client() as client:
                if self._is_own_dead_run(run.data.tags):
                    client.set_terminated(run.info.run_id, "KILLED")

    def _is_own_dead_run(self, tags: Mapping[str, str]) -> bool:
        if self.team_uri and tags.get("icj.workspace") != self.workspace.id:
            return False
        is_running = is_process_running(tags["icj.process"])
        if is_running is None:
            return time.time() - float(tags["icj.heartbeat"]) > HEARTBEAT_TIMEOUT_SECONDS
        return not is_running

    def get_artifact_location(self) -> str | None:
        """Return where a new experiment stores its artifacts. None leaves it to MLflow."""
        if not self.team_uri:
            return get_artifact_root(self.workspace)
        return None if self.is_remote else os.environ.get("MLFLOW_DEFAULT_ARTIFACT_ROOT")

    def check_artifact_location(self) -> None:
        """Refuse MLflow's default, ./mlruns, for a run whose working directory is temporary."""
        if not self.is_remote and not self.get_artifact_location():
            raise InputError(
                "With a database as MLFLOW_TRACKING_URI, artifacts go to ./mlruns, and a worker's "
                "directory is temporary. Set MLFLOW_DEFAULT_ARTIFACT_ROOT, or the option `folder`."
            )

    def get_or_create_experiment(self, name: str) -> str:
        with self.client() as client, self.workspace.lock("mlflow"):
            experiment = client.get_experiment_by_name(name)
            if experiment is None:
                tags = {"mlflow.experimentKind": "custom_model_development"}
                return str(client.create_experiment(name, self.get_artifact_location(), tags))
            if experiment.lifecycle_stage == "deleted":
                client.restore_experiment(experiment.experiment_id)
            return str(experiment.experiment_id)

    def create_run(self, experiment: str, name: str, tags: Mapping[str, str]) -> Run:
        owner = {
            "icj.workspace": self.workspace.id,
            "icj.process": get_process_identity(),
            "icj.heartbeat": str(time.time()),
        }
        with self.client() as client:
            run = client.create_run(experiment, tags={**tags, **owner}, run_name=name[:250])
        return Run(self, experiment, run.info.run_id)

    def get_latest_page(self) -> str:
        """Return the URL of the latest experiment's runs, or of the front page."""
        experiment_ids = self.search_experiment_ids()
        with self.client() as client:
            runs = client.search_runs(experiment_ids, max_results=1) if experiment_ids else []
        paths = (f"/#/experiments/{run.info.experiment_id}/runs{VIEW_QUERY}" for run in runs)
        return self.address + "".join(paths)


@cache
def _connect(tracker: Tracker) -> Any:
    if not tracker.team_uri:
        prepare_database(tracker.workspace)
    # A team's database may be new, and two processes that create its tables at once crash.
    with tracker.workspace.lock("mlflow"):
        return import_mlflow().MlflowClient(tracker.uri, tracker.registry_uri)


@dataclass(frozen=True)
class Run:
    tracker: Tracker
    experiment: str
    id: str

    @property
    def url(self) -> str:
        return f"{self.tracker.address}/#/experiments/{self.experiment}/runs/{self.id}{VIEW_QUERY}"

    @contextmanager
    def running(self) -> Iterator[Run]:
        """Send heartbeats during the block, then end the run as FINISHED, FAILED or KILLED."""
        stopped = threading.Event()
        threading.Thread(target=self._send_heartbeats, args=[stopped], daemon=True).start()
        try:
            yield self
        except BaseException as error:
            with suppress(TrackingError):
                if isinstance(error, Exception):
                    self._log_failure(error)
                self.terminate("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        finally:
            stopped.set()
        self.terminate("FINISHED")

    def _log_failure(self, error: Exception) -> None:
        """Put the cause of the failure in the tag `icj.error`, and above the run's description."""
        with self.tracker.client() as client:
            description = client.get_run(self.id).data.tags.get(DESCRIPTION_TAG, "")
        cause = format_exception(error)
        text = f"**Failed:** {escape_markdown(cause)}\n\n{description}"
        self.log(tags={"icj.error": cause, DESCRIPTION_TAG: text})

    def _send_heartbeats(self, stopped: threading.Event) -> None:
        while not stopped.wait(HEARTBEAT_SECONDS):
            with suppress(TrackingError):
                self.log(tags={"icj.heartbeat": time.time()})

    def terminate(self, status: str) -> None:
        with self.tracker.client() as client:
            client.set_terminated(self.id, status)

    def log(
        self,
        params: Mapping[str, Any] = {},
        metrics: Iterable[tuple[str, float, int]] = (),
        tags: Mapping[str, Any] = {},
    ) -> None:
        """Log one batch. Metrics are (name, value, step); MLflow cannot store infinite values."""
        entities, now = import_mlflow().entities, int(time.time() * 1000)
        finite = [(sanitize_key(k), v, now, step) for k, v, step in metrics if math.isfinite(v)]
        with self.tracker.client() as client:
            client.log_batch(
                self.id,
                [entities.Metric(*fields) for fields in finite],
                [entities.Param(sanitize_key(k), str(v)[:6000]) for k, v in params.items()],
                [entities.RunTag(k, str(v)[:5000]) for k, v in tags.items()],
            )

    def log_curve_point(self, name: str, step: int, values: dict[str, float]) -> None:
        """Log a point of a live curve. A failure is ignored, so that training continues."""
        with suppress(TrackingError):
            self.log(metrics=[(f"{name}/{key}", value, step) for key, value in values.items()])

    def log_artifacts(self, directory: Path) -> None:
        with self.tracker.client() as client:
            client.log_artifacts(self.id, str(directory))
