"""Torch's memory-efficient attention. It is slower than flash attention, but takes any head_dim, and float32."""

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import AttentionResult, HeadSpec, Kernel, Qkv, Softmax

_MIN_CAPABILITY = {torch.bfloat16: (8, 0), torch.float16: (7, 0), torch.float32: (7, 0)}
_NO_MASK = 0
_CAUSAL_MASK = 1
_LSE_ALIGNMENT = 32  # the log-sum-exp is [blocks, H, longest block], and its rows are padded to a multiple of this


class EfficientKernel(Kernel):
    name = "torch memory-efficient attention"
    max_grid_per_token = 2  # the backward pass takes a float32 workspace of the longest block's size for each block

    def fits(self, heads: HeadSpec) -> bool:
        if heads.dtype not in _MIN_CAPABILITY or heads.has_softcap:
            return False
        return heads.are_aligned and heads.capability >= _MIN_CAPABILITY[heads.dtype]

    def padded_dims(self, key_dim: int, value_dim: int) -> tuple[int, int]:
        return key_dim, value_dim

    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        output, padded_lse, *_ = torch.ops.aten._efficient_attention_forward(
            *_batched(inputs),
            bias=None,
            **_lengths(blocks),
            dropout_p=0.0,
            custom_mask_type=_mask_type(blocks),
            compute_log_sumexp=True,
            scale=softmax.scale,
        )
        block, offset = blocks.queries.blocks_and_offsets
        return AttentionResult(output[0], padded_lse[block, :, offset])

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        seed = torch.empty((), dtype=torch.int64)  # only dropout reads it
        grad_query, grad_key, grad_value, _ = torch.ops.aten._efficient_attention_backward(
            dout[None],
            *_batched(inputs),
            bias=None,
            out=merged.output.contiguous()[None],
            **_lengths(blocks),
            logsumexp=_padded_lse(merged.lse, blocks),
            dropout_p=0.0,
            philox_seed=seed,
            philox_offset=seed,
            custom_mask_type=_mask_type(blocks),
            bias_requires_grad=False,
            scale=softmax.scale,
        )
        num_kv_heads = inputs.key.shape[1]
        return Qkv(grad_query[0], _sum_repeats(grad_key[0], num_kv_heads), _sum_repeats(grad_value[0], num_kv_heads))


def _batched(inputs: Qkv) -> Qkv:
    """Return [1, T, H, D] tensors. Each query head gets its own copy of its KV head, as torch 2.11 has no GQA here."""
    num_heads = inputs.query.shape[1]
    return Qkv(*(_repeated(tensor, num_heads)[None] for tensor in inputs))


def _repeated(heads: Tensor, num_heads: int) -> Tensor:
    repeats = num_heads // heads.shape[1]
    return heads[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2).contiguous()  # [T, K, D] -> [T, H, D]


def _sum_repeats(grad: Tensor, num_kv_heads: int) -> Tensor:
    """Return the gradient of the KV heads, from that of their copies."""
    if grad.shape[1] == num_kv_heads:
        return grad
    return grad.unflatten(1, (num_kv_heads, -1)).sum(2)  # [T, H, D] -> [T, K, D]


def _padded_lse(lse: Tensor, blocks: BlockBatch) -> Tensor:
    """Lay the log-sum-exp out as the forward pass does. Infinity gives the rows of padding no weight."""
    row_length = -(-blocks.queries.max_seqlen // _LSE_ALIGNMENT) * _LSE_ALIGNMENT
    padded = lse.new_full((len(blocks), lse.shape[1], row_length), torch.inf)
    block, offset = blocks.queries.blocks_and_offsets
    padded[block, :, offset] = lse
    return padded


def _lengths(blocks: BlockBatch) -> dict[str, Tensor | int]:
    return {
        "cu_seqlens_q": blocks.queries.cu_seqlens,
        "cu_seqlens_k": blocks.keys.cu_seqlens,
        "max_seqlen_q": blocks.queries.max_seqlen,
        "max_seqlen_k": blocks.keys.max_seqlen,
    }


def _mask_type(blocks: BlockBatch) -> int:
    return _CAUSAL_MASK if blocks.causal else _NO_MASK
