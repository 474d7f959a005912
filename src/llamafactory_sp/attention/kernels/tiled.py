"""Attention in plain torch, a tile of scores at a time, for whatever the fused kernels cannot do."""

from collections.abc import Iterator

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import Attended, Qkv, Scoring, accumulator_dtype
from llamafactory_sp.attention.merge import merge
from llamafactory_sp.attention.schedule import BlockBatch


class TiledKernel:
    """In the subscripts, q and k are rows, h is a key head, g a query head that shares it, and d the width."""

    name = "tiled attention in plain torch"

    def __init__(self, tile: int = 1024) -> None:
        self._tile = tile

    def forward(self, inputs: Qkv, blocks: BlockBatch, scoring: Scoring) -> Attended:
        query, key, value = _widen_and_group(inputs)
        output = torch.zeros_like(query)
        lse = query.new_full(query.shape[:-1], -torch.inf)
        for queries, keys, diagonal in self._tiles(blocks):
            scores = _scores(query[queries], key[keys], scoring, diagonal)
            tile = Attended(torch.einsum("qhgk,khd->qhgd", scores.softmax(-1), value[keys]), scores.logsumexp(-1))
            output[queries], lse[queries] = merge(Attended(output[queries], lse[queries]), tile)
        return Attended(output.flatten(1, 2), lse.flatten(1, 2))

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, blocks: BlockBatch, scoring: Scoring) -> Qkv:
        query, key, value = _widen_and_group(inputs)
        grad_output = grad_output.to(query.dtype).reshape(query.shape)
        lse = merged.lse.reshape(*query.shape[:-1], 1)
        expected_grad = (grad_output * merged.output.reshape(query.shape)).sum(-1, keepdim=True)
        grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
        for queries, keys, diagonal in self._tiles(blocks):
            scores = _scores(query[queries], key[keys], scoring, diagonal)
            weights = (scores - lse[queries]).exp_()
            grad_weights = torch.einsum("qhgd,khd->qhgk", grad_output[queries], value[keys])
            grad_scores = weights * (grad_weights - expected_grad[queries]) * scoring.scale
            if scoring.softcap:
                grad_scores *= (1 - (scores / scoring.softcap).square()).clamp_(min=0)  # masked scores are infinite
            grad_query[queries] += torch.einsum("qhgk,khd->qhgd", grad_scores, key[keys])
            grad_key[keys] += torch.einsum("qhgk,qhgd->khd", grad_scores, query[queries])
            grad_value[keys] += torch.einsum("qhgk,qhgd->khd", weights, grad_output[queries])
        return Qkv(grad_query.flatten(1, 2), grad_key, grad_value)

    def _tiles(self, blocks: BlockBatch) -> Iterator[tuple[slice, slice, bool]]:
        """The query rows and key rows of each tile that is not fully masked, and whether it lies on the diagonal."""
        for queries, keys in blocks.slices():
            for row, query_tile in enumerate(self._cut(queries)):
                for column, key_tile in enumerate(self._cut(keys)):
                    if not blocks.causal or column <= row:
                        yield query_tile, key_tile, blocks.causal and column == row

    def _cut(self, rows: slice) -> list[slice]:
        return [slice(start, min(start + self._tile, rows.stop)) for start in range(rows.start, rows.stop, self._tile)]


def _widen_and_group(inputs: Qkv) -> Qkv:
    query, key, value = (tensor.to(accumulator_dtype(tensor.dtype)) for tensor in inputs)
    return Qkv(query.unflatten(1, (key.shape[1], -1)), key, value)


def _scores(query: Tensor, key: Tensor, scoring: Scoring, diagonal: bool) -> Tensor:
    scores = torch.einsum("qhgd,khd->qhgk", query, key) * scoring.scale
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh_() * scoring.softcap
    if diagonal:
        future = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device).triu_(1)
        scores.masked_fill_(future[:, None, None], -torch.inf)
    return scores
