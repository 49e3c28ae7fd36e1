"""Figures of coverage against the level."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from tasks.evaluate.findings import format_level
from tasks.evaluate.run import Evaluation
from tasks.report.figures import grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAXIMUM_LABELS = 30
_COLORS = {False: "#08519c", True: "#d7301f"}


def plot_coverage(evaluation: Evaluation) -> dict[str, Figure]:
    """Coverage by label and by period, where it is measured, under the titles of their tables."""
    figures = {}
    measured = evaluation.coverage.dropna(subset="coverage")
    measured = measured[measured["scope"] != "overall"]
    for scope, rows in measured.groupby("scope", sort=False):
        levels = rows.groupby("alpha", sort=False)
        label_count = min(levels.size().max(), MAXIMUM_LABELS)
        height = 3.2 if scope == "period" else 1 + 0.25 * label_count
        figure, axes = grid(len(levels), 1, (8, height * len(levels)))
        for (panel,), (alpha, level_rows) in zip(axes, levels, strict=True):
            _draw_panel(panel, level_rows, alpha, is_vertical=scope == "period")
        figures[evaluation.get_title(scope)] = figure
    return figures


def _draw_panel(axes: Any, rows: pd.DataFrame, alpha: float, is_vertical: bool) -> None:
    title = f"{format_level(alpha)} intervals"
    if len(rows) > MAXIMUM_LABELS:
        title += (
            f", the {MAXIMUM_LABELS} {'latest' if is_vertical else 'least covered'} of {len(rows)}"
        )
        rows = (rows[::-1] if is_vertical else rows.sort_values("coverage_upper"))[:MAXIMUM_LABELS]
        rows = rows.sort_index()
    rows = rows.reset_index(drop=True)
    draw_ranges, draw_level = (
        (axes.vlines, axes.axhline) if is_vertical else (axes.hlines, axes.axvline)
    )
    draw_level(1 - alpha, color="#55616f", linestyle="--", linewidth=1, label="level")
    for is_low, part in rows.groupby("is_low"):
        draw_ranges(part.index, part["coverage_lower"], part["coverage_upper"], _COLORS[is_low])
        point = (part.index, part["coverage"])[:: 1 if is_vertical else -1]
        label = "too low" if is_low else "coverage"
        axes.plot(*point, "X" if is_low else "o", color=_COLORS[is_low], label=label)
    label_axis, value_axis = (axes.xaxis, axes.yaxis)[:: 1 if is_vertical else -1]
    style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_vertical else {}
    labels = ["".join(filter(str.isprintable, label[:30])) for label in rows["label"]]
    label_axis.set_ticks(rows.index, labels, parse_math=False, **style)
    value_axis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    if not is_vertical:
        axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_title(title, loc="left", fontsize="medium")
    axes.legend(frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)
    axes.spines[["top", "right"]].set_visible(False)
