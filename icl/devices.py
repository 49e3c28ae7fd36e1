"""Device selection, hardware capabilities, and copies to the device."""

import re
import warnings
from functools import cache

import torch
from numpy.typing import NDArray
from torch import Tensor

from conformal.errors import InputError


def pick_device(name: str) -> torch.device:
    """`auto` (CUDA if a kernel runs there, else the CPU), `cpu`, `cuda` or `cuda:N`."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(name)):
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    gpu_count = 0 if name == "cpu" else torch.cuda.device_count()
    if name in ("auto", "cpu") and not gpu_count:
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if (device.index or 0) >= gpu_count:
        raise InputError(
            f"The device {name!r} was requested, but torch {torch.__version__} finds {gpu_count} "
            "CUDA GPUs here. Use the device 'cpu', or a machine with a GPU and a CUDA build of "
            "torch."
        )
    if not (failure := _run_trial_kernel(device)):
        return device
    cause = f"torch {torch.__version__} cannot run a kernel on the GPU: {failure}."
    if name != "auto":
        raise InputError(f"{cause} Update the NVIDIA driver, or use the device 'cpu'.")
    warnings.warn(f"{cause} Using the CPU; the device 'cpu' skips this check.", stacklevel=1)
    return torch.device("cpu")


@cache
def _run_trial_kernel(device: torch.device) -> str:
    """The error, or "". `device_count` asks only NVML, which also lists GPUs that cannot run."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return ""


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 products are native here; emulated ones are slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return bool(torch.backends.mkldnn.is_available() and capabilities.get("avx512_bf16"))


def copy_to_device(array: NDArray, device: torch.device) -> Tensor:  # type: ignore[type-arg]
    """Queue a copy of `array`. From pageable memory, it would wait for all queued kernels."""
    if device.type == "cpu":
        return torch.tensor(array, device=device)
    pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    pinned.numpy()[...] = array
    return pinned.to(device, non_blocking=True)


def synchronize(device: torch.device) -> None:
    """Wait for queued work, so that a clock can be read."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
