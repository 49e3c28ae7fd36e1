"""GPT-2 over many prompts in one pass, with fused attention and shared prefixes.

Attention is causal, so prompts that begin with the same rows have the same keys and values there.
One reference prompt computes those, and the others compute only their own suffix: for
leave-one-out, about half of the tokens. All computed tokens lie in one matrix, contexts first and
queries last, so that each linear layer is a single product. Attention then gathers each prompt's
keys and values from it.

Axes: T tokens, G prompts, N context rows, C chunks of K queries, H heads, D the size of a head.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from conformal.arrays import Ints
from icl.devices import copy_to_device
from icl.networks.batching import Prompts
from icl.networks.folded import FoldedBlock
from icl.products import apply_linear

CHUNK_QUERIES = 64
"""Queries that share an attention call. Each also scores the others' keys, which are masked."""
PREFIX_STEP = 16
"""Shared prefixes are rounded down to a multiple of this many rows, to limit attention calls."""
MIN_SHARING_PROMPTS = 200
"""With fewer prompts, the extra kernel launches cost more than sharing prefixes saves."""


class Bucket(NamedTuple):
    """Consecutive prompts, and the number of leading tokens that they take from a reference."""

    prompts: slice
    shared_tokens: int


class Layout(NamedTuple):
    """The tokens of a pass, with its prompts sorted by the length of their shared prefix."""

    values: Tensor  # [T]: 2 r for the x of row r, and 2 r + 1 for its y
    positions: Tensor  # [T]
    keys: Tensor  # [G, C, 2 N + K]: the tokens that each chunk of queries attends to
    buckets: list[Bucket]
    chunk_size: int
    inverse_order: Tensor  # [G]: where each of the original prompts is


