"""A rank's blocks, ring step by ring step, in the form that kernels take."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from llamafactory_sp.sharding.plan import Block, Plan


class Rows:
    """One run of a shard's rows for each block, laid end to end as variable-length kernels expect."""

    def __init__(self, runs: Sequence[range], device: torch.device) -> None:
        self.bounds = tuple(accumulate(map(len, runs), initial=0))
        self.longest = max(map(len, runs))
        self.offsets = torch.tensor(self.bounds, dtype=torch.int32, device=device)
        self.index: slice | Tensor
        if all(before.stop == after.start for before, after in pairwise(runs)):
            self.index = slice(runs[0].start, runs[-1].stop)
        else:
            self.index = torch.cat([torch.arange(run.start, run.stop) for run in runs]).to(device)

    def take(self, shard: Tensor) -> Tensor:
        return shard[self.index]

    def put(self, shard: Tensor, values: Tensor) -> None:
        shard[self.index] = values

    def add(self, shard: Tensor, values: Tensor) -> None:
        if isinstance(self.index, slice):
            shard[self.index].add_(values)
        else:
            shard.index_add_(0, self.index, values.to(shard.dtype))


class BlockBatch:
    """Blocks with one mask shape and no query row in common: one kernel call."""

    def __init__(self, blocks: Sequence[Block], device: torch.device) -> None:
        (self.causal,) = {block.causal for block in blocks}
        self.queries = Rows([block.queries for block in blocks], device)
        self.keys = Rows([block.keys for block in blocks], device)

    def slices(self) -> Iterator[tuple[slice, slice]]:
        """Each block's place among the taken queries and the taken keys."""
        for queries, keys in zip(pairwise(self.queries.bounds), pairwise(self.keys.bounds), strict=True):
            yield slice(*queries), slice(*keys)


class Schedule:
    """Built once a micro-batch, so that no layer uploads an index or waits for the host."""

    def __init__(self, plan: Plan, rank: int, device: torch.device) -> None:
        self.ring_length = plan.ring_length
        self.local = BlockBatch(plan.blocks(rank, rank), device)
        """Covers every row of the shard."""
        sources = [(rank - step) % plan.size for step in range(1, plan.size)] if plan.ring_length else []
        steps = [plan.blocks(rank, source) for source in sources]
        batches = {blocks: BlockBatch(blocks, device) for blocks in set(steps)}
        self.remote = [batches[blocks] for blocks in steps]
        """In the order in which the other ranks' keys arrive. Empty when no sample is split."""
