"""The key table of indexed attention: a row for every token that one rank's queries might pick.

For each part of its plan, a rank gathers the split strands from the part's ranks and undoes the zigzag. Its own whole
strands follow. With P = 2, the split samples A and B, and the whole sample C on rank 0:

    shard of rank 0:   A0 A3  B0 B3 | C
    its table:         A0 A1 A2 A3  B0 B1 B2 B3 | C

So each chain is one run of *rows*, and the path from a root to a token is a few runs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llamafactory_sp.sharding.blocks import Chunk
from llamafactory_sp.sharding.nesting import Part
from llamafactory_sp.sharding.plan import PlacedChain, ShardingPlan


class Path(NamedTuple):
    """A chain with all that lies before it."""

    runs: tuple[range, ...]
    """The rows of its tokens, from position 0 on. The last run is the chain itself."""
    chunks: list[Chunk]
    """What this rank holds of the chain, as tokens of its whole shard."""


class Section(NamedTuple):
    """Where one part lies in the shard and in the table."""

    split_tokens: range
    whole_tokens: range
    split_rows: range
    whole_rows: range
    gathered_order: np.ndarray
    """For each split row, the index of its token among the split tokens of all ranks, laid end to end."""


class KeyTable:
    """The layout of one rank's table for one micro-batch."""

    def __init__(self, parts: Sequence[Part], rank: int) -> None:
        """`parts` are those that `rank` belongs to, in the order of its shard."""
        self.sections: list[Section] = []
        self.paths: list[Path] = []
        """One for each chain of the table, in the order of their rows."""
        self.num_tokens = 0
        self.num_rows = 0
        for part in parts:
            self._add_part(part.plan, part.ranks.index(rank))

    def token_positions(self) -> np.ndarray:
        """Return the position of each token of the shard."""
        chunks = [chunk for path in self.paths for chunk in path.chunks]
        return np.concatenate([np.arange(chunk.position, chunk.end) for chunk in chunks])

    def pools(self, size: int) -> np.ndarray:
        """Return the rows [pools, size] of each complete pool of consecutive positions, ordered by its last row.

        A pool belongs to the chain in which it ends, and may start in that chain's ancestors.
        """
        previous_row = np.arange(self.num_rows) - 1
        last_rows = []
        for path in self.paths:
            *ancestors, chain = path.runs
            if ancestors:
                previous_row[chain.start] = ancestors[-1][-1]
            first_position = sum(map(len, ancestors))
            rest_of_first_pool = size - 1 - first_position % size
            last_rows.append(np.arange(chain.start + rest_of_first_pool, chain.stop, size))
        members = [np.concatenate(last_rows)]
        while len(members) < size:
            members.insert(0, previous_row[members[0]])
        return np.stack(members, axis=1)

    def _add_part(self, plan: ShardingPlan, rank: int) -> None:
        split_tokens = range(self.num_tokens, self.num_tokens + plan.ring_length)
        whole_tokens = range(split_tokens.stop, self.num_tokens + plan.shard_length(rank))
        split_rows = range(self.num_rows, self.num_rows + plan.size * plan.ring_length)
        whole_rows = range(split_rows.stop, split_rows.stop + len(whole_tokens))
        self.sections.append(Section(split_tokens, whole_tokens, split_rows, whole_rows, _gathered_order(plan)))

        def rows_of(placed: PlacedChain) -> range:
            if placed.owner is None:
                strand_start = split_rows.start + plan.size * placed.strand_tokens.start
            else:
                strand_start = whole_rows.start + placed.strand_tokens.start - plan.ring_length
            return range(strand_start + placed.span.start, strand_start + placed.span.stop)

        chains = [*plan.placed_chains(None), *plan.placed_chains(rank)]
        for placed in chains:
            runs = [rows_of(ancestor)[: fork - ancestor.chain.position] for ancestor, fork in placed.ancestors]
            runs.append(rows_of(placed))
            chunks = [_shifted(chunk, split_tokens.start) for chunk in plan.chunks(placed, rank)]
            self.paths.append(Path(tuple(run for run in runs if run), chunks))
        if not chains:  # an idle rank has one token of padding
            self.paths.append(Path((whole_rows,), [Chunk(whole_tokens, 0)]))
        self.num_tokens = whole_tokens.stop
        self.num_rows = whole_rows.stop


def _shifted(chunk: Chunk, offset: int) -> Chunk:
    return Chunk(range(offset + chunk.tokens.start, offset + chunk.tokens.stop), chunk.position)


def _gathered_order(plan: ShardingPlan) -> np.ndarray:
    """Return the order that puts the split tokens of all ranks, laid end to end, back into the order of the strands."""
    by_rank = np.arange(plan.size * plan.ring_length).reshape(plan.size, plan.ring_length)
    pieces = [np.arange(0)]
    for tokens in plan.split_ranges:
        early_chunks, late_chunks = np.hsplit(by_rank[:, tokens.start : tokens.stop], 2)
        pieces += [early_chunks.ravel(), late_chunks[::-1].ravel()]
    return np.concatenate(pieces)
