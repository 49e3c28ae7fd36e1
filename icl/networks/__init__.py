"""The in-context architectures."""

from conformal.errors import InputError
from icl.networks.base import Network
from icl.options import look_up

ARCHITECTURES = {
    "gpt2": "icl.networks.gpt2:GPT2Network",
    "set": "icl.networks.set:SetNetwork",
    "kernel": "icl.networks.kernel:KernelNetwork",
    "stack": "icl.networks.stack:StackNetwork",
    "table": "icl.networks.table:TableNetwork",
}

__all__ = ["ARCHITECTURES", "Network", "network_class"]


def network_class(architecture: str) -> type[Network]:
    """Import one architecture: `gpt2` alone needs transformers, which is slow to load."""
    result = look_up(architecture, ARCHITECTURES, "architecture")
    if not (isinstance(result, type) and issubclass(result, Network)):
        raise InputError(f"The architecture {architecture} must be a subclass of Network.")
    return result
