"""Naming a prior in a spec: built in, or a user's `module:factory`."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from tasks.engine.code_digest import code_digest
from tasks.engine.plugins import get_plugin_digest, is_plugin, load_object
lazy from icl.priors import make_prior, summarize_prior
lazy from icl.priors.functions import FunctionClass

TABLE_PRIOR_MODULES = {
    "tables": "icl.priors.tables",
    "linear-tables": "icl.priors.linear_tables",
    "causal-tables": "icl.priors.causal",
}


def list_unused_modules(prior: str | None) -> list[str]:
    """The table priors other than `prior`, whose code is no part of its results."""
    return [module for name, module in TABLE_PRIOR_MODULES.items() if name != prior]


def is_prior_factory(factory: Any) -> bool:
    """Whether a data set's factory makes a prior, which needs `dim`, and not a table."""
    if not callable(factory):
        return False
    dim = inspect.signature(factory).parameters.get("dim")
    return hasattr(factory, "sample") or (dim is not None and dim.default is dim.empty)


@dataclass(frozen=True)
class PriorSpec:
    name: str
    dim: int
    options: dict[str, Any] = field(default_factory=dict)

    def build(self) -> Any:
        if is_plugin(self.name):
            load_object(self.name)
        return make_prior(self.name, self.dim, **self.options)

    def has_instances(self) -> bool:
        """Whether it is a function class with standard normal rows and Gaussian noise."""
        return type(self.build()).sample is FunctionClass.sample

    def fingerprint(self) -> Any:
        if is_plugin(self.name):
            # The sample also reflects any file that the prior reads.
            code = [get_plugin_digest(self.name), summarize_prior(self.build())]
        else:
            code = [code_digest(["icl.priors"], list_unused_modules(self.name))]
        return [self.name, self.dim, self.options, code]
