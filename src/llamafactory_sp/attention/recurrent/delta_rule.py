"""Kernels of the gated delta rule. With unit queries and keys, each token does this to a head's state:

S = decay S;  S += write k (v - k S);  output = q S / sqrt(K)
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.attention.recurrent.affine import Decay, Summary, decay_between, states_around
from llamafactory_sp.attention.recurrent.head_slices import in_bounded_memory
from llamafactory_sp.attention.recurrent.runs import Runs, Tiles

_NORM_EPSILON = 1e-6  # fixed in transformers and in flash-linear-attention


class DeltaInputs(NamedTuple):
    query: Tensor  # [T, G, K]
    key: Tensor  # [T, G, K]
    value: Tensor  # [T, H, V]
    write: Tensor  # [T, H]
    log_decay: Tensor  # [T, H], in float32 or wider


DeltaKernel = Callable[[DeltaInputs, Runs, Tensor | None], tuple[Tensor, ...]]
"""Gives the output [T, H, V]. If it is given each run's first state [runs, H, K, V], then their last states too."""


def plain_delta_rule(inputs: DeltaInputs, runs: Runs, initial: Tensor | None) -> tuple[Tensor, ...]:
    tensors = inputs if initial is None else (*inputs, initial)
    return in_bounded_memory(partial(_by_tiles, runs.tiles), tensors, inputs.key, inputs.value)


def fla_delta_rule(inputs: DeltaInputs, runs: Runs, initial: Tensor | None) -> tuple[Tensor, ...]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    query, key, value, write, log_decay = (tensor[None] for tensor in inputs)
    output, final = chunk_gated_delta_rule(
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
        chunk_indices=runs.fla_tiles,
    )
    return (output.squeeze(0),) if initial is None else (output.squeeze(0), final)


def _by_tiles(tiles: Tiles, *tensors: Tensor) -> tuple[Tensor, ...]:
    dtype, initial = tensors[2].dtype, tensors[5] if len(tensors) > 5 else None
    query, key, value, write, log_decay = (tiles.cut(one).to(accumulator_dtype(dtype)) for one in tensors[:5])
    width, sharing = key.shape[-1], value.shape[2] // key.shape[2]
    decay, between = Decay.of(log_decay), decay_between(log_decay)
    query, key = (_unit(one).repeat_interleave(sharing, 2) for one in (query, key))
    query, key, value, write, since_start, until_end = (
        one.transpose(1, 2) for one in (query, key, value, write[..., None], *decay)
    )  # [tiles, H, L, ...]
    # What a token writes depends on what the tile's earlier ones wrote. Solved, it is `own - erased S`.
    system = key @ key.mT * (between * write)
    solve = partial(torch.linalg.solve_triangular, system, upper=False, unitriangular=True)
    own, erased = solve(value * write), solve(key * (write * since_start))
    lasting = (key * until_end).mT
    identity = torch.eye(width, dtype=key.dtype, device=key.device)
    before, final = states_around(Summary(decay.whole * identity - lasting @ erased, lasting @ own), tiles, initial)
    output = (query @ before * since_start + (query @ key.mT * between) @ (own - erased @ before)) * width**-0.5
    output = tiles.join(output.transpose(1, 2)).to(dtype)
    return (output,) if initial is None else (output, final)


def _unit(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
