"""What every kernel takes and returns.

In shapes, T counts the tokens at hand, which are a shard's or one call's and never a whole split sample's. H counts
query heads, K counts KV heads (GQA), and D is head_dim.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.errors import counted
from llamafactory_sp.sharding.blocks import Block


class Qkv(NamedTuple):
    """Queries, keys and values, or their gradients."""

    query: Tensor  # [T, H, D]
    key: Tensor  # [T, K, D]
    value: Tensor  # [T, K, D], where D may differ from the keys'

    @property
    def head_shape(self) -> "HeadShape":
        return HeadShape(self.query.shape[1], self.key.shape[1], self.key.shape[2], self.value.shape[2])


class AttentionResult(NamedTuple):
    """Attention over some keys, with what it takes to merge that with attention over others."""

    output: Tensor  # [T, H, D]
    lse: Tensor  # [T, H], the log-sum-exp of each token's scores, in at least float32


class Softmax(NamedTuple):
    """Says how a query's product with a key becomes their score: it is scaled, and may then be capped by a tanh."""

    scale: float
    softcap: float | None = None


LATENT_DIMS = (192, 128)
"""The head_dim of DeepSeek's keys and of its values, for which the newer kernels have code of their own."""


class HeadShape(NamedTuple):
    """The heads of one attention layer. Queries have the dimension of the keys, and the output that of the values."""

    num_heads: int
    num_kv_heads: int
    key_dim: int
    value_dim: int

    def __str__(self) -> str:
        values = "" if self.value_dim == self.key_dim else f" with values of {self.value_dim}"
        return f"{counted(self.num_heads, 'head')} of {self.key_dim}{values} on {counted(self.num_kv_heads, 'KV head')}"


class HeadSpec(NamedTuple):
    """A layer's heads, with all else that decides whether a kernel can serve the layer."""

    device: torch.device
    dtype: torch.dtype
    num_heads: int
    num_kv_heads: int
    head_dim: int
    has_softcap: bool = False
    other_value_dim: int | None = None
    """The dimension of the values, where it is not `head_dim`."""

    @classmethod
    def of(cls, shape: HeadShape, device: torch.device, dtype: torch.dtype, *, has_softcap: bool = False) -> "HeadSpec":
        other_value_dim = None if shape.value_dim == shape.key_dim else shape.value_dim
        return cls(device, dtype, shape.num_heads, shape.num_kv_heads, shape.key_dim, has_softcap, other_value_dim)

    @property
    def shape(self) -> HeadShape:
        return HeadShape(self.num_heads, self.num_kv_heads, self.head_dim, self.value_dim)

    @property
    def value_dim(self) -> int:
        return self.other_value_dim or self.head_dim

    @property
    def max_dim(self) -> int:
        return max(self.head_dim, self.value_dim)

    @property
    def capability(self) -> tuple[int, int]:
        """The GPU's compute capability, such as (9, 0) for an H100. It is (0, 0) on any other device."""
        if self.device.type != "cuda":
            return (0, 0)
        return torch.cuda.get_device_capability(self.device)

    @property
    def are_aligned(self) -> bool:
        """Whether the heads' dimensions are multiples of 8, as every fused CUDA kernel requires."""
        return self.head_dim % 8 == 0 and self.value_dim % 8 == 0

    @property
    def suit_tensor_cores(self) -> bool:
        return self.dtype in (torch.float16, torch.bfloat16) and self.are_aligned


class Tiling(NamedTuple):
    """How a Triton program is launched: the queries and keys of a tile, `num_warps` and `num_stages`."""

    queries: int
    keys: int
    warps: int
    stages: int


class Kernel(ABC):
    """Computes attention for a batch of blocks.

    Its tensors hold only the tokens that `blocks.queries` and `blocks.keys` took from their shards, end to end.
    """

    name: str
    """What the log calls it."""
    option: str | None = None
    """The value of `flash_attn` that asks for it."""
    package: str | None = None
    """The package that must be installed besides torch."""
    has_window = False
    """Whether it takes blocks with a sliding window."""
    is_varlen = True
    """Whether it takes blocks of every size, and several in a call."""
    min_length = 1
    """The fewest queries and keys of a block that it takes."""
    max_grid_per_token = 16
    """A call's grid is its longest block times its count of blocks. This bounds that, for each token of the call."""
    takes_latent_dims = False
    """Whether it takes keys and values of `LATENT_DIMS` without padding."""
    serves_library_ring = False
    """Whether ring-flash-attn calls this kernel too."""

    @abstractmethod
    def fits(self, heads: HeadSpec) -> bool:
        """Return whether it supports this device, dtype and shape of heads."""

    def check_version(self) -> None:  # noqa: B027 (most have nothing to check)
        """Raise if the library has faults that the self-check's small blocks would not show."""

    def padded_dims(self, key_dim: int, value_dim: int) -> tuple[int, int]:
        """Return the dimensions to which keys and values must be padded for this kernel."""
        if self.takes_latent_dims and (key_dim, value_dim) == LATENT_DIMS:
            return LATENT_DIMS
        max_dim = max(key_dim, value_dim)
        return max_dim, max_dim

    def corner_of(self, block: Block, repeats: int = 1) -> tuple[int, int] | None:
        """Return how many of the first queries and keys it takes, if any. A layer runs the block `repeats` times."""
        return len(block.queries), len(block.keys)

    @abstractmethod
    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        """Return the result of each block's queries over that block's keys."""

    @abstractmethod
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        """Return these blocks' share of the gradients.

        `merged` is the queries' result over all keys, not only those of these blocks. `dout` is its output's gradient.
        """


def matmul_dtype(device: torch.device, otherwise: torch.dtype) -> torch.dtype:
    """Return the dtype of matrix products: autocast's while that is on, and else `otherwise`."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return otherwise


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to add up values of `dtype`: float32, or float64 for float64."""
    return torch.promote_types(dtype, torch.float32)
