import numpy as np
import pytest
import torch

from icl.networks import fused, network_class
from icl.networks.prompting import PromptedNetwork

TINY = {
    "gpt2": {"width": 32, "layers": 3, "max_context": 30},
    "set": {"width": 16},
    "table": {"cell_width": 16, "row_width": 24, "stages": 2},
}


@pytest.fixture(scope="session")
def random_network():
    """Build a small network whose every weight matters, as after training."""

    def build(architecture, dim=3, **settings):
        kind = network_class(architecture)
        torch.manual_seed(0)
        network = kind(kind.configure({"dim": dim, **TINY[architecture], **settings}))
        for parameter in network.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        return network.freeze()

    return build


@pytest.fixture
def use_batches(monkeypatch):
    """Take the GPU's path on the CPU, with constants that small tables exercise."""
    monkeypatch.setattr(PromptedNetwork, "uses_batches", True)
    monkeypatch.setattr(fused, "PREFIX_STEP", 3)
    monkeypatch.setattr(fused, "CHUNK_QUERIES", 5)
    monkeypatch.setattr(fused, "MIN_SHARING_PROMPTS", 1)


@pytest.fixture
def rows():
    """Training rows, their labels and queries."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(23, 3))
    return X, np.sin(X).sum(axis=1) + 0.1 * rng.normal(size=23), rng.normal(size=(7, 3))
