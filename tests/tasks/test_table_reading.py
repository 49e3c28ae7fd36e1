import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from conformal.errors import InputError
from conformal.schema import Schema
from tasks.predict.options import PredictOptions
from tasks.predict.run import predict
from tasks.spreadsheets import cells as limits
from tasks.spreadsheets.dataset import read_dataset
from tasks.spreadsheets.new_rows import read_new_rows
from tasks.spreadsheets.sheet import Dialect

CLEAN = """\
town,sold,area,price
Zürich,2024-01-31,80.5,1234.5
São Paulo,2024-02-03,,2000.25
Zürich,2024-03-04,-61.25,987
São Paulo,2024-12-25,70,15000
"""
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def assert_clean(table):
    assert list(table.X) == ["town", "sold", "area"]
    assert list(table.X["town"]) == ["Zürich", "São Paulo"] * 2
    assert list(table.X["sold"].dt.strftime("%m-%d")) == ["01-31", "02-03", "03-04", "12-25"]
    assert_array_equal(table.X["area"], [80.5, np.nan, -61.25, 70])
    assert_array_equal(table.y, [1234.5, 2000.25, 987, 15000])


def dated(layout):
    text = CLEAN
    for day in ("2024-01-31", "2024-02-03", "2024-03-04", "2024-12-25"):
        text = text.replace(day, datetime.date.fromisoformat(day).strftime(layout))
    return text


VARIANTS = {
    "clean": CLEAN,
    **{f"separator {mark!r}": CLEAN.replace(",", mark) for mark in ("\t", ";", "|", ", ")},
    **{f"line end {end!r}": CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",\n")},
    **{name: CLEAN.encode(name) for name in ("utf-8-sig",)},
    **{f"mark {m}": CLEAN.replace(",,", f",{m},") for m in ("NA", "?", "-", "#N/A", "null")},
    **{f"date {d}": dated(d) for d in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y")},
    "spaces": CLEAN.replace(",,", ",?,").replace(",", "   ").replace("São Paulo", '"São Paulo"'),
    "decimal comma": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234", "1.234").replace("15000", "15.000"),
    "thousands spaces": EUROPEAN.replace("15000", "15\N{NO-BREAK SPACE}000"),
    "currency": CLEAN.replace("1234.5", '"$1,234.50"'),
    **{f"money {m}": CLEAN.replace("987", m) for m in ("R$ 987", "987 kr", "CHF 987")},
    "accounting": CLEAN.replace("-61.25", "(61.25)"),
    "title": "House sales, spring\nExported: 2024-05-01\n\n" + CLEAN,
    "padded title": "House sales,,,\n,,,\n" + CLEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "units": CLEAN.replace("price\n", "price\n,,m2,EUR\n"),
    "group names": "where,when,figures,figures\n" + CLEAN,
    "footers": CLEAN + "Total,,89.25,19221.75\nSource: the land registry\n",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_way_of_saving_gives_the_clean_table(saved, variant):
    assert_clean(read_dataset(saved(VARIANTS[variant]), "Price "))


def test_workbooks_and_parquet(saved, tmp_path):
    frame = pd.read_csv(saved(CLEAN), parse_dates=["sold"])
    frame.to_excel(tmp_path / "a.XLSX", index=False, startrow=2, startcol=1, engine="openpyxl")
    frame.set_axis([9, 3, 4, 1]).to_parquet(tmp_path / "a.parquet")
    for name in ("a.XLSX", "a.parquet"):
        assert_clean(read_dataset(tmp_path / name))
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book:
        frame[:2].to_excel(book, sheet_name="old", index=False)
        frame.to_excel(book, sheet_name="new", index=False)
    assert_clean(read_dataset(f"{tmp_path / 'two.xlsx'}::new"))
    with pytest.raises(InputError, match=r"sheets \['old', 'new'\]"):
        read_dataset(tmp_path / "two.xlsx")


def test_no_header_with_spaces_a_tab_and_quotes(saved):
    text = '18.0   8   130.0\t"buick skylark"\n15.0   4   ?    \t"ford"\n16.5   6   95.\t"ford"\n'
    table = read_dataset(saved("Cars\n" + text), "first")
    assert_array_equal(table.y, [18, 15, 16.5])
    assert_array_equal(table.X[["2", "3"]], [[8, 130], [4, np.nan], [6, 95]])


@pytest.mark.parametrize("names", ["0,1,2", "2023,2024,y", "900.5,901.5,y"])
def test_numbers_as_column_names(saved, names):
    table = read_dataset(saved(names + "\n5,6,7\n8,9,10\n"), "y" if ".5" in names else None)
    assert_array_equal(table.y, [7, 10])


@settings(max_examples=30)
@given(
    st.lists(st.tuples(*[st.floats(-1e15, 1e15)] * 2), min_size=1, max_size=6),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), (" ", "."), (" ", ",")]),
)
def test_numbers_survive_any_dialect_exactly(tmp_path_factory, rows, marks):
    path, rows = tmp_path_factory.mktemp("numbers") / "t.txt", [(0.5, 0.25), *rows]
    pd.DataFrame(rows, columns=["x", "y"]).to_csv(path, sep=marks[0], decimal=marks[1], index=False)
    table = read_dataset(path)
    assert_array_equal(np.column_stack([table.X, table.y]), rows)


@pytest.mark.parametrize(
    ("text", "dialect", "expected"),
    [
        ("x;y\n1;1,250\n2;3,500\n", Dialect(decimal=","), [1.25, 3.5]),
        ("x;y\n1;1.250\n2;3.500\n", Dialect(decimal=","), [1250, 3500]),
        ("x\ty\n1\t1.251\n2\t3.501\n", Dialect(decimal=","), [1251, 3501]),
        ("x,y\n1,1.251 €\n2,3.501 €\n", Dialect(decimal=","), [1251, 3501]),
        ("x,y\n1,1.250\n2,938\n", Dialect(decimal=","), [1250, 938]),
        ("x,y\n01/02/2024,1\n03/02/2024,2\n", Dialect(day_first=True), [1, 2]),
    ],
)
def test_ambiguity_stops_until_an_option_settles_it(saved, text, dialect, expected):
    with pytest.raises(InputError, match=r"row 2, column .* Pass --"):
        read_dataset(saved(text))
    assert_array_equal(read_dataset(saved(text), dialect=dialect).y, expected)


def test_a_named_encoding(saved):
    path = saved("город,y\nМосква,1\nМосква,2\n".encode("cp1251"))  # noqa: RUF001
    assert list(read_dataset(path, dialect=Dialect("cp1251")).X) == ["город"]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "t.csv", "is empty"),
        ("a,b\n", "t.csv", "no rows"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "t.csv", "Row 3 .* 3 cells where 2"),
        ("a,b,c\n1,2,3\n3,4\n6,7,8\n", "t.csv", "Row 3 .* 2 cells where 3"),
        ('a,b\n1,2\n3,4\n"5,6\n7,8\n', "t.csv", "quote"),
        ("a,a\n1,2\n", "t.csv", "more than one column named 'a'"),
        ("a,b\n" + "1,2\n" * 20 + "ca. 3,4\n1,2\n", "t.csv", "row 22, column 'a': 'ca. 3'"),
        ("a,b\n" + "1,2\n" * 20 + "3,inf\n", "t.csv", "row 22, column 'b': 'inf'"),
        ("a,b\n1,low\n2,high\n", "t.csv", "target must hold numbers"),
        ("a,b\n1,\n2,NA\n", "t.csv", "has no values"),
        ("a,b\n1\0,2\n", "t.csv", "line 2 holds a NUL"),
        (bytes(range(256)) * 3, "t.csv", "not text"),
        ("a,b\n1,2\n", "t.xlsx", "not a readable workbook"),
        ("a,b\n1,2\n", "t.parquet", "not a readable Parquet"),
    ],
)
def test_errors_name_their_cause(saved, content, name, message):
    with pytest.raises(InputError, match=message):
        read_dataset(saved(content, name))


def test_a_file_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELLS", 10)
    for variant in ("clean", "spaces"):
        with pytest.raises(InputError, match="more than 10 cells"):
            read_dataset(saved(VARIANTS[variant]))


def test_new_rows_match_by_name_or_position_in_the_training_notation(saved):
    train = read_dataset(saved(dated("%d/%m/%Y"), "train.csv"))
    named = read_new_rows(saved("AREA,note,Sold,town\n5,hi,01/02/2024,zürich\n"), train)
    positional = read_new_rows(saved("Zürich,01/02/2024,5\n"), train)
    assert_frame_equal(named.X.reset_index(drop=True), positional.X.reset_index(drop=True))
    assert named.y is None and named.X["sold"].iloc[0].month == 2
    with pytest.raises(InputError, match=r"lacks the columns \['area'\]. Did you mean 'areas'"):
        read_new_rows(saved("town,sold,areas\nZürich,2024-01-01,5\n"), train)
    with pytest.raises(InputError, match="by position"):
        read_new_rows(saved("1,2\n"), train)


@pytest.mark.filterwarnings("ignore:.*is labelled 'Total'")
def test_rows_and_names_are_not_mistaken_for_totals_and_titles(saved):
    train = read_dataset(saved("brand,y\nTotal,1\nEsso,2\nTotal,3\n", "train.csv"))
    assert len(train.y) == 3
    with pytest.raises(InputError, match="2 cells where 1"):
        read_new_rows(saved("brand\n1,5\n2,5\n"), train)


def test_a_text_column_stays_text_where_the_new_rows_look_like_numbers(saved):
    train = read_dataset(saved("code,y\n007,1\nA,2\n007,3\nA,4\n", "train.csv"))
    assert list(read_new_rows(saved("code\n007\n"), train).X["code"]) == ["007"]


def column(saved, cells, name="train.csv"):
    return saved("x,y\n" + "".join(f'"{cell}",1\n' for cell in cells), name)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([" $ -   ", " $ 5.00 ", "-", " $ (2.50)"], [0, 5, np.nan, -2.5]),
        (["12%", "0", "7.5 %"], [0.12, 0, 0.075]),
        (["56 m²", "?", "60.5 m²"], [56, np.nan, 60.5]),
        (["1 year", "3 years"], [1, 3]),
    ],
)
def test_units(saved, cells, expected):
    assert_array_equal(read_dataset(column(saved, cells)).X["x"], expected)


@pytest.mark.parametrize(
    ("train", "new", "message"),
    [
        (["$5", "$6"], ["€5"], r"'€5' is not a number in '\$'"),
        (["5 kg", "6 kg"], ["11 lb"], "'11 lb' is not a number in 'kg'"),
        (["5", "6"], ["1 million"], "'1 million' is not a number"),
        (["5%", "6%", "7"], ["5%"], "'7' lacks the '%'"),
        (["5%", "6%"], ["5"], "only one of the two files has percent signs"),
        (["5", "6"], ["5%"], "only one of the two files has percent signs"),
    ],
)
def test_mixed_units_are_refused(saved, train, new, message):
    with pytest.raises(InputError, match=message):
        read_new_rows(column(saved, new, "new.csv"), read_dataset(column(saved, train)))


def test_a_workbook_s_numbers_meet_their_text(saved, tmp_path):
    frame = pd.DataFrame({"x": [0.03, "n/a", 1.125], "y": 1})
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    train = read_dataset(tmp_path / "a.xlsx", dialect=Dialect(decimal=","))
    assert_array_equal(train.X["x"], [0.03, np.nan, 1.125])
    assert list(read_new_rows(column(saved, ["3%"]), train).X["x"]) == [0.03]


@pytest.mark.parametrize(
    "layout", ["%d/%m/%y", "%d-%b-%y", "%b-%y", "%B %Y", "%Y-%m", "%A, %B %d, %Y"]
)
@pytest.mark.parametrize("years", [(1942, 1968, 1975, 2003), (1998, 2024, 2041), (2019, 2024)])
def test_dates_keep_their_century(saved, layout, years):
    def written(years):
        return [datetime.date(year, 3, 25).strftime(layout) for year in years]

    train = read_dataset(column(saved, written(years)))
    assert tuple(train.X["x"].dt.year) == years and set(train.X["x"].dt.month) == {3}
    new = read_new_rows(column(saved, written(years[-1:]), "new.csv"), train)
    assert tuple(new.X["x"].dt.year) == years[-1:]


def test_categories_that_look_like_missing_values_or_numbers(saved):
    train = read_dataset(column(saved, ["None", "NA", "", "?", "0150", "A1"] * 2))
    assert list(train.X["x"][:6]) == ["None", "NA", "", "", "0150", "A1"]
    new = read_new_rows(column(saved, ["NA", "null", "150"], "new.csv"), train)
    assert list(new.X["x"]) == ["NA", "", "0150"]
    assert read_dataset(column(saved, ["Market-12", "Decor-10"])).X["x"].dtype == "category"
    assert set(read_dataset(column(saved, ["NA", "a"] * 2)).X["x"]) == {"", "a"}


SHOPS = [f"{'AB'[n > 6]},{n},{10 * n}" for n in range(1, 13)]


@pytest.mark.parametrize(
    "rows",
    [
        [*SHOPS, "Total,,780", "Source: SSB,,"],
        [*SHOPS, "Total (all shops),78,780", "Average,6.5,65", "Max,12,120", "* estimated,,"],
        [*SHOPS, ",Total,780"],
        [*SHOPS, ",78,780"],
        [*SHOPS, "Summe,,780"],
        [*SHOPS[:6], "A Total,,210", *SHOPS[6:], "B Total,,570", "Grand Total,,780"],
    ],
)
def test_summary_rows_are_skipped(saved, rows):
    table = read_dataset(saved("\n".join(["shop,size,y", *rows])))
    assert_array_equal(table.y, range(10, 130, 10))
    assert len(table.sheet.skipped_rows) == len(rows) - 12


@pytest.mark.parametrize(
    "rows",
    [
        [*SHOPS, "Total,3,45"],
        [*SHOPS, "Average,3,45"],
        [*SHOPS, "C,5,780"],
        ["Poor,1,10", "Good,3,30", "Average,2,20"],
        ["A,1,10", "A,2,20", "A,3,30"],
        [*SHOPS[:6], "Total Wine,2,30", *SHOPS[6:], "Total Gym,3,50"],
    ],
)
def test_rows_that_only_look_like_summaries_are_kept(saved, rows):
    assert len(read_dataset(saved("\n".join(["shop,size,y", *rows]))).y) == len(rows)


@pytest.mark.parametrize(
    "cells",
    [
        ["2020Q1", "2020Q2", ""],
        ["2:30 PM", "9:15 AM", "?"],
        ["18.00.00", "19.00.00"],
        ["36:00:00", "0:01:30"],
        ["31/01/2020 14:30 +09:00", "01/02/2020 01:00 Z"],
        ["$1,200", "$3,400"],
        ["56kg", "60kg"],
    ],
)
def test_files_and_frames_give_the_same_values(saved, cells):
    frame, train = pd.DataFrame({"x": cells}), read_dataset(column(saved, cells))
    expected, schema = Schema.infer(frame).read(frame), Schema.infer(train.X)
    assert schema.read(train.X).kinds == expected.kinds != ("category",)
    assert_array_equal(schema.read(train.X).values, expected.values)
    new = read_new_rows(column(saved, [cells[1], ""], "new.csv"), train)
    assert_array_equal(schema.read(new.X).values, [expected.values[1], [np.nan]])
    empty = read_new_rows(column(saved, [""], "new.csv"), train)
    assert empty.X["x"].dtype == train.X["x"].dtype


AWARE, NAIVE = "2020-01-31 09:00:00+09:00", "2020-01-31 09:00:00"


@pytest.mark.parametrize(
    ("train", "new"), [([AWARE], [NAIVE]), ([NAIVE], [AWARE]), ([AWARE, NAIVE], [AWARE])]
)
def test_predict_refuses_times_with_and_without_a_zone(saved, train, new):
    paths = column(saved, train * 20), column(saved, new, "new.csv")
    with pytest.raises(InputError, match=r"\.csv: Column 'x' .* time zone"):
        predict(PredictOptions(*map(str, paths), target="y"))


def test_zones_are_compared_across_file_formats(saved, tmp_path):
    pd.DataFrame({"x": pd.to_datetime([AWARE]), "y": 1}).to_parquet(tmp_path / "a.parquet")
    train = read_dataset(tmp_path / "a.parquet")
    new = read_new_rows(column(saved, ["2020-01-30T19:00-05:00"]), train)
    assert list(new.X["x"]) == list(train.X["x"])
    with pytest.raises(InputError, match="has no time zone"):
        read_new_rows(column(saved, [NAIVE]), train)
