import socket
from dataclasses import replace

import pytest
from click.testing import CliRunner

from flows.cli import icj
from tasks.workspace.directory import Workspace
from tasks.workspace.processes import get_process_identity, is_process_running
from tasks.workspace.runs import RunRecord

DEAD_PROCESS = f"{get_process_identity().rsplit('_', 1)[0]}_-100"


def create_record(spec, status, *entries, process=DEAD_PROCESS):
    workspace = Workspace.current()
    record = replace(RunRecord.start(workspace, "name", spec, ""), process=process).mark(status)
    record.journal.write_text(
        "".join(f"step/{name.removesuffix('.partial')}\n" for name in entries)
    )
    for name in entries:
        (workspace.get_directory(f"store/step/{name}") / "file").write_text("result")


def list_stored(home):
    return {path.name for path in home.glob("store/step/*")}


def invoke_command(*arguments):
    return CliRunner().invoke(icj, ["workspace", *arguments])


@pytest.fixture
def _runs():
    create_record("elsewhere", "unfinished", "remote", process=f"not-{socket.gethostname()}_1_1")
    create_record("a", "unfinished", "abandoned.partial")
    create_record("a", "passed", "old", "shared")
    create_record("b", "regressed", "shared", "other")
    create_record("a", "passed", "new")
    create_record("a", "unfinished", "resumable.partial")


@pytest.mark.usefixtures("_runs")
@pytest.mark.parametrize(
    ("options", "remaining"),
    [
        ([], {"remote", "shared", "other", "new", "resumable.partial"}),
        (["--keep", "2"], {"remote", "old", "shared", "other", "new", "resumable.partial"}),
        (["--keep", "0"], {"remote"}),
    ],
)
def test_prune_keeps_required_entries(home, options, remaining):
    before = list_stored(home)
    assert (
        f"Would delete {len(before - remaining)} "
        in invoke_command("prune", "--dry-run", *options).output
    )
    assert list_stored(home) == before
    assert invoke_command("prune", *options).exit_code == 0
    assert list_stored(home) == remaining
    assert "6 run(s)" in invoke_command().output


@pytest.mark.usefixtures("_runs")
def test_prune_refuses_while_a_run_is_in_progress(home):
    create_record("c", "unfinished", process=get_process_identity())
    before, result = list_stored(home), invoke_command("prune")
    assert result.exit_code == 1 and "in progress" in result.output and list_stored(home) == before


def test_an_empty_workspace():
    assert "0 run(s)" in invoke_command().output and "Deleted 0" in invoke_command("prune").output


def test_a_reused_process_id_is_not_reported_as_running():
    assert (
        is_process_running(get_process_identity()) is True
        and is_process_running(DEAD_PROCESS) is False
    )


def test_prune_days_releases_entries_of_old_runs(home):
    create_record("a", "passed", "old", "shared")
    (old,) = home.glob("runs/*")
    old.rename(old.with_name(f"2020{old.name[4:]}"))
    create_record("b", "passed", "shared")
    assert "Deleted 0" in invoke_command("prune").output
    invoke_command("prune", "--days", "30")
    assert list_stored(home) == {"shared"}
