"""The halo of a chunk: the few tokens before it, which its convolution sees and other ranks may hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from llamafactory_sp.attention.recurrent.handover import Exchange
from llamafactory_sp.attention.recurrent.runs import Runs
from llamafactory_sp.devices.upload import upload
from llamafactory_sp.sharding.plan import ShardingPlan


class Halo:
    """For a convolution that sees `reach` earlier tokens. Chunks shorter than that draw on several ranks."""

    def __init__(self, plan: ShardingPlan, rank: int, runs: Runs, reach: int) -> None:
        source, row, target, slot = _requests(plan, reach)
        outgoing = np.flatnonzero(source == rank)
        outgoing = outgoing[target[outgoing].argsort(kind="stable")]
        incoming = np.flatnonzero(target == rank)
        incoming = incoming[source[incoming].argsort(kind="stable")]
        self._sent = np.bincount(target[outgoing], minlength=plan.size).tolist()
        self._received = np.bincount(source[incoming], minlength=plan.size).tolist()
        self._rows = upload(torch.from_numpy(row[outgoing]), runs.device)
        self._slots = upload(torch.from_numpy(slot[incoming]), runs.device)
        self._shape = (len(runs.lengths), reach)

    def fetch(self, parts: Sequence[Tensor], exchange: Exchange) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return the parts, and each one's halo [runs, reach, C], with zeros before a sample's start.

        The parts [T/P, C] are ranges of the channels. Only a convolution kernel may read the returned ones.
        """
        parts, rows = zip(*(_TakeRows.apply(part, self._rows) for part in parts), strict=True)
        received = exchange(torch.cat(rows, 1), self._sent, self._received)
        halos = received.new_zeros((self._shape[0] * self._shape[1], received.shape[1]))
        halos = halos.index_copy(0, self._slots, received).unflatten(0, self._shape)
        return parts, halos.split([part.shape[1] for part in parts], 2)


class _TakeRows(torch.autograd.Function):
    """Gives the tokens and some of their rows.

    Autograd would spread the few rows' gradient over a whole tensor of zeros, and add that to the tokens'. Here it is
    added in place, which is safe because the tokens' gradient is a new tensor from the convolution kernel.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        ctx.rows = rows
        return tokens.view_as(tokens), tokens.index_select(0, rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_tokens: Tensor, grad_rows: Tensor) -> tuple[Tensor, None]:
        return grad_tokens.index_add_(0, ctx.rows, grad_rows), None


def _requests(plan: ShardingPlan, reach: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each token that a chunk needs, in the whole group: its rank and row, and the chunk's rank and slot."""
    size = plan.size
    starts, halves = np.array([(one.start, len(one) // 2) for one in plan.split_ranges], int).reshape(-1, 2).T
    positions = halves[:, None, None] * np.arange(2 * size)[:, None] + np.arange(-reach, 0)
    sample, chunk, place = np.nonzero(positions >= 0)
    holder, offset = np.divmod(positions[sample, chunk, place], halves[sample])
    row = starts[sample] + (holder >= size) * halves[sample] + offset
    slot = reach * (2 * sample + (chunk >= size)) + place
    return np.minimum(holder, 2 * size - 1 - holder), row, np.minimum(chunk, 2 * size - 1 - chunk), slot
