"""cuDNN's attention, which comes with torch. It takes one block a call, and builds a plan for each new shape.

A plan costs up to a second and is kept for ever, so lengths are rounded down and the rest left to the next kernel.
Padding them up would waste about as much time, and copy every tensor.
"""

from collections import Counter

import torch
from torch import Tensor
from torch.backends import cuda, cudnn

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import LATENT_DIMS, AttentionResult, HeadSpec, Kernel, Qkv, Softmax
from llamafactory_sp.attention.kernels.padding import pads_backward, pads_forward
from llamafactory_sp.sharding.blocks import Block

LENGTHS_PER_DOUBLING = 16
EXPECTED_RETURNS = 16
"""Samples' lengths round to so few shapes that a run of some hundred samples meets each about this often."""
_WIDEST_HEADS = {(9, 0): 256, (10, 0): 128, (10, 3): 128}  # on other cards it is slower than flash attention
_FIRST_SOUND_VERSION = 91501


class CudnnKernel(Kernel):
    name = "cuDNN"
    option = "cudnn"
    is_varlen = False
    min_length = 2048
    takes_latent_dims = True
    area_worth_a_plan = 2**28
    """Pairs of query and key. By reported rates, flash attention loses about a plan's time on these in an 8B model."""

    def __init__(self) -> None:
        self._area_met: Counter[tuple[int, int, bool]] = Counter()

    def fits(self, heads: HeadSpec) -> bool:
        if not heads.suit_tensor_cores or heads.has_softcap or heads.capability not in _WIDEST_HEADS:
            return False
        key_dim, value_dim = self.padded_dims(heads.head_dim, heads.value_dim)
        if key_dim > _WIDEST_HEADS[heads.capability] and (key_dim, value_dim) != LATENT_DIMS:
            return False

        def example(count: int, width: int) -> Tensor:
            return _batched(torch.empty(128, count, width, dtype=heads.dtype, device=heads.device, requires_grad=True))

        query = example(heads.num_heads, key_dim)
        key = example(heads.num_kv_heads, key_dim)
        value = example(heads.num_kv_heads, value_dim)
        # Torch's own gate knows what the operator ignores, such as a demand for determinism.
        return cuda.can_use_cudnn_attention(cuda.SDPAParams(query, key, value, None, 0.0, True, True))

    def check_version(self) -> None:
        if (version := cudnn.version() or 0) < _FIRST_SOUND_VERSION:
            raise RuntimeError(f"version {version} mishandles some lengths. An old one on the system may hide torch's.")

    def corner_of(self, block: Block, repeats: int = 1) -> tuple[int, int] | None:
        """A shape is left to the next kernel until the work that it has met, or can expect, repays a plan."""
        if min(len(block.queries), len(block.keys)) < self.min_length:
            return None
        queries = _rounded(len(block.queries))
        keys = _rounded(len(block.keys))
        shape = (queries, keys, block.causal)
        self._area_met[shape] += repeats * queries * keys // (2 if block.causal else 1)
        expected_area = self._area_met[shape]
        if _comes_from_one_length(queries, keys):
            expected_area *= EXPECTED_RETURNS
        return (queries, keys) if expected_area >= self.area_worth_a_plan else None

    @pads_forward
    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        output, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *map(_batched, inputs), None, True, 0.0, blocks.causal, False, scale=softmax.scale
        )
        return AttentionResult(output[0].transpose(0, 1), lse.view(output.shape[1:3]).T)

    @pads_backward
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        seed = dout.new_empty((), dtype=torch.int64)  # for dropout alone
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *map(_batched, (dout, *inputs, merged.output)),
            merged.lse.T.clone(memory_format=torch.contiguous_format)[None, ..., None],  # aligned, and [1, H, T, 1]
            *(seed, seed, None, None, None, len(inputs.query), len(inputs.key), 0.0, blocks.causal),
            scale=softmax.scale,
        )
        return Qkv(*(grad[0].transpose(0, 1) for grad in grads))


def _comes_from_one_length(queries: int, keys: int) -> bool:
    """Whether a plain sample gives this shape, whole or in the ring. A tree's shapes are too many to count on."""
    return max(queries, keys) in (min(queries, keys), 2 * min(queries, keys))


def _rounded(length: int) -> int:
    step = max(2 ** (length.bit_length() - 1) // LENGTHS_PER_DOUBLING, 1)
    return length - length % step


def _batched(tokens: Tensor) -> Tensor:
    """[T, H, D] -> [1, H, T, D], always in one layout: a plan misreads an output that is laid out in another way."""
    return tokens.contiguous().view(-1).view(1, *tokens.shape).transpose(1, 2)
