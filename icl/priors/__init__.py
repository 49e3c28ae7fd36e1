"""The distributions over data sets that networks are trained on."""

import dataclasses
from typing import Any

import torch

from conformal.errors import InputError
from icl.options import build, look_up
from icl.priors.base import Batch, Prior

FUNCTION_CLASSES = ("linear", "quadratic", "cubic", "relu", "sinusoid")
PRIORS = {
    **{name: f"icl.priors.functions:{name.capitalize()}" for name in FUNCTION_CLASSES},
    "linear-tables": "icl.priors.linear_tables:LinearTables",
    "tables": "icl.priors.tables:Tables",
    "causal-tables": "icl.priors.causal:CausalTables",
}

__all__ = ["FUNCTION_CLASSES", "PRIORS", "Batch", "Prior", "make_prior", "summarize_prior"]


def make_prior(name: str, dim: int, **options: Any) -> Any:
    """The prior of this name, or from this `module:factory`, over `dim` columns."""
    factory = look_up(name, PRIORS, "prior")
    if isinstance(factory, type) and dataclasses.is_dataclass(factory):
        prior: Any = build(factory, {"dim": dim, **options}, f"{name} prior")
    else:
        try:
            prior = factory(dim=dim, **options)
        except TypeError as error:
            raise InputError(f"Cannot build the prior {name}: {error}") from error
    if not hasattr(prior, "sample"):
        raise InputError(f"The prior {name} needs a method sample(batch, rows, generator).")
    return prior


def summarize_prior(prior: Prior) -> list[float]:
    """Statistics of a fixed sample. They change with the prior's code, helpers and files."""
    x, y, _ = prior.sample(4, 16, torch.Generator().manual_seed(0))
    return [values.double().nan_to_num().abs().log1p().mean().item() for values in (x, *y)]
