"""cuDNN's attention, which comes with torch. It takes one block a call, and builds an execution plan for each shape.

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
"""Lengths are rounded down to this many values between one power of two and the next."""
EXPECTED_REUSES = 16
"""Samples' lengths round to so few shapes that a run of some hundred samples meets each about this often."""
_MAX_HEAD_DIM = {(9, 0): 256, (10, 0): 128, (10, 3): 128}  # on other cards it is slower than flash attention
_FIRST_SOUND_VERSION = 91501


class CudnnKernel(Kernel):
    name = "cuDNN"
    option = "cudnn"
    is_varlen = False
    min_length = 2048
    takes_latent_dims = True
    area_worth_a_plan = 2**28
    """The number of query-key pairs on which, by reported rates, cuDNN saves an 8B model the time of a plan."""

    def __init__(self) -> None:
        self._area_seen: Counter[tuple[int, int, bool]] = Counter()

    def fits(self, heads: HeadSpec) -> bool:
        if not heads.suit_tensor_cores or heads.has_softcap or heads.capability not in _MAX_HEAD_DIM:
            return False
        key_dim, value_dim = self.padded_dims(heads.head_dim, heads.value_dim)
        if key_dim > _MAX_HEAD_DIM[heads.capability] and (key_dim, value_dim) != LATENT_DIMS:
            return False

        def example(num_heads: int, dim: int) -> Tensor:
            tokens = torch.empty(128, num_heads, dim, dtype=heads.dtype, device=heads.device, requires_grad=True)
            return _batched(tokens)

        query = example(heads.num_heads, key_dim)
        key = example(heads.num_kv_heads, key_dim)
        value = example(heads.num_kv_heads, value_dim)
        # Torch's own gate knows what the operator ignores, such as a demand for determinism.
        call = cuda.SDPAParams(query, key, value, None, 0.0, True, True)  # no mask, no dropout, causal, with GQA
        return cuda.can_use_cudnn_attention(call)

    def check_version(self) -> None:
        version = cudnn.version() or 0
        if version < _FIRST_SOUND_VERSION:
            raise RuntimeError(f"version {version} mishandles some lengths. An old one on the system may hide torch's.")

    def corner_of(self, block: Block, repeats: int = 1) -> tuple[int, int] | None:
        """Return the rounded shape, once the work that it has seen or can expect repays a plan. Until then, decline."""
        if min(len(block.queries), len(block.keys)) < self.min_length:
            return None
        queries = _rounded(len(block.queries))
        keys = _rounded(len(block.keys))
        shape = (queries, keys, block.causal)
        area = repeats * queries * keys
        if block.causal:
            area //= 2
        self._area_seen[shape] += area

        expected_area = self._area_seen[shape]
        if _comes_from_one_length(queries, keys):
            expected_area *= EXPECTED_REUSES
        if expected_area < self.area_worth_a_plan:
            return None
        return queries, keys

    @pads_forward
    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        output, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *map(_batched, inputs),
            None,  # attn_bias
            True,  # compute_log_sumexp
            0.0,  # dropout_p
            blocks.causal,
            False,  # return_debug_mask
            scale=softmax.scale,
        )
        _, num_heads, num_queries, _ = output.shape
        return AttentionResult(_unbatched(output), lse.view(num_heads, num_queries).T)

    @pads_backward
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        seed = dout.new_empty((), dtype=torch.int64)  # only dropout reads it
        # It is always copied, since cuDNN needs aligned memory: [T, H] -> [1, H, T, 1].
        lse = merged.lse.T.clone(memory_format=torch.contiguous_format)[None, ..., None]
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *map(_batched, (dout, *inputs, merged.output)),
            lse,
            seed,  # philox_seed
            seed,  # philox_offset
            None,  # attn_bias
            None,  # cum_seq_q
            None,  # cum_seq_k
            len(inputs.query),
            len(inputs.key),
            0.0,  # dropout_p
            blocks.causal,
            scale=softmax.scale,
        )
        return Qkv(*map(_unbatched, grads))


def _comes_from_one_length(queries: int, keys: int) -> bool:
    """Return whether a plain sample gives this shape, whole or in the ring. A tree's are too many to count on."""
    shorter, longer = sorted((queries, keys))
    return longer in (shorter, 2 * shorter)


def _rounded(length: int) -> int:
    power_of_two_below = 2 ** (length.bit_length() - 1)
    step = max(power_of_two_below // LENGTHS_PER_DOUBLING, 1)
    return length - length % step


def _batched(tokens: Tensor) -> Tensor:
    """Turn [T, H, D] into [1, H, T, D], always with the same strides. A plan misreads an output with other ones."""
    return tokens.contiguous().view(-1).view(1, *tokens.shape).transpose(1, 2)


def _unbatched(batch: Tensor) -> Tensor:
    return batch[0].transpose(0, 1)  # [1, H, T, D] -> [T, H, D]
