"""`torch.compile` for a layer, once for all table shapes."""

from collections.abc import Callable
from typing import Any

import torch

INDUCTOR_OPTIONS: dict[str, Any] = {
    # This fusion adds guards on the tensors' sizes, which would recompile for other shapes.
    "triton.mix_order_reduction": False,
    # Padding is benchmarked at compile time, and the widths are already aligned.
    "shape_padding": False,
}


def compile_dynamic[**P, T](function: Callable[P, T], backend: str) -> Callable[P, T]:
    """`function`, compiled on its first call. Torch's settings change only during a call."""
    # These modules take seconds to import, and inference does not need them.
    from torch._dynamo import config as dynamo_config
    from torch.fx.experimental import _config as shape_config

    options = INDUCTOR_OPTIONS if backend == "inductor" else None
    compiled = torch.compile(function, dynamic=True, backend=backend, options=options)

    def call_compiled(*args: P.args, **kwargs: P.kwargs) -> T:
        # Duck shapes would tie together sizes that happen to be equal in the first call.
        # Unspecialized floats would be CPU tensors, which a CUDA graph cannot read.
        with (
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            dynamo_config.patch(specialize_float=True),
        ):
            return compiled(*args, **kwargs)

    return call_compiled
