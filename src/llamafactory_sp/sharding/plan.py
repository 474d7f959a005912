"""A sharding plan says which rank of a group holds which tokens of a micro-batch, and which blocks it computes.

A plan is a list of strands, and an ordinary sample is one strand. A strand is either *split* in zigzag order over all P
ranks, or kept *whole* on its owner. A rank's shard holds its two chunks of every split strand, and then its whole
strands. With P = 2, the split samples A and B, and the whole samples C, D and E:

    rank 0:   A0 A3  B0 B3 | C
    rank 1:   A1 A2  B1 B2 | D E
              `-- ring --'

Only the first `ring_length` tokens of a shard travel round the ring, and that length is the same on every rank.

Samples that share a start form a tree (see forest.py). A tree is cut into *chains*, each of which holds consecutive
positions, and a strand is then one or more chains. A chain attends causally to itself, and fully to the part of each
ancestor chain that lies before its fork.

Ranges of *tokens* are local: they index a shard. *Positions*, and the lengths of chains and strands, are global.
"""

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
    consecutive,
    image_ahead_blocks,
    image_behind_blocks,
    local_attention_blocks,
    stair_blocks,
)
from llamafactory_sp.sharding.mask import CAUSAL, Mask
from llamafactory_sp.sharding.zigzag import chunk_length

PADDING = -1
"""Stands in `token_indices` for a place in a shard that holds no real token."""


class Chain(NamedTuple):
    """Tokens at consecutive positions. They see each other causally, and what lies before them in their ancestors.

    Chains are listed depth first, and siblings by ascending position. An ordinary sample is one chain.
    """

    runs: tuple[range, ...]
    """The numbers of its tokens in the forest. Several chains may each hold a copy of one token."""
    length: int
    position: int = 0
    """The position of its first token."""
    depth: int = 0
    """The number of its ancestor chains."""
    images: tuple[range, ...] = ()
    """The positions of its images. No path forks inside an image, since two images differ from their first token on."""


class Strand(NamedTuple):
    """Consecutive chains of one tree, which are padded and zigzagged as one, or kept whole on a rank."""

    chains: tuple[Chain, ...]
    owner: int | None
    """The rank that holds it whole, or None if it is split. A chain's ancestors have the same owner as it has."""


class PlacedChain(NamedTuple):
    """A chain, with where it lies in its strand and where that strand lies in a shard."""

    chain: Chain
    owner: int | None
    strand_tokens: range
    """The strand's tokens in a shard (local)."""
    span: range
    """The chain's offsets in the unsplit strand (global). The last chain's span includes the strand's padding."""
    ancestors: tuple[tuple["PlacedChain", int], ...]
    """Each ancestor, with the position at which this chain's path forks from it."""


class _Descendant(NamedTuple):
    """A rank's chunks of a chain that attends to some ancestor, up to the position `fork`."""

    chunks: list[Chunk]
    fork: int


class _Ancestor(NamedTuple):
    """A chain, with those of its descendants of which a rank holds tokens."""

    placed: PlacedChain
    descendants: list[_Descendant]


class _RankView(NamedTuple):
    """The chains of which a rank holds tokens, and all ancestors of those."""

    chains: list[PlacedChain]
    ancestors: list[_Ancestor]


@dataclass(frozen=True)
class ShardingPlan:
    """The layout of one micro-batch over the ranks of a group. Every rank holds the same plan."""

    size: int
    """The number of ranks, P."""
    strands: tuple[Strand, ...]
    chunk_multiple: int = 1
    """The length of every zigzag chunk is a multiple of this."""
    _views: dict[int, _RankView] = field(default_factory=dict, init=False, repr=False, compare=False)

    # What the micro-batch holds.

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """The global length of each strand, without padding."""
        return tuple(sum(chain.length for chain in strand.chains) for strand in self.strands)

    @property
    def owners(self) -> tuple[int | None, ...]:
        """The rank that holds each strand whole, or None where it is split."""
        return tuple(strand.owner for strand in self.strands)

    @cached_property
    def longest_path(self) -> int:
        """The global length of the longest sequence."""
        return max((chain.position + chain.length for chain in self._chains()), default=0)

    @cached_property
    def longest_image(self) -> int:
        """The most tokens that an image has. It is 0 unless the plan comes from `with_images`."""
        return max((len(image) for chain in self._chains() for image in chain.images), default=0)

    @cached_property
    def has_split_trees(self) -> bool:
        """Whether any split strand holds a branch of a tree."""
        return any(strand.owner is None and strand.chains[-1].depth for strand in self.strands)

    def simplify_mask(self, mask: Mask) -> Mask:
        """Return the mask without the rules that change nothing here, such as a window longer than every sample."""
        window = mask.window if mask.window and mask.window < self.longest_path else None
        period = mask.period if mask.period and mask.period < self.longest_path else None
        sees_whole_images = mask.sees_whole_images and self.longest_image > 1
        window_spares_images = mask.window_spares_images and window is not None and window < self.longest_image
        return Mask(window, period, sees_whole_images, window_spares_images)

    # Where the tokens lie.

    @property
    def split_ranges(self) -> tuple[range, ...]:
        """The local tokens of each split strand, which are the same in every shard."""
        return tuple(self._strand_tokens[None].values())

    @cached_property
    def ring_length(self) -> int:
        """The number of leading tokens of a shard that travel round the ring."""
        return sum(map(len, self.split_ranges))

    def whole_ranges(self, rank: int) -> tuple[range, ...]:
        """Return the local tokens of each strand that `rank` holds whole."""
        ranges = tuple(self._strand_tokens.get(rank, {}).values())
        if not ranges and not self.ring_length:
            # A rank with nothing to do still has to run every module, so it gets one token of padding.
            return (range(1),)
        return ranges

    def shard_length(self, rank: int) -> int:
        """Return the local length of a rank's shard, with its padding."""
        return self.ring_length + sum(map(len, self.whole_ranges(rank)))

    def token_indices(self) -> list[np.ndarray]:
        """Return an array for each rank, which gives each token of its shard its number in the forest, or PADDING."""
        split_parts = [np.empty((self.size, 0), int)]  # each is [P, chunk length]
        whole_parts: list[list[np.ndarray]] = [[] for _ in range(self.size)]
        for number, (chains, owner) in enumerate(self.strands):
            runs = [np.arange(run.start, run.stop) for chain in chains for run in chain.runs]
            if owner is not None:
                whole_parts[owner] += runs
                continue
            padded_length = self.size * len(self._strand_tokens[None][number])
            padding = np.full(padded_length - self.lengths[number], PADDING)
            chunks = np.concatenate([*runs, padding]).reshape(2 * self.size, -1)
            early_chunks = chunks[: self.size]
            late_chunks = chunks[self.size :][::-1]
            split_parts += [early_chunks, late_chunks]

        shards = []
        for ring_tokens, whole_runs in zip(np.hstack(split_parts), whole_parts, strict=True):
            shard = np.concatenate([ring_tokens, *whole_runs])
            shards.append(shard if len(shard) else np.array([PADDING]))
        return shards

    # What each rank computes.

    def blocks(self, rank: int, source: int, mask: Mask = CAUSAL) -> tuple[Block, ...]:
        """Return the blocks that the queries of `rank` compute against the keys of the rank `source`.

        Padding continues the last chain of its strand, where causality already hides it from real tokens.
        """
        view = self._view_of(rank)
        is_own_keys = source == rank
        if is_own_keys and not view.chains:
            return (Block(range(1), range(1), causal=True),)  # the idle rank's one token of padding

        blocks: list[Block] = []
        for placed in view.chains:
            if is_own_keys or placed.owner is None:
                blocks += self._blocks_within_chain(placed, rank, source, mask)
                if mask.sees_whole_images and placed.chain.images:
                    blocks += self._blocks_within_images(placed, rank, source, mask)
        for ancestor, descendants in view.ancestors:
            if is_own_keys or ancestor.owner is None:
                keys = self.chunks(ancestor, source)
                if keys:
                    blocks += _blocks_on_ancestor(descendants, keys, mask)
        return tuple(blocks)

    def ring_distances(self, mask: Mask = CAUSAL) -> list[int]:
        """Return how far behind a rank, in the ring, lie the ranks whose keys it may need.

        The answer is the same for every rank. It is 1 to P - 1, unless a window lets the ring skip distant ranks.
        """
        if not self.ring_length:
            return []
        window = mask.reach
        if window is None:
            return list(range(1, self.size))

        longest_reach = max(window, self.longest_image) if mask.sees_whole_images else window
        shortest_chunk = min(len(tokens) // 2 for tokens in self.split_ranges)
        chunks_in_reach = -(-(longest_reach - 1) // shortest_chunk)
        # An early chunk follows that of the rank before, and a late chunk that of the rank after. So both ways count.
        is_needed = np.array([min(distance, self.size - distance) <= chunks_in_reach for distance in range(self.size)])

        # A branch's first tokens see the tokens before its fork, and those may lie on any rank.
        for placed in self.placed_chains(None):
            start = placed.chain.position
            for ancestor, fork in placed.ancestors:
                query_ranks = self._ranks_holding(placed, start, fork + window - 1)
                key_ranks = self._ranks_holding(ancestor, start - window + 1, fork)
                is_needed[np.subtract.outer(query_ranks, key_ranks)] = True  # a negative distance wraps round
        return [distance for distance in range(1, self.size) if is_needed[distance]]

    # Plans that derive from this one.

    def with_images(self, is_image: np.ndarray) -> "ShardingPlan":
        """Return a plan that knows where its images lie. `is_image` has a flag for each token of the forest."""
        strands = []
        for chains, owner in self.strands:
            marked_chains = tuple(_with_images(chain, is_image) for chain in chains)
            strands.append(Strand(marked_chains, owner))
        return ShardingPlan(self.size, tuple(strands))

    def split_part(self, pooled_ranks: int) -> "ShardingPlan":
        """Return the plan of the split strands, once every `pooled_ranks` consecutive ranks have pooled their tokens.

        Ulysses pools them so. The result is again in zigzag order, for a smaller ring with longer chunks.
        """
        strands = tuple(self.strands[number] for number in self._strand_tokens[None])
        return ShardingPlan(self.size // pooled_ranks, strands, self.chunk_multiple * pooled_ranks)

    def whole_part(self, rank: int) -> "ShardingPlan":
        """Return the plan of the strands that `rank` holds whole, for a group of that rank alone."""
        numbers = self._strand_tokens.get(rank, ())
        return ShardingPlan(1, tuple(self.strands[number]._replace(owner=0) for number in numbers))

    # Finding chains in shards.

    def _chains(self) -> Iterator[Chain]:
        for strand in self.strands:
            yield from strand.chains

    @cached_property
    def _strand_tokens(self) -> dict[int | None, dict[int, range]]:
        """The local tokens of each strand, by its owner and then by its number."""
        local_lengths: dict[int | None, dict[int, int]] = {owner: {} for owner in (None, *self.owners)}
        for number, (owner, length) in enumerate(zip(self.owners, self.lengths, strict=True)):
            if owner is None:
                chunk = self.chunk_multiple * chunk_length(length, self.size * self.chunk_multiple)
                local_lengths[owner][number] = 2 * chunk
            else:
                local_lengths[owner][number] = length

        ring_length = sum(local_lengths[None].values())
        tokens = {}
        for owner, length_by_number in local_lengths.items():
            start = 0 if owner is None else ring_length
            ranges = consecutive(length_by_number.values(), start)
            tokens[owner] = dict(zip(length_by_number, ranges, strict=True))
        return tokens

    def placed_chains(self, owner: int | None) -> Iterator[PlacedChain]:
        """Yield the chains that `owner` holds whole, or for None the split ones."""
        lineage: list[PlacedChain] = []  # from a root down to the latest chain
        for number, tokens in self._strand_tokens.get(owner, {}).items():
            chains = self.strands[number].chains
            padded_length = len(tokens) * self.size if owner is None else len(tokens)
            spans = consecutive(chain.length for chain in chains)
            spans[-1] = range(spans[-1].start, padded_length)
            for chain, span in zip(chains, spans, strict=True):
                del lineage[chain.depth :]
                ancestors: tuple[tuple[PlacedChain, int], ...] = ()
                if lineage:
                    parent = lineage[-1]
                    ancestors = (*parent.ancestors, (parent, chain.position))
                placed = PlacedChain(chain, owner, tokens, span, ancestors)
                lineage.append(placed)
                yield placed

    def _view_of(self, rank: int) -> _RankView:
        """Return a rank's view. It is cached, so that a ring step costs what the rank holds, not the whole forest."""
        if rank in self._views:
            return self._views[rank]
        chains = []
        ancestors: dict[tuple[int, int], _Ancestor] = {}
        for placed in (*self.placed_chains(None), *self.placed_chains(rank)):
            chunks = self.chunks(placed, rank)
            if not chunks:
                continue
            chains.append(placed)
            for ancestor, fork in placed.ancestors:
                identity = (ancestor.strand_tokens.start, ancestor.span.start)  # far cheaper to hash than the chain
                if identity not in ancestors:
                    ancestors[identity] = _Ancestor(ancestor, [])
                ancestors[identity].descendants.append(_Descendant(chunks, fork))
        self._views[rank] = _RankView(chains, list(ancestors.values()))
        return self._views[rank]

    def _early_and_late(self, placed: PlacedChain, rank: int) -> tuple[range, range]:
        """Return a split chain's tokens in the rank's early and late chunk. If both have some, they adjoin."""
        tokens = placed.strand_tokens
        span = placed.span
        chunk = len(tokens) // 2
        early = tokens[:chunk]
        late = tokens[chunk:]
        if len(span) == self.size * len(tokens):  # the chain fills its strand, as an ordinary sample does
            return early, late
        early_offset = rank * chunk
        late_offset = (2 * self.size - 1 - rank) * chunk
        early = early[max(span.start - early_offset, 0) : max(span.stop - early_offset, 0)]
        late = late[max(span.start - late_offset, 0) : max(span.stop - late_offset, 0)]
        return early, late

    def chunks(self, placed: PlacedChain, rank: int) -> list[Chunk]:
        """Return what `rank` holds of a chain: one chunk if it is whole, and up to two if it is split."""
        span = placed.span
        position = placed.chain.position
        if placed.owner is not None:
            return [Chunk(placed.strand_tokens[span.start : span.stop], position)]
        chunk = len(placed.strand_tokens) // 2
        chunk_numbers = (rank, 2 * self.size - 1 - rank)
        chunks = []
        for tokens, number in zip(self._early_and_late(placed, rank), chunk_numbers, strict=True):
            if tokens:
                offset_in_chain = max(number * chunk - span.start, 0)
                chunks.append(Chunk(tokens, position + offset_in_chain))
        return chunks

    def _ranks_holding(self, placed: PlacedChain, start: int, stop: int) -> np.ndarray:
        """Return the ranks that hold a split chain's tokens between two positions."""
        position = placed.chain.position
        offsets = placed.span[max(start - position, 0) : stop - position]
        if not offsets:
            return np.arange(0)
        chunk = len(placed.strand_tokens) // 2
        chunk_numbers = np.arange(offsets[0] // chunk, offsets[-1] // chunk + 1)
        return np.minimum(chunk_numbers, 2 * self.size - 1 - chunk_numbers)

    # Cutting attention into blocks.

    def _blocks_within_chain(self, placed: PlacedChain, rank: int, source: int, mask: Mask) -> Iterator[Block]:
        """Yield the blocks of a chain's queries on `rank` against the same chain's keys on `source`."""
        chain = placed.chain
        if not _reaches(mask, chain.position + chain.length - 1, chain.position):
            for queries, keys in product(self.chunks(placed, rank), self.chunks(placed, source)):
                yield from local_attention_blocks(queries, keys, mask)
            return

        if source == rank:
            # The early chunk precedes the late one in the sample and in the shard, so together they are one triangle.
            tokens = _tokens_of(self.chunks(placed, rank))
            # The window hides nothing here, but lets the block share a kernel call with the longer ones.
            yield Block(tokens, tokens, causal=True, window=mask.window)
            return

        our_early, our_late = self._early_and_late(placed, rank)
        their_early, their_late = self._early_and_late(placed, source)
        if source < rank:
            # In the sample they lie as: their early, our early, our late, their late.
            block = Block(_adjoined(our_early, our_late), their_early, causal=False)
        else:
            # In the sample they lie as: our early, their early, their late, our late.
            block = Block(our_late, _adjoined(their_early, their_late), causal=False)
        if block.queries and block.keys:
            yield block

    def _blocks_within_images(self, placed: PlacedChain, rank: int, source: int, mask: Mask) -> Iterator[Block]:
        """Yield what the tokens of a chain's images see beyond what text at their positions would."""
        images = placed.chain.images
        for queries, keys in product(self.chunks(placed, rank), self.chunks(placed, source)):
            first = bisect_right(images, max(queries.position, keys.position), key=lambda image: image.stop)
            stop = bisect_left(images, min(queries.end, keys.end), key=lambda image: image.start)
            images_in_both = images[first:stop]
            yield from image_ahead_blocks(queries, keys, images_in_both)
            if mask.window and mask.window_spares_images:
                yield from image_behind_blocks(queries, keys, images_in_both, mask.window)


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


def _with_images(chain: Chain, is_image: np.ndarray) -> Chain:
    """Return the chain with the positions of its images. Each run of flagged tokens is one image."""
    flags = np.concatenate([is_image[run.start : run.stop] for run in chain.runs])
    edges = chain.position + np.flatnonzero(np.diff(flags, prepend=False, append=False))
    images = tuple(range(start, stop) for start, stop in edges.reshape(-1, 2).tolist())
    return chain._replace(images=images)


def _tokens_of(chunks: list[Chunk]) -> range:
    """Return the tokens of chunks that adjoin in a shard."""
    return range(chunks[0].tokens.start, chunks[-1].tokens.stop)


def _adjoined(early: range, late: range) -> range:
    """Join two adjoining ranges, either of which may be empty."""
    if early and late:
        return range(early.start, late.stop)
    return early or late
