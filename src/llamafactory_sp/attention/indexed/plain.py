"""The kernels of indexed attention in plain torch. They run anywhere, and the others are checked against them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from llamafactory_sp.attention.indexed.interface import (
    NO_PICK,
    TIE_BREAK,
    IndexedSpec,
    ScoreKernel,
    SparseInputs,
    SparseKernel,
)
from llamafactory_sp.attention.kernels.interface import AttentionResult, accumulator_dtype

CPU_TILE_VALUES = 2**20
"""The most values in a temporary tensor on the CPU, where a small one stays in the cache."""
GPU_TILE_VALUES = 2**27


def _per_tile(values_of_one: int, device: torch.device) -> int:
    """Return how many queries or keys make a tile, if each takes this many values."""
    most = CPU_TILE_VALUES if device.type == "cpu" else GPU_TILE_VALUES
    return max(most // values_of_one, 1)


class PlainScoreKernel(ScoreKernel):
    name = "plain torch"

    def fits(self, spec: IndexedSpec, device: torch.device, dtype: torch.dtype) -> bool:
        return True

    def scores(self, query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        num_queries, num_heads, _ = query.shape
        query = query.to(weights.dtype)
        scores = weights.new_empty(num_queries, len(keys))
        keys_per_tile = _per_tile(num_queries * num_heads, query.device)
        for start in range(0, len(keys), keys_per_tile):
            tile = slice(start, start + keys_per_tile)
            by_head = (query @ keys[tile].to(weights.dtype).T).relu_()  # [T, H, keys]
            scores[:, tile] = torch.bmm(weights[:, None], by_head).squeeze(1)
        return scores.add_(torch.arange(len(keys), dtype=scores.dtype, device=scores.device), alpha=TIE_BREAK)


class PlainSparseKernel(SparseKernel):
    """Copies the picked rows for a few queries at a time. G counts the query heads of one KV head."""

    name = "plain torch"

    def fits(self, spec: IndexedSpec, device: torch.device, dtype: torch.dtype) -> bool:
        return True

    def forward(self, inputs: SparseInputs) -> AttentionResult:
        query = inputs.query
        output = query.new_empty(*query.shape[:2], inputs.heads.shape.value_dim)
        lse = query.new_empty(query.shape[:2], dtype=accumulator_dtype(query.dtype))
        for tile in _tiles(inputs):
            rows, scores = _rows_and_scores(inputs, tile)
            tile_lse = scores.logsumexp(-1, keepdim=True)
            probabilities = scores.sub_(tile_lse).exp_()
            output[tile] = (probabilities @ inputs.heads.values(rows)).flatten(1, 2)
            lse[tile] = tile_lse.flatten(1)
        return AttentionResult(output, lse)

    def backward(self, dout: Tensor, inputs: SparseInputs, merged: AttentionResult, grad_table: Tensor) -> Tensor:
        heads = inputs.heads
        grad_query = torch.empty_like(inputs.query)
        for tile in _tiles(inputs):
            rows, scores = _rows_and_scores(inputs, tile)
            probabilities = scores.sub_(_grouped(merged.lse[tile, :, None], inputs)).exp_()
            grad_output = _grouped(dout[tile], inputs)
            grad_along_output = (grad_output * _grouped(merged.output[tile], inputs)).sum(-1, keepdim=True)
            grad_scores = (grad_output @ heads.values(rows).mT).sub_(grad_along_output)
            grad_scores.mul_(probabilities).mul_(inputs.scale)
            grad_query[tile] = (grad_scores @ heads.keys(rows)).flatten(1, 2)

            # One product gives the gradient of whole rows, once each factor lies in its own columns.
            factors = rows.new_zeros(2, *scores.shape[:3], heads.row_width)
            heads.keys(factors[0]).copy_(_grouped(inputs.query[tile], inputs))
            heads.values(factors[1]).copy_(grad_output)
            grad_rows = torch.cat([grad_scores, probabilities], 2).mT @ torch.cat(factors.unbind(), 2)  # [T, K, S, W]
            grad_table.index_add_(0, _row_numbers(inputs, tile).flatten(), grad_rows.transpose(1, 2).flatten(0, 1))
        return grad_query


def _tiles(inputs: SparseInputs) -> Iterator[slice]:
    shape = inputs.heads.shape
    values_per_pick = max(shape.num_kv_heads * inputs.heads.row_width, shape.num_heads)
    length = _per_tile(inputs.longest * values_per_pick, inputs.query.device)
    for start in range(0, len(inputs.query), length):
        yield slice(start, start + length)


def _grouped(by_head: Tensor, inputs: SparseInputs) -> Tensor:
    """Return [T, H, D] as [T, K, G, D], in at least float32."""
    return by_head.to(accumulator_dtype(by_head.dtype)).unflatten(1, (inputs.heads.shape.num_kv_heads, -1))


def _row_numbers(inputs: SparseInputs, tile: slice) -> Tensor:
    """Return the tile's picks. Row 0 stands in where there is none, and gets no weight."""
    return inputs.picks[tile, : inputs.longest].clamp(min=0)


def _rows_and_scores(inputs: SparseInputs, tile: slice) -> tuple[Tensor, Tensor]:
    """Return the picked rows [T, K, S, W] and their scores [T, K, G, S]."""
    numbers = _row_numbers(inputs, tile)
    rows = inputs.table.index_select(0, numbers.flatten()).unflatten(0, numbers.shape).transpose(1, 2)
    rows = rows.to(accumulator_dtype(rows.dtype))
    scores = (_grouped(inputs.query[tile], inputs) * inputs.scale) @ inputs.heads.keys(rows).mT
    is_missing = inputs.picks[tile, None, None, : inputs.longest] == NO_PICK
    return rows, scores.masked_fill_(is_missing, -torch.inf)
