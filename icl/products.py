"""Matrix products by the fastest route that the hardware has. Routes agree up to rounding."""

import math
import threading
import time
from functools import cache
from itertools import product
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

type Epilogue = Literal["none", "relu", "gelu"] | Tensor
type Route = Literal["blas", "onednn"]

MINIMUM_ONEDNN_SPEEDUP = 1.15
"""The margin keeps timing noise from alternating between two equally fast routes."""
GELU_SLOPE = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
GELU_BLOCK_SIZE = 2**18
"""The values that are activated at once, which should stay in the processor's cache."""
_GELU_SLOPE = torch.tensor(GELU_SLOPE, dtype=torch.float32, device="cpu")
_MEASUREMENT_LOCK = threading.Lock()


def apply_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, then: Epilogue = "none"
) -> Tensor:
    """`x @ weight.T + bias`, then an activation or the addition of a tensor."""
    if weight.is_mkldnn:
        return _apply_onednn(x, weight, bias, then)
    if x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled():
        return (_apply_onednn if _uses_onednn(x) else _apply_blas)(x, weight, bias, then)
    if isinstance(then, Tensor):
        return then + F.linear(x, weight, bias)
    if then == "gelu" and x.dtype == torch.float16 and not x.is_cpu and bias is not None:
        # cuBLAS applies GELU as it writes the product. It states no accuracy for its tanh, so
        # float32 does not use this.
        out = torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True)
        return out.unflatten(0, x.shape[:-1])  # type: ignore[no-any-return]
    out = F.linear(x, weight, bias)
    if then == "gelu":
        return F.gelu(out, approximate="tanh")
    return out.relu_() if then == "relu" else out


def pack_weight(weight: Tensor) -> Tensor:
    """A fixed weight, in the layout that `apply_linear` reads fastest for about a thousand rows."""
    if _uses_onednn(weight):
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1000)  # type: ignore[no-any-return]
    return weight.T.contiguous().T


def choose_route() -> Route:
    """The faster library for float32 layers on this processor, measured once in a process."""
    with _MEASUREMENT_LOCK:
        return _measure_route()


@cache
def _measure_route() -> Route:
    """Time one transformer MLP by each route, in CPU time, which other processes do not add to."""
    x, weight = torch.full((256, 128), 0.1), torch.full((512, 128), 0.1)
    weights = weight, weight.T.contiguous()
    packed = [torch.ops.mkldnn._reorder_linear_weight(each, 1000) for each in weights]
    routes = (_apply_blas, weights), (_apply_onednn, packed)
    seconds = [math.inf, math.inf]
    for _, (index, (apply, (up, down))) in product(range(6), enumerate(routes)):
        start = time.thread_time()
        apply(apply(x, up, None, "gelu"), down, None, x)
        seconds[index] = min(seconds[index], time.thread_time() - start)
    return "onednn" if seconds[0] > MINIMUM_ONEDNN_SPEEDUP * seconds[1] else "blas"


def _uses_onednn(tensor: Tensor) -> bool:
    onednn = torch.backends.mkldnn
    is_supported = tensor.is_cpu and tensor.dtype == torch.float32 and onednn.is_available()
    return is_supported and bool(onednn.enabled) and choose_route() == "onednn"


def _apply_onednn(x: Tensor, weight: Tensor, bias: Tensor | None, then: Epilogue) -> Tensor:
    fused = torch.ops.mkldnn._linear_pointwise
    if isinstance(then, Tensor):
        return fused.binary(x, then, weight, bias, "add")  # type: ignore[no-any-return]
    return fused.default(x, weight, bias, then, [], "tanh" if then == "gelu" else "")  # type: ignore[no-any-return]


def _apply_blas(x: Tensor, weight: Tensor, bias: Tensor | None, then: Epilogue) -> Tensor:
    """In place, so for the CPU without gradients."""
    out = F.linear(x, weight, bias)
    if isinstance(then, Tensor):
        return out.add_(then)
    if then == "gelu":
        for block in out.view(-1).split(GELU_BLOCK_SIZE):
            _apply_gelu(block)
    return out.relu_() if then == "relu" else out


def _apply_gelu(x: Tensor) -> None:
    """The tanh form, as x / (1 + 2^(x (a + b x^2))): with AVX2, tanh is four times slower."""
    exponent = torch.addcmul(_GELU_SLOPE, x, x, value=0.044715 * GELU_SLOPE).mul_(x)
    x.div_(exponent.exp2_().add_(1))
