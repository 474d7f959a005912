"""Indexed attention for one rank and one micro-batch. This is what a model's indexed layers call."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.attention.indexed.attending import SparseAttention, SparseCall
from llamafactory_sp.attention.indexed.gathering import TableExchange
from llamafactory_sp.attention.indexed.interface import PickRule, ScoreKernel, SparseHeads, SparseKernel
from llamafactory_sp.attention.indexed.picking import Picker
from llamafactory_sp.attention.indexed.plain import PlainScoreKernel, PlainSparseKernel
from llamafactory_sp.attention.kernels.interface import HeadShape, accumulator_dtype, matmul_dtype
from llamafactory_sp.distributed.peers import Peers
from llamafactory_sp.sharding.key_table import KeyTable

PLAIN_SCORES = PlainScoreKernel()
PLAIN_SPARSE = PlainSparseKernel()


class IndexedKernels(NamedTuple):
    """The kernels that a run has chosen for its indexed layers."""

    score: ScoreKernel = PLAIN_SCORES
    sparse: Mapping[SparseHeads, SparseKernel] = {}
    """Heads that are not in here get the plain kernel."""


class Index(NamedTuple):
    """What an indexer computes for each token of a shard."""

    query: Tensor  # [T/P, H, D]
    weights: Tensor  # [T/P, H]
    """The weight of each head in a score. A positive factor on all of them changes no pick, and can be left out."""
    key: Tensor  # [T/P, D], or with `pool` whatever that takes
    pool: Callable[[Tensor], Tensor] | None = None
    """Makes each pool's key from those of its tokens: [pools, pool size, ...] -> [pools, D]."""


class ShardIndexing:
    """All ranks of a group call each method together."""

    def __init__(
        self, layout: KeyTable, peers_by_part: Sequence[Peers], kernels: IndexedKernels, device: torch.device
    ) -> None:
        self._layout = layout
        self._kernels = kernels
        self._exchange = TableExchange(layout, peers_by_part, device)
        self._positions = layout.token_positions()
        self._pickers: dict[PickRule, Picker] = {}

    @torch.no_grad()
    def pick(self, index: Index, rule: PickRule) -> Tensor:
        """Return the rows [T/P, S] of the table that each query attends to."""
        device = index.query.device
        if rule not in self._pickers:
            self._pickers[rule] = Picker(self._layout, rule, self._kernels.score, device)
        picker = self._pickers[rule]
        dtype = matmul_dtype(device, index.query.dtype)
        if index.pool:
            keys = index.pool(self._exchange.gather(index.key)[picker.pool_members]).to(dtype).contiguous()
        else:
            keys = self._exchange.gather(index.key.to(dtype))
        query = index.query.to(dtype).contiguous()
        weights = index.weights.to(accumulator_dtype(dtype)).contiguous()
        with torch.autocast(device.type, enabled=False):
            return picker.pick(query, weights, keys)

    def attend(
        self,
        query: Tensor,
        rows: Tensor,
        picks: Tensor,
        scale: float,
        *,
        expansion: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attend to the picks, differentiably: [T/P, H, D] -> [T/P, H, D].

        `rows` [T/P, K, W] holds each token's key and then its value. With an `expansion` [H, key and value, C] it holds
        the token's C latent values and then the rotated part of its key, which is the end of each head's key.
        """
        dtype = matmul_dtype(query.device, query.dtype)
        _, num_heads, query_dim = query.shape
        _, num_kv_heads, row_width = rows.shape
        if expansion is None:
            heads = SparseHeads(HeadShape(num_heads, num_kv_heads, query_dim, row_width - query_dim), is_latent=False)
        else:
            heads = SparseHeads(HeadShape(num_heads, 1, row_width, expansion.shape[2]), is_latent=True)
            expansion = expansion.to(dtype).contiguous()
        call = SparseCall(heads, self._kernels.sparse.get(heads, PLAIN_SPARSE), self._exchange, self._positions, scale)
        return SparseAttention.apply(query.to(dtype), rows.to(dtype), expansion, sinks, picks, call)
