"""A plan says which rank of a group holds which tokens of a micro-batch, and which blocks it computes."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from llamafactory_sp.sharding.blocks import (
    Block,
    Chunk,
    Stair,
    ahead_blocks,
    behind_blocks,
    consecutive,
    local_blocks,
    stair_blocks,
)
from llamafactory_sp.sharding.mask import CAUSAL, Mask
from llamafactory_sp.sharding.zigzag import chunk_length

PADDING = -1


class Chain(NamedTuple):
    """Tokens at consecutive positions. They see each other causally, and what lies before them in their ancestors.

    Chains are listed depth first, and siblings by rising position. An ordinary sample is one chain.
    """

    runs: tuple[range, ...]
    """Its tokens, as the forest numbers them. Several chains may each hold a copy of one."""
    length: int
    position: int = 0
    depth: int = 0
    """How many ancestors it has."""
    images: tuple[range, ...] = ()
    """Their positions. No path forks inside an image, since two images differ from their first token on."""


class Strand(NamedTuple):
    """Consecutive chains of one tree, which are padded and zigzagged as one, or kept whole on a rank."""

    chains: tuple[Chain, ...]
    owner: int | None
    """The rank that holds it whole, or None if it is split. A tree's strands have one owner."""


class _Placed(NamedTuple):
    """Where a chain lies."""

    chain: Chain
    owner: int | None
    tokens: range
    """Its strand's, in a shard."""
    part: range
    """Its own in that strand, with the strand's padding if it comes last."""
    ancestors: tuple[tuple["_Placed", int], ...]
    """Each with the position at which this chain's path leaves it."""


class _Viewer(NamedTuple):
    """A rank's part of a chain, as it looks at one ancestor."""

    chunks: list[Chunk]
    fork: int


class _Holding(NamedTuple):
    chains: list[_Placed]
    viewers: list[tuple[_Placed, list[_Viewer]]]
    """The ancestors of those chains."""


@dataclass(frozen=True)
class ShardingPlan:
    """A shard holds the rank's two chunks of every split strand, and then its whole ones."""

    size: int
    strands: tuple[Strand, ...]
    grain: int = 1
    """Chunks are a multiple of this long."""
    _holdings: dict[int, _Holding] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        return tuple(sum(chain.length for chain in strand.chains) for strand in self.strands)

    @property
    def owners(self) -> tuple[int | None, ...]:
        return tuple(strand.owner for strand in self.strands)

    @cached_property
    def longest_path(self) -> int:
        return max((chain.position + chain.length for strand in self.strands for chain in strand.chains), default=0)

    @cached_property
    def longest_image(self) -> int:
        return max((len(one) for strand in self.strands for chain in strand.chains for one in chain.images), default=0)

    def with_images(self, is_image: np.ndarray) -> "ShardingPlan":
        """Of each token of the forest. Each run of such tokens is an image."""

        def marked(chain: Chain) -> Chain:
            flags = np.concatenate([is_image[run.start : run.stop] for run in chain.runs])
            edges = chain.position + np.flatnonzero(np.diff(flags, prepend=False, append=False))
            return chain._replace(images=tuple(range(*ends) for ends in edges.reshape(-1, 2).tolist()))

        return ShardingPlan(
            self.size, tuple(Strand(tuple(map(marked, chains)), owner) for chains, owner in self.strands)
        )

    def simplest(self, mask: Mask) -> Mask:
        """Without the rules that change nothing here."""
        window, period = (size if size and size < self.longest_path else None for size in (mask.window, mask.period))
        spares_images = mask.window_spares_images and window is not None and window < self.longest_image
        return Mask(window, period, mask.sees_whole_images and self.longest_image > 1, spares_images)

    @cached_property
    def has_split_trees(self) -> bool:
        return any(strand.owner is None and strand.chains[-1].depth for strand in self.strands)

    @property
    def split_ranges(self) -> tuple[range, ...]:
        """The tokens of each split strand, which are the same in every shard."""
        return tuple(self._ranges[None].values())

    @cached_property
    def ring_length(self) -> int:
        """How many leading tokens of a shard travel round the ring."""
        return sum(map(len, self.split_ranges))

    def whole_ranges(self, rank: int) -> tuple[range, ...]:
        # A rank with nothing to do still has to run every module, so it gets one token of padding.
        return tuple(self._ranges.get(rank, {}).values()) or (() if self.ring_length else (range(1),))

    def token_indices(self) -> list[np.ndarray]:
        """For each place in each rank's shard, its token's number in the forest, or PADDING."""
        parts: list[list[np.ndarray]] = [[] for _ in range(self.size)]
        split = [np.empty((self.size, 0), int)]
        for number, (chains, owner) in enumerate(self.strands):
            runs = [np.arange(run.start, run.stop) for chain in chains for run in chain.runs]
            if owner is None:
                padding = np.full(self.size * len(self._ranges[None][number]) - self.lengths[number], PADDING)
                chunks = np.concatenate([*runs, padding]).reshape(2 * self.size, -1)
                split += [chunks[: self.size], chunks[: self.size - 1 : -1]]
            else:
                parts[owner] += runs
        shards = [np.concatenate([ring, *whole]) for ring, whole in zip(np.hstack(split), parts, strict=True)]
        return [shard if len(shard) else np.array([PADDING]) for shard in shards]

    def shard_length(self, rank: int) -> int:
        return self.ring_length + sum(map(len, self.whole_ranges(rank)))

    def blocks(self, rank: int, source: int, mask: Mask = CAUSAL) -> tuple[Block, ...]:
        """What the queries of `rank` compute against the keys of `source`.

        Padding continues the last chain of its strand, where causality already hides it from real tokens.
        """
        chains, viewers = self._holding(rank)
        if source == rank and not chains:
            return (Block(range(1), range(1), causal=True),)
        blocks: list[Block] = []
        for placed in chains:
            if source == rank or placed.owner is None:
                blocks += self._within(placed, rank, source, mask)
                if mask.sees_whole_images and placed.chain.images:
                    blocks += self._in_images(placed, rank, source, mask)
        for ancestor, its_viewers in viewers:
            if (source == rank or ancestor.owner is None) and (keys := self._chunks(ancestor, source)):
                blocks += _on_ancestor(its_viewers, keys, mask)
        return tuple(blocks)

    def ring_distances(self, mask: Mask = CAUSAL) -> list[int]:
        """How far behind it in the ring lie the ranks whose keys a rank may need. The same for every rank."""
        if (window := mask.reach) is None or not self.ring_length:
            return list(range(1, self.size if self.ring_length else 1))
        farthest = max(window, self.longest_image if mask.sees_whole_images else 0) - 1
        reach = max(-(-farthest // (len(tokens) // 2)) for tokens in self.split_ranges)
        is_needed = np.array([min(distance, self.size - distance) <= reach for distance in range(self.size)])
        for placed in self._placed(None):
            start = placed.chain.position
            for ancestor, fork in placed.ancestors:
                ranks = self._holders(placed, start, fork + window - 1)
                is_needed[np.subtract.outer(ranks, self._holders(ancestor, start - window + 1, fork))] = True
        return [distance for distance in range(1, self.size) if is_needed[distance]]

    def joined(self, ranks: int) -> "ShardingPlan":
        """The split strands, as they lie once every `ranks` consecutive ranks have pooled their tokens."""
        return ShardingPlan(
            self.size // ranks, tuple(self.strands[number] for number in self._ranges[None]), self.grain * ranks
        )

    def alone(self, rank: int) -> "ShardingPlan":
        """The whole strands of `rank`."""
        return ShardingPlan(1, tuple(self.strands[number]._replace(owner=0) for number in self._ranges.get(rank, ())))

    @cached_property
    def _ranges(self) -> dict[int | None, dict[int, range]]:
        """By owner and by strand, the tokens in a shard."""
        held: dict[int | None, dict[int, int]] = {owner: {} for owner in (None, *self.owners)}
        for number, (owner, length) in enumerate(zip(self.owners, self.lengths, strict=True)):
            held[owner][number] = (
                2 * self.grain * chunk_length(length, self.size * self.grain) if owner is None else length
            )
        ring_length = sum(held[None].values())
        return {
            owner: dict(zip(lengths, consecutive(lengths.values(), 0 if owner is None else ring_length), strict=True))
            for owner, lengths in held.items()
        }

    def _placed(self, owner: int | None) -> Iterator[_Placed]:
        line: list[_Placed] = []  # from a root to the latest chain
        for number, tokens in self._ranges.get(owner, {}).items():
            chains = self.strands[number].chains
            parts = consecutive(chain.length for chain in chains)
            parts[-1] = range(parts[-1].start, len(tokens) * (self.size if owner is None else 1))
            for chain, part in zip(chains, parts, strict=True):
                del line[chain.depth :]
                ancestors = (*line[-1].ancestors, (line[-1], chain.position)) if line else ()
                line.append(_Placed(chain, owner, tokens, part, ancestors))
                yield line[-1]

    def _holding(self, rank: int) -> _Holding:
        """Found once, so that a ring step costs what the rank holds, and not what the forest does."""
        if rank not in self._holdings:
            chains = []
            viewers: dict[tuple[int, int], tuple[_Placed, list[_Viewer]]] = {}
            for placed in (*self._placed(None), *self._placed(rank)):
                if chunks := self._chunks(placed, rank):
                    chains.append(placed)
                    for ancestor, fork in placed.ancestors:
                        place = ancestor.tokens.start, ancestor.part.start
                        viewers.setdefault(place, (ancestor, []))[1].append(_Viewer(chunks, fork))
            self._holdings[rank] = _Holding(chains, list(viewers.values()))
        return self._holdings[rank]

    def _halves(self, placed: _Placed, rank: int) -> tuple[range, range]:
        """A split chain's tokens in the rank's early and late chunk. If it has some in both, they adjoin."""
        tokens, part, half = placed.tokens, placed.part, len(placed.tokens) // 2
        early, late = tokens[:half], tokens[half:]
        if len(part) == self.size * len(tokens):
            return early, late
        first, second = rank * half, (2 * self.size - 1 - rank) * half
        return (
            early[max(part.start - first, 0) : max(part.stop - first, 0)],
            late[max(part.start - second, 0) : max(part.stop - second, 0)],
        )

    def _chunks(self, placed: _Placed, rank: int) -> list[Chunk]:
        part, position = placed.part, placed.chain.position
        if placed.owner is not None:
            return [Chunk(placed.tokens[part.start : part.stop], position)]
        numbers, half = (rank, 2 * self.size - 1 - rank), len(placed.tokens) // 2
        return [
            Chunk(tokens, position + max(number * half - part.start, 0))
            for tokens, number in zip(self._halves(placed, rank), numbers, strict=True)
            if tokens
        ]

    def _holders(self, placed: _Placed, start: int, stop: int) -> np.ndarray:
        """The ranks that hold a split chain's tokens between two positions."""
        position, half = placed.chain.position, len(placed.tokens) // 2
        part = placed.part[max(start - position, 0) : stop - position]
        numbers = np.arange(part[0] // half, part[-1] // half + 1) if part else np.arange(0)
        return np.minimum(numbers, 2 * self.size - 1 - numbers)

    def _within(self, placed: _Placed, rank: int, source: int, mask: Mask) -> Iterator[Block]:
        first, last = placed.chain.position, placed.chain.position + placed.chain.length - 1
        crosses_periods = mask.period and first // mask.period < last // mask.period
        if crosses_periods or (mask.window and mask.window < placed.chain.length):
            for query_chunk, key_chunk in product(self._chunks(placed, rank), self._chunks(placed, source)):
                yield from local_blocks(query_chunk, key_chunk, mask)
        elif source == rank:
            tokens = _tokens_of(self._chunks(placed, rank))
            # The window hides nothing here, but lets the block share the longer ones' call.
            yield Block(tokens, tokens, True, mask.window)
        else:
            ours, theirs = self._halves(placed, rank), self._halves(placed, source)
            # An earlier source's early chunk precedes both of ours. A later source's chunks lie between ours.
            queries, keys = (_adjoined(*ours), theirs[0]) if source < rank else (ours[1], _adjoined(*theirs))
            if queries and keys:
                yield Block(queries, keys, causal=False)

    def _in_images(self, placed: _Placed, rank: int, source: int, mask: Mask) -> Iterator[Block]:
        """What their tokens see beyond what text would."""
        images = placed.chain.images
        for queries, keys in product(self._chunks(placed, rank), self._chunks(placed, source)):
            first = bisect_right(images, max(queries.position, keys.position), key=lambda image: image.stop)
            shared = images[first : bisect_left(images, min(queries.end, keys.end), key=lambda image: image.start)]
            yield from ahead_blocks(queries, keys, shared)
            if mask.window and mask.window_spares_images:
                yield from behind_blocks(queries, keys, shared, mask.window)


def _on_ancestor(viewers: list[_Viewer], keys: list[Chunk], mask: Mask) -> Iterator[Block]:
    """Depth first, a chain's descendants adjoin in a shard, and each sees at least as much of it as the one before."""
    first, end = keys[0].position, max(viewer.chunks[-1].end for viewer in viewers)
    if mask.reach is None or end <= (first - first % mask.period if mask.period else first) + mask.reach:
        stairs = [
            Stair(_tokens_of(chunks), sum(len(key.before(fork).tokens) for key in keys)) for chunks, fork in viewers
        ]
        yield from stair_blocks(stairs, _tokens_of(keys))
        return
    for chunks, fork in viewers:
        for queries, key in product(chunks, keys):
            yield from local_blocks(queries, key.before(fork), mask)


def _tokens_of(chunks: list[Chunk]) -> range:
    return range(chunks[0].tokens.start, chunks[-1].tokens.stop)


def _adjoined(early: range, late: range) -> range:
    return range(early.start, late.stop) if early and late else early or late
