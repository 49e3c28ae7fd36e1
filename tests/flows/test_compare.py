import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_pinball_loss

from conformal import ConformalRegressor
from conformal.errors import InputError
from flows.experiments import compare
from flows.registry import load_spec
from icl import InContextRegressor
from icl.networks.prompting import PromptedNetwork
from tasks.benchmark.functions import create_extrapolation_grid
from tasks.benchmark.learners import LearnerSpec
from tasks.report.results import summarise
from tasks.report.text import format_summary

METHODS = ["split", "jackknife", "jackknife+", "minmax", "cv+", "jackknife+ab"]
LINE = {"source": "linear", "instances": 2, "trials": 2, "rows": 25, "queries": 7}
SPEC = {"datasets": {"line": LINE}, "learners": {"ridge": {"use": "ridge"}}}


@pytest.fixture(autouse=True)
def _no_figures(request, monkeypatch):
    if "figures" not in request.node.name:
        for name in ("plot_bands", "plot_trials"):
            monkeypatch.setattr(compare.figures, name, lambda *arguments: None)


def draw_trial(index):
    return load_spec(SPEC).schedule.sections[0].dataset.draw_trial(index)


def run(*settings):
    spec = load_spec(SPEC, settings)
    spec.check()
    return compare.run(spec)


@pytest.mark.parametrize("score", ["absolute", "normalized"])
def test_stored_predictions_give_the_estimators_intervals(score):
    methods = METHODS if score == "absolute" else ["split"]
    metrics = run(f"learners.ridge.methods={methods}", f"learners.ridge.score={score}").metrics
    trial = draw_trial(3)
    X, queries, targets = trial.X, trial.queries, trial.query_sets[0].y
    for method in [name for name in methods if name != "jackknife+ab"]:  # Its bags are random.
        model = ConformalRegressor(Ridge(), method, score=score, shuffle=False)
        ends = model.fit(X, trial.y).predict_interval(queries, 0.1)
        row = metrics.query("method == @method and trial == 3").iloc[0]
        inside = (ends.lower <= targets) & (targets <= ends.upper)
        assert row["coverage"] == inside.mean()
        assert_allclose(row["width"], (ends.upper - ends.lower).mean(), rtol=1e-6)


def test_coverage_holds_over_many_trials_in_a_few_steps(home):
    larger = ["datasets.line.instances=100", "datasets.line.rows=39", "datasets.line.queries=20"]
    metrics = run(*larger, "learners.ridge.methods=[jackknife+,split]").metrics
    means = summarise(metrics)
    assert (abs(means["coverage"] - 0.9) < 4 * means["coverage_se"] + 0.01).all()
    assert_allclose(means.query("learner == 'true'")["width"], 2 * norm.ppf(0.95) * 0.15)
    assert len(list(home.glob("store/*/*"))) == 5


@pytest.mark.parametrize(
    ("setting", "recomputed"),
    [
        ("name=other", set()),
        ("alphas=[0.2]", {"score_predictions", "score_true_intervals"}),
        ("learners.ridge.methods=[minmax]", {"score_predictions"}),
        ("learners.ridge.options.alpha=2", {"fit_subsets", "score_predictions"}),
        ("seed=1", {"fit_subsets", "score_predictions", "score_true_intervals"}),
    ],
)
def test_a_changed_value_recomputes_exactly_what_depends_on_it(home, setting, recomputed):
    run()
    before = set(home.glob("store/*/*"))
    run(setting)
    assert {path.parent.name for path in set(home.glob("store/*/*")) - before} == recomputed


def test_first_and_chunk_change_no_result():
    def widths(*settings):
        return run(*settings).metrics.query("learner == 'ridge'")["width"].tolist()

    assert widths("learners.ridge.first=3", "learners.ridge.chunk=2") == widths()[:3]


def test_one_fit_serves_both_regimes(home):
    both = run("datasets.line.regimes=[extrapolation,in-sample]").metrics
    assert len(list(home.glob("store/fit_subsets/*"))) == 1
    assert both.query("regime == 'extrapolation'")["guarantee"].isna().all()
    assert_allclose(both.query("regime == 'in-sample'")["width"], run().metrics["width"])


