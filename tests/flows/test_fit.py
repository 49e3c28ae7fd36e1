"""`icj fit`, and `icj predict` with a saved model or with more rows than one chunk."""

import io
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from conformal import ConformalRegressor, load_model
from conformal.labels import LabelColumn
from flows.cli import icj
from tasks.predict import run, scoring

FAST = "--learner least-squares --score absolute"
RESULTS = ["prediction", "lower", "upper"]


def draw_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    area, town = rng.uniform(40, 120, row_count).round(1), rng.choice(["a", "b"], row_count)
    return pd.DataFrame(
        {
            "email": [f"person {seed} {row}@example.org" for row in range(row_count)],
            "town": town,
            "area": area,
            "sold": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(rng.integers(99, size=row_count), "D"),
            "y": (area * 2 + 30 * (town == "a") + rng.normal(0, 5, row_count)).round(2),
        }
    )


def draw_patients(count, first):
    rows = draw_rows(4 * count, first)
    return rows.assign(patient=[f"p{first + row // 4}" for row in rows.index])


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_rows(80, 0).to_csv("train.csv", index=False)
    draw_rows(60, 1).to_csv("new.csv", index=False)


def invoke(command, exit_code=0):
    result = CliRunner().invoke(icj, command.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.stderr
    return result


def read_output(result):
    return pd.read_csv(io.StringIO(result.stdout))


@pytest.mark.parametrize(
    ("fit_options", "options"),
    [
        ("--method split", ""),
        ("--learner ridge --method split --alpha 0.2 --alpha 0.3 --side upper --bounds 0,", ""),
        (f"{FAST} --by town --ignore town --seed 3", "--alpha 0.2"),
        (f"{FAST} --delta 0.2", ""),
        (f"{FAST} --group patient", ""),
        (f"{FAST} --method full", ""),
        (f"{FAST} --method split", "--shift --alpha 0.3"),
    ],
)
def test_a_saved_model_gives_the_output_and_the_messages_of_two_files(fit_options, options):
    train, new = draw_patients(20, 0).assign(source="survey"), draw_patients(15, 20)
    if "--group" not in fit_options:
        train, new = train.drop(columns="patient"), new.drop(columns="patient")
    train.loc[3, "y"], new.loc[5, "area"] = np.nan, np.nan
    new["area"] += 0 if "--shift" in options else 50
    pd.concat([train, train[:9]]).to_csv("train.csv", index=False)
    new.to_csv("new.csv", index=False)
    expected = invoke(f"predict train.csv new.csv --target y {fit_options} {options}")
    invoke(f"fit train.csv --target y --out model {fit_options}")
    Path("train.csv").unlink()
    result = invoke(f"predict --model model new.csv {options}")
    assert result.stdout == expected.stdout and result.stderr == expected.stderr
    assert "Warning: new.csv" in result.stderr and "constant, and absent" in result.stderr


def test_left_out_columns_are_neither_stored_nor_required():
    draw_patients(20, 0).to_csv("train.csv", index=False)
    stderr = invoke(f"fit train.csv --target y --out model {FAST} --ignore patient").stderr
    assert "The values of 'patient' repeat" in stderr and "calibrated on 80 rows" in stderr
    with zipfile.ZipFile("model/model.zip") as archive:
        stored = b"".join(map(archive.read, archive.namelist()))
    assert b"area" in stored and b"example.org" not in stored and b'"p13"' not in stored
    draw_rows(3, 1)[["sold", "area", "town"]].to_csv("new.csv", index=False)
    assert len(read_output(invoke("predict --model model new.csv"))) == 3


def test_fit_names_a_stratum_that_is_too_small():
    draw_rows(80, 0).assign(town=["rare"] * 3 + ["a"] * 77).to_csv("train.csv", index=False)
    stderr = invoke(f"fit train.csv --target y --out model {FAST} --by town").stderr
    assert "Warning: Some intervals will be infinite: stratum 'rare' has under" in stderr


def test_new_groups_withdraw_the_guarantee_of_a_model_without_groups():
    draw_patients(20, 0).to_csv("train.csv", index=False)
    draw_patients(15, 20).to_csv("new.csv", index=False)
    invoke(f"fit train.csv --target y --out model {FAST}")
    stderr = invoke("predict --model model new.csv").stderr
    assert "Guarantee: None. Column 'patient'" in stderr and "Fit again with --group" in stderr
    assert "Guarantee: Covers" in invoke("predict --model model new.csv --no-group").stderr


@pytest.mark.parametrize("source", [f"train.csv --target y {FAST}", "--model model"])
def test_low_coverage_warns_and_fails_under_strict(source):
    invoke(f"fit train.csv --target y --out model {FAST}")
    assert "Warning" not in invoke(f"predict {source} new.csv --strict").stderr
    new = draw_rows(300, 1)
    new.assign(y=new["y"] + 17).to_csv("new.csv", index=False)
    stderr = invoke(f"predict {source} new.csv").stderr
    assert "Warning: The measured coverage of" in stderr and "below the level of 90%" in stderr
    invoke(f"predict {source} new.csv --strict --out out.csv", exit_code=1)
    output = pd.read_csv("out.csv")
    assert len(output) == 300 and output["y"].between(output["lower"], output["upper"]).mean() < 0.1


def test_one_missed_group_is_not_low_coverage():
    draw_patients(40, 0).to_csv("train.csv", index=False)
    new = draw_rows(300, 1).assign(patient=["q1", "q2", "q3"] * 100)
    new.assign(y=new["y"] + 99 * (new["patient"] == "q1")).to_csv("new.csv", index=False)
    invoke(f"predict train.csv new.csv --target y {FAST} --group patient --strict")


def test_chunks_give_the_output_and_the_checks_of_one_pass(monkeypatch):
    new = draw_rows(400, 1)
    new.loc[100:, "area"] += 70
    new.loc[[5, 150, 160, 399], "area"] = np.nan
    new.to_csv("new.csv", index=False)
    command = f"predict train.csv new.csv --target y {FAST} --plot plot.svg"
    expected = invoke(command)
    monkeypatch.setattr(run, "CHUNK_ROWS", 100)
    monkeypatch.setattr(scoring, "SAMPLE_ROWS", 90)
    result = invoke(command)
    pd.testing.assert_frame_equal(read_output(result), read_output(expected), rtol=1e-12)
    (widened,) = set(result.stderr.splitlines()) - set(expected.stderr.splitlines())
    assert "row 7, in 'area'. This is for the first of 3 chunks" in widened
    assert "differ from the training rows in 'area'" in result.stderr


def test_an_in_context_learner_gives_the_same_output_in_smaller_chunks(monkeypatch):
    command = "predict train.csv new.csv --target y --method split"
    expected = invoke(command)
    monkeypatch.setattr(run, "PROMPTED_CHUNK_ROWS", 14)
    result = invoke(command)
    pd.testing.assert_frame_equal(read_output(result), read_output(expected), rtol=1e-5)
    assert result.stderr == expected.stderr


def test_an_error_in_a_late_chunk_writes_nothing(monkeypatch):
    monkeypatch.setattr(run, "CHUNK_ROWS", 20)
    train, new = draw_rows(80, 0), draw_rows(60, 1)
    train.assign(total=train["y"]).to_csv("train.csv", index=False)
    new.assign(total=new["y"].mask(new.index == 59)).to_csv("new.csv", index=False)
    for output in ("", "--out out.csv"):
        assert not invoke(f"predict train.csv new.csv --target y {FAST} {output}", 1).stdout
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("kind", ["frame", "array"])
@pytest.mark.filterwarnings("ignore:Left out")
def test_a_model_that_the_library_saved_gives_its_own_numbers(kind):
    train, new = (f.assign(code=["007", "7"] * 30) for f in (draw_rows(60, 0), draw_rows(60, 1)))
    train, new = (f.assign(code=f["code"].mask(f.index % 3 == 0, "x")) for f in (train, new))
    X, X_new = train.drop(columns="y"), new.drop(columns=["y", "email"])
    if kind == "array":
        X, X_new, new = X[["area"]].to_numpy(), X_new[["area"]].to_numpy(), new[["area", "y"]]
    model = ConformalRegressor(random_state=0).fit(X, train["y"])
    model.save_model("model")
    new.drop(columns="email", errors="ignore").to_csv("new.csv", index=False)
    result, intervals = (
        invoke("predict --model model new.csv --target y"),
        model.predict_interval(X_new),
    )
    expected = [model.predict(X_new), intervals.lower, intervals.upper]
    assert_allclose(read_output(result)[RESULTS].T, expected)
    assert "of the 60 new rows that have the target" in result.stderr


def test_a_label_column_reaches_no_learner():
    rows = draw_rows(80, 0)
    transformer = make_column_transformer(("drop", []), remainder="passthrough")
    pipeline = make_pipeline(transformer, Ridge())
    for learner in (Ridge(), pipeline):
        widths = [
            ConformalRegressor(learner, "split", by=by, random_state=0)
            .fit(rows[names], rows["y"])
            .predict_interval(rows[names], 0.2)
            .upper
            for by, names in (
                (LabelColumn("town"), ["town", "area"]),
                (lambda X: rows["town"][X.index], ["area"]),
            )
        ]
        assert_allclose(*widths)


def test_other_packages_types_need_trust():
    learner = "--learner sklearn.tree:DecisionTreeRegressor --method split --score absolute"
    option = "--trust sklearn.tree._tree.Tree"
    assert option in invoke(f"fit train.csv --target y --out model {learner}").stderr
    assert option in invoke("predict --model model new.csv", exit_code=1).stderr
    invoke(f"predict --model model new.csv {option}")
    invoke("fit train.csv --target y --out model --learner gaussian-process --method split")
    invoke("predict --model model new.csv")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict new.csv", "Give TRAIN and NEW"),
        ("predict train.csv new.csv --model model", "Give TRAIN and NEW"),
        ("predict train.csv new.csv --target y --trust a.B", "only with --model"),
        ("predict --model model new.csv --seed 0", "--seed is fixed by the model"),
        ("predict --model model new.csv --target area", "predicts 'y', not 'area'"),
        ("predict --model model new.csv --alpha 0.001", "999 rows are needed"),
        ("predict --model model new.csv --delta 0.1", 'Method "split" has one'),
        ("predict --model model new.csv --out new.csv", "never overwritten"),
        ("predict --model new.csv new.csv", "not a saved model"),
        ("predict --model newer new.csv", "Upgrade icj"),
        ("predict --model damaged new.csv", "is damaged"),
        ("fit train.csv --target y --out train.csv", "is a file"),
        ("fit train.csv --target y --out train.csv/model", "name a writable directory"),
        ("fit train.csv --target y --out model --register a --delta 0.1", "takes no delta"),
        (
            f"fit train.csv --target y --out model {FAST} --method split --alpha 0.02",
            "49 are needed",
        ),
    ],
)
def test_a_refusal_is_one_message_and_keeps_the_model(command, message):
    invoke(f"fit train.csv --target y --out model {FAST}")
    for name, stored in {"newer": {"version": 99}, "damaged": {"version": 1}}.items():
        if name in command:
            load_model("model").save_model(name, {"icj_fit": stored})
    saved = Path("model/model.zip").read_bytes()
    result = CliRunner().invoke(icj, command.split(), catch_exceptions=False)
    assert result.exit_code and message in result.stderr and not result.stdout
    assert Path("model/model.zip").read_bytes() == saved


def test_ridge_imports_neither_torch_nor_prefect_nor_mlflow():
    commands = [
        "fit train.csv --target y --learner ridge --method split --out model",
        "predict --model model new.csv --out out.csv",
        "evaluate out.csv --target y",
    ]
    code = (
        "import sys; from flows.cli import icj\n"
        f"for command in {commands}: icj(command.split(), standalone_mode=False)\n"
        "sys.exit(' '.join({'torch', 'mlflow', 'prefect'} & set(sys.modules)) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
