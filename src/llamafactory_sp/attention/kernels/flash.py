"""The variable-length CUDA flash kernels: FlashAttention 2, 3 and 4, and torch's own.

Their public functions cannot take a merged log-sum-exp in the backward pass, so the ones beneath are called.
"""

from importlib import import_module

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import Attended, Heads, Kernel, Qkv, Scoring

Settings = dict[str, Tensor | float | None]


class _FlashKernel(Kernel):
    has_window = True

    def fits(self, heads: Heads) -> bool:
        return heads.suit_tensor_cores and heads.width <= 256 and heads.capability >= (8, 0)


class TorchFlashKernel(_FlashKernel):
    name = "torch CUDA flash attention"

    def fits(self, heads: Heads) -> bool:
        return super().fits(heads) and not heads.has_softcap

    def forward(self, inputs: Qkv, blocks: BlockBatch, scoring: Scoring) -> Attended:
        output, lse, *_ = torch.ops.aten._flash_attention_forward(
            *inputs, *_lengths(blocks).values(), 0.0, blocks.causal, False, scale=scoring.scale, **_window(blocks, None)
        )
        return Attended(output, lse.T)

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, blocks: BlockBatch, scoring: Scoring) -> Qkv:
        # The generator state matters to dropout alone, but the operator wants the tensors.
        generator_state = grad_output.new_empty(2, dtype=torch.uint64), grad_output.new_empty((), dtype=torch.uint64)
        return Qkv(
            *torch.ops.aten._flash_attention_backward(
                grad_output,
                *inputs,
                *_heads_first(merged),
                *_lengths(blocks).values(),
                0.0,
                blocks.causal,
                *generator_state,
                scale=scoring.scale,
                **_window(blocks, None),
            )
        )


class FlashAttention2Kernel(_FlashKernel):
    name = "FlashAttention 2"
    package = "flash-attn"

    def forward(self, inputs: Qkv, blocks: BlockBatch, scoring: Scoring) -> Attended:
        output, lse, *_ = import_module("flash_attn.flash_attn_interface")._flash_attn_varlen_forward(
            *inputs, causal=blocks.causal, dropout_p=0.0, **_settings(blocks, scoring)
        )
        return Attended(output, lse.T)

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, blocks: BlockBatch, scoring: Scoring) -> Qkv:
        grads = Qkv(*map(torch.empty_like, inputs))
        import_module("flash_attn.flash_attn_interface")._flash_attn_varlen_backward(
            *(grad_output, *inputs, *_heads_first(merged), *grads),
            causal=blocks.causal,
            dropout_p=0.0,
            alibi_slopes=None,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **_settings(blocks, scoring),
        )
        return grads


class FlashAttention3Kernel(_FlashKernel):
    """Through its torch operators, whose arguments have stayed as they are while its Python functions changed."""

    name = "FlashAttention 3"
    package = "flash-attn-3"

    def fits(self, heads: Heads) -> bool:
        return super().fits(heads) and heads.capability == (9, 0)

    def forward(self, inputs: Qkv, blocks: BlockBatch, scoring: Scoring) -> Attended:
        import_module("flash_attn_3._C")
        output, lse, *_ = torch.ops.flash_attn_3.fwd(
            *inputs, is_causal=blocks.causal, num_splits=1, **_settings(blocks, scoring)
        )
        return Attended(output, lse.T)

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, blocks: BlockBatch, scoring: Scoring) -> Qkv:
        grads = Qkv(*map(torch.empty_like, inputs))
        torch.ops.flash_attn_3.bwd(
            *(grad_output, *inputs, *_heads_first(merged), *grads),
            is_causal=blocks.causal,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **_settings(blocks, scoring),
        )
        return grads


class FlashAttention4Kernel(_FlashKernel):
    name = "FlashAttention 4"
    package = "flash-attn-4"

    def fits(self, heads: Heads) -> bool:
        generation = heads.capability[0]
        has_blackwell_width = heads.width <= 128 or heads.width == 256
        return super().fits(heads) and (generation == 9 or (generation in (10, 11) and has_blackwell_width))

    def forward(self, inputs: Qkv, blocks: BlockBatch, scoring: Scoring) -> Attended:
        output, lse, *_ = import_module("flash_attn.cute.interface")._flash_attn_fwd(
            *inputs, causal=blocks.causal, return_lse=True, **_settings(blocks, scoring, no_window=None)
        )
        return Attended(output, lse.T)

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, blocks: BlockBatch, scoring: Scoring) -> Qkv:
        output, lse = _heads_first(merged)
        return Qkv(
            *import_module("flash_attn.cute.interface")._flash_attn_bwd(
                *(*inputs, output, grad_output, lse),
                causal=blocks.causal,
                deterministic=torch.are_deterministic_algorithms_enabled(),
                **_settings(blocks, scoring, no_window=None),
            )
        )


def _heads_first(merged: Attended) -> tuple[Tensor, Tensor]:
    return merged.output, merged.lse.T.contiguous()  # [T, H] -> [H, T]


def _lengths(blocks: BlockBatch) -> Settings:
    return {
        "cu_seqlens_q": blocks.queries.offsets,
        "cu_seqlens_k": blocks.keys.offsets,
        "max_seqlen_q": max(blocks.queries.longest, 2),  # only an upper bound, and 1 selects a path made for decoding
        "max_seqlen_k": blocks.keys.longest,
    }


def _window(blocks: BlockBatch, no_window: int | None) -> Settings:
    left, right = (blocks.window - 1, 0) if blocks.window else (no_window, no_window)
    return {"window_size_left": left, "window_size_right": right}


def _settings(blocks: BlockBatch, scoring: Scoring, no_window: int | None = -1) -> Settings:
    """What the three packages name alike."""
    scores: Settings = {"softmax_scale": scoring.scale, "softcap": scoring.softcap or 0.0}
    return _lengths(blocks) | _window(blocks, no_window) | scores
