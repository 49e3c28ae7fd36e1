"""Blank figures of panels, for every study's plots."""

from typing import Any

lazy from matplotlib.figure import Figure

TARGET_STYLE: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1}
MAX_COLUMNS = 4


def grid(rows: int, columns: int, size: tuple[float, float], **options: Any) -> tuple[Figure, Any]:
    """A figure of `size` inches and its axes [rows, columns], free of pyplot's global state."""
    figure = Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def create_panels(
    count: int, size: tuple[float, float], **options: Any
) -> tuple[Figure, list[Any]]:
    """`count` panels of `size` inches each, in even rows of at most `MAX_COLUMNS`."""
    row_count = -(-count // MAX_COLUMNS)
    column_count = -(-count // row_count)
    total = max(size[0] * column_count, 6), size[1] * row_count + 0.6
    figure, axes = grid(row_count, column_count, total, **options)
    for panel in axes.flat[count:]:
        panel.set_visible(False)
    return figure, list(axes.flat[:count])


def add_legend(figure: Figure, column_count: int = 4) -> None:
    """One legend above the panels, with each label once."""
    entries = {
        label: handle
        for panel in figure.axes
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        entries.values(), entries, loc="outside upper center", ncols=column_count, frameon=False
    )


def escape_math(text: object) -> str:
    """Between two dollar signs, matplotlib would read a user's name as mathematics."""
    return str(text).replace("$", r"\$")
