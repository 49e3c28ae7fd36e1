import io
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

from conformal import ConformalRegressor
from conformal.diagnostics import find_drifted_columns
from flows.cli import icj
from icl import InContextRegressor
from icl.networks.stack import network
from tasks.spreadsheets import writing

RESULTS = ["prediction", "lower", "upper"]


def houses(rows, seed):
    rng = np.random.default_rng(seed)
    area, town = rng.uniform(40, 120, rows).round(1), rng.choice(["north", "south"], rows)
    price = area * np.where(town == "north", 3, 2) + rng.normal(0, 5, rows)
    ids = [f"{seed}{row:04}" for row in range(rows)]
    return pd.DataFrame({"id": ids, "town": town, "area": area, "price": price.round(2)})


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    houses(40, 1).to_csv("train.csv", index=False)
    houses(25, 0).to_csv("new.csv", index=False)


def run(*options, train="train.csv", new="new.csv"):
    arguments = ["predict", train, new, "--target", "price", *options]
    return CliRunner().invoke(icj, arguments, catch_exceptions=False)


def test_keeps_the_cells_and_adds_the_library_s_intervals(tmp_path):
    result = run()
    written = [line.rsplit(",", 3)[0] for line in result.stdout.splitlines()]
    assert written == (tmp_path / "new.csv").read_text().splitlines()
    train, new, columns = houses(40, 1), houses(25, 0), ["town", "area"]
    model = ConformalRegressor(InContextRegressor(), random_state=0)
    expected = model.fit(train[columns], train["price"]).predict_interval(new[columns])
    found = pd.read_csv(io.StringIO(result.stdout))
    assert_allclose(found[RESULTS].T, [model.predict(new[columns]), expected.lower, expected.upper])
    inside = found["price"].between(found["lower"], found["upper"]).sum()
    for words in ("Used 40 rows", "at least 80%", f"({inside} of the 25", "jackknife+", "'id'"):
        assert words in result.stderr
    assert "Warning" not in result.stderr


def test_rows_without_a_target_are_counted():
    train = houses(40, 1)
    train.loc[:2, "price"] = np.nan
    train.to_csv("train.csv", index=False)
    houses(5, 0)[["area", "town"]].to_csv("new.csv", index=False)
    said = run().stderr
    assert "Used 37 rows" in said and "skipped 3" in said and "Measured" not in said


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--method", "cv+", "--learner", "ridge"], "cv+ with ridge"),
        (["--alpha", "0.2", "--delta", "0.1"], "80% of new rows for 90% of training sets"),
        (["--shift"], "effective sample size"),
        (["--ignore", "id,town", "--score", "absolute"], "1 column"),
        (["--learner", "sklearn.linear_model:LinearRegression"], "LinearRegression"),
    ],
)
def test_options(options, words):
    result = run(*options)
    assert result.exit_code == 0 and words in result.stderr


@pytest.mark.parametrize("learner", ["tabular", "ridge"])
def test_rows_with_novel_gaps_and_categories_are_still_covered(learner):
    houses(80, 1).assign(blank=None).to_csv("train.csv", index=False)
    new = houses(400, 0)
    new.to_csv("whole.csv", index=False)
    kind = new.index % 4
    new["area"], new["town"] = new["area"].mask(kind % 2 == 1), new["town"].mask(kind > 1, "west")
    new.to_csv("new.csv", index=False)
    result = run("--learner", learner)
    found = pd.read_csv(io.StringIO(result.stdout))
    whole = pd.read_csv(io.StringIO(run("--learner", learner, new="whole.csv").stdout))
    inside = found["price"].between(found["lower"], found["upper"])
    assert inside.groupby(kind).mean().min() > 0.8
    assert_allclose(found[RESULTS][kind == 0], whole[RESULTS][kind == 0])
    assert result.stderr.count("Warning: new.csv: Widened") == 1
    assert "row 3, 4, 5, 7, 8, 9 and 294 more, in 'town', 'area'" in result.stderr
    assert "Left out 'blank': an empty column" in result.stderr


