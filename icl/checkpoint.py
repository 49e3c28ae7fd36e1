"""Checkpoint directories: safetensors weights and JSON metadata. Nothing is unpickled."""

import hashlib
import json
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from conformal.errors import InputError
from icl.metadata import METADATA, SHIPPED, list_shipped_names, read_metadata
from icl.networks import Network, network_class
from icl.options import require_known
from icl.torch_settings import use_default_settings

FORMAT = 1
WEIGHTS = "model.safetensors"
IDENTITY = ("architecture", "network", "prior", "recipe", "seed", "initial_weights")
"""The metadata that determines the weights."""
TRAINER_VERSION = 2
"""Recorded as `trainer`; checkpoints without that field are from version 1."""
CUDNN_ATTENTION_GPUS = re.compile(r"\bG?[HB](20|\d00)\b")
"""Hopper and Blackwell, on which torch prefers cuDNN's attention in bfloat16."""
FAULTY_GRADIENTS = (
    "holds a gpt2 model that icj 0.1.0 trained on a GPU with wrong attention gradients, so its "
    "intervals are valid but wide. Train it again into an empty directory."
)


class UntrustedArchitectureError(InputError):
    """A checkpoint names a module that the caller has not imported."""


def locate(model: str | os.PathLike[str]) -> Path:
    """The directory of a shipped name or a path. A shipped name wins; `./name` is the path."""
    names = list_shipped_names()
    if model not in names and Path(model).is_dir():
        return Path(model)
    require_known(str(model), names, "checkpoint directory or shipped model")
    return SHIPPED / model


def save(network: Network, metadata: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Write the weights, then the metadata, whose presence marks the checkpoint as whole."""
    weights = {name: compact_tensor(tensor) for name, tensor in network.state_dict().items()}
    digest = write_tensors(weights, directory / WEIGHTS)
    metadata = {"format": FORMAT, **metadata, "sha256": digest}
    _write(json.dumps(metadata, indent=1).encode() + b"\n", directory / METADATA)
    return metadata


@use_default_settings()
def load(directory: Path) -> tuple[Network, dict[str, Any]]:
    """The network, on the CPU and ready to predict, and its metadata."""
    try:
        if not (directory / METADATA).exists() and (directory / "state.pt").exists():
            from icl.garg import read_run

            metadata, weights = read_run(directory)
        else:
            metadata, weights = _read(directory)
        module, is_plugin, _ = metadata["architecture"].partition(":")
        if is_plugin and module not in sys.modules:
            raise UntrustedArchitectureError(
                f"The checkpoint in {directory} has the plug-in architecture "
                f"{metadata['architecture']!r}, and a checkpoint cannot import code. Import that "
                "module first, or in a spec set `architecture` to that name beside `use`."
            )
        kind = network_class(metadata["architecture"])
        with torch.random.fork_rng(devices=[]):
            network = kind(kind.configure(metadata["network"]))
        network.load_state_dict(weights)
    except UntrustedArchitectureError:
        raise
    except (OSError, ValueError, AttributeError, LookupError, TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(
            f"The checkpoint in {directory} is damaged or unreadable: {cause}. "
            "Restore it from a copy, or train it again into an empty directory."
        ) from error
    if has_faulty_gradients(metadata):
        warnings.warn(f"{directory} {FAULTY_GRADIENTS}", stacklevel=3)
    return network.freeze(), metadata


def has_faulty_gradients(metadata: dict[str, Any]) -> bool:
    """Whether version 1 of the trainer ran GPT-2's backward pass through cuDNN's attention.

    It recorded the device only at the end, so a run in progress counts as faulty.
    """
    return bool(
        "trainer" not in metadata
        and metadata["architecture"] == "gpt2"
        and metadata.get("recipe", {}).get("bfloat16")
        and ("device" not in metadata or CUDNN_ATTENTION_GPUS.search(metadata["device"]))
    )


def write_tensors(
    tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> str:
    """Replace `path` in one step, and return the file's SHA-256."""
    data = safetensors.torch.save({k: v.cpu().contiguous() for k, v in tensors.items()}, metadata)
    _write(data, path)
    return hashlib.sha256(data).hexdigest()


def _read(directory: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    metadata = read_metadata(directory)
    if metadata["format"] != FORMAT:
        raise ValueError(f"it has format {metadata['format']}, and this icj reads {FORMAT}")
    data = (directory / WEIGHTS).read_bytes()
    if hashlib.sha256(data).hexdigest() != metadata["sha256"]:
        raise ValueError(f"{WEIGHTS} does not match its checksum")
    return metadata, safetensors.torch.load(data)


def compact_tensor(tensor: Tensor) -> Tensor:
    """In float16 where that loses nothing."""
    half = tensor.half()
    return half if tensor.dtype == torch.float32 and half.float().equal(tensor) else tensor


def _write(data: bytes, path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(data)
    partial.replace(path)
