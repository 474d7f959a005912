"""Decides which samples stay whole, and on which rank. The others are split over all ranks.

A whole sample needs no communication, so as many stay whole as an even load allows. A tree counts as one sample here.
There are two strategies:

1. Dealing. Split the most expensive samples one by one, until the rest can be dealt out evenly, each to the least
   loaded rank.
2. Filling. With only two or three whole samples a rank, dealing leaves gaps. Then fill each rank up to a cap, best fit
   first, and split what does not fit.
"""

import bisect
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from llamafactory_sp.sharding.zigzag import chunk_length

COST_TOLERANCE = 0.02
"""How far the busiest rank's cost may lie above the mean. Cost sets the time of a step."""
TOKEN_TOLERANCE = 0.10
"""How far the fullest rank's tokens may lie above the mean. Tokens set the memory of a step."""
PADDED_COST_TOLERANCE = 0.03
"""Where padding alone exceeds those two, how far the busiest rank's cost may lie above the mean with padding."""
NUM_CAPS = 32
"""How many caps the filling strategy tries."""
DEALING_BUDGET = 30_000
"""After dealing this many samples in all, the search splits ever more between two tries, which bounds its time."""

Owners = list[int | None]
"""For each sample, the rank that holds it whole, or None if it is split."""


class Work(NamedTuple):
    """What a sample, or several, asks of a rank."""

    tokens: int
    cost: float
    """The time that it takes. Each token counts 1, and attention adds the rest."""


class _Placement(NamedTuple):
    """A choice of owners, and the load that it puts on the ranks, with padding."""

    max_cost: float
    mean_cost: float
    max_tokens: int
    owners: Owners

    @property
    def is_even(self) -> bool:
        return self.max_cost <= (1 + PADDED_COST_TOLERANCE) * self.mean_cost


def place(samples: Sequence[Work], size: int) -> Owners:
    """Return the owner of each sample, in a group of `size` ranks."""
    if not samples:
        return []
    by_falling_cost = sorted(range(len(samples)), key=lambda number: -samples[number].cost)
    placer = _Placer([samples[number] for number in by_falling_cost], size)
    owners: Owners = [None] * len(samples)
    for number, owner in zip(by_falling_cost, placer.place(), strict=True):
        owners[number] = owner
    return owners


