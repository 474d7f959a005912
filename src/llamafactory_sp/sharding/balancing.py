"""Balances an optimizer step over all ranks and micro-batches. It only moves samples, and so changes no gradient.

Ranks wait for each other at every gradient reduction, and under ZeRO-3 or FSDP2 at every layer. So a step takes the sum
of its micro-batches' slowest ranks. Fixed groups get equally many tokens, but attention costs their square.

A *lot* is the packs that one fixed group would get for one micro-batch. From their lengths alone, `regroup` does this:

1. Short lots are joined, if that saves whole micro-batches.
2. Lots of like cost go into the same micro-batch.
3. A large job is cut into *pools* of a few machines, which are dealt equal costs.

Then `choose_widths` gives each sample of a pool its ring (see widths.py). A rank does that only for its own pool.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from llamafactory_sp.sharding.placing import COST_TOLERANCE, Work
from llamafactory_sp.sharding.rings import Rings
from llamafactory_sp.sharding.widths import WidthChooser, Widths

_TOKEN_TOLERANCE = 0.09
"""How many more tokens than without balancing a rank may hold. It leaves 1% for the padding of a tree's branches."""
_POOL_RANKS = 64
_POOL_GROUPS = 8
"""A pool has at most the larger of these two sizes."""
_JOINED_TOKENS = 6144
"""Lots are joined up to this many tokens for each rank. A longer shard is no faster, and may have to recompute more."""
_ROOM_SHARES = (0.5, 0.9, 0.25)
"""The values of `WidthChooser.room_share` to try. None is the best for every micro-batch."""
_GOOD_ENOUGH = 0.07
"""The next of those shares is tried while the slowest rank, with its transfers, lies this far above the mean cost."""
_LEAST_GAIN = 0.01
"""Fixed groups stay unless rings of other widths are faster by this share."""
_EVEN_LENGTHS = 1.1
"""Lengths count as even if the longest is at most this many times the shortest."""

LotNumbers = list[int]


