"""`icj serve` reads a deployment as `prefect deploy` does."""

from pathlib import Path

import pytest
import yaml
from prefect.cli.deploy._config import _handle_deprecated_schedule_fields
from prefect.cli.deploy._models import DeploymentConfig
from prefect.cli.deploy._schedules import _construct_schedules

from conformal.errors import InputError
from flows.deployments import create_runner_deployment, read_deployments

BASE = {"name": "own", "entrypoint": "flows.deployed.compare", "parameters": {"spec": "quick"}}
CRON = {"cron": "0 2 * * *", "timezone": "Europe/Paris"}
ANCHORED = {"interval": 60, "anchor_date": "2030-01-01T00:00:00Z", "timezone": "UTC"}


def convert_deployment(directory, values):
    path = directory / "prefect.yaml"
    path.write_text(yaml.safe_dump({"deployments": [BASE | values]}))
    (deployment,) = read_deployments(path)
    return create_runner_deployment(deployment, Path("/project"))


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"schedules": None, "paused": None, "tags": None, "concurrency_limit": None},
        {"schedule": CRON, "paused": True, "tags": ["a"]},
        {"schedule": {}, "schedules": [CRON | {"active": False, "day_or": False}, ANCHORED]},
        {"schedule": None, "schedules": [{"cron": "0 2 * * *", "timezone": None, "slug": "s"}]},
    ],
)
def test_schedules_match_prefects_own_reader(tmp_path, values):
    deployment = convert_deployment(tmp_path, values)
    config = DeploymentConfig.model_validate(BASE | values)
    raw = _handle_deprecated_schedule_fields(BASE | values)
    expected = _construct_schedules(raw, {}, console=None, is_interactive=lambda: False) or []
    assert [(item.schedule, item.active, item.slug) for item in deployment.schedules] == [
        (item["schedule"], item.get("active", True), item.get("slug")) for item in expected
    ]
    assert (deployment.paused, deployment.tags) == (bool(config.paused), config.tags or [])


def test_options_of_a_schedule_keep_the_directory(tmp_path):
    schedule = CRON | {"parameters": {"options": {"fresh": True}}}
    (converted,) = convert_deployment(tmp_path, {"schedules": [schedule]}).schedules
    assert converted.parameters == {"options": {"folder": "/project", "fresh": True}}


@pytest.mark.parametrize(
    ("values", "message"),
    [({"schedule": CRON, "schedules": [CRON]}, "not both"), ({"schedule": {"cron": "x"}}, "cron")],
)
def test_invalid_schedules_are_refused(tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        convert_deployment(tmp_path, values)


def test_a_missing_spec_names_the_deployment_in_one_line(tmp_path):
    path = tmp_path / "schedule.yaml"
    path.write_text("deployments: [{name: night, entrypoint: flows.deployed.compare}]")
    with pytest.raises(
        InputError, match=r"deployment night: parameters\S*: This key is required.$"
    ):
        read_deployments(path)
