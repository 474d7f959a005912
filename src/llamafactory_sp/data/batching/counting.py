"""Counts how long dealt steps take and what they send, from the plans that the ranks would build.

As in sharding/planner.py, the unit of cost is one token's pass through a layer without attention. The unit of what is
sent is a *hop*: one token's keys and values, and their gradients, moving one rank on.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from llamafactory_sp.data.batching.dealer import Assignment, Dealer
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler
from llamafactory_sp.data.batching.shards import Planned
from llamafactory_sp.sharding.nesting import GroupPlan, Part
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.sharding.rings import Ring, Rings

_MOST_STEPS = 64
_ENOUGH_TOKENS = 2**25
_ENOUGH_SAMPLES = 2**12
"""`first_steps` ends on reaching one of these. Counting that much takes a second or two."""

Lots = list[list[list[int]]]
"""The packs of a step, as `StepSampler.lots` gives them."""


@dataclass
class Tally:
    """The figures of some steps together."""

    steps: int = 0
    micro_batches: int = 0
    time: float = 0
    """The sum over the micro-batches of the slowest rank's cost, with the transfers that no compute hides."""
    mean_cost: float = 0
    """The same for the mean rank."""
    mean_compute: float = 0
    """The mean rank's cost without any transfers."""
    most_tokens: int = 0
    """The longest shard."""
    trained_tokens: int = 0
    tokens_by_width: Counter[int] = field(default_factory=Counter)
    """The computed tokens, by the number of ranks that they are split over."""
    hops_in_machines: float = 0
    hops_across_machines: float = 0

    @property
    def busy_share(self) -> float:
        """The share of the time in which the mean rank computes."""
        return self.mean_compute / self.time


def first_steps(packs: Packs, sampler: StepSampler) -> list[Lots]:
    """Return as many of a run's first steps as can be counted quickly."""
    steps = []
    tokens = 0
    samples = 0
    for step in islice(sampler.steps(epoch=0), _MOST_STEPS):
        steps.append(sampler.lots(step))
        tokens += packs.lengths[step].sum()
        samples += len(packs.members(step.tolist()))
        if tokens >= _ENOUGH_TOKENS or samples >= _ENOUGH_SAMPLES:
            break
    return steps


def count_steps(packs: Packs, steps: Iterable[Lots], dealer: Dealer, rings: Rings) -> Tally:
    """Deal the steps to all ranks, and count them. `rings` says what transfers cost, for fixed groups too."""
    tally = Tally()
    for lots in steps:
        tally.steps += 1
        for assignments in dealer.deal(packs, lots):
            _count_micro_batch(_plans(packs, assignments, dealer), dealer.builder.planner, rings, tally)
    return tally


def rank_costs(plan: GroupPlan, ranks: range, planner: Planner, rings: Rings) -> tuple[np.ndarray, np.ndarray]:
    """Return what each of a group's ranks computes, and the cost of its transfers that no compute hides."""
    compute = np.zeros(plan.size)
    transfers = np.zeros(plan.size)
    for part in plan.parts:
        own_ranks = slice(part.ranks.start, part.ranks.stop)
        part_planner = replace(planner, size=len(part.ranks))
        compute[own_ranks] += part_planner.rank_costs(part.plan)
        tokens = part.plan.ring_length
        if tokens:
            split_cost = float(np.mean(part_planner.rank_costs(part.plan.split_part(1))))
            transfers[own_ranks] += _ring_of(part, ranks, rings).overhead(tokens, split_cost - tokens)
    return compute, transfers


def _plans(packs: Packs, assignments: list[Assignment], dealer: Dealer) -> Iterator[tuple[range, Planned]]:
    """Yield the ranks and the plan of each group that has samples."""
    for ranks, members, placements in assignments:
        if members:
            yield ranks, dealer.builder.plan([packs.samples[member] for member in members], placements)


def _count_micro_batch(plans: Iterable[tuple[range, Planned]], planner: Planner, rings: Rings, tally: Tally) -> None:
    slowest = 0.0
    for ranks, (plan, trained_tokens) in plans:
        compute, transfers = rank_costs(plan, ranks, planner, rings)
        costs = compute + transfers
        slowest = max(slowest, float(costs.max()))
        tally.mean_cost += float(costs.sum()) / rings.num_ranks
        tally.mean_compute += float(compute.sum()) / rings.num_ranks
        tally.most_tokens = max(tally.most_tokens, *map(plan.shard_length, range(plan.size)))
        tally.trained_tokens += trained_tokens
        for part in plan.parts:
            for length, owner in zip(part.plan.lengths, part.plan.owners, strict=True):
                width = len(part.ranks) if owner is None else 1
                tally.tokens_by_width[width] += length
            if part.plan.ring_length:
                _count_hops(_ring_of(part, ranks, rings), part.plan.ring_length, rings, tally)
    tally.micro_batches += 1
    tally.time += slowest


def _ring_of(part: Part, group: range, rings: Rings) -> Ring:
    return rings.ring(group[part.ranks.start : part.ranks.stop], part.ulysses_size or rings.ulysses_size)


def _count_hops(ring: Ring, tokens: int, rings: Rings, tally: Tally) -> None:
    """Add what a ring sends, of which each rank holds `tokens`."""
    # The ranks of a row trade heads, and each sends its keys to the one below it.
    machines = np.reshape(ring.ranks, (-1, ring.ulysses_size)) // rings.ranks_per_machine
    copies_of_heads = max(ring.ulysses_size / rings.num_kv_heads, 1)
    hops_to_next = (len(machines) - 1) * tokens * copies_of_heads
    hops_to_trader = rings.costs.hops_per_trade * tokens / ring.ulysses_size

    num_next_across = int((machines != np.roll(machines, -1, axis=0)).sum())
    num_traders_across = int((machines[:, :, None] != machines[:, None, :]).sum())
    across = num_next_across * hops_to_next + num_traders_across * hops_to_trader
    in_all = len(ring.ranks) * (hops_to_next + (ring.ulysses_size - 1) * hops_to_trader)
    tally.hops_across_machines += across
    tally.hops_in_machines += in_all - across
