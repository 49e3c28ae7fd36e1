"""Each bound that applies to the `conditional` problem, beside what was observed."""

from collections.abc import Iterator

import pandas as pd

from conformal.bounds import liang_barber, stable
from conformal.bounds.bound import Bound
from conformal.bounds.catalogue import BOUNDS
from tasks.studies.shift import conditional as problem

DKW = "weighted DKW deviation"
APPLYING = {
    "split": ["split", "split-hoeffding"],
    "weighted split": ["weighted-split", "theorem-1", "theorem-1-by-lemma-3", "remark-1"],
    "J+": ["theorem-2"],
    "inflated J+": ["liang-barber-uniform"],
    "JAW": ["theorem-3"],
    "CV+": ["eq-2", "corollary-1", "corollary-1-rederived"],
    "full": ["theorem-4"],
    # Uniform stability bounds the move at a training row as it does at a new one.
    "inflated full": ["liang-barber-uniform"],
    "weighted full": ["theorem-5"],
    DKW: ["lemma-1", "lemma-2", "lemma-3"],
}


def _bounds(
    n: int, alpha: float, delta: float, inflation: float
) -> Iterator[tuple[str, str, Bound]]:
    stability = stable.ridge_stability(1, 1, 1, problem.PENALTY).threshold
    options = {
        **{"alpha": alpha, "delta": delta, "inflation": inflation, "folds": problem.FOLDS},
        **{"ratio_bound": problem.RATIO_BOUND, "ratio_norm": problem.RATIO_NORM},
        # An absolute error has at most twice the density of y.
        **{"stability": stability, "features": 1, "density": 2 * problem.DENSITY},
    }
    for variant, names in APPLYING.items():
        rows = round(n / 2) if variant.endswith("split") else n
        fold = {"m": -(-n // problem.FOLDS)} if variant == "CV+" else {}
        for name in names:
            yield variant, name, BOUNDS[name].evaluate(rows, options | fold)
    for variant in ("split with delta", "weighted split with delta"):
        yield variant, "as asked", Bound(alpha, delta)

    def added(m: int) -> Bound:
        psi = liang_barber.psi_from_uniform(n - 1, m, stability)
        return liang_barber.uninflated(n, m, psi, problem.DENSITY, alpha, delta)

    def swapped(m: int) -> Bound:
        return liang_barber.swap(n, m, m * stability / (n - 1), problem.DENSITY, alpha, delta)

    yield "J+", "liang-barber-uninflated", liang_barber.best_over_m(added, n)
    yield "J+", "liang-barber-swap", liang_barber.best_over_m(swapped, n - 1)


def compare_with_bounds(
    observed: pd.DataFrame, alpha: float, delta: float, inflation: float
) -> pd.DataFrame:
    """`observed` has variant, rows and value. `exceeded` is the share past a threshold."""
    rows = []
    for n, group in observed.groupby("rows"):
        for variant, name, bound in _bounds(int(n), alpha, delta, inflation):
            values = group.loc[group["variant"] == variant, "value"]
            row = {"variant": variant, "bound": name, "rows": n}
            row |= {"observed": values.quantile(1 - delta), "threshold": bound.threshold}
            row |= {"exceeded": (values > bound.threshold).mean(), "failure": bound.failure}
            rows.append(row | {"vacuous": bound.vacuous})
    return pd.DataFrame(rows).sort_values(["variant", "bound"], kind="stable", ignore_index=True)
