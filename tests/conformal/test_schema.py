import datetime
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from conformal.encoding import Encoding
from conformal.errors import InputError
from conformal.schema import Schema

JANUARY_31 = (datetime.date(2020, 1, 31) - datetime.date(1970, 1, 1)).days
JANUARY_1, APRIL_1 = JANUARY_31 - 30, JANUARY_31 + 61
DAYS, QUARTERS = [JANUARY_31, JANUARY_31 + 1], [JANUARY_1, APRIL_1]
CLOCK = [14.5 / 24, 0]
INTERVALS = pd.IntervalIndex.from_breaks([0, 10, np.inf])

TYPED_COLUMNS = [
    (pd.period_range("2020Q1", periods=2, freq="Q"), "date", QUARTERS),
    (pd.PeriodIndex(["2020-01", "2020-04"], freq="M"), "date", QUARTERS),
    (pd.period_range("2020Q1", periods=2, freq="Q").astype(object), "date", QUARTERS),
    (["2020Q1", "2020-q2"], "date", QUARTERS),
    (["Q1 2020", "Q2/2020"], "date", QUARTERS),
    (["Jan-20", "April 2020"], "date", QUARTERS),
    (["01/2020", "2020M04"], "date", QUARTERS),
    (["2020-W02", "2020-01-13/2020-01-19"], "date", [JANUARY_1 + 5, JANUARY_1 + 12]),
    ([datetime.date(2020, 1, 31), datetime.date(2020, 2, 1)], "date", DAYS),
    (["31/01/2020", "01/02/2020"], "date", DAYS),
    (["1/31/20", "2/1/20"], "date", DAYS),
    (["31JAN2020", "Sat, February 1st, 2020"], "date", DAYS),
    (["01.02.2020", "02.02.2020"], "date", [JANUARY_31 + 1, JANUARY_31 + 2]),
    (["1/31/2020 2:30 PM", "2/1/2020 00.00.00"], "date", np.add(DAYS, CLOCK)),
    (["2020-01-31T14:30", "2020-02-01 00:00:00.000"], "date", np.add(DAYS, CLOCK)),
    (["2020-01-31 14:30", "2020-01-31 24:00"], "date", np.add(DAYS, CLOCK)),
    (["2020-01-31T143000", "2020-02-01 00"], "date", np.add(DAYS, CLOCK)),
    (["2020-01-31T23:30+09:00", "2020-02-01T00:00Z"], "date", np.add(DAYS, CLOCK)),
    (["31 Jan 2020 09:30 -0500", "1 Feb 2020 0:00 UTC"], "date", np.add(DAYS, CLOCK)),
    ([datetime.time(14, 30), datetime.time(0)], "date", CLOCK),
    (["14:30", "0:00:00"], "date", CLOCK),
    (["2:30 PM", "12 a.m."], "date", CLOCK),
    (["14h30", "00.00.00"], "date", CLOCK),
    (["23:30:00+09:00", "00:00Z"], "date", CLOCK),
    (pd.to_timedelta([90, -30], unit="s"), "number", [90, -30]),
    (pd.to_timedelta([90, -30], unit="s").astype(object), "number", [90, -30]),
    (["36:00:00", "0:01:30"], "number", [129600, 90]),
    (["1:23.5", "0:59.25"], "number", [83.5, 59.25]),
    ([Decimal("1.230"), Decimal("938")], "number", [1.23, 938]),
    (INTERVALS, "number", [5, 10]),
    (pd.cut([15, 5], INTERVALS), "number", [1, 0]),
    (pd.Categorical(["low", "high"], ["low", "mid", "high"], ordered=True), "number", [0, 2]),
    (pd.Categorical(["$5", "$6"]), "number", [5, 6]),
    (["$1,200", "$3,400"], "number", [1200, 3400]),
    (["1.200,50 €", "3.400 €"], "number", [1200.5, 3400]),
    (["1,234,567", "1,234"], "number", [1234567, 1234]),
    (["12%", "-7.5 %"], "number", [0.12, -0.075]),
    (["56 kg", "60.5kg"], "number", [56, 60.5]),
    (["1,5", 2.125], "number", [1.5, 2.125]),
]


