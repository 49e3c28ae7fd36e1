"""`save_model` and `load_model`: round trips, size, privacy, trust, and damaged files."""

import datetime as dt
import json
import os
import pickle
import signal
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import BayesianRidge, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from conformal import ConformalRegressor, estimate_likelihood_ratio, load_model
from conformal.encoding import Encoder
from conformal.errors import InputError
from conformal.persistence import MODEL_FILE, UntrustedTypesError, read_manifest, save_model
from conformal.persistence.graph import GraphWriter, read_graph
from conformal.scores import Score

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

needs_skops = pytest.mark.skipif(find_spec("skops") is None, reason="skops is not installed")

METHODS = ["split", "jackknife", "jackknife+", "minmax", "cv+", "jackknife+ab", "full", "auto"]
SCORES = ["absolute", "normalized", "signed", "quantile", "distribution"]


def create_table(row_count, seed=0):
    """A column of every kind that the schema knows, and an email column that it leaves out."""
    generator = np.random.default_rng(seed)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(generator.integers(0, 900, row_count), "D")
    X = pd.DataFrame(
        {
            "area": generator.uniform(30, 200, row_count),
            "email": [f"buyer{seed}.{index}@example.org" for index in range(row_count)],
            "region": generator.choice(["north", "south"], row_count),
            "tax": [f"${value:,.2f}" for value in generator.uniform(500, 3000, row_count)],
            "sold": days,
            "listed": days.strftime("%d.%m.%Y"),
            "visit": [f"{hour}:30" for hour in generator.integers(8, 20, row_count)],
            "grade": pd.Categorical(generator.choice(["a", "b"], row_count), ordered=True),
        }
    )
    return X, X["area"] + 20 * (X["region"] == "north") + generator.normal(size=row_count)


X, Y = create_table(44)
NEW = create_table(4, seed=1)[0].assign(area=[50.0, np.nan, 120, 180])


def round_trip(model, directory):
    model.save_model(directory)
    return load_model(directory, trusted=read_manifest(directory)["untrusted_types"])


def assert_same_intervals(actual, expected, rows=NEW, **options):
    intervals = [model.predict_interval(rows, 0.3, **options) for model in (actual, expected)]
    assert np.isfinite(intervals[1].upper).all()
    assert intervals[0].to_frame().equals(intervals[1].to_frame())
    assert intervals[0].guarantee == intervals[1].guarantee
    assert_array_equal(actual.predict(rows), expected.predict(rows))


def edit_member(directory, name, edit):
    """Rewrite a JSON member of the archive, with valid checksums."""
    with ZipFile(directory / MODEL_FILE) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = json.dumps(edit(json.loads(members[name])))
    with ZipFile(directory / MODEL_FILE, "w") as archive:
        for member, data in members.items():
            archive.writestr(member, data)


@pytest.fixture(scope="module")
def ridge():
    return ConformalRegressor(random_state=0).fit(X, Y)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_round_trips_with_strata_bounds_and_weights(method, tmp_path):
    model = ConformalRegressor(method=method, by="region", bounds=(0, 230), random_state=0)
    model.fit(X, Y).save_model(tmp_path)
    loaded = load_model(tmp_path)
    assert_same_intervals(loaded, model)
    assert_same_intervals(loaded, model, likelihood_ratio=lambda rows: 1 + (rows["grade"] == "a"))


