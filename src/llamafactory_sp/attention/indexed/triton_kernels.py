"""The kernels of indexed attention in Triton, which comes with torch. They serve the A100 and later cards.

Their tiles were compiled for each card, and fit its shared memory and registers. They were not timed.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.attention.indexed.interface import (
    SCORE_TILE_QUERIES,
    TIE_BREAK,
    IndexedSpec,
    ScoreKernel,
    SparseHeads,
    SparseInputs,
    SparseKernel,
)
from llamafactory_sp.attention.indexed.plain import PlainSparseKernel
from llamafactory_sp.attention.kernels.interface import AttentionResult, HeadShape, HeadSpec, Tiling

PROGRAMS = "llamafactory_sp.attention.indexed.triton_programs"  # imported on first use, as it needs Triton
_MIN_TILE = 16  # as Triton's products require


class Tilings(NamedTuple):
    """The tiling of each of the three programs of attention, whose queries are a token's heads, and keys its picks."""

    forward: Tiling
    query_gradient: Tiling
    table_gradient: Tiling


def sparse_tilings(capability: tuple[int, int], heads: SparseHeads) -> Tilings:
    """Return tiles that fit the card. A warp with under 8 picks would repeat another's products."""
    small = Tilings(Tiling(16, 32, 4, 3), Tiling(16, 32, 4, 3), Tiling(16, 32, 4, 1))
    if not heads.is_latent or heads.row_width <= 256:
        return small
    has_much_shared_memory = capability == (8, 0) or capability[0] in (9, 10)
    if not has_much_shared_memory:
        return small._replace(table_gradient=Tiling(16, 16, 4, 1))
    # Hopper's fastest products need 64 rows, whose sums fit the registers in the forward pass alone.
    forward_heads = 64 if capability[0] == 9 else 32
    return Tilings(Tiling(forward_heads, 64, 8, 3), Tiling(32, 64, 8, 3), Tiling(16, 32, 4, 2))


def score_tiling(capability: tuple[int, int], index_dim: int) -> Tiling:
    """Return a tile with many keys, since each tile of keys reads all heads of the queries again."""
    keys = 256 if index_dim <= 128 else 128
    if capability[0] in (9, 10):
        return Tiling(SCORE_TILE_QUERIES, keys, 8, 3)
    return Tiling(SCORE_TILE_QUERIES, keys // 2, 4, 2)


class TritonSparseKernel(SparseKernel):
    name = "Triton"

    def fits(self, spec: IndexedSpec, device: torch.device, dtype: torch.dtype) -> bool:
        shape = spec.heads.shape
        if spec.heads.is_latent:
            fits_tiles = shape.value_dim <= 512 and shape.key_dim - shape.value_dim <= 64
        else:
            fits_tiles = max(shape.key_dim, shape.value_dim) <= 256
        return fits_tiles and _runs_on(HeadSpec.of(shape, device, dtype))

    def forward(self, inputs: SparseInputs) -> AttentionResult:
        query = inputs.query
        output = query.new_empty(*query.shape[:2], inputs.heads.shape.value_dim)
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)
        tiling = _tilings(inputs).forward
        import_module(PROGRAMS).sparse_attention_forward[_grid_of_heads(inputs, tiling)](
            query, inputs.table, inputs.picks, inputs.count_picks(), output, lse, **_common_arguments(inputs, tiling)
        )
        return AttentionResult(output, lse)

    def backward(self, dout: Tensor, inputs: SparseInputs, merged: AttentionResult, grad_table: Tensor) -> Tensor:
        # Atomic additions come in no fixed order. A run turns this mode on after it has chosen its kernels.
        if torch.are_deterministic_algorithms_enabled():
            return PlainSparseKernel().backward(dout, inputs, merged, grad_table)
        programs = import_module(PROGRAMS)
        tilings = _tilings(inputs)
        tensors = (inputs.query, inputs.table, inputs.picks, inputs.count_picks())
        output, lse, dout = (tensor.contiguous() for tensor in (*merged, dout))
        grad_query = torch.empty_like(inputs.query)
        expected_grad = torch.empty_like(lse)  # the first program writes it, and the second reads it

        tiling = tilings.query_gradient
        programs.sparse_attention_query_gradient[_grid_of_heads(inputs, tiling)](
            *tensors, output, lse, dout, expected_grad, grad_query, **_common_arguments(inputs, tiling)
        )

        tiling = tilings.table_gradient
        tiles_per_token = _tile_count(inputs.longest, tiling.keys)
        grid = (len(inputs.query) * tiles_per_token, inputs.heads.shape.num_kv_heads)
        programs.sparse_attention_table_gradient[grid](
            *tensors, lse, dout, expected_grad, grad_table, tiles_per_token, **_common_arguments(inputs, tiling)
        )
        return grad_query


