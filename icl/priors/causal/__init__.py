"""The `causal-tables` prior. Axes: B tables, N rows, P columns."""

from icl.priors.causal.prior import CausalTables

__all__ = ["CausalTables"]
