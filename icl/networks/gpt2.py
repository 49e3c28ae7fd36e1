"""The ICJ+ paper's network: GPT-2 over the tokens x1, y1, x2, y2, ..., x."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from conformal.arrays import Floats
from conformal.errors import InputError
from conformal.learner import Ensemble, Prediction
from conformal.subsets import Subsets
from icl.devices import copy_to_device
from icl.networks import fused
from icl.networks.base import Objective
from icl.networks.batching import BatchedEnsemble, Prompts, run_passes
from icl.networks.block import Block, attend_causally, require_whole_heads
from icl.networks.folded import FoldedBlock, centred
from icl.networks.kv_cache import KVCache
from icl.networks.prompting import Cache, PromptedEnsemble, PromptedNetwork
from icl.options import require_known, require_sizes
from icl.priors import Batch

SIZES = {
    "small": {"width": 128, "layers": 6, "heads": 4},
    "standard": {"width": 256, "layers": 12, "heads": 8},
}
PASS_ACTIVATIONS = 2**25
"""Rows times width in one batched pass, which then needs about 2 GB in float32."""
MAX_FLOAT16_VALUE = 1000.0


@dataclass(frozen=True)
class GPT2Config:
    dim: int
    width: int = 128
    layers: int = 6
    heads: int = 4
    max_context: int = 101
    """The paper's 100 rows, and the one that full conformal adds."""
    paired_start: bool = True
    """Given four heads, start with each y already joined to its x; otherwise as GPT-2 does."""

    def __post_init__(self) -> None:
        require_sizes(self, "dim", "width", "layers", "heads", "max_context")
        require_whole_heads(self.width, self.heads)


