"""The `table` architecture: a transformer for regression tables, with quantile outputs.

Axes: G contexts, P columns, N context rows, Q queries, R rows of either kind, L quantile levels.
"""

from icl.networks.table.config import TableConfig
from icl.networks.table.network import TableNetwork

__all__ = ["TableConfig", "TableNetwork"]
