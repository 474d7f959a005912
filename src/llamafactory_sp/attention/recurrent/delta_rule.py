"""Kernels of the gated delta rule. With unit queries and keys, each token does this to a head's state:

    S = decay * S
    S = S + write * outer(k, v - k @ S)
    output = q @ S / sqrt(K)

The literature calls `write` beta, and the logarithm of `decay` g. A gated delta net has one decay for each head.
Kimi delta attention has one for each channel of the keys, which is a row of the state.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.attention.recurrent.affine import Decay, Summary, decayed_scores, states_around
from llamafactory_sp.attention.recurrent.head_slices import in_bounded_memory
from llamafactory_sp.attention.recurrent.runs import Runs, Tiles

_NORM_EPSILON = 1e-6  # fixed in transformers and in flash-linear-attention


class DeltaInputs(NamedTuple):
    query: Tensor  # [T, G, K]
    key: Tensor  # [T, G, K]
    value: Tensor  # [T, H, V]
    write: Tensor  # [T, H]
    log_decay: Tensor  # [T, H] or [T, H, K], in at least float32


DeltaKernel = Callable[[DeltaInputs, Runs, Tensor | None], tuple[Tensor, ...]]
"""Returns the output [T, H, V]. Given each run's first state [runs, H, K, V], it returns their last states too."""


def plain_delta_rule(inputs: DeltaInputs, runs: Runs, initial: Tensor | None) -> tuple[Tensor, ...]:
    """Run the delta rule in plain torch."""
    tensors = inputs if initial is None else (*inputs, initial)
    return in_bounded_memory(partial(_by_tiles, runs.tiles), tensors, inputs.key, inputs.value)


def fla_delta_rule(inputs: DeltaInputs, runs: Runs, initial: Tensor | None) -> tuple[Tensor, ...]:
    """Run the delta rule with the kernel of flash-linear-attention."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return _call_fla(partial(chunk_gated_delta_rule, chunk_indices=runs.fla_tiles), inputs, runs, initial)


def fla_kimi_delta_rule(inputs: DeltaInputs, runs: Runs, initial: Tensor | None) -> tuple[Tensor, ...]:
    """Run the delta rule with a decay for each channel, with the kernel of flash-linear-attention.

    That takes no tile indices. It uploads its own, and keeps them for the micro-batch's other layers.
    """
    from fla.ops.kda import chunk_kda

    return _call_fla(chunk_kda, inputs, runs, initial)


def _call_fla(
    kernel: Callable[..., tuple[Tensor, Tensor]], inputs: DeltaInputs, runs: Runs, initial: Tensor | None
) -> tuple[Tensor, ...]:
    query, key, value, write, log_decay = (tensor[None] for tensor in inputs)
    output, final = kernel(
        query,
        key,
        value,
        g=log_decay,
        beta=write,
        initial_state=initial,
        output_final_state=initial is not None,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=runs.offsets,
        cu_seqlens_cpu=runs.host_offsets,
    )
    output = output.squeeze(0)
    return (output,) if initial is None else (output, final)


def _by_tiles(
    tiles: Tiles,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    write: Tensor,
    log_decay: Tensor,
    initial: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Compute all tiles side by side with matrix products, and chain only their states."""
    dtype = value.dtype
    query, key, value, write, log_decay = (
        tiles.cut(tensor).to(accumulator_dtype(dtype)) for tensor in (query, key, value, write, log_decay)
    )
    key_dim = key.shape[-1]
    heads_per_group = value.shape[2] // key.shape[2]
    decay = Decay.of(log_decay)
    readers = _normalized(torch.stack([query, key])).repeat_interleave(heads_per_group, 3)  # [2, tiles, L, H, K]
    query, key = readers.unbind()
    query_scores, key_scores = decayed_scores(readers, key, log_decay).unbind()  # [tiles, H, L, L]

    # From here on, the heads come before the tokens: [tiles, H, L, ...].
    query = query.transpose(1, 2)
    key = key.transpose(1, 2)
    value = value.transpose(1, 2)
    write = write[..., None].transpose(1, 2)
    since_start = decay.since_start.transpose(1, 2)
    until_end = decay.until_end.transpose(1, 2)

    # What a token writes depends on what the tile's earlier tokens wrote, which is a triangular system. Its solution
    # is `written - erased @ S`, where S is the state before the tile.
    system = key_scores * write
    solve = partial(torch.linalg.solve_triangular, system, upper=False, unitriangular=True)
    written = solve(value * write)  # [tiles, H, L, V]
    erased = solve(key * (write * since_start))  # [tiles, H, L, K]

    decayed_keys = (key * until_end).mT  # [tiles, H, K, L]
    identity = torch.eye(key_dim, dtype=key.dtype, device=key.device)
    summary = Summary(transition=decay.whole * identity - decayed_keys @ erased, offset=decayed_keys @ written)
    before, final = states_around(summary, tiles, initial)
    del summary

    # A token reads the state before its tile, and what the tile's tokens up to itself wrote.
    output = (query * since_start) @ before + query_scores @ (written - erased @ before)
    output = output * key_dim**-0.5
    output = tiles.join(output.transpose(1, 2)).to(dtype)
    return (output,) if initial is None else (output, final)


def _normalized(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
