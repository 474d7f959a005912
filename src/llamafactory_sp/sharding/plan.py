"""A plan says which rank of a group holds which tokens of a micro-batch, and which blocks it computes."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from llamafactory_sp.sharding.zigzag import chunk_length, rank_ranges

PADDING = -1


@dataclass(frozen=True)
class Block:
    """Rows of one shard's queries against rows of one shard's keys."""

    queries: range
    keys: range
    causal: bool
    """A causal block is square, so it does not matter which corner a kernel aligns its mask with."""


@dataclass(frozen=True)
class Plan:
    """A shard holds the rank's two chunks of every split sample, and then its whole samples."""

    size: int
    lengths: tuple[int, ...]
    owners: tuple[int | None, ...]
    """For each sample, the rank that holds it whole, or None if it is split."""

    @cached_property
    def split_rows(self) -> tuple[range, ...]:
        """The rows of each split sample, which are the same in every shard."""
        pairs = zip(self.lengths, self.owners, strict=True)
        return _consecutive([2 * chunk_length(length, self.size) for length, owner in pairs if owner is None], 0)

    @property
    def ring_length(self) -> int:
        """How many leading rows of a shard travel round the ring."""
        return self.split_rows[-1].stop if self.split_rows else 0

    def whole_rows(self, rank: int) -> tuple[range, ...]:
        lengths = [length for length, owner in zip(self.lengths, self.owners, strict=True) if owner == rank]
        if not lengths and not self.split_rows:
            # A rank with nothing to do still has to run every module, so it gets one token of padding.
            lengths = [1]
        return _consecutive(lengths, self.ring_length)

    def token_index(self, rank: int) -> np.ndarray:
        """For each row of the shard, its index in the concatenated samples, or PADDING."""
        split, whole = [], []
        for start, length, owner in zip(accumulate(self.lengths, initial=0), self.lengths, self.owners, strict=False):
            if owner is None:
                for chunk in rank_ranges(length, self.size, rank):
                    positions = np.arange(chunk.start, chunk.stop)
                    split.append(np.where(positions < length, start + positions, PADDING))
            elif owner == rank:
                whole.append(np.arange(start, start + length))
        return np.concatenate(split + whole or [np.array([PADDING])])

    def blocks(self, rank: int, source: int) -> tuple[Block, ...]:
        """What the queries of `rank` compute against the keys of `source`.

        Padding lies at the end of its sample, where causality already hides it from every real token.
        """
        if source == rank:
            return tuple(Block(rows, rows, causal=True) for rows in self.split_rows + self.whole_rows(rank))
        if source < rank:
            # The source's early chunk precedes both of ours, and its late chunk follows both.
            return tuple(Block(rows, rows[: len(rows) // 2], causal=False) for rows in self.split_rows)
        # Both of the source's chunks lie between ours.
        return tuple(Block(rows[len(rows) // 2 :], rows, causal=False) for rows in self.split_rows)


def _consecutive(lengths: list[int], start: int) -> tuple[range, ...]:
    starts = accumulate(lengths, initial=start)
    return tuple(range(first, first + length) for first, length in zip(starts, lengths, strict=False))
