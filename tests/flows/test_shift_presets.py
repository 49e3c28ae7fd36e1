"""The shift, conditional, airfoil and unstable presets, at small sizes and with no server."""

from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import datasets

from conformal.errors import InputError
from flows.registry import find_experiment, load_spec
from tasks.report.alarms import detect_regressions
from tasks.studies.shift.airfoil_table import load_airfoil
from tasks.studies.shift.conditional import NODE_WEIGHTS, NODES, RATIO_NORM, ratio
from tasks.studies.shift.tilts import Tilt


def run(preset, *settings):
    spec = load_spec(preset, settings)
    spec.check()
    results = find_experiment(spec.flow).run(spec)
    assert not results.failures and results.finding
    assert results.figures and len(results.headline)
    return results


@pytest.fixture
def table():
    """Shaped like the airfoil table, and noisier where the shift leads."""
    rng = np.random.default_rng(0)
    X = rng.normal(scale=0.7, size=(1000, 5))
    y = X.sum(axis=1) + np.exp((X[:, 4] - X[:, 0]) / 2) * rng.normal(size=1000)
    return pd.DataFrame(np.column_stack([np.exp(X), y]))


@pytest.fixture
def file(table, tmp_path):
    table.to_csv(tmp_path / "airfoil.dat", sep="\t", header=False, index=False)
    return tmp_path / "airfoil.dat"


@pytest.mark.parametrize("bounded", [False, True])
def test_tilted_rows_follow_their_ratio(bounded):
    tilt, rng = Tilt(1.5, bounded), np.random.default_rng(0)
    x = np.linspace(-9, 9, 9001)
    expected = np.average(x, weights=tilt(x[:, None]) * stats.norm.pdf(x))
    assert tilt.draw(5000, rng).mean() == pytest.approx(expected, abs=0.005)
    assert (expected < 1.4) == bounded


def test_shift_shows_that_weights_restore_coverage():
    learners = 'learners={ridge={use="ridge", trials=20}}'
    results = run("shift", learners, "strengths=[1.0]", 'prior="cubic"')
    means = results.means.query("dataset == 'unbounded'").set_index(["weighting", "method"])
    assert len(means) == 14
    assert (means.loc["none", "coverage"] < 0.85).all() and (
        means.loc["true", "coverage"] > 0.86
    ).all()
    assert means.loc["none", "guarantee"].isna().all()
    assert means.loc[("true", "jackknife+"), "guarantee"] == pytest.approx(0.8)


def test_shift_runs_full_conformal_on_a_shipped_transformer():
    learners = 'learners={set={use="set-{prior}-1d", trials=2, full_trials=1, full_queries=1}}'
    results = run("shift", learners, "strengths=[0.5]", 'methods=["jackknife+", "full"]', "rows=40")
    assert results.means.groupby("method")["trials"].max().to_dict() == {"full": 1, "jackknife+": 2}
    assert results.means.query("strength == 0")["width"].between(0.3, 1.5).all()


def test_conditional_sets_every_bound_beside_what_was_observed():
    assert np.average(ratio(NODES[:, None]) ** 2, weights=NODE_WEIGHTS) == pytest.approx(
        RATIO_NORM**2
    )
    results = run("conditional", "rows=[100, 4000]", "trials=8")
    bounds = results.tables["Every bound"].set_index(["bound", "rows"]).sort_index()
    assert not detect_regressions(results.metrics, results.by, {}, results.expects_infinite).alarms
    assert bounds.loc[("theorem-2", 100), "vacuous"].all()
    assert not bounds.loc[("theorem-2", 4000), "vacuous"].any()
    assert bounds.loc[["theorem-1", "theorem-3", "theorem-5", "lemma-1"], "exceeded"].max() == 0
    plain = results.means.query("rows == 4000 and not variant.str.contains('delta|inflated')")
    assert len(plain) == 7 and plain["coverage"].between(0.89, 0.91).all()


def test_unstable_shows_the_jackknife_collapse():
    means = run("unstable", "rows=30", "dims=[30]", "trials=60").means.set_index("method")
    assert means.loc["jackknife", "coverage"] < 0.7 and means.loc["jackknife+", "coverage"] > 0.85


def test_airfoil_on_a_file(file):
    counts = "trials=60", "logistic_trials=30", "forest_trials=1", "jaw_trials=2"
    summary = run("airfoil", f"file='{file}'", 'jaw_learner="ridge"', *counts).headline
    found = summary.query("dataset == 'airfoil-split'")["coverage"].tolist()
    assert found[1] < 0.8 and [found[0], *found[2:4]] == pytest.approx([0.9] * 3, abs=0.03)
    assert summary["authors_coverage"].notna().sum() == 11


def test_airfoil_comes_from_openml_when_no_file_is_named(table, file, monkeypatch):
    def fetch(name, **options):
        assert name == "airfoil_self_noise"
        return SimpleNamespace(frame=table, target_names=[5])

    monkeypatch.setattr(datasets, "fetch_openml", fetch)
    for fetched, read in zip(load_airfoil(None), load_airfoil(file), strict=True):
        np.testing.assert_allclose(fetched, read, atol=1e-12)


def test_airfoil_without_a_network_says_how_to_name_a_file(monkeypatch):
    def fetch(*_, **__):
        raise URLError("no route")

    monkeypatch.setattr(datasets, "fetch_openml", fetch)
    with pytest.raises(InputError, match="--set file=PATH"):
        load_spec("airfoil").check()


def test_another_table_is_not_taken_for_airfoil(table, file):
    (-table).to_csv(file, index=False, header=False)
    with pytest.raises(InputError, match="not the airfoil table"):
        load_airfoil(file)


@pytest.mark.parametrize(
    "preset, setting, message",
    [
        ("shift", 'methods=["jaw"]', "Unknown method"),
        ("shift", "strengths=[-1]", "strengths"),
        ("shift", "rows=5000", "at most"),
        ("conditional", "rows=[5]", "rows"),
        ("unstable", 'methods=["jack"]', "Unknown method"),
    ],
)
def test_impossible_settings_are_refused_before_any_work(preset, setting, message):
    with pytest.raises(InputError, match=message):
        load_spec(preset, [setting]).check()
