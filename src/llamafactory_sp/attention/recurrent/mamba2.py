"""Kernels of Mamba-2's scan. Its C, B and x are the query, key and value. Each token does this to a head's state:

    S = exp(step * rate) * S + step * outer(k, v)
    output = q @ S + skip * v

The literature calls `step` dt, `rate` A, and `skip` D.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.attention.recurrent.affine import (
    Decay,
    Summary,
    decay_between,
    read_states,
    states_around,
    sum_of_writes,
)
from llamafactory_sp.attention.recurrent.head_slices import in_bounded_memory, in_head_slices
from llamafactory_sp.attention.recurrent.runs import Runs, Tiles

LIBRARY_ELEMENTS = 2**31 - 1
"""The most elements of a tensor in mamba-ssm, whose offsets have 32 bits."""
_LIBRARY_TILE = 256
_FLA_SLICES = 4


class MambaInputs(NamedTuple):
    query: Tensor  # [T, G, K]
    key: Tensor  # [T, G, K]
    value: Tensor  # [T, H, V]
    step: Tensor  # [T, H], in at least float32, like the next two
    rate: Tensor  # [1, H], negative
    skip: Tensor  # [1, H]


MambaKernel = Callable[[MambaInputs, Runs], Tensor]
"""Returns the output [T, H, V], with each run starting from a zero state."""


def summary_of(key: Tensor, value: Tensor, step: Tensor, decay: Decay) -> Summary:
    """Return what each of some stretches [n, L, ...] does to the state."""
    offset = sum_of_writes(key, value * (step[..., None] * decay.until_end).to(value.dtype))
    return Summary(decay.whole, offset.to(step.dtype))


def with_states(output: Tensor, states: Tensor, query: Tensor, decay: Decay) -> Tensor:
    """Add to the output of some stretches [n, L, ...] what the states before them contribute."""
    return torch.addcmul(output, read_states(query, states), decay.since_start.to(query.dtype))


def plain_mamba2(inputs: MambaInputs, runs: Runs) -> Tensor:
    """Run the scan in plain torch."""
    (output,) = in_bounded_memory(partial(_by_tiles, runs.tiles), inputs, inputs.key, inputs.value)
    return output


def fla_mamba2(inputs: MambaInputs, runs: Runs) -> Tensor:
    """Run the scan as linear attention with a decay, for which flash-linear-attention has a kernel.

    That knows no groups, so each head gets a copy of its queries and keys. With its states they would take 16 times
    the values' memory. So it takes a share of the heads at a time, and runs again in the backward pass.
    """
    call = partial(checkpoint, partial(_fla_call, runs), use_reentrant=False, preserve_rng_state=False)
    (output,) = in_head_slices(call, inputs, max_heads=inputs.value.shape[1] // _FLA_SLICES)
    return output


def _fla_call(runs: Runs, *tensors: Tensor) -> tuple[Tensor]:
    from fla.ops.simple_gla import chunk_simple_gla

    query, key, value, step, rate, skip = tensors
    heads_per_group = value.shape[1] // key.shape[1]
    output, _ = chunk_simple_gla(
        query.repeat_interleave(heads_per_group, 1)[None],
        key.repeat_interleave(heads_per_group, 1)[None],
        (value * step[..., None].to(value.dtype))[None],
        g=(step * rate)[None],
        scale=1.0,
        cu_seqlens=runs.offsets,
        cu_seqlens_cpu=runs.host_offsets,
    )
    return (torch.addcmul(output.squeeze(0), value, skip[..., None].to(value.dtype)),)


def mamba_ssm_mamba2(inputs: MambaInputs, runs: Runs) -> Tensor:
    """Run the scan with the kernel of mamba-ssm, on as many heads at a time as its offsets can index."""
    num_tokens, num_heads, value_dim = inputs.value.shape
    _, num_groups, key_dim = inputs.key.shape
    # For each token and head, its largest tensor holds the values, the tiles' states, or a group's keys or scores.
    state_elements = key_dim * value_dim / _LIBRARY_TILE
    group_elements = max(key_dim, _LIBRARY_TILE) * num_groups / num_heads
    elements_per_head = (num_tokens + _LIBRARY_TILE) * max(value_dim, state_elements, group_elements)
    max_heads = int(LIBRARY_ELEMENTS / elements_per_head)
    (output,) = in_head_slices(partial(_mamba_ssm_call, runs), inputs, max_heads)
    return output


def _mamba_ssm_call(runs: Runs, *tensors: Tensor) -> tuple[Tensor]:
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    # A view would keep the strides of the wider tensor that it came from, and overflow sooner.
    query, key, value, step, rate, skip = (tensor.contiguous() for tensor in tensors)
    output = mamba_chunk_scan_combined(
        value[None], step[None], rate[0], key[None], query[None], _LIBRARY_TILE, D=skip[0], seq_idx=runs.numbers[None]
    )
    return (output.squeeze(0),)


def _by_tiles(tiles: Tiles, *tensors: Tensor) -> tuple[Tensor]:
    """Compute each tile as masked attention, and add what the state before it contributes."""
    inputs = MambaInputs(*tensors)
    query, key, value, step = (
        tiles.cut(tensor).to(accumulator_dtype(tensor.dtype))  # [tiles, L, ...]
        for tensor in (inputs.query, inputs.key, inputs.value, inputs.step)
    )
    num_groups = key.shape[2]
    log_decay = step * inputs.rate
    decay = Decay.of(log_decay)

    # In the subscripts, n is a tile, l a token that reads, and s a token that wrote.
    weights = decay_between(log_decay) * step.mT[:, :, None]  # [tiles, H, L, L]
    scores = torch.einsum("nlgk,nsgk->ngls", query, key)[:, :, None] * weights.unflatten(1, (num_groups, -1))
    within_tiles = torch.einsum("nhls,nshv->nlhv", scores.flatten(1, 2), value)

    before, _ = states_around(summary_of(key, value, step, decay), tiles, None)
    output = with_states(within_tiles, before, query, decay) + inputs.skip[..., None] * value
    return (tiles.join(output).to(inputs.value.dtype),)
