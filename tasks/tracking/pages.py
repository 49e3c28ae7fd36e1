"""MLflow's web interface for the workspace, served on loopback behind the workspace's password."""

import json
import os
import secrets
import socket
import threading
import warnings
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import filelock
lazy import flask
lazy import uvicorn
lazy from starlette.concurrency import run_in_threadpool
lazy from starlette.responses import PlainTextResponse

from tasks.tracking.database import get_artifact_root
from tasks.tracking.imports import import_mlflow
from tasks.tracking.tracker import Tracker

UNAUTHORIZED = "Sign in as icj, with the password that `icj ui` and `icj serve` print."


def serve_pages(tracker: Tracker) -> None:
    """Serve MLflow at `tracker.address` until the process ends. A team's server needs nothing.

    If another process of the workspace is serving it, this one takes over when that one exits.
    """
    if tracker.is_remote:
        return
    workspace = tracker.workspace
    lock = filelock.FileLock(workspace.lock("mlflow-pages").lock_file, thread_local=False)
    listener: socket.socket | None = None
    with suppress(filelock.Timeout):
        lock.acquire(timeout=0)
        listener = workspace.open_listener("mlflow")

    def run_server() -> None:
        with lock.acquire(poll_interval=0.5):
            application = guard_application(lambda: _create_app(tracker), workspace.credentials)
            config = uvicorn.Config(application, log_level="error", lifespan="off")
            uvicorn.Server(config).run([listener or workspace.open_listener("mlflow")])

    threading.Thread(target=run_server, daemon=True).start()


def guard_application(create_app: Callable[[], Any], credentials: str) -> Any:
    """Return an ASGI application that requires HTTP Basic authentication.

    `create_app` is first called for the first authenticated request.
    """
    create_once, lock = cache(create_app), threading.Lock()

    def get_app() -> Any:
        with lock:
            return create_once()

    async def application(scope: Any, receive: Any, send: Any) -> None:
        if not _is_authorized(dict(scope["headers"]).get(b"authorization", b""), credentials):
            handler = PlainTextResponse(
                UNAUTHORIZED, 401, {"WWW-Authenticate": 'Basic realm="icj"'}
            )
        elif "/mlflow/assistant" in scope["path"]:
            # MLflow's assistant starts local programs and calls language models.
            handler = PlainTextResponse("Not found.", 404)
        else:
            handler = await run_in_threadpool(get_app)
        await handler(scope, receive, send)

    return application


def _is_authorized(header: bytes, credentials: str) -> bool:
    """Accept `user:password`, or all of that as the password, which is what Prefect asks for."""
    scheme, _, encoded = header.partition(b" ")
    try:
        given = b64decode(encoded)
    except ValueError:
        return False
    candidates = (given, given.partition(b":")[2])
    is_valid = any(secrets.compare_digest(value, credentials.encode()) for value in candidates)
    return is_valid and scheme.lower() == b"basic"


def _create_app(tracker: Tracker) -> Any:
    """Create the ASGI application of `mlflow ui`, which saves that command's own processes."""
    with warnings.catch_warnings(action="ignore"):
        constants, app_module = (
            import_mlflow("server.constants"),
            import_mlflow("server.fastapi_app"),
        )
    os.environ |= {
        constants.BACKEND_STORE_URI_ENV_VAR: tracker.uri,
        constants.REGISTRY_STORE_URI_ENV_VAR: tracker.registry_uri,
        constants.ARTIFACT_ROOT_ENV_VAR: get_artifact_root(tracker.workspace),
    }
    flask_app = import_mlflow("server").app
    flask_app.after_request(partial(_add_view_defaults, tracker))
    return app_module.create_fastapi_app(flask_app)


def _add_view_defaults(tracker: Tracker, response: Any) -> Any:
    """Append `defaults.html` to the front page. MLflow has no server-side view settings."""
    if flask.request.path == "/" and response.status_code == HTTPStatus.OK:
        ids = json.dumps([int(each) for each in tracker.search_experiment_ids()])
        script = Path(__file__).with_name("defaults.html").read_text(encoding="utf-8")
        response.direct_passthrough = False
        response.data += script.replace("EXPERIMENT_IDS", ids).encode()
        del response.headers["ETag"], response.headers["Last-Modified"]
    return response
