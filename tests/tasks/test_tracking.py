"""The workspace's MLflow database, and a team's servers."""

import json
import shutil
import sqlite3
import tarfile
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from conformal.errors import InputError
from icl import InContextRegressor
from tasks.tracking import tracker as tracker_module
from tasks.tracking.database import make_sqlite_uri, prepare_database
from tasks.tracking.imports import import_mlflow
from tasks.tracking.mlflow_logging import name_configurations
from tasks.tracking.pages import guard_application
from tasks.tracking.registry import download_checkpoint, download_model, register_model
from tasks.tracking.tracker import Tracker, TrackingError
from tasks.workspace.databases import Database, read_revision
from tasks.workspace.directory import Workspace
from tasks.workspace.processes import get_process_identity
from tasks.workspace.runs import read_run_records

RELEASED_WORKSPACE = Path(__file__).parents[1] / "fixtures" / "workspace-0.1.0.tar.xz"
DEAD_PROCESS = f"{get_process_identity().rsplit('_', 1)[0]}_-100"


@pytest.fixture(autouse=True)
def working_directory(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(path := tmp_path_factory.mktemp("working"))
    return path


def extract_workspace(root):
    """Extract a workspace of icj 0.1.0, which ran the spec `tiny` at another path."""
    with tarfile.open(RELEASED_WORKSPACE) as archive:
        archive.extractall(root, filter="data")
    return Workspace(root)


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def create_run(tracker, name="example"):
    return tracker.create_run(tracker.get_or_create_experiment(name), "run", {})


def register_text(run, text):
    def save_model(directory):
        (directory / "marker").write_text(text)
        return directory

    return register_model(run, "text", text, save_model)


def read_text(uri):
    return (download_model(uri, "marker") / "marker").read_text()


@pytest.fixture
def team_uri(tmp_path, monkeypatch):
    extract_workspace(tmp_path / "team")
    uri = make_sqlite_uri(tmp_path / "team" / "mlflow" / "mlflow.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    return uri


def test_new_database_in_a_path_with_url_characters(tmp_path, monkeypatch, working_directory):
    root = tmp_path / "a%20b?c#d"
    monkeypatch.setenv("ICJ_HOME", str(root))
    tracker = Tracker.current()
    directory = tracker.workspace.get_directory("mlflow")
    (directory / "mlflow.partial-killed").write_text("not a database")
    assert read_text(register_text(create_run(tracker), "first")) == "first"
    assert {path.name for path in directory.iterdir()} == {"mlflow.db", "schema.json", "artifacts"}
    assert len(list(directory.rglob("marker"))) == 1
    assert directory.stat().st_mode & 0o077 == 0
    assert list(tmp_path.iterdir()) == [root] and not list(working_directory.iterdir())
    assert not (root / "backups").exists()


def test_released_workspace_keeps_history_and_models_when_moved(tmp_path, monkeypatch):
    root = extract_workspace(tmp_path / "first").root
    addresses = set()
    for number, name in enumerate(["first", "second %20?"], start=1):
        root = root.rename(tmp_path / name)
        monkeypatch.setenv("ICJ_HOME", str(root))
        tracker = Tracker.current()
        model = InContextRegressor(download_checkpoint("models:/tiny/1"))
        assert model.fit([[0.0], [1.0]], [0.0, 1.0]).predict([[0.5]]).shape == (1,)
        assert register_text(create_run(tracker, "tiny"), str(number)) == f"models:/text/{number}"
        assert read_text("models:/text/1") == "1"
        assert len(list(root.glob("mlflow/artifacts/**/marker"))) == number
        assert list(tmp_path.iterdir()) == [root]
        addresses.add(tracker.address)
    with tracker.client() as client:
        (parent,) = client.search_runs(["1"], "params.name = 'tiny'")
        assert "metrics.parquet" in [
            file.path for file in client.list_artifacts(parent.info.run_id)
        ]
    assert [(r.name, r.status) for r in read_run_records(tracker.workspace)] == [("tiny", "passed")]
    assert len(addresses) == 1 and len(list(root.glob("backups/mlflow-*.db"))) == 2


def test_old_schema_is_backed_up_and_migrated(home):
    from alembic import command

    path = Database(extract_workspace(home), "mlflow").path
    prepare_database(Workspace.current())
    current_revision = read_revision(path)
    shutil.rmtree(home / "backups")
    config = import_mlflow("store.db.utils")._get_alembic_config(make_sqlite_uri(path))
    command.downgrade(config, "-1")
    old_revision = read_revision(path)
    assert (download_checkpoint("models:/tiny/latest") / "model.safetensors").exists()
    (backup,) = home.glob("backups/*")
    assert read_revision(backup) == old_revision != current_revision == read_revision(path)
    count = "SELECT COUNT(*) FROM metrics"
    assert execute_sql(path, count) == execute_sql(backup, count) != [(0,)]


def test_newer_schema_is_refused_and_unchanged(home):
    path = Database(extract_workspace(home), "mlflow").path
    execute_sql(path, "UPDATE alembic_version SET version_num = 'future'")
    contents = path.read_bytes()
    with pytest.raises(InputError, match="If a newer MLflow wrote it, upgrade"):
        Tracker.current().reconcile_runs()
    assert path.read_bytes() == contents


@pytest.mark.parametrize("size", [50, 5000, 500_000])
def test_truncated_database_is_named(home, size):
    path = Database(extract_workspace(home), "mlflow").path
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(InputError, match="rename or delete that file") as raised:
        Tracker.current().reconcile_runs()
    assert str(raised.value).startswith(f"{path} is damaged")


def test_model_uris_resolve_in_a_separate_registry(home, tmp_path, monkeypatch):
    extract_workspace(home)
    registry = Database(extract_workspace(tmp_path), "mlflow").path
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", make_sqlite_uri(registry))
    run = create_run(Tracker.current())
    assert [register_text(run, text)[-1] for text in "aba"] == ["1", "2", "1"]
    with run.tracker.client() as client:
        client.set_registered_model_alias("text", "champion", "1")
    texts = [read_text(f"models:/text{suffix}") for suffix in ("/1", "/latest", "@champion")]
    assert texts == ["a", "b", "a"]
    query = "SELECT COUNT(*) FROM model_versions WHERE name = 'text'"
    assert execute_sql(registry, query) == [(2,)]
    assert execute_sql(home / "mlflow" / "mlflow.db", query) == [(0,)]
    for uri in (
        "models:/text/3",
        "models:/text/Production",
        "models:/other/latest",
        "models:/text",
    ):
        with pytest.raises(InputError, match=r"Cannot fetch|no version|Cannot read"):
            read_text(uri)


@pytest.mark.usefixtures("team_uri")
def test_team_database_keeps_artifacts_outside_the_workspace(home, tmp_path, monkeypatch):
    register_text(create_run(Tracker.current(), "default"), "a")
    assert len(list(Path("mlruns").rglob("marker"))) == 1
    monkeypatch.setenv("MLFLOW_DEFAULT_ARTIFACT_ROOT", str(tmp_path / "shared"))
    register_text(create_run(Tracker.current(), "configured"), "b")
    assert len(list((tmp_path / "shared").rglob("marker"))) == 1
    assert not list(home.rglob("marker"))


def test_reconcile_pages_through_own_runs_and_survives_refusals(team_uri, tmp_path, monkeypatch):
    monkeypatch.setattr(tracker_module, "PAGE_SIZE", 2)
    tracker, colleague = Tracker.current(), Tracker(Workspace(tmp_path / "colleague"), team_uri)
    dead = [create_run(tracker, f"experiment {index // 3}") for index in range(7)]
    running, foreign, refused = create_run(tracker), create_run(colleague), create_run(tracker)
    for run in [*dead, foreign, refused]:
        run.log(tags={"icj.process": DEAD_PROCESS})
    mlflow = import_mlflow()
    set_terminated = mlflow.MlflowClient.set_terminated

    def refuse_one(client, run_id, status):
        if run_id == refused.id:
            raise mlflow.exceptions.RestException({"error_code": "PERMISSION_DENIED"})
        set_terminated(client, run_id, status)

    monkeypatch.setattr(mlflow.MlflowClient, "set_terminated", refuse_one)
    tracker.reconcile_runs()
    with tracker.client() as client:
        statuses = [client.get_run(r.id).info.status for r in [*dead, running, foreign, refused]]
    assert statuses == ["KILLED"] * 7 + ["RUNNING"] * 3


@pytest.mark.parametrize(
    ("status", "body", "remedy"),
    [
        (401, "You are not authenticated.", "MLFLOW_TRACKING_PASSWORD"),
        (403, "Permission denied", "EDIT permission"),
        (403, json.dumps({"error_code": "PERMISSION_DENIED"}), "EDIT permission"),
    ],
)
def test_refusal_by_a_team_server_names_its_cause(monkeypatch, status, body, remedy):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", f"http://me:hidden@127.0.0.1:{server.server_port}"
        )
        with pytest.raises(TrackingError, match=remedy) as raised:
            Tracker.current().get_or_create_experiment("example")
        server.shutdown()
    assert "Start the server" not in str(raised.value) and "hidden" not in str(raised.value)


def test_guard_requires_the_password_before_it_creates_the_application():
    created = []

    def create_app():
        created.append(True)
        return PlainTextResponse("runs")

    client = TestClient(guard_application(create_app, "icj:secret"))
    for auth in (None, ("icj", "wrong"), ("icj", ""), ("icj", "sécret"), ("other", "secret")):
        assert client.get("/", auth=auth).status_code == 401
    assert client.get("/", headers={"Authorization": "Basic a"}).status_code == 401
    assert not created
    for auth in (("icj", "secret"), ("icj", "icj:secret")):
        assert client.get("/", auth=auth).text == "runs"
    assert len(created) == 1


def test_configuration_names_are_distinct_and_omit_redundant_keys():
    columns = ["dataset", "approach", "method", "alpha", "dim"]
    rows = [("a", "J+", "jackknife+", 0.1, 1), ("a", "J+", "jackknife+", 0.2, 1)]
    rows += [("b", "CV+", "cv+", 0.1, 20), ("b", "CV+", "cv+", float("nan"), 20)]
    names = name_configurations(pd.DataFrame(rows, columns=columns))
    assert names == ["J+ a alpha=0.1", "J+ a alpha=0.2", "CV+ b alpha=0.1", "CV+ b"]
    assert name_configurations(pd.DataFrame({"rows": [10]})) == ["rows=10"]


def test_team_database_without_an_artifact_root_is_refused_for_workers(team_uri, monkeypatch):
    with pytest.raises(InputError, match="MLFLOW_DEFAULT_ARTIFACT_ROOT"):
        Tracker.current().check_artifact_location()
    monkeypatch.setenv("MLFLOW_DEFAULT_ARTIFACT_ROOT", "/shared")
    Tracker.current().check_artifact_location()
