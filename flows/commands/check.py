"""`icj check`."""

import click

lazy from flows.contracts import run_checks
lazy from flows.registry import parse_setting


@click.command()
@click.argument("plugin", metavar="MODULE:NAME")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="One of its options.")
@click.pass_context
def command(context: click.Context, plugin: str, settings: tuple[str, ...]) -> None:
    """Test your interval method, learner, prior, architecture or flow against its contract."""
    has_failed = False
    for requirement, message in run_checks(plugin, dict(map(parse_setting, settings))):
        click.echo(f"FAILED  {requirement}. {message}" if message else f"ok      {requirement}.")
        has_failed |= bool(message)
    context.exit(int(has_failed))
