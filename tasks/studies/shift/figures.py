"""Figures of the shift, conditional, airfoil and unstable experiments."""

from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from tasks.report import figures
from tasks.studies.shift.tilts import KNOWN, UNWEIGHTED

STYLES = {UNWEIGHTED: ("tab:orange", "unweighted"), KNOWN: ("tab:blue", "weighted")}
TARGET = figures.TARGET_STYLE | {"label": "target"}


def _panels(
    rows: int, columns: int, width: float, height: float, **shared: Any
) -> tuple[Figure, Any]:
    return figures.grid(rows, columns, (max(width * columns, 5), height * rows + 0.5), **shared)


def _select_line(means: pd.DataFrame, shift: str, weighting: str) -> pd.DataFrame:
    # With no shift, the weighted method is the unweighted one.
    is_own = (means["dataset"] == shift) & (means["weighting"] == weighting)
    return means[is_own | (means["strength"] == 0)].sort_values("strength")


def plot_coverage_by_strength(means: pd.DataFrame, shift: str) -> Figure:
    groups = means.groupby("method", sort=False)
    figure, panels = figures.create_panels(len(groups), (2.7, 2.3), sharex=True, sharey=True)
    for axes, (method, rows) in zip(panels, groups, strict=True):
        for index, learner in enumerate(means["learner"].unique()):
            for weighting, (_, label) in STYLES.items():
                line = _select_line(rows[rows["learner"] == learner], shift, weighting)
                style = {"color": f"C{index}", "ls": "-" if weighting == KNOWN else "--"}
                name = f"{figures.escape_math(learner)}, {label}"
                axes.errorbar(
                    line["strength"],
                    line["coverage"],
                    line["coverage_se"],
                    marker=".",
                    label=name,
                    **style,
                )
        axes.axhline(1 - means["alpha"].iloc[0], **TARGET)
        axes.set_title(method)
    figure.supylabel("coverage", fontsize="medium")
    figures.add_legend(figure, min(7, 2 * len(panels)))
    figure.supxlabel(f"strength of the {shift} shift", fontsize="medium")
    return figure


def plot_cost_of_weights(means: pd.DataFrame) -> Figure:
    columns = {
        "coverage": "coverage",
        "finite_width": "finite width",
        "infinite_share": "fraction infinite",
    }
    figure, grid = _panels(len(columns), means["learner"].nunique(), 3, 1.9, sharex=True)
    for panels, (learner, own) in zip(grid.T, means.groupby("learner", sort=False), strict=True):
        panels[0].set_title(figures.escape_math(learner))
        panels[0].axhline(1 - own["alpha"].iloc[0], **TARGET)
        for axes, (column, label) in zip(panels, columns.items(), strict=True):
            for weighting, (color, name) in STYLES.items():
                line = _select_line(own, "unbounded", weighting)
                values = line["strength"], line[column], line[f"{column}_se"]
                axes.errorbar(*values, color=color, label=name, marker=".")
            axes.set_ylabel(label)
    figures.add_legend(figure)
    figure.supxlabel("strength of the unbounded shift", fontsize="medium")
    return figure


def plot_coverage_by_position(examples: pd.DataFrame, alpha: float) -> Figure:
    """Where the misses are, at the strongest unbounded shift."""
    learners = examples.groupby("learner", sort=False)
    figure, panels = figures.create_panels(len(learners), (3.4, 3), sharey=True)
    for axes, (learner, cases) in zip(panels, learners, strict=True):
        strength = cases["strength"].max()
        cases = cases[(cases["dataset"] == "unbounded") & (cases["strength"] == strength)]
        for weighting, (color, label) in STYLES.items():
            own = cases.loc[cases["weighting"] == weighting, ["x", "covered", "lower", "upper"]]
            own = own.explode(list(own.columns)).astype(float)
            own["finite"] = np.isfinite(own.pop("upper") - own.pop("lower"))
            bins = own.groupby(pd.qcut(own["x"], min(len(own), 12), duplicates="drop")).mean()
            axes.plot(
                bins["x"], bins["covered"], color=color, marker=".", label=f"coverage, {label}"
            )
        axes.fill_between(bins["x"], 1 - bins["finite"], alpha=0.15, label="infinite, weighted")
        axes.axhline(1 - alpha, **TARGET)
        axes.set(
            title=figures.escape_math(learner), xlabel=f"x, for new rows from N({strength:g}, 1)"
        )
    figures.add_legend(figure, 2 if len(panels) < 3 else 4)
    return figure


