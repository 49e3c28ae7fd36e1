"""The Bayes predictor of each function class: the floor that no learner beats on average."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from conformal.arrays import Floats, Table
from conformal.errors import InputError
from conformal.learner import Capabilities, Ensemble
from conformal.plans import Plan
from icl.networks.prompting import Cache, PromptedNetwork
from icl.priors.functions import FunctionClass, Linear, Relu, Sinusoid
from icl.torch_settings import use_default_settings


@dataclass(frozen=True)
class BayesPredictor:
    """A learner that knows the prior.

    Exact for the three power classes. For `relu` it is the arc-cosine Gaussian process, which the
    class approaches as its hidden units grow; for `sinusoid` a mixture over a grid of frequencies
    and amplitudes, with Gaussian weights on the sine and the cosine.
    """

    prior: FunctionClass

    def __post_init__(self) -> None:
        if not is_known(self.prior):
            raise InputError(f"No Bayes predictor is known for {self.prior}. Leave it out.")

    def get_capabilities(self) -> Capabilities:
        return Capabilities()

    @use_default_settings()
    def fit_subsets(self, X: Table, y: Floats, plan: Plan, *, seed: int) -> Ensemble:
        kind = _ArcCosine if isinstance(self.prior, Relu) else _LinearMixture
        return kind(self.prior, len(y)).fit_subsets(
            np.asarray(X, float), y, plan.draw(len(y), seed)
        )


def is_known(prior: FunctionClass) -> bool:
    solved = isinstance(prior, Linear | Relu) or (isinstance(prior, Sinusoid) and prior.dim == 1)
    return solved and prior.noise > 0


class _Oracle(PromptedNetwork):
    def __init__(self, prior: FunctionClass, n_rows: int) -> None:
        super().__init__(SimpleNamespace(dim=prior.dim, max_context=n_rows))
        self.prior = prior

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")


class _ArcCosine(_Oracle):
    def kernel(self, a: Tensor, b: Tensor) -> Tensor:
        norms = a.norm(dim=-1)[..., None] * b.norm(dim=-1)[:, None]
        cosine = (a @ b.mT / norms.clamp(min=1e-300)).clamp(-1, 1)
        shape = (1 - cosine.square()).sqrt() + (math.pi - cosine.acos()) * cosine
        return self.prior.gain**2 / math.pi * norms * shape  # type: ignore[no-any-return]

    def encode(self, x: Tensor, y: Tensor, reference: Cache | None = None) -> Cache:
        gram = self.kernel(x, x) + self.prior.noise**2 * torch.eye(x.shape[1], dtype=x.dtype)
        return Cache(x, y, [torch.cholesky_solve(y[..., None], torch.linalg.cholesky(gram))])

    def decode_queries(self, cache: Cache, queries: Tensor) -> Tensor:
        return (self.kernel(queries, cache.x) @ cache.tensors[0]).squeeze(-1)


class _LinearMixture(_Oracle):
    """Components C, each a linear model with standard normal weights on F features."""

    def components(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The features [G, C, N, F] and each component's log prior [C]."""
        prior = self.prior
        if isinstance(prior, Linear):
            return prior.gain * x[:, None] ** prior.power, x.new_zeros(1)
        assert isinstance(prior, Sinusoid)
        z = (torch.arange(128, dtype=x.dtype, device=x.device) + 0.5) * 3.6 / 128
        angle = prior.spread * z[:, None] * x.mT
        # The phase is standard normal, so its cosine has this mean square.
        share = (1 + math.exp(-2)) / 2
        waves = torch.stack([share**0.5 * angle.sin(), (1 - share) ** 0.5 * angle.cos()], dim=-1)
        # The middles of the lower and upper halves of the amplitude's size.
        sizes = [prior.spread * size * waves for size in (0.32, 1.15)]
        return torch.cat(sizes, dim=1), (-z.square() / 2).repeat(2)

    def encode(self, x: Tensor, y: Tensor, reference: Cache | None = None) -> Cache:
        features, log_prior = self.components(x)
        variance = self.prior.noise**2
        precision = features.mT @ features / variance + torch.eye(features.shape[-1])
        moment = features.mT @ y[:, None, :, None] / variance
        factor = torch.linalg.cholesky(precision)
        weights = torch.cholesky_solve(moment, factor)
        evidence = (moment * weights).sum((2, 3)) / 2 - factor.diagonal(0, 2, 3).log().sum(-1)
        return Cache(x, y, [(log_prior + evidence).softmax(1)[..., None, None] * weights])

    def decode_queries(self, cache: Cache, queries: Tensor) -> Tensor:
        return (self.components(queries)[0] @ cache.tensors[0]).sum((1, 3))
