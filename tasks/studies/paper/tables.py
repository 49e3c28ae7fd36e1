"""The paper's Tables 1, 2 and 5 from a run's metrics, beside the numbers that it prints."""

import pandas as pd

from tasks.studies.paper.spec import CLASSES

# Coverage and width for the five classes, from Tables 2 and 5 of Mukherjee et al. (2025).
PRINTED = {
    (1, "in-sample", "J+"): ((0.94, 0.94, 0.94, 0.94, 0.94), (0.57, 0.57, 0.57, 0.58, 0.58)),
    (1, "in-sample", "ICJ+"): ((0.94, 0.94, 0.94, 0.94, 0.94), (0.57, 0.57, 0.59, 0.59, 0.73)),
    (1, "extrapolation", "J+"): ((0.92, 0.93, 0.93, 0.94, 0.90), (0.58, 0.57, 0.59, 0.58, 0.75)),
    (1, "extrapolation", "ICJ+"): ((0.93, 0.91, 0.88, 0.94, 0.80), (0.57, 0.57, 0.59, 0.59, 0.77)),
    (20, "in-sample", "J+"): ((0.30, 0.30, 0.24, 0.18, 0.13), (0.15, 0.33, 2.03, 0.09, 0.19)),
    (20, "in-sample", "ICJ+"): ((0.94, 0.94, 0.94, 0.94, 0.94), (0.72, 0.79, 1.42, 1.57, 0.61)),
}
TABLE_NUMBERS = {1: "Table 2", 20: "Table 5"}


def tabulate_costs(metrics: pd.DataFrame, rows: int, bags: int) -> pd.DataFrame:
    """Table 1, with the seconds that the paper does not measure."""
    timed = metrics[~metrics["learner"].isin(["true", "bayes"])]
    table = (
        timed.groupby(["dim", "approach", "learner"], sort=False)["seconds"].mean().reset_index()
    )
    runs = {"J+": str(rows), "J+aB": f"about {bags}", "ICJ+": "0", "ICJ+aB": "0"}
    table.insert(3, "training runs for a data set", table["approach"].map(runs))
    return table


def tabulate_accuracy(means: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """A table for each dimension, regime and level. A cell is coverage / width."""
    tables = {}
    for (dim, regime, alpha), rows in means.groupby(["dim", "regime", "alpha"], sort=False):
        lines = {
            approach if learner == "true" else f"{approach}, {learner}": {
                str(name).rpartition("-")[
                    0
                ]: f"{_format_mean(part, 'coverage')} / {_format_mean(part, 'width')}"
                for name, part in contender.groupby("dataset", sort=False)
            }
            for (approach, learner), contender in rows.groupby(["approach", "learner"], sort=False)
        }
        for approach in ("J+", "ICJ+"):
            if printed := PRINTED.get((dim, regime, approach)):
                cells = [f"{c:.2f} / {w:.2f}" for c, w in zip(*printed, strict=True)]
                lines[f"{approach}, as printed"] = dict(zip(CLASSES, cells, strict=True))
        table = pd.DataFrame.from_dict(lines, orient="index").fillna("")
        title = f"{TABLE_NUMBERS.get(dim, 'Table')}: {dim}-D, {regime}, alpha {alpha}"
        tables[title] = table.rename_axis("coverage / width").reset_index()
    return tables


def _format_mean(rows: pd.DataFrame, column: str) -> str:
    mean, error = rows[[column, f"{column}_se"]].iloc[0]
    return f"{mean:.3f}" + f" ± {error:.3f}" * bool(pd.notna(error))
