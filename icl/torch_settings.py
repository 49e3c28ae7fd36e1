"""Shield the library's results from torch's global settings, and restore those afterwards."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN, whose backward plan is cached by the layouts of q, k and v alone. It returns
wrong gradients, without an error, once the output's gradient arrives in a second layout."""


class _ProcessSettings:
    """Settings that all threads share: the first to enter overrides, the last to exit restores."""

    def __init__(self) -> None:
        self.lock, self.user_count, self.restore = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            self.user_count += 1
            if self.user_count == 1:
                self._override()

    def __exit__(self, *exception: object) -> None:
        with self.lock:
            self.user_count -= 1
            if self.user_count == 0:
                self.restore.close()

    def _override(self) -> None:
        self.restore.enter_context(sdpa_kernel(ATTENTION_BACKENDS))
        if (dtype := torch.get_default_dtype()) != torch.float32:
            self.restore.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if (matmul := torch.backends.cuda.matmul).allow_fp16_accumulation:
            self.restore.callback(setattr, matmul, "allow_fp16_accumulation", True)
            matmul.allow_fp16_accumulation = False
        self._override_matmul_precision()

    def _override_matmul_precision(self) -> None:
        backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        precisions = [backend.fp32_precision for backend in backends]
        if set(precisions) <= {"none", "ieee"}:
            return
        # torch has an older interface to this setting too, whose getter raises if they disagree.
        legacy_precision = "highest"
        with suppress(RuntimeError):
            legacy_precision = torch.get_float32_matmul_precision()
        for backend, precision in zip(backends, precisions, strict=True):
            # A value that is inherited from `torch.backends` must be restored as inherited.
            backend.fp32_precision = "none"
            own_precision = "none" if backend.fp32_precision == precision else precision
            self.restore.callback(setattr, backend, "fp32_precision", own_precision)
        self.restore.callback(torch.set_float32_matmul_precision, legacy_precision)
        torch.set_float32_matmul_precision("highest")


_PROCESS_SETTINGS = _ProcessSettings()


@contextmanager
def use_default_settings() -> Iterator[None]:
    """Run with float32 tensors on the CPU by default, full-precision products, no autocast, and
    `ATTENTION_BACKENDS`. Also a decorator, for the library's entry points."""
    with _PROCESS_SETTINGS, ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def enable_gradients() -> Iterator[None]:
    """Undo the caller's `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield
