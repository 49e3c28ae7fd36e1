"""A seeded subset of benchmarks/coverage.py, and checks that it detects invalid intervals."""

from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

from conformal.encoding import Encoding
from conformal.imputation import Imputer
from conformal.learners import encoded, linear
from conformal.options import IntervalOptions
from conformal.quantile import QuantileLevel


def import_simulation():
    path = Path(__file__).parents[2] / "benchmarks" / "coverage.py"
    spec = spec_from_file_location("coverage_simulation", path)
    module = module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path.parent)
        spec.loader.exec_module(module)
    return module


simulation = import_simulation()
Cell = simulation.Cell

SEED = 0
TEXT_CELL = Cell("text levels", "ridge", "jackknife+")
WEIGHTED_CELL = Cell("weights", "ridge", "jackknife+")
TRIAL_COUNTS = {
    TEXT_CELL: 40,
    Cell("sparse indicators", "tabular", "jackknife+", "normalized"): 10,
    Cell("text levels", "tabular", "jackknife+", "normalized"): 10,
    Cell("rare categories", "ridge", "jackknife+", "normalized"): 40,
    Cell("missing values", "k-NN", "cv+", "signed"): 30,
    Cell("heavy tails", "ridge", "full"): 30,
    Cell("counts", "boosting", "split", "quantile"): 30,
    Cell("few distinct rows", "tree", "split", "absolute", "upper"): 60,
    Cell("zero-inflated", "ridge", "jackknife+", "distribution", "upper"): 40,
    Cell("point mass", "least squares", "jackknife+ab"): 40,
    Cell("constant columns", "pipeline", "prefit", "signed", "lower"): 30,
    Cell("dates", "least squares", "minmax"): 30,
    Cell("groups", "ridge", "jackknife+"): 40,
    Cell("groups", "tree", "split"): 60,
    Cell("strata", "ridge", "jackknife+"): 40,
    WEIGHTED_CELL: 25,
}


@pytest.fixture(autouse=True)
def _disable_imputation(monkeypatch):
    """Imputation only widens intervals, so it would mask a calibration that undercovers."""
    monkeypatch.setattr(Imputer, "impute", lambda self, table: None)


def get_status(cell):
    return simulation.evaluate_cells([cell], SEED, TRIAL_COUNTS[cell])["status"].item()


@pytest.mark.parametrize("cell", TRIAL_COUNTS, ids="-".join)
def test_mean_coverage_is_near_nominal(cell):
    results = simulation.evaluate_cells([cell], SEED, TRIAL_COUNTS[cell])
    assert results["status"].item() == "ok", results.to_string()


def test_simulation_detects_encoding_shared_across_blocks(monkeypatch):
    def fit_shared_encoding(fit, table, y, subsets, *arguments, **options):
        encoding = Encoding.fit(table)
        return encoded.Encoded(encoding, fit(encoding.transform(table), y, subsets))

    monkeypatch.setattr(linear, "fit_encoded", fit_shared_encoding)
    assert get_status(TEXT_CELL) == "undercovers"


def test_simulation_detects_ignored_weights(monkeypatch):
    def get_unweighted_level(self, alpha, design, query_weights):
        return QuantileLevel.of(alpha, design.row_count)

    monkeypatch.setattr(IntervalOptions, "get_level", get_unweighted_level)
    assert get_status(WEIGHTED_CELL) == "undercovers"


def test_simulation_does_not_count_infinite_intervals_as_covered():
    # 15 calibration rows are too few for two tails of alpha / 2.
    results = simulation.evaluate_cells(
        [Cell("sparse indicators", "ridge", "split", "signed")], 0, 2
    )
    assert results["infinite_fraction"].item() == 1
    assert results["coverage"].isna().all()
    assert len(simulation.select_failures(results)) == 1