@dataclass(frozen=True)
class _Placer:
    samples: list[Work]
    """The most expensive comes first."""
    size: int

    @property
    def _ranks_in_use(self) -> int:
        """Only this many first ranks can get a whole sample, so the others need not be looked at."""
        return min(self.size, len(self.samples))

    def place(self) -> Owners:
        """Return the owners that dealing gives, unless they are uneven and filling is even at about the same cost."""
        whole_ranks = self._split_until_even()
        split_owners: Owners = [None] * (len(self.samples) - len(whole_ranks))
        dealt = self._measure([*split_owners, *whole_ranks])
        if dealt.is_even:
            return dealt.owners

        cost_limit = (1 + COST_TOLERANCE) * dealt.max_cost
        mean_tokens = sum(sample.tokens for sample in self.samples) / self.size
        token_limit = max((1 + TOKEN_TOLERANCE) * mean_tokens, dealt.max_tokens)
        candidates = []
        for step in range(NUM_CAPS + 1):
            filled = self._measure(self._fill(cap=dealt.mean_cost * step / NUM_CAPS))
            if filled.is_even and filled.max_cost <= cost_limit and filled.max_tokens <= token_limit:
                candidates.append(filled)
        best = min(candidates, key=lambda placement: placement.max_cost, default=dealt)
        return best.owners

    def _split_until_even(self) -> list[int]:
        """Split the first samples one by one until the others deal out evenly, and return the ranks of those others."""
        mean_tokens = sum(sample.tokens for sample in self.samples) / self.size
        mean_cost = sum(sample.cost for sample in self.samples) / self.size
        # What the samples that are split so far put on every rank.
        split_tokens = 0
        split_cost = 0.0

        def imbalance(whole_tokens: int, whole_cost: float) -> float:
            """Return at most 1 if a rank with this much whole work is within both tolerances."""
            cost_excess = (split_cost + whole_cost) / mean_cost - 1
            token_excess = (split_tokens + whole_tokens) / mean_tokens - 1
            return max(cost_excess / COST_TOLERANCE, token_excess / TOKEN_TOLERANCE)

        # Padding can put tiny batches out of tolerance whatever we do. Then the least uneven choice wins.
        best_imbalance = math.inf
        best_ranks: list[int] = []
        costs_before = [0.0, *accumulate(sample.cost for sample in self.samples)]
        num_deals = 0
        next_deal_at = 0
        for num_split, sample in enumerate(self.samples):
            # Dealing is slow, so it is skipped where a lower bound shows that it cannot beat the best so far.
            cost_bound = max(sample.cost, self._lower_bound_on_max_cost(costs_before, num_split))
            if num_split >= next_deal_at and imbalance(sample.tokens, cost_bound) < best_imbalance:
                ranks, busiest = self._deal(self.samples[num_split:])
                dealt_imbalance = imbalance(busiest.tokens, busiest.cost)
                if dealt_imbalance < best_imbalance:
                    best_imbalance = dealt_imbalance
                    best_ranks = ranks
                if best_imbalance <= 1:
                    return best_ranks
                num_deals += 1
                deals_over_budget = max(num_deals - DEALING_BUDGET // len(self.samples), 0)
                next_deal_at = num_split + deals_over_budget**2
            local_tokens, local_cost = self._share_if_split(sample)
            split_tokens += local_tokens
            split_cost += local_cost

        if imbalance(0, 0) < best_imbalance:
            return []  # splitting all of them is best
        return best_ranks

    def _lower_bound_on_max_cost(self, costs_before: Sequence[float], first: int) -> float:
        """Return a cost that some rank reaches, however the samples from `first` on are dealt.

        Of the first `rounds * size + 1` of them, some rank gets `rounds + 1`, which are at best the cheapest.
        """
        rounds = (len(self.samples) - first - 1) // self.size
        stop = first + rounds * self.size + 1
        return costs_before[stop] - costs_before[stop - rounds - 1]

    def _share_if_split(self, sample: Work) -> tuple[int, float]:
        """Return the tokens and the cost that each rank gets if the sample is split, with its padding."""
        local_tokens = 2 * chunk_length(sample.tokens, self.size)
        attention_cost = sample.cost - sample.tokens
        # Attention grows with the square of the padded length, and each rank does 1/P of it.
        local_attention_cost = attention_cost * (local_tokens / sample.tokens) ** 2 * self.size
        return local_tokens, local_tokens + local_attention_cost

    def _deal(self, samples: list[Work]) -> tuple[list[int], Work]:
        """Give each sample to the least loaded rank. Return their ranks, and the most tokens and cost of any rank."""
        loads = [(0.0, 0, rank) for rank in range(self._ranks_in_use)]  # a heap of (cost, tokens, rank)
        ranks = []
        for sample in samples:
            cost, tokens, rank = loads[0]
            heapq.heapreplace(loads, (cost + sample.cost, tokens + sample.tokens, rank))
            ranks.append(rank)
        max_tokens = max(tokens for _, tokens, _ in loads)
        max_cost = max(cost for cost, _, _ in loads)
        return ranks, Work(max_tokens, max_cost)

    def _fill(self, cap: float) -> Owners:
        """Give each sample to the fullest rank that stays within the cost `cap`, or else split it."""
        rooms = [(cap, rank) for rank in range(self._ranks_in_use)]  # sorted by the cost that a rank can still take
        owners: Owners = [None] * len(self.samples)
        for number, (_, cost) in enumerate(self.samples):
            best_fit = bisect.bisect_left(rooms, (cost, 0))
            if best_fit < len(rooms):
                room, rank = rooms.pop(best_fit)
                bisect.insort(rooms, (room - cost, rank))
                owners[number] = rank
        return owners

    def _measure(self, owners: Owners) -> _Placement:
        """Return the load that these owners put on the ranks."""
        split_cost = 0.0
        split_tokens = 0
        whole_costs = [0.0] * self._ranks_in_use
        whole_tokens = [0] * self._ranks_in_use
        for sample, owner in zip(self.samples, owners, strict=True):
            if owner is None:
                local_tokens, local_cost = self._share_if_split(sample)
                split_tokens += local_tokens
                split_cost += local_cost
            else:
                whole_costs[owner] += sample.cost
                whole_tokens[owner] += sample.tokens
        return _Placement(
            max_cost=split_cost + max(whole_costs),
            mean_cost=split_cost + sum(whole_costs) / self.size,
            max_tokens=split_tokens + max(whole_tokens),
            owners=owners,
        )
