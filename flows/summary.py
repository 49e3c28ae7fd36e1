"""What Prefect shows of a run: its summary and its alarm events."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
from prefect.artifacts import create_markdown_artifact
from prefect.events import emit_event
from prefect.runtime import flow_run

from tasks.report.results import Results
from tasks.report.text import SUMMARY_ROWS, format_table, list_footnotes
from tasks.tracking.markdown import escape_markdown
from tasks.tracking.tracker import Run

ALARM_EVENT = "icj.alarm"
MAX_VALUE_COLUMNS = 4
"""A wider table overflows Prefect's artifact page."""


def publish_summary(
    name: str, results: Results, problems: Sequence[str], run: Run, report: Path
) -> None:
    """Create the flow run's artifact, and emit `ALARM_EVENT` if there are `problems`."""
    table = format_table(results.headline)
    hint = "" if run.tracker.is_remote else " (needs `icj ui` or `icj serve`)"
    notes = [*list_footnotes(table), *results.warnings]
    notes += [f"The report has all {len(table)} rows."] * (len(table) > SUMMARY_ROWS)
    paragraphs = [
        *(f"**{escape_markdown(text)}**" for text in problems),
        *map(escape_markdown, results.finding.splitlines()),
        f"[Open this run in MLflow]({run.url}){hint}",
        *_format_tables(table.head(SUMMARY_ROWS), results.by),
        *map(escape_markdown, [*notes, f"Report: {report.absolute()}"]),
    ]
    key = "-".join(re.findall(r"[a-z0-9]+", f"summary {name.lower()}"))
    description = escape_markdown(problems[0]) if problems else "No alarm."
    create_markdown_artifact("\n\n".join(paragraphs), key, description)
    if problems:
        resource = {"prefect.resource.id": f"prefect.flow-run.{flow_run.id}"}
        payload = {"name": name, "message": "\n".join(problems), "url": run.url}
        emit_event(ALARM_EVENT, resource | {"prefect.resource.name": name}, payload=payload)


def _format_tables(table: pd.DataFrame, by: Sequence[str]) -> Iterator[str]:
    """Split a table of strings into narrow Markdown tables, each led by the configuration."""
    keys = [name for name in table if name in by] or list(table.columns[:1])
    labels = [" ".join(row) for row in table[keys].to_numpy()]
    values = table.drop(columns=keys)
    for names in itertools.batched(values.columns, MAX_VALUE_COLUMNS, strict=False):
        rows: list[Sequence[str]] = [[", ".join(keys), *(name.replace("_", " ") for name in names)]]
        rows += zip(labels, *(values[name] for name in names), strict=True)
        header, *body = ("| " + " | ".join(map(escape_markdown, row)) + " |" for row in rows)
        yield "\n".join([header, "|---" * (len(names) + 1) + "|", *body])
