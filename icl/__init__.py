"""In-context regression models, and the retrained baseline that they are compared with."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from icl.mlp import BatchedMLP as BatchedMLP
    from icl.pretrained import TabICL as TabICL
    from icl.pretrained import TabPFN as TabPFN
    from icl.pretrained.chronos import Chronos2 as Chronos2
    from icl.regressor import InContextRegressor as InContextRegressor

# By default, torch's OpenMP threads spin for milliseconds after each operation. On a busy machine
# that takes the cores from the threads that have work. OpenMP reads this once, when torch loads.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

# Resolved on first use, so that `icl.options` does not load torch.
_HOMES = {
    "BatchedMLP": "mlp",
    "Chronos2": "pretrained.chronos",
    "InContextRegressor": "regressor",
    "TabICL": "pretrained",
    "TabPFN": "pretrained",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