@pytest.mark.parametrize("score", SCORES)
def test_every_score_round_trips_with_groups(score, tmp_path):
    model = ConformalRegressor(method="cv+", score=score).fit(X, Y, groups=np.arange(44) // 2)
    loaded = round_trip(model, tmp_path)
    assert_same_intervals(loaded, model)
    assert_array_equal(loaded.predict_quantiles(NEW, [0.2]), model.predict_quantiles(NEW, [0.2]))


@pytest.mark.parametrize(
    ("learner", "method"),
    [
        (RandomForestRegressor(2), "split"),
        (GradientBoostingRegressor(loss="quantile", n_estimators=2), "split"),
        (make_pipeline(Encoder(), BayesianRidge()), "split"),
        (make_pipeline(Encoder(), Ridge()).fit(*create_table(30, seed=2)), "prefit"),
    ],
    ids=["forest", "quantiles", "pipeline", "prefit"],
)
@needs_skops
def test_other_learners_round_trip_through_skops(learner, method, tmp_path):
    model = ConformalRegressor(learner, method).fit(X, Y)
    assert_same_intervals(round_trip(model, tmp_path), model)


@pytest.mark.parametrize("kind", ["array", "fortran", "object", "sparse", "polars"])
def test_every_kind_of_table_round_trips(kind, tmp_path):
    values = np.random.default_rng(0).normal(size=(44, 3))
    rows = {
        "array": lambda: values,
        "fortran": lambda: np.asfortranarray(values),
        "object": lambda: values.astype(object),
        "sparse": lambda: csr_array(values),
        "polars": lambda: pytest.importorskip("polars").from_pandas(X),
    }[kind]()
    model = ConformalRegressor(method="split").fit(rows, Y.to_numpy())
    assert_same_intervals(round_trip(model, tmp_path), model, rows[:3])


def test_pandas_dtypes_and_indexes_round_trip():
    times = pd.date_range("2024-03-30", periods=3, tz="Europe/Paris")[[0, 2, 1]]
    frame = pd.DataFrame(
        {
            "integer": pd.array([1, None, 2**60 + 1]),
            "boolean": pd.array([True, None, False]),
            "string": pd.array(["a", None, "\N{EURO SIGN}"], "string"),
            "str": ["a", None, "b"],
            "aware": times.insert(1, pd.NaT)[:3],
            "period": pd.period_range("2024-01", periods=3, freq="M"),
            "duration": pd.to_timedelta([1, None, 3], "h"),
            "bins": pd.cut([1, 5, 9], 2),
            ("mixed", 1): [Decimal("1.10"), dt.date(2024, 1, 2), (np.float32(1), -np.inf)],
            "clock": [dt.time(1, 2), dt.datetime(2024, 1, 2, tzinfo=dt.UTC), times[0]],
        },
    ).set_axis(pd.MultiIndex.from_arrays([["a", "a", "b"], times], names=["key", "time"]))
    writer = GraphWriter()
    writer.encode(frame)
    nodes = json.loads(json.dumps(writer.nodes, allow_nan=False))
    pd.testing.assert_frame_equal(read_graph(nodes, bytes(writer.buffer), ()), frame)
    assert "skops" not in writer.packages


@needs_skops
def test_an_estimated_ratio_round_trips(ridge, tmp_path):
    ratio = estimate_likelihood_ratio(X, create_table(30, seed=3)[0])
    save_model(ratio, tmp_path)
    assert_array_equal(load_model(tmp_path)(NEW), ratio(NEW))
    # The model's rows have no addresses, and must still get their cross-fitted weights.
    weights = ridge._preparation.prepare(NEW, ratio).training_weights
    assert_array_equal(weights, ratio(X)[ridge.order_])


def test_metadata_round_trips_until_the_next_fit(ridge, tmp_path):
    ridge.save_model(tmp_path, {"target": "price", "missing": ["-"]})
    load_model(tmp_path).save_model(tmp_path)
    loaded = load_model(tmp_path)
    assert loaded.metadata_ == {"target": "price", "missing": ["-"]}
    assert clone(loaded).get_params() == ridge.get_params()
    assert not hasattr(loaded.fit(X, Y), "metadata_")
    with pytest.raises(InputError, match="metadata must be"):
        ridge.save_model(tmp_path, {"rows": X})


def test_a_new_process_in_another_directory_gets_the_same_intervals(ridge, tmp_path):
    ridge.save_model(tmp_path / "first")
    (tmp_path / "first").rename(tmp_path / "moved")
    NEW.to_pickle(tmp_path / "new.pickle")
    code = (
        "import pandas, pickle, sys, conformal; rows = pandas.read_pickle('new.pickle');"
        "pickle.load = pickle.loads = pickle.Unpickler = None;"
        "print(conformal.load_model('moved').predict_interval(rows).upper.tolist());"
        "assert not {'torch', 'skops', 'mlflow'} & set(sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)
    assert json.loads(output) == ridge.predict_interval(NEW).upper.tolist()


def test_format_1_still_loads():
    """If this fails, a stored class changed: convert its old state in `__setstate__`."""
    directory = Path(__file__).parent / "saved_models"
    expected = json.loads((directory / "upper.json").read_text())
    for method in METHODS[:-1]:
        intervals = load_model(directory / method).predict_interval(NEW, 0.3)
        assert_allclose(intervals.upper, expected[method], rtol=1e-6)


@pytest.mark.parametrize("method", ["split", "jackknife+"])
def test_size_is_at_most_the_data_the_weights_and_1_mb(method, tmp_path):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, 300))).add_prefix("x")
    model = ConformalRegressor(method=method).fit(rows, rows["x0"] + 1)
    model.save_model(tmp_path)
    weight_bytes = 8 * 301 * (1 if method == "split" else 1001)
    assert (tmp_path / MODEL_FILE).stat().st_size <= 8 * 1000 * 301 + weight_bytes + 1e6


