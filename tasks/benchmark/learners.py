"""Naming a learner in a spec: built in, a checkpoint, an MLflow model, or a user's factory."""

import inspect
import os
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, model_validator

from conformal.errors import InputError
from icl.metadata import SHIPPED, list_shipped_names, read_metadata
from icl.options import require_known
from tasks.benchmark.priors import list_unused_modules
from tasks.engine.code_digest import code_digest
from tasks.engine.plugins import get_plugin_digest, is_plugin, load_object
from tasks.engine.spec import Settings, create_optional_field
from tasks.engine.steps import StepFuture
from tasks.errors import UnavailableError
from tasks.files import content_digest
from tasks.tracking import registry
lazy from conformal.learners.inspection import get_capabilities, get_final_step

NAMED: dict[str, tuple[str, dict[str, Any]]] = {
    "ridge": ("sklearn.linear_model:Ridge", {}),
    "least-squares": ("sklearn.linear_model:LinearRegression", {}),
    "forest": ("sklearn.ensemble:RandomForestRegressor", {"random_state": 0}),
    "boosting": ("sklearn.ensemble:GradientBoostingRegressor", {"random_state": 0}),
    "mlp": ("icl.mlp:BatchedMLP", {}),
    "tabicl": ("icl.pretrained:TabICL", {}),
    "tabpfn": ("icl.pretrained:TabPFN", {}),
    "mapie": ("tasks.benchmark.peers:Mapie", {}),
    "crepes": ("tasks.benchmark.peers:Crepes", {}),
    "quantile-forest": ("tasks.benchmark.peers:QuantileForest", {}),
}
PRETRAINED = ("tabicl", "tabpfn")
ARCHITECTURES = ("gpt2", "set", "kernel", "stack", "table")
IN_CONTEXT_MODULES = ("icl.regressor", "icl.pretrained")


def compute_model_digest(entry: str, architecture: str, prior: str | None = None) -> list[str]:
    """Digest the code under `entry`, less the other architectures and the unused table priors."""
    used = (architecture, "kernel") if architecture == "stack" else (architecture,)
    skip = [f"icl.networks.{name}" for name in ARCHITECTURES if name not in used]
    skip += list_unused_modules(prior) + ["icl.training.table_sampler"] * (architecture != "table")
    plugin = [get_plugin_digest(architecture)] if is_plugin(architecture) else []
    return [code_digest([entry], skip), *plugin]


def is_interval_method(model: Any) -> bool:
    return hasattr(model, "predict_interval")


def is_in_context(model: Any) -> bool:
    """Whether fitting this learner is prompting."""
    bases = type(get_final_step(model)).__mro__
    return any(base.__module__.startswith(IN_CONTEXT_MODULES) for base in bases)


class LearnerSpec(Settings):
    use: str
    """One of `NAMED`, a shipped model, a checkpoint, an MLflow URI or `module:factory`."""
    options: dict[str, Any] = {}
    architecture: str = create_optional_field(
        "", "For a checkpoint of a plug-in architecture, its `module:Class`."
    )
    timeout: PositiveFloat | None = create_optional_field(
        None, "Seconds for one trial. By default only a user's plug-in has one, of an hour."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, values: Any) -> Any:
        return {"use": values} if isinstance(values, str) else values

    def checkpoint(self, other_names: Iterable[str] = ()) -> Path | None:
        """The directory of an in-context model; None for any other learner."""
        if self.use in NAMED or is_plugin(self.use):
            return None
        if self.use.startswith("models:/"):
            return registry.download_checkpoint(self.use)
        shipped = list_shipped_names()
        if self.use and self.use not in shipped and Path(self.use).is_dir():
            return Path(self.use)
        require_known(self.use, [*NAMED, *shipped, *other_names], "learner")
        return SHIPPED / self.use

    def build(self, device: str = "auto", seed: int = 0) -> Any:
        """A new regressor, `Learner` or interval method, with `seed` as its random_state.

        At seed 0 a regressor keeps its default, which the estimator seeds for each trial if unset.
        """
        directory = self.checkpoint()
        name, defaults = NAMED.get(self.use, (self.use, {}))
        if directory:
            name, defaults = "icl.regressor:InContextRegressor", {"model": str(directory)}
        if directory or self.use in ("mlp", *PRETRAINED):
            defaults = defaults | {"device": device}
        if self.architecture:
            load_object(self.architecture)
        factory = load_object(name) if is_plugin(self.use) else pkgutil.resolve_name(name)
        try:
            parameter = inspect.signature(factory).parameters.get("random_state")
            if parameter and (
                seed or is_interval_method(factory) or parameter.default is parameter.empty
            ):
                defaults = defaults | {"random_state": seed}
            learner = factory(**(defaults | self.options))
            if hasattr(learner, "_parameter_constraints"):
                learner._validate_params()  # scikit-learn itself would wait until `fit`.
            if self.use in PRETRAINED:
                learner.load_backend()
        except (Exception, SystemExit) as error:
            is_missing = isinstance(error, ImportError) or self.use in PRETRAINED
            kind = UnavailableError if is_missing else InputError
            raise kind(f"Cannot build the learner {self.use}: {error}") from error
        if not hasattr(learner, "fit") and not hasattr(learner, "fit_subsets"):
            raise InputError(f"{self.use} must return a regressor, not {type(learner).__name__}.")
        return learner

    def check(self, row_count: int, column_count: int, device: str = "auto") -> None:
        """Refuse bad options, a damaged checkpoint, or a table that is too large for it."""
        learner = self.build(device)
        if is_interval_method(learner):
            return
        max_rows = get_capabilities(learner).max_rows
        if hasattr(learner, "get_capabilities") and hasattr(learner, "check"):
            learner.check(row_count, column_count)
        if max_rows is not None and row_count > max_rows:
            raise InputError(
                f"Got {row_count:,} rows; {self.use} is fitted on at most {max_rows:,}. "
                "Use fewer rows."
            )

    def check_regressor(self, row_count: int, column_count: int, device: str) -> None:
        """As `check`, for a study that applies its own conformal methods."""
        self.check(row_count, column_count, device)
        if is_interval_method(self.build(device)):
            raise InputError(
                f"{self.use} makes its own intervals, and this flow needs a regressor."
            )

    def get_digests(self) -> dict[str, str]:
        """The checkpoint, and any file that an option names."""
        texts = [value for value in self.options.values() if isinstance(value, str)]
        paths = {text: Path(text) for text in texts if os.path.isfile(text)}  # noqa: PTH113
        paths |= {self.use: directory} if (directory := self.checkpoint()) else {}
        return {name: content_digest(path) for name, path in paths.items()}

    def fingerprint(self) -> Any:
        """What its predictions depend on: options, code and files, but not a directory's name."""
        digests = list(self.get_digests().values())
        if directory := self.checkpoint():
            # Garg et al.'s directories have no metadata.
            architecture = read_metadata(directory, {"architecture": "gpt2"})["architecture"]
            return [digests, self.options, compute_model_digest("icl.regressor", architecture)]
        name, defaults = NAMED.get(self.use, (self.use, {}))
        code = [get_plugin_digest(name)]
        if self.use in PRETRAINED:
            code.append(code_digest([f"icl.pretrained.{self.use}_backend"]))
        return [digests, name, defaults | self.options, code]


@dataclass(frozen=True)
class Trained:
    """A learner whose checkpoint is the result of an earlier step."""

    training: StepFuture
    architecture: str
    timeout: float | None = None

    def to_spec(self) -> LearnerSpec:
        plugin = self.architecture if is_plugin(self.architecture) else ""
        directory = str(self.training.directory / "checkpoint")
        return LearnerSpec(use=directory, architecture=plugin, timeout=self.timeout)

    def build(self, device: str = "auto", seed: int = 0) -> Any:
        return self.to_spec().build(device)

    def fingerprint(self) -> Any:
        return self.to_spec().fingerprint()
