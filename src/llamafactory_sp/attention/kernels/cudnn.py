"""cuDNN's attention, which comes with torch. It takes one block a call, and builds a plan for each new shape.

A plan costs up to a second and is kept for ever, so lengths are rounded down and the rest left to the next kernel.
Padding them up would waste about as much time, and copy every tensor.
"""

import torch
from torch import Tensor
from torch.backends import cuda, cudnn

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import Attended, Heads, Kernel, Qkv, Scoring
from llamafactory_sp.sharding.blocks import Block

LENGTHS_PER_DOUBLING = 16
_AREA_WORTH_A_PLAN = 2**30
_WIDEST_HEADS = {(9, 0): 256, (10, 0): 128, (10, 3): 128}  # on other cards it is slower than flash attention
_FIRST_SOUND_VERSION = 91501


class CudnnKernel(Kernel):
    name = "cuDNN"
    is_varlen = False
    least_length = 2048

    def fits(self, heads: Heads) -> bool:
        if not heads.suit_tensor_cores or heads.has_softcap or heads.width > _WIDEST_HEADS.get(heads.capability, 0):
            return False
        query, key = (
            _batched(torch.empty(128, count, heads.width, dtype=heads.dtype, device=heads.device, requires_grad=True))
            for count in (heads.query_count, heads.key_count)
        )
        # Torch's own gate knows what the operator ignores, such as a demand for determinism.
        is_allowed = cuda.can_use_cudnn_attention(cuda.SDPAParams(query, key, key, None, 0.0, True, True))
        return is_allowed and (cudnn.version() or 0) >= _FIRST_SOUND_VERSION

    def corner_of(self, block: Block) -> tuple[int, int] | None:
        if min(len(block.queries), len(block.keys)) < self.least_length:
            return None
        queries, keys = _rounded(len(block.queries)), _rounded(len(block.keys))
        # Samples and ring steps give these shapes again and again. Any other must repay its plan within one step.
        recurs = max(queries, keys) / min(queries, keys) in (1, 2)
        return (queries, keys) if recurs or queries * keys >= _AREA_WORTH_A_PLAN else None

    def forward(self, inputs: Qkv, blocks: BlockBatch, scoring: Scoring) -> Attended:
        output, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *map(_batched, inputs), None, True, 0.0, blocks.causal, False, scale=scoring.scale
        )
        return Attended(output[0].transpose(0, 1), lse.view(output.shape[1:3]).T)

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, blocks: BlockBatch, scoring: Scoring) -> Qkv:
        seed = grad_output.new_empty((), dtype=torch.int64)  # for dropout alone
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *map(_batched, (grad_output, *inputs, merged.output)),
            merged.lse.T.contiguous()[None, ..., None],  # [T, H] -> [1, H, T, 1]
            *(seed, seed, None, None, None, len(inputs.query), len(inputs.key), 0.0, blocks.causal),
            scale=scoring.scale,
        )
        return Qkv(*(grad[0].transpose(0, 1) for grad in grads))


def _rounded(length: int) -> int:
    step = max(2 ** (length.bit_length() - 1) // LENGTHS_PER_DOUBLING, 1)
    return length - length % step


def _batched(rows: Tensor) -> Tensor:
    """[T, H, D] -> [1, H, T, D], always in one layout: a plan misreads an output that is laid out in another way."""
    return rows.contiguous().view(-1).view(1, *rows.shape).transpose(1, 2)
