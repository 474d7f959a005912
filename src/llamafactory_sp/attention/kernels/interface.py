"""What every kernel takes and returns. T counts rows, H query heads, K key heads and D is a head's width."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from llamafactory_sp.attention.schedule import BlockBatch


class Qkv(NamedTuple):
    """Queries, keys and values, or their gradients."""

    query: Tensor  # [T, H, D]
    key: Tensor  # [T, K, D]
    value: Tensor  # [T, K, D]


class Attended(NamedTuple):
    output: Tensor  # [T, H, D]
    lse: Tensor  # [T, H], the log-sum-exp of each row's scores, in float32 or wider


class Scoring(NamedTuple):
    """From a query's product with a key to their score."""

    scale: float
    softcap: float | None = None


class Kernel(Protocol):
    """Tensors arrive as the rows that `blocks.queries` and `blocks.keys` took from their shards."""

    name: str

    def forward(self, inputs: Qkv, blocks: BlockBatch, scoring: Scoring) -> Attended: ...

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, blocks: BlockBatch, scoring: Scoring) -> Qkv:
        """These blocks' share of the gradients. `merged` is the result over all keys, not just over these."""
        ...


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
