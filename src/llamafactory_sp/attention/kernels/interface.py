"""What every kernel takes and returns. T counts tokens, H query heads and K KV heads (GQA), and D is head_dim."""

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


class AttentionResult(NamedTuple):
    output: Tensor  # [T, H, D]
    lse: Tensor  # [T, H], the log-sum-exp of each token's scores, in float32 or wider


class Softmax(NamedTuple):
    """From a query's product with a key to their score."""

    scale: float
    softcap: float | None = None


class HeadSpec(NamedTuple):
    """What decides whether a kernel can serve a layer."""

    device: torch.device
    dtype: torch.dtype
    num_heads: int
    num_kv_heads: int
    head_dim: int
    has_softcap: bool = False

    @property
    def capability(self) -> tuple[int, int]:
        return torch.cuda.get_device_capability(self.device) if self.device.type == "cuda" else (0, 0)

    @property
    def suit_tensor_cores(self) -> bool:
        return self.dtype in (torch.float16, torch.bfloat16) and self.head_dim % 8 == 0


class Kernel(ABC):
    """Tensors arrive as the tokens that `blocks.queries` and `blocks.keys` took from their shards."""

    name: str
    option: str | None = None
    """The value of `flash_attn` that asks for it."""
    package: str | None = None
    """What must be installed besides torch."""
    has_window = False
    is_varlen = True
    """Whether it takes any blocks, several in a call."""
    least_length = 1
    serves_library_ring = False
    """Whether ring-flash-attn calls this kernel too."""

    @abstractmethod
    def fits(self, heads: HeadSpec) -> bool: ...

    def check_version(self) -> None:  # noqa: B027 (most have nothing to check)
        """Raises if the library has faults that the self-check's small blocks would not show."""

    def corner_of(self, block: Block) -> tuple[int, int] | None:
        """How many of the first queries and keys it takes, if any."""
        return len(block.queries), len(block.keys)

    @abstractmethod
    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult: ...

    @abstractmethod
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        """These blocks' share of the gradients. `dout` is the output's, and `merged` the result over all keys."""


def matmul_dtype(device: torch.device, otherwise: torch.dtype) -> torch.dtype:
    """Autocast's, while it is on."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else otherwise


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
