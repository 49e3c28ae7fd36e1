"""The `stack` architecture: kernels and forests, stacked on held-out errors."""

from icl.networks.stack.network import StackNetwork

__all__ = ["StackNetwork"]
