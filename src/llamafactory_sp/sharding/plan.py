"""A sharding plan says which rank of a group holds which tokens of a micro-batch.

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

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from llamafactory_sp.sharding.blocks import (
    Chunk,
    consecutive,
)
from llamafactory_sp.sharding.mask import Mask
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


@dataclass(frozen=True)
class ShardingPlan:
    """The layout of one micro-batch over the ranks of a group. Every rank holds the same plan."""

    size: int
    """The number of ranks, P."""
    strands: tuple[Strand, ...]
    chunk_multiple: int = 1
    """The length of every zigzag chunk is a multiple of this."""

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

    def early_and_late(self, placed: PlacedChain, rank: int) -> tuple[range, range]:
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
        for tokens, number in zip(self.early_and_late(placed, rank), chunk_numbers, strict=True):
            if tokens:
                offset_in_chain = max(number * chunk - span.start, 0)
                chunks.append(Chunk(tokens, position + offset_in_chain))
        return chunks


def _with_images(chain: Chain, is_image: np.ndarray) -> Chain:
    """Return the chain with the positions of its images. Each run of flagged tokens is one image."""
    flags = np.concatenate([is_image[run.start : run.stop] for run in chain.runs])
    edges = chain.position + np.flatnonzero(np.diff(flags, prepend=False, append=False))
    images = tuple(range(start, stop) for start, stop in edges.reshape(-1, 2).tolist())
    return chain._replace(images=images)
