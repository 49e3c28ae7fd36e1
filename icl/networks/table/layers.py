"""The layers. Rows interact only through tensors that are computed from the context rows."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icl.networks.table.config import TableConfig
from icl.products import apply_linear

CODE_SIZE = 16
NORM_EPSILON = 1e-6


class LayerCache:
    """The context's tensors, in the order in which one pass through the layers requests them."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self.tensors, self._next_index = list(tensors), 0

    def get_or_compute(self, compute: Callable[[], Tensor]) -> Tensor:
        if self._next_index == len(self.tensors):
            self.tensors.append(compute())
        self._next_index += 1
        return self.tensors[self._next_index - 1]


class Context(NamedTuple):
    """The context of one pass. Training, encoding and querying differ only in this value."""

    row_count: int
    """The number of leading rows that are context rows: 0 if `cache` is already filled."""
    log_size: Tensor
    """`ContextStatistics.log_size`, as a tensor so that compiled code does not specialize on it."""
    cache: LayerCache | None

    def get_or_compute(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute() if self.cache is None else self.cache.get_or_compute(compute)


def normalize(tokens: Tensor) -> Tensor:
    if tokens.is_cpu and not torch.is_grad_enabled():
        # The CPU has no fused kernel for it, and this takes two passes over the tokens.
        squares = torch.linalg.vector_norm(tokens, dim=-1, keepdim=True).square_()
        return tokens * squares.div_(tokens.shape[-1]).add_(NORM_EPSILON).rsqrt_()  # type: ignore[no-any-return]
    return F.rms_norm(tokens, tokens.shape[-1:], eps=NORM_EPSILON)


def create_weight(input_size: int, output_size: int, gain: float = 1.0) -> nn.Parameter:
    return nn.Parameter(torch.randn(output_size, input_size) * gain / math.sqrt(input_size))


def create_column_codes(column_count: int) -> Tensor:
    """Signs [column_count, CODE_SIZE]: orthogonal for the first CODE_SIZE columns, then random."""
    hadamard = torch.ones(1, 1)
    while len(hadamard) < CODE_SIZE:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    codes = torch.cat([hadamard, 2.0 * torch.randint(2, (column_count, CODE_SIZE)) - 1])
    # The first component is then a plain sum, which is independent of the order of the columns.
    codes[:, 0] = 1
    return codes[:column_count].clone()


class AttentionLayer(nn.Module):
    """Attention from every row to the context rows, then an MLP."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.query = create_weight(width, width)
        # Equal query and key weights make the initial attention a similarity kernel.
        self.key = nn.Parameter(self.query.detach().clone())
        self.value = create_weight(width, width)
        self.output = create_weight(width, width, gain=0.2)
        self.up = create_weight(width, 2 * width)
        self.up_bias = nn.Parameter(torch.zeros(2 * width))
        self.down = create_weight(2 * width, width, gain=0.2)
        # Each head's logits grow as a power of the context length, since softmax over more rows
        # needs larger logits to select a few.
        self.log_sharpness = nn.Parameter(torch.zeros(head_count))
        self.sharpness_exponent = nn.Parameter(torch.full((head_count,), 0.15))

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        """tokens [sequences, R, width] -> the same shape."""
        normalized = normalize(tokens)
        sources = normalized[:, : context.row_count].contiguous()
        values = context.get_or_compute(lambda: self._project(sources, self.value))
        keys = context.get_or_compute(lambda: normalize(self._project(sources, self.key)))
        sharpness = (self.log_sharpness + self.sharpness_exponent * context.log_size).exp()
        queries = normalize(self._project(normalized, self.query)) * sharpness[:, None]
        q, k, v = (part.to(values.dtype).transpose(1, 2) for part in (queries, keys, values))
        attended = F.scaled_dot_product_attention(q, k, v)
        # A tensor as `then` would break the compiled graph in torch 2.11.
        tokens = tokens + apply_linear(attended.transpose(1, 2).flatten(2), self.output)
        hidden = apply_linear(normalize(tokens), self.up, self.up_bias, then="gelu")
        return tokens + apply_linear(hidden, self.down)

    def _project(self, tokens: Tensor, weight: Tensor) -> Tensor:
        """[sequences, R, width] -> [sequences, R, heads, head size]."""
        return torch.unflatten(apply_linear(tokens, weight), -1, (self.head_count, -1))


class CellLayer(nn.Module):
    """Add each row's state to its cells, attend within columns, and pool the cells into rows."""

    def __init__(self, config: TableConfig) -> None:
        super().__init__()
        self.from_rows = create_weight(config.row_width, config.cell_width, gain=0.3)
        self.attention = AttentionLayer(config.cell_width, config.cell_heads)
        self.value = create_weight(config.cell_width, config.pooled_width)
        self.gate = create_weight(config.cell_width, config.pooled_width, gain=0.3)
        self.to_rows = create_weight(CODE_SIZE * config.pooled_width, config.row_width, gain=0.7)

    def forward(
        self, cells: Tensor, rows: Tensor, codes: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        """cells [G, P, R, cell_width], rows [G, R, row_width], codes [P, CODE_SIZE]."""
        cells = cells + apply_linear(normalize(rows), self.from_rows)[:, None]
        cells = self.attention(cells.flatten(0, 1), context).view_as(cells)
        normalized = normalize(cells)
        # A gate from the column's mean over the context suppresses irrelevant columns.
        sources = normalized[:, :, : context.row_count]
        gate = context.get_or_compute(lambda: 1 + apply_linear(sources.mean(2), self.gate))
        values = apply_linear(normalized, self.value) * gate[:, :, None]
        # Weighting by codes keeps the columns distinguishable in a sum of fixed size.
        pooled = torch.bmm(codes.T.expand(len(cells), -1, -1), values.flatten(2))
        pooled = pooled.unflatten(2, values.shape[2:]).transpose(1, 2).flatten(2)
        return cells, rows + apply_linear(pooled, self.to_rows)
