"""Tables as text: for the page, the terminal, CSV and LaTeX."""

import math
import re
from pathlib import Path
from typing import Any

import pandas as pd

from tasks.report.results import Failure, Results

RECORDED_EARLIER = "* Recorded earlier, when the step was computed; --remeasure times it anew."
SUMMARY_ROWS = 60
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "\n": " ",
}


def _flatten_table(frame: pd.DataFrame) -> pd.DataFrame:
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index()
    names = [" ".join(map(str, c)).strip() if isinstance(c, tuple) else str(c) for c in frame]
    return frame.set_axis(names, axis=1).reset_index(drop=True)


def format_table(frame: pd.DataFrame) -> pd.DataFrame:
    """Each `x_se` joins its `x`, and `cached` marks the seconds with an asterisk."""
    frame = _flatten_table(frame)
    text = frame.astype(object).map(format_cell)
    for name in [name for name in frame if f"{name}_se" in frame]:
        errors = frame[f"{name}_se"].astype(float)
        text[name] += [f" ± {format_cell(e, 2)}" if 1e-12 < e < math.inf else "" for e in errors]
        del text[f"{name}_se"]
    if "cached" in frame and "seconds" in frame:
        is_stale = frame["cached"].eq(True) & frame["seconds"].notna()
        text["seconds"] += ["*" if each else "" for each in is_stale]
    return text.drop(columns="cached", errors="ignore")


def format_cell(value: Any, digits: int = 4) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"
    return str(value)


def list_footnotes(table: pd.DataFrame) -> list[str]:
    is_marked = "seconds" in table and table["seconds"].str.endswith("*").any()
    return [RECORDED_EARLIER] if is_marked else []


def format_summary(results: Results) -> str:
    """The finding, the headline table, and what went wrong."""
    table = format_table(results.headline)
    shown = (" " + table.head(SUMMARY_ROWS).map(_remove_controls)).rename(columns=" {}".format)
    omitted_count = len(table) - len(shown)
    lines = [*map(_remove_controls, results.finding.splitlines()), ""] if results.finding else []
    lines.append(shown.to_string(index=False))
    lines += [f"... and {omitted_count} more rows in the report."] * (omitted_count > 0)
    lines += [*list_footnotes(table), *results.warnings]
    lines += [_remove_controls(text) for text in Failure.describe(results.failures)]
    return "\n".join(lines)


def _remove_controls(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f`]", " ", text)


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    def escape_formula(value: Any) -> Any:
        """Spreadsheets run text that starts like a formula."""
        is_formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r"))
        return f"'{value}" if is_formula else value

    escaped = _flatten_table(frame).astype(object).map(escape_formula)
    escaped.rename(columns=escape_formula).to_csv(path, index=False)


def write_latex(frame: pd.DataFrame, path: Path) -> None:
    """A `tabular` for the package booktabs."""
    text, flat = format_table(frame.drop(columns="cached", errors="ignore")), _flatten_table(frame)
    alignment = "".join("r" if pd.api.types.is_numeric_dtype(flat[name]) else "l" for name in text)
    table = str.maketrans(_LATEX)
    header, *rows = (
        " & ".join(cell.translate(table) for cell in row) + r" \\"
        for row in [text.columns, *text.to_numpy()]
    )
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows]
    path.write_text("\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""]), encoding="utf-8")