def test_the_grid():
    grid = create_extrapolation_grid(51, 3, np.random.default_rng(0))
    ladder = np.sort(grid, axis=0)
    assert_allclose(ladder[[0, 25, 50]].T, [[-3.5, 0, 3.5]] * 3, atol=1e-12)
    assert (ladder == ladder[:, :1]).all() and (grid[:, 0] != grid[:, 1]).any()


def test_a_model_that_learned_nothing_is_named_even_when_it_is_stored():
    model = "models.tiny={architecture='gpt2', network={width=8, layers=1}, recipe.steps=1}"
    for is_cached in (False, True):
        results = run(model)
        assert results.models["tiny"].cached == is_cached
        assert "tiny: The trained model is no better than" in format_summary(results)


def test_a_learner_with_a_batch_size_gets_many_trials_at_once(monkeypatch):
    settings = ["datasets.line.trials=5", "learners.ridge.use=gpt2-linear-1d", "device=cpu"]
    expected = run(*settings).metrics
    batch_sizes, predict_datasets = [], InContextRegressor._predict_floats

    def record_batch(self, datasets, subsets):
        batch_sizes.append(len(datasets))
        return predict_datasets(self, datasets, subsets)

    monkeypatch.setattr(InContextRegressor, "_predict_floats", record_batch)
    monkeypatch.setattr(PromptedNetwork, "uses_batches", True)
    metrics = run(*settings, "device=auto").metrics
    assert batch_sizes == [1, 10]  # The first is the warm-up.
    assert_allclose(metrics["width"], expected["width"], atol=1e-5)


def test_a_trained_model_a_baseline_and_figures_with_infinite_ends():
    results = run(
        "models.tiny={network.width=8, recipe.steps=2}",
        "learners={'$a^{$'={use='tiny'}, bayes={use='bayes', baseline=true}}",
        "alphas=[0.01, 0.2]",
    )
    means = results.means.query("alpha == 0.2").set_index("approach")
    assert list(means.index) == ["ICJ+", "J+", "true interval"] and list(results.models) == ["tiny"]
    assert_allclose(
        means.loc["ICJ+", "speedup"], means["seconds"].iloc[1] / means["seconds"].iloc[0]
    )
    assert np.isinf(results.means["width"][0]) and pd.isna(means.loc["true interval", "seconds"])
    assert len(results.figures) == 2
    for figure in results.figures.values():
        figure.draw_without_rendering()


def get_sign(X):
    return X[:, 0] > 0


@pytest.fixture
def sign_function(tmp_path, monkeypatch):
    path = tmp_path / "compare_strata.py"
    path.write_text("def get_sign(X):\n    return X[:, 0] > 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    return "compare_strata:get_sign"


@pytest.mark.parametrize(
    ("use", "score", "side"),
    [
        ("ridge", "signed", "both"),
        ("ridge", "quantile", "upper"),
        ("ridge", "distribution", "lower"),
        ("sklearn.linear_model:BayesianRidge", "auto", "both"),
    ],
)
def test_scores_sides_bounds_and_strata_match_the_estimator(use, score, side, sign_function):
    contender = {"use": use, "methods": ["auto"], "score": score, "side": side, "first": 1}
    contender |= {"bounds": [-50, np.inf], "by": sign_function}
    spec = load_spec({**SPEC, "alphas": [0.3], "learners": {"mine": contender}})
    spec.check()
    results = compare.run(spec)
    row = results.metrics.query("learner == 'mine'").iloc[0]
    trial = draw_trial(0)
    learner, y = LearnerSpec(use=use).build(), trial.query_sets[0].y
    model = ConformalRegressor(
        learner, "auto", score=score, by=get_sign, bounds=(-50, None), shuffle=False
    ).fit(trial.X, trial.y)
    expected = model.predict_interval(trial.queries, 0.3, side=side)
    widths = {
        "both": expected.upper - expected.lower,
        "upper": expected.upper - y,
        "lower": y - expected.lower,
    }
    assert (row["method"], row["approach"], row["infinite_share"]) == ("auto", "J+", 0)
    assert_allclose(row["width"], widths[side].mean())
    assert ("one-sided" in results.notes[-1]) == (side != "both")
    if side != "both":
        level = 0.7 if side == "upper" else 0.3
        loss = mean_pinball_loss(y, getattr(expected, side), alpha=level)
        assert_allclose(row["interval_score"], loss / 0.3)


def test_bounds_clip_the_stored_intervals():
    metrics = run("alphas=[0.01]", "learners.ridge.bounds=[-50, 60]").metrics
    assert (metrics.query("learner == 'ridge'")["width"] == 110).all()


def test_figures_draw_one_sided_bands():
    (panel,) = next(iter(run("learners.ridge.side=upper").figures.values())).axes
    (band,) = panel.collections[0].get_paths()
    assert len(band.vertices) > 2 * LINE["queries"] and np.isfinite(band.vertices).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("use='bayes', score='quantile'", "predicts no scale"),
        ("use='mlp', score='distribution'", "predicts no scale"),
        ("use='tiny', score='normalized'", "predicts no scale"),
        ("use='ridge', bounds=[1, 0]", "lower bound must be below"),
        ("use='ridge', by=0", "25 strata"),
        ("use='ridge', by=3", "must name a column"),
        ("use='ridge', by='region'", "module:function"),
        ("use='ridge', method_options.auto.folds=3", "auto takes no options"),
    ],
)
def test_contender_options_are_checked_before_any_work(settings, message):
    with pytest.raises(InputError, match=message):
        load_spec(SPEC, ["models.tiny.network.width=8", f"learners.mine={{{settings}}}"]).check()


