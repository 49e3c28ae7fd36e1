"""Everything that determines a trained network."""

import ast
import hashlib
import inspect
import json
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any, NamedTuple

import safetensors.torch
import torch

from conformal.errors import InputError
from conformal.validation import check_integer
from icl import checkpoint
from icl.networks import Network, network_class
from icl.options import build, require_known
from icl.priors import Prior, make_prior, summarize_prior
from icl.training.recipe import PAPER, TrainingConfig

RECIPES = {"default": {}, "paper": PAPER}


class Resolved(NamedTuple):
    network: type[Network]
    config: Any
    prior: Prior
    recipe: TrainingConfig


@dataclass(frozen=True)
class Job:
    """The three dictionaries override defaults. `recipe={"name": "paper"}` is the paper's."""

    architecture: str = "set"
    prior: str = "linear"
    dim: int = 1
    seed: int = 0
    network: dict[str, Any] = field(default_factory=dict)
    prior_options: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    initial_model: str = ""
    """A shipped name or checkpoint directory whose weights start the run; by default random."""

    def resolve(self) -> Resolved:
        """Fill in the defaults, and refuse whatever cannot be trained."""
        check_integer("seed", self.seed, minimum=0)
        overrides = dict(self.recipe)
        name = overrides.pop("name", "default")
        require_known(name, RECIPES, "recipe")
        prior = make_prior(self.prior, self.dim, **self.prior_options)
        network = network_class(self.architecture)
        recipe = build(TrainingConfig, {**network.recipe, **RECIPES[name], **overrides}, "recipe")
        config = network.configure({**self.network, "dim": self.dim})
        if self.initial_model:
            self._check_initial_model(config)
        return Resolved(network, config, prior, recipe)

    def create_network(self) -> Network:
        """The network at step 0, on the CPU."""
        parts = self.resolve()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            network = parts.network(parts.config)
        if self.initial_model:
            network.load_state_dict(self._load_initial_model()[0].state_dict())
        return network

    def _load_initial_model(self) -> tuple[Network, dict[str, Any]]:
        return checkpoint.load(checkpoint.locate(self.initial_model))

    def _check_initial_model(self, config: Any) -> None:
        initial, metadata = self._load_initial_model()
        if initial.config != config:
            raise InputError(
                f"initial_model {self.initial_model!r} is a {metadata['architecture']} network "
                f"with {vars(initial.config)}. Set architecture, dim and network to those values."
            )

    def identity(self) -> dict[str, Any]:
        """All that determines the weights, defaults included, as a checkpoint records it."""
        parts = self.resolve()
        options = {"dim": self.dim, **self.prior_options}
        options = vars(parts.prior) if is_dataclass(parts.prior) else options
        settings = {
            "architecture": self.architecture,
            "network": vars(parts.config),
            "prior": {"name": self.prior, **options},
            "recipe": vars(parts.recipe),
            "seed": self.seed,
            "initial_weights": self._digest_initial_weights() if self.initial_model else None,
        }
        return dict(json.loads(json.dumps(settings, default=repr)))

    def describe_code(self) -> dict[str, Any]:
        """What shows that the prior, or a plug-in architecture, has been edited since training."""
        parts = self.resolve()
        source = ""
        with suppress(OSError, TypeError):  # A class from an interactive session has no source.
            source = ast.dump(ast.parse(inspect.getsource(inspect.getmodule(parts.network))))  # type: ignore[arg-type]
        digest = hashlib.sha256(source.encode()).hexdigest() if ":" in self.architecture else None
        return {"prior_sample": summarize_prior(parts.prior), "architecture_source": digest}

    def _digest_initial_weights(self) -> str:
        weights = safetensors.torch.save(self._load_initial_model()[0].state_dict())
        return hashlib.sha256(weights).hexdigest()

    def command(self) -> str:
        """The shell command that trains this job."""
        words = ["icj", "train"]
        for name, value in asdict(self).items():
            settings = value.items() if isinstance(value, dict) else [("", value)]
            for key, setting in settings if value != "" else ():
                text = setting if isinstance(setting, str) else json.dumps(setting)
                words += ["--set", f"{name}.{key}".rstrip(".") + f"={text}"]
        return shlex.join(words)


def read_identity(metadata: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's `Job.identity`. A recipe setting that it predates has its default."""
    identity = {key: metadata.get(key) for key in checkpoint.IDENTITY}
    return identity | {"recipe": vars(TrainingConfig()) | metadata.get("recipe", {})}
