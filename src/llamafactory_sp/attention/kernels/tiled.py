"""Attention in plain torch, a tile of scores at a time, for whatever the fused kernels cannot do."""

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
    """In the subscripts, q and k are tokens, h is a KV head, g a query head that shares it, and d is head_dim."""

    name = "tiled attention in plain torch"
    has_window = True

    def __init__(self, tile: int = 1024) -> None:
        self._tile = tile

    def fits(self, heads: HeadSpec) -> bool:
        return True

    def padded_dims(self, key_dim: int, value_dim: int) -> tuple[int, int]:
        return key_dim, value_dim

    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        query, key, value = _widen_and_group(inputs)
        output = query.new_zeros(*query.shape[:-1], value.shape[-1])
        lse = query.new_full(query.shape[:-1], -torch.inf)
        for queries, keys, is_hidden in self._tiles(blocks):
            scores = _scores(query[queries], key[keys], softmax, is_hidden)
            tile_output = torch.einsum("qhgk,khd->qhgd", scores.softmax(-1), value[keys])
            tile_lse = scores.logsumexp(-1)
            output[queries].lerp_(tile_output, torch.sigmoid(tile_lse - lse[queries])[..., None])
            lse[queries] = torch.logaddexp(lse[queries], tile_lse)
        return AttentionResult(output.flatten(1, 2), lse.flatten(1, 2))

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        query, key, value = _widen_and_group(inputs)
        dout = dout.to(query.dtype).reshape(*query.shape[:-1], -1)
        lse = merged.lse.reshape(*query.shape[:-1], 1)
        expected_grad = (dout * merged.output.reshape(dout.shape)).sum(-1, keepdim=True)
        grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
        for queries, keys, is_hidden in self._tiles(blocks):
            scores = _scores(query[queries], key[keys], softmax, is_hidden)
            weights = (scores - lse[queries]).exp_()
            grad_weights = torch.einsum("qhgd,khd->qhgk", dout[queries], value[keys])
            grad_scores = weights * (grad_weights - expected_grad[queries]) * softmax.scale
            if softmax.softcap:
                grad_scores *= (1 - (scores / softmax.softcap).square()).clamp_(min=0)  # masked scores are infinite
            grad_query[queries] += torch.einsum("qhgk,khd->qhgd", grad_scores, key[keys])
            grad_key[keys] += torch.einsum("qhgk,qhgd->khd", grad_scores, query[queries])
            grad_value[keys] += torch.einsum("qhgk,qhgd->khd", weights, dout[queries])
        return Qkv(grad_query.flatten(1, 2), grad_key, grad_value)

    def _tiles(self, blocks: BlockBatch) -> Iterator[tuple[slice, slice, Tensor | None]]:
        """Queries that each see some of the keys, and the pairs that are masked if there are any."""
        device = blocks.queries.cu_seqlens.device
        for queries, keys in blocks.slices():
            if not blocks.causal:
                yield from product(self._cut(queries.start, queries.stop), self._cut(keys.start, keys.stop), [None])
                continue
            # Causal blocks are square, so their queries and keys are numbered alike.
            window = blocks.window or keys.stop
            for tile_k in self._cut(keys.start, keys.stop):
                for tile_q in self._cut(tile_k.start, min(tile_k.stop + window - 1, queries.stop)):
                    is_hidden = None
                    if tile_q.start < tile_k.stop or tile_q.stop - tile_k.start > window:
                        at_q, at_k = (torch.arange(side.start, side.stop, device=device) for side in (tile_q, tile_k))
                        is_hidden = (at_q[:, None] < at_k) | (at_q[:, None] >= at_k + window)
                    yield tile_q, tile_k, is_hidden

    def _cut(self, start: int, stop: int) -> list[slice]:
        return [slice(first, min(first + self._tile, stop)) for first in range(start, stop, self._tile)]


def _widen_and_group(inputs: Qkv) -> Qkv:
    query, key, value = (tensor.to(accumulator_dtype(tensor.dtype)) for tensor in inputs)
    return Qkv(query.unflatten(1, (key.shape[1], -1)), key, value)


def _scores(query: Tensor, key: Tensor, softmax: Softmax, is_hidden: Tensor | None) -> Tensor:
    scores = torch.einsum("qhgd,khd->qhgk", query, key) * softmax.scale
    if softmax.softcap:
        scores = (scores / softmax.softcap).tanh_() * softmax.softcap
    return scores if is_hidden is None else scores.masked_fill_(is_hidden[:, None, None], -torch.inf)
