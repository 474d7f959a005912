"""Attention over the picks for a whole shard, and its backward pass.

Under latent attention (MLA), a matrix for each head expands a token's latent vector into that head's key and value.
Expanded, DeepSeek-V3.2 has 40,960 values a token, and 576 before. So the table holds the latent vectors, and the
matrices are *folded* into the queries and the outputs instead. That widens those, so it goes a tile at a time.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from llamafactory_sp.attention.indexed.gathering import TableExchange
from llamafactory_sp.attention.indexed.interface import SparseHeads, SparseInputs, SparseKernel
from llamafactory_sp.attention.kernels.interface import AttentionResult, accumulator_dtype
from llamafactory_sp.attention.sinks import sinks_gradient, with_sinks

TILE_TOKENS = 2048


class SparseCall(NamedTuple):
    """All that one layer's attention needs besides its tensors."""

    heads: SparseHeads
    kernel: SparseKernel
    exchange: TableExchange
    positions: np.ndarray
    """The position of each token of the shard."""
    scale: float


class _Unfolded:
    """Stands for a layer whose table holds the keys and values themselves."""

    grad = None

    def query(self, query: Tensor) -> Tensor:
        return query.contiguous()

    def output(self, attended: Tensor) -> Tensor:
        return attended

    def backward_through_output(self, grad_output: Tensor, attended: Tensor) -> Tensor:
        return grad_output.contiguous()

    def backward_through_query(self, grad_folded: Tensor, query: Tensor) -> Tensor:
        return grad_folded


class _Folded:
    """Folds the expansion [H, key and value, C] into queries and outputs.

    A row of the table is C latent values, and then the rotated end of the key, which all heads share.
    """

    def __init__(self, query: Tensor, heads: SparseHeads, expansion: Tensor, *, wants_grad: bool = False) -> None:
        self._latent_dim = heads.shape.value_dim
        rotated_dim = heads.row_width - self._latent_dim
        self._unrotated_dim = query.shape[2] - rotated_dim
        self._to_key = expansion[:, : self._unrotated_dim]
        self._to_value = expansion[:, self._unrotated_dim :]
        self.grad = torch.zeros_like(expansion, dtype=accumulator_dtype(expansion.dtype)) if wants_grad else None
        """The expansion's gradient, which the backward methods add to."""

    def query(self, query: Tensor) -> Tensor:
        return _with_start_multiplied(query, self._to_key)

    def output(self, attended: Tensor) -> Tensor:
        return _by_head(attended, self._to_value.mT)

    def backward_through_output(self, grad_output: Tensor, attended: Tensor) -> Tensor:
        if self.grad is not None:
            self.grad[:, self._unrotated_dim :] += _outer_products(grad_output, attended)
        return _by_head(grad_output, self._to_value)

    def backward_through_query(self, grad_folded: Tensor, query: Tensor) -> Tensor:
        if self.grad is not None:
            unrotated = query[..., : self._unrotated_dim]
            self.grad[:, : self._unrotated_dim] += _outer_products(unrotated, grad_folded[..., : self._latent_dim])
        return _with_start_multiplied(grad_folded, self._to_key.mT)


def _by_head(vectors: Tensor, matrices: Tensor, out: Tensor | None = None) -> Tensor:
    """Multiply each head by its own matrix: [T, H, A] and [H, A, B] -> [T, H, B], with no copy on a GPU."""
    if out is None:
        out = vectors.new_empty(*vectors.shape[:2], matrices.shape[2])
    torch.bmm(vectors.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out


def _with_start_multiplied(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Multiply the first values of each head by that head's matrix, and leave the rest as they are."""
    _, old_width, new_width = matrices.shape
    rest = vectors[..., old_width:]
    result = vectors.new_empty(*vectors.shape[:2], new_width + rest.shape[2])
    _by_head(vectors[..., :old_width], matrices, out=result[..., :new_width])
    result[..., new_width:] = rest
    return result


def _outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Sum each head's outer products over the tokens: [T, H, A] and [T, H, B] -> [H, A, B]."""
    return left.permute(1, 2, 0) @ right.transpose(0, 1)


class _Tiles:
    """One pass over a shard's queries. It holds the gathered table, and one tile's tensors at a time."""

    def __init__(
        self, call: SparseCall, folding: _Folded | _Unfolded, query: Tensor, rows: Tensor, picks: Tensor
    ) -> None:
        self._call = call
        self._folding = folding
        self._query = query
        self._picks = picks
        self.table = call.exchange.gather(rows)

    def __iter__(self) -> Iterator[slice]:
        for start in range(0, len(self._query), TILE_TOKENS):
            yield slice(start, start + TILE_TOKENS)

    def forward(self, tile: slice) -> AttentionResult:
        return self._call.kernel.forward(self._inputs(tile))

    def backward(self, tile: slice, grad_output: Tensor, merged: AttentionResult, grad_table: Tensor) -> Tensor:
        """Return the gradient of the tile's queries, and add to the table's."""
        dout = self._folding.backward_through_output(grad_output, merged.output)
        grad_folded = self._call.kernel.backward(dout, self._inputs(tile), merged, grad_table)
        return self._folding.backward_through_query(grad_folded, self._query[tile])

    def _inputs(self, tile: slice) -> SparseInputs:
        call = self._call
        longest = min(int(call.positions[tile].max()) + 1, self._picks.shape[1])
        query = self._folding.query(self._query[tile])
        return SparseInputs(query, self.table, self._picks[tile], longest, call.heads, call.scale)


class SparseAttention(torch.autograd.Function):
    """Attends from queries [T/P, H, D] to their picks among the rows [T/P, K, W] of all ranks.

    The backward pass gathers the table again, so that what a layer holds does not grow with the number of ranks.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        rows: Tensor,
        expansion: Tensor | None,
        sinks: Tensor | None,
        picks: Tensor,
        call: SparseCall,
    ) -> Tensor:
        folding = _Unfolded() if expansion is None else _Folded(query, call.heads, expansion)
        attended = query.new_empty(*query.shape[:2], call.heads.shape.value_dim)
        lse = query.new_empty(query.shape[:2], dtype=accumulator_dtype(query.dtype))
        with torch.autocast(query.device.type, enabled=False):
            tiles = _Tiles(call, folding, query, rows, picks)
            for tile in tiles:
                attended[tile], lse[tile] = tiles.forward(tile)
            if sinks is not None:
                attended, lse = with_sinks(AttentionResult(attended, lse), sinks)
            output = folding.output(attended)
        saved_sinks = None if sinks is None else sinks.clone()  # ZeRO-3 frees the weight itself
        output_for_sinks = None if sinks is None else output
        ctx.save_for_backward(query, rows, expansion, saved_sinks, picks, attended, lse, output_for_sinks)
        ctx.call = call
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, rows, expansion, sinks, picks, attended, lse, output = ctx.saved_tensors
        call: SparseCall = ctx.call
        folding: _Folded | _Unfolded = _Unfolded()
        if expansion is not None:
            folding = _Folded(query, call.heads, expansion, wants_grad=ctx.needs_input_grad[2])
        grad_query = torch.empty_like(query)
        with torch.autocast(query.device.type, enabled=False):
            grad_sinks = None if sinks is None else sinks_gradient(sinks, grad_output, AttentionResult(output, lse))
            tiles = _Tiles(call, folding, query, rows, picks)
            grad_table = torch.zeros_like(tiles.table, dtype=lse.dtype)
            for tile in tiles:
                merged = AttentionResult(attended[tile], lse[tile])
                grad_query[tile] = tiles.backward(tile, grad_output[tile], merged, grad_table)
            del tiles
            grad_rows = call.exchange.reduce_scatter(grad_table)
        return grad_query, grad_rows, folding.grad, grad_sinks, None, None
