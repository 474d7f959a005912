"""Which blocks of the attention matrix a rank computes under a plan, against its own keys and the other ranks'."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from llamafactory_sp.sharding.blocks import (
    Block,
    Chunk,
    Stair,
    image_ahead_blocks,
    image_behind_blocks,
    local_attention_blocks,
    stair_blocks,
)
from llamafactory_sp.sharding.mask import CAUSAL, Mask
from llamafactory_sp.sharding.plan import PlacedChain, ShardingPlan


class _Descendant(NamedTuple):
    """A rank's chunks of a chain that attends to some ancestor, up to the position `fork`."""

    chunks: list[Chunk]
    fork: int


class _Ancestor(NamedTuple):
    """A chain, with those of its descendants of which a rank holds tokens."""

    placed: PlacedChain
    descendants: list[_Descendant]


class RankBlocks:
    """The blocks of one rank's queries. A ring step then costs what the rank holds, and not the whole forest."""

    def __init__(self, plan: ShardingPlan, rank: int) -> None:
        self._plan = plan
        self._rank = rank
        self._chains: list[PlacedChain] = []
        """The chains of which the rank holds tokens."""
        self._ancestors: dict[tuple[int, int], _Ancestor] = {}
        for placed in (*plan.placed_chains(None), *plan.placed_chains(rank)):
            chunks = plan.chunks(placed, rank)
            if not chunks:
                continue
            self._chains.append(placed)
            for ancestor, fork in placed.ancestors:
                identity = (ancestor.strand_tokens.start, ancestor.span.start)  # far cheaper to hash than the chain
                if identity not in self._ancestors:
                    self._ancestors[identity] = _Ancestor(ancestor, [])
                self._ancestors[identity].descendants.append(_Descendant(chunks, fork))

    def against(self, source: int, mask: Mask = CAUSAL) -> tuple[Block, ...]:
        """Return the blocks that its queries compute against the keys of the rank `source`.

        Padding continues the last chain of its strand, where causality already hides it from real tokens.
        """
        is_own_keys = source == self._rank
        if is_own_keys and not self._chains:
            return (Block(range(1), range(1), causal=True),)  # the idle rank's one token of padding

        blocks: list[Block] = []
        for placed in self._chains:
            if is_own_keys or placed.owner is None:
                blocks += self._blocks_within_chain(placed, source, mask)
                if mask.sees_whole_images and placed.chain.images:
                    blocks += self._blocks_within_images(placed, source, mask)
        for ancestor, descendants in self._ancestors.values():
            if is_own_keys or ancestor.owner is None:
                keys = self._plan.chunks(ancestor, source)
                if keys:
                    blocks += _blocks_on_ancestor(descendants, keys, mask)
        return tuple(blocks)

    def _blocks_within_chain(self, placed: PlacedChain, source: int, mask: Mask) -> Iterator[Block]:
        """Yield the blocks of a chain's queries on this rank against the same chain's keys on `source`."""
        chain = placed.chain
        if not _reaches(mask, chain.position + chain.length - 1, chain.position):
            for queries, keys in product(self._plan.chunks(placed, self._rank), self._plan.chunks(placed, source)):
                yield from local_attention_blocks(queries, keys, mask)
            return

        if source == self._rank:
            # The early chunk precedes the late one in the sample and in the shard, so together they are one triangle.
            tokens = _tokens_of(self._plan.chunks(placed, self._rank))
            # The window hides nothing here, but lets the block share a kernel call with the longer ones.
            yield Block(tokens, tokens, causal=True, window=mask.window)
            return

        our_early, our_late = self._plan.early_and_late(placed, self._rank)
        their_early, their_late = self._plan.early_and_late(placed, source)
        if source < self._rank:
            # In the sample they lie as: their early, our early, our late, their late.
            block = Block(_adjoined(our_early, our_late), their_early, causal=False)
        else:
            # In the sample they lie as: our early, their early, their late, our late.
            block = Block(our_late, _adjoined(their_early, their_late), causal=False)
        if block.queries and block.keys:
            yield block

    def _blocks_within_images(self, placed: PlacedChain, source: int, mask: Mask) -> Iterator[Block]:
        """Yield what the tokens of a chain's images see beyond what text at their positions would."""
        images = placed.chain.images
        for queries, keys in product(self._plan.chunks(placed, self._rank), self._plan.chunks(placed, source)):
            first = bisect_right(images, max(queries.position, keys.position), key=lambda image: image.stop)
            stop = bisect_left(images, min(queries.end, keys.end), key=lambda image: image.start)
            images_in_both = images[first:stop]
            yield from image_ahead_blocks(queries, keys, images_in_both)
            if mask.window and mask.window_spares_images:
                yield from image_behind_blocks(queries, keys, images_in_both, mask.window)


