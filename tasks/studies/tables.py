"""The figure of the `tables` study."""

from typing import TYPE_CHECKING

import pandas as pd

from tasks.report.figures import add_legend, create_panels, escape_math

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_score_ratios(ratios: pd.DataFrame) -> Figure:
    """Interval scores over the best peer's, against training rows: one panel for each table."""
    tables = ratios.groupby("dataset", sort=False)
    figure, panels = create_panels(len(tables), (3, 2.6))
    for axes, (name, table) in zip(panels, tables, strict=True):
        for index, learner in enumerate(ratios["learner"].unique()):
            line = table[table["learner"] == learner]
            axes.plot(
                line["rows"], line["ratio"], "o-", color=f"C{index}", label=escape_math(learner)
            )
        sizes = table["rows"].unique()
        axes.set(xscale="log", xlabel="training rows")
        axes.set_xticks(sizes, sizes)
        axes.set_xticks([], minor=True)
        axes.set_title(escape_math(name), fontsize=10)
    figure.supylabel("score over the best peer's", fontsize=10)
    add_legend(figure, min(5, 2 * len(panels) + 1))
    return figure
