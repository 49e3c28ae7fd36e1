"""Reading the deployments of a prefect.yaml, as `prefect deploy` reads them."""

from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError, model_validator
lazy from prefect.client.schemas.actions import DeploymentScheduleCreate
lazy from prefect.client.schemas.objects import ConcurrencyLimitConfig
lazy from prefect.events import DeploymentTriggerTypes
lazy from prefect.types.entrypoint import EntrypointType

from conformal.errors import InputError
from flows.options import Options
from flows.registry import find_experiment, load_spec
from tasks.engine.spec import Settings, explain_errors
lazy from flows.runner import deployable

SHIPPED = Path(__file__).with_name("prefect.yaml")
ENTRY_POINT_PREFIX = "flows.deployed."
SCHEDULE_OPTIONS = ("active", "slug", "replaces", "parameters")


class Parameters(Settings):
    spec: str | dict[str, Any]
    settings: list[str] = []
    options: Options = Options()


class Deployment(BaseModel):
    """The keys of Prefect's format that apply without a work pool."""

    name: str
    entrypoint: str
    parameters: Parameters
    description: str | None = None
    version: str | None = None
    tags: list[str] = []
    schedule: dict[str, Any] = {}
    schedules: list[dict[str, Any]] = []
    paused: bool = False
    concurrency_limit: int | dict[str, Any] | None = None
    triggers: list[dict[str, Any]] = []

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        return _drop_nulls(values) if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _merge_schedules(self) -> Self:
        if self.schedule and "schedules" in self.model_fields_set:
            raise ValueError("Give either `schedule` or `schedules`, not both.")
        self.schedules = [_drop_nulls(item) for item in [self.schedule, *self.schedules] if item]
        return self

    @property
    def flow(self) -> str:
        return self.entrypoint.removeprefix(ENTRY_POINT_PREFIX)

    def describe_schedules(self) -> str:
        items = (" ".join(f"{k} {v}" for k, v in item.items()) for item in self.schedules)
        return ("; ".join(items) or "on request") + (" (paused)" if self.paused else "")


def _drop_nulls(values: dict[str, Any]) -> dict[str, Any]:
    """In Prefect's format, a null value is the same as a missing key."""
    return {key: value for key, value in values.items() if value is not None}


def _parse_deployment(path: Path, values: Any) -> Deployment:
    try:
        return Deployment.model_validate(values)
    except ValidationError as error:
        name = values.get("name", "") if isinstance(values, dict) else values
        raise InputError(f"{path}, deployment {name}: {explain_errors(error)}") from None


def read_deployments(path: Path) -> list[Deployment]:
    """Read and validate the deployments, including their specs."""
    try:
        items = yaml.safe_load(path.read_bytes())["deployments"]
        deployments = [_parse_deployment(path, values) for values in items]
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the deployments in {path}: {error}") from error
    names = [f"{deployment.flow}/{deployment.name}" for deployment in deployments]
    if not names or len(set(names)) < len(names):
        raise InputError(f"{path} needs one or more deployments with distinct names; got {names}.")
    for deployment in deployments:
        parameters = deployment.parameters
        try:
            find_experiment(deployment.flow)
            load_spec(parameters.spec, parameters.settings, deployment.flow)
        except InputError as error:
            raise InputError(f"{path}, deployment {deployment.name}: {error}") from error
    return deployments


def create_runner_deployment(deployment: Deployment, directory: Path) -> Any:
    """Return Prefect's `RunnerDeployment`. `directory` is the default of the option `folder`."""

    def add_directory(parameters: dict[str, Any]) -> dict[str, Any]:
        return parameters | {"options": {"folder": str(directory)} | parameters.get("options", {})}

    limit = deployment.concurrency_limit
    try:
        schedules = []
        for item in deployment.schedules:
            options = {key: item[key] for key in SCHEDULE_OPTIONS if key in item}
            if "options" in options.get("parameters", {}):
                options["parameters"] = add_directory(options["parameters"])
            timing = item.get("schedule") or {k: v for k, v in item.items() if k not in options}
            values = {"schedule": timing, "active": True, **options}
            schedules.append(DeploymentScheduleCreate.model_validate(values))
        triggers: Any = TypeAdapter(list[DeploymentTriggerTypes])
        return deployable(deployment.flow).to_deployment(
            **deployment.model_dump(include={"name", "description", "version", "tags", "paused"}),
            parameters=add_directory(
                deployment.parameters.model_dump(mode="json", exclude_unset=True)
            ),
            # The schema lacks a spec's shorthands and grids. The flow validates the spec itself.
            enforce_parameter_schema=False,
            schedules=schedules,
            triggers=triggers.validate_python(deployment.triggers),
            concurrency_limit=ConcurrencyLimitConfig(**limit) if isinstance(limit, dict) else limit,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
    except ValueError as error:
        raise InputError(f"Deployment {deployment.name}: {error}") from error
