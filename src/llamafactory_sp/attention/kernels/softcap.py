"""Flash attention with a softcap, in Triton, which comes with torch. None of torch's own kernels has a softcap."""

from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import AttentionResult, HeadSpec, Kernel, Qkv, Softmax, Tiling
from llamafactory_sp.attention.kernels.padding import pads_backward, pads_forward

PROGRAMS = "llamafactory_sp.attention.kernels.softcap_programs"  # imported on first use, as it needs Triton
_UNLIMITED = 2**30  # a distance that hides no key, and still cannot overflow 32 bits


class Tilings(NamedTuple):
    """The tiling of each of the three programs."""

    forward: Tiling
    query_gradient: Tiling
    key_gradients: Tiling


def tilings_for(capability: tuple[int, int], head_dim: int) -> Tilings:
    """Return tiles that fit the card's shared memory and registers. They were compiled for each card, but not timed."""
    generation = capability[0]
    if head_dim <= 128:
        if generation in (9, 10):
            return Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 2), Tiling(32, 128, 8, 2))
        return Tilings(Tiling(128, 32, 8, 2), Tiling(64, 32, 4, 2), Tiling(32, 64, 8, 2))
    if generation in (9, 10):
        # On a B200, the two sums of a larger tile of keys would not fit.
        key_gradients = Tiling(32, 64, 8, 2) if generation == 9 else Tiling(32, 32, 8, 2)
        return Tilings(Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 2), key_gradients)
    return Tilings(Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 1), Tiling(32, 32, 8, 1))


class SoftcapKernel(Kernel):
    name = "Triton attention with a softcap"
    has_window = True

    def fits(self, heads: HeadSpec) -> bool:
        suits_card = heads.suit_tensor_cores and heads.max_dim <= 256 and heads.capability >= (8, 0)
        return heads.has_softcap and suits_card and find_spec("triton") is not None

    @pads_forward
    def forward(self, inputs: Qkv, blocks: BlockBatch, softmax: Softmax) -> AttentionResult:
        query, key, value = (tensor.contiguous() for tensor in inputs)
        output = torch.empty_like(query)
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)
        tiling = _tilings(inputs).forward
        grid = (_tile_count(blocks.queries.max_seqlen, tiling.queries), query.shape[1], len(blocks))
        import_module(PROGRAMS).softcap_attention_forward[grid](
            query, key, value, output, lse, **_common_arguments(inputs, blocks, softmax, tiling)
        )
        return AttentionResult(output, lse)

    @pads_backward
    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, blocks: BlockBatch, softmax: Softmax) -> Qkv:
        programs = import_module(PROGRAMS)
        tilings = _tilings(inputs)
        query, key, value, output, lse, dout = (tensor.contiguous() for tensor in (*inputs, *merged, dout))
        grads = Qkv(*map(torch.empty_like, (query, key, value)))
        expected_grad = torch.empty_like(lse)  # the first program writes it, and the second reads it

        tiling = tilings.query_gradient
        grid = (_tile_count(blocks.queries.max_seqlen, tiling.queries), query.shape[1], len(blocks))
        programs.softcap_attention_query_gradient[grid](
            query,
            key,
            value,
            output,
            lse,
            dout,
            expected_grad,
            grads.query,
            **_common_arguments(inputs, blocks, softmax, tiling),
        )

        tiling = tilings.key_gradients
        grid = (_tile_count(blocks.keys.max_seqlen, tiling.keys), key.shape[1], len(blocks))
        programs.softcap_attention_key_gradients[grid](
            query,
            key,
            value,
            lse,
            dout,
            expected_grad,
            grads.key,
            grads.value,
            **_common_arguments(inputs, blocks, softmax, tiling),
        )
        return grads


def _tilings(inputs: Qkv) -> Tilings:
    heads = HeadSpec.of(inputs.head_shape, inputs.query.device, inputs.query.dtype)
    return tilings_for(heads.capability, heads.head_dim)


def _tile_count(tokens: int, tile: int) -> int:
    return -(-tokens // tile)


def _common_arguments(inputs: Qkv, blocks: BlockBatch, softmax: Softmax, tiling: Tiling) -> dict[str, object]:
    """Return the arguments that all three programs share. A query sees the keys from `behind` it to `ahead` of it."""
    assert softmax.softcap
    shape = inputs.head_shape
    next_power_of_two = 1 << (shape.key_dim - 1).bit_length()
    return {
        "cu_seqlens_q": blocks.queries.cu_seqlens,
        "cu_seqlens_k": blocks.keys.cu_seqlens,
        "behind": blocks.window - 1 if blocks.window else _UNLIMITED,
        "ahead": 0 if blocks.causal else _UNLIMITED,
        "scale": float(softmax.scale),
        "softcap": float(softmax.softcap),
        "num_heads": shape.num_heads,
        "num_kv_heads": shape.num_kv_heads,
        "head_dim": shape.key_dim,
        "tile_dim": max(next_power_of_two, 16),  # as Triton's products require
        "tile_queries": tiling.queries,
        "tile_keys": tiling.keys,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }
