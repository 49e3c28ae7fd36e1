"""`icj predict` gives the library's numbers, and keeps its guarantee on awkward tables."""

import io
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from sklearn.linear_model import BayesianRidge

from conformal import ConformalRegressor
from conformal.intervals import Intervals
from conformal.learners.tuned_ridge import TunedRidge
from conformal.methods import Split
from flows.cli import icj
from icl import InContextRegressor
from tasks.predict.figures import plot_intervals
from tasks.predict.options import PredictOptions
from tasks.tables.peers import GaussianProcess, ridge

RESULTS = ["prediction", "lower", "upper"]
FAST = ["--learner", "ridge", "--score", "absolute"]
PLUGINS = """
import warnings
import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

class Plain:
    def fit(self, X, y):
        self.model = Ridge(0.01).fit(X, y)
    def predict(self, X):
        return self.model.predict(X)

class Noisy(Plain):
    def fit(self, X, y):
        warnings.warn(f"did not converge: {y.sum()}")
        warnings.warn("deprecated", FutureWarning)
        super().fit(X, y)

def create_scaled():
    return make_pipeline(StandardScaler(), Ridge(0.01))

def create_by_name():
    return make_pipeline(make_column_transformer(("passthrough", ["a", "b"])), Ridge(0.01))

def load_fitted():
    return Ridge(0).fit(np.array([[0, 0], [1, 0], [0, 1]]), [20, 23, 19])
"""


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "guarantee_plugins.py").write_text(PLUGINS)
    monkeypatch.syspath_prepend(tmp_path)


def draw_line(row_count, seed):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(0, 10, (2, row_count)).round(4)
    return pd.DataFrame(
        {"a": a, "b": b, "y": (20 + 3 * a - b + rng.normal(size=row_count)).round(4)}
    )


def draw_patients(patient_count, seed, first=0):
    rng = np.random.default_rng([seed, 1])
    patient = np.arange(patient_count).repeat(4)
    frame = draw_line(len(patient), seed).assign(patient=[f"p{first + i}" for i in patient])
    frame["a"] = (rng.uniform(0, 10, patient_count)[patient] + frame["a"] / 1000).round(4)
    frame["b"] = (rng.uniform(0, 10, patient_count)[patient] + frame["b"] / 1000).round(4)
    return frame.assign(y=rng.normal(0, 10, patient_count)[patient] + rng.normal(size=len(frame)))


def invoke(train, new, *options):
    train.to_csv("train.csv", index=False)
    new.to_csv("new.csv", index=False)
    arguments = ["predict", "train.csv", "new.csv", "--target", "y", *options]
    return CliRunner().invoke(icj, arguments, catch_exceptions=False)


def run_predict(train, new, *options):
    result = invoke(train, new, *options)
    assert result.exit_code == 0, result.stderr
    lines = result.stderr.splitlines()
    assert len(set(lines)) == len(lines)
    return pd.read_csv(io.StringIO(result.stdout)), result.stderr


def find_covered(output):
    return output["y"].between(output["lower"], output["upper"])


@pytest.mark.parametrize(
    ("name", "create_learner", "score"),
    [
        ("tabular", InContextRegressor, "auto"),
        ("ridge", ridge, "normalized"),
        ("sklearn.linear_model:BayesianRidge", BayesianRidge, "auto"),
    ],
)
def test_unknown_cells_get_the_library_numbers(name, create_learner, score):
    train = draw_line(24, 0).assign(town=["x", "w", "z"] * 8, id=range(24))
    new = draw_line(4, 1).assign(town=["x", "unseen", "w", "z"], id=range(4))
    new.loc[2, "a"] = np.nan
    output, stderr = run_predict(train, new, "--learner", name, "--seed", "3")
    model = ConformalRegressor(create_learner(), "auto", score=score, random_state=3)
    with pytest.warns(UserWarning, match="Left out|Widened"):
        model.fit(train.drop(columns="y"), train["y"])
        means, intervals = model.predict(new), model.predict_interval(new)
    assert_allclose(output[RESULTS].T, [means, intervals.lower, intervals.upper])
    assert stderr.count("Widened") == 1 and "row 3, 4, in 'a', 'town'" in stderr


@pytest.mark.parametrize("score", ["auto", "signed", "quantile", "distribution"])
def test_levels_side_bounds_and_ignored_strata_get_the_library_numbers(score):
    train, new = (draw_line(n, n).assign(region=["x", "w"] * (n // 2)) for n in (120, 10))
    train["y"], new["y"] = train["y"] - 60, new["y"] - 60
    output, stderr = run_predict(
        train, new, "--learner", "ridge", "--score", score, "--method", "split", "--by", "region",
        "--ignore", "region", "--alpha", "0.2", "--alpha", "0.125", "--side", "upper",
        "--bounds", "-100,-5",
    )  # fmt: skip
    model = ConformalRegressor(
        ridge(),
        "split",
        score=score,
        by=lambda X: X.index % 2,
        bounds=(-100, -5),
        random_state=0,
    ).fit(train[["a", "b"]], train["y"])
    expected = model.predict_interval(new, [0.2, 0.125], side="upper")
    names = ["lower_80", "upper_80", "lower_87.5", "upper_87.5"]
    assert list(output) == [*new, "prediction", *names]
    assert_allclose(output[names].T, [e for i in expected for e in (i.lower, i.upper)])
    assert (output["lower_80"] == -100).all()
    assert stderr.count("within each stratum") == 2 and "Warning" not in stderr


def test_an_unseen_stratum_is_infinite_and_named():
    train = draw_line(40, 0).assign(region=["x", "w"] * 20)
    new = draw_line(3, 1).assign(region=["x", "unseen", "w"])
    output, stderr = run_predict(train, new, *FAST, "--by", "region", "--ignore", "region")
    assert list(np.isinf(output["upper"])) == [False, True, False]
    assert "stratum 'unseen' is unseen" in stderr


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_an_open_side_reads_back_as_infinity(suffix):
    options = ["--side", "upper", "--method", "split", "--out", f"out.{suffix}"]
    assert invoke(draw_line(30, 0), draw_line(3, 1), *FAST, *options).exit_code == 0
    read = {
        "csv": pd.read_csv,
        "xlsx": partial(pd.read_excel, engine="openpyxl"),
        "parquet": pd.read_parquet,
    }[suffix]
    output = read(f"out.{suffix}")
    assert (output["lower"] == -np.inf).all() and np.isfinite(output["upper"]).all()


def test_an_open_side_is_drawn_to_the_edge_of_the_plot():
    means, infinite = np.arange(3.0), np.full(3, np.inf)
    levels = [Intervals(means - 1 / a, infinite, a, "", "", 1, side="lower") for a in (0.2, 0.1)]
    (axes,) = plot_intervals(means, levels, means + 5, "y").axes
    assert axes.get_title() == "90%, 80% lower prediction bounds" and axes.get_ylim()[1] > 7
    for collection, margin in zip(axes.collections, (10, 5), strict=True):
        expected = [[mean - margin, axes.get_ylim()[1]] for mean in means]
        assert_allclose(np.array(collection.get_segments())[..., 1], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--alpha 0.1 --alpha 0.1", "repeats a value"),
        ("--bounds 5,1", "lower bound must be below"),
        ("--bounds nan,", "lower bound must be below"),
        ("--bounds 5", "expected LOW,HIGH"),
        ("--bounds ,0", "train.csv: The target is"),
        ("--group patient --no-group", "contradict"),
        ("--group patient --shift", "together with --shift"),
        ("--group patient --delta 0.1", "together with --delta"),
        ("--group patient --method full", "together with --method full"),
        ("--group patient --by patient", "both groups and strata"),
        ("--group y", "cannot define groups"),
        ("--by a --by b", "expected one column"),
        ("--by patient --ignore patient", "lacks the column 'patient' of --by"),
        ("--ratio-bound 2", "both --delta and --shift"),
        ("--shift --delta 0.1", "needs --ratio-bound"),
        ("--alpha 0.1 --alpha 0.01", "99 rows are needed"),
        ("--method prefit", "returns a fitted model"),
    ],
)
def test_contradictory_options_are_refused_before_any_fit(options, message, monkeypatch):
    monkeypatch.setattr(TunedRidge, "fit", lambda *_: pytest.fail("fitted"))
    train = draw_patients(12, 0)
    result = invoke(train, draw_line(3, 1), *FAST, "--ignore", "patient", *options.split())
    assert result.exit_code and message in result.stderr and not result.stdout


@pytest.mark.parametrize(
    "learner",
    ["ridge", "boosting", "gaussian-process", "guarantee_plugins:Plain",
     "guarantee_plugins:create_scaled", "guarantee_plugins:create_by_name"],
)  # fmt: skip
def test_copied_rows_are_left_out_across_a_row_number(learner):
    rows, new = draw_line(50, 0), draw_line(40, 1)
    options = ["--learner", learner, "--method", "split", "--score", "absolute"]
    expected, _ = run_predict(rows, new, *options)
    rows["name"] = [f"house {chr(65 + i // 9)}{chr(65 + i % 9)}" for i in range(50)]
    output, stderr = run_predict(pd.concat([rows, rows]).assign(Obs=range(1, 101)), new, *options)
    assert_allclose(output[RESULTS], expected[RESULTS])
    assert "Used 50 rows and 2 columns" in stderr and "Groups" not in stderr
    assert "train.csv: Left out 50 of 100 rows" in stderr and "row 52, 53," in stderr
    assert "pass --group" in stderr


@pytest.mark.parametrize("learner", ["guarantee_plugins:Plain", "guarantee_plugins:create_scaled"])
def test_a_factory_regressor_is_widened_for_a_missing_value(learner):
    new = draw_line(100, 1).assign(a=np.nan)
    output, stderr = run_predict(draw_line(60, 0), new, "--learner", learner, "--method", "split")
    assert find_covered(output).mean() > 0.8 and "Widened" in stderr


@pytest.mark.parametrize("variant", ["text", "ignored", "serial", "missing"])
def test_groups_are_detected_and_new_groups_are_covered(variant):
    train, new = draw_patients(25, 0), draw_patients(100, 1, first=25)
    options = ["--learner", "sklearn.tree:DecisionTreeRegressor", "--score", "absolute"]
    options += ["--ignore", "patient"] * (variant == "ignored")
    if variant == "serial":
        train, new = (f.assign(patient=f["patient"].str[1:].astype(int)) for f in (train, new))
    if variant == "missing":
        train.loc[0, "patient"] = None
    output, stderr = run_predict(train, new, *options)
    assert "by 'patient'" in stderr and "--no-group" in stderr and "from new groups" in stderr
    assert find_covered(output).mean() > 0.75 and "Warning" not in stderr
    if variant == "missing":
        assert "row 2: the group column" in invoke(train, new, "--group", "patient").stderr
        return
    explicit, _ = run_predict(train, new.drop(columns="patient"), *options, "--group", "patient")
    model = ConformalRegressor(
        PredictOptions("", "", "", learner=options[1]).create_learner(), random_state=0
    )
    expected = model.fit(train[["a", "b"]], train["y"], train["patient"]).predict_interval(new)
    assert_allclose([output["upper"], explicit["upper"]], [expected.upper] * 2)
    if variant == "ignored":
        ungrouped, stderr = run_predict(train, new, *options, "--no-group")
        assert find_covered(ungrouped).mean() < 0.4 and "Groups" not in stderr


def test_recurring_patients_are_not_groups():
    _, stderr = run_predict(
        draw_patients(25, 0), draw_patients(25, 0)[::4], *FAST, "--method", "split"
    )
    assert "Groups" not in stderr and "Guarantee: Covers" in stderr


@pytest.mark.parametrize(
    ("patient_count", "options", "cause"),
    [
        (25, ["--delta", "0.1"], "--delta cannot take groups"),
        (25, ["--shift"], "--shift cannot take groups"),
        (8, [], "needs 9 groups and would have 8"),
    ],
)
def test_unusable_groups_withdraw_the_guarantee(patient_count, options, cause):
    train, new = draw_patients(patient_count, 0), draw_patients(10, 0, first=25)
    _, stderr = run_predict(train, new, *FAST, "--ignore", "patient", *options)
    assert "Guarantee: None. Column 'patient'" in stderr and cause in stderr
    assert "Covers at least" not in stderr


def test_new_groups_under_shift_are_refused_with_the_cause():
    result = invoke(draw_patients(25, 0), draw_patients(10, 1, first=25), *FAST, "--shift")
    assert result.exit_code == 1 and "--shift cannot take groups" in result.stderr
    assert "Widened" not in result.stderr


@pytest.mark.parametrize("learner", ["ridge", "forest", "tabular"])
def test_a_counter_in_a_sorted_table_is_left_out(learner):
    train, new = draw_line(60, 0).sort_values("y"), draw_line(30, 1)
    options = ["--learner", learner, "--method", "split", "--score", "absolute"]
    expected, _ = run_predict(train, new, *options)
    output, stderr = run_predict(
        train.assign(Obs=range(1, 61)), new.assign(Obs=range(1, 31)), *options
    )
    assert_allclose(output[RESULTS], expected[RESULTS])
    assert stderr.count("'Obs'") == 1 and "Left out 'Obs': a row counter" in stderr


def test_times_with_a_zone_and_without_are_refused():
    times = pd.date_range("2024-01-01", periods=30, freq="h")
    train = draw_line(30, 0).assign(when=times.tz_localize("+09:00"))
    result = invoke(train, draw_line(30, 1).assign(when=times), *FAST)
    assert result.exit_code == 1 and "'when'" in result.stderr and "time zone" in result.stderr


def test_shift_weights_rows_when_only_the_spread_differs():
    def draw_rows(row_count, spread, seed):
        x, noise = np.random.default_rng(seed).normal(size=(2, row_count))
        return pd.DataFrame({"x": spread * x, "y": noise * (0.2 + np.abs(spread * x))})

    train, new = draw_rows(1000, 1, 0), draw_rows(1000, 1.6, 1)
    unweighted, _ = run_predict(train, new, *FAST, "--method", "split")
    weighted, _ = run_predict(train, new, *FAST, "--method", "split", "--shift")
    assert find_covered(unweighted).mean() < 0.83 and find_covered(weighted).mean() > 0.86
    assert np.isinf(weighted["upper"]).mean() < 0.15


def test_every_column_is_used_or_named_with_its_reason():
    quarter = np.arange(60) * 7 % 40
    train = draw_line(60, 0).assign(
        quarter=[f"{2010 + q // 4}Q{1 + q % 4}" for q in quarter],
        blank=None,
        id=np.arange(60) * 7 + 1000,
        source="survey",
        **{f"note{i}": [f"text {row} {i} b" for row in range(60)] for i in range(8)},
    )
    train["y"] += 10 * quarter
    output, stderr = run_predict(
        train, train[["a", "b", "quarter"]][:5], *FAST, "--method", "split"
    )
    assert (output["upper"] - output["lower"]).max() < 8
    notes = ", ".join(f"'note{i}'" for i in range(8))
    assert {line for line in stderr.splitlines() if line.startswith("Left out")} == {
        "Left out 'id': an identifier.",
        f"Left out {notes}: text that seldom repeats.",
        "Left out 'blank': an empty column.",
        "Left out 'source': constant, and absent from new.csv.",
    }


@pytest.mark.parametrize(("cells", "exit_code"), [("empty", 1), ("absent", 1), ("filled", 0)])
def test_a_copy_of_the_target_is_named(cells, exit_code):
    train, new = draw_line(30, 0), draw_line(5, 1)
    new = {"empty": new.assign(total=None), "absent": new, "filled": new.assign(total=new["y"])}
    result = invoke(train.assign(total=train["y"]), new[cells], *FAST, "--method", "split")
    assert result.exit_code == exit_code
    assert result.stderr.count("'total'") == 1 and "--ignore" in result.stderr


def test_a_large_table_is_split_within_the_limits_of_each_learner(monkeypatch):
    fitted_counts, fit = [], TunedRidge.fit

    def record_fit(self, X, y):
        fitted_counts.append(len(y))
        return fit(self, X, y)

    monkeypatch.setattr(TunedRidge, "fit", record_fit)
    _, stderr = run_predict(draw_line(100_000, 0), draw_line(5, 1), "--learner", "ridge")
    assert "Method: split" in stderr and max(fitted_counts) == 80_000
    options = PredictOptions("", "", "y")
    assert options.choose_method(InContextRegressor(), 100_000, None) == Split(0.9)
    assert options.choose_method(GaussianProcess(), 100_000, None) == Split(0.98)


def test_rows_outside_the_support_are_infinite_and_named_once():
    train, new = draw_line(200, 0), draw_line(150, 1).drop(columns="y")
    new["a"] *= 1.5
    output, stderr = run_predict(train, new, *FAST, "--method", "split", "--shift")
    is_outside = new["a"] > train["a"].max()
    assert list(np.isinf(output["upper"])) == list(is_outside)
    rows = ", ".join(map(str, new.index[is_outside][:6] + 2))
    assert stderr.count("Warning") == 1 and f"new.csv: Row {rows} and" in stderr


@pytest.mark.parametrize("options", [[], ["--bounds", "0,100"]])
def test_an_advancing_date_under_shift_is_refused_by_name(options):
    days = pd.date_range("2024-01-01", periods=90)
    train, new = draw_line(60, 0).assign(sold=days[:60]), draw_line(30, 1).assign(sold=days[60:])
    result = invoke(train, new, *FAST, "--method", "split", "--shift", *options)
    assert (
        result.exit_code == 1 and "column 'sold'" in result.stderr and "--ignore" in result.stderr
    )


@pytest.mark.parametrize(("constant", "other"), [(1, 2), ("old", "new")])
def test_a_changed_constant_is_named(constant, other):
    train, new = draw_line(30, 0).assign(machine=constant), draw_line(30, 1).assign(machine=other)
    new.loc[0, "machine"] = constant
    _, stderr = run_predict(train, new, *FAST, "--method", "split")
    assert "'machine' is constant in training, but has another value in row 3, 4," in stderr
    assert "clearly differ" not in stderr


def test_widths_have_no_step_in_the_number_of_missing_training_values():
    train, new, widths = draw_line(100, 0), draw_line(200, 1).assign(a=np.nan), []
    for missing_count in (4, 5):
        train.loc[: missing_count - 1, "a"] = np.nan
        output, _ = run_predict(train, new, *FAST, "--method", "cv+")
        assert find_covered(output).mean() > 0.9
        widths.append((output["upper"] - output["lower"]).mean())
    assert_allclose(*widths, rtol=0.15)


def test_prefit_calibrates_a_fitted_model_on_all_rows():
    train, new = draw_line(19, 0), draw_line(3, 1)
    options = ["--learner", "guarantee_plugins:load_fitted", "--method", "prefit"]
    output, _ = run_predict(train, new, *options)
    errors = np.sort(np.abs(train["y"] - (20 + 3 * train["a"] - train["b"])))
    assert_allclose(output["upper"], 20 + 3 * new["a"] - new["b"] + errors[17])


def test_ridge_imports_no_torch_and_learner_warnings_appear_once():
    draw_line(30, 0).to_csv("train.csv", index=False)
    code = (
        "import sys; from flows.cli import icj\n"
        "for learner in ('ridge', 'guarantee_plugins:Noisy'):\n"
        "    arguments = 'predict train.csv train.csv --target y --method split --learner'\n"
        "    icj([*arguments.split(), learner], standalone_mode=False)\n"
        "sys.exit(' '.join({'torch', 'mlflow', 'prefect'} & set(sys.modules)) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Warning") == result.stderr.count("Warning: did not converge") == 1
