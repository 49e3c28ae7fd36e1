"""The leaderboard's figures: ranks, quality against time, and coverage."""

from typing import TYPE_CHECKING

import numpy as np
lazy from matplotlib.ticker import LogLocator

from tasks.report.figures import TARGET_STYLE, add_legend, escape_math, grid
from tasks.studies.leaderboard.standings import Standings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_ranks(standings: Standings) -> Figure:
    """A critical-difference diagram: each bar joins contenders that do not differ significantly."""
    ranks, difference = (
        standings.table["mean_rank"].dropna().sort_values(),
        standings.critical_difference,
    )
    values, count = ranks.to_numpy(), len(ranks)
    stops = np.searchsorted(values, values + difference) - 1
    # Only the longest bar that ends at each contender is drawn.
    starts = [i for i in range(count) if stops[i] > i and (i == 0 or stops[i] > stops[i - 1])]
    half, offset = (count + 1) // 2, 0.5 * len(starts) + 0.8
    figure, ((axes,),) = grid(1, 1, (9, 1.3 + 0.27 * (half + offset)))
    for index, (name, rank) in enumerate(ranks.items()):
        is_left = index < half
        depth, edge = offset + min(index, count - 1 - index), 0.8 if is_left else count + 0.2
        axes.plot([rank, rank, edge], [0, depth, depth], color="0.3", lw=0.8, clip_on=False)
        text = f" {escape_math(name)} ({rank:.1f}) "
        axes.text(edge, depth, text, ha="right" if is_left else "left", va="center")
    for level, start in enumerate(starts, 1):
        label = f"no significant difference (under {difference:.1f} ranks; Nemenyi, 5%)"
        span = values[start], values[stops[start]]
        axes.plot(span, [0.5 * level] * 2, color="C3", lw=3.5, solid_capstyle="round", label=label)
    axes.set(xlim=(0.8, count + 0.2), ylim=(offset + half - 0.5, 0), yticks=[])
    axes.set_xticks(range(1, count + 1, -(-count // 20)))
    axes.set_title(
        f"Mean rank by interval score on {standings.ranked_dataset_count} data set(s)", fontsize=10
    )
    axes.xaxis.tick_top()
    axes.spines[["left", "right", "bottom"]].set_visible(False)
    if starts:
        figure.legend(axes.lines[-1:], [label], loc="outside lower center", frameon=False)
    return figure


def plot_frontier(standings: Standings) -> Figure:
    table = standings.table[np.isfinite(standings.table["score_ratio"])]
    figure, ((axes,),) = grid(1, 1, (8.5, 4.4))
    for index, (name, row) in enumerate(table.iterrows()):
        style = {
            "color": f"C{index}",
            "marker": "osD^v"[index % 5 if index < 10 else (index + 1) % 5],
        }
        # The error is that of a mean logarithm.
        factors = np.exp(
            np.nan_to_num(row["score_ratio_se"] / row["score_ratio"]) * np.array([[-1], [1]])
        )
        error = row["score_ratio"] * np.abs(factors - 1)
        axes.errorbar(
            row["seconds"], row["score_ratio"], error, ls="", label=escape_math(name), **style
        )
    frontier = table[table["frontier"] == "yes"].sort_values("seconds")
    axes.step(
        frontier["seconds"], frontier["score_ratio"], "k:", lw=1, where="post", label="frontier"
    )
    axes.set(xscale="log", yscale="log", xlabel="seconds for one trial")
    axes.set_ylabel("interval score over the leader's")
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        multiples = (1, 1.2, 1.5, 2, 3, 5, 7) if high < 8 * low else (1, 2, 5)
        axis.set_major_locator(LogLocator(subs=multiples if high < 1000 * low else (1,)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def plot_coverage(standings: Standings) -> Figure:
    table = standings.table[::-1]
    figure, ((axes,),) = grid(1, 1, (8, 1.2 + 0.3 * len(table)))
    positions = np.arange(len(table))
    for column, label, shift in (
        ("coverage", "all rows", 0.13),
        ("slab_coverage", "worst slab", -0.13),
    ):
        errors = table[f"{column}_se"].fillna(0)
        axes.errorbar(table[column], positions + shift, xerr=errors, fmt="o", ms=4, label=label)
    axes.axvline(1 - standings.alpha, label="target", **TARGET_STYLE)
    axes.set_yticks(positions, [escape_math(name) for name in table.index])
    axes.set_xlabel("coverage, with its standard error")
    add_legend(figure)
    return figure