def make_frame(values):
    return pd.DataFrame({"x": values})


def read_column(train, new):
    return Schema.infer(make_frame(train)).read(make_frame(new)).values[:, 0]


@pytest.mark.parametrize(("values", "kind", "expected"), TYPED_COLUMNS)
def test_typed_columns_are_read_row_by_row(values, kind, expected):
    frame = make_frame(values).reindex(range(3))
    schema = pickle.loads(pickle.dumps(Schema.infer(frame)))
    assert [column.kind for column in schema.columns] == [kind]
    table = schema.read(frame).values
    assert_allclose(table[:, 0], [*expected, np.nan], rtol=1e-13)
    assert_array_equal(np.vstack([schema.read(frame[i : i + 1]).values for i in range(3)]), table)
    assert_array_equal(schema.read(frame.astype(object).to_numpy()).values, table)
    assert_array_equal(schema.read(make_frame([np.nan])).values, [[np.nan]])
    assert schema.read(frame[:0]).shape == (0, 1)


@pytest.mark.parametrize(
    "labels",
    [["4th", "5th"], ["12b", "14b"], ["09:00-12:00", "13:00-17:00"], ["1.0.10", "2.0.11"]],
)
def test_labels_that_contain_digits_stay_categories(labels):
    assert Schema.infer(make_frame(labels * 2)).columns[0].levels == tuple(labels)


def test_category_codes_follow_the_labels_and_not_the_frequencies():
    for train in (list("bbbaacc"), list("ccccbbaa")):
        assert_array_equal(read_column(train, list("abcz")), [0, 1, 2, np.nan])


def test_a_category_does_not_depend_on_an_equal_value_of_another_type():
    train = ["True", "1", "other"] * 2
    assert_array_equal(read_column(train, pd.Series([1, True, 1.0], dtype=object)), [0, 1, 0])


def test_ordered_categories_are_read_by_label():
    train = pd.Categorical(["low", "high"], ["low", "mid", "high"], ordered=True)
    labels = ["high", "mid", "new"]
    for new in (labels, pd.Categorical(labels, ["new", "high", "mid"], ordered=True)):
        assert_array_equal(read_column(train, new), [2, 1, np.nan])


@pytest.mark.parametrize(
    ("train", "new", "expected"),
    [
        (["31/01/2020"], "01/02/2020", JANUARY_31 + 1),
        (["01/31/2020"], "01/02/2020", JANUARY_1 + 1),
        (["2020-01-01"], "31/01/2020", JANUARY_31),
        (["31/01/1969"], "01/01/70", 0),
        (["1,5"], "1,234", 1.234),
        (["1.5"], "1,234", 1234),
        (["$950"], "$1,200", 1200),
        (["5 kg"], 7.5, 7.5),
    ],
)
def test_new_rows_are_read_in_the_training_notation(train, new, expected):
    assert_array_equal(read_column(train, [new]), [expected])


@pytest.mark.parametrize(
    ("train", "new", "message"),
    [
        (["01/02/2020", "03/04/2020"], None, "day or its month first.*pd.to_datetime"),
        (["1,234", "5,678"], None, "thousands separator. Convert"),
        (["31/01/2020", "30/01/2020", "01/31/2020"], None, "a date such as 31/01/2024"),
        ([Decimal(1), np.inf], None, "a finite number"),
        (["5%", "6%", "7"], None, "percent sign"),
        (["59:30", "58:10", "1:02:03"], None, "a duration such as 36:15"),
        (["2020-01-31"], ["01/02/2020"], "day or its month first"),
        (["01/01/2020"], ["01/02/2020"], "day or its month first"),
        (["31/01/2020"], ["30/02/2020"], "a date"),
        (["2020-01-31"], [18292], "a date"),
        ([1, 2], ["1,234"], "thousands separator"),
        (["12%"], [12], "percent sign"),
        (["$5"], ["€5"], r"number in '\$'"),
        (["5 m"], ["5 mm"], "number in 'm'"),
        (["14:30"], ["14:75"], "a time"),
        (pd.to_timedelta([5], unit="D"), [5], "a duration"),
        ([5.0], pd.to_timedelta([5], unit="D"), "a finite number"),
    ],
)
def test_ambiguous_and_invalid_values_are_refused_by_column(train, new, message):
    with pytest.raises(InputError, match=f"Column 'x' holds .*{message}"):
        Schema.infer(make_frame(train)) if new is None else read_column(train, new)


NAIVE = pd.Series(pd.date_range("2020-01-31 09:00", periods=4, freq="h"))
TOKYO = NAIVE.dt.tz_localize(datetime.timezone(datetime.timedelta(hours=9)))
TIME_REPRESENTATIONS = {
    "dtype": lambda times: times,
    "objects": lambda times: times.astype(object),
    "iso": lambda times: times.astype(str),
    "text": lambda times: times.dt.strftime("%d/%m/%Y %H:%M %z"),
    "clock": lambda times: times.dt.timetz,
}


@pytest.mark.parametrize("representation", TIME_REPRESENTATIONS)
def test_times_with_and_without_a_zone_are_refused_together(representation):
    convert = TIME_REPRESENTATIONS[representation]
    aware, naive = convert(TOKYO), convert(NAIVE)
    with pytest.raises(InputError, match=r"Column 'x' .* has no time zone"):
        read_column(aware, naive)
    with pytest.raises(InputError, match=r"Column 'x' .* has a time zone"):
        read_column(naive, aware)
    with pytest.raises(InputError, match=r"Column 'x' .* time zone"):
        Schema.infer(make_frame([*aware, *naive]))
    assert_allclose(read_column(aware, convert(TOKYO.dt.tz_convert("UTC"))) % 1, np.arange(4) / 24)


@pytest.mark.parametrize("library", ["polars", "pyarrow", "pandas with Arrow dtypes"])
def test_other_frames_are_read_as_pandas_frames_are(library):
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    data = {
        "date": [datetime.date(2020, 1, day) for day in (1, 2, 3, 4)],
        "instant": list(TOKYO.dt.tz_convert("UTC").dt.to_pydatetime()),
        "time": [datetime.time(hour) for hour in (1, 2, 3, 20)],
        "duration": [datetime.timedelta(hours=hours) for hours in (1, 2, 3, 50)],
        "decimal": [Decimal(text) for text in ("1.230", "2.500", "3.000", "4.125")],
        "integer": [4, 2, 3, 1],
        "boolean": [True, False, True, True],
        "grade": ["low", "high", "low", "high"],
        "town": list("bbaa"),
        "text": list("xyxy"),
        "price": ["$1,200", "$5", "$6", "$7"],
        "empty": [None] * 4,
    }
    data = {name: [*values, None] for name, values in data.items()}
    grades = ["low", "mid", "high"]
    reference = pd.DataFrame(data).astype({"grade": pd.CategoricalDtype(grades, ordered=True)})
    frame = pl.DataFrame(data, schema_overrides={"grade": pl.Enum(grades), "town": pl.Categorical})
    if library != "polars":
        frame = frame.to_arrow().set_column(7, "grade", pa.array(reference["grade"]))
    if library == "pandas with Arrow dtypes":
        frame = frame.to_pandas(types_mapper=pd.ArrowDtype)
    expected = Schema.infer(reference).read(reference)
    schema = Schema.infer(frame)
    assert schema.dropped == {"empty": "an empty column"}
    assert schema.read(frame).kinds == expected.kinds
    for table in (schema.read(frame), schema.read(reference), Schema.infer(reference).read(frame)):
        assert_array_equal(table.values, expected.values)


def add_feature(counter):
    return pd.DataFrame({"Obs": counter, "a": np.random.default_rng(0).normal(size=len(counter))})


COUNT = np.arange(1, 101)
COUNTERS = {
    "from 1": add_feature(COUNT),
    "from 0": add_feature(np.arange(10)),
    "floats": add_feature(COUNT.astype(float)),
    "text": add_feature(COUNT.astype(str)),
    "skipped rows": add_feature(np.delete(COUNT, [0, 1, 7, 30, 31, 32, 33, 60, 80])),
    "missing value": add_feature(np.where(COUNT == 5, np.nan, COUNT)),
    "descending": add_feature(COUNT[::-1]),
    "pasted twice": pd.concat([add_feature(COUNT[:24])] * 2),
    "pasted three times": pd.concat([add_feature(COUNT[:50])] * 3),
    "pasted and renumbered": pd.concat([add_feature(COUNT[:50])] * 2).assign(Obs=COUNT),
    "each row twice": add_feature(COUNT).iloc[np.repeat(np.arange(100), 2)],
    "two files": add_feature([*COUNT[:50], *COUNT[:70]]),
}
FEATURES = {
    "years": add_feature(np.arange(1980, 2014)),
    "ages": add_feature(np.arange(18, 80)),
    "shuffled": add_feature(np.random.default_rng(0).permutation(COUNT)),
    "few rows": add_feature(COUNT[:9]),
    "even numbers": add_feature(2 * COUNT),
    "halves": add_feature(COUNT + 0.5),
    "sorted with ties": add_feature(np.repeat(COUNT, 2)),
    "hours of two days": add_feature(np.tile(np.arange(24), 2)),
    "weeks of two years": add_feature(np.tile(COUNT[:52], 2)),
    "visits": add_feature(np.tile(COUNT[:40], 5)),
    "month and quarter": pd.DataFrame({"Obs": [*COUNT[:12]] * 2, "a": [*COUNT[:12] // 4] * 2}),
    "only column": pd.DataFrame({"Obs": COUNT}),
    "only usable column": pd.DataFrame({"Obs": COUNT, "a": 1, "b": [f"p{n}" for n in COUNT]}),
    "array": add_feature(COUNT).to_numpy(),
}


@pytest.mark.parametrize("case", COUNTERS)
def test_row_counters_are_dropped(case):
    schema = Schema.infer(COUNTERS[case])
    assert schema.dropped == {"Obs": "a row counter (shuffle the rows to keep it)"}
    assert_array_equal(schema.read(COUNTERS[case]).values[:, 0], COUNTERS[case]["a"])


@pytest.mark.parametrize("case", FEATURES)
def test_other_increasing_columns_are_kept(case):
    assert Schema.infer(FEATURES[case]).columns[0].position == 0


def test_dropped_columns_are_neither_stored_nor_required():
    frame = add_feature(COUNT).assign(email=[f"user{n}@example.org" for n in COUNT])
    schema = Schema.infer(frame)
    assert b"example.org" not in pickle.dumps(schema)
    assert_array_equal(schema.read(frame[["a"]]).values, frame[["a"]])


def test_repeated_names_match_only_by_position():
    frame = pd.DataFrame([[1.0, 2, 3]], columns=["a", "a", "b"])
    assert_array_equal(Schema.infer(frame).read(frame).values, frame)
    with pytest.raises(InputError, match="some names repeat"):
        Schema.infer(frame).read(frame.iloc[:, ::-1])


def test_a_table_with_all_columns_dropped_is_encoded_as_a_constant():
    frame = pd.DataFrame({"name": list("abc"), "empty": np.nan})
    schema = Schema.infer(frame)
    table = schema.read(frame)
    assert table.shape == schema.read(frame[[]]).shape == (3, 0)
    assert_array_equal(Encoding.fit(table[:2]).transform(table[[2]]), [[0]])


def test_read_does_not_share_memory_with_its_input():
    X = np.eye(3)
    assert not np.shares_memory(Schema.infer(X).read(X).values, X)
