"""The halo of a chunk: the few tokens before it, which its convolution sees and other ranks may hold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from llamafactory_sp.attention.recurrent.handover import Exchange
from llamafactory_sp.attention.recurrent.runs import Runs
from llamafactory_sp.devices.upload import upload
from llamafactory_sp.sharding.plan import ShardingPlan


class Halo:
    """Fetches the halos of a convolution that sees `reach` earlier tokens. A halo may span several short chunks."""

    def __init__(self, plan: ShardingPlan, rank: int, runs: Runs, reach: int) -> None:
        moves = _moves(plan, reach)
        # The all-to-all needs what we send in the order of its targets, and delivers in the order of the sources.
        outgoing = np.flatnonzero(moves.source_rank == rank)
        outgoing = outgoing[moves.target_rank[outgoing].argsort(kind="stable")]
        incoming = np.flatnonzero(moves.target_rank == rank)
        incoming = incoming[moves.source_rank[incoming].argsort(kind="stable")]
        self._sent = np.bincount(moves.target_rank[outgoing], minlength=plan.size).tolist()
        self._received = np.bincount(moves.source_rank[incoming], minlength=plan.size).tolist()
        self._rows = upload(torch.from_numpy(moves.source_row[outgoing]), runs.device)
        self._slots = upload(torch.from_numpy(moves.target_slot[incoming]), runs.device)
        self._num_runs = len(runs.lengths)
        self._reach = reach

    def fetch(self, parts: Sequence[Tensor], exchange: Exchange) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return the parts, and each one's halo [runs, reach, C], with zeros before a sample's start.

        The parts [T/P, C] are ranges of the channels. Only a convolution kernel may read the returned ones.
        """
        parts_and_rows = [_TakeRows.apply(part, self._rows) for part in parts]
        parts, rows = zip(*parts_and_rows, strict=True)
        received = exchange(torch.cat(rows, 1), self._sent, self._received)
        halos = received.new_zeros((self._num_runs * self._reach, received.shape[1]))
        halos = halos.index_copy(0, self._slots, received).unflatten(0, (self._num_runs, self._reach))
        return parts, halos.split([part.shape[1] for part in parts], 2)


class _TakeRows(torch.autograd.Function):
    """Returns the tokens unchanged, and a copy of some of their rows.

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


class _Moves(NamedTuple):
    """Each array has an entry for every token of every halo in the whole group."""

    source_rank: np.ndarray
    source_row: np.ndarray
    """The token's local index in the source's shard."""
    target_rank: np.ndarray
    target_slot: np.ndarray
    """The token's index in the target's halos, flattened to [runs x reach]."""


def _moves(plan: ShardingPlan, reach: int) -> _Moves:
    size = plan.size
    local_starts = np.array([tokens.start for tokens in plan.split_ranges], int)
    chunk_lengths = np.array([len(tokens) // 2 for tokens in plan.split_ranges], int)

    # These positions are global. Those before a sample's start are dropped, so their slots stay zero.
    chunk_starts = chunk_lengths[:, None] * np.arange(2 * size)  # [samples, 2P]
    positions = chunk_starts[..., None] + np.arange(-reach, 0)  # [samples, 2P, reach]
    sample, target_chunk, index_in_halo = np.nonzero(positions >= 0)
    source_chunk, offset = np.divmod(positions[sample, target_chunk, index_in_halo], chunk_lengths[sample])

    # `chunk // size` is 0 for an early chunk, and 1 for a late one, which follows it in the shard.
    target_run = 2 * sample + target_chunk // size
    return _Moves(
        source_rank=np.minimum(source_chunk, 2 * size - 1 - source_chunk),
        source_row=local_starts[sample] + source_chunk // size * chunk_lengths[sample] + offset,
        target_rank=np.minimum(target_chunk, 2 * size - 1 - target_chunk),
        target_slot=reach * target_run + index_in_halo,
    )
