import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from conformal.errors import InputError
from tasks.spreadsheets import delimited, parquet
from tasks.spreadsheets.dataset import read_dataset
from tasks.spreadsheets.new_rows import TableSchema, iter_new_rows, read_new_rows
from tasks.spreadsheets.sheet import Dialect, iter_sheets
from tasks.spreadsheets.writing import open_table_writer


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 700)
    monkeypatch.setattr(delimited, "_SAMPLE_CHARACTERS", 300)
    monkeypatch.setattr(parquet, "BLOCK_CELLS", 100)


def create_table(row_count=60):
    rng = np.random.default_rng(0)
    days = pd.date_range("2024-01-20", periods=row_count)
    return pd.DataFrame(
        {
            "town": rng.choice(["Oslo", "Bergen", "oslo.", ""], row_count),
            "email": [f"user{index}@example.org" for index in range(row_count)],
            "note": rng.choice(["", 'two\nlines, "quoted"', "a;b"], row_count, p=[0.9, 0.05, 0.05]),
            "day": days.strftime("%d/%m/%Y"),
            "time": rng.choice(["14:30", "09:15"], row_count),
            "rate": [f"{index}%" for index in range(row_count)],
            "area": rng.choice([-999, 1.5, 70.25, np.nan], row_count),
            "y": np.arange(row_count),
        }
    )


def create_schema(table):
    table.to_csv("train.csv", index=False)
    train = read_dataset("train.csv", "y", dialect=Dialect(missing=("-999",)))
    return train, TableSchema.from_dataset(train, ["email"])


def test_schema_round_trips_through_json_without_unused_values():
    _, schema = create_schema(pd.concat([create_table()] * 2))
    text = json.dumps(schema.to_dict(), allow_nan=False)
    assert "example.org" not in text and "Bergen" in text
    assert TableSchema.from_dict(json.loads(text)) == schema
    with pytest.raises(InputError, match="version 2"):
        TableSchema.from_dict(json.loads(text) | {"version": 2})
    with pytest.raises(InputError, match="damaged"):
        TableSchema.from_dict(json.loads(text) | {"notation": {}})


@pytest.mark.parametrize(("name", "chunk_rows"), [("csv", 7), ("csv", 999), ("parquet", 7)])
def test_chunks_equal_one_read(name, chunk_rows):
    train, schema = create_schema(table := create_table())
    table.to_parquet("new.parquet")
    with Path("new.csv").open("w") as stream:
        stream.write("Title\n" + table.to_csv(index=False, sep=";", decimal=","))
        stream.write(f"Total;;;;;;;{table.y.sum()}\nSource: a survey\n")
    expected = read_new_rows(f"new.{name}", train, ["email"])
    chunks = list(iter_new_rows(f"new.{name}", schema, chunk_rows=chunk_rows))
    assert len(chunks) > 2 and len(expected.X) == 60
    assert_frame_equal(pd.concat(c.X for c in chunks).astype(object), expected.X.astype(object))
    assert_frame_equal(pd.concat(c.sheet.cells for c in chunks), expected.sheet.cells)
    assert_array_equal(np.concatenate([chunk.y for chunk in chunks]), table.y)
    assert_array_equal(expected.X["area"], table.area.replace(-999, np.nan))
    assert [n for c in chunks for n in c.sheet.skipped_rows] == expected.sheet.skipped_rows


def test_a_later_block_cannot_change_the_decimal_mark():
    pd.DataFrame({"x": [1.5, 2.5], "y": 1}).to_csv("train.csv", index=False)
    pd.DataFrame({"x": ["1.5"] * 400 + ["1,5"] * 400, "y": 1}).to_csv("new.csv", index=False)
    with pytest.raises(InputError, match="row 402, column 'x'"):
        list(iter_new_rows("new.csv", TableSchema.from_dataset(read_dataset("train.csv"))))


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_output_types_consider_all_chunks(suffix):
    columns = {"code": ["1", "007"], "size": ["2", "2.5"], "late": ["", "3"], "pad": "x" * 40}
    table = pd.DataFrame(columns).loc[[0] * 40 + [1]].reset_index(drop=True)
    table.to_csv("new.csv", index=False)
    with open_table_writer(path := Path(f"out.{suffix}")) as writer:
        for sheet in iter_sheets("new.csv", Dialect()):
            writer.write(sheet, pd.DataFrame({"lower": [-np.inf] * len(sheet.cells)}))
            assert not path.exists()
    read = pd.read_csv if suffix == "csv" else partial(pd.read_excel, engine="openpyxl")
    result = pd.read_parquet(path) if suffix == "parquet" else read(path, dtype={"code": str})
    assert list(result["code"]) == list(table["code"]) and len(result) == writer.row_count
    values = result[["size", "late", "lower"]].astype(float)[-2:]
    assert_array_equal(values, [[2, np.nan, -np.inf], [2.5, 3, -np.inf]])
