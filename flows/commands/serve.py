"""`icj serve`."""

from pathlib import Path

import click

lazy from flows.deployments import SHIPPED, read_deployments
lazy from flows.schedules import serve_deployments


@click.command()
@click.argument(
    "file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
def command(file: Path | None) -> None:
    """Run the schedules until Ctrl-C: the project's, or those of your own prefect.yaml."""
    serve_deployments(read_deployments(file or SHIPPED))
