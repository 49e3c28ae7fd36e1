from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]


def write_deployments(user, **parameters):
    """The project's nightly deployment, on the user's spec and due every few seconds."""
    project = yaml.safe_load((ROOT / "prefect.yaml").read_text())
    nightly = project["deployments"][0] | {"name": user.name, "schedules": [{"interval": 5}]}
    nightly["parameters"] = {
        "spec": "spec.toml",
        "options": nightly["parameters"]["options"] | parameters,
    }
    path = user.directory / "own.yaml"
    path.write_text(yaml.safe_dump(project | {"deployments": [nightly]}))
    return path


def read_ended_runs(pages, user, count):
    parents = pages.read_runs(user.name)[0][:count]
    states = [pages.read_flow_run(run)["state_type"] for run in parents]
    is_final = [state in ("COMPLETED", "FAILED", "CRASHED") for state in states]
    return parents if sum(is_final) == count else None


def test_a_deployed_schedule_fires_and_a_process_worker_runs_it(user, pages):
    settings = pages.client_settings | {"PREFECT_WORKER_QUERY_SECONDS": "1"}
    worker = user.start(
        *["prefect", "worker", "start", "--pool", "icj", "--type", "process", "--limit", "1"],
        **settings,
    )
    user.wait_until(
        lambda: pages.call_prefect("work_pools/filter", work_pools={"name": {"any_": ["icj"]}}),
        worker,
    )
    deploy = ["prefect", "--no-prompt", "deploy", "--all"]
    user.wait_for_exit(user.start(*deploy, cwd=ROOT, **settings))
    deployed = {
        (deployment["entrypoint"].rpartition(".")[2], deployment["name"]): deployment
        for deployment in pages.call_prefect("deployments/filter")
    }
    for flow, cron in [("compare", "0 2 * * *"), ("leaderboard", "0 3 * * *")]:
        assert deployed[flow, "nightly"]["schedules"][0]["schedule"]["cron"] == cron
    gpu = deployed["train", "gpu"]
    assert (gpu["work_queue_name"], gpu["global_concurrency_limit"]["limit"]) == ("gpu", 1)
    assert (
        "architecture" in gpu["parameter_openapi_schema"]["definitions"]["TrainSpec"]["properties"]
    )
    for deployment in pages.call_prefect("deployments/filter"):
        pages.call_prefect(f"deployments/{deployment['id']}", "DELETE")

    own = write_deployments(user, folder=str(user.directory))
    user.wait_for_exit(user.start(*deploy, "--prefect-file", own, cwd=ROOT, **settings))
    (parent,) = user.wait_until(lambda: read_ended_runs(pages, user, 1), worker)
    assert parent["status"] == "FINISHED" and pages.read_flow_run(parent)["auto_scheduled"]
    assert pages.read_runs(user.name)[1][0]["metrics"]["coverage"] > 0.7
    pages.call_prefect(f"deployments/{pages.read_flow_run(parent)['deployment_id']}", "DELETE")


def count_flow_runs(user, condition):
    return user.query_database("prefect", f"SELECT COUNT(*) FROM flow_run WHERE {condition}")[0]


def test_icj_serve_resumes_after_ctrl_c_and_kill_and_fails_on_a_regression(isolated_workspace):
    user, active = isolated_workspace, "state_type IN ('PENDING', 'RUNNING', 'CANCELLING')"
    path = write_deployments(user)

    # Ctrl-C while a run is being submitted.
    process = user.serve(path).process
    user.wait_until(lambda: count_flow_runs(user, "state_type = 'PENDING'"), process)
    user.interrupt(process)
    output = process.output()
    assert process.returncode == 130 and "The schedules are paused" in output, output
    # Ctrl-C also reaches the run's new interpreter, which prints a traceback if it is starting.
    assert output.count("Traceback") <= output.count("KeyboardInterrupt"), output
    user.wait_until(lambda: not user.list_processes())
    assert user.query_database("prefect", "SELECT paused FROM deployment") == [1]
    assert not count_flow_runs(user, f"{active} OR state_type = 'SCHEDULED'")

    # kill -9 during a run, which holds the deployment's only concurrency slot. Neither the run
    # nor the server may outlive the command.
    (user.directory / "hold").write_text("0")
    process = user.serve(path).process
    user.wait_until(user.read_fits, process)
    assert any("prefect_server" in " ".join(p.cmdline()) for p in user.list_processes())
    process.kill()
    process.wait()
    user.wait_until(lambda: not user.list_processes())
    assert user.query_database("prefect", "SELECT active_slots FROM concurrency_limit_v2") == [1]
    assert count_flow_runs(user, active) == 1

    (user.directory / "hold").write_text("13")
    pages = user.serve(path)
    user.wait_until(lambda: len(user.read_fits()) > 13, pages.process)
    # The sockets of the runner, its flow run and the workspace's servers are all inspected.
    assert {pages.process.pid, user.read_fits()[-1]["pid"]} <= {
        p.pid for p in user.list_processes()
    }
    assert set(user.list_listening_addresses()) == {"127.0.0.1"}
    overdue = "state_type = 'SCHEDULED' AND expected_start_time < datetime('now')"
    user.wait_until(lambda: count_flow_runs(user, overdue) <= 1, pages.process)
    assert count_flow_runs(user, "state_name = 'Skipped'") and count_flow_runs(user, active) == 1
    (user.directory / "degrade").touch()
    (user.directory / "hold").unlink()
    killed, passed, degraded = user.wait_until(
        lambda: read_ended_runs(pages, user, 3), pages.process
    )
    assert [run["status"] for run in (killed, passed, degraded)] == ["KILLED", "FINISHED", "FAILED"]
    assert passed["params"]["seed"] != degraded["params"]["seed"]
    assert "width" in degraded["tags"]["icj.error"].lower()
    failed = pages.read_flow_run(degraded)
    assert failed["state_type"] == "FAILED" and "width" in failed["state"]["message"].lower()
    (artifact,) = pages.list_for_flow_run("artifacts", degraded)
    assert "alarm" in artifact["data"].lower() and f"({pages.mlflow_url}/#/" in artifact["data"]


def test_icj_ui_labels_a_run_that_nothing_will_start(user, pages):
    flow = pages.call_prefect("flows/", name="compare")
    deployment = pages.call_prefect("deployments/", name=user.name, flow_id=flow["id"])
    path = f"deployments/{deployment['id']}"
    run = pages.call_prefect(f"{path}/create_flow_run", state={"type": "SCHEDULED"})
    user.wait_until(lambda: f"{run['name']} is waiting" in pages.process.output(), pages.process)
    state = pages.call_prefect(f"flow_runs/{run['id']}", "GET")["state"]
    assert (state["type"], state["name"]) == ("SCHEDULED", "Needs icj serve")
    pages.call_prefect(path, "DELETE")