class GPT2Network(PromptedNetwork):
    """A `transformers.GPT2Model` between two linear layers, named as in Garg et al. (2022).

    `forward` is transformers' own pass. Training runs the same weights through `Block`, which
    never waits for the host, and prompting through `FoldedBlock`, which reuses keys and values.
    """

    Config = GPT2Config
    recipe: ClassVar[Mapping[str, Any]] = {
        "steps": 3000,
        "queries": 1,
        "contexts": "growing",
        "half_storage": True,
    }
    graphable = True
    precisions = ("float32", "float16")

    def __init__(self, config: GPT2Config) -> None:
        import transformers  # Slow to load, and `create_probe` does not need it.

        super().__init__(config)
        self._read_in = nn.Linear(config.dim, config.width)
        self._backbone = transformers.GPT2Model(
            transformers.GPT2Config(
                n_positions=2 * (config.max_context + 1),
                n_embd=config.width,
                n_layer=config.layers,
                n_head=config.heads,
                activation_function="gelu_pytorch_tanh",  # GPT-2's gelu_new, in one kernel
                vocab_size=1,
                bos_token_id=0,
                eos_token_id=0,
                resid_pdrop=0.0,
                embd_pdrop=0.0,
                attn_pdrop=0.0,
                use_cache=False,
            )
        )
        self._backbone.wte.requires_grad_(False)
        self._read_out = nn.Linear(config.width, 1)
        if config.paired_start and config.heads >= 4:
            self._pair_tokens()

    @classmethod
    def create_probe(cls, config: Any) -> Self:
        network = cls.__new__(cls)
        PromptedNetwork.__init__(network, config)
        return network

    @classmethod
    def configure(cls, settings: Mapping[str, Any]) -> Any:
        settings = dict(settings)
        size = settings.pop("size", "small")
        require_known(size, SIZES, "GPT-2 size")
        return super().configure(SIZES[size] | settings)

    @torch.no_grad()
    def _pair_tokens(self) -> None:
        """Start as a network in which tokens already attend to rows with a similar x.

        From a random start, training stalls for long: nothing can be learned until the network
        knows which y belongs to which x. Here four slices of each token hold a random code for
        its row, its value, a copy of its row's x, and its kind. The first head makes the copy,
        by matching codes, and the later layers compare copies.
        """
        width, size = self.config.width, self.config.width // self.config.heads
        code, value, copy, kind = (slice(i * size, (i + 1) * size) for i in range(4))

        def directions(count: int) -> Tensor:
            return F.layer_norm(torch.randn(count, size), [size])

        rows = self._backbone.wpe.weight.zero_().view(-1, 2, width)
        rows[..., code] = directions(len(rows))[:, None] * torch.tensor([[1.0], [0.6]])
        rows[..., kind] = directions(2)
        self._read_in.bias.zero_()
        self._read_in.weight.zero_()[value] = (
            0.7 * self.config.dim**-0.25 * directions(self.config.dim).T
        )
        first, *later = self.blocks()
        queries, keys, values = first.qkv.weight.split(width, dim=1)
        queries[code, :size] += 1.5 * torch.eye(size)
        keys[code, :size] += 1.5 * torch.eye(size)
        values[value, :size] += torch.eye(size)
        first.merge.weight[:size, copy] += 0.6 * torch.eye(size)
        for block in later:
            block.qkv.weight[copy, : 2 * width] += 0.07 * torch.randn(size, width).repeat(1, 2)
        for block in self.blocks():
            block.up.weight.mul_(3)  # GELU is nearly linear at GPT-2's usual scale.

    def blocks(self) -> list[Block]:
        heads = self.config.heads
        return [
            Block(heads, h.ln_1, h.attn.c_attn, h.attn.c_proj, h.ln_2, h.mlp.c_fc, h.mlp.c_proj)
            for h in self._backbone.h
        ]

    def hidden_matrices(self) -> list[nn.Parameter]:
        return [matrix for block in self.blocks() for matrix in block.matrices()]

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """x [B, N, P], y [B, N] -> [B, N]: each row's prediction from the rows before it."""
        tokens = self._read_in(interleave(x, y).float())
        hidden = self._backbone(inputs_embeds=tokens).last_hidden_state
        return self._read_out(hidden[:, ::2]).squeeze(-1)  # type: ignore[no-any-return]

    def loss(self, batch: Batch, context: int, objective: Objective) -> Tensor:
        tokens = self._embed(interleave(batch.x, batch.y)[:, : 2 * context + 1], 0)
        *blocks, last = self.blocks()
        for block in blocks:
            tokens = block.finish(tokens, attend_causally(*block.project(tokens)))
        # Only x tokens are read. Slicing in token-major order gives this attention's output the
        # same gradient layout as the other layers', which cuDNN's cached backward plan assumes.
        attended = attend_causally(*last.project(tokens)).transpose(1, 2)[:, ::2].transpose(1, 2)
        tokens = last.finish(tokens[:, ::2], attended)
        return objective(self._read(tokens), Batch(*(part[:, : context + 1] for part in batch)))

    def get_pass_rows(self, column_count: int) -> int:
        return PASS_ACTIVATIONS // self.config.width if self.uses_batches else self.group_rows

    def get_pass_size(self, context_size: int, query_count: int, column_count: int) -> int:
        # Each chunk of queries gets its own copy of the context's keys and values.
        copy_count = math.ceil(query_count / fused.CHUNK_QUERIES)
        return super().get_pass_size(copy_count * context_size, query_count, column_count)

    def check_values(self, *arrays: Floats) -> None:
        if self.precision == "float16":
            largest = max(np.abs(array).max(initial=0) for array in arrays)
            if largest > MAX_FLOAT16_VALUE:
                raise InputError(
                    f"precision='float16' takes values up to {MAX_FLOAT16_VALUE:g}; got "
                    f"{largest:g}. Scale the columns and the target, or use precision='float32'."
                )

    def fit_subsets(self, X: Floats, y: Floats, subsets: Subsets) -> Ensemble:
        return (BatchedEnsemble if self.uses_batches else PromptedEnsemble)(self, X, y, subsets)

    def predict(self, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
        if not self.uses_batches:
            return super().predict(x, y, queries)
        rows, labels = torch.cat([x, queries], dim=1), F.pad(y, (0, queries.shape[1]))
        contexts, indices = np.split(np.arange(labels.numel()).reshape(len(y), -1), [y.shape[1]], 1)
        return run_passes(self, Prompts(rows.flatten(0, 1), labels.flatten(), contexts, indices))

    def fitted_values(self, X: Floats, labels: Floats) -> Prediction:
        if not self.uses_batches:
            return super().fitted_values(X, labels)
        self.check_values(X, labels)
        x, y = self.rows(X).expand(len(labels), -1, -1), copy_to_device(labels, self.device)
        return Prediction(self.predict(x, y, x).double().cpu().numpy())

    @torch.no_grad()
    def predict_prompts(self, prompts: Prompts) -> Tensor:
        layout, dtype = fused.create_layout(prompts), getattr(torch, self.precision)
        rows, is_label = layout.values // 2, (layout.values % 2 == 1)[:, None]
        labels = F.pad(prompts.y.float()[rows, None], (0, self.config.dim - 1))
        values = torch.where(is_label, labels, prompts.x[rows].float())
        # Centring the weights centres every token.
        tokens = centred(self._backbone.wpe.weight + self._read_in.bias)[layout.positions]
        tokens = tokens.addmm_(values, centred(self._read_in.weight.T)).to(dtype)
        tokens = fused.run_blocks(self._folded(dtype, pack=False), tokens, layout)
        return self._read(tokens.float())[layout.inverse_order, : prompts.queries.shape[1]]

    def encode(self, x: Tensor, y: Tensor, reference: Cache | None = None) -> Cache:
        return self._encode(x, y, x[:, :0], reference)[0]

    def encode_with_query(
        self, x: Tensor, y: Tensor, query: Tensor, reference: Cache
    ) -> tuple[Cache, Tensor]:
        return self._encode(x, y, query, reference)

    @torch.no_grad()
    def _encode(
        self, x: Tensor, y: Tensor, query: Tensor, reference: Cache | None
    ) -> tuple[Cache, Tensor]:
        """`query` is [G, 1, P], which is then simply the prompt's last token, or [G, 0, P]."""
        # Attention is causal, so leading rows that equal the reference's have its keys and values.
        # Later ones do not, even when equal: they carry what came before them.
        shared = 0 if reference is None else 2 * _common_rows(x, y, reference)
        values = torch.cat([interleave(x, y)[:, shared:], query], dim=1)
        tokens = centred(self._embed(values, shared))
        config, length = self.config, 2 * x.shape[1] - shared
        store = KVCache.empty(tokens, config.layers, config.heads, length)
        if reference is not None:
            store = store.after(reference.extra[0], shared)
        for layer, block in enumerate(self._folded() if tokens.numel() else []):
            q, k, v = block.project(tokens)
            store.write(layer, k, v)
            # Of the last layer, the context needs only its keys and values.
            start = length if layer + 1 == config.layers else 0
            tokens = tokens[:, start:].contiguous() if start else tokens
            if tokens.numel():
                attended = store.attend_causally(layer, q[:, :, start:], start)
                tokens = block.finish(tokens, attended)
        return Cache(x, y, [], (store,)), self._read(tokens)

    @torch.no_grad()
    def decode_queries(self, cache: Cache, queries: Tensor) -> Tensor:
        tokens = centred(self._embed(queries.unsqueeze(-2), 2 * cache.x.shape[1]).squeeze(-2))
        for layer, block in enumerate(self._folded()):
            # Queries that all contexts share are projected once, until attention sets them apart.
            attended = cache.extra[0].attend_apart(layer, *block.project(tokens))
            if tokens.shape != attended.shape:
                tokens = tokens.expand_as(attended).contiguous()
            tokens = block.finish(tokens, attended)
        return self._read(tokens)

    def _folded(self, dtype: torch.dtype = torch.float32, pack: bool = True) -> list[FoldedBlock]:
        """Folded once if the network is frozen, and anew while its weights may change."""
        bias = self._read_out.bias
        return (_fold.__wrapped__ if bias.requires_grad else _fold)(self, bias.device, dtype, pack)

    def _embed(self, values: Tensor, start: int) -> Tensor:
        """[..., T, P] at the positions from `start` -> [..., T, width]."""
        positions: Tensor = self._backbone.wpe.weight[start : start + values.shape[-2]]
        with torch.autocast(values.device.type, enabled=False):
            return positions + self._read_in(values.float())  # type: ignore[no-any-return]

    def _read(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):
            return self._read_out(self._backbone.ln_f(tokens)).squeeze(-1)  # type: ignore[no-any-return]


@lru_cache(maxsize=8)
def _fold(
    network: GPT2Network, device: torch.device, dtype: torch.dtype, pack: bool
) -> list[FoldedBlock]:
    """Kept outside the network, since packed weights can be neither copied nor pickled."""
    return [FoldedBlock.of(block, dtype, pack) for block in network.blocks()]


def interleave(x: Tensor, y: Tensor) -> Tensor:
    """[B, N, P], [B, N] -> [B, 2N, P], with each y as the vector (y, 0, ..., 0)."""
    return torch.stack([x, F.pad(y[..., None], (0, x.shape[-1] - 1))], dim=2).flatten(1, 2)


def _common_rows(x: Tensor, y: Tensor, reference: Cache) -> int:
    """How many leading rows every context has in common with the reference."""
    n = min(x.shape[1], reference.x.shape[1])
    same = (x[:, :n] == reference.x[:, :n]).all(-1) & (y[:, :n] == reference.y[:, :n])
    return int(same.all(0).cumprod(0).sum())
