"""Retraining throughput of one and of two Dask workers, with one core each.

Run it on an idle machine: python benchmarks/dask_throughput.py
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

SPEC = """
[datasets.sinusoid]
source = "sinusoid"
trials = {trials}
[learners.mlp]
use = "mlp"
chunk = 2
"""


def run(directory: str, *options: str) -> tuple[float, float]:
    """The seconds from the first step to the last, and those of the whole command."""
    command = [str(Path(sys.executable).with_name("icj")), "run", "spec.toml", *options]
    own = {k: v for k, v in os.environ.items() if not k.startswith(("PREFECT", "MLFLOW", "ICJ"))}
    environment = own | {"ICJ_HOME": str(Path(directory, "home")), "OMP_NUM_THREADS": "1"}
    start = time.perf_counter()
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    found = re.search(r"steps, .* took ([\d.]+) s", done.stderr)
    if done.returncode or not found:
        raise click.ClickException(done.stderr)
    return float(found[1]), time.perf_counter() - start


@click.command(help=__doc__)
@click.option("--trials", type=click.IntRange(min=4), default=24, show_default=True)
def main(trials: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "spec.toml").write_text(SPEC.format(trials=trials))
        run(directory, "--set", "learners.mlp.use=ridge")  # Creates the databases.
        one, two = (run(directory, "--remeasure", "--dask", workers) for workers in "12")
    for name, alone, together in zip(("steps", "whole command"), one, two, strict=True):
        click.echo(
            f"{name}: one worker {alone:.1f} s, two workers {together:.1f} s, "
            f"throughput {alone / together:.2f} times"
        )


if __name__ == "__main__":
    main()
