"""Tables and plots from the measured repeats."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tasks.report.figures import grid
from tasks.studies.timing.problem import Problem
from tasks.studies.timing.spec import SpeedComparison, Sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Measurements = dict[tuple[str, Problem], pd.DataFrame]
"""The repeats of each contender that could run on each problem."""
ENDPOINT_TOLERANCE = 1e-4
"""Endpoints this close count as equal: transformers work in float32."""


def summarise_repeats(repeats: pd.DataFrame) -> dict[str, Any]:
    seconds = repeats["seconds"]
    quality = repeats.reindex(columns=["coverage", "width"]).mean().to_dict()
    spread = {"fastest": seconds.min(), "slowest": seconds.max(), "repeats": len(seconds)}
    marks = {"megabytes": repeats["megabytes"].max(), "scaled up": repeats["scaled"].any()}
    return {"seconds": seconds.median(), **spread, **quality, **marks}


def compute_speedup(measured: Measurements, ours: str, against: str, problem: Problem) -> float:
    if not {(ours, problem), (against, problem)} <= measured.keys():
        return np.nan
    return float(
        measured[against, problem]["seconds"].median() / measured[ours, problem]["seconds"].median()
    )


def evaluate_comparison(
    measured: Measurements, name: str, comparison: SpeedComparison
) -> dict[str, Any]:
    ratio = compute_speedup(measured, comparison.ours, comparison.against, comparison.problem)
    record = {"race": name, "speedup": ratio, "target": comparison.at_least}
    if np.isnan(ratio):
        return record | {"verdict": "skipped"}
    ours, theirs = (
        measured[side, comparison.problem] for side in (comparison.ours, comparison.against)
    )
    our_summary, their_summary = summarise_repeats(ours), summarise_repeats(theirs)
    # Below a megabyte, the resident size says nothing.
    memory = max(their_summary["megabytes"], 1) / max(our_summary["megabytes"], 1)
    difference = np.nan
    if comparison.same and "endpoints" in ours and "endpoints" in theirs:
        difference = np.abs(ours["endpoints"][0] - theirs["endpoints"][0]).max()
    is_met = ratio >= comparison.at_least and memory >= (comparison.memory_at_least or 0)
    status = (
        "met" if is_met and (difference <= ENDPOINT_TOLERANCE or not comparison.same) else "MISSED"
    )
    return record | {
        "verdict": status + (", scaled up" if their_summary["scaled up"] else ""),
        "our seconds": our_summary["seconds"],
        "their seconds": their_summary["seconds"],
        "memory ratio": memory,
        "endpoints apart": difference,
    }


def list_missed_targets(comparisons: list[dict[str, Any]]) -> list[str]:
    return [
        f"The race {row['race']} missed its target: speed-up {row['speedup']:.3g} (target "
        f"{row['target']:g}), memory ratio {row['memory ratio']:.3g}"
        + f", endpoints {row['endpoints apart']:.2g} apart"
        * bool(row["endpoints apart"] > ENDPOINT_TOLERANCE)
        + "."
        for row in comparisons
        if row["verdict"].startswith("MISSED")
    ]


def describe_comparisons(comparisons: list[dict[str, Any]], measurement_count: int) -> str:
    timed = [row for row in comparisons if row["verdict"] != "skipped"]
    if not timed:
        return f"{measurement_count} measurements were taken, with no speed target."
    missed = [row["race"] for row in timed if row["verdict"].startswith("MISSED")]
    text = f"{len(timed) - len(missed)} of {len(timed)} speed targets are met."
    return text + f" Missed: {', '.join(missed)}." * bool(missed)


def tabulate_costs(
    measured: Measurements, names: list[str], pretraining: pd.DataFrame
) -> pd.DataFrame:
    """What an interval costs over a point, and when pretraining has paid for itself."""
    seconds = {
        n: r["seconds"].median() for (n, problem), r in measured.items() if problem == Problem()
    }
    table = pd.DataFrame({"contender": names}).merge(pretraining, how="left")
    own = table["contender"].map(seconds)
    table.insert(1, "interval over point", own / (table["contender"] + "-point").map(seconds))
    for baseline in [name for name in ("mapie-mlp", "mlp") if name in seconds]:
        saved = (seconds[baseline] - own).where(lambda gain: gain > 0)
        table[f"data sets to repay, against {baseline}"] = np.ceil(
            table["pretraining seconds"] / saved
        )
    return table


def plot_sweep(measured: Measurements, sweep: Sweep) -> Figure:
    figure, (panels,) = grid(1, 2, (10, 4))
    for index, name in enumerate(sweep.contenders):
        points = zip(sweep.values, sweep.list_problems(), strict=True)
        curve = pd.DataFrame(
            [
                {"x": x, **summarise_repeats(measured[name, p])}
                for x, p in points
                if (name, p) in measured
            ]
        )
        if curve.empty:
            continue
        style = {
            "color": f"C{index}",
            "marker": "o",
            "ms": 4,
            "mfc": "w" if curve["scaled up"].any() else None,
        }
        spread = [curve["seconds"] - curve["fastest"], curve["slowest"] - curve["seconds"]]
        panels[0].errorbar(curve["x"], curve["seconds"], spread, label=name, **style)
        panels[1].plot(curve["x"], curve["megabytes"].clip(lower=1), **style)
    for panel, title in zip(panels, ("seconds", "peak megabytes"), strict=True):
        panel.set(xlabel=sweep.axis, ylabel=title, yscale="log")
        if sweep.axis != "size":
            panel.set_xscale("log")
            panel.set_xticks(sweep.values, sweep.values)
            panel.set_xticks([], minor=True)
    figure.legend(loc="outside right upper", title="hollow: scaled up")
    return figure
