"""Deals the samples of an optimizer step to the ranks: in fixed groups, or balanced (see sharding/balancing.py)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from llamafactory_sp.data.batching.bundles import Bundle, bundle
from llamafactory_sp.data.batching.merging import merge_samples
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.shards import Placement, ShardBuilder
from llamafactory_sp.sharding.balancing import Balancer, is_within_memory
from llamafactory_sp.sharding.placing import Work
from llamafactory_sp.sharding.widths import Widths


class Assignment(NamedTuple):
    """What one group computes in one micro-batch."""

    ranks: range
    """The group's ranks in the job. They are a fixed group, or several that a ring joins."""
    members: Sequence[int]
    """The indices of its samples."""
    placements: Sequence[Placement] = ()
    """The ring of each sample. Without them, the group is a fixed one and plans for itself."""


@dataclass(frozen=True, kw_only=True)
class Dealer:
    """It is deterministic, so each rank can deal for itself."""

    builder: ShardBuilder
    balancer: Balancer | None = None
    """Without one, the groups are fixed."""

    @property
    def group_size(self) -> int:
        return self.builder.planner.size

    def deal(
        self, packs: Packs, lots: Sequence[Sequence[list[int]]], rank: int | None = None
    ) -> Iterator[list[Assignment]]:
        """Yield the assignments of each micro-batch: that of the group of `rank`, or else those of all groups.

        `lots[micro_batch][group]` holds the packs that a fixed group gets. Balancing may need fewer micro-batches.
        """
        lots, fullest = self.regroup(packs, lots)
        pools = [pool for pool in self.pools(len(lots[0])) if rank is None or rank in pool]
        for by_group in lots:
            assignments = chain.from_iterable(self.assign(packs, by_group, pool, fullest) for pool in pools)
            yield [own for own in assignments if rank is None or rank in own.ranks]

    def pools(self, num_groups: int) -> list[range]:
        """Return the ranks that plan together. Without balancing, each fixed group is a pool."""
        return self.balancer.pools if self.balancer else self._fixed_groups(range(num_groups * self.group_size))

    def lots_of(self, pool: range, by_group: Sequence[list[int]]) -> Sequence[list[int]]:
        """Return a pool's lots, among those of one micro-batch."""
        return by_group[pool.start // self.group_size : pool.stop // self.group_size]

    def _fixed_groups(self, ranks: range) -> list[range]:
        return [range(start, start + self.group_size) for start in ranks[:: self.group_size]]

    def regroup(self, packs: Packs, lots: Sequence[Sequence[list[int]]]) -> tuple[Sequence[Sequence[list[int]]], int]:
        """Return the lots in their balanced order, and the tokens that the longest of them computes at least."""
        if not self.balancer:
            return lots, 0
        flat_lots = list(chain.from_iterable(lots))
        works = self._estimate(packs, flat_lots)
        # Lengths do not show the starts that samples share, so the limit of memory comes from reading one lot.
        longest = max(range(len(works)), key=lambda lot: works[lot].tokens)
        samples = [packs.samples[member] for member in packs.members(flat_lots[longest])]
        fullest = len(merge_samples(samples, self.builder.vision, shares=self.builder.shares_prefixes).keys)
        regrouped = []
        for by_group in self.balancer.regroup(works, fullest):
            regrouped.append([[pack for lot in joined for pack in flat_lots[lot]] for joined in by_group])
        return regrouped, fullest

    def _estimate(self, packs: Packs, lots: Sequence[list[int]]) -> list[Work]:
        """Return the work of each lot, as far as the lengths of its samples tell."""
        lot_of_pack = np.arange(len(lots)).repeat([len(lot) for lot in lots])
        own_packs = np.fromiter(chain.from_iterable(lots), int)
        tokens = np.bincount(lot_of_pack, packs.lengths[own_packs], len(lots)).astype(int)
        squares = np.bincount(lot_of_pack, packs.squared_lengths[own_packs], len(lots))
        costs = tokens + squares / self.builder.planner.crossover
        return list(map(Work, tokens.tolist(), costs.tolist()))

    def assign(self, packs: Packs, by_group: Sequence[list[int]], pool: range, fullest: int) -> list[Assignment]:
        """Return the assignments of a pool for one micro-batch. `by_group` and `fullest` come from `regroup`."""
        lots = self.lots_of(pool, by_group)
        members_by_group = [packs.members(lot) for lot in lots]
        fixed = list(map(Assignment, self._fixed_groups(pool), members_by_group))
        balancer = self.balancer
        lengths = packs.samples.lengths[list(chain.from_iterable(members_by_group))]
        if not balancer or not balancer.may_gain(self._estimate(packs, lots), lengths):
            return fixed  # before any sample is read

        bundles_by_group = []
        for members in members_by_group:
            bundles_by_group.append(bundle(members, [packs.samples[member] for member in members], self.builder))
        works_by_group = [[own.work for own in bundles] for bundles in bundles_by_group]
        widths = balancer.choose_widths(works_by_group, fullest, pool)
        if widths is None:
            return fixed
        balanced = list(self._by_group(widths, list(chain.from_iterable(bundles_by_group)), pool, balancer))
        if balancer.limits_media and not is_within_memory(
            self._most_media(packs, balanced), self._most_media(packs, fixed)
        ):
            return fixed
        return balanced

    def _most_media(self, packs: Packs, assignments: list[Assignment]) -> float:
        """Return the most tokens of images and videos that a rank's tower encodes, if each group shares them evenly."""
        vision = self.builder.vision
        if vision is None:
            return 0
        shares = []
        for ranks, members, _ in assignments:
            items = [item for member in members for item in packs.samples[member].media]
            shares.append(sum(item.grid[0] * vision.tokens_per_slice(item) for item in items) / len(ranks))
        return max(shares)

    def _by_group(self, widths: Widths, bundles: list[Bundle], pool: range, balancer: Balancer) -> Iterator[Assignment]:
        """Yield an assignment for each outermost ring.

        No group is smaller than a fixed one, whose ranks go on sharing out the head's work and the images.
        """
        rings = list(widths.samples_by_ring)
        widest_from: dict[int, range] = {}
        for ranks in sorted([*rings, *self._fixed_groups(pool)], key=len):
            widest_from[ranks.start] = ranks
        start = pool.start
        while start < pool.stop:
            group = widest_from[start]
            members: list[int] = []
            placements = []
            for ranks in rings:
                if ranks.start not in group:
                    continue
                first_sample = len(members)
                members += chain.from_iterable(bundles[own].members for own in widths.samples_by_ring[ranks])
                ranks_in_group = range(ranks.start - start, ranks.stop - start)
                ulysses_size = balancer.rings.ring(ranks).ulysses_size
                placements.append(Placement(ranks_in_group, ulysses_size, range(first_sample, len(members))))
            yield Assignment(group, members, placements)
            start = group.stop
