import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformal.errors import InputError
from flows.experiments import compare, unstable
from flows.registry import load_spec
from flows.variants import run_variants
from tasks.engine.grid import format_name, split_replicate
from tasks.errors import ContenderError
from tasks.report.results import Results

LINE = {"source": "linear", "instances": 2, "trials": 2, "rows": 25, "queries": 7}
SPEC = {"datasets": {"line": LINE}, "contenders": {"ridge": {"use": "ridge"}}}


def test_a_grid_of_models_expands_the_contenders_that_use_them():
    grid = {"seed": [0, 1], "network.width": [8, 16]}
    spec = load_spec(SPEC, {"models.small.grid": grid, "contenders.mine": "small"})
    name = "[seed=1,network.width=16]"
    assert len(spec.models) == 4 and spec.models[f"small{name}"].network == {"width": 16}
    assert spec.contenders[f"mine{name}"].use == f"small{name}"
    assert spec.parse(json.loads(spec.model_dump_json())) == spec
    labels = {"dataset": "line", "rows": 25, "learner": "mine[network.width=16]"}
    assert spec.get_settings(labels)["model.network.width"] == 16


def test_a_grid_may_stand_in_an_inner_table_but_not_among_a_factorys_options():
    settings = {"models.m.network.grid.width": [8, 16], "contenders.ridge.options.grid.a": [1, 2]}
    spec = load_spec(SPEC, settings)
    assert list(spec.models) == ["m[network.width=8]", "m[network.width=16]"]
    assert spec.contenders["ridge"].options == {"grid": {"a": [1, 2]}}


def test_seeds_are_replicates_and_other_keys_are_configurations():
    grids = {"datasets.line.grid": {"rows": [20, 30], "seed": [0, 1, 2]}}
    grids |= {
        "contenders.ridge.grid": {"options.alpha": [1, 100]},
        "contenders.ridge.datasets": ["line"],
    }
    results = compare.run(load_spec(SPEC, grids))
    means = results.means.query("learner != 'true'").set_index(["dataset", "learner"])
    assert len(means) == 4 and (means["trials"] == 12).all()
    assert results.metrics["replicate"].nunique() == 3
    widths = means.loc["line[rows=30]", "width"]
    assert widths["ridge[options.alpha=1]"] < widths["ridge[options.alpha=100]"]


def test_a_grid_of_the_specs_own_keys_runs_any_flow_for_each_combination():
    settings = {"dims": [2], "trials": 2, "methods": ["split"], "queries": 5}
    spec = load_spec("unstable", settings | {"grid": {"rows": [30, 40], "seed": [1, 2]}})
    results = run_variants(unstable.run, spec)
    assert results.means[["rows", "trials"]].to_numpy().tolist() == [[30, 4], [40, 4]]
    expected = unstable.run(load_spec("unstable", settings | {"rows": 40, "seed": 2})).metrics
    np.testing.assert_array_equal(results.metrics["width"][-2:], expected["width"])
    assert spec.parse(json.loads(spec.model_dump_json())) == spec


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grid": {key: list(range(1000)) for key in "abcdef"}}, "the limit is 256"),
        ({"datasets.line.grid": {"seed": list(range(257))}}, "the limit is 256"),
        (
            {
                "models.m.grid.seed": list(range(20)),
                "contenders.a": {"use": "m", "grid": {"seed": list(range(20))}},
            },
            "the limit is 256",
        ),
        (
            {
                "datasets.line.grid.seed": list(range(200)),
                "contenders.ridge.grid.seed": list(range(200)),
            },
            "the limit is 10,000",
        ),
        (
            {"datasets.line.grid.seed": list(range(200)), "grid.seed": list(range(200))},
            "the limit is 10,000",
        ),
        (
            {"models.m.grid.seed": [0, 1], "grid": {"models.m.network.width": [8, 16]}},
            "which a grid already expands",
        ),
        ({"grid.flow": ["compare", "tables"]}, "a spec has one flow"),
        ({"datasets.line.grid.rows": 5}, "must be a list"),
        ({"datasets.line.grid.rows": [20, 20]}, "repeats a value"),
        ({"datasets.line.grid.row": [20]}, "Did you mean 'rows'"),
        ({"contenders.ridge.method_options": {"jackknife+ab": {"bags": 10**9}}}, "at most 100,000"),
        (
            {"contenders.ridge.baseline": True, "contenders.b": {"use": "ridge", "baseline": True}},
            "each a baseline",
        ),
    ],
)
def test_an_oversized_or_invalid_spec_is_refused_before_any_work(settings, message, home):
    with pytest.raises(InputError, match=message):
        load_spec(SPEC, settings).check()
    assert not list(home.iterdir())


@pytest.mark.parametrize(
    "setting",
    [
        "tables trials",
        "shift grid",
        "airfoil jaw_trials",
        "unstable trials",
        "conditional trials",
        "paper trials",
        "leaderboard trials",
    ],
)
def test_a_count_of_a_billion_is_refused(setting):
    preset, key = setting.split()
    with pytest.raises(InputError):
        load_spec(preset, {key: 10**9}).check()


@given(st.permutations([("seed", 3), ("a.b", [1, 2]), ("width", 8)]), st.integers(0, 3))
def test_removing_the_seed_from_a_name_keeps_the_other_settings(pairs, count):
    settings = dict(pairs[:count])
    others = {key: value for key, value in settings.items() if key != "seed"}
    expected = format_name("model", others), "3" * ("seed" in settings)
    assert split_replicate(format_name("model", settings)) == expected


def test_replicates_of_a_data_set_stay_paired():
    settings = {"datasets.line.grid.seed": [0, 1, 2], "contenders.twin": "ridge"}
    table = compare.run(load_spec(SPEC, settings)).tables["Paired differences"]
    row = table.set_index("learner").loc["twin"]
    assert (row["score_difference"], row["score_difference_se"]) == (0, 0)


def test_a_grids_columns_neither_replace_nor_pool_the_flows_own(tmp_path):
    def run(spec):
        return Results(pd.DataFrame({"method": [spec.method, "cv+"], "width": 1.0}), ["method"])

    grid = {"trials": [1, 2], "method": ["split", "minmax"], "model.options.size": [1, "auto"]}
    spec = load_spec("tables", {"grid": grid, "model": {"use": "ridge"}})
    results = run_variants(run, spec)
    assert results.by == ["grid.trials", "grid.method", "model.options.size", "method"]
    assert len(results.means) == 16 and (results.means["trials"] == 1).all()
    results.metrics.to_parquet(tmp_path / "metrics.parquet")
    last = spec.select_variant(results.means.iloc[-1].to_dict())
    assert (last.trials, last.method, last.model.options) == (2, "minmax", {"size": "auto"})


def test_each_combination_has_its_own_settings():
    spec = load_spec(SPEC, {"grid": {"contenders.ridge.options.alpha": [1, 100]}})
    labels = {"dataset": "line", "rows": 25, "learner": "ridge"}
    settings = spec.get_settings(labels | {"contenders.ridge.options.alpha": 100})
    assert settings["contender.options.alpha"] == 100


def test_a_failed_combination_is_named_and_the_others_finish():
    def run(spec):
        if spec.dim == 2:
            raise ContenderError("The loss is NaN.")
        return Results(pd.DataFrame({"dim": [spec.dim], "loss": 1.0}), ["dim"])

    results = run_variants(run, load_spec({"flow": "train", "grid": {"dim": [1, 2, 3]}}))
    assert results.means["dim"].tolist() == [1, 3]
    assert results.failures == [("[dim=2]", "", "The loss is NaN.")]
