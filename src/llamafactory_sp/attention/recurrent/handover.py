"""From the summaries of a rank's chunks to the states that those chunks start from."""

from collections.abc import Callable

import torch
from torch import Tensor

from llamafactory_sp.attention.recurrent.affine import Summary, states_after

Exchange = Callable[[Tensor, list[int], list[int]], Tensor]
"""A differentiable all-to-all over the group. The lists count the rows for, and from, each rank."""


def states_before(summary: Summary, rank: int, size: int, exchange: Exchange) -> Tensor:
    """For the early and the late chunk of each split sample: [2 x samples, H, K, V].

    Gathering all summaries on every rank would take P times their size, which for 64 ranks is gigabytes. So each head
    of each sample is chained on one rank. Only these small tensors are dealt by head, and a rank may get none.
    """
    heads, shapes = summary.offset.shape[1], [part.shape[2:] for part in summary]
    rows = torch.cat([part.flatten(2) for part in summary], 2).unflatten(0, (-1, 2)).transpose(1, 2).flatten(0, 1)
    shares = [len(rows) * (one + 1) // size - len(rows) * one // size for one in range(size)]
    mine = [shares[rank]] * size
    early, late = exchange(rows, shares, mine).unflatten(0, (size, shares[rank])).unbind(2)
    parts = torch.cat([early, late.flip(0)]).split([shape.numel() for shape in shapes], 2)  # the 2P chunks in order
    after = states_after(Summary(*(part.unflatten(2, shape) for part, shape in zip(parts, shapes, strict=True))))
    early, late = torch.cat([torch.zeros_like(after[:1]), after[:-1]]).chunk(2)
    states = exchange(torch.stack([early, late.flip(0)], 2).flatten(0, 1), mine, shares)
    return states.unflatten(0, (-1, heads)).transpose(1, 2).flatten(0, 1)
