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
        results = []
        for queries, keys in blocks.slices():
            result = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *_block_inputs(inputs, queries, keys), is_causal=blocks.causal, scale=softmax.scale
            )
            results.append(result)
        outputs, lses = zip(*results, strict=True)
        return AttentionResult(_join(outputs), _join(lses))

    @pads_backward
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        grads = []
        for queries, keys in blocks.slices():
            block_grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                _heads_first(dout[queries]),
                *_block_inputs(inputs, queries, keys),
                _heads_first(merged.output[queries]),
                _heads_first(merged.lse[queries]),
                dropout_p=0.0,
                is_causal=blocks.causal,
                scale=softmax.scale,
            )
            grads.append(block_grads)
        query_grads, key_grads, value_grads = zip(*grads, strict=True)
        return Qkv(_join(query_grads), _join(key_grads), _join(value_grads))


def _block_inputs(inputs: Qkv, queries: slice, keys: slice) -> Qkv:
    return Qkv(_heads_first(inputs.query[queries]), _heads_first(inputs.key[keys]), _heads_first(inputs.value[keys]))


def _heads_first(tokens: Tensor) -> Tensor:
    return tokens.transpose(0, 1).unsqueeze(0)  # [T, H, ...] -> [1, H, T, ...]


def _join(blocks: Sequence[Tensor]) -> Tensor:
    tokens = [block[0].transpose(0, 1) for block in blocks]  # [1, H, T, ...] -> [T, H, ...]
    return tokens[0] if len(tokens) == 1 else torch.cat(tokens)
