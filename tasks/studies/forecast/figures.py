"""The figures of the forecasting benchmark."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from tasks.report.figures import grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PANELS = 12
MAX_WINDOW = 100


def plot_coverage(paths: Mapping[tuple[str, str], pd.DataFrame], alpha: float) -> Figure:
    """Rolling coverage: a panel for each series, from paths by (series, contender)."""
    datasets, learners = (list(dict.fromkeys(names)) for names in zip(*paths, strict=True))
    datasets = datasets[:MAX_PANELS]
    column_count = min(len(datasets), 2 if len(datasets) < 9 else 3)
    row_count = math.ceil(len(datasets) / column_count)
    figure, axes = grid(row_count, column_count, (11, 1.2 + 2.1 * row_count), sharey=True)
    lines = {}
    for panel, dataset in zip(axes.flat, datasets, strict=False):
        panel.axhline(1 - alpha, color="black", linewidth=0.8, linestyle="--")
        for index, learner in enumerate(learners):
            if (path := paths.get((dataset, learner))) is None:
                continue
            window = max(min(MAX_WINDOW, len(path) // 3), 1)
            coverage = path["y"].between(path["lower"], path["upper"]).rolling(window).mean()
            (lines[learner],) = panel.plot(
                coverage, color=f"C{index}", lw=0.9 if index else 2, zorder=2 if index else 3
            )
            title = f"{dataset} (window of {window} steps)"
            panel.set_title(title, fontsize="medium", parse_math=False)
    for panel in axes.flat[len(datasets) :]:
        panel.remove()
    figure.supxlabel("Step", fontsize="medium")
    figure.supylabel("Coverage", fontsize="medium")
    figure.legend(lines.values(), list(lines), loc="outside upper center", ncols=6, frameon=False)
    return figure


def plot_score_ratios(ratios: pd.DataFrame) -> Figure:
    """ratios: series by contenders. An infinite ratio is drawn at the right edge."""
    figure, ((axes,),) = grid(1, 1, (9, 1.8 + 0.4 * len(ratios)))
    limit = 1.08 * ratios.where(np.isfinite(ratios)).max(axis=None)
    offsets = np.linspace(-0.25, 0.25, ratios.shape[1])
    for index, (learner, values) in enumerate(ratios.items()):
        positions, color = np.arange(len(ratios)) + offsets[index], f"C{index}"
        axes.plot(values, positions, "o", color=color, markersize=5, label=learner)
        axes.plot(np.where(np.isinf(values), limit, np.nan), positions, ">", color=color)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(ratios)), ratios.index, parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel("Interval score over the reference's (an arrow: infinite)")
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    return figure
