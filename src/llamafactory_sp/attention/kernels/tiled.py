"""Attention in plain torch, for whatever the fused kernels cannot do. It holds only one tile of scores at a time."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import (
    AttentionResult,
    HeadSpec,
    Kernel,
    Qkv,
    Softmax,
    accumulator_dtype,
)


class TiledKernel(Kernel):
    """Flash attention's algorithm, in float32 or better.

    In the subscripts, q and k are tokens, h is a KV head, g a query head that shares it, and d is head_dim.
    """

    name = "tiled attention in plain torch"
    has_window = True

    def __init__(self, tile: int = 1024) -> None:
        self._tile = tile

    def fits(self, heads: HeadSpec) -> bool:
        return True

    def padded_dims(self, key_dim: int, value_dim: int) -> tuple[int, int]:
        return key_dim, value_dim

    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        query, key, value = _upcast_and_group(inputs)
        output = query.new_zeros(*query.shape[:-1], value.shape[-1])
        lse = query.new_full(query.shape[:-1], -torch.inf)
        for queries, keys, is_hidden in self._tiles(blocks):
            scores = _scores(query[queries], key[keys], softmax, is_hidden)
            tile_output = torch.einsum("qhgk,khd->qhgd", scores.softmax(-1), value[keys])
            tile_lse = scores.logsumexp(-1)
            # The sigmoid is this tile's share of the softmax over all keys so far.
            output[queries].lerp_(tile_output, torch.sigmoid(tile_lse - lse[queries])[..., None])
            lse[queries] = torch.logaddexp(lse[queries], tile_lse)
        return AttentionResult(output.flatten(1, 2), lse.flatten(1, 2))

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        query, key, value = _upcast_and_group(inputs)
        dout = dout.to(query.dtype).reshape(*query.shape[:-1], -1)
        lse = merged.lse.reshape(*query.shape[:-1], 1)
        # Softmax's backward pass subtracts the weighted mean of the weights' gradients, which equals this product.
        expected_grad = (dout * merged.output.reshape(dout.shape)).sum(-1, keepdim=True)
        grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
        for queries, keys, is_hidden in self._tiles(blocks):
            scores = _scores(query[queries], key[keys], softmax, is_hidden)
            weights = (scores - lse[queries]).exp_()
            grad_weights = torch.einsum("qhgd,khd->qhgk", dout[queries], value[keys])
            grad_scores = weights * (grad_weights - expected_grad[queries]) * softmax.scale
            if softmax.softcap:
                # This is tanh's derivative. It is clamped because masked scores are infinite.
                grad_scores *= (1 - (scores / softmax.softcap).square()).clamp_(min=0)
            grad_query[queries] += torch.einsum("qhgk,khd->qhgd", grad_scores, key[keys])
            grad_key[keys] += torch.einsum("qhgk,qhgd->khd", grad_scores, query[queries])
            grad_value[keys] += torch.einsum("qhgk,qhgd->khd", weights, dout[queries])
        return Qkv(grad_query.flatten(1, 2), grad_key, grad_value)

    def _tiles(self, blocks: BlockBatch) -> Iterator[tuple[slice, slice, Tensor | None]]:
        """Yield each tile's queries and keys, and its masked pairs if it has any. Every query sees some key of it."""
        device = blocks.queries.cu_seqlens.device
        for queries, keys in blocks.slices():
            if not blocks.causal:
                query_tiles = self._cut(queries.start, queries.stop)
                key_tiles = self._cut(keys.start, keys.stop)
                for query_tile, key_tile in product(query_tiles, key_tiles):
                    yield query_tile, key_tile, None
                continue
            # Causal blocks are square, so their queries and keys are numbered alike.
            window = blocks.window or keys.stop
            for key_tile in self._cut(keys.start, keys.stop):
                query_stop = min(key_tile.stop + window - 1, queries.stop)
                for query_tile in self._cut(key_tile.start, query_stop):
                    yield query_tile, key_tile, _hidden_pairs(query_tile, key_tile, window, device)

    def _cut(self, start: int, stop: int) -> list[slice]:
        return [slice(first, min(first + self._tile, stop)) for first in range(start, stop, self._tile)]


def _hidden_pairs(queries: slice, keys: slice, window: int, device: torch.device) -> Tensor | None:
    """Return which pairs [queries, keys] of a causal tile are masked, or None if none is."""
    crosses_diagonal = queries.start < keys.stop
    crosses_window_edge = queries.stop - keys.start > window
    if not crosses_diagonal and not crosses_window_edge:
        return None
    query_at = torch.arange(queries.start, queries.stop, device=device)[:, None]
    key_at = torch.arange(keys.start, keys.stop, device=device)
    return (query_at < key_at) | (query_at >= key_at + window)


def _upcast_and_group(inputs: Qkv) -> Qkv:
    """Return the inputs in at least float32, with the queries grouped by their KV head: [T, K, H/K, D]."""
    query, key, value = (tensor.to(accumulator_dtype(tensor.dtype)) for tensor in inputs)
    return Qkv(query.unflatten(1, (key.shape[1], -1)), key, value)


def _scores(query: Tensor, key: Tensor, softmax: Softmax, is_hidden: Tensor | None) -> Tensor:
    scores = torch.einsum("qhgd,khd->qhgk", query, key) * softmax.scale
    if softmax.softcap:
        scores = (scores / softmax.softcap).tanh_() * softmax.softcap
    if is_hidden is not None:
        scores.masked_fill_(is_hidden[:, None, None], -torch.inf)
    return scores
