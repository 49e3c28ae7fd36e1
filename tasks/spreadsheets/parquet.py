"""Read a Parquet file, or a directory of parts, in blocks of rows."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pandas.core.arrays.arrow.extension_types  # Registers pandas' periods and intervals.
import pyarrow as pa
import pyarrow.dataset as ds

from conformal.errors import InputError
from tasks.spreadsheets.cells import Sheet, check_size, name_columns

PARQUET_SUFFIXES = (".parquet", ".pq")
BLOCK_CELLS = 500_000

_PADDED_KEY = re.compile(r"([^/]+)=0\d+(?=/)")
_VIEW_TYPES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def iter_parquet_blocks(path: Path, *, is_streamed: bool) -> Iterator[Sheet]:
    path.stat()
    try:
        dataset = _open_dataset(path)
        column_count = len(dataset.schema)
        check_size(path, 0 if is_streamed else dataset.count_rows(), column_count)
        if not is_streamed:
            yield _convert_to_sheet(path, dataset.to_table(), dataset.schema, 0)
            return
        offset = 0
        for batch in dataset.to_batches(
            batch_size=max(1, BLOCK_CELLS // max(1, column_count)),
            batch_readahead=1,
            fragment_readahead=1,
            fragment_scan_options=ds.ParquetFragmentScanOptions(
                pre_buffer=False, use_buffered_stream=True
            ),
            use_threads=False,
        ):
            yield _convert_to_sheet(path, pa.table(batch), dataset.schema, offset)
            offset += len(batch)
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}).") from error


def _open_dataset(path: Path) -> Any:
    dataset = ds.dataset(path, format="parquet", partitioning="hive" if path.is_dir() else None)
    # As an integer, the key of a directory such as zip=01067 would lose its leading zero.
    names = {name for file in dataset.files for name in _PADDED_KEY.findall(file)}
    if path.is_dir() and names.intersection(dataset.schema.names):
        keys = dataset.partitioning.schema
        fields = [each.with_type(pa.string()) if each.name in names else each for each in keys]
        partitioning = ds.partitioning(pa.schema(fields), flavor="hive")
        dataset = ds.dataset(path, format="parquet", partitioning=partitioning)
    name_columns(path, dataset.schema.names, len(dataset.schema))
    # By default, a column or a wider type that the first part lacks would be lost.
    schemas = [dataset.schema, *(part.physical_schema for part in dataset.get_fragments())]
    return dataset.replace_schema(pa.unify_schemas(schemas, promote_options="permissive"))


def _convert_to_sheet(path: Path, table: pa.Table, schema: pa.Schema, offset: int) -> Sheet:
    fields = [field.with_type(_VIEW_TYPES.get(field.type, field.type)) for field in table.schema]
    frame = table.cast(pa.schema(fields)).to_pandas(ignore_metadata=True, types_mapper=_map_type)
    frame.index += offset + 1
    keys = frame.filter(regex=r"^__index_level_\d+__$")
    cells = frame.drop(columns=keys.columns)
    keys.columns = ["index"] if keys.shape[1] == 1 else [f"level_{i}" for i in range(keys.shape[1])]
    # pandas stores evenly spaced integer keys in the metadata only.
    match (schema.pandas_metadata or {}).get("index_columns"):
        case [{"kind": "range", "name": name, "start": int(start), "step": int(step)}]:
            if path.is_file() and (name, start, step) != (None, 0, 1):
                keys[str(name or "index")] = start + step * (frame.index - 1)
    header = list(cells.columns)
    cells.columns = name_columns(path, header, len(header))
    return Sheet(path, cells, header, keys=keys if keys.shape[1] else None)


def _map_type(arrow_type: pa.DataType) -> pd.ArrowDtype | None:
    """Arrow types keep integers exact beside missing values. None selects pandas' own dtype."""
    is_native = isinstance(arrow_type, pa.DictionaryType | pa.ExtensionType)
    return None if is_native else pd.ArrowDtype(arrow_type)
