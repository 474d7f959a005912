"""Torch's fused CPU flash attention, called once for each block."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import AttentionResult, HeadSpec, Kernel, Qkv, Softmax
from llamafactory_sp.attention.kernels.padding import pads_backward, pads_forward


class CpuFlashKernel(Kernel):
    name = "torch CPU flash attention"

    def fits(self, heads: HeadSpec) -> bool:
        return heads.device.type == "cpu" and not heads.has_softcap

    @pads_forward
    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        results = [
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *_block_inputs(inputs, queries, keys), is_causal=blocks.causal, scale=softmax.scale
            )
            for queries, keys in blocks.slices()
        ]
        return AttentionResult(*map(_join, zip(*results, strict=True)))

    @pads_backward
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        results = [
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                _heads_first(dout[queries]),
                *_block_inputs(inputs, queries, keys),
                *(_heads_first(tensor[queries]) for tensor in merged),
                dropout_p=0.0,
                is_causal=blocks.causal,
                scale=softmax.scale,
            )
            for queries, keys in blocks.slices()
        ]
        return Qkv(*map(_join, zip(*results, strict=True)))


def _block_inputs(inputs: Qkv, queries: slice, keys: slice) -> Qkv:
    return Qkv(_heads_first(inputs.query[queries]), _heads_first(inputs.key[keys]), _heads_first(inputs.value[keys]))


def _heads_first(tokens: Tensor) -> Tensor:
    return tokens.transpose(0, 1).unsqueeze(0)  # [T, H, ...] -> [1, H, T, ...]


def _join(blocks: Sequence[Tensor]) -> Tensor:
    tokens = [block[0].transpose(0, 1) for block in blocks]  # [1, H, T, ...] -> [T, H, ...]
    return tokens[0] if len(tokens) == 1 else torch.cat(tokens)
