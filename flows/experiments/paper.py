"""Reproduce the ICJ+ paper's tables and figures."""

from dataclasses import replace

import pandas as pd

from conformal.plans import Bags
from flows.experiments import compare
from tasks.report.results import Results, summarise
from tasks.studies.paper import figures, tables
from tasks.studies.paper.spec import SWEEP, PaperSpec

NOTES = [
    "In Tables 2 and 5 a cell is coverage / width, each with its standard error over the function "
    "instances. The paper's printed numbers say alpha 0.1 but match exact ranks at 0.06. Its "
    "extrapolation grid and its 20-D sinusoid are unspecified, so those cells are not comparable.",
    "The paper's 20-D J+ covers 0.13 to 0.30, which the jackknife+ theorem rules out. With a fresh "
    "network for each fold J+ covers as guaranteed, with wide intervals. Figure 2 shows such a "
    "collapse when one network is carried across the folds.",
]


def run(spec: PaperSpec) -> Results:
    results = compare.run(spec.comparison)
    metrics = results.metrics
    metrics["guarantee"] = metrics["guarantee"].mask(metrics["learner"] == "carried")
    swept = metrics["dataset"].str.startswith(SWEEP)
    main, means = metrics[~swept], summarise(metrics[~swept], results.by)
    plots = {title: figure for title, figure in results.figures.items() if SWEEP not in title}
    if swept.any():
        title = f"Figure 2: J+ against dimension, alpha {spec.alphas[-1]}"
        plots[title] = figures.against_dimension(metrics[swept], spec.alphas[-1])
    headline = results.headline
    for column, first in (("regime", spec.regimes[0]), ("alpha", spec.alphas[0])):
        if column in headline:
            headline = headline[headline[column] == first]
    return replace(
        results,
        tables={
            "Table 1: cost": tables.tabulate_costs(main, spec.rows, Bags.bags),
            **tables.tabulate_accuracy(means),
        },
        finding=_describe(means, spec),
        figures=plots,
        notes=[*results.notes, *NOTES],
        summary=headline[~headline["dataset"].str.startswith(SWEEP)],
    )


def _describe(means: pd.DataFrame, spec: PaperSpec) -> str:
    alpha, regime = spec.alphas[0], spec.regimes[0]
    rows = means[(means["alpha"] == alpha) & (means["regime"] == regime)]
    truth = rows[rows["learner"] == "true"].set_index("dataset")["width"]
    rows = rows.assign(ratio=rows["width"] / rows["dataset"].map(truth))
    rows = rows[rows["method"].eq(spec.methods[0]) & rows["learner"].ne("bayes")]
    groups = rows.groupby(["dim", "approach", "learner"], sort=False, as_index=False)
    lines = [
        f"In {row['dim']}-D, {row['approach']} with {row['learner']} covers {row['coverage']:.1%} "
        f"at {row['ratio']:.2f} times the true interval's width, in {row['seconds']:.2g} s a trial."
        for row in groups[["coverage", "ratio", "seconds"]].mean().to_dict("records")
    ]
    first = f"Means over the function classes, {regime}, for a target of {100 * (1 - alpha):g}%:"
    return "\n".join([first, *lines])
