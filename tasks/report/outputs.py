"""A run's files: Parquet, tables, figures, and a self-contained page."""

import base64
import json
import re
import shutil
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import markupsafe
import pandas as pd
lazy import matplotlib

from tasks.engine.store import write_frame
from tasks.report.alarms import Verdict
from tasks.report.results import Failure, Results
from tasks.report.templates import create_environment
from tasks.report.text import format_table, list_footnotes, write_csv, write_latex

DIRECTORY = Path(__file__).parent
LONG_TABLE_ROWS = 40
"""Longer tables start collapsed."""


def write_outputs(
    directory: Path,
    results: Results,
    verdict: Verdict,
    spec: Mapping[str, Any],
    facts: Mapping[str, str],
    figure_source: Path | None = None,
) -> None:
    """`figure_source` holds the result of `save_figures`, if that is stored."""
    directory.mkdir(parents=True, exist_ok=True)
    write_frame(results.metrics, directory / "metrics.parquet")
    if figure_source and results.figures:
        shutil.copytree(
            figure_source, directory / "figures", ignore=shutil.ignore_patterns("*.json")
        )
    else:
        save_figures(results, directory / "figures")
    images = {
        title: base64.b64encode(path.with_suffix(".png").read_bytes()).decode()
        for title, path in _assign_paths(directory / "figures", list(results.figures)).items()
    }
    tables = {"Summary": results.headline} | results.tables
    tables |= {"Failures": pd.DataFrame(results.failures)} if results.failures else {}
    for title, path in _assign_paths(directory / "tables", list(tables)).items():
        write_csv(tables[title], path.with_suffix(".csv"))
        write_latex(tables[title], path.with_suffix(".tex"))
    texts = {title: format_table(frame) for title, frame in tables.items()}
    environment = create_environment()
    environment.filters["prose"] = _format_prose
    page = environment.get_template("report/report.html").render(
        name=spec["name"],
        spec=json.dumps(spec, indent=2, ensure_ascii=False),
        facts=facts,
        finding=results.finding.splitlines(),
        alarms=[*Failure.describe(results.failures), *verdict.alarms, *results.warnings],
        notes=results.notes,
        tables=[(title, text, list_footnotes(text)) for title, text in texts.items()],
        long_table_rows=LONG_TABLE_ROWS,
        figures=images,
        terms=_select_terms(list(texts.values())),
        earlier_runs=verdict.earlier_runs,
        changes=format_table(verdict.changes),
    )
    (directory / "report.html").write_text(page, encoding="utf-8")


def save_figures(results: Results, directory: Path) -> None:
    for title, path in _assign_paths(directory, list(results.figures)).items():
        figure = results.figures[title]
        figure.savefig(path.with_suffix(".png"), dpi=110)
        figure.set_layout_engine("none")  # The first save computed the layout.
        # Publishers reject Type 3 fonts, which are matplotlib's default.
        with matplotlib.rc_context({"pdf.fonttype": 42}):
            figure.savefig(path.with_suffix(".pdf"))


def _format_prose(text: str) -> markupsafe.Markup:
    """Escaped, with `code` spans as elements."""
    return markupsafe.Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", markupsafe.escape(text)))


def _select_terms(tables: Sequence[pd.DataFrame]) -> dict[str, str]:
    """The definitions of the column names and cell values that these tables use."""
    words = {word for table in tables for word in (*table.columns, *table.to_numpy().ravel())}
    terms = tomllib.loads((DIRECTORY / "terms.toml").read_text(encoding="utf-8"))
    return {term: definition for term, definition in terms.items() if term in words}


def _assign_paths(directory: Path, titles: Sequence[str]) -> dict[str, Path]:
    """A distinct path with no suffix for each title."""
    paths: dict[str, Path] = {}
    for index, title in enumerate(titles):
        directory.mkdir(exist_ok=True)
        stem = re.sub(r"[^a-z0-9]+", "-", title.lower().replace("+", "plus")).strip("-")[:80]
        is_taken = not stem or directory / stem in paths.values()
        paths[title] = directory / (f"{stem}-{index}" if is_taken else stem)
    return paths
