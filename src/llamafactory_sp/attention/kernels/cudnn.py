"""cuDNN's attention, which comes with torch. It takes one block a call, and builds a plan for each new shape.

A plan costs up to a second and is kept for ever, so lengths are rounded down and the rest left to the next kernel.
Padding them up would waste about as much time, and copy every tensor.
"""

from collections import Counter

import torch
from torch import Tensor
from torch.backends import cuda, cudnn

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import AttentionResult, HeadSpec, Kernel, Qkv, Softmax
from llamafactory_sp.sharding.blocks import Block

LENGTHS_PER_DOUBLING = 16
_WIDEST_HEADS = {(9, 0): 256, (10, 0): 128, (10, 3): 128}  # on other cards it is slower than flash attention
_FIRST_SOUND_VERSION = 91501


class CudnnKernel(Kernel):
    name = "cuDNN"
    option = "cudnn"
    is_varlen = False
    least_length = 2048
    area_worth_a_plan = 2**28
    """Pairs of query and key. By reported rates, flash attention loses about a plan's time on these in an 8B model."""

    def __init__(self) -> None:
        self._area_met: Counter[tuple[int, int, bool]] = Counter()

    def fits(self, heads: HeadSpec) -> bool:
        if not heads.suit_tensor_cores or heads.has_softcap or heads.head_dim > _WIDEST_HEADS.get(heads.capability, 0):
            return False
        query, key = (
            _batched(
                torch.empty(128, count, heads.head_dim, dtype=heads.dtype, device=heads.device, requires_grad=True)
            )
            for count in (heads.num_heads, heads.num_kv_heads)
        )
        # Torch's own gate knows what the operator ignores, such as a demand for determinism.
        return cuda.can_use_cudnn_attention(cuda.SDPAParams(query, key, key, None, 0.0, True, True))

    def check_version(self) -> None:
        if (version := cudnn.version() or 0) < _FIRST_SOUND_VERSION:
            raise RuntimeError(f"version {version} mishandles some lengths. An old one on the system may hide torch's.")

    def corner_of(self, block: Block) -> tuple[int, int] | None:
        """A shape is left to the next kernel until it has come up often enough to have repaid a plan."""
        if min(len(block.queries), len(block.keys)) < self.least_length:
            return None
        queries, keys = _rounded(len(block.queries)), _rounded(len(block.keys))
        self._area_met[queries, keys, block.causal] += queries * keys // (2 if block.causal else 1)
        return (queries, keys) if self._area_met[queries, keys, block.causal] >= self.area_worth_a_plan else None

    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        output, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *map(_batched, inputs), None, True, 0.0, blocks.causal, False, scale=softmax.scale
        )
        return AttentionResult(output[0].transpose(0, 1), lse.view(output.shape[1:3]).T)

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        seed = dout.new_empty((), dtype=torch.int64)  # for dropout alone
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *map(_batched, (dout, *inputs, merged.output)),
            merged.lse.T.clone(memory_format=torch.contiguous_format)[None, ..., None],  # aligned, and [1, H, T, 1]
            *(seed, seed, None, None, None, len(inputs.query), len(inputs.key), 0.0, blocks.causal),
            scale=softmax.scale,
        )
        return Qkv(*(grad[0].transpose(0, 1) for grad in grads))


def _rounded(length: int) -> int:
    step = max(2 ** (length.bit_length() - 1) // LENGTHS_PER_DOUBLING, 1)
    return length - length % step


def _batched(tokens: Tensor) -> Tensor:
    """[T, H, D] -> [1, H, T, D], always in one layout: a plan misreads an output that is laid out in another way."""
    return tokens.contiguous().view(-1).view(1, *tokens.shape).transpose(1, 2)
