"""Read new rows by the columns and the notation of a training table, all at once or in chunks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd

from conformal.arrays import Floats
from conformal.errors import InputError
from conformal.schema.dates import DateFormat
from conformal.schema.times import TimeFormat
from tasks.spreadsheets.dataset import DEFAULT_DIALECT, Dataset, convert_to_strata, suggest_name
from tasks.spreadsheets.sentinels import warn_of_sentinels
from tasks.spreadsheets.sheet import Dialect, Sheet, iter_sheets, name_key, read_sheet
from tasks.spreadsheets.values import Notation, parse

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class TableSchema:
    """How a training table was read. Of the columns that were left out it holds only the names."""

    names: list[str]
    """All columns of the training file, in order."""
    has_header: bool
    target: str
    features: list[str]
    optional: list[str]
    """The features that new rows may lack."""
    group: str | None
    by: str | None
    notation: Notation

    @classmethod
    def from_dataset(
        cls, train: Dataset, unused: Sequence[str] = (), optional: Sequence[str] = ()
    ) -> Self:
        """The features are the columns of `train.X` other than `unused`."""
        features = [name for name in train.X.columns if name not in unused]
        values, parsed = train.values, {*features, train.target, train.by}

        def select[T](by_column: dict[str, T]) -> dict[str, T]:
            return {name: value for name, value in by_column.items() if name in parsed}

        notation = Notation(
            select(values.kinds),
            replace(values.dialect, encoding=None, header=None),
            select(values.units),
            select(values.formats),
            select(values.labels),
            select(values.magnitudes),
        )
        names, has_header = list(train.sheet.cells.columns), train.sheet.header is not None
        optional = [name for name in features if name in optional]
        return cls(
            names, has_header, train.target, features, optional, train.group, train.by, notation
        )

    def to_dict(self) -> dict[str, Any]:
        """A value for `json.dumps`."""
        return {"version": SCHEMA_VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        try:
            fields = dict(stored)
            if (version := fields.pop("version")) != SCHEMA_VERSION:
                raise InputError(
                    f"The table schema has version {version!r}, and this icj reads version "
                    f"{SCHEMA_VERSION}. Upgrade icj."
                )
            notation = Notation(**fields.pop("notation"))
            dialect = Dialect(**stored["notation"]["dialect"])
            formats: dict[str, DateFormat | TimeFormat] = {
                name: (DateFormat if notation.kinds[name] == "date" else TimeFormat)(**options)
                for name, options in stored["notation"]["formats"].items()
            }
            notation = replace(
                notation,
                dialect=replace(dialect, missing=tuple(dialect.missing)),
                formats=formats,
                magnitudes={name: (a, b) for name, (a, b) in notation.magnitudes.items()},
            )
            return cls(notation=notation, **fields)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"The table schema is damaged ({error!r}). Fit again.") from error


@dataclass(frozen=True)
class NewRows:
    """Rows to predict. `y` is NaN where the target is missing, and None if the column is."""

    X: pd.DataFrame
    y: Floats | None
    sheet: Sheet
    decimal: str | None
    cells: pd.DataFrame
    """The unparsed cells of the columns that the training file also has, under its names."""
    strata: pd.Series | None

    def slice_rows(self, start: int, stop: int) -> NewRows:
        rows, sheet = slice(start, stop), self.sheet
        sheet = replace(
            sheet,
            cells=sheet.cells.iloc[rows],
            keys=None if sheet.keys is None else sheet.keys.iloc[rows],
            skipped_rows=[] if start else sheet.skipped_rows,
        )
        y = None if self.y is None else self.y[rows]
        strata = None if self.strata is None else self.strata.iloc[rows]
        return NewRows(self.X.iloc[rows], y, sheet, self.decimal, self.cells.iloc[rows], strata)


def read_new_rows(
    path: Path | str,
    train: Dataset,
    unused: Sequence[str] = (),
    dialect: Dialect = DEFAULT_DIALECT,
    optional: Sequence[str] = (),
) -> NewRows:
    """`unused` columns are never parsed, and `optional` ones are if the file has them."""
    schema = TableSchema.from_dataset(train, unused, optional)
    sheet = read_sheet(
        path, _add_marks(dialect, schema), _get_known_names(schema), schema.notation.labels
    )
    rows, _ = _parse_new_rows(sheet, schema, dialect)
    warn_of_sentinels(sheet.path, rows.X)
    return rows


def iter_new_rows(
    path: Path | str,
    schema: TableSchema,
    dialect: Dialect = DEFAULT_DIALECT,
    chunk_rows: int = 50_000,
) -> Iterator[NewRows]:
    """Yield chunks of 1 to `chunk_rows` rows, whose values do not depend on `chunk_rows`.

    The first block of the file that determines a decimal mark or a date order fixes it.
    """
    sheets = iter_sheets(
        path, _add_marks(dialect, schema), _get_known_names(schema), schema.notation.labels
    )
    for index, sheet in enumerate(sheets):
        rows, dialect = _parse_new_rows(sheet, schema, dialect)
        if index == 0:
            warn_of_sentinels(sheet.path, rows.X)
        for start in range(0, len(rows.X), chunk_rows):
            yield rows.slice_rows(start, start + chunk_rows)


def _add_marks(dialect: Dialect, schema: TableSchema) -> Dialect:
    return replace(dialect, missing=(*schema.notation.dialect.missing, *dialect.missing))


def _get_known_names(schema: TableSchema) -> list[str]:
    return schema.names if schema.has_header else []


def _parse_new_rows(sheet: Sheet, schema: TableSchema, dialect: Dialect) -> tuple[NewRows, Dialect]:
    is_named = sheet.header is not None and schema.has_header
    cells = _match_by_name(sheet, schema) if is_named else _match_by_position(sheet, schema)
    if schema.by is not None and schema.by not in cells:
        raise InputError(f"{sheet.path} lacks the column {schema.by!r} of --by. Add it.")
    parsed = [name for name in cells.columns if name in schema.notation.kinds]
    values = parse(replace(sheet, cells=cells[parsed]), dialect, schema.notation)
    frame = values.frame
    y = frame[schema.target].to_numpy(dtype=float) if schema.target in frame else None
    strata = None if schema.by is None else convert_to_strata(frame[schema.by])
    X = frame[[name for name in schema.features if name in frame]]
    return NewRows(X, y, sheet, values.dialect.decimal, cells, strata), values.dialect


def _match_by_name(sheet: Sheet, schema: TableSchema) -> pd.DataFrame:
    spellings = {name_key(name): name for name in schema.names}
    # An exact name takes precedence, since "t" and "T" may be two columns.
    exact = {name: name for name in sheet.cells.columns.intersection(schema.names, sort=False)}
    matches = {
        spellings[name_key(name)]: name
        for name in sheet.cells.columns
        if name_key(name) in spellings and name not in exact
    } | exact
    available = {*matches, *schema.optional, schema.by}
    if absent := [name for name in schema.features if name not in available]:
        unmatched = [name for name in sheet.cells.columns if name not in matches.values()]
        raise InputError(
            f"{sheet.path} lacks the columns {absent}.{suggest_name(absent[0], unmatched)} "
            "Add them, or leave them out of the fit with --ignore."
        )
    return sheet.cells[list(matches.values())].set_axis(list(matches), axis=1)


def _match_by_position(sheet: Sheet, schema: TableSchema) -> pd.DataFrame:
    unlabelled = [name for name in schema.names if name != schema.target]
    ungrouped = [name for name in unlabelled if name != schema.group]
    for names in (schema.names, unlabelled, ungrouped):
        if len(names) == sheet.cells.shape[1]:
            return sheet.cells.set_axis(names, axis=1)
    raise InputError(
        f"{sheet.path} has {sheet.cells.shape[1]} columns. With no header, columns match by "
        f"position, so it needs the training table's {len(schema.names)}, or all but the target."
    )