class TritonScoreKernel(ScoreKernel):
    name = "Triton"

    def fits(self, spec: IndexedSpec, device: torch.device, dtype: torch.dtype) -> bool:
        return spec.index_dim <= 256 and _runs_on(_index_heads(spec.num_index_heads, spec.index_dim, device, dtype))

    def scores(self, query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        num_queries, num_heads, head_dim = query.shape
        scores = weights.new_empty(num_queries, len(keys))
        tiling = score_tiling(_index_heads(num_heads, head_dim, query.device, query.dtype).capability, head_dim)
        grid = (_tile_count(len(keys), tiling.keys), _tile_count(num_queries, tiling.queries))
        import_module(PROGRAMS).index_scores[grid](
            query,
            weights,
            keys,
            scores,
            num_queries,
            len(keys),
            tie_break=TIE_BREAK,
            num_heads=num_heads,
            head_dim=head_dim,
            tile_queries=tiling.queries,
            tile_keys=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return scores


def _runs_on(heads: HeadSpec) -> bool:
    return heads.suit_tensor_cores and heads.capability >= (8, 0) and find_spec("triton") is not None


def _index_heads(num_heads: int, head_dim: int, device: torch.device, dtype: torch.dtype) -> HeadSpec:
    return HeadSpec.of(HeadShape(num_heads, 1, head_dim, head_dim), device, dtype)


def _tile_count(length: int, tile: int) -> int:
    return -(-length // tile)


def _group_size(inputs: SparseInputs) -> int:
    """Return how many query heads share one KV head."""
    return inputs.heads.shape.num_heads // inputs.heads.shape.num_kv_heads


def _tilings(inputs: SparseInputs) -> Tilings:
    """Return the card's tilings, with no larger tiles than it takes to hold the query heads of a KV head."""
    capability = HeadSpec.of(inputs.heads.shape, inputs.query.device, inputs.query.dtype).capability
    enough = max(1 << (_group_size(inputs) - 1).bit_length(), _MIN_TILE)
    largest = sparse_tilings(capability, inputs.heads)
    return Tilings(*(tiling._replace(queries=min(tiling.queries, enough)) for tiling in largest))


def _grid_of_heads(inputs: SparseInputs, tiling: Tiling) -> tuple[int, int]:
    return len(inputs.query) * _tile_count(_group_size(inputs), tiling.queries), inputs.heads.shape.num_kv_heads


def _common_arguments(inputs: SparseInputs, tiling: Tiling) -> dict[str, object]:
    """Return the arguments that the three programs of attention share."""
    heads = inputs.heads
    main_dim = heads.shape.value_dim if heads.is_latent else heads.shape.key_dim
    return {
        "scale": float(inputs.scale),
        "group_size": _group_size(inputs),
        "main_dim": main_dim,
        "rest_dim": heads.shape.key_dim - main_dim,
        "value_start": heads.value_start,
        "value_dim": heads.shape.value_dim,
        "row_width": heads.row_width,
        "most_picks": inputs.picks.shape[1],
        "tile_heads": tiling.queries,
        "tile_picks": tiling.keys,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }
