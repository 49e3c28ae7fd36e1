"""The fan chart."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, dates
from matplotlib.figure import Figure

from tasks.forecast.series import SeriesForecast
from tasks.report.figures import grid

MAX_PANELS = 12


def plot_fan_chart(forecasts: Sequence[SeriesForecast], target: str) -> Figure:
    """A panel for each of the first `MAX_PANELS` series."""
    shown = forecasts[:MAX_PANELS]
    column_count = 1 if len(shown) < 3 else 2 if len(shown) < 7 else 3
    row_count = math.ceil(len(shown) / column_count)
    size = (4 + 4 * column_count, 1.6 + 2.4 * row_count)
    figure, axes = grid(row_count, column_count, size)
    for panel, forecast in zip(axes.flat, shown, strict=False):
        _plot_series(panel, forecast)
    for panel in axes.flat[len(shown) :]:
        panel.remove()
    figure.supylabel(target[:60], fontsize="medium", parse_math=False)
    handles, labels = axes[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=6, frameon=False)
    return figure


def _plot_series(axes: Any, forecast: SeriesForecast) -> None:
    history = forecast.history.iloc[-max(4 * len(forecast.means), 3 * forecast.season, 40) :]
    past = _convert_to_array(history.index)
    # The fan opens from the last value, so that one step ahead also has an area.
    times, last = np.concatenate([past[-1:], _convert_to_array(forecast.times)]), history.iloc[-1]
    levels = sorted(forecast.intervals, key=lambda intervals: intervals.alpha)
    bands = {f"{100 * (1 - each.alpha):g}% interval": (each.lower, each.upper) for each in levels}
    if levels[-1].alpha < 0.5:
        bands["quartiles"] = tuple(forecast.quartiles.T.clip(levels[-1].lower, levels[-1].upper))
    axes.plot(past, history.to_numpy(), ".-", color="black", lw=1, markersize=2, label="actual")
    axes.plot(times, np.r_[last, forecast.means], color="#08306b", lw=1.5, label="prediction")
    colors = colormaps["Blues"](np.linspace(0.25, 0.55, len(bands)))
    for (label, (lower, upper)), color in zip(bands.items(), colors, strict=True):
        axes.fill_between(
            times, np.r_[last, lower], np.r_[last, upper], color=color, lw=0, label=label
        )
    if past.dtype.kind == "M":
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(maxticks=8, minticks=3))  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    axes.set_title(forecast.label[:40], fontsize="medium", parse_math=False)


def _convert_to_array(times: pd.Index) -> Any:
    if isinstance(times, pd.DatetimeIndex):
        return times.tz_localize(None).to_numpy()
    return times.to_numpy(np.float64)
