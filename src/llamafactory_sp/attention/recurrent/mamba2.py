"""Kernels of Mamba-2's scan. Its C, B and x are the query, key and value. Each token does this to a head's state:

S = exp(step rate) S + step k v;  output = q S + skip v
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.attention.recurrent.affine import Decay, Summary, decay_between, read, states_around, written
from llamafactory_sp.attention.recurrent.head_slices import in_bounded_memory, in_head_slices
from llamafactory_sp.attention.recurrent.runs import Runs, Tiles

LIBRARY_ELEMENTS = 2**31 - 1
"""mamba-ssm's offsets are 32 bits wide."""
_LIBRARY_TILE = 256
_FLA_SLICES = 4


class MambaInputs(NamedTuple):
    query: Tensor  # [T, G, K]
    key: Tensor  # [T, G, K]
    value: Tensor  # [T, H, V]
    step: Tensor  # [T, H], in float32 or wider, as the next two
    rate: Tensor  # [1, H], negative
    skip: Tensor  # [1, H]


MambaKernel = Callable[[MambaInputs, Runs], Tensor]
"""Gives the output [T, H, V], with each run starting from a zero state."""


def summary_of(key: Tensor, value: Tensor, step: Tensor, decay: Decay) -> Summary:
    """Of stretches [n, L, ...]."""
    offset = written(key, value * (step[..., None] * decay.until_end).to(value.dtype))
    return Summary(decay.whole, offset.to(step.dtype))


def with_states(output: Tensor, states: Tensor, query: Tensor, decay: Decay) -> Tensor:
    """Add to the output of some stretches [n, L, ...] what the states before them contribute."""
    return torch.addcmul(output, read(query, states), decay.since_start.to(query.dtype))


def plain_mamba2(inputs: MambaInputs, runs: Runs) -> Tensor:
    return in_bounded_memory(partial(_by_tiles, runs.tiles), inputs, inputs.key, inputs.value)[0]


def fla_mamba2(inputs: MambaInputs, runs: Runs) -> Tensor:
    """The scan is linear attention with a decay, for which flash-linear-attention has a kernel.

    It knows no groups, so each head gets a copy of its queries and keys. With its states they would take 16 times the
    values' memory. So it takes a share of the heads at a time, and runs again in the backward pass.
    """
    call = partial(checkpoint, partial(_fla_call, runs), use_reentrant=False, preserve_rng_state=False)
    return in_head_slices(call, inputs, inputs.value.shape[1] // _FLA_SLICES)[0]


def _fla_call(runs: Runs, *tensors: Tensor) -> tuple[Tensor]:
    from fla.ops.simple_gla import chunk_simple_gla

    query, key, value, step, rate, skip = tensors
    sharing = value.shape[1] // key.shape[1]
    output, _ = chunk_simple_gla(
        query.repeat_interleave(sharing, 1)[None],
        key.repeat_interleave(sharing, 1)[None],
        (value * step[..., None].to(value.dtype))[None],
        g=(step * rate)[None],
        scale=1.0,
        cu_seqlens=runs.offsets,
        cu_seqlens_cpu=runs.host_offsets,
    )
    return (torch.addcmul(output.squeeze(0), value, skip[..., None].to(value.dtype)),)


def mamba_ssm_mamba2(inputs: MambaInputs, runs: Runs) -> Tensor:
    (tokens, heads, value_width), (_, groups, key_width) = inputs.value.shape, inputs.key.shape
    # Its largest tensor holds the values, the tiles' states, or each group's keys or scores.
    of_group = max(key_width, _LIBRARY_TILE) * groups / heads
    per_head = (tokens + _LIBRARY_TILE) * max(value_width, key_width * value_width / _LIBRARY_TILE, of_group)
    return in_head_slices(partial(_mamba_ssm_call, runs), inputs, int(LIBRARY_ELEMENTS / per_head))[0]


def _mamba_ssm_call(runs: Runs, *tensors: Tensor) -> tuple[Tensor]:
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    # A view would keep the strides of the wider tensor that it came from, and overflow sooner.
    query, key, value, step, rate, skip = (tensor.contiguous() for tensor in tensors)
    output = mamba_chunk_scan_combined(
        value[None], step[None], rate[0], key[None], query[None], _LIBRARY_TILE, D=skip[0], seq_idx=runs.numbers[None]
    )
    return (output.squeeze(0),)


def _by_tiles(tiles: Tiles, *tensors: Tensor) -> tuple[Tensor]:
    inputs = MambaInputs(*tensors)
    query, key, value, step = (tiles.cut(one).to(accumulator_dtype(one.dtype)) for one in inputs[:4])
    log_decay = step * inputs.rate
    decay, between = Decay.of(log_decay), decay_between(log_decay) * step.mT[:, :, None]
    scores = torch.einsum("nlgk,nsgk->ngls", query, key)[:, :, None] * between.unflatten(1, (key.shape[2], -1))
    within = torch.einsum("nhls,nshv->nlhv", scores.flatten(1, 2), value)
    before, _ = states_around(summary_of(key, value, step, decay), tiles, None)
    output = with_states(within, before, query, decay) + inputs.skip[..., None] * value
    return (tiles.join(output).to(inputs.value.dtype),)
