"""A checkpoint in memory, which a saved or pickled model carries instead of a path."""

import json
from typing import Any, Self

import safetensors.torch
import torch

from icl.checkpoint import compact_tensor
from icl.devices import pick_device
from icl.networks import ARCHITECTURES, Network, network_class
from icl.options import require_known
from icl.torch_settings import use_default_settings


class Weights:
    """A frozen network on its device, and the options that put it there."""

    def __init__(
        self, network: Network, metadata: dict[str, Any], device: str, precision: str
    ) -> None:
        torch_device, self.architecture = pick_device(device), metadata["architecture"]
        require_known(precision, network.precisions, f"{self.architecture} precision")
        network.precision = precision if torch_device.type == "cuda" else "float32"
        self.network = network.to(torch_device) if network.runs_on_gpu else network
        self.settings, self.device, self.precision = metadata["network"], device, precision

    @property
    def required_packages(self) -> tuple[str, ...]:
        return "safetensors", "torch", *("transformers",) * (self.architecture == "gpt2")

    def with_options(self, device: str, precision: str) -> "Weights":
        if (device, precision) == (self.device, self.precision):
            return self
        weights = object.__new__(Weights)
        weights.__setstate__(self.__getstate__() | {"device": device, "precision": precision})
        return weights

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        tensors = {
            name: compact_tensor(tensor.cpu()).contiguous()
            for name, tensor in self.network.state_dict().items()
        }
        return {
            "architecture": self.architecture,
            # A class in a saved model is imported only if it is trusted.
            "class": None if self.architecture in ARCHITECTURES else type(self.network),
            "network": json.dumps(self.settings),
            "tensors": safetensors.torch.save(tensors),
            "device": self.device,
            "precision": self.precision,
        }

    @use_default_settings()
    def __setstate__(self, state: dict[str, Any]) -> None:
        if (kind := state["class"]) is None:
            require_known(state["architecture"], list(ARCHITECTURES), "architecture")
            kind = network_class(state["architecture"])
        metadata = {"architecture": state["architecture"], "network": json.loads(state["network"])}
        with torch.random.fork_rng(devices=[]):
            network = kind(kind.configure(metadata["network"]))
        network.load_state_dict(safetensors.torch.load(state["tensors"]))
        Weights.__init__(self, network.freeze(), metadata, state["device"], state["precision"])
