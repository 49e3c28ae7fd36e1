"""Column types of a table, and its values as floats. No target is read."""

from conformal.schema.cells import MISSING_MARKS
from conformal.schema.columns import Column, Kind
from conformal.schema.table import Schema, TypedTable

__all__ = ["MISSING_MARKS", "Column", "Kind", "Schema", "TypedTable"]
