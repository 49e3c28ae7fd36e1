"""Drifted columns and group columns."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from conformal.diagnostics import find_drifted_columns, find_group_columns
from conformal.diagnostics.drift import compute_ks_distance
from conformal.errors import InputError


def draw_table(row_count, rng):
    return pd.DataFrame(
        {
            "area": rng.normal(100, 20, row_count).round(),
            "rooms": rng.integers(1, 6, row_count),
            "rate": rng.uniform(size=row_count).round(2),
            "town": rng.choice(["east", "north", "west"], row_count),
            "street": [f"s{level}" for level in rng.integers(80, size=row_count)],
            "brand": [f"b{level}" for level in rng.zipf(1.4, row_count)],
            "sold": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(90, size=row_count), "D"),
        }
    )


def draw_patients(identifiers, rng, repeat_count=4):
    count = len(identifiers)
    patients = pd.DataFrame({"weight": rng.normal(70, 9, count), "patient": identifiers})
    patients = patients.loc[patients.index.repeat(repeat_count)].reset_index(drop=True)
    return patients.join(draw_table(len(patients), rng))


def test_ks_distance_matches_scipy():
    first, second = np.random.default_rng(0).normal(size=(2, 50)).round(1)
    expected = stats.ks_2samp(first, second[:30]).statistic
    assert compute_ks_distance(first, second[:30]) == pytest.approx(expected)


@pytest.mark.parametrize("new_count", [3, 200])
def test_independent_rows_raise_no_alarm(new_count):
    rng = np.random.default_rng(0)
    for _ in range(20):
        train, new = draw_table(100, rng), draw_table(new_count, rng)
        assert find_drifted_columns(train, new) == find_group_columns(train, new) == []


@pytest.mark.parametrize(
    "name, change",
    [
        ("area", lambda column: column + 25),
        ("area", lambda column: column.mask(column.index < 50)),
        ("rooms", lambda column: column.mask(column.index < 12, 50)),
        ("town", lambda column: "west"),
        ("town", lambda column: column.mask(column.index < 20, "south")),
        ("sold", lambda column: column + pd.Timedelta(days=60)),
    ],
)
def test_drifted_column_is_named(name, change):
    rng = np.random.default_rng(0)
    train, new = draw_table(100, rng), draw_table(100, rng)
    new[name] = change(new[name])
    assert find_drifted_columns(train, new.iloc[:, ::-1]) == [name]


def test_array_columns_are_named_by_position_and_rare_indicators_are_ignored():
    train, new = np.zeros((30, 3)), np.zeros((10, 3))
    new[0, 0], new[:, 2] = 1, 1
    assert find_drifted_columns(train, new) == [2]


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_frames_of_other_libraries_are_accepted(library):
    module, rng = pytest.importorskip(library), np.random.default_rng(0)
    pytest.importorskip("narwhals")
    convert = module.table if library == "pyarrow" else module.from_pandas
    train, new = (convert(draw_patients(range(start, start + 25), rng)) for start in (0, 25))
    assert find_group_columns(train, new) == ["patient", "weight"]
    assert "patient" in find_drifted_columns(train, new)


@pytest.mark.parametrize("new_count", [3, 40])
@pytest.mark.parametrize(
    "identifiers",
    [range(35), [f"P{i}" for i in range(35)], np.random.default_rng(0).integers(10**6, size=35)],
    ids=["serial", "text", "random"],
)
def test_identifier_ranks_before_a_per_group_float(identifiers, new_count):
    rng = np.random.default_rng(0)
    train, new = draw_patients(identifiers[:25], rng), draw_patients(identifiers[25:], rng)
    assert find_group_columns(train, new[:new_count]) == ["patient", "weight"]


def test_pairs_of_rows_are_groups():
    rng = np.random.default_rng(0)
    train, new = draw_patients(range(30), rng, 2), draw_patients(range(30, 35), rng, 2)
    assert find_group_columns(train, new)[0] == "patient"


def test_known_groups_are_not_reported_when_their_dtype_differs():
    train = draw_patients(range(25), np.random.default_rng(0))
    for dtype in (float, str, "category"):
        assert find_group_columns(train, train.astype({"patient": dtype})) == []


@pytest.mark.parametrize(
    "name, values",
    [
        ("a", np.arange(1990, 2020)),
        ("a", np.arange(1990.0, 2020)),
        ("a", pd.date_range("2020", periods=30)),
        ("a", pd.date_range("2020", periods=30).date),
        ("a", pd.period_range("2020", periods=30, freq="Q")),
        *[
            ("a", pd.date_range("2020", periods=30, freq="MS").strftime(pattern))
            for pattern in ("%Y-%m", "%d/%m/%Y", "%Y%m%d", "%B %Y")
        ],
        ("fiscalWeek", np.arange(30)),
        ("dose", np.arange(30) / 4),
        ("row_id", np.arange(120)),
    ],
)
def test_advancing_times_and_row_counters_are_not_groups(name, values):
    frame = pd.DataFrame({name: values.repeat(120 // len(values))})
    assert find_group_columns(frame[:80], frame[80:]) == []


def test_an_identifier_name_overrides_year_like_values():
    frame = pd.DataFrame({"patient_id": np.arange(2001, 2031).repeat(4)})
    assert find_group_columns(frame[:80], frame[80:]) == ["patient_id"]


@pytest.mark.parametrize("find_columns", [find_drifted_columns, find_group_columns])
@pytest.mark.parametrize(
    "new, message",
    [
        (np.ones((3, 5)), "X_new has 5"),
        (pd.DataFrame({"a": []}), "at least one row"),
        (pd.DataFrame({"b": [1]}), "lack the columns|no column name in common"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "Rename"),
        (sparse.eye(3), "toarray"),
    ],
)
def test_invalid_tables_are_refused(find_columns, new, message):
    with pytest.raises(InputError, match=message):
        find_columns(pd.DataFrame({"a": [1.0, 2, 3]}), new)
