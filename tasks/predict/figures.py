"""The figure of a table's intervals."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
lazy from matplotlib import colormaps

from conformal.arrays import Floats
from conformal.intervals import Intervals
from tasks.report.figures import grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAXIMUM_ROWS = 400


def plot_intervals(
    means: Floats, levels: Sequence[Intervals], y: Floats | None, target: str
) -> Figure:
    """Rows in order of their prediction. A target is "outside" if the widest level misses it."""
    levels = sorted(levels, key=lambda intervals: intervals.alpha)
    ranks = np.unique(np.linspace(0, len(means) - 1, MAXIMUM_ROWS).round().astype(int))
    rows = means.argsort()[ranks]
    figure, ((axes,),) = grid(1, 1, (8, 4.2))
    endpoints = np.array([[each.lower[rows], each.upper[rows]] for each in levels])
    values = np.concatenate([means[rows], endpoints.ravel(), [] if y is None else y[rows]])
    values = values[np.isfinite(values)]
    margin = 0.05 * (np.ptp(values) or abs(values[0]) or 1)
    # An infinite endpoint is drawn to the edge of the axes.
    limits = axes.set_ylim(values.min() - margin, values.max() + margin)
    percentages = [f"{100 * (1 - each.alpha):g}%" for each in levels]
    colors = colormaps["Blues"](np.linspace(0.38, 0.65, len(levels)))
    for (lower, upper), percentage, color in zip(
        endpoints.clip(*limits), percentages, colors, strict=True
    ):
        label = f"{percentage} interval" if len(levels) > 1 else "interval"
        axes.vlines(ranks + 1, lower, upper, color=color, linewidth=1.5, label=label)
    axes.plot(ranks + 1, means[rows], ".", color="#08519c", markersize=3, label="prediction")
    lower, upper, side = levels[0].lower, levels[0].upper, levels[0].side
    kind = "prediction intervals" if side == "both" else f"{side} prediction bounds"
    title = f"{', '.join(percentages)} {kind}"
    if y is not None:
        missed = ((y < lower) | (y > upper))[rows]
        axes.plot(ranks[~missed] + 1, y[rows][~missed], "k.", markersize=4, label="actual, inside")
        axes.plot(ranks[missed] + 1, y[rows][missed], "x", color="#d7301f", label="actual, outside")
    axes.set(xlabel="New rows, in order of the prediction", title=title)
    axes.set_ylabel(target[:60], parse_math=False)
    axes.legend(frameon=False, loc="upper left")
    return figure
