"""The variable-length CUDA flash kernels: FlashAttention 2, 3 and 4, and torch's own.

Their public functions cannot take a merged log-sum-exp in the backward pass, so the ones beneath are called.
"""

from importlib import import_module

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import LATENT_DIMS, AttentionResult, HeadSpec, Kernel, Qkv, Softmax
from llamafactory_sp.attention.kernels.padding import pads_backward, pads_forward

Arguments = dict[str, Tensor | float | None]
"""Keyword arguments of a library's function."""


class _FlashKernel(Kernel):
    """What the four share. Each gives and takes its log-sum-exp as [H, T], which is the transpose of ours."""

    has_window = True

    def fits(self, heads: HeadSpec) -> bool:
        return heads.suit_tensor_cores and heads.max_dim <= 256 and heads.capability >= (8, 0)


class TorchFlashKernel(_FlashKernel):
    name = "torch CUDA flash attention"

    def fits(self, heads: HeadSpec) -> bool:
        return super().fits(heads) and not heads.has_softcap

    @pads_forward
    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        output, lse, *_ = torch.ops.aten._flash_attention_forward(
            *inputs,
            *_lengths(blocks).values(),
            0.0,  # dropout_p
            blocks.causal,
            False,  # return_debug_mask
            scale=softmax.scale,
            **_window(blocks, no_window=None),
        )
        return AttentionResult(output, lse.T)

    @pads_backward
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        # The generator state matters to dropout alone, but the operator wants the tensors.
        rng_state = dout.new_empty(2, dtype=torch.uint64)
        unused = dout.new_empty((), dtype=torch.uint64)
        grads = torch.ops.aten._flash_attention_backward(
            dout,
            *inputs,
            merged.output,
            _heads_first(merged.lse),
            *_lengths(blocks).values(),
            0.0,  # dropout_p
            blocks.causal,
            rng_state,
            unused,
            scale=softmax.scale,
            **_window(blocks, no_window=None),
        )
        return Qkv(*grads)


class FlashAttention2Kernel(_FlashKernel):
    name = "FlashAttention 2"
    option = "fa2"
    package = "flash-attn"
    serves_library_ring = True

    @pads_forward
    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        library = import_module("flash_attn.flash_attn_interface")
        output, lse, *_ = library._flash_attn_varlen_forward(
            *inputs, causal=blocks.causal, dropout_p=0.0, **_common_arguments(blocks, softmax)
        )
        return AttentionResult(output, lse.T)

    @pads_backward
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        library = import_module("flash_attn.flash_attn_interface")
        grads = Qkv(*map(torch.empty_like, inputs))
        library._flash_attn_varlen_backward(
            dout,
            *inputs,
            merged.output,
            _heads_first(merged.lse),
            *grads,
            causal=blocks.causal,
            dropout_p=0.0,
            alibi_slopes=None,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **_common_arguments(blocks, softmax),
        )
        return grads


class FlashAttention3Kernel(_FlashKernel):
    """Calls the package's torch operators, whose arguments have stayed as they are while its functions changed."""

    name = "FlashAttention 3"
    option = "fa3"
    package = "flash-attn-3"
    takes_latent_dims = True

    def fits(self, heads: HeadSpec) -> bool:
        return super().fits(heads) and heads.capability == (9, 0)

    @pads_forward
    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        import_module("flash_attn_3._C")  # which registers the operators
        output, lse, *_ = torch.ops.flash_attn_3.fwd(
            *inputs, is_causal=blocks.causal, num_splits=1, **_common_arguments(blocks, softmax)
        )
        return AttentionResult(output, lse.T)

    @pads_backward
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        grads = Qkv(*map(torch.empty_like, inputs))
        torch.ops.flash_attn_3.bwd(
            dout,
            *inputs,
            merged.output,
            _heads_first(merged.lse),
            *grads,
            is_causal=blocks.causal,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **_common_arguments(blocks, softmax),
        )
        return grads


class FlashAttention4Kernel(_FlashKernel):
    name = "FlashAttention 4"
    option = "fa4"
    package = "flash-attn-4"
    takes_latent_dims = True

    def fits(self, heads: HeadSpec) -> bool:
        if not super().fits(heads):
            return False
        generation = heads.capability[0]
        if generation in (10, 11):  # Blackwell
            dims = self.padded_dims(heads.head_dim, heads.value_dim)
            return heads.max_dim <= 128 or dims in ((256, 256), LATENT_DIMS)
        return generation == 9  # Hopper

    @pads_forward
    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        library = import_module("flash_attn.cute.interface")
        output, lse, *_ = library._flash_attn_fwd(
            *inputs, causal=blocks.causal, return_lse=True, **_common_arguments(blocks, softmax, no_window=None)
        )
        return AttentionResult(output, lse.T)

    @pads_backward
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        library = import_module("flash_attn.cute.interface")
        grads = library._flash_attn_bwd(
            *inputs,
            merged.output,
            dout,
            _heads_first(merged.lse),
            causal=blocks.causal,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **_common_arguments(blocks, softmax, no_window=None),
        )
        return Qkv(*grads)


def _heads_first(lse: Tensor) -> Tensor:
    return lse.T.contiguous()  # [T, H] -> [H, T]


def _lengths(blocks: BlockBatch) -> Arguments:
    return {
        "cu_seqlens_q": blocks.queries.cu_seqlens,
        "cu_seqlens_k": blocks.keys.cu_seqlens,
        "max_seqlen_q": max(blocks.queries.max_seqlen, 2),  # only a bound, and 1 selects a path made for decoding
        "max_seqlen_k": blocks.keys.max_seqlen,
    }


def _window(blocks: BlockBatch, no_window: int | None) -> Arguments:
    """Return the window's arguments. `no_window` is the value by which the library means that there is none."""
    if not blocks.window:
        return {"window_size_left": no_window, "window_size_right": no_window}
    return {"window_size_left": blocks.window - 1, "window_size_right": 0}


def _common_arguments(blocks: BlockBatch, softmax: Softmax, no_window: int | None = -1) -> Arguments:
    """Return the arguments that FlashAttention 2, 3 and 4 name alike."""
    scores: Arguments = {"softmax_scale": softmax.scale, "softcap": softmax.softcap or 0.0}
    return _lengths(blocks) | _window(blocks, no_window) | scores
