"""A plan says which rank of a group holds which tokens of a micro-batch, and which blocks it computes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from llamafactory_sp.sharding.blocks import Block, Chunk, consecutive, window_blocks
from llamafactory_sp.sharding.zigzag import chunk_length

PADDING = -1


class Segment(NamedTuple):
    """A sample is a trunk, and any branches: each continues the trunk's positions, and sees it and itself."""

    sample: int
    start: int
    """Its first token's index in the concatenated samples."""
    length: int
    position: int
    trunk: "Segment | None"


@dataclass(frozen=True)
class Plan:
    """A shard holds the rank's two chunks of every segment of the split samples, and then its whole samples."""

    size: int
    lengths: tuple[int, ...]
    owners: tuple[int | None, ...]
    """For each sample, the rank that holds it whole, or None if it is split."""
    branches: tuple[tuple[int, ...], ...] = ()
    """For each sample, the lengths of the branches that make up its end. Empty if no sample has any."""
    grain: int = 1
    """Chunks are a multiple of this long."""

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        segments = []
        for sample, start in zip(range(len(self.lengths)), accumulate(self.lengths, initial=0), strict=False):
            branches = self.branches[sample] if self.branches else ()
            segments.append(trunk := Segment(sample, start, self.lengths[sample] - sum(branches), 0, None))
            for offset, length in zip(accumulate(branches, initial=trunk.length), branches, strict=False):
                segments.append(Segment(sample, start + offset, length, trunk.length, trunk))
        return tuple(segments)

    @property
    def split_ranges(self) -> tuple[range, ...]:
        """The tokens of each split segment, which are the same in every shard."""
        return tuple(self._split.values())

    @cached_property
    def ring_length(self) -> int:
        """How many leading tokens of a shard travel round the ring."""
        return sum(map(len, self.split_ranges))

    def whole_ranges(self, rank: int) -> tuple[range, ...]:
        # A rank with nothing to do still has to run every module, so it gets one token of padding.
        return tuple(self._whole(rank).values()) or (() if self.ring_length else (range(1),))

    def token_index(self, rank: int) -> np.ndarray:
        """For each place in the shard, its token's index in the concatenated samples, or PADDING."""
        parts = []
        for segment, tokens in (self._split | self._whole(rank)).items():
            for chunk in self._chunks(segment, tokens, rank):
                offsets = np.arange(chunk.position, chunk.end) - segment.position
                parts.append(np.where(offsets < segment.length, segment.start + offsets, PADDING))
        return np.concatenate(parts or [np.array([PADDING])])

    def blocks(self, rank: int, source: int, window: int | None = None) -> tuple[Block, ...]:
        """What the queries of `rank` compute against the keys of `source`.

        Padding lies at the end of its segment, where causality already hides it from that segment's real tokens.
        """
        held = self._split | self._whole(rank) if source == rank else self._split
        if source == rank and not held:
            return (Block(range(1), range(1), causal=True),)
        blocks: list[Block] = []
        for segment, tokens in held.items():
            blocks += self._within(segment, tokens, rank, source, window)
            if segment.trunk:
                blocks += self._on_trunk(segment, tokens, held[segment.trunk], rank, source, window)
        return tuple(blocks)

    def ring_distances(self, window: int | None = None) -> list[int]:
        """How far behind it in the ring lie the ranks whose keys a rank may need. The same for every rank."""
        reach = 0
        for segment, tokens in self._split.items():
            reach = max(reach, self.size if window is None or segment.trunk else -(-(window - 1) // (len(tokens) // 2)))
        return [distance for distance in range(1, self.size) if min(distance, self.size - distance) <= reach]

    def joined(self, ranks: int) -> "Plan":
        """The split samples, as they lie once every `ranks` consecutive ranks have pooled their tokens."""
        return self._only(None, self.size // ranks, self.grain * ranks)

    def alone(self, rank: int) -> "Plan":
        """The whole samples of `rank`."""
        return self._only(rank, 1, 1)

    def _only(self, owner: int | None, size: int, grain: int) -> "Plan":
        kept = [sample for sample, its_owner in enumerate(self.owners) if its_owner == owner]
        lengths, owners = tuple(self.lengths[sample] for sample in kept), (None if owner is None else 0,) * len(kept)
        return Plan(size, lengths, owners, self.branches and tuple(self.branches[sample] for sample in kept), grain)

    @cached_property
    def _split(self) -> dict[Segment, range]:
        segments = [segment for segment in self.segments if self.owners[segment.sample] is None]
        tokens = [2 * self.grain * chunk_length(segment.length, self.size * self.grain) for segment in segments]
        return dict(zip(segments, consecutive(tokens), strict=True))

    def _whole(self, rank: int) -> dict[Segment, range]:
        segments = [segment for segment in self.segments if self.owners[segment.sample] == rank]
        return dict(zip(segments, consecutive([segment.length for segment in segments], self.ring_length), strict=True))

    def _chunks(self, segment: Segment, tokens: range, rank: int) -> list[Chunk]:
        if self.owners[segment.sample] is not None:
            return [Chunk(tokens, segment.position)]
        half = len(tokens) // 2
        early, late = (segment.position + number * half for number in (rank, 2 * self.size - 1 - rank))
        return [Chunk(tokens[:half], early), Chunk(tokens[half:], late)]

    def _within(self, segment: Segment, tokens: range, rank: int, source: int, window: int | None) -> Iterator[Block]:
        if window is not None and window < segment.length:
            for queries, keys in product(self._chunks(segment, tokens, rank), self._chunks(segment, tokens, source)):
                yield from window_blocks(queries, keys, window)
        elif source == rank:
            # The window hides nothing here, but lets the block share the longer ones' call.
            yield Block(tokens, tokens, True, window)
        elif source < rank:  # the source's early chunk precedes both of ours, and its late chunk follows both
            yield Block(tokens, tokens[: len(tokens) // 2], causal=False)
        else:  # both of the source's chunks lie between ours
            yield Block(tokens[len(tokens) // 2 :], tokens, causal=False)

    def _on_trunk(
        self, branch: Segment, tokens: range, trunk_tokens: range, rank: int, source: int, window: int | None
    ) -> Iterator[Block]:
        assert branch.trunk is not None
        real = [
            Chunk(chunk.tokens[: max(branch.position - chunk.position, 0)], chunk.position)
            for chunk in self._chunks(branch.trunk, trunk_tokens, source)
        ]
        if window is not None and window < branch.position + branch.length:
            for queries, keys in product(self._chunks(branch, tokens, rank), real):
                yield from window_blocks(queries, keys, window)
        elif count := sum(len(chunk.tokens) for chunk in real):
            yield Block(tokens, trunk_tokens[:count], causal=False)
