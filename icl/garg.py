"""Run directories of Garg et al. (2022): `config.yaml` and `state.pt`."""

import pickle
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

UNUSED = (".attn.bias", ".attn.masked_bias")
"""Causal masks that older versions of transformers stored among the weights."""


def read_run(directory: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The run as a `gpt2` checkpoint's metadata and weights.

    Only tensors and plain values are read; a file that asks for any other object is refused.
    """
    try:
        config = yaml.safe_load((directory / "config.yaml").read_bytes())
        state = torch.load(directory / "state.pt", map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError("state.pt holds something other than tensors and plain values") from error
    except yaml.YAMLError as error:
        raise ValueError(f"config.yaml is not plain YAML: {error}") from error
    model = config["model"]
    # Training may end on shorter prompts than the model has positions for.
    points = config.get("training", {}).get("curriculum", {}).get("points", {})
    point_count = min(model["n_positions"], points.get("end", model["n_positions"]))
    network = {
        "dim": model["n_dims"],
        "width": model["n_embd"],
        "layers": model["n_layer"],
        "heads": model["n_head"],
        "max_context": point_count - 1,
    }
    weights = {k: v for k, v in state["model_state_dict"].items() if not k.endswith(UNUSED)}
    weights["_backbone.wpe.weight"] = weights["_backbone.wpe.weight"][: 2 * point_count]
    weights["_backbone.wte.weight"] = torch.zeros(1, network["width"])  # No token is a word.
    return {"architecture": "gpt2", "network": network}, weights
