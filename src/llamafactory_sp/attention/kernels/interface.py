"""What every kernel takes and returns. T counts rows, H query heads, K key heads and D is a head's width."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.sharding.blocks import Block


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


class Heads(NamedTuple):
    """What decides whether a kernel can serve a layer."""

    device: torch.device
    dtype: torch.dtype
    query_count: int
    key_count: int
    width: int
    has_softcap: bool = False

    @property
    def capability(self) -> tuple[int, int]:
        return torch.cuda.get_device_capability(self.device) if self.device.type == "cuda" else (0, 0)

    @property
    def suit_tensor_cores(self) -> bool:
        return self.dtype in (torch.float16, torch.bfloat16) and self.width % 8 == 0


class Kernel(ABC):
    """Tensors arrive as the rows that `blocks.queries` and `blocks.keys` took from their shards."""

    name: str
    package: str | None = None
    """What must be installed besides torch."""
    has_window = False
    is_varlen = True
    """Whether it takes any blocks, several in a call."""
    least_length = 1

    @abstractmethod
    def fits(self, heads: Heads) -> bool: ...

    def check_version(self) -> None:  # noqa: B027 (most have nothing to check)
        """Raises if the library has faults that the self-check's small blocks would not show."""

    def corner_of(self, block: Block) -> tuple[int, int] | None:
        """How many of the first queries and keys it takes, if any."""
        return len(block.queries), len(block.keys)

    @abstractmethod
    def forward(self, inputs: Qkv, blocks: BlockBatch, scoring: Scoring) -> Attended: ...

    @abstractmethod
    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, blocks: BlockBatch, scoring: Scoring) -> Qkv:
        """These blocks' share of the gradients. `merged` is the result over all keys, not just over these."""


def matmul_dtype(device: torch.device, otherwise: torch.dtype) -> torch.dtype:
    """Autocast's, while it is on."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else otherwise


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
