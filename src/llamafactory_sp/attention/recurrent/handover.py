"""Turns the summaries of a rank's chunks into the states that those chunks start from.

A chunk's first state depends on the summaries of all earlier chunks of its sample. Gathering all summaries on every
rank would take P times their size, which for 64 ranks is gigabytes. So the work is divided by *rows*, where a row is
one head of one sample:

1. An all-to-all brings the summaries of all 2P chunks of a row to one rank.
2. That rank chains them, which gives the state before each chunk.
3. A second all-to-all returns each state to the rank that holds its chunk.

Only these small tensors are divided by head, and a rank may get no row.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from llamafactory_sp.attention.recurrent.affine import Summary, states_after

Exchange = Callable[[Tensor, list[int], list[int]], Tensor]
"""A differentiable all-to-all over the group. The two lists count the rows for each rank, and those from each."""


def states_before(summary: Summary, rank: int, size: int, exchange: Exchange) -> Tensor:
    """Return the first states [2 x samples, H, K, V] of this rank's early and late chunk of each split sample.

    `summary` describes the same chunks.
    """
    num_heads = summary.offset.shape[1]
    rows = _pack(summary).unflatten(0, (-1, 2))  # [samples, 2, H, packed]
    rows = rows.transpose(1, 2).flatten(0, 1)  # [rows, 2, packed]

    rows_by_rank = [len(rows) * (other + 1) // size - len(rows) * other // size for other in range(size)]
    own_rows = rows_by_rank[rank]
    early, late = exchange(rows, rows_by_rank, [own_rows] * size).unflatten(0, (size, own_rows)).unbind(2)
    in_order = torch.cat([early, late.flip(0)])  # [2P, own rows, packed]

    after = states_after(_unpack(in_order, like=summary))  # [2P, own rows, K, V]
    early, late = torch.cat([torch.zeros_like(after[:1]), after[:-1]]).chunk(2)  # the first chunk starts from zero

    states = torch.stack([early, late.flip(0)], 2).flatten(0, 1)  # [P x own rows, 2, K, V]
    states = exchange(states, [own_rows] * size, rows_by_rank)  # [rows, 2, K, V]
    return states.unflatten(0, (-1, num_heads)).transpose(1, 2).flatten(0, 1)


def _pack(summary: Summary) -> Tensor:
    """Lay each head's transition and offset side by side, so that one transfer carries both."""
    return torch.cat([summary.transition.flatten(2), summary.offset.flatten(2)], 2)


def _unpack(packed: Tensor, like: Summary) -> Summary:
    transition_shape = like.transition.shape[2:]
    offset_shape = like.offset.shape[2:]
    transition, offset = packed.split([transition_shape.numel(), offset_shape.numel()], 2)
    return Summary(transition.unflatten(2, transition_shape), offset.unflatten(2, offset_shape))