@pytest.mark.parametrize("method", ["jackknife+", "full"])
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_column_that_was_left_out_is_neither_stored_nor_required(library, method, tmp_path):
    convert = pytest.importorskip("polars").from_pandas if library == "polars" else pd.DataFrame
    model = ConformalRegressor(method=method).fit(convert(X), Y.to_numpy())
    loaded = round_trip(model, tmp_path)
    with ZipFile(tmp_path / MODEL_FILE) as archive:
        for data in (pickle.dumps(model), *map(archive.read, archive.namelist())):
            assert b"example.org" not in data
    expected = model.predict_interval(convert(NEW)).upper
    assert_array_equal(loaded.predict_interval(convert(NEW.drop(columns="email"))).upper, expected)


@pytest.mark.parametrize(
    "ratio", [lambda rows: rows["email"].str.len(), lambda rows: 1 + rows["email"].notna()]
)
def test_a_ratio_that_reads_a_column_that_was_left_out_is_refused(ridge, ratio):
    with pytest.raises(InputError, match=r"left out.*email"):
        ridge.predict_interval(NEW, likelihood_ratio=ratio)


@pytest.mark.parametrize(
    ("learner", "method"),
    [(None, "jackknife+"), (None, "full"), (BayesianRidge(), "split"), (BayesianRidge(), "full")],
)
@needs_skops
def test_the_training_index_is_not_stored(learner, method, tmp_path):
    rows = X[["area", "email", "region"]].set_index("email")
    weights = {"sample_weight": pd.Series(1.0, rows.index)} if method == "split" else {}
    model = ConformalRegressor(learner, method).fit(rows, Y.set_axis(rows.index), **weights)
    model.save_model(tmp_path)
    with ZipFile(tmp_path / MODEL_FILE) as archive:
        assert not any(b"example.org" in archive.read(name) for name in archive.namelist())


@pytest.mark.parametrize(
    "ratio",
    [
        lambda rows: 1 + (rows.index > 20),
        lambda rows: np.arange(1.0, 200)[rows.index],
        lambda rows: pd.Series(1.0, range(200)).loc[rows.index],
    ],
)
def test_a_ratio_that_reads_the_index_is_refused_only_after_loading(ratio, tmp_path):
    model = ConformalRegressor().fit(X.set_axis(X.index + 100), Y.to_numpy())
    loaded = round_trip(model, tmp_path)
    assert np.isfinite(model.predict_interval(NEW, likelihood_ratio=ratio).upper).all()
    assert_same_intervals(loaded, model, likelihood_ratio=lambda rows: 1 + (rows["grade"] == "a"))
    with pytest.raises(InputError, match="depends on their index"):
        loaded.predict_interval(NEW, likelihood_ratio=ratio)


def test_a_new_save_keeps_the_file_mode(ridge, tmp_path):
    ridge.save_model(tmp_path)
    (tmp_path / MODEL_FILE).chmod(0o600)
    ridge.save_model(tmp_path)
    assert (tmp_path / MODEL_FILE).stat().st_mode & 0o777 == 0o600


def test_a_column_that_was_left_out_is_required_if_it_defines_the_strata():
    model = ConformalRegressor(by="email").fit(X, Y)
    with pytest.raises(InputError, match=r"lack the columns \['email'\]"):
        model.predict_interval(NEW.drop(columns="email"))


@dataclass(frozen=True)
class Doubled(Score):
    def compute(self, y, prediction):
        return 2 * np.abs(y - prediction.mean)

    def invert(self, threshold, prediction):
        return prediction.mean - threshold / 2, prediction.mean + threshold / 2


def get_region(rows):
    return rows["region"]


