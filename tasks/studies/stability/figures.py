"""The figures of the stability experiment."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from tasks.report.figures import TARGET_STYLE, grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_boxes(frame: pd.DataFrame, columns: Sequence[str], target: float | None = None) -> Figure:
    """Box plots against the rows: a row of panels for each column, a panel for each data set.

    Without a `target` line, the scale is logarithmic.
    """
    datasets, sizes = frame["dataset"].unique(), sorted(frame["rows"].unique())
    learners = frame["learner"].unique()
    size = (max(3.2 * len(datasets), 5), 0.5 + 2.5 * len(columns))
    figure, axes = grid(len(columns), len(datasets), size, sharey="row")
    for panels, column in zip(axes, columns, strict=True):
        for panel, dataset in zip(panels, datasets, strict=True):
            for index, learner in enumerate(learners):
                rows = frame[(frame["dataset"] == dataset) & (frame["learner"] == learner)]
                panel.boxplot(
                    [rows.loc[rows["rows"] == n, column] for n in sizes],
                    positions=[
                        i + 0.4 * (index - (len(learners) - 1) / 2) for i in range(len(sizes))
                    ],
                    widths=0.32,
                    patch_artist=True,
                    boxprops={"facecolor": f"C{index}", "alpha": 0.6},
                    medianprops={"color": "k"},
                    flierprops={"ms": 2},
                    label=learner,
                )
            panel.set_xticks(range(len(sizes)), sizes)
            panel.set(title=dataset, xlabel="context rows", yscale="linear" if target else "log")
            if target:
                panel.axhline(target, label="target", **TARGET_STYLE)
        panels[0].set_ylabel("spread over error" if column == "over error" else column)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def plot_moves(means: pd.DataFrame, limits: pd.DataFrame) -> Figure:
    """Measured stability against the rows, under Proposition 1's limits (a column for each)."""
    datasets = means.groupby("dataset", sort=False)
    figure, (panels,) = grid(1, len(datasets), (max(3.2 * len(datasets), 7), 3.8), sharey=True)
    for panel, (dataset, rows) in zip(panels, datasets, strict=True):
        for (learner, change), line in rows.groupby(["learner", "change"], sort=False):
            title = f"{learner}, {change}"
            panel.errorbar(line["rows"], line["move"], line["move_se"], marker=".", label=title)
        for style, title in zip((":", "--", "-."), limits, strict=False):
            panel.plot(limits[title], "k" + style, lw=1, label=title)
        panel.set(title=dataset, xlabel="context rows", xscale="log", yscale="log")
        panel.set_xticks(limits.index, limits.index)
        panel.set_xticks([], minor=True)
    panels[0].set_ylabel("mean move of a prediction")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure
