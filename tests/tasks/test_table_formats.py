"""Layouts, file formats and size limits of the table reader, and the fidelity of the writer."""

import contextlib
import datetime
import gzip
import os
import random
import re
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from conformal.errors import DataWarning, InputError
from conformal.schema import Schema
from tasks.spreadsheets import delimited, workbooks
from tasks.spreadsheets.dataset import read_dataset
from tasks.spreadsheets.new_rows import TableSchema, iter_new_rows, read_new_rows
from tasks.spreadsheets.sheet import Dialect, read_sheet
from tasks.spreadsheets.values import parse
from tasks.spreadsheets.writing import check_output_path, open_table_writer, write_table


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_text(text, name="t.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def save_column(cells, header="x", name="t.csv"):
    return save_text(f"{header},y\n" + "".join(f'"{cell}",1\n' for cell in cells), name)


def create_workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def copy_table(source, name, decimal=None):
    sheet = read_sheet(source, Dialect())
    with open_table_writer(Path(name)) as writer:
        writer.write(sheet, pd.DataFrame({"lower": [0.5] * len(sheet.cells)}), decimal)
    return name


MEASUREMENTS = [f"{index * 0.7:.1f}" for index in range(1, 31)]


@pytest.mark.parametrize("flagged", ["<0.5", "> 100", "12.5*", "3.1 (e)", "7.2E", "ND", "***"])
def test_flagged_numbers_are_refused_with_a_cell_and_a_count(flagged):
    cells = [*MEASUREMENTS, *[flagged] * 10]
    with pytest.raises(InputError, match=r"row 32, column 'x'.*10 of 40 cells.*--missing"):
        read_dataset(save_column(cells))
    with pytest.raises(InputError, match=r"row 30.*10 of its 40 cells"):
        Schema.infer(pd.DataFrame({"x": cells}))
    assert read_dataset("t.csv", dialect=Dialect(missing=(flagged,))).X["x"].isna().sum() == 10


@pytest.mark.parametrize(
    "cells", [["1", "2", "3", "4+"] * 9, [f"{p}{n}" for p in ("", "A") for n in range(20)]]
)
def test_numbered_labels_stay_categories(cells):
    assert read_dataset(save_column(cells)).X["x"].dtype == "category"


@pytest.mark.parametrize(("mark", "offset"), [("-200", 0), ("-200", 900), ("999", 0), ("-999", -9)])
def test_a_recurring_distant_value_is_named_until_declared_missing(mark, offset):
    save_column([*(float(cell) + offset for cell in MEASUREMENTS), mark, f"{mark}.0"])
    with pytest.warns(DataWarning, match=f"2 cells of 'x'.*--missing={mark}"):
        read_dataset("t.csv")
    with warnings.catch_warnings(action="error"):
        assert read_dataset("t.csv", dialect=Dialect(missing=(mark,))).X["x"].isna().sum() == 2


def test_zeros_and_ordinary_extremes_are_not_named():
    with warnings.catch_warnings(action="error"):
        for cells in ([0, 0, *range(500, 530)], [-1, -1, *range(100), 99], [1, 2, 3, 50, 50]):
            assert read_dataset(save_column(cells)).X["x"].notna().all()


@pytest.mark.parametrize(
    ("preamble", "names"),
    [
        ("# Wind tunnel, run 7\n# speed in m/s; force in N\n#\n" * 80 + "a b c\n", ["a", "b"]),
        ("# Measured in 2020\n# a b c\n", ["a", "b"]),
        ("#a b c\n", ["#a", "b"]),
        ("# 1 2 3 4 5 6\n#Wind tunnel\n", ["1", "2"]),
    ],
    ids=["comments", "commented names", "attached mark", "no header"],
)
def test_comments_above_a_whitespace_table(preamble, names):
    table = read_dataset(save_text(preamble + "1 2 3\n4  5 6\n# pause\n7 8 9\n"))
    assert list(table.X) == names and list(table.y) == [3, 6, 9]


@pytest.mark.parametrize("cell", ["14 h 30", "14h30m", "14:30 Uhr", "14.30 Uhr", "2:30 p.m."])
def test_clock_time_spellings(cell):
    times = read_dataset(save_column([cell, "noon"])).X["x"]
    assert list(times.dt.strftime("%H:%M")) == ["14:30", "12:00"]


def test_abbreviated_amounts():
    table = read_dataset(save_column(["$1.2M", "$350K", "($2bn)", "$900"]))
    assert list(table.X["x"]) == [1.2e6, 350e3, -2e9, 900]


@pytest.mark.parametrize("header", ["", "time\n", "start time\n"])
def test_one_column_of_timestamps_is_not_split(header):
    name = save_text(header + "".join(f"2024-01-{day} 10:30:00\n" for day in range(10, 30)))
    assert read_sheet(name, Dialect(header=bool(header))).cells.shape == (20, 1)


@pytest.mark.parametrize("units", ["-,-,-", ",-,-", "[-],[kg],[m]", "text,kg,m"])
def test_a_units_row_is_skipped(units):
    sheet = read_sheet(save_text(f"name,a,b\n{units}\nAnn,1,2\nBo,3,4\n"), Dialect())
    assert sheet.skipped_rows == [2] and len(sheet.cells) == 2


PEOPLE = "name,age\n" + "".join(f"P{age},{age}\n" for age in range(20, 40))


@pytest.mark.parametrize(
    "row", ["Max,39", "Min,20", "Count,20", "Mean,30", "Total,25", "Max,", "Ann Lee van Dyk,"]
)
def test_a_last_row_that_could_be_data_is_data(row):
    assert len(read_sheet(save_text(PEOPLE + row), Dialect()).cells) == 21


def test_a_first_row_that_could_be_data_is_data():
    text = PEOPLE.replace("age\n", "age\nAnn,unknown\n")
    assert len(read_sheet(save_text(text), Dialect()).cells) == 21


def test_a_first_row_of_codes_is_not_a_units_row():
    train = read_dataset(save_text("a,b,y\nA,B,1\n7,8,2\nA,B,3\n7,8,4\n"))
    assert len(read_new_rows(save_text("a,b\nA,B\n7,8\n"), train).X) == 2
    assert len(read_sheet(save_text("a,b\nA,B\n7,8\nA,C\n"), Dialect()).cells) == 3


def test_a_total_that_does_not_add_up_is_data_and_is_named():
    with pytest.warns(DataWarning, match="row 22 is labelled 'Total'"):
        assert len(read_sheet(save_text(PEOPLE + "Total,95"), Dialect()).cells) == 21


def test_date_serials():
    expected = list(pd.to_datetime(["2024-01-31 00:00", "2024-02-01 12:00"]))
    train = read_dataset(save_column(["45322", "45323.5"], "saleDate"))
    assert list(train.X["saleDate"]) == expected
    train = read_dataset(save_column(["2024-01-31", "45323.5"], "sold"))
    assert list(train.X["sold"]) == expected
    assert list(read_new_rows(save_column([45322, 45323.5], "sold"), train).X["sold"]) == expected
    for name in ("sales to date", "candidates"):
        assert list(read_dataset(save_column([45322, 45323], name)).X[name]) == [45322, 45323]


@pytest.mark.parametrize(
    ("encoding", "town"),
    [("cp1250", "Łódź"), ("cp1251", "Тверь"), ("mac-roman", "Zürich"), ("utf-16", "Łódź")],
)
def test_a_code_page_is_named_and_can_be_stated(encoding, town):
    name = save_text(f"town,y\n{town},1\n{town},2\n", encoding=encoding)
    if encoding == "utf-16":
        dataset = read_dataset(name)
        assert set(dataset.X["town"]) == {town} and not dataset.sheet.describe_encoding()
    else:
        with suppress(InputError):  # Some bytes are not characters of cp1252.
            assert "as cp1252" in read_dataset(name).sheet.describe_encoding()[0]
    assert set(read_dataset(name, dialect=Dialect(encoding)).X["town"]) == {town}


def test_merged_cells_fill_their_range_and_hidden_sheets_are_ignored():
    rows = [["Sales"], ["region", "a", "y"], ["N", 1, 2], [None, 3, 4], ["S", 5], [None, 7, 8]]
    book = create_workbook(rows)
    for cells in ("A1:C1", "A3:A4", "A5:A6", "B5:C5"):
        book.active.merge_cells(cells)
    hidden = book.copy_worksheet(book.active)
    hidden.sheet_state, hidden["XFD900000"] = "hidden", 1
    book.save("t.xlsx")
    table = read_dataset("t.xlsx")
    assert list(table.X["region"]) == ["N", "N", "S", "S"] and list(table.y) == [2, 4, 5, 8]


def test_oversized_input_is_refused_with_its_cause(monkeypatch):
    book = create_workbook([["a", "y"], [1, 2]])
    book.active["ZZ90000"] = "stray"
    book.save("stray.xlsx")
    monkeypatch.setattr(workbooks, "MAX_UNPACKED_BYTES", 20_000_000)
    with zipfile.ZipFile("packed.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 2_000_000)
    save_text("\n".join([",".join(["1"] * 20_000)] * 3), "wide.csv")
    save_column(["a" * 200_000, "b"], name="long.csv")
    for name, message in {
        "stray.xlsx": "column ZZ and row 90,000, but has only 5 filled cells",
        "packed.xlsx": "unpacks to 2 MB",
        "wide.csv": "20,000 columns",
        "long.csv": "a cell of more than 131,072 characters",
    }.items():
        with pytest.raises(InputError, match=message):
            read_dataset(name)


@pytest.mark.parametrize("index", [["k1", "k2"], [7, 3], pd.RangeIndex(5, 7)])
def test_parquet_keys_periods_and_ordered_categories_are_kept(index):
    grades = pd.Categorical(["Severe", "None"], ["None", "Mild", "Severe"], ordered=True)
    months = pd.period_range("2020-01", periods=2, freq="M")
    frame = pd.DataFrame({"month": months, "grade": grades, "y": [1, 2]}, index)
    frame.to_parquet("t.parquet")
    train = read_dataset("t.parquet")
    assert list(train.X["month"]) == list(months.to_timestamp())
    new = read_new_rows(save_text("month,grade\n2020-01,Mild\n2020-01,None\n"), train)
    assert_array_equal(Schema.infer(train.X).read(new.X).values[:, 1], [1, 0])
    result = pd.read_parquet(copy_table("t.parquet", "out.parquet"))
    assert list(result["index"]) == list(index)
    assert_frame_equal(result[["month", "grade"]], frame.reset_index()[["month", "grade"]])
    assert f"\n{index[0]},2020-01,Severe,1," in Path(copy_table("t.parquet", "o.csv")).read_text()


def test_string_views_directories_and_compressed_text():
    table = pa.table({"town": ["a", "b"], "y": [1, 2]})
    pq.write_table(table.set_column(0, "town", table[0].cast(pa.string_view())), "view.parquet")
    pq.write_to_dataset(table, "parts", partition_cols=["town"])
    Path("parts/_SUCCESS").touch()
    Path("t.csv.gz").write_bytes(data := gzip.compress(b"town,y\na,1\nb,2\n"))
    for name in ("view.parquet", "parts", "t.csv.gz"):
        result = read_dataset(name, "y")
        assert list(result.X["town"]) == ["a", "b"] and list(result.y) == [1, 2]
        assert len(next(iter_new_rows(name, TableSchema.from_dataset(result))).X) > 0
    Path("t.csv.gz").write_bytes(data[:-12])
    with pytest.raises(InputError, match="cannot be decompressed"):
        read_dataset("t.csv.gz")


def test_a_partition_key_keeps_its_leading_zero():
    table = pa.table({"y": [1, 2], "zip": ["01067", "20095"], "year": [2024, 2025]})
    pq.write_to_dataset(table, "parts", partition_cols=["zip", "year"])
    assert read_sheet("parts", Dialect()).cells.to_dict("list") == table.to_pydict()


def test_a_zip_archive_is_named():
    pd.DataFrame({"x": [1, 2], "y": [3, 4]}).to_csv("t.csv.zip")
    with pytest.raises(InputError, match="is a ZIP archive"):
        read_dataset("t.csv.zip", "y")


def test_a_comment_with_as_many_words_as_columns_is_skipped():
    text = "#station 12 north\n#  units: m, s\n# a b y\n1 2 3\n4 5 7\n8 6 9\n"
    result = read_dataset(save_text(text, "t.dat"), "y")
    assert list(result.X) == ["a", "b"] and list(result.y) == [3, 7, 9]


@pytest.mark.parametrize("mark", ["-99.9", "9999.99", "1e+20"])
def test_a_sentinel_that_is_not_a_small_integer_is_named(mark):
    name = save_column([*(f"{index / 4}" for index in range(20)), mark, mark])
    Path(name).write_text(Path(name).read_text() + "1,2\n")
    with pytest.warns(DataWarning, match=re.escape(f"--missing={mark}.")):
        read_dataset(name, "y")
    assert read_dataset(name, "y", dialect=Dialect(missing=(mark,))).X["x"].isna().sum() == 2


def test_a_workbook_keeps_special_text_and_early_dates():
    notes = ["a\uffffb", "_x0041_", "bell\x07", "cr\rlf"]
    days = pd.to_datetime(["1850-06-01", "1900-02-28", "1900-03-01", "2024-01-31"])
    write_table(pd.DataFrame({"note": notes, "day": days, "y": 1}), Path("t.xlsx"))
    table = read_dataset("t.xlsx")
    assert list(table.sheet.cells["note"]) == notes and list(table.X["day"]) == list(days)


def test_a_workbook_keeps_number_formats():
    day = datetime.datetime(2024, 1, 31)
    book = create_workbook([[], [None, "rate", "day"], [None, 0.5, day], [], [None, 2, day]])
    formats = {"B3": "0.0%", "C3": "dd/mm/yyyy", "B5": '"$"#,##0'}
    for reference, number_format in formats.items():
        book.active[reference].number_format = number_format
    book.save("t.xlsx")
    sheet = openpyxl.load_workbook(copy_table("t.xlsx", "out.xlsx")).active
    assert [sheet[name].number_format for name in ("A2", "B2", "A3")] == list(formats.values())


def test_output_keeps_mode_and_link_and_one_decimal_mark():
    Path("private.csv").touch(0o600)
    Path("link.csv").symlink_to("private.csv")
    copy_table(save_text("a;b\n1,5;x\n2;y\n"), "link.csv", ",")
    assert Path("link.csv").is_symlink() and Path("private.csv").stat().st_mode & 0o777 == 0o600
    assert Path("private.csv").read_text() == "a;b;lower\n1,5;x;0,5\n2;y;0,5\n"
    assert list(pd.read_parquet(copy_table("t.csv", "out.parquet", ","))["a"]) == [1.5, 2]


@pytest.mark.parametrize("read_only", ["out.csv", "."])
def test_a_read_only_output_is_refused(monkeypatch, read_only):
    Path("out.csv").touch()
    # The superuser may write to any path, so the mode alone cannot test this.
    monkeypatch.setattr(os, "access", lambda path, mode: not Path(path).samefile(read_only))
    with pytest.raises(InputError, match="read-only"):
        check_output_path(Path("out.csv"))


TOKENS = [
    *("", " ", "-", "NA", "#", "# a", '"', '""', '"a,b"', '"a\nb"', "\r", "\ufeff", "\x1c", "=1"),
    *("1", "2.5", "1,5", "1.234", "-999", "1e999", "nan", "inf", "٣", "²", "9" * 30, "45322"),
    *(
        "$1.2M",
        "5%",
        "3 kg",
        "<0.5",
        "(4)",
        "true",
        "14:30",
        "99:59",
        "noon",
        "2024Q1",
        "0000-01-01",
    ),
    *("2024-01-31", "31/02/2024", "1/2/24", "9999-12-31 23:59+01:00", "Total", "Mean", "Source: x"),
    *("a", "y", "date"),
]


def generate_text(rng):
    """Columns of one repeated token or of numbers, with random cells and row lengths."""
    pools = [
        [rng.choice(TOKENS)] if rng.random() < 0.6 else "1234" for _ in range(rng.randint(1, 4))
    ]
    noise, separator = rng.choice([0, 0.05, 0.5]), rng.choice(",,;\t| ")
    rows = [["date", "a", "b", "y"][-len(pools) :]] * rng.randint(0, 1)
    for _ in range(rng.choice([0, 1, 2, 5, 14])):
        row = [rng.choice(TOKENS if rng.random() < noise else pool) for pool in pools]
        rows.append(row[: rng.randint(0, 4)] if rng.random() < noise / 5 else row)
    return "\n".join(separator.join(row) for row in rows)


def read_or_refuse(name):
    try:
        sheet = read_sheet(name, Dialect())
    except InputError as error:
        return str(error)
    return sheet.header, sheet.skipped_rows, sheet.cells.to_dict("index")


@pytest.mark.filterwarnings("ignore::conformal.errors.DataWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(3))
def test_random_text_is_read_or_refused_and_both_tokenizers_agree(monkeypatch, seed):
    rng, read_count = random.Random(seed), 0
    for index in range(40):
        name = save_text(generate_text(rng), f"{index}.csv")
        with monkeypatch.context() as patch:
            patch.setattr(delimited._Tokenizer, "split_regular_lines", lambda *_: None)
            expected = read_or_refuse(name)
        assert read_or_refuse(name) == expected
        with contextlib.suppress(InputError):
            copy_table(name, rng.choice(["out.csv", "out.parquet", "out.xlsx"]))
            parse(read_sheet(name, Dialect()), Dialect())
            train = read_dataset(name)
            read_count += 1
            Schema.infer(train.X)
            list(iter_new_rows(f"{rng.randint(0, index)}.csv", TableSchema.from_dataset(train)))
    assert read_count > 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_usual_encodings_need_no_option_past_the_sample(encoding, monkeypatch):
    name = save_text("town,y\n" + "Zürich,1\nGenève,2\n" * 30, encoding=encoding)
    for size in (100, 101, 102, 10_000):
        monkeypatch.setattr("tasks.spreadsheets.delimited.SAMPLE_BYTES", size)
        assert set(read_dataset(name).X["town"]) == {"Zürich", "Genève"}
