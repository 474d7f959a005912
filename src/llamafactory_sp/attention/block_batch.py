"""The blocks of one kernel call, in the form that kernels take."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from llamafactory_sp.devices.upload import upload
from llamafactory_sp.sharding.blocks import Block


class Varlen:
    """One run of a shard's tokens for each block, laid end to end as variable-length kernels expect."""

    def __init__(self, runs: Sequence[range], device: torch.device) -> None:
        self.runs = tuple(runs)
        self.bounds = tuple(accumulate(map(len, runs), initial=0))
        self.max_seqlen = max(map(len, runs))
        self.cu_seqlens = upload(torch.tensor(self.bounds, dtype=torch.int32), device)
        self.index: slice | Tensor
        if all(run.step == 1 for run in runs) and all(before.stop == after.start for before, after in pairwise(runs)):
            self.index = slice(runs[0].start, runs[-1].stop)
        else:
            self.index = upload(torch.cat([torch.arange(run.start, run.stop, run.step) for run in runs]), device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Varlen) and self.runs == other.runs

    def __hash__(self) -> int:
        return hash((self.runs[0], self.runs[-1], self.bounds[-1]))

    @cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """For each taken token, the number of its block and its offset in that block."""
        bounds = torch.tensor(self.bounds)
        block = torch.repeat_interleave(bounds.diff())
        offset = torch.arange(len(block)) - bounds[block]
        return upload(block, self.cu_seqlens.device), upload(offset, self.cu_seqlens.device)

    def take(self, shard: Tensor) -> Tensor:
        return shard[self.index]

    def put(self, shard: Tensor, values: Tensor) -> None:
        """Free for the view that `take` gave."""
        if isinstance(self.index, slice):
            shard[self.index].copy_(values)
        else:
            shard.index_copy_(0, self.index, values.to(shard.dtype))

    def add(self, shard: Tensor, values: Tensor) -> None:
        if isinstance(self.index, slice):
            shard[self.index].add_(values)
        else:
            shard.index_add_(0, self.index, values.to(shard.dtype))


class BlockBatch:
    """Blocks with one mask and no query token in common."""

    def __init__(self, blocks: Sequence[Block], device: torch.device) -> None:
        ((self.causal, self.window),) = {(block.causal, block.window) for block in blocks}
        self.queries = Varlen([block.queries for block in blocks], device)
        self.keys = Varlen([block.keys for block in blocks], device)

    def __len__(self) -> int:
        return len(self.queries.bounds) - 1

    def slices(self) -> Iterator[tuple[slice, slice]]:
        """Each block's place among the taken queries and the taken keys."""
        for queries, keys in zip(pairwise(self.queries.bounds), pairwise(self.keys.bounds), strict=True):
            yield slice(*queries), slice(*keys)


def deepest_overlap(varlens: Iterable[Varlen]) -> int:
    """Return the most runs that hold one token."""
    changes = []
    for varlen in varlens:
        for run in varlen.runs:
            first, last = sorted((run[0], run[-1]))
            changes += [(first, 1), (last + 1, -1)]
    return max(accumulate(change for _, change in sorted(changes)), default=0)
