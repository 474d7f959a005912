"""Keeping as many samples whole as an even load allows, and splitting the rest. A tree counts as one sample here."""

import bisect
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from llamafactory_sp.sharding.zigzag import chunk_length

# How far the busiest rank may lie above the mean. Cost sets the time of a step, and tokens set its memory.
COST_TOLERANCE = 0.02
TOKEN_TOLERANCE = 0.10
# Where padding alone exceeds those, how far it may lie above the padded mean, and how many caps are tried for that.
PADDED_COST_TOLERANCE = 0.03
CAPS = 32
# After dealing this many samples in all, the search splits ever more of them between two tries, which bounds its time.
DEALING_BUDGET = 30_000

Owners = list[int | None]


class Work(NamedTuple):
    tokens: int
    cost: float
    """1 for each token, and the rest for attention."""


class _Load(NamedTuple):
    highest_cost: float
    mean_cost: float
    most_tokens: int
    owners: Owners

    @property
    def is_even(self) -> bool:
        return self.highest_cost <= (1 + PADDED_COST_TOLERANCE) * self.mean_cost


def place(samples: Sequence[Work], size: int) -> Owners:
    """For each sample, the rank that holds it whole, or None if it is split."""
    dearest_first = sorted(range(len(samples)), key=lambda sample: -samples[sample].cost)
    owners: Owners = [None] * len(samples)
    placed = _Placer([samples[sample] for sample in dearest_first], size).place() if samples else []
    for sample, owner in zip(dearest_first, placed, strict=True):
        owners[sample] = owner
    return owners


@dataclass(frozen=True)
class _Placer:
    samples: list[Work]
    """The dearest first."""
    size: int

    @property
    def _ranks_in_use(self) -> int:
        """Only this many first ranks can get a whole sample, so the others need not be looked at."""
        return min(self.size, len(self.samples))

    def place(self) -> Owners:
        """With only two or three whole samples a rank, dealing leaves gaps. Filling the ranks to a cap closes them."""
        ranks = self._place_cheapest()
        dealt = self._load([*[None] * (len(self.samples) - len(ranks)), *ranks])
        if dealt.is_even:
            return dealt.owners
        most_cost = (1 + COST_TOLERANCE) * dealt.highest_cost
        mean_tokens = sum(sample.tokens for sample in self.samples) / self.size
        most_tokens = max((1 + TOKEN_TOLERANCE) * mean_tokens, dealt.most_tokens)
        filled = (self._load(self._fill(dealt.mean_cost * cap / CAPS)) for cap in range(CAPS + 1))
        fitting = (one for one in filled if one.highest_cost <= most_cost and one.most_tokens <= most_tokens)
        return min((one for one in fitting if one.is_even), key=lambda one: one.highest_cost, default=dealt).owners

    def _place_cheapest(self) -> list[int]:
        """Split the dearest samples one by one until the others deal out evenly; return the ranks of those others."""
        mean_tokens, mean_cost = (sum(column) / self.size for column in zip(*self.samples, strict=True))
        split_cost, split_tokens = 0.0, 0

        def excess(whole_tokens: int, whole_cost: float) -> float:
            """At most 1 if a rank with this much whole work is within both tolerances."""
            return max(
                ((split_cost + whole_cost) / mean_cost - 1) / COST_TOLERANCE,
                ((split_tokens + whole_tokens) / mean_tokens - 1) / TOKEN_TOLERANCE,
            )

        # Padding can put tiny batches out of tolerance whatever we do. Then the least uneven choice wins.
        best_excess = math.inf
        best_ranks: list[int] = []
        costs_before = [0.0, *accumulate(sample.cost for sample in self.samples)]
        deals = 0
        next_deal = 0
        for split_count, sample in enumerate(self.samples):
            least_cost = max(sample.cost, self._least_highest_cost(costs_before, split_count))
            if split_count >= next_deal and excess(sample.tokens, least_cost) < best_excess:
                ranks, highest = self._deal(self.samples[split_count:])
                if excess(*highest) < best_excess:
                    best_excess, best_ranks = excess(*highest), ranks
                if best_excess <= 1:
                    return best_ranks
                deals += 1
                deals_over_budget = max(deals - DEALING_BUDGET // len(self.samples), 0)
                next_deal = split_count + deals_over_budget**2
            tokens, cost = self._share_of(sample)
            split_tokens, split_cost = split_tokens + tokens, split_cost + cost
        return [] if excess(0, 0) < best_excess else best_ranks

    def _least_highest_cost(self, costs_before: Sequence[float], first: int) -> float:
        """Return a cost that some rank reaches, however the samples from `first` on are dealt.

        Of the first `rounds * size + 1` of them, some rank gets `rounds + 1`, which are at best the cheapest.
        """
        rounds = (len(self.samples) - first - 1) // self.size
        stop = first + rounds * self.size + 1
        return costs_before[stop] - costs_before[stop - rounds - 1]

    def _share_of(self, sample: Work) -> tuple[int, float]:
        """Each rank's tokens and cost if the sample is split, with its padding."""
        held = 2 * chunk_length(sample.tokens, self.size)
        return held, held + (sample.cost - sample.tokens) * (held / sample.tokens) ** 2 * self.size

    def _deal(self, samples: list[Work]) -> tuple[list[int], Work]:
        """Give each sample to the idlest rank. Returns their ranks, and the highest token count and cost."""
        loads = [(0.0, 0, rank) for rank in range(self._ranks_in_use)]
        ranks = []
        for sample in samples:
            cost, tokens, rank = loads[0]
            heapq.heapreplace(loads, (cost + sample.cost, tokens + sample.tokens, rank))
            ranks.append(rank)
        return ranks, Work(max(tokens for _, tokens, _ in loads), max(cost for cost, _, _ in loads))

    def _fill(self, cap: float) -> Owners:
        """Give each sample to the fullest rank that stays within the cost `cap`, or else split it."""
        rooms = [(cap, rank) for rank in range(self._ranks_in_use)]
        owners: Owners = [None] * len(self.samples)
        for number, (_, cost) in enumerate(self.samples):
            if (place := bisect.bisect_left(rooms, (cost, 0))) < len(rooms):
                room, rank = rooms.pop(place)
                bisect.insort(rooms, (room - cost, rank))
                owners[number] = rank
        return owners

    def _load(self, owners: Owners) -> _Load:
        split_cost = 0.0
        split_tokens = 0
        costs = [0.0] * self._ranks_in_use
        tokens = [0] * self._ranks_in_use
        for sample, owner in zip(self.samples, owners, strict=True):
            if owner is None:
                held, cost = self._share_of(sample)
                split_tokens, split_cost = split_tokens + held, split_cost + cost
            else:
                costs[owner] += sample.cost
                tokens[owner] += sample.tokens
        return _Load(split_cost + max(costs), split_cost + sum(costs) / self.size, split_tokens + max(tokens), owners)
