"""The two variable-length CUDA flash kernels: torch's own, and the flash-attn package's."""

from typing import Any

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import Attended, Qkv, Scoring
from llamafactory_sp.attention.schedule import BlockBatch


class TorchFlashKernel:
    name = "torch CUDA flash attention"

    def forward(self, inputs: Qkv, blocks: BlockBatch, scoring: Scoring) -> Attended:
        output, lse, *_ = torch.ops.aten._flash_attention_forward(
            *inputs, *_lengths(blocks), 0.0, blocks.causal, False, scale=scoring.scale
        )
        return Attended(output, lse.T)

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, blocks: BlockBatch, scoring: Scoring) -> Qkv:
        # The generator state matters to dropout alone, but the operator wants the tensors.
        generator_state = grad_output.new_empty(2, dtype=torch.uint64), grad_output.new_empty((), dtype=torch.uint64)
        return Qkv(
            *torch.ops.aten._flash_attention_backward(
                grad_output,
                *inputs,
                merged.output,
                merged.lse.T.contiguous(),
                *_lengths(blocks),
                0.0,
                blocks.causal,
                *generator_state,
                scale=scoring.scale,
            )
        )


class FlashAttnKernel:
    name = "flash-attn"

    def __init__(self) -> None:
        from flash_attn import flash_attn_interface

        # The public functions cannot take a merged log-sum-exp in their backward.
        self._forward = flash_attn_interface._flash_attn_varlen_forward
        self._backward = flash_attn_interface._flash_attn_varlen_backward

    def forward(self, inputs: Qkv, blocks: BlockBatch, scoring: Scoring) -> Attended:
        output, lse, *_ = self._forward(*inputs, *_lengths(blocks), **_flash_attn_settings(blocks, scoring))
        return Attended(output, lse.T)

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, blocks: BlockBatch, scoring: Scoring) -> Qkv:
        grads = Qkv(*(tensor.new_empty(tensor.shape) for tensor in inputs))
        self._backward(
            grad_output,
            *inputs,
            merged.output,
            merged.lse.T.contiguous(),
            *grads,
            *_lengths(blocks),
            **_flash_attn_settings(blocks, scoring),
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
        return grads


def _lengths(blocks: BlockBatch) -> tuple[Tensor, Tensor, int, int]:
    # The longest length is only an upper bound, and 1 would select a path made for decoding.
    return blocks.queries.offsets, blocks.keys.offsets, max(blocks.queries.longest, 2), blocks.keys.longest


def _flash_attn_settings(blocks: BlockBatch, scoring: Scoring) -> dict[str, Any]:
    return {
        "dropout_p": 0.0,
        "softmax_scale": scoring.scale,
        "causal": blocks.causal,
        "window_size_left": -1,
        "window_size_right": -1,
        "softcap": scoring.softcap or 0.0,
        "alibi_slopes": None,
    }
