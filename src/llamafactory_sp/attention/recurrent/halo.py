"""The halo of a run: the few tokens before it on its path, which its convolution sees and other ranks may hold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from llamafactory_sp.attention.recurrent.handover import Exchange
from llamafactory_sp.attention.recurrent.run_forest import NO_RUN, RunForest
from llamafactory_sp.devices.upload import upload


class Halo:
    """Fetches the halos of a convolution that sees `reach` earlier tokens. A halo may span several short runs."""

    def __init__(self, forest: RunForest, reach: int, *, rank: int, size: int, device: torch.device) -> None:
        moves = _moves(forest, reach)
        own_runs = np.flatnonzero(forest.holder == rank)
        # The all-to-all needs what we send in the order of its targets, and delivers in the order of the sources.
        outgoing = np.flatnonzero(moves.source_rank == rank)
        outgoing = outgoing[moves.target_rank[outgoing].argsort(kind="stable")]
        incoming = np.flatnonzero(moves.target_rank == rank)
        incoming = incoming[moves.source_rank[incoming].argsort(kind="stable")]
        self._sent = np.bincount(moves.target_rank[outgoing], minlength=size).tolist()
        self._received = np.bincount(moves.source_rank[incoming], minlength=size).tolist()
        slots = reach * own_runs.searchsorted(moves.target_run[incoming]) + moves.index_in_halo[incoming]
        self._rows = upload(torch.from_numpy(moves.source_row[outgoing]), device)
        self._slots = upload(torch.from_numpy(slots), device)
        self._num_runs = len(own_runs)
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
    """Each array has an entry for every token of every halo in the forest."""

    source_rank: np.ndarray
    source_row: np.ndarray
    """The token's local index in the source's shard."""
    target_rank: np.ndarray
    target_run: np.ndarray
    index_in_halo: np.ndarray


def _moves(forest: RunForest, reach: int) -> _Moves:
    """Walk back from the start of every run, one token at a time."""
    target = np.arange(len(forest.length))
    source = target
    offset = np.zeros_like(target)
    steps = []
    for index_in_halo in reversed(range(reach)):
        leaves_run = offset == 0
        source = np.where(leaves_run, forest.predecessor[source], source)
        offset = np.where(leaves_run, forest.length[source], offset) - 1

        # A walk ends at its sample's start, so the rest of that halo stays zero.
        goes_on = source != NO_RUN
        target = target[goes_on]
        source = source[goes_on]
        offset = offset[goes_on]
        steps.append(
            _Moves(
                source_rank=forest.holder[source],
                source_row=forest.start[source] + offset,
                target_rank=forest.holder[target],
                target_run=target,
                index_in_halo=np.full_like(target, index_in_halo),
            )
        )
    return _Moves(*map(np.concatenate, zip(*steps, strict=True)))
