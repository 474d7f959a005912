"""The sizes of an indexed layer, and what its two kernels take and return."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import AttentionResult, HeadShape

NO_PICK = -1
"""Fills the places of a query that has fewer picks than others. All real picks come before it."""
TIE_BREAK = torch.finfo(torch.float32).tiny
"""An indexer's score grows by this times its key's number, which is too little to change any score but zero.

The relu leaves many scores at exactly zero, and `topk` would choose among those by the tile's width. This lets the
later key win under every layout.
"""
SCORE_TILE_QUERIES = 64
"""A GPU scores this many queries at a time, and takes as long for fewer."""


class SparseHeads(NamedTuple):
    """The heads that attend to the picks. A row of the table holds one token's key and value, for each KV head."""

    shape: HeadShape
    is_latent: bool
    """Whether the value is the start of the key, as in MLA with its one latent head. Otherwise it follows the key."""

    @property
    def value_start(self) -> int:
        return 0 if self.is_latent else self.shape.key_dim

    @property
    def row_width(self) -> int:
        return max(self.shape.key_dim, self.value_start + self.shape.value_dim)

    @property
    def token_width(self) -> int:
        """The values that the table holds for one token."""
        return self.shape.num_kv_heads * self.row_width

    def keys(self, rows: Tensor) -> Tensor:
        """Return the view of the keys in rows [..., W]."""
        return rows[..., : self.shape.key_dim]

    def values(self, rows: Tensor) -> Tensor:
        """Return the view of the values in rows [..., W]."""
        return rows[..., self.value_start : self.value_start + self.shape.value_dim]


class PickRule(NamedTuple):
    """How many tokens a query picks.

    The indexer scores *pools* of consecutive positions. A query picks among the pools that end at it or before, and
    also gets its *tail*: the tokens after the last such pool, up to itself. A pool of one token leaves no tail.
    """

    budget: int
    """The most tokens in the pools that it picks."""
    pool_size: int = 1

    @property
    def num_pools(self) -> int:
        return self.budget // self.pool_size

    @property
    def most_picks(self) -> int:
        """The tokens of the picked pools and of the longest tail. A query that sees no more picks them all."""
        return (self.num_pools + 1) * self.pool_size - 1


class IndexedSpec(NamedTuple):
    """The sizes of one indexed layer."""

    heads: SparseHeads
    rule: PickRule
    num_index_heads: int
    index_dim: int
    has_indexer: bool = True
    """Whether it finds its own picks. Otherwise it takes those of the layer before."""

    @property
    def flops_per_pick(self) -> int:
        """The operations of attention's forward pass, for a query and one of its picks."""
        shape = self.heads.shape
        return 2 * shape.num_heads * (shape.key_dim + shape.value_dim)

    @property
    def index_flops_per_pair(self) -> float:
        """The operations of the indexer, for a query and an earlier token."""
        return 2 * self.num_index_heads * self.index_dim / self.rule.pool_size if self.has_indexer else 0


class SparseInputs(NamedTuple):
    """A tile of queries, with the rows that each has picked. Every query has at least one."""

    query: Tensor  # [T, H, D], contiguous
    table: Tensor  # [N, K, W], contiguous
    picks: Tensor  # [T, S], contiguous int32
    longest: int
    """No query of the tile has more real picks than this."""
    heads: SparseHeads
    scale: float

    def count_picks(self) -> Tensor:
        """Return how many real picks each query has, as int32."""
        return (self.picks != NO_PICK).sum(1, dtype=torch.int32)


class _IndexedKernel(ABC):
    name: str
    """What the log calls it."""
    package: str | None = None
    """The package that must be installed besides torch."""

    @abstractmethod
    def fits(self, spec: IndexedSpec, device: torch.device, dtype: torch.dtype) -> bool:
        """Return whether it supports these sizes on this device."""


class SparseKernel(_IndexedKernel):
    """Computes each query's attention over its own picks."""

    fallback: "SparseKernel | None" = None
    """A kernel to which it hands the calls that are too large for it. The self-check covers that one too."""

    @abstractmethod
    def forward(self, inputs: SparseInputs) -> AttentionResult:
        """Return the output in the type of the queries, and the log-sum-exp."""

    @abstractmethod
    def backward(self, dout: Tensor, inputs: SparseInputs, merged: AttentionResult, grad_table: Tensor) -> Tensor:
        """Return the queries' gradient, and add the table's to `grad_table`, which has at least float32.

        `merged` is the result with any sinks, and `dout` is its output's gradient.
        """


class ScoreKernel(_IndexedKernel):
    """Computes the indexer's scores: for each query and key, the sum over the heads of weight x relu(query . key)."""

    @abstractmethod
    def scores(self, query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        """Return [T, n] for contiguous queries [T, H, D], weights [T, H] and keys [n, D], with `TIE_BREAK`.

        The weights and the result have at least float32. It must not hold the scores of all heads at once.
        """
