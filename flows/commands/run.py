"""`icj run`."""

from pathlib import Path
from typing import Any

import click

from flows import presets
lazy from flows.launch import launch
lazy from flows.options import Options
lazy from flows.preparation import check_spec
lazy from flows.registry import load_spec


def _preset_list() -> str:
    lines = [
        f"  {name:<12} {path.read_text(encoding='utf-8').partition(chr(10))[0].lstrip('# ')}"
        for name, path in presets.available().items()
    ]
    return "\n".join(["\b", "Presets:", *lines])


@click.command(epilog=_preset_list())
@click.argument("spec", metavar="PRESET|SPEC.toml")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change the spec.")
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="DIR", help="Copy the outputs here."
)
@click.option("--fresh", is_flag=True, help="Draw new data, from a random seed that is recorded.")
@click.option("--remeasure", is_flag=True, help="Run timed steps again, even if they are stored.")
@click.option("--strict", is_flag=True, help="Fail on low coverage, or on a regression.")
@click.option("--dask", metavar="N|ADDRESS", help="Run on N local Dask workers, or on a scheduler.")
@click.option("--check", is_flag=True, help="Validate and print the whole spec, and run nothing.")
def command(spec: str, settings: tuple[str, ...], check: bool, **options: Any) -> None:
    """Run an experiment, and log it to Prefect and MLflow."""
    chosen = load_spec(spec, settings)
    if check:
        check_spec(chosen)
        click.echo(chosen.model_dump_json(indent=2))
    else:
        launch(chosen, Options(**options))
