import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.tree import DecisionTreeRegressor

from conformal import ConformalRegressor
from conformal.errors import InputError
from flows.experiments.tables import TablesSpec, run
from tasks.benchmark.metrics import THIRDS
from tasks.engine.steps import seed_for
from tasks.tables.peers import GaussianProcess, ridge

PEERS = {"ridge": "tasks.tables.peers:ridge", "mine": "sklearn.dummy:DummyRegressor"}


@pytest.fixture
def file(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.uniform(-2, 2, 90), "kind": rng.choice(["a", "b"], 90)})
    frame["y"] = frame["x"] ** 2 + 0.1 * rng.normal(size=90)
    frame.assign(leak=frame["y"]).to_csv(tmp_path / "bowl.csv", index=False)
    return {"path": str(tmp_path / "bowl.csv"), "target": "y", "ignore": ["leak"]}


def test_ratios_are_against_the_best_peer_on_the_same_splits(file):
    values = {"files": [file], "rows": [30, 80], "trials": 2, "peer_method": "split"}
    spec = TablesSpec.parse({**values, "peers": PEERS})
    spec.check()
    results = run(spec)
    metrics = results.metrics
    assert len(metrics) == 2 * 5 and set(metrics["rows"]) == {30}
    assert_allclose(metrics[list(THIRDS)].mean(axis=1), metrics["coverage"])
    scores = metrics.groupby(["score", "learner"])["interval_score"].mean()
    ours = scores.pop(("normalized", "tabular"))
    ratios = results.summary.set_index("peer_score")["ratio"]
    assert_allclose(ratios, ours / scores.groupby("score").min())
    assert (ratios < 0.5).all()
    for figure in results.figures.values():
        figure.savefig(io.BytesIO())
    assert run(spec).metrics["cached"].all()


def test_bundled_tables_need_no_files():
    spec = TablesSpec.parse({"peers": PEERS, "rows": [100, 1000]})
    spec.check()
    assert [spec.sizes(len(table.y)) for table in spec.tables.values()] == [
        [100],
        [100],
        [100, 1000],
    ]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rows": [80]}, "too few"),
        ({"rows": [5]}, "9 rows are needed"),
        ({"files": ["absent.csv"]}, "Cannot read"),
        ({"peers": {"tabular": "ridge"}}, "another name"),
        ({"rows": [30], "peers": {"mine": "absent:factory"}}, "Cannot load"),
    ],
)
def test_mistakes_are_found_before_any_work(file, values, message):
    with pytest.raises(InputError, match=message):
        TablesSpec.parse({"files": [file], "peers": PEERS, **values}).check()


def test_the_gaussian_process_ignores_a_useless_column():
    X = np.random.default_rng(0).normal(size=(40, 2)) * [1e3, 1e-3]
    fitted = GaussianProcess().fit(X, np.sin(X[:, 0] / 1e3))
    useful, useless = fitted.process_.kernel_.k1.k2.length_scale
    assert useless > 20 * useful


def test_groups_strata_and_bounds_reach_the_trials(tmp_path):
    rng = np.random.default_rng(0)
    patient = np.arange(100).repeat(4)
    x, effect = rng.normal(size=(2, 100))[:, patient]
    frame = pd.DataFrame({"patient": patient, "x": x, "site": patient % 2})
    frame["y"] = np.where(frame["site"], 1, 0.01) * effect + 0.001 * rng.normal(size=400)
    frame.to_csv(tmp_path / "visits.csv", index=False)
    tree = "sklearn.tree:DecisionTreeRegressor"
    file = {"path": str(tmp_path / "visits.csv"), "group": "patient", "ignore": ["site"]}
    values = {"rows": [120], "trials": 2, "alpha": 0.2, "model": tree, "method": "auto"}
    values |= {"score": "auto", "peers": {"mine": "ridge"}, "peer_scores": ["absolute"]}

    def run_file(**options):
        spec = TablesSpec.parse({**values, "files": [file | options]})
        spec.check()
        return spec, run(spec).metrics.groupby("learner")[["coverage", "width"]].mean()

    spec, grouped = run_file()
    table = spec.tables["visits"]
    train, test = table.draw_split(50, 300, rng)
    assert (len(train), len(test), list(table.X)) == (50, 300, ["x"])
    assert len(set(patient[train])) == 13 and not set(patient[train]) & set(patient[test])
    assert grouped["coverage"].min() > 0.65
    bounds = [frame["y"].min() - 1e-9, frame["y"].max() + 1e-9]
    seed, widths = seed_for(0, "visits"), []
    for trial in range(2):
        train, test = table.draw_split(120, 300, np.random.default_rng([seed, trial]))
        model = ConformalRegressor(
            DecisionTreeRegressor(),
            by=lambda rows: frame["site"][rows.index],
            bounds=bounds,
            random_state=seed_for(seed, trial),
        ).fit(frame[["x"]].iloc[train], frame["y"].iloc[train], patient[train])
        intervals = model.predict_interval(frame[["x"]].iloc[test], 0.2)
        widths.append(intervals.upper - intervals.lower)
    metrics = run_file(by="site", bounds=bounds)[1]
    assert_allclose(metrics.loc[tree, "width"], np.mean([w.mean() for w in widths]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": [1, np.inf]}, "contradicts bounds"),
        ({"group": "kind"}, "other groups|groups, and finite"),
        ({"by": "x"}, "smallest stratum"),
        ({"by": "absent"}, "has no column"),
    ],
)
def test_file_options_are_checked_before_any_work(file, options, message):
    with pytest.raises(InputError, match=message):
        TablesSpec.parse({"files": [file | options], "peers": PEERS, "rows": [30]}).check()


@pytest.mark.parametrize("create_peer", [ridge, GaussianProcess])
def test_peers_fit_a_dataframe_by_themselves(create_peer):
    X = pd.DataFrame({"x": [*range(29), np.nan], "kind": ["a", "b", "b"] * 10})
    y = 5.0 * (X["kind"] == "a")
    assert_allclose(create_peer().fit(X, y).predict(X), y, atol=0.1)


def test_the_model_is_labelled_by_what_it_uses(file):
    values = {"files": [file], "rows": [30], "trials": 1, "model": "ridge", "score": "absolute"}
    results = run(TablesSpec.parse({**values, "peers": PEERS, "peer_method": "split"}))
    assert set(results.metrics["learner"]) == {"ridge (model)", "ridge", "mine"}
    assert "tabular" not in results.finding + results.notes[0]