@needs_skops
def test_the_users_functions_and_classes_need_trust(tmp_path):
    model = ConformalRegressor(score=Doubled(), by=get_region).fit(X, Y)
    model.save_model(tmp_path)
    with pytest.raises(UntrustedTypesError) as error:
        load_model(tmp_path)
    assert error.value.names == [f"{__name__}.Doubled", f"{__name__}.get_region"]
    assert_same_intervals(load_model(tmp_path, trusted=[Doubled, get_region]), model)
    edit_member(tmp_path, "manifest.json", lambda manifest: manifest | {"untrusted_types": []})
    for trusted in ([Doubled], [get_region]):
        with pytest.raises(UntrustedTypesError):
            load_model(tmp_path, trusted=trusted)
    with pytest.raises(InputError, match="trusted must be a list"):
        load_model(tmp_path, trusted=True)


@pytest.mark.parametrize(
    "node",
    [
        ["object", "marker_module", "Marker", None],
        ["definition", "marker_module", "Marker"],
        ["definition", "conformal.estimator", "ConformalRegressor"],
        ["object", "conformal.estimator", "Ridge", None],
        ["object", "conformal.estimator", "os.PathLike", None],
    ],
    ids=str,
)
def test_an_untrusted_name_in_the_file_is_not_imported(node, ridge, tmp_path, monkeypatch):
    (tmp_path / "marker_module.py").write_text("class Marker: pass")
    monkeypatch.syspath_prepend(tmp_path)
    ridge.save_model(tmp_path)
    edit_member(tmp_path, "graph.json", lambda nodes: [*nodes, node])
    with pytest.raises(UntrustedTypesError):
        load_model(tmp_path)
    assert "marker_module" not in sys.modules


@pytest.mark.parametrize(
    "options",
    [
        {"by": lambda rows: rows["region"]},
        {"learner": make_pipeline(Encoder(), FunctionTransformer(lambda x: x), Ridge())},
    ],
    ids=["by", "pipeline"],
)
@needs_skops
def test_a_lambda_is_refused_and_the_old_model_stays(options, ridge, tmp_path):
    ridge.save_model(tmp_path)
    with pytest.raises(InputError, match=r"<lambda>.*top level of a module"):
        ConformalRegressor(method="split", **options).fit(X, Y).save_model(tmp_path)
    assert_same_intervals(load_model(tmp_path), ridge)


def test_bad_arguments_get_a_clear_error(ridge, tmp_path):
    with pytest.raises(NotFittedError):
        ConformalRegressor().save_model(tmp_path)
    with pytest.raises(InputError, match="not a saved model"):
        load_model(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot save the model in"):
        ridge.save_model(tmp_path / "file")


def test_a_newer_format_is_refused(ridge, tmp_path):
    ridge.save_model(tmp_path)
    edit_member(tmp_path, "manifest.json", lambda manifest: {"format": manifest["format"] + 1})
    with pytest.raises(InputError, match=r"has format 2.*Upgrade icj"):
        load_model(tmp_path)


def test_damage_is_reported_unless_it_changes_nothing(ridge, tmp_path):
    ridge.save_model(tmp_path)
    data, generator, error_count = (tmp_path / MODEL_FILE).read_bytes(), np.random.default_rng(0), 0
    # The first and the last bytes are ZIP's headers, which have no checksum.
    for index in [*generator.integers(len(data), size=60), *range(-200, 40, 7)]:
        flipped = bytearray(data)
        flipped[index] ^= 1 << generator.integers(8)
        for damaged in (flipped, data[:index]):
            (tmp_path / MODEL_FILE).write_bytes(damaged)
            try:
                loaded = load_model(tmp_path)
            except InputError as error:
                assert "damaged" in str(error)
                error_count += 1
            else:
                assert_same_intervals(loaded, ridge)
    assert error_count > 150


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("function", [(ZipFile, "writestr"), (ZipFile, "close"), (os, "fsync")])
def test_a_kill_during_a_save_leaves_the_old_model_whole(function, ridge, tmp_path):
    ridge.save_model(tmp_path)
    other = ConformalRegressor(method="split").fit(X, Y)
    if not (process_id := os.fork()):
        try:
            setattr(*function, lambda *arguments, **options: signal.raise_signal(signal.SIGKILL))
            other.save_model(tmp_path)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == -signal.SIGKILL
    assert_same_intervals(load_model(tmp_path), ridge)
    (leftover,) = tmp_path.glob("*.partial")
    os.utime(leftover, (0, 0))
    assert_same_intervals(round_trip(other, tmp_path), other)
    assert [path.name for path in tmp_path.iterdir()] == [MODEL_FILE]
