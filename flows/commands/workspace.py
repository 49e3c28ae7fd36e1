"""`icj workspace`."""

import click
lazy import pandas as pd

lazy from tasks.files import size
lazy from tasks.workspace import pruning
lazy from tasks.workspace.directory import Workspace
lazy from tasks.workspace.runs import read_run_records


@click.group(invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    """Show what is stored, or prune it."""
    if not context.invoked_subcommand:
        context.invoke(show)


@command.command()
def show() -> None:
    """Show the directories, the stored steps and the latest runs."""
    workspace = Workspace.current()
    click.echo(f"Workspace: {workspace.root}")
    for name in ("store", "runs", "models", "mlflow", "prefect", "backups"):
        click.echo(f"  {name:<8} {size(workspace.root / name) / 1e6:10.1f} MB")
    stored = pruning.list_entries(workspace)
    if len(stored):
        megabytes = stored["bytes"] / 1e6
        columns = {"entries": 1, "MB": megabytes, "MB not needed": megabytes * ~stored["required"]}
        table = pd.DataFrame(columns).groupby(stored["step"]).sum().reset_index()
        click.echo(f"\n{table.to_string(index=False, float_format='{:.1f}'.format)}")
    records = read_run_records(workspace)
    click.echo(f"\n{len(records)} run(s)")
    for record in records[-10:]:
        click.echo(f"  {record.directory.name}  {record.status:<10}  {record.name}")


@command.command()
@click.option(
    "--keep",
    type=click.IntRange(min=0),
    default=1,
    show_default=True,
    help="How many finished runs of each spec keep their stored steps.",
)
@click.option(
    "--days", type=click.FloatRange(min=0), default="inf", help="Older runs keep no stored steps."
)
@click.option("--dry-run", is_flag=True, help="Report what would be deleted.")
def prune(keep: int, days: float, dry_run: bool) -> None:
    """Delete the stored steps that no run needs. Reports, metrics and MLflow's models stay."""
    workspace = Workspace.current()
    if dry_run:
        unused = pruning.list_entries(workspace, keep, days).query("not required")
    else:
        unused = pruning.prune_entries(workspace, keep, days)
    verb = "Would delete" if dry_run else "Deleted"
    click.echo(f"{verb} {len(unused)} stored step(s), {unused['bytes'].sum() / 1e6:.1f} MB.")
