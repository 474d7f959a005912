"""Torch's fused CPU flash attention, called once for each block."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import Attended, Heads, Kernel, Qkv, Scoring


class CpuFlashKernel(Kernel):
    name = "torch CPU flash attention"

    def fits(self, heads: Heads) -> bool:
        return heads.device.type == "cpu" and not heads.has_softcap

    def forward(self, inputs: Qkv, blocks: BlockBatch, scoring: Scoring) -> Attended:
        results = [
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *_block_inputs(inputs, queries, keys), is_causal=blocks.causal, scale=scoring.scale
            )
            for queries, keys in blocks.slices()
        ]
        return Attended(*map(_join, zip(*results, strict=True)))

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, blocks: BlockBatch, scoring: Scoring) -> Qkv:
        results = [
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                _heads_first(grad_output[queries]),
                *_block_inputs(inputs, queries, keys),
                _heads_first(merged.output[queries]),
                _heads_first(merged.lse[queries]),
                dropout_p=0.0,
                is_causal=blocks.causal,
                scale=scoring.scale,
            )
            for queries, keys in blocks.slices()
        ]
        return Qkv(*map(_join, zip(*results, strict=True)))


def _block_inputs(inputs: Qkv, queries: slice, keys: slice) -> Qkv:
    return Qkv(_heads_first(inputs.query[queries]), _heads_first(inputs.key[keys]), _heads_first(inputs.value[keys]))


def _heads_first(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1).unsqueeze(0)  # [T, H, ...] -> [1, H, T, ...]


def _join(blocks: Sequence[Tensor]) -> Tensor:
    rows = [block[0].transpose(0, 1) for block in blocks]  # [1, H, T, ...] -> [T, H, ...]
    return rows[0] if len(rows) == 1 else torch.cat(rows)
