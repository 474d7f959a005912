"""How runs follow each other. The tokens are cut at chunk edges, chain edges and forks.

Each run then continues one other run, its *predecessor*, or begins a sample. A whole sample without forks is one run,
and a split one is a line of 2P runs. A prompt with two answers that stays whole is a tree of three.
"""

from typing import NamedTuple

import numpy as np

from llamafactory_sp.sharding.plan import PlacedChain, ShardingPlan

NO_RUN = -1


class RunForest(NamedTuple):
    """The runs of all ranks' split strands, and then those that one rank holds whole. Each array has an entry for each.

    A tree's runs are consecutive, and those of one holder come in the order of its shard.
    """

    holder: np.ndarray
    """The rank that has the run's tokens."""
    start: np.ndarray
    """Its first token's index in the holder's shard."""
    length: np.ndarray
    predecessor: np.ndarray
    """The number of the run that it continues, or NO_RUN."""
    tree: np.ndarray
    """The number of its tree."""
    is_split: np.ndarray
    is_forked: np.ndarray
    """Whether its tree has a fork."""


def cut_into_runs(plan: ShardingPlan, rank: int) -> RunForest:
    """Return the runs that concern a rank. In here, a *row* counts through their strands, laid end to end unsplit."""
    num_split_rows = plan.size * plan.ring_length
    num_rows = num_split_rows + plan.shard_length(rank) - plan.ring_length

    def first_row(placed: PlacedChain) -> int:
        if placed.owner is None:
            return plan.size * placed.strand_tokens.start + placed.span.start
        return num_split_rows + placed.strand_tokens.start - plan.ring_length + placed.span.start

    def fork_row(placed: PlacedChain) -> int:
        """Return the row after the token that a chain continues. For a root it is 0, before which there is no run."""
        if not placed.ancestors:
            return 0
        parent, fork = placed.ancestors[-1]
        return first_row(parent) + fork - parent.chain.position

    chains = [*plan.placed_chains(None), *plan.placed_chains(rank)]
    chain_rows = np.array([first_row(placed) for placed in chains], int)
    fork_rows = np.array([fork_row(placed) for placed in chains], int)
    chunks = _chunks(plan, rank)
    edges = np.unique(np.concatenate([chunks.row, chain_rows, fork_rows, [num_rows]]))
    rows = edges[:-1]

    predecessor = np.arange(len(rows)) - 1
    first_runs = edges.searchsorted(chain_rows)
    predecessor[first_runs] = edges.searchsorted(fork_rows) - 1
    tree = np.cumsum(predecessor == NO_RUN) - 1
    chunk = chunks.row.searchsorted(rows, side="right") - 1
    return RunForest(
        holder=chunks.holder[chunk],
        start=chunks.start[chunk] + rows - chunks.row[chunk],
        length=np.diff(edges),
        predecessor=predecessor,
        tree=tree,
        is_split=rows < num_split_rows,
        is_forked=np.isin(tree, tree[first_runs[fork_rows > 0]]),
    )


class _Chunks(NamedTuple):
    row: np.ndarray
    holder: np.ndarray
    start: np.ndarray


def _chunks(plan: ShardingPlan, rank: int) -> _Chunks:
    """Return where each chunk of the split strands lies. The rank's whole strands follow as one more."""
    size = plan.size
    strand_starts = np.array([tokens.start for tokens in plan.split_ranges], int)[:, None]
    chunk_lengths = np.array([len(tokens) // 2 for tokens in plan.split_ranges], int)[:, None]
    numbers = np.arange(2 * size)
    holders = np.minimum(numbers, 2 * size - 1 - numbers)
    is_late = numbers >= size  # a late chunk follows the early one in the shard
    return _Chunks(
        row=np.append(size * strand_starts + numbers * chunk_lengths, size * plan.ring_length),
        holder=np.append(np.tile(holders, len(strand_starts)), rank),
        start=np.append(strand_starts + is_late * chunk_lengths, plan.ring_length),
    )
