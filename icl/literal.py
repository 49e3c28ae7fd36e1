"""Prompting the slow ways: the references that the engine is tested and timed against."""

import torch
from torch import Tensor

from icl.networks.gpt2 import GPT2Network, interleave
from icl.networks.least_squares import rows_without


@torch.no_grad()
def prompt_each_query(network: GPT2Network, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
    """Algorithm 1's inner step: a whole prompt for each query, batched through transformers.

    x [N, P], y [N], queries [Q, P] -> [Q].
    """
    xs = torch.cat([x.expand(len(queries), -1, -1), queries[:, None]], dim=1)
    ys = torch.cat([y, y.new_zeros(1)]).expand(len(queries), -1)
    return network(xs, ys)[:, -1]  # type: ignore[no-any-return]


@torch.no_grad()
def prompt_packed(network: GPT2Network, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
    """One transformers pass, with all queries at one position and hidden from each other."""
    return _run_packed(network, x[None], y[None], queries[None])[0]


@torch.no_grad()
def prompt_all_folds(network: GPT2Network, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
    """Every leave-one-out fold's packed prompt in one transformers call: the best plain way.

    x [N, P], y [N], queries [Q, P] -> [N, 1 + Q]: each fold at its held-out row, then the queries.
    """
    rows = rows_without(torch.arange(len(x), device=x.device), len(x) - 1)
    fold_queries = torch.cat([x[:, None], queries.expand(len(x), -1, -1)], dim=1)
    return _run_packed(network, x[rows], y[rows], fold_queries)


def _run_packed(network: GPT2Network, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
    """x [G, N, P], y [G, N], queries [G, Q, P] -> [G, Q]."""
    length = 2 * x.shape[1]
    tokens = torch.cat([interleave(x, y), queries], dim=1).float()
    index = torch.arange(tokens.shape[1], device=x.device)
    visible = (index <= index[:, None]) & ((index < length) | (index == index[:, None]))
    hidden = network._backbone(
        inputs_embeds=network._read_in(tokens),
        position_ids=index.clamp(max=length)[None],
        attention_mask=torch.where(visible, 0.0, -torch.inf)[None, None],
    ).last_hidden_state
    return network._read_out(hidden[:, length:]).squeeze(-1)  # type: ignore[no-any-return]
