"""`icj ui`."""

import itertools
import os
import sys
import time
from contextlib import suppress
lazy import webbrowser

import click
lazy import httpx
lazy from prefect.exceptions import ObjectNotFound

lazy from flows import recovery
lazy from flows.session import describe_pages, open_session
lazy from tasks.tracking.pages import serve_pages
lazy from tasks.tracking.tracker import Tracker

POLL_SECONDS = 3
POLLS_PER_RECONCILIATION = 20


@click.command()
@click.option("--browser/--no-browser", default=True, help="Open MLflow in a browser.")
def command(browser: bool) -> None:
    """Open MLflow and Prefect on the workspace, until Ctrl-C."""
    tracker = Tracker.current()
    with open_session("Stopped.") as server:
        if not tracker.is_remote:
            tracker.reconcile_runs()
        serve_pages(tracker)
        server.wait_until_ready()
        click.echo(f"{describe_pages(tracker, server)}\nCtrl-C stops them.")
        # With no display, webbrowser would open a text browser in the terminal.
        has_display = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ)
        if browser and has_display:
            webbrowser.open(tracker.address if tracker.is_remote else tracker.get_latest_page())
        for poll_count in itertools.count(1):
            time.sleep(POLL_SECONDS)
            server.check_running()
            if server.directory:
                with suppress(httpx.HTTPError, ObjectNotFound):
                    for name in recovery.label_waiting_runs(tracker.workspace):
                        click.echo(f"The run {name} is waiting. Start `icj serve` to run it.")
            if not tracker.is_remote and poll_count % POLLS_PER_RECONCILIATION == 0:
                tracker.reconcile_runs()
