import http.server
import threading

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import datasets

from conformal.errors import InputError
from flows.experiments import leaderboard
from flows.registry import load_spec
from tasks.benchmark import openml, ranks
from tasks.benchmark.interval_methods import IntervalMethodAdapter
from tasks.benchmark.metrics import CRPS_LEVELS, compute_crps, compute_metrics
from tasks.benchmark.peers import Mapie, QuantileForest
from tasks.benchmark.spec import DataSpec
from tasks.studies.leaderboard.spec import get_suites
from tasks.studies.leaderboard.standings import Standings

SMALL = {"rows": [30], "queries": 30, "trials": 1, "classes": ["linear"], "dims": [1]}


def test_every_builtin_contender_runs_on_a_class_and_on_a_file(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=70), "kind": rng.choice(["a", "b"], 70)})
    frame.assign(y=frame["x"] + rng.normal(0, 0.2, 70)).to_csv(tmp_path / "t.csv", index=False)
    spec = load_spec("leaderboard", SMALL | {"suites": [], "files": [str(tmp_path / "t.csv")]})
    builtin = [name for name in spec.builtin if name not in ("tabicl", "tabpfn")]
    results = leaderboard.run(spec.parse(spec.model_dump() | {"builtin": builtin}))
    assert not results.failures
    scores = results.metrics.set_index(["dataset", "learner"])[["interval_score", "crps"]]
    assert list(scores.loc["linear-1d"].index) == builtin and len(scores) == 2 * len(builtin) - 2
    assert np.isfinite(scores).all(axis=None)
    assert results.finding.startswith("Tables, 30 rows: ") and len(results.figures) == 6


def test_without_a_network_the_bundled_tables_remain(monkeypatch):
    calls = []
    monkeypatch.setattr(datasets, "fetch_openml", lambda **options: calls.append(options) or 1 / 0)
    settings = SMALL | {"suites": ["tabarena"], "builtin": ["quantile-forest"], "classes": []}
    results = leaderboard.run(load_spec("leaderboard", settings))
    assert set(results.metrics["dataset"]) == set(get_suites()["bundled"])
    assert len(calls) == 1 and "13 data set(s) could not be used" in results.finding


def test_every_suite_entry_is_a_valid_data_set():
    assert all(DataSpec.parse(each) for suite in get_suites().values() for each in suite.values())


@pytest.mark.parametrize("fault", ["stall", "truncate"])
def test_a_failed_download_gives_one_message(fault, monkeypatch):
    release = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "100")
            self.end_headers()
            self.wfile.write(b'{"task"')
            release.wait(10 if fault == "stall" else 0)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(openml, "TASK_URL", f"http://127.0.0.1:{server.server_port}/{{}}")
        monkeypatch.setattr(openml, "TIMEOUT_SECONDS", 0.3 if fault == "stall" else 10)
        cause = "TimeoutError" if fault == "stall" else "IncompleteRead"
        with pytest.raises(InputError, match=f"Cannot get task 1 from OpenML .{cause}"):
            openml.fetch_task("1")
        release.set()


def test_crps_approximates_the_closed_form_for_a_normal():
    y = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    quantiles = np.tile(stats.norm.ppf(CRPS_LEVELS), (len(y), 1))
    assert compute_crps(y, quantiles) == pytest.approx(1 / np.sqrt(np.pi), rel=0.01)


def test_central_intervals_give_the_same_quantiles_as_a_methods_own():
    X, y = datasets.make_friedman1(60, random_state=0)
    forest = QuantileForest()
    intervals_only = type(
        "Method", (), {"fit": forest.fit, "predict_interval": forest.predict_interval}
    )
    adapter = IntervalMethodAdapter(intervals_only())
    adapter.fit(X[:40], y[:40], None)
    expected = forest.predict_quantiles(X[40:], CRPS_LEVELS)
    assert_allclose(adapter.predict_quantiles(X[40:], CRPS_LEVELS), expected)
    # Meinshausen's weights, written out for one query.
    leaves, query = forest.forest.apply(X[:40]), forest.forest.apply(X[40:41])[0]
    weights = np.mean(
        [(leaves[:, t] == leaf) / (leaves[:, t] == leaf).sum() for t, leaf in enumerate(query)], 0
    )
    assert_allclose(
        expected[0], np.quantile(y[:40], CRPS_LEVELS, weights=weights, method="inverted_cdf")
    )


