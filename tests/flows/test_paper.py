import pytest

from conformal.errors import InputError
from flows.experiments import paper, stability
from flows.registry import load_spec

SMALL = ["classes=[linear]", "instances=2", "trials=2", "rows=20", "queries=30", "retrained=2"]


def test_the_tables_stand_beside_the_printed_numbers():
    mlp = "mlp={hidden=32, steps=150, learning_rate=0.02}"
    spec = load_spec("paper-cpu", [*SMALL, mlp, "sweep_dims=[20]", "sweep_trials=3"])
    spec.check()
    results = paper.run(spec)
    table = results.tables["Table 2: 1-D, in-sample, alpha 0.06"].set_index("coverage / width")
    assert set(table.index) == {
        *(f"{method}, {name}" for method in ("ICJ+", "ICJ+aB") for name in ("gpt2", "set")),
        *("J+, mlp", "J+aB, mlp", "J+, bayes", "true interval"),
        *("J+, as printed", "ICJ+, as printed"),
    }
    assert table.loc["true interval", "linear"].endswith("/ 0.564 ± 0.000")
    assert "Table 5: 20-D, extrapolation, alpha 0.1" in results.tables
    swept = results.means.query("dataset == 'sweep-20d' and alpha == 0.1").set_index("learner")
    assert swept.loc["carried", "coverage"] < 0.5 < 0.8 < swept.loc["fresh", "coverage"]
    assert swept["guarantee"].isna().to_dict() == {"fresh": False, "carried": True, "true": False}


def test_the_full_protocol_is_the_paper_s():
    comparison = load_spec("paper").comparison
    assert len(comparison.models) == 10
    large = comparison.models["gpt2-relu-20d"].job().resolve()
    assert (large.config.layers, large.recipe.steps) == (12, 500_000)
    assert comparison.learners["mlp"].count_trials(comparison.datasets["relu-20d"]) == 320


def test_on_a_cpu_it_first_says_how_long_it_would_take(capsys):
    load_spec("paper", ["dims=[1]", "device=cpu"]).check()
    assert "days. Ctrl-C" in capsys.readouterr().err


def test_a_missing_gpu_is_refused():
    with pytest.raises(InputError, match="CUDA GPUs"):
        load_spec("paper", ["device=cuda:99"]).check()


def test_stability_finds_gpt2_sensitive_to_order_and_set_not():
    settings = ["classes=[linear]", "sizes=[5,20]", "permutations=6", "trials=6", "alpha=0.2"]
    spec = load_spec("stability", settings)
    spec.check()
    results = stability.run(spec)
    spread = results.tables["Median spread over orders"].groupby("learner")["spread"]
    assert spread.max()["set"] < 1e-6 < 1e-3 < spread.min()["gpt2"]
    moves = results.tables["Stability"].groupby("rows")["move"].mean()
    assert moves[20] < moves[5]
    assert (results.tables["Coverage given the training set"]["Theorem 1's minimum"] < 0).all()
