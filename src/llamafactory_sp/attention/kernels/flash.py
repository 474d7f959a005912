"""The variable-length CUDA flash kernels: FlashAttention 2, 3 and 4, and torch's own.

Their public functions cannot take a merged log-sum-exp in the backward pass, so the ones beneath are called.
"""

from importlib import import_module

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import LATENT_DIMS, AttentionResult, HeadSpec, Kernel, Qkv, Softmax
from llamafactory_sp.attention.kernels.padding import pads_backward, pads_forward

Settings = dict[str, Tensor | float | None]


class _FlashKernel(Kernel):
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
            *inputs, *_lengths(blocks).values(), 0.0, blocks.causal, False, scale=softmax.scale, **_window(blocks, None)
        )
        return AttentionResult(output, lse.T)

    @pads_backward
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        # The generator state matters to dropout alone, but the operator wants the tensors.
        generator_state = dout.new_empty(2, dtype=torch.uint64), dout.new_empty((), dtype=torch.uint64)
        grads = torch.ops.aten._flash_attention_backward(
            *(dout, *inputs, *_heads_first(merged), *_lengths(blocks).values(), 0.0, blocks.causal, *generator_state),
            scale=softmax.scale,
            **_window(blocks, None),
        )
        return Qkv(*grads)


class FlashAttention2Kernel(_FlashKernel):
    name = "FlashAttention 2"
    option, package = "fa2", "flash-attn"
    serves_library_ring = True

    @pads_forward
    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        output, lse, *_ = import_module("flash_attn.flash_attn_interface")._flash_attn_varlen_forward(
            *inputs, causal=blocks.causal, dropout_p=0.0, **_settings(blocks, softmax)
        )
        return AttentionResult(output, lse.T)

    @pads_backward
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        grads = Qkv(*map(torch.empty_like, inputs))
        import_module("flash_attn.flash_attn_interface")._flash_attn_varlen_backward(
            *(dout, *inputs, *_heads_first(merged), *grads),
            causal=blocks.causal,
            dropout_p=0.0,
            alibi_slopes=None,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **_settings(blocks, softmax),
        )
        return grads


class FlashAttention3Kernel(_FlashKernel):
    """Through its torch operators, whose arguments have stayed as they are while its Python functions changed."""

    name = "FlashAttention 3"
    option, package = "fa3", "flash-attn-3"
    takes_latent_dims = True

    def fits(self, heads: HeadSpec) -> bool:
        return super().fits(heads) and heads.capability == (9, 0)

    @pads_forward
    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        import_module("flash_attn_3._C")
        output, lse, *_ = torch.ops.flash_attn_3.fwd(
            *inputs, is_causal=blocks.causal, num_splits=1, **_settings(blocks, softmax)
        )
        return AttentionResult(output, lse.T)

    @pads_backward
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        grads = Qkv(*map(torch.empty_like, inputs))
        torch.ops.flash_attn_3.bwd(
            *(dout, *inputs, *_heads_first(merged), *grads),
            is_causal=blocks.causal,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **_settings(blocks, softmax),
        )
        return grads


class FlashAttention4Kernel(_FlashKernel):
    name = "FlashAttention 4"
    option, package = "fa4", "flash-attn-4"
    takes_latent_dims = True

    def fits(self, heads: HeadSpec) -> bool:
        generation = heads.capability[0]
        widths = self.padded_dims(heads.head_dim, heads.value_dim)
        has_blackwell_width = heads.max_dim <= 128 or widths in ((256, 256), LATENT_DIMS)
        return super().fits(heads) and (generation == 9 or (generation in (10, 11) and has_blackwell_width))

    @pads_forward
    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        output, lse, *_ = import_module("flash_attn.cute.interface")._flash_attn_fwd(
            *inputs, causal=blocks.causal, return_lse=True, **_settings(blocks, softmax, no_window=None)
        )
        return AttentionResult(output, lse.T)

    @pads_backward
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        output, lse = _heads_first(merged)
        grads = import_module("flash_attn.cute.interface")._flash_attn_bwd(
            *(*inputs, output, dout, lse),
            causal=blocks.causal,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **_settings(blocks, softmax, no_window=None),
        )
        return Qkv(*grads)


def _heads_first(merged: AttentionResult) -> tuple[Tensor, Tensor]:
    return merged.output, merged.lse.T.contiguous()  # [T, H] -> [H, T]


def _lengths(blocks: BlockBatch) -> Settings:
    return {
        "cu_seqlens_q": blocks.queries.cu_seqlens,
        "cu_seqlens_k": blocks.keys.cu_seqlens,
        "max_seqlen_q": max(blocks.queries.max_seqlen, 2),  # only a bound, and 1 selects a path made for decoding
        "max_seqlen_k": blocks.keys.max_seqlen,
    }


def _window(blocks: BlockBatch, no_window: int | None) -> Settings:
    left, right = (blocks.window - 1, 0) if blocks.window else (no_window, no_window)
    return {"window_size_left": left, "window_size_right": right}


def _settings(blocks: BlockBatch, softmax: Softmax, no_window: int | None = -1) -> Settings:
    """What the three packages name alike."""
    scores: Settings = {"softmax_scale": softmax.scale, "softcap": softmax.softcap or 0.0}
    return _lengths(blocks) | _window(blocks, no_window) | scores
