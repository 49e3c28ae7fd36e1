"""The benchmark's fairness and bookkeeping. No test here depends on how fast anything is."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from conformal.errors import InputError
from flows.experiments import timing
from flows.registry import load_spec
from tasks.studies.timing import contenders, report
from tasks.studies.timing.clock import measure_peak_memory
from tasks.studies.timing.matrix_product import count_operations
from tasks.studies.timing.problem import Problem
from tasks.studies.timing.spec import SpeedComparison

SMALL = Problem(rows=12, queries=3)


def solve(name, timeout=math.inf):
    setting = contenders.Setting(SMALL, "cpu", timeout)
    return contenders.CONTENDERS[name](setting)[0](SMALL.draw(0, 0))


@pytest.mark.parametrize(
    "baseline", ["algorithm-1", "packed", "all-folds", "gpt2-batch", "mapie-gpt2"]
)
def test_every_way_of_prompting_gives_the_same_intervals(baseline):
    assert_allclose(solve(baseline).endpoints, solve("gpt2").endpoints, atol=1e-5, rtol=0)


def test_a_baseline_that_times_out_reports_its_completed_fraction():
    for name in ("algorithm-1", "packed", "sequential-mlp"):
        assert solve(name, timeout=0) == (None, 1 / 12)
    partial = contenders.create_mapie_solver(contenders.Setting(SMALL, "cpu", 0), Ridge(), None)
    assert partial(SMALL.draw(0, 0)) == (None, 7 / 13)


def test_count_operations_of_a_small_case_and_of_the_preset():
    # Fold 0 encodes two tokens, and each fold decodes two queries that attend to three tokens.
    assert count_operations(1, 2, 2, 1) == (28 + 4) + (32 + 4) + 4 * 2 * (24 + 12)
    assert round(count_operations(128, 6, 100, 50) / 1e9, 1) == 38.6


def test_peak_memory_sees_a_transient_allocation():
    with measure_peak_memory(torch.device("cpu")) as peak:
        for _ in range(5):
            np.ones(10**7).sum()
    assert 40e6 < peak[0] < 120e6


@pytest.mark.parametrize(
    ("theirs", "verdict"),
    [
        ({}, "met"),
        ({"seconds": 4.0}, "MISSED"),
        ({"megabytes": 20.0}, "MISSED"),
        ({"endpoints": np.array([0, 1.1])}, "MISSED"),
        ({"scaled": True}, "met, scaled up"),
    ],
)
def test_a_comparison_needs_speed_memory_and_the_same_intervals(theirs, verdict):
    ours = {"seconds": 1.0, "megabytes": 10.0, "scaled": False, "endpoints": np.array([0, 1.0])}
    rows = {"a": ours, "b": ours | {"seconds": 6.0, "megabytes": 200.0} | theirs}
    measured = {(name, Problem()): pd.DataFrame([row]) for name, row in rows.items()}
    comparison = SpeedComparison(ours="a", against="b", at_least=5, memory_at_least=10, same=True)
    assert report.evaluate_comparison(measured, "race", comparison)["verdict"] == verdict


def test_a_run_measures_anew_and_names_what_it_skips(monkeypatch):
    monkeypatch.setattr("tasks.studies.timing.clock._wait_until_idle", lambda: None)
    comparison = {"ours": "ridge", "against": "ridge", "at_least": 2, "problem": dict(SMALL)}
    sweep = {"axis": "rows", "values": [12, 200], "contenders": ["set", "ridge"]}
    spec = load_spec(
        {
            "flow": "timing",
            "repeats": 3,
            "patience": 60,
            "races": {"r": comparison},
            "sweeps": {"s": sweep},
        }
    )
    spec.check()
    first, second = timing.run(spec), timing.run(spec)
    assert_allclose(first.metrics["width"], second.metrics["width"])
    assert (first.metrics["seconds"] != second.metrics["seconds"]).all()
    assert "Got 200 rows" in first.tables["Skipped"]["reason"].item()
    # A contender is exactly as fast as itself, so the target of 2 is missed.
    (alarm,) = first.alarms
    assert "speed-up 1 (target 2)" in alarm
    # MLflow gets `means`, which must agree with the report's medians.
    assert_allclose(first.means["seconds"], first.tables["Every measurement"]["seconds"])


def test_the_preset_is_valid_and_a_misspelt_contender_is_not():
    load_spec("timing").check()
    with pytest.raises(InputError, match="Did you mean 'packed'"):
        load_spec("timing", ["races.ridge.against=pakced"]).check()


@pytest.mark.parametrize("name", contenders.CONTENDERS)
@pytest.mark.filterwarnings("ignore::conformal.errors.InfiniteIntervalWarning")
def test_every_contender_runs(name):
    endpoints, completed_fraction = solve(name)
    assert completed_fraction == 1 or (name == "matrix-product" and completed_fraction > 1)
    if name.endswith(("-point", "-product")):
        assert endpoints is None
    else:
        assert endpoints.shape == (2, 3) and (endpoints[0] < endpoints[1]).all()