def test_mapie_answers_at_the_requested_level():
    X, y = datasets.make_friedman1(50, random_state=0)
    peer = Mapie("ridge", folds=5)
    peer.fit(X[:40], y[:40])
    reference = peer.factory(peer.learner, 0.7, cv=peer.model._mapie_regressor.cv)
    expected = reference.fit_conformalize(X[:40], y[:40]).predict_interval(X[40:])[1][..., 0]
    assert_allclose(np.transpose(peer.predict_interval(X[40:], 0.3)), expected)


def test_width_has_one_meaning_with_infinite_intervals():
    row = compute_metrics(
        np.zeros(4), np.array([-1, -2, -np.inf, 1]), np.array([1, 2, 1, 4.0]), 0.1
    )
    assert (row["width"], row["finite_width"], row["infinite_share"]) == (np.inf, 3, 0.25)


def test_the_critical_difference_matches_the_published_table():
    # Demšar (2006), table 5: q is 2.569 for four contenders.
    assert ranks.compute_critical_difference(4, 14) == pytest.approx(2.569 * (20 / 84) ** 0.5, 1e-3)


def test_standings_are_paired_over_data_sets():
    rng, factors = np.random.default_rng(0), {"b": 1.2, "a": 1.0, "slow": 1.1, "rare": 0.5}
    seconds = {"a": 2.0, "b": 1.0, "slow": 3.0, "rare": 1.0}
    rows = pd.DataFrame(
        {"dataset": f"d{d}", "contender": name, "trial": trial, "instance": 0, "alpha": 0.1}
        | {"interval_score": (score := 10.0**d * factor * rng.lognormal(0, 0.01)), "crps": score}
        | {"coverage": 0.9, "seconds": seconds[name], "cached": False}
        for d in range(6)
        for name, factor in factors.items()
        for trial in range(2)
        if name != "rare" or d == 0
    )
    standings = Standings.compute("Tables", rows)
    table = standings.table
    assert_allclose(table["score_ratio"], [0.5, 1, 1.1, 1.2], rtol=0.03)
    assert_allclose(table["mean_rank"], [np.nan, 1, 2, 3])
    assert table.loc["b", "score_ratio_se"] < 0.01  # The scales of the data sets cancel.
    assert list(table.index[table["frontier"] == "yes"]) == ["a", "b"]
    assert "a has the lowest" in standings.describe() and ": a significant" in standings.describe()


def create_rows(scores):
    """scores: {data set: {contender: its score in each trial}}. Two instances alternate."""
    return pd.DataFrame(
        {"dataset": dataset, "contender": name, "trial": trial, "instance": trial % 2}
        | {"interval_score": score, "crps": score, "alpha": 0.1, "coverage": 0.9}
        | {"seconds": 1.0, "cached": False}
        for dataset, contenders in scores.items()
        for name, values in contenders.items()
        for trial, score in enumerate(values)
    )


def test_with_one_data_set_the_unit_is_the_instance_and_the_ratio_is_of_means():
    standings = Standings.compute("T", create_rows({"d": {"a": [10, 1] * 20, "b": [12, 0.5] * 20}}))
    ratio, error = standings.table.loc["b", ["score_ratio", "score_ratio_se"]]
    assert standings.leader == "a" and ratio == pytest.approx(12.5 / 11)
    assert error == pytest.approx(stats.sem([12 - 10 * ratio, 0.5 - ratio]) / 5.5)
    assert "no significant difference" in standings.describe()


def test_infinite_scores_do_not_hide_the_leader():
    scores = {"d": {"a": [2.0], "b": [1.0]}, "small": {"a": [np.inf], "b": [np.inf]}}
    assert Standings.compute("T", create_rows(scores)).leader == "b"
    standings = Standings.compute("T", create_rows({"d": {"a": [np.inf] * 2, "b": [1.0, 2.0]}}))
    assert standings.describe().endswith("Next is a, which has infinite intervals.")
    standings = Standings.compute("T", create_rows({"small": scores["small"]}))
    assert "no contender has a finite" in standings.describe()
