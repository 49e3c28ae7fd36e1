"""The entry points of deployments: `flows.deployed.<name>` is the flow of that experiment."""

import os
from typing import Any

lazy from flows.registry import flow_names
lazy from flows.runner import deployable
lazy from tasks.workspace.processes import exit_after

PARENT_VARIABLE = "ICJ_SERVE_PROCESS"
"""The identity of the `icj serve` process, which its flow runs must not outlive."""


def __getattr__(name: str) -> Any:
    if name not in flow_names():
        raise AttributeError(name)
    if parent := os.environ.get(PARENT_VARIABLE):
        exit_after(parent)
    return deployable(name)
