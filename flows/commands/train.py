"""`icj train`."""

from contextlib import suppress
from pathlib import Path

import click

from conformal.errors import InputError
lazy from flows.experiments.train import TrainSpec
lazy from flows.launch import launch
lazy from flows.options import Options
lazy from flows.registry import load_spec
lazy from icl.metadata import read_metadata
lazy from tasks.report.bundle import copy_files

EXAMPLE = """\b
Keys: architecture, prior, dim, seed, device, model, initial_model,
      network.*, prior_options.*, recipe.*
Example:
  icj train --set architecture=gpt2 --set prior=sinusoid --set recipe.steps=500 --out my-model
"""


@click.command(epilog=EXAMPLE)
@click.argument("spec", required=False, metavar="[SPEC.toml]")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Describe the model.")
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="DIR", help="Copy the checkpoint here."
)
@click.option("--dask", metavar="ADDRESS", help="Train on a worker of this Dask scheduler.")
def command(
    spec: str | None, settings: tuple[str, ...], out: Path | None, dask: str | None
) -> None:
    """Train one model and log it to MLflow. A killed training resumes."""
    chosen = load_spec(spec or {}, settings, "train")
    if not isinstance(chosen, TrainSpec) or (chosen.variants and out):
        raise InputError("--out takes one model. Train a grid without it; each is registered.")
    Options(out=out).check()
    # Only this very model may be there already, as when the command is repeated.
    if out and any(out.glob("[!.]*")) and not _holds(out, chosen.job().command()):
        raise InputError(
            f"{out} holds other files or another model. Name a new or empty directory."
        )
    for trained in launch(chosen, Options(dask=dask)).results.models.values():
        directory = trained.directory / "checkpoint"
        if out:
            copy_files(directory, out)
        click.echo(f"Checkpoint: {out or directory}")


def _holds(directory: Path, training_command: str) -> bool:
    with suppress(OSError, ValueError, KeyError):
        return bool(read_metadata(directory)["command"] == training_command)
    return False
