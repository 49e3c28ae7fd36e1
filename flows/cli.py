"""The `icj` command."""

import gc
import importlib
import pkgutil
from typing import Any

import click

from conformal.errors import InputError
from flows import commands
from tasks.errors import RunError


class Commands(click.Group):
    """Finds each command in `flows.commands`, and prints an expected failure as one message."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"flows.commands.{cmd_name}").command
        command.name = cmd_name
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (InputError, RunError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="icj", prog_name="icj")
def icj() -> None:
    """Regression prediction intervals with coverage guarantees and no retraining."""


def _is_nanobind_loaded() -> bool:
    """Whether any extension built with nanobind, such as Triton, has registered its types."""
    return any(metaclass.__module__ == "nanobind" for metaclass in type.__subclasses__(type))


def main() -> None:
    # Imports allocate millions of objects that never die; scanning them is a fifth of a short run.
    gc.set_threshold(200_000)
    try:
        icj()
    finally:
        # Freezing skips the collections at interpreter shutdown, which take up to two seconds.
        # nanobind needs them: it reports each of its uncollected types on stderr as a leak.
        if not _is_nanobind_loaded():
            gc.freeze()
