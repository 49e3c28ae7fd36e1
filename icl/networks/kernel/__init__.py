"""A mixture of exactly solved kernel heads under a meta-learned prior.

Axes: N rows, P columns, H heads, F folds, W target warps, Q queries.
"""

from icl.networks.kernel.network import KernelNetwork

__all__ = ["KernelNetwork"]