def create_layout(prompts: Prompts) -> Layout:
    device, (prompt_count, query_count) = prompts.x.device, prompts.queries.shape
    context_tokens = 2 * prompts.contexts.shape[1]
    references, shared_rows = _find_shared_prefixes(prompts.contexts)
    order = np.argsort(shared_rows, kind="stable")
    inverse_order, shared = np.argsort(order), 2 * shared_rows[order]
    suffix_starts = np.cumsum(context_tokens - shared) - (context_tokens - shared)
    reference_starts = suffix_starts[inverse_order[references[order]]]
    chunk_count = math.ceil(query_count / CHUNK_QUERIES)
    chunk_size = math.ceil(query_count / chunk_count)
    padded = np.arange(chunk_count * chunk_size) % query_count
    header = np.stack([inverse_order, shared, suffix_starts - shared, reference_starts], axis=1)
    indices = np.hstack([header, prompts.contexts[order], prompts.queries[order][:, padded]])
    inverse, prefix, suffix_offset, reference_offset, contexts, queries = copy_to_device(
        indices, device
    ).split([1, 1, 1, 1, context_tokens // 2, len(padded)], dim=1)

    position = torch.arange(context_tokens, device=device)
    context_values = torch.stack([2 * contexts, 2 * contexts + 1], dim=2).flatten(1)
    lengths, starts = (part.tolist() for part in np.unique(shared, return_index=True))
    stops = [*starts[1:], prompt_count]
    buckets = [Bucket(slice(a, b), n) for a, b, n in zip(starts, stops, lengths, strict=True)]
    grid = torch.stack([context_values, position.expand(prompt_count, -1)])
    query_grid = torch.stack([2 * queries, torch.full_like(queries, context_tokens)])
    parts = [grid[:, bucket.prompts, bucket.shared_tokens :] for bucket in buckets]
    values, positions = torch.cat([part.flatten(1) for part in (*parts, query_grid)], dim=1)

    context_keys = torch.where(position < prefix, reference_offset, suffix_offset) + position
    query_keys = torch.arange(len(values) - queries.numel(), len(values), device=device)
    keys = torch.cat(
        [
            context_keys[:, None].expand(-1, chunk_count, -1),
            query_keys.view(prompt_count, chunk_count, chunk_size),
        ],
        dim=2,
    )
    return Layout(values, positions, keys, buckets, chunk_size, inverse[:, 0])


def run_blocks(blocks: list[FoldedBlock], tokens: Tensor, layout: Layout) -> Tensor:
    """Centred embeddings [T, width] -> the last block's output at the queries [G, C K, width]."""
    # Imported here, because it loads torch._dynamo, which takes over a second.
    from torch.nn.attention.bias import causal_lower_right

    prompt_count, chunk_count, key_count = layout.keys.shape
    width, context_tokens = tokens.shape[1], key_count - layout.chunk_size
    query_tokens = prompt_count * chunk_count * layout.chunk_size
    query_mask = _create_query_mask(context_tokens, layout.chunk_size, tokens)
    for block in blocks:
        normalized, (weight, bias) = block.normalize(tokens), block.qkv
        keys_values = apply_linear(normalized, weight[width:], bias[width:])
        keys_values = keys_values.index_select(0, layout.keys.flatten())
        keys_values = keys_values.view(*layout.keys.shape, 2, block.heads, -1)
        # Of the last block, the context needs only its keys and values.
        if is_last := block is blocks[-1]:
            tokens, normalized = tokens[-query_tokens:], normalized[-query_tokens:]
        q, attended = apply_linear(normalized, weight[:width], bias[:width]), []
        for prompts, shared in [] if is_last else layout.buckets:
            context, suffix_length = (
                keys_values[prompts, 0, :context_tokens],
                context_tokens - shared,
            )
            suffix, q = q.tensor_split([len(context) * suffix_length])
            # Unlike an explicit mask, this lets the kernel skip the masked blocks.
            attended.append(
                _attend(suffix, context, causal_lower_right(suffix_length, context_tokens))
            )
        attended.append(_attend(q, keys_values.flatten(0, 1), query_mask))
        tokens = block.finish(tokens, torch.cat(attended))
    return tokens.view(prompt_count, -1, width)


def _attend(q: Tensor, keys_values: Tensor, mask: Tensor) -> Tensor:
    """q [G L, width], keys and values [G, S, 2, H, D], and a mask [L, S] -> [G L, width]."""
    k, v = keys_values.permute(2, 0, 3, 1, 4)
    heads = q.view(len(k), -1, k.shape[1], k.shape[3]).transpose(1, 2)
    # Folded queries hold their scale in base 2.
    output = F.scaled_dot_product_attention(heads, k, v, mask, scale=math.log(2))
    return output.transpose(1, 2).reshape(q.shape)


def _create_query_mask(context_tokens: int, chunk_size: int, template: Tensor) -> Tensor:
    """An additive mask [K, 2 N + K]: each query sees the context and itself."""
    key_count = context_tokens + chunk_size
    # Fused kernels copy a mask whose rows are not aligned to 16 elements.
    column = torch.arange(16 * math.ceil(key_count / 16), device=template.device)
    is_hidden = (column >= context_tokens) & (column != column[context_tokens:key_count, None])
    return template.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -math.inf)[:, :key_count]


def _find_shared_prefixes(contexts: Ints) -> tuple[Ints, Ints]:
    """Each prompt's reference [G], and how many leading rows it takes from that reference [G].

    The reference is the last prompt that starts with the same row. It takes no rows itself.
    """
    indices = np.arange(len(contexts))
    if len(contexts) < MIN_SHARING_PROMPTS:
        return indices, np.zeros_like(indices)
    _, first_rows = np.unique(contexts[:, 0], return_inverse=True)
    last_prompts = np.zeros_like(indices)
    np.maximum.at(last_prompts, first_rows, indices)
    references = last_prompts[first_rows]
    # Equal contexts, such as a reference's own, have no difference, and so share nothing.
    first_difference = (contexts != contexts[references]).argmax(axis=1)
    return references, first_difference // PREFIX_STEP * PREFIX_STEP
