"""The blocks of one kernel call, in the form that variable-length kernels take.

Such a kernel takes its blocks' tokens laid end to end, and `cu_seqlens`, the offsets at which the blocks begin.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from llamafactory_sp.devices.upload import upload
from llamafactory_sp.sharding.blocks import Block


class Varlen:
    """The queries or the keys of a call: one run of a shard's tokens for each block, laid end to end."""

    def __init__(self, runs: Sequence[range], device: torch.device) -> None:
        self.runs = tuple(runs)
        self.bounds = tuple(accumulate(map(len, runs), initial=0))
        """The values of `cu_seqlens`, on the host."""
        self.max_seqlen = max(map(len, runs))
        self.cu_seqlens = upload(torch.tensor(self.bounds, dtype=torch.int32), device)
        self.index = _index_of(runs, device)
        """Picks the runs from a shard. It is a slice where possible, so that nothing is copied."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Varlen) and self.runs == other.runs

    def __hash__(self) -> int:
        return hash((self.runs[0], self.runs[-1], self.bounds[-1]))

    @cached_property
    def blocks_and_offsets(self) -> tuple[Tensor, Tensor]:
        """For each taken token, the number of its block and its offset in that block."""
        bounds = torch.tensor(self.bounds)
        blocks = torch.repeat_interleave(bounds.diff())
        offsets = torch.arange(len(blocks)) - bounds[blocks]
        device = self.cu_seqlens.device
        return upload(blocks, device), upload(offsets, device)

    def take(self, shard: Tensor) -> Tensor:
        """Return the runs' tokens, as a view if they adjoin: [T/P, ...] -> [taken, ...]."""
        return shard[self.index]

    def put(self, shard: Tensor, values: Tensor) -> None:
        """Write values into the runs' tokens. That costs nothing if they are the view that `take` gave."""
        if isinstance(self.index, slice):
            shard[self.index].copy_(values)
        else:
            shard.index_copy_(0, self.index, values.to(shard.dtype))

    def add(self, shard: Tensor, values: Tensor) -> None:
        """Add values to the runs' tokens, in place. The runs may overlap."""
        if isinstance(self.index, slice):
            shard[self.index].add_(values)
        else:
            shard.index_add_(0, self.index, values.to(shard.dtype))


class BlockBatch:
    """Blocks that have the same mask, and no query token in common."""

    def __init__(self, blocks: Sequence[Block], device: torch.device) -> None:
        self.causal = blocks[0].causal
        self.window = blocks[0].window
        assert all(block.causal == self.causal and block.window == self.window for block in blocks)
        self.queries = Varlen([block.queries for block in blocks], device)
        self.keys = Varlen([block.keys for block in blocks], device)

    def __len__(self) -> int:
        return len(self.queries.runs)

    def slices(self) -> Iterator[tuple[slice, slice]]:
        """Yield where each block lies among the taken queries and the taken keys."""
        for query_bounds, key_bounds in zip(pairwise(self.queries.bounds), pairwise(self.keys.bounds), strict=True):
            yield slice(*query_bounds), slice(*key_bounds)


def deepest_overlap(varlens: Iterable[Varlen]) -> int:
    """Return the largest number of runs that hold the same token."""
    changes = []  # (token, +1 where a run begins or -1 after its end)
    for varlen in varlens:
        for run in varlen.runs:
            lowest, highest = sorted((run[0], run[-1]))  # a run may be reversed
            changes += [(lowest, 1), (highest + 1, -1)]
    depths = accumulate(change for _, change in sorted(changes))
    return max(depths, default=0)


def _index_of(runs: Sequence[range], device: torch.device) -> slice | Tensor:
    all_ascend = all(run.step == 1 for run in runs)
    if all_ascend and all(before.stop == after.start for before, after in pairwise(runs)):
        return slice(runs[0].start, runs[-1].stop)
    tokens = torch.cat([torch.arange(run.start, run.stop, run.step) for run in runs])
    return upload(tokens, device)
