"""Checks of conditional coverage, and of the exchangeability that the guarantee assumes."""

from conformal.diagnostics.coverage import compute_coverage_by_group, compute_coverage_by_width
from conformal.diagnostics.drift import find_drifted_columns
from conformal.diagnostics.exchangeability import ExchangeabilityResult, assess_exchangeability
from conformal.diagnostics.groups import find_group_columns
from conformal.diagnostics.serial import SerialDependence, find_serial_dependence
from conformal.diagnostics.significance import compute_coverage_p_value
from conformal.diagnostics.slab import WorstSlab, find_worst_slab

__all__ = [
    "ExchangeabilityResult",
    "SerialDependence",
    "WorstSlab",
    "assess_exchangeability",
    "compute_coverage_by_group",
    "compute_coverage_by_width",
    "compute_coverage_p_value",
    "find_drifted_columns",
    "find_group_columns",
    "find_serial_dependence",
    "find_worst_slab",
]
