"""The paper's Figure 2: J+ against the dimension."""

from typing import TYPE_CHECKING

import pandas as pd

from tasks.report.figures import grid
from tasks.report.results import summarise

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LINES = {
    "fresh": "J+, a fresh network for each fold",
    "carried": "J+, one network carried across folds",
    "true": "true interval",
}


def against_dimension(sweep: pd.DataFrame, alpha: float) -> Figure:
    means = summarise(sweep[sweep["alpha"] == alpha], ("learner", "dim"))
    figure, ((left, right),) = grid(1, 2, (9, 3.4))
    for panel, column in ((left, "coverage"), (right, "width")):
        for learner, title in LINES.items():
            line = means[means["learner"] == learner]
            panel.errorbar(line["dim"], line[column], line[f"{column}_se"], marker=".", label=title)
        panel.set(xlabel="dimension", ylabel=column, xticks=means["dim"].unique(), ylim=(0, None))
    left.axhline(1 - 2 * alpha, color="C3", lw=1, ls="--", label="guaranteed coverage")
    figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure
