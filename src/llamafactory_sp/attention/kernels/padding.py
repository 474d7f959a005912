"""Pads keys or values with zeros, for kernels that need both to have the same head_dim.

The padding lasts for one call, so no transfer carries it.
"""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import AttentionResult, Kernel, Qkv, Softmax

K = TypeVar("K", bound=Kernel)
Forward = Callable[[K, Qkv, BlockBatch, Softmax], AttentionResult]
Backward = Callable[[K, Tensor, Qkv, AttentionResult, BlockBatch, Softmax], Qkv]


def pads_forward(forward: Forward[K]) -> Forward[K]:
    """Decorate a kernel's `forward`, so that it only meets the dimensions that `Kernel.padded_dims` gives."""

    @wraps(forward)
    def call(kernel: K, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        output, lse = forward(kernel, _padded_inputs(kernel, inputs), blocks, softmax)
        return AttentionResult(_trimmed(output, inputs.value), lse)

    return call


def pads_backward(backward: Backward[K]) -> Backward[K]:
    """Decorate a kernel's `backward`, as `pads_forward` does its `forward`."""

    @wraps(backward)
    def call(
        kernel: K, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax
    ) -> Qkv:
        padded = _padded_inputs(kernel, inputs)
        value_dim = padded.value.shape[-1]
        merged = AttentionResult(_padded(merged.output, value_dim), merged.lse)
        grads = backward(kernel, _padded(dout, value_dim), padded, merged, blocks, softmax)
        return Qkv(*map(_trimmed, grads, inputs))

    return call


def _padded_inputs(kernel: Kernel, inputs: Qkv) -> Qkv:
    key_dim, value_dim = kernel.padded_dims(inputs.key.shape[-1], inputs.value.shape[-1])
    return Qkv(_padded(inputs.query, key_dim), _padded(inputs.key, key_dim), _padded(inputs.value, value_dim))


def _padded(heads: Tensor, dim: int) -> Tensor:
    if heads.shape[-1] == dim:
        return heads
    return functional.pad(heads, (0, dim - heads.shape[-1]))


def _trimmed(heads: Tensor, like: Tensor) -> Tensor:
    return heads[..., : like.shape[-1]]
