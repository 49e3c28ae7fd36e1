import httpx
from pandas.testing import assert_frame_equal


def test_two_runs_started_together_on_a_new_workspace_both_finish(shared_workspace, expected):
    assert_frame_equal(shared_workspace.read_metrics(), expected)
    assert_frame_equal(shared_workspace.read_metrics("twin"), expected)
    assert len(shared_workspace.read_fits()) == 12
    assert shared_workspace.remaining_processes == []


def test_prefect_holds_the_whole_task_graph_of_a_finished_run(shared_workspace, pages):
    parents, _ = pages.read_runs(shared_workspace.name)
    states = []
    for parent in parents:
        assert pages.read_flow_run(parent)["state_name"] == "Completed"
        tasks = {
            task["name"].split()[0]: task for task in pages.list_for_flow_run("task_runs", parent)
        }
        assert set(tasks) == {"fit_subsets", "score_predictions"}
        upstream = {edge["id"] for edge in tasks["score_predictions"]["task_inputs"]["upstream"]}
        assert upstream == {tasks["fit_subsets"]["id"]}
        states.append(tasks["fit_subsets"]["state_name"])
    assert sorted(states) == ["Cached", "Completed"]


def test_mlflow_mirrors_the_metrics_with_their_provenance(shared_workspace, pages, expected):
    parents, children = pages.read_runs(shared_workspace.name)
    assert [run["status"] for run in parents + children] == ["FINISHED"] * 4
    assert {child["tags"]["mlflow.parentRunId"] for child in children} == {
        parent["run_id"] for parent in parents
    }
    assert sorted(child["tags"]["icj.cached"] for child in children) == ["false", "true"]
    child, parent = children[0], parents[0]
    assert abs(child["metrics"]["width"] - expected["width"].mean()) < 1e-9
    assert child["metrics"]["infinite_trials"] == child["metrics"]["infinite_share"] == 0
    assert (child["params"]["approach"], child["params"]["rows"]) == ("J+", "30")
    assert (parent["params"]["seed"], parent["params"]["datasets.table.trials"]) == ("0", "12")
    assert "cores" in parent["tags"]["icj.hardware"] and parent["tags"]["icj.version"]
    files = pages.call_mlflow("artifacts/list", "GET", run_id=parent["run_id"])["files"]
    assert {"report.html", "metrics.parquet", "figures"} <= {file["path"] for file in files}
    (summary,) = pages.list_for_flow_run("artifacts", parent)
    assert f"({pages.mlflow_url}/#/experiments/" in summary["data"]
    assert parent["run_id"] in summary["data"] and "coverage" in summary["data"]


def test_servers_are_private(shared_workspace, pages):
    assert shared_workspace.list_listening_addresses() == ["127.0.0.1"] * 2
    with httpx.Client(trust_env=False, timeout=60) as client:
        runs = f"{pages.prefect_url}/api/flow_runs/filter"
        assert client.post(runs).status_code == 401
        assert client.post(runs, auth=("icj", "wrong")).status_code == 401
        create = f"{pages.mlflow_url}/api/2.0/mlflow/experiments/create"
        for auth in (None, ("icj", "wrong")):
            assert client.get(pages.mlflow_url, auth=auth).status_code == 401
            assert client.post(create, json={"name": "other"}, auth=auth).status_code == 401
        client.auth = pages.auth
        assert client.get(pages.mlflow_url, headers={"Host": "other.test"}).status_code == 403
        assistant = f"{pages.mlflow_url}/ajax-api/3.0/mlflow/assistant/config"
        assert client.get(assistant).status_code == 404
        for url in (pages.mlflow_url, pages.prefect_url):
            assert "<html" in client.get(url, follow_redirects=True).text
    assert (shared_workspace.root / "workspace.json").stat().st_mode & 0o077 == 0


def test_telemetry_is_off(pages):
    settings = pages.call_prefect("admin/settings", "GET")
    assert settings["server"]["analytics_enabled"] is False
    url = f"{pages.mlflow_url}/ajax-api/3.0/mlflow/ui-telemetry"
    reply = httpx.get(url, auth=pages.auth, trust_env=False, timeout=60)
    assert reply.json()["disable_ui_telemetry"] is True