def ring_distances(plan: ShardingPlan, mask: Mask = CAUSAL) -> list[int]:
    """Return how far behind a rank, in the ring, lie the ranks whose keys it may need.

    The answer is the same for every rank. It is 1 to P - 1, unless a window lets the ring skip distant ranks.
    """
    if not plan.ring_length:
        return []
    window = mask.reach
    if window is None:
        return list(range(1, plan.size))

    longest_reach = max(window, plan.longest_image) if mask.sees_whole_images else window
    shortest_chunk = min(len(tokens) // 2 for tokens in plan.split_ranges)
    chunks_in_reach = -(-(longest_reach - 1) // shortest_chunk)
    # An early chunk follows that of the rank before, and a late chunk that of the rank after. So both ways count.
    is_needed = np.array([min(distance, plan.size - distance) <= chunks_in_reach for distance in range(plan.size)])

    # A branch's first tokens see the tokens before its fork, and those may lie on any rank.
    for placed in plan.placed_chains(None):
        start = placed.chain.position
        for ancestor, fork in placed.ancestors:
            query_ranks = _ranks_holding(plan, placed, start, fork + window - 1)
            key_ranks = _ranks_holding(plan, ancestor, start - window + 1, fork)
            is_needed[np.subtract.outer(query_ranks, key_ranks)] = True  # a negative distance wraps round
    return [distance for distance in range(1, plan.size) if is_needed[distance]]


def _ranks_holding(plan: ShardingPlan, placed: PlacedChain, start: int, stop: int) -> np.ndarray:
    """Return the ranks that hold a split chain's tokens between two positions."""
    position = placed.chain.position
    offsets = placed.span[max(start - position, 0) : stop - position]
    if not offsets:
        return np.arange(0)
    chunk = len(placed.strand_tokens) // 2
    chunk_numbers = np.arange(offsets[0] // chunk, offsets[-1] // chunk + 1)
    return np.minimum(chunk_numbers, 2 * plan.size - 1 - chunk_numbers)


def _blocks_on_ancestor(descendants: list[_Descendant], keys: list[Chunk], mask: Mask) -> Iterator[Block]:
    """Yield the blocks of some descendants' queries against one rank's keys of their ancestor."""
    query_end = max(descendant.chunks[-1].end for descendant in descendants)
    if not _reaches(mask, query_end - 1, keys[0].position):
        for query_chunks, fork in descendants:
            for query_chunk, key_chunk in product(query_chunks, keys):
                yield from local_attention_blocks(query_chunk, key_chunk.before(fork), mask)
        return

    # Chains are listed depth first, so the descendants adjoin in the shard, and each sees at least as much of the
    # ancestor as the one before. That is a staircase.
    stairs = []
    for query_chunks, fork in descendants:
        keys_before_fork = sum(len(key_chunk.before(fork).tokens) for key_chunk in keys)
        stairs.append(Stair(_tokens_of(query_chunks), keys_before_fork))
    yield from stair_blocks(stairs, _tokens_of(keys))


def _reaches(mask: Mask, query_position: int, key_position: int) -> bool:
    """Return whether the mask's window or period, if it has one, lets a query see an earlier key."""
    if mask.period:
        return query_position // mask.period <= key_position // mask.period
    return not mask.window or query_position - key_position < mask.window


def _tokens_of(chunks: list[Chunk]) -> range:
    """Return the tokens of chunks that adjoin in a shard."""
    return range(chunks[0].tokens.start, chunks[-1].tokens.stop)


def _adjoined(early: range, late: range) -> range:
    """Join two adjoining ranges, either of which may be empty."""
    if early and late:
        return range(early.start, late.stop)
    return early or late