@dataclass(frozen=True, kw_only=True)
class Balancer:
    """Balances the steps of one job. It is deterministic, so the ranks agree without talking."""

    rings: Rings
    splits_all: bool = False
    """Whether no ring may be narrower than a fixed group."""
    joins_lots: bool = True
    """It must be false if a lot may need more memory than its tokens show."""
    limits_media: bool = False
    """Whether a rank's images take memory as its tokens do, because the vision tower is trained."""

    @cached_property
    def pools(self) -> list[range]:
        """The ranks of each pool."""
        return list(self._pools_in(range(self.rings.num_ranks)))

    def regroup(self, lots: Sequence[Work], fullest: int) -> list[list[LotNumbers]]:
        """Return the lots of each fixed group in each micro-batch. `lots` lists them by micro-batch, and then by group.

        `fullest` sets the limit of memory. It is a number of tokens that some fixed group computes without balancing.
        """
        group_size = self.rings.group_size
        num_groups = self.rings.num_ranks // group_size
        joined = [[lot] for lot in range(len(lots))]
        if self.joins_lots:
            joined = _join(lots, num_groups, min(fullest, _JOINED_TOKENS * group_size)) or joined
        if len(joined) == len(lots) and _is_even(np.reshape([lot.cost for lot in lots], (-1, num_groups))):
            return [joined[start : start + num_groups] for start in range(0, len(joined), num_groups)]

        costs = [sum(lots[lot].cost for lot in own) for own in joined]
        by_falling_cost = sorted(range(len(joined)), key=lambda number: -costs[number])
        micro_batches = []
        for start in range(0, len(joined), num_groups):
            dealt = self._deal_to_pools(by_falling_cost[start : start + num_groups], costs)
            micro_batches.append([joined[number] for number in dealt])
        return micro_batches

    def may_gain(self, lots: Sequence[Work], lengths: np.ndarray) -> bool:
        """Return whether other rings could beat a pool's fixed groups. `lengths` are those of the lots' samples."""
        if not _is_even(np.array([[lot.cost for lot in lots]])):
            return True
        # No group waits. But one that spans machines may have samples that a ring within a machine would serve better.
        spans_machines = self.rings.group_size > self.rings.ranks_per_machine
        return spans_machines and len(lengths) > 1 and lengths.max() > _EVEN_LENGTHS * lengths.min()

    def choose_widths(self, by_group: Sequence[Sequence[Work]], fullest: int, pool: range) -> Widths | None:
        """Return the rings of a pool for one micro-batch, or None unless they are faster than its fixed groups.

        `by_group` lists the samples of each of those groups, and the result numbers them in that order. `fullest` is
        as for `regroup`.
        """
        max_tokens = (1 + _TOKEN_TOLERANCE) * fullest / self.rings.group_size
        works = list(chain.from_iterable(by_group))
        mean_cost = sum(work.cost for work in works) / len(pool)
        best = None
        time_to_beat = self._least_fixed_time(by_group, pool) / (1 + _LEAST_GAIN)
        for room_share in _ROOM_SHARES:
            chooser = WidthChooser(
                works=works, rings=self.rings, max_tokens=max_tokens, room_share=room_share, splits_all=self.splits_all
            )
            widths = chooser.choose(pool)
            if widths.most_tokens <= max_tokens and widths.time < time_to_beat:
                best = widths
                time_to_beat = widths.time
            if time_to_beat <= (1 + _GOOD_ENOUGH) * mean_cost:
                break
        return best

    def _pools_in(self, ranks: range) -> Iterator[range]:
        if len(ranks) <= max(_POOL_RANKS, _POOL_GROUPS * self.rings.group_size):
            yield ranks
            return
        for half in self.rings.halves(ranks):
            yield from self._pools_in(half)

    def _deal_to_pools(self, by_falling_cost: list[int], costs: list[float]) -> list[int]:
        """Put one entry for each group in order, by giving each to the cheapest pool that still has a free group."""
        dealt: list[list[int]] = [[] for _ in self.pools]
        open_pools = [(0.0, pool) for pool in range(len(self.pools))]  # a heap, by the cost of one group
        for number in by_falling_cost:
            cost, pool = heapq.heappop(open_pools)
            dealt[pool].append(number)
            num_groups = len(self.pools[pool]) // self.rings.group_size
            if len(dealt[pool]) < num_groups:
                heapq.heappush(open_pools, (cost + costs[number] / num_groups, pool))
        return list(chain.from_iterable(dealt))

    def _least_fixed_time(self, by_group: Sequence[Sequence[Work]], pool: range) -> float:
        """Return the time of the slowest fixed group, if it evened out its ranks with the fewest transfers."""
        size = self.rings.group_size
        times = []
        for number, works in enumerate(by_group):
            ring = self.rings.ring(pool[number * size : (number + 1) * size], self.rings.ulysses_size)
            mean_cost = sum(work.cost for work in works) / size
            split = [work for work in works if self.splits_all or work.cost > (1 + COST_TOLERANCE) * mean_cost]
            tokens = sum(work.tokens for work in split) / size
            attention = sum(work.cost for work in split) / size - tokens
            times.append(mean_cost + ring.overhead(tokens, attention))
        return max(times)


def is_within_memory(tokens: float, tokens_with_fixed_groups: float) -> bool:
    """Return whether a rank may hold so many tokens, where it would hold the others without balancing."""
    return tokens <= (1 + _TOKEN_TOLERANCE) * tokens_with_fixed_groups


def _is_even(costs: np.ndarray) -> bool:
    """Return whether fixed groups with these costs [micro-batches, groups] hardly wait for each other."""
    return bool(costs.max(axis=1).sum() <= (1 + COST_TOLERANCE) * costs.mean(axis=1).sum())


def _join(lots: Sequence[Work], num_groups: int, max_tokens: int) -> list[LotNumbers] | None:
    """Join lots into as few micro-batches as they fit, with an entry for each group. Return None if none is saved.

    Each micro-batch that is saved spares the engine's transfers, and lets short samples run beside a long one.
    """
    fullest_first = sorted(range(len(lots)), key=lambda lot: -lots[lot].tokens)
    total_tokens = sum(min(lot.tokens, max_tokens) for lot in lots)
    num_micro_batches = max(math.ceil(total_tokens / (num_groups * max_tokens)), 1)
    while num_micro_batches * num_groups < len(lots):
        joined = _join_into(num_micro_batches * num_groups, lots, fullest_first, max_tokens)
        if joined:
            return joined
        num_micro_batches += 1 + num_micro_batches // 4  # which bounds the tries by a logarithm
    return None


def _join_into(count: int, lots: Sequence[Work], fullest_first: list[int], max_tokens: int) -> list[LotNumbers] | None:
    """Add each lot to the emptiest of `count` entries. Return None if one does not fit."""
    joined: list[LotNumbers] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]  # a heap, by tokens
    for lot in fullest_first:
        tokens, number = loads[0]
        if tokens and tokens + lots[lot].tokens > max_tokens:
            return None
        joined[number].append(lot)
        heapq.heapreplace(loads, (tokens + lots[lot].tokens, number))
    return joined
