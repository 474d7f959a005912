"""Choosing a plan: keep as many samples whole as an even load allows, and split the rest."""

import bisect
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llamafactory_sp.sharding.plan import Plan
from llamafactory_sp.sharding.zigzag import chunk_length

# How far the busiest rank may lie above the mean. Cost sets the time of a step, and tokens set its memory.
COST_TOLERANCE = 0.02
TOKEN_TOLERANCE = 0.10
# Where padding alone exceeds those, how far it may lie above the padded mean, and how many caps are tried for that.
PADDED_COST_TOLERANCE = 0.03
CAPS = 32

Owners = list[int | None]


class _Load(NamedTuple):
    highest_cost: float
    mean_cost: float
    most_tokens: int
    owners: Owners

    @property
    def is_even(self) -> bool:
        return self.highest_cost <= (1 + PADDED_COST_TOLERANCE) * self.mean_cost


@dataclass(frozen=True, kw_only=True)
class Planner:
    size: int
    crossover: float
    """The sample length at which attention costs as much as the rest of a layer."""
    split_all: bool = False

    def cost(self, length: int) -> float:
        return length + length * length / self.crossover

    def rank_costs(self, plan: Plan) -> list[float]:
        shared = sum(self.cost(len(held) * self.size) for held in plan.split_ranges) / self.size
        return [shared + sum(self.cost(len(held)) for held in plan.whole_ranges(rank)) for rank in range(self.size)]

    def plan(self, lengths: Sequence[int], branches: Sequence[tuple[int, ...]] = ()) -> Plan:
        """A pure function, so every rank of a group arrives at the same plan without talking."""
        assert all(length > 0 for length in lengths)
        owners: Owners = [0 if self.size == 1 else None] * len(lengths)
        if self.size > 1 and lengths and not self.split_all:
            longest_first = sorted(range(len(lengths)), key=lambda sample: -lengths[sample])
            placed = self._place([lengths[sample] for sample in longest_first])
            for sample, owner in zip(longest_first, placed, strict=True):
                owners[sample] = owner
        return Plan(self.size, tuple(lengths), tuple(owners), tuple(branches) if any(branches) else ())

    def _place(self, lengths: list[int]) -> Owners:
        """With only two or three whole samples a rank, dealing leaves gaps. Filling the ranks to a cap closes them."""
        ranks = self._place_shortest(lengths)
        dealt = self._load(lengths, [*[None] * (len(lengths) - len(ranks)), *ranks])
        if dealt.is_even:
            return dealt.owners
        most_cost = (1 + COST_TOLERANCE) * dealt.highest_cost
        most_tokens = max((1 + TOKEN_TOLERANCE) * sum(lengths) / self.size, dealt.most_tokens)
        filled = (self._load(lengths, self._fill(lengths, dealt.mean_cost * cap / CAPS)) for cap in range(CAPS + 1))
        fitting = (one for one in filled if one.highest_cost <= most_cost and one.most_tokens <= most_tokens)
        return min((one for one in fitting if one.is_even), key=lambda one: one.highest_cost, default=dealt).owners

    def _place_shortest(self, lengths: list[int]) -> list[int]:
        """Split the longest samples one by one until the others deal out evenly; return the ranks of those others."""
        mean_cost = sum(map(self.cost, lengths)) / self.size
        mean_tokens = sum(lengths) / self.size
        shared_cost, shared_tokens = 0.0, 0

        def excess(whole_cost: float, whole_tokens: int) -> float:
            """At most 1 if a rank with this much whole work is within both tolerances."""
            return max(
                ((shared_cost + whole_cost) / mean_cost - 1) / COST_TOLERANCE,
                ((shared_tokens + whole_tokens) / mean_tokens - 1) / TOKEN_TOLERANCE,
            )

        # Padding can put tiny batches out of tolerance whatever we do. Then the least uneven choice wins.
        best_excess, best_ranks = math.inf, []
        for split_count, length in enumerate(lengths):
            if excess(self.cost(length), length) < best_excess:
                ranks, cost, tokens = self._deal(lengths[split_count:])
                if excess(cost, tokens) < best_excess:
                    best_excess, best_ranks = excess(cost, tokens), ranks
                if best_excess <= 1:
                    return best_ranks
            held = 2 * chunk_length(length, self.size)
            shared_cost += self.cost(held * self.size) / self.size
            shared_tokens += held
        return [] if excess(0, 0) < best_excess else best_ranks

    def _deal(self, lengths: list[int]) -> tuple[list[int], float, int]:
        """Give each sample to the idlest rank. Returns their ranks, and the highest cost and token count."""
        loads = [(0.0, 0, rank) for rank in range(self.size)]
        ranks = []
        for length in lengths:
            cost, tokens, rank = loads[0]
            heapq.heapreplace(loads, (cost + self.cost(length), tokens + length, rank))
            ranks.append(rank)
        return ranks, max(cost for cost, _, _ in loads), max(tokens for _, tokens, _ in loads)

    def _fill(self, lengths: list[int], cap: float) -> Owners:
        """Give each sample to the fullest rank that stays within the cost `cap`, or else split it."""
        rooms = [(cap, rank) for rank in range(self.size)]
        owners: Owners = [None] * len(lengths)
        for sample, cost in enumerate(map(self.cost, lengths)):
            if (place := bisect.bisect_left(rooms, (cost, 0))) < self.size:
                room, rank = rooms.pop(place)
                bisect.insort(rooms, (room - cost, rank))
                owners[sample] = rank
        return owners

    def _load(self, lengths: list[int], owners: Owners) -> _Load:
        shared_cost, shared, costs, tokens = 0.0, 0, [0.0] * self.size, [0] * self.size
        for length, owner in zip(lengths, owners, strict=True):
            if owner is None:
                held = 2 * chunk_length(length, self.size)
                shared_cost += self.cost(held * self.size) / self.size
                shared += held
            else:
                costs[owner] += self.cost(length)
                tokens[owner] += length
        return _Load(shared_cost + max(costs), shared_cost + sum(costs) / self.size, shared + max(tokens), owners)
