"""The figures of a comparison: interval bands over one column, and box plots."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from tasks.benchmark.spec import TRUE_INTERVAL
from tasks.report.figures import TARGET_STYLE, add_legend, create_panels, escape_math, grid
from tasks.studies.compare.findings import format_contender

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_bands(examples: pd.DataFrame) -> Figure:
    """One trial of 1-D data: a panel for each regime and contender, over the true interval."""
    is_true = examples["learner"] == TRUE_INTERVAL
    truths = {row["regime"]: row for row in examples[is_true].to_dict("records")}
    rows = examples[~is_true].sort_values("regime", ascending=False, kind="stable")
    figure, panels = create_panels(max(len(rows), 1), (3.2, 2.6))
    for panel, row in zip(panels, rows.to_dict("records"), strict=False):
        order = row["x"].argsort()
        x, endpoints = row["x"][order], np.stack([row["lower"], row["upper"]])[:, order]
        values = np.concatenate([row["y_train"], row["y"], endpoints.ravel()])
        values = values[np.isfinite(values)]
        # An infinite endpoint is drawn to the edge of the panel.
        limits = panel.set_ylim(
            np.array([values.min(), values.max()]) + np.ptp(values) * np.array([-0.05, 0.05])
        )
        panel.fill_between(x, *endpoints.clip(*limits), alpha=0.35, lw=0, label="interval")
        panel.plot(row["x_train"], row["y_train"], ".", color="0.65", ms=3, label="training row")
        panel.plot(x, row["y"][order], "k.", ms=4, label="test row")
        if truth := truths.get(row["regime"]):
            panel.plot(x, truth["lower"][order], "k--", lw=0.7, label="true interval")
            panel.plot(x, truth["upper"][order], "k--", lw=0.7)
        if row["infinite_share"]:
            text = f"{row['infinite_share']:.0%} infinite"
            panel.text(0.5, 0.9, text, transform=panel.transAxes, ha="center")
        panel.set_title(escape_math(format_contender(row)), fontsize=10, wrap=True)
        panel.set(xlabel=f"x, {row['regime']}", ylabel="y")
    add_legend(figure)
    return figure


def plot_trials(metrics: pd.DataFrame, alpha: float) -> Figure:
    """Coverage and width over the trials of one data set, with a row of panels for each regime."""
    regimes, keys = metrics.groupby("regime", sort=False), ["approach", "learner", "method"]
    height = 0.9 + 0.35 * metrics.groupby(keys).ngroups
    figure, axes = grid(len(regimes), 2, (10, 0.4 + height * len(regimes)), sharey="row")
    for (left, right), (regime, rows) in zip(axes, regimes, strict=True):
        groups = [group for _, group in rows.groupby(keys, sort=False)][::-1]
        for panel, column in ((left, "coverage"), (right, "width")):
            values = [group[column][np.isfinite(group[column])] for group in groups]
            panel.boxplot(values, orientation="horizontal", widths=0.6, flierprops={"ms": 3})
            panel.set_xlabel(f"{column} of each trial, {regime}")
        for position, group in enumerate(groups, 1):
            if count := np.isinf(group["width"]).sum():
                text, transform = f"{count} of {len(group)} infinite", right.get_yaxis_transform()
                right.text(0.99, position, text, transform=transform, ha="right", va="center")
        names = [escape_math(format_contender(group.iloc[0].to_dict())) for group in groups]
        left.set_yticks(range(1, len(groups) + 1), names)
        left.axvline(1 - alpha, label="target coverage", **TARGET_STYLE)
    add_legend(figure)
    return figure
