"""A rank's blocks, ring step by ring step, dealt to kernels and gathered into calls."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch, deepest_overlap
from llamafactory_sp.attention.kernels.interface import AttentionResult, HeadSpec, Kernel, Qkv, Softmax
from llamafactory_sp.sharding.blocks import Block
from llamafactory_sp.sharding.mask import CAUSAL, Mask
from llamafactory_sp.sharding.plan import ShardingPlan

# Flash kernels launch a grid of longest block x blocks, and index with 32 bits. Their backward pass widens the heads
# to a multiple of 64, and pads each block.
MOST_BLOCKS = 65_535
MAX_ELEMENTS = 2**31 - 1
ADDED_TOKENS = 128
# Blocks with gaps between them are copied for a call. This many tokens fill a GPU, so more would gain nothing.
MOST_COPIED_TOKENS = 8192


class Call(NamedTuple):
    kernel: Kernel
    blocks: BlockBatch

    def forward(self, shard: Qkv, softmax: Softmax) -> AttentionResult:
        """Return the result for the call's queries. `shard` holds the queries of one shard, and the keys of any."""
        return self.kernel.forward(self._take(shard), self.blocks, softmax)

    def backward(self, dout: Tensor, shard: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv:
        """Return the gradients of the call's queries and keys. The arguments cover whole shards."""
        take = self.blocks.queries.take
        taken_result = AttentionResult(take(merged.output), take(merged.lse))
        return self.kernel.backward(take(dout), self._take(shard), taken_result, self.blocks, softmax)

    def _take(self, shard: Qkv) -> Qkv:
        return Qkv(
            self.blocks.queries.take(shard.query), self.blocks.keys.take(shard.key), self.blocks.keys.take(shard.value)
        )


class Schedule:
    """Shared by a micro-batch's layers of one kind, so that only the first of them uploads indices."""

    def __init__(
        self, plan: ShardingPlan, rank: int, heads: HeadSpec, kernels: Sequence[Kernel], mask: Mask = CAUSAL
    ) -> None:
        """`kernels` run from the fastest to one that takes every block."""
        most_tokens = _most_tokens(heads)

        def dealt(blocks: Iterable[Block], repeats: int = 1) -> list[tuple[Kernel, Block]]:
            return [pair for block in blocks for pair in _deal(block, kernels, most_tokens - ADDED_TOKENS, repeats)]

        def calls(pairs: Iterable[tuple[Kernel, Block]]) -> list[Call]:
            return [
                Call(batch.kernel, BlockBatch(batch.blocks, heads.device)) for batch in _batches(pairs, most_tokens)
            ]

        own, distances = dealt(plan.blocks(rank, rank, mask)), plan.ring_distances(mask)
        self.ring_length = plan.ring_length
        self.diagonal = calls((kernel, block) for kernel, block in own if block.queries == block.keys)
        """Together these cover each token of the shard once, as every token sees itself."""
        self.local = calls((kernel, block) for kernel, block in own if block.queries != block.keys)
        self.most_key_sums = deepest_overlap(call.blocks.keys for call in self.local)
        """How many of those blocks add to the gradient of one key at most."""
        steps = [plan.blocks(rank, (rank - distance) % plan.size, mask) for distance in distances]
        calls_of = {blocks: calls(dealt(blocks, repeats)) for blocks, repeats in Counter(steps).items()}
        self.remote = [calls_of[blocks] for blocks in steps]
        """In the order in which the other ranks' keys arrive. Empty when no sample is split."""
        self.hops = [after - before for before, after in pairwise([0, *distances, plan.size])]
        """How many ranks the keys move on before each of those steps, and their gradient after the last."""


def varlen_calls(blocks: Iterable[Block], heads: HeadSpec, kernel: Kernel) -> list[Call]:
    """Gather blocks into the fewest calls of one kernel, without cutting any."""
    batches = _batches(((kernel, block) for block in blocks), _most_tokens(heads))
    return [Call(kernel, BlockBatch(batch.blocks, heads.device)) for batch in batches]


def join_results(calls: Sequence[Call], compute: Callable[[Call], Sequence[Tensor]], length: int) -> list[Tensor]:
    """Return contiguous tensors for all `length` tokens, from calls whose queries cover each token once."""
    if len(calls) == 1:
        return [part.contiguous() for part in compute(calls[0])]
    totals: list[Tensor] = []
    for call in calls:
        parts = compute(call)
        totals = totals or [part.new_empty(length, *part.shape[1:]) for part in parts]
        for total, part in zip(totals, parts, strict=True):
            call.blocks.queries.put(total, part)
    return totals


def _most_tokens(heads: HeadSpec) -> int:
    return MAX_ELEMENTS // (heads.num_heads * -(-heads.max_dim // 64) * 64)


def _deal(block: Block, kernels: Sequence[Kernel], most_tokens: int, repeats: int) -> Iterator[tuple[Kernel, Block]]:
    """The first kernel takes what it can, and leaves the rest to the others."""
    kernel, sides = kernels[0], (len(block.queries), len(block.keys))
    if block.window and not any(other.has_window for other in kernels):
        parts = list(block.without_window())
    elif max(sides) > most_tokens:
        parts = block.cut(*(side // 2 if side > most_tokens else side for side in sides))
    else:
        parts, kernels = [block], kernels[1:]
        if (kernel.has_window or not block.window) and (corner := kernel.corner_of(block, repeats)):
            taken, *parts = block.cut(*corner)
            yield kernel, taken
    for part in parts:
        yield from _deal(part, kernels, most_tokens, repeats)


@dataclass
class _Batch:
    kernel: Kernel
    blocks: list[Block] = field(default_factory=list)
    tokens: int = 0
    longest: int = 0
    has_gaps: bool = False

    def has_room_for(self, kernel: Kernel, block: Block, most_tokens: int) -> bool:
        last, count, tokens = self.blocks[-1], len(self.blocks) + 1, self.tokens + _length(block)
        return (
            (kernel, block.causal, block.window) == (self.kernel, last.causal, last.window)
            and kernel.is_varlen
            and _span(last)[1] < _span(block)[0]
            and (tokens <= MOST_COPIED_TOKENS or not (self.has_gaps or _leave_a_gap(last, block)))
            and count <= MOST_BLOCKS
            and count * max(self.longest, _length(block)) <= kernel.max_grid_per_token * tokens
            and tokens + count * ADDED_TOKENS <= most_tokens
        )

    def add(self, block: Block) -> None:
        self.has_gaps |= bool(self.blocks) and _leave_a_gap(self.blocks[-1], block)
        self.blocks.append(block)
        self.tokens, self.longest = self.tokens + _length(block), max(self.longest, _length(block))


def _batches(pairs: Iterable[tuple[Kernel, Block]], most_tokens: int) -> list[_Batch]:
    """In the order of the tokens, so that most calls take a slice of the shard and copy nothing."""
    batches: list[_Batch] = []
    for kernel, block in sorted(pairs, key=lambda pair: (pair[1].queries.step < 0, _span(pair[1])[0])):
        batch = next((batch for batch in reversed(batches) if batch.has_room_for(kernel, block, most_tokens)), None)
        if batch is None:
            batches.append(batch := _Batch(kernel))
        batch.add(block)
    return batches


def _leave_a_gap(before: Block, after: Block) -> bool:
    return (before.queries.stop, before.keys.stop) != (after.queries.start, after.keys.start)


def _length(block: Block) -> int:
    return max(len(block.queries), len(block.keys))


def _span(block: Block) -> list[int]:
    return sorted((block.queries[0], block.queries[-1]))