def test_default_options_are_absent_from_the_dump_that_identifies_a_history():
    assert not {"side", "bounds", "by"} & set(load_spec(SPEC).model_dump()["learners"]["ridge"])
    spec = load_spec(SPEC, ["learners.ridge.bounds=[0, inf]"])
    assert type(spec).parse(json.loads(spec.model_dump_json())) == spec


def test_standard_errors_match_the_spread_between_fresh_runs():
    rng, means, errors = np.random.default_rng(0), [], []
    for _ in range(60):
        instance = np.arange(5).repeat(64)
        width = rng.normal(1, 0.5, 5)[instance] + rng.normal(0, 0.1, len(instance))
        row = summarise(pd.DataFrame({"k": 0, "instance": instance, "width": width}), ["k"])
        means.append(row["width"][0])
        errors.append(row["width_se"][0])
    assert np.mean(errors) == pytest.approx(np.std(means), rel=0.25)


def test_contenders_with_fewer_trials_are_compared_on_the_shared_ones():
    results = run("learners.copy={use='ridge', first=2, baseline=true}")
    rows = results.metrics.set_index(["learner", "trial"])
    assert rows.loc["copy", "width"].mean() != rows.loc["ridge", "width"].mean()
    paired = results.tables["Paired differences"].set_index("learner").loc["copy"]
    assert (paired["trials"], paired["width_difference"], paired["score_difference"]) == (2, 0, 0)
    expected = rows.loc["copy", "seconds"].mean() / rows.loc["ridge", "seconds"][:2].mean()
    assert_allclose(rows.loc["ridge", "speedup"], expected)
    assert "J+ with ridge has the lowest interval score of those that ran all 4" in results.finding


def test_the_jackknifes_fit_on_all_rows_counts_toward_the_limit():
    limit = InContextRegressor("set-linear-1d").get_capabilities().max_rows
    settings = ["learners.ridge.use=set-linear-1d", f"datasets.line.rows={limit + 1}"]
    load_spec(SPEC, settings).check()
    with pytest.raises(InputError, match=f"Got {limit + 1} rows"):
        load_spec(SPEC, [*settings, "learners.ridge.methods=[jackknife]"]).check()


def test_a_file_and_full_conformal_in_a_comparison(tmp_path):
    x = np.random.default_rng(0).normal(size=60)
    pd.DataFrame({"y": 2 * x, "x": x}).to_csv(tmp_path / "t.csv", index=False)
    table = f"datasets.line={{source='{tmp_path}/t.csv', target='y', rows=30, queries=5, trials=2}}"
    means = run(table, "learners.ridge.methods=[full,split]").means
    assert list(means["method"]) == ["full", "split"] and (means["width"] < 1).all()


def test_a_spec_file_may_have_an_uppercase_suffix(tmp_path):
    (tmp_path / "SPEC.TOML").write_text('flow = "unstable"')
    assert load_spec(str(tmp_path / "SPEC.TOML")).name == "SPEC"
