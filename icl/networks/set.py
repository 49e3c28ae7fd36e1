"""A transformer over a set: one token for each row, no positions, so row order cannot matter.

Softmax layers need many steps and layers to learn even least squares, so the first layer is
least-squares attention, which solves it outright over features of x that are learned. Each head of
that layer makes a prediction. The softmax layers see how well each predicts the context, and so
mix and correct them at the query.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icl.networks.block import Block, require_whole_heads
from icl.networks.least_squares import LeastSquaresAttention, rows_without
from icl.networks.prompting import Cache, PromptedNetwork
from icl.options import require_sizes


@dataclass(frozen=True)
class SetConfig:
    dim: int
    width: int = 48
    layers: int = 2
    heads: int = 2
    solvers: int = 4
    """Heads of the least-squares layer."""
    features: int = 6
    """Learned features for each column and solver."""
    max_context: int = 128
    standardize: bool = False
    """Centre and scale x and y by each context's own moments, so that units do not matter."""

    def __post_init__(self) -> None:
        sizes = ("dim", "width", "layers", "heads", "solvers", "features", "max_context")
        require_sizes(self, *sizes)
        require_whole_heads(self.width, self.heads)


class SetNetwork(PromptedNetwork):
    """Context rows attend to each other; queries attend to the context only."""

    Config = SetConfig
    recipe: ClassVar[Mapping[str, Any]] = {"steps": 1500, "bfloat16": False}
    group_rows = 5000
    gpu_pass_factor = 16

    def __init__(self, config: SetConfig) -> None:
        super().__init__(config)
        width, solvers = config.width, config.solvers
        self.solver = LeastSquaresAttention(solvers, config.features)
        self.read_context = nn.Linear(solvers * (config.features + 4), width)
        self.read_query = nn.Linear(solvers * (config.features + 3), width)
        self.layers = nn.ModuleList(
            nn.ModuleList(
                [
                    nn.LayerNorm(width),
                    nn.Linear(width, 3 * width),
                    nn.Linear(width, width),
                    nn.LayerNorm(width),
                    nn.Linear(width, 2 * width),
                    nn.Linear(2 * width, width),
                ]
            )
            for _ in range(config.layers)
        )
        self.norm = nn.LayerNorm(width)
        self.read_out = nn.Linear(width, solvers + 1)
        for parameter in self.read_out.parameters():
            nn.init.zeros_(parameter)

    def blocks(self) -> list[Block]:
        return [Block(self.config.heads, *layer.children()) for layer in self.layers]

    def hidden_matrices(self) -> list[nn.Parameter]:
        return [matrix for block in self.blocks() for matrix in block.matrices()]

    def encode(self, x: Tensor, y: Tensor, reference: Cache | None = None) -> Cache:
        labels = self._standard(y, y)
        dropped = None if self.config.standardize else _dropped_row(x, reference)
        if reference is None or dropped is None:
            features = self.solver.features(self._standard(x, x))
            solution, mean, variance = self.solver.fit(features, labels)
            summary = features.mean(-2)
        else:
            solution, mean, variance = self.solver.fit_without(reference.extra, dropped, labels)
            summary = solution.features[0].mean(-2)[:, rows_without(dropped, x.shape[1])]
            summary = summary.transpose(0, 1)
        errors = (labels[:, None] - mean) * variance.rsqrt()
        signals = (errors, errors.square().log1p(), variance.log(), mean / 4)
        tokens, tensors = self.read_context(_describe(summary, *signals)), []
        for layer, block in enumerate(self.blocks()):
            q, k, v = block.project(tokens)
            tensors += [k, v]
            if layer + 1 < self.config.layers:
                tokens = block.finish(tokens, F.scaled_dot_product_attention(q, k, v))
        return Cache(x, y, tensors, solution)

    def decode_queries(self, cache: Cache, queries: Tensor) -> Tensor:
        features = self.solver.features(self._standard(queries, cache.x))
        mean, variance = self.solver.predict(cache.extra, features)
        dissent = (mean - mean.mean(1, keepdim=True)) * variance.rsqrt()
        summary = features.mean(-2).expand(len(mean), -1, -1, -1)
        tokens = self.read_query(_describe(summary, dissent, variance.log(), mean / 4))
        kv = cache.tensors
        for block, keys, values in zip(self.blocks(), kv[::2], kv[1::2], strict=True):
            q = block.project(tokens)[0]
            tokens = block.finish(tokens, F.scaled_dot_product_attention(q, keys, values))
        out = self.read_out(self.norm(tokens)).mT.double()
        # The correction is in units of each solver's uncertainty.
        result = ((4 * out[:, 1:]).softmax(1) * (mean + out[:, :1] * variance.sqrt())).sum(1)
        if not self.config.standardize:
            return result  # type: ignore[no-any-return]
        centre, spread = _moments(cache.y)
        return centre + spread * result  # type: ignore[no-any-return]

    def _standard(self, values: Tensor, context: Tensor) -> Tensor:
        if not self.config.standardize:
            return values.double()
        centre, spread = _moments(context)
        return (values - centre) / spread.where(spread > 0, math.inf)


def _moments(context: Tensor) -> tuple[Tensor, Tensor]:
    spread, centre = torch.std_mean(context.double(), dim=1, correction=0, keepdim=True)
    return centre, spread


def _dropped_row(x: Tensor, reference: Cache | None) -> Tensor | None:
    """[G]: the one row of the reference that each context lacks, if that is all that differs."""
    if reference is None or reference.x.shape[1] != x.shape[1] + 1:
        return None
    dropped = (x == reference.x[:, :-1]).all(-1).cumprod(1).sum(1)
    return dropped if reference.x[0, rows_without(dropped, x.shape[1])].equal(x) else None


def _describe(summary: Tensor, *signals: Tensor) -> Tensor:
    """Row features [G, S, N, F] and signals [G, S, N] -> one bounded vector for each row."""
    parts = torch.cat([summary.float(), torch.stack(signals, dim=-1).float()], dim=-1)
    return (parts * (1 + parts.square() / 16).rsqrt()).transpose(1, 2).flatten(2)