def plot_bounds(observed: pd.DataFrame, bounds: pd.DataFrame, alpha: float | None = None) -> Figure:
    """The 5% to 95% band of each variant against n. Bounds are dotted where they are vacuous."""
    groups = observed.groupby("variant", sort=False)
    columns = min(len(groups), 4)
    figure, grid = _panels(-(-len(groups) // columns), columns, 3.1, 3, sharey=True)
    for axes, (variant, own) in zip(grid.flat, groups, strict=False):
        spread = own.groupby("rows")["value"].quantile([0.05, 0.5, 0.95]).unstack()
        axes.fill_between(spread.index, spread[0.05], spread[0.95], color="0.8", label="5% to 95%")
        axes.plot(spread[0.5], color="0.3", marker=".", label="median")
        handles, names = [], []
        for name, line in bounds[bounds["variant"] == variant].groupby("bound"):
            (drawn,) = axes.plot(line["rows"], line["threshold"], linestyle=":")
            usable = line["threshold"].mask(line["vacuous"])
            handles += axes.plot(line["rows"], usable, color=drawn.get_color(), marker=".")
            names.append(name)
        axes.set(title=variant, xscale="log", yscale="log", xlabel="training rows")
        if alpha:
            axes.axhline(alpha, **TARGET)
            axes.set_ylim(alpha / 30, 10)
        axes.legend(handles, names, fontsize="x-small", loc="lower right" if alpha else "best")
    for axes in grid.flat[len(groups) :]:
        axes.set_axis_off()
    figures.add_legend(figure)
    figure.supylabel("miscoverage" if alpha else "deviation", fontsize="medium")
    return figure


def plot_coverage_spread(metrics: pd.DataFrame, summary: pd.DataFrame) -> Figure:
    keys = ["dataset", "strength", "method", "weighting"]
    figure, grid = _panels(1, summary["dataset"].nunique(), 5.5, 4, sharex=True)
    groups = metrics.groupby(keys)["coverage"]
    for axes, (dataset, cases) in zip(grid[0], summary.groupby("dataset", sort=False), strict=True):
        rows = list(cases[keys].itertuples(index=False))
        labels = [f"{r.method}, weights: {r.weighting}" if r.strength else "no shift" for r in rows]
        values = [groups.get_group(tuple(row)) for row in rows]
        positions = -np.arange(len(rows))
        axes.boxplot(values, positions=positions, orientation="horizontal", showfliers=False)
        axes.plot(cases["coverage"], positions, "o", label="mean")
        axes.plot(cases["authors_coverage"], positions, "rx", label="authors' mean")
        axes.axvline(1 - metrics["alpha"].iloc[0], **TARGET)
        axes.set(title=dataset, xlabel="coverage", yticks=positions, yticklabels=labels)
    figures.add_legend(figure)
    return figure


def plot_by_dimension(means: pd.DataFrame) -> Figure:
    figure, grid = _panels(1, 2, 4.5, 3)
    for axes, column in zip(grid[0], ("coverage", "width"), strict=True):
        for method, line in means.groupby("method", sort=False):
            axes.errorbar(line["dim"], line[column], line[f"{column}_se"], marker=".", label=method)
        axes.set(xlabel="columns", ylabel=column)
    grid[0, 0].axhline(1 - means["alpha"].iloc[0], **TARGET)
    figures.add_legend(figure)
    grid[0, 1].set_yscale("log")
    return figure
