"""The standings of the contenders on one group of data sets, at one size and level."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from tasks.benchmark import ranks
from tasks.report.results import summarise

COLUMNS = ["datasets", "mean_rank", "wins", "score_ratio", "score_ratio_se", "crps_ratio"]
COLUMNS += ["crps_ratio_se", "coverage", "coverage_se", "slab_coverage", "slab_coverage_se"]
COLUMNS += ["seconds", "frontier", "cached"]


@dataclass(frozen=True)
class Standings:
    title: str
    alpha: float
    table: pd.DataFrame
    """A row for each contender, best first. One that ran on too few data sets has no rank."""
    leader: str
    """The ranked contender with the lowest geometric mean of interval scores."""
    ranked_dataset_count: int
    critical_difference: float
    unit_counts: pd.Series
    """For each contender, the independent units behind the standard error of `score_ratio`."""

    @classmethod
    def compute(cls, title: str, rows: pd.DataFrame) -> Standings:
        """`rows` are the metrics of one size and level, with a column `contender`."""
        scores = _pivot(rows, "interval_score")
        # Ranks need complete data sets, so a contender that is mostly absent gets none.
        complete = scores.loc[:, scores.notna().mean() > 0.5].dropna()
        if complete.empty:
            complete = scores[[scores.count().idxmax()]].dropna()
        mean_ranks = ranks.compute_mean_ranks(complete)
        means = rows.groupby(["contender", "dataset"], as_index=False).mean(numeric_only=True)
        units = means.drop(columns="instance") if len(scores) > 1 else rows
        table = summarise(units, ["contender"]).set_index("contender")
        table["cached"] = rows.groupby("contender")["cached"].any()
        table["datasets"], table["mean_rank"] = scores.count(), mean_ranks
        table["wins"] = scores.eq(scores.min(axis=1), axis=0).sum()
        # A data set on which every score is infinite would make every mean infinite.
        informative = complete.mask(np.isinf(complete).all(axis=1), 1.0, axis=0)
        leader = str(informative.clip(lower=np.finfo(float).tiny).map(np.log).mean().idxmin())
        for name, column in (("score_ratio", "interval_score"), ("crps_ratio", "crps")):
            table[[name, f"{name}_se", f"{name}_units"]] = _compute_ratios(rows, column, leader)
        unit_counts = table["score_ratio_units"]
        ranked = table.dropna(subset="mean_rank")
        is_frontier = ranks.find_frontier(ranked["score_ratio"], ranked["seconds"])
        table["frontier"] = is_frontier.map({True: "yes", False: ""})
        table = table.sort_values("score_ratio").reindex(columns=COLUMNS)
        difference = ranks.compute_critical_difference(max(len(ranked), 2), len(complete))
        return cls(
            title, rows["alpha"].iloc[0], table, leader, len(complete), difference, unit_counts
        )

    def describe(self) -> str:
        ranked = self.table.dropna(subset="mean_rank")
        name, best, others = self.leader, ranked.loc[self.leader], ranked.drop(self.leader)
        if np.isnan(best["score_ratio"]):
            return f"{self.title}: no contender has a finite, positive interval score."
        text = f"{self.title}: {name} has the lowest interval score, and covers "
        text += f"{best['coverage']:.1%} against a target of {100 * (1 - self.alpha):g}%."
        if others.empty:
            return text
        counts = f"{best['wins']:.0f} of {best['datasets']:.0f}"
        text += f" It wins on {counts} data sets."
        second_name, second = next(others.iterrows())
        ratio, error = second["score_ratio"], second["score_ratio_se"]
        if not np.isfinite(ratio):
            return f"{text} Next is {second_name}, which has infinite intervals."
        degrees_of_freedom = self.unit_counts.loc[str(second_name)] - 1
        quantile = special.stdtrit(degrees_of_freedom, 1 - ranks.SIGNIFICANCE_LEVEL / 2)
        is_significant = abs(np.log(ratio)) > quantile * error / ratio
        return (
            f"{text} Next is {second_name}, whose score is {ratio:.2f} times as large: "
            f"{'a significant' if is_significant else 'no significant'} difference."
        )


def _pivot(rows: pd.DataFrame, column: str, unit: str = "dataset") -> pd.DataFrame:
    """[units, contenders]: means over the trials that all contenders of a data set ran."""
    last_trials = rows.groupby(["dataset", "contender"])["trial"].max().groupby("dataset").min()
    shared = rows[rows["trial"] <= rows["dataset"].map(last_trials)]
    return shared.groupby([unit, "contender"], sort=False)[column].mean().unstack()


def _compute_ratios(rows: pd.DataFrame, column: str, leader: str) -> pd.DataFrame:
    """Each contender's geometric mean ratio to the leader, its standard error, and its unit count.

    The independent unit is the data set. If there is only one, it is the instance or the trial.
    """
    values = _pivot(rows, column)
    with np.errstate(invalid="ignore", divide="ignore"):
        terms = values.div(values[leader], axis=0).map(np.log)
        ratios = terms.mean().map(np.exp)
        if len(values) == 1:
            units = _pivot(rows, column, "instance" if rows["instance"].nunique() > 1 else "trial")
            # The delta method: the logarithm of a ratio of means varies as the mean of these.
            terms = (units / units.mean()).sub(units[leader] / units[leader].mean(), axis=0)
        return pd.DataFrame({"ratio": ratios, "se": ratios * terms.sem(), "units": terms.count()})