def test_a_user_s_regressor_gets_floats(tmp_path, monkeypatch):
    source = "from sklearn.linear_model import HuberRegressor\nclass Mine(HuberRegressor): ...\n"
    (tmp_path / "my_regressor.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert run("--learner", "my_regressor:Mine", "--method", "split").exit_code == 0


def test_a_large_table_gets_split_and_says_so(monkeypatch):
    monkeypatch.setattr(network, "MAX_LEAVE_ONE_OUT_ROWS", 35)
    assert "Method: split" in run("--alpha", "0.2").stderr


def test_warns_of_a_clear_shift_and_seldom_otherwise():
    new = houses(25, 0)
    new.assign(area=new["area"] + 70).to_csv("new.csv", index=False)
    assert "differ from the training rows in 'area'," in run().stderr
    draws = [houses(160, seed)[["town", "area"]] for seed in range(60)]
    assert not any(find_drifted_columns(rows[:60], rows[60:]) for rows in draws)
    assert find_drifted_columns(draws[0], draws[1].assign(town="west")) == ["town"]
    assert find_drifted_columns(draws[0], draws[1][:1].assign(area=900.0)) == ["area"]


@pytest.mark.parametrize(
    ("options", "files_used", "message"),
    [
        (["--target", "prise"], {}, "Did you mean 'price'?"),
        (["--target", "town"], {}, "must hold numbers"),
        (["--ignore", "areas"], {}, "Did you mean 'area'?"),
        (["--alpha", "0.01"], {}, "99 rows are needed"),
        (["--delta", "0.001"], {}, "rows are needed"),
        (["--delta", "0.1", "--method", "cv+"], {}, 'Method "split" has one'),
        (["--method", "jacknife"], {}, "Unknown method"),
        (["--learner", "forrest"], {}, "Did you mean 'forest'?"),
        (["--learner", "sklearn.linear_model:LogisticRegression"], {}, "cannot fit this table"),
        (["--encoding", "utf-9"], {}, "utf-9"),
        (["--out", "./new.csv"], {}, "never overwritten"),
        (["--out", "link.csv"], {}, "never overwritten"),
        (["--out", "out.docx"], {}, "end its name in"),
        (["--plot", "absent/plot.png"], {}, "create the directory"),
        ([], {"train": "absent.csv"}, "Cannot read absent.csv"),
        ([], {"new": "narrow.csv"}, "lacks the columns ['town']"),
        ([], {"new": "empty.csv"}, "is empty"),
    ],
)
def test_a_refusal_is_one_message_and_changes_nothing(tmp_path, options, files_used, message):
    houses(3, 0)[["id", "area"]].to_csv("narrow.csv", index=False)
    (tmp_path / "empty.csv").touch()
    (tmp_path / "link.csv").symlink_to("train.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run("--out", "out.csv", *options, **files_used)
    assert result.exit_code == 1 and message in result.stderr and not result.stdout
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_failed_write_leaves_the_old_output_and_no_plot(tmp_path, monkeypatch):
    def full_disk(writer, sheet, results, decimal):
        writer.stream.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(writing.TableWriter, "write", full_disk)
    (tmp_path / "out.csv").write_text("earlier")
    assert run("--out", "out.csv", "--plot", "plot.png").exit_code == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.csv", "out.csv", "train.csv"]
    assert (tmp_path / "out.csv").read_text() == "earlier"


def test_text_stays_text_in_every_format(tmp_path):
    notes = ["=1+1", "@SUM(A1)", "-2+3", "#N/A", 'two\nlines, "quoted"', "-5", " 007 "]
    houses(7, 0).assign(**{"=note": notes}).to_csv("new.csv", index=False)
    for name in ("out.xlsx", "out.parquet", "out.csv"):
        said = run("--out", name).stderr
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [(c.value, c.data_type) for c in sheet["E"]] == [(n, "s") for n in ["=note", *notes]]
    assert sheet["A2"].value == "00000" and sheet["C2"].data_type == "n"
    assert list(pd.read_parquet("out.parquet")["=note"]) == notes
    text = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert list(text["'=note"]) == [*("'" + note for note in notes[:3]), *notes[3:]]
    assert "apostrophe before 4 cells" in said


@pytest.mark.parametrize("source", ["xlsx", "parquet"])
@pytest.mark.parametrize("out", ["csv", "xlsx", "parquet"])
def test_typed_cells_come_through(source, out):
    new = houses(3, 1).assign(
        count=pd.array([1, None, 3], dtype="Int64"), day=pd.date_range("2024-01-01", periods=3)
    )
    new.to_excel("new.xlsx", index=False), new.to_parquet("new.parquet")
    assert run("--out", f"out.{out}", new=f"new.{source}").exit_code == 0
    found = {
        "csv": pd.read_csv,
        "xlsx": partial(pd.read_excel, engine="openpyxl"),
        "parquet": pd.read_parquet,
    }[out](f"out.{out}")
    assert list(found) == [*new, *RESULTS]
    assert_allclose(found[["area", "count"]].astype(float), new[["area", "count"]].astype(float))
    assert list(pd.to_datetime(found["day"])) == list(new["day"])


def test_results_never_replace_a_column():
    houses(3, 0).assign(lower="mine").to_csv("new.csv", index=False)
    found = pd.read_csv(io.StringIO(run().stdout))
    assert list(found["lower"]) == ["mine"] * 3 and "lower_2" in found


def test_plot(tmp_path):
    for name in ("train.csv", "new.csv"):
        pd.read_csv(name).rename(columns={"price": r"$\oops$ <b>"}).to_csv(name, index=False)
    assert run("--target", "last", "--plot", "plot.svg").exit_code == 0
    assert r"$\oops$ &lt;b&gt;" in (tmp_path / "plot.svg").read_text()


def test_imports_nothing_that_it_does_not_need():
    code = (
        "import sys; from flows.cli import icj\n"
        "icj('predict train.csv new.csv --target price'.split(), standalone_mode=False)\n"
        "heavy = {'prefect', 'mlflow', 'transformers', 'matplotlib', 'torch._dynamo', 'pydantic'}\n"
        "sys.exit(' '.join(heavy & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_tutorial_s_command_says_what_the_page_shows(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text("utf-8")
    code, command, shown = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:3]
    exec(code, {})
    said = CliRunner().invoke(icj, command.split()[1:], catch_exceptions=False).stderr
    assert said.split() == shown.split()
    assert (tmp_path / "priced.csv").exists() and (tmp_path / "priced.png").exists()


@pytest.mark.parametrize("learner", ["tabular", "mlp"])
def test_the_device_option_reaches_the_learner(learner):
    result = run("--device", "cuda:99", "--learner", learner, "--score", "absolute")
    assert result.exit_code and "The device 'cuda:99' was requested" in result.stderr


def test_missing_marks_and_the_encoding_apply_to_both_files():
    for name, seed in (("train.csv", 0), ("new.csv", 1)):
        table = houses(60, seed).replace("north", "Łódź")
        table.loc[:5, "area"] = -999
        table.to_csv(name, index=False, encoding="cp1250")
    options = "--learner", "ridge", "--method", "split", "--encoding", "cp1250"
    assert "pass --missing=-999" in run(*options).stderr
    result = run(*options, "--missing", "-999")
    assert result.exit_code == 0 and "-999" not in result.stderr
    assert "Read new.csv as cp1250" in result.stderr and "Łódź,-999" in result.stdout


@pytest.mark.filterwarnings("error::conformal.errors.DataWarning")
def test_a_warning_from_reading_new_rows_is_one_line_of_the_summary():
    new = houses(60, 0)
    new.loc[:9, "area"] = -999
    new.to_csv("new.csv", index=False)
    lines = run("--learner", "ridge").stderr.splitlines()
    assert sum(line.startswith("Warning: ") and "-999" in line for line in lines) == 1
