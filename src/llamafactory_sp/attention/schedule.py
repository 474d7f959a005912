"""A rank's blocks, ring step by ring step, in the form that kernels take."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from llamafactory_sp.sharding.blocks import Block
from llamafactory_sp.sharding.plan import Plan


class Rows:
    """One run of a shard's rows for each block, laid end to end as variable-length kernels expect."""

    def __init__(self, runs: Sequence[range], device: torch.device) -> None:
        self.bounds = tuple(accumulate(map(len, runs), initial=0))
        self.longest = max(map(len, runs))
        self.offsets = torch.tensor(self.bounds, dtype=torch.int32, device=device)
        self.index: slice | Tensor
        if all(run.step == 1 for run in runs) and all(before.stop == after.start for before, after in pairwise(runs)):
            self.index = slice(runs[0].start, runs[-1].stop)
        else:
            self.index = torch.cat([torch.arange(run.start, run.stop, run.step) for run in runs]).to(device)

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

    def __init__(self, plan: Plan, rank: int, device: torch.device, window: int | None = None) -> None:
        batched = cache(lambda blocks: [BlockBatch(batch, device) for batch in _batches(blocks)])
        distances = plan.ring_distances(window)
        self.ring_length = plan.ring_length
        own = plan.blocks(rank, rank, window)
        diagonal = [block for block in own if block.queries == block.keys]
        self.local = [
            BlockBatch(sorted(diagonal, key=_span), device),
            *batched(tuple(block for block in own if block.queries != block.keys)),
        ]
        """The first covers every row of the shard, as every token sees itself."""
        self.remote = [batched(plan.blocks(rank, (rank - distance) % plan.size, window)) for distance in distances]
        """In the order in which the other ranks' keys arrive. Empty when no sample is split."""
        self.hops = [after - before for before, after in pairwise([0, *distances, plan.size])]
        """How many ranks the keys move on before each of those steps, and their gradient after the last."""


def _batches(blocks: Sequence[Block]) -> list[list[Block]]:
    """Without a window or branches there is one, and otherwise a few."""
    batches: list[list[Block]] = []
    for block in sorted(blocks, key=lambda block: (not block.causal, block.queries.step < 0, _span(block)[0])):
        start, _ = _span(block)
        fitting = (batch for batch in batches if batch[-1].causal == block.causal and _span(batch[-1])[1] < start)
        if batch := next(fitting, None):
            batch.append(block)
        else:
            batches.append([block])
    return batches


def _span(block: Block) -> list[int]:
    return sorted((block.queries[0], block.queries[-1]))
