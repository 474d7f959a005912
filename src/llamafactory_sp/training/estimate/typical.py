"""Chooses a few micro-batches of a dataset whose slowest ranks stand for the time of all.

A search times many layouts, so this reads few samples. It sorts the micro-batches of some steps by what their lengths
cost, cuts that order into equal runs, and deals one of each run to the ranks that get the most of it.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from statistics import fmean
from typing import NamedTuple

import numpy as np

from llamafactory_sp.data.batching.counting import rank_costs
from llamafactory_sp.data.batching.dealer import Dealer
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler
from llamafactory_sp.sharding.rings import Rings
from llamafactory_sp.training.estimate.load import Load

_MOST_STEPS = 64
_ENOUGH_PACKS = 4096
"""These two bound the steps whose lengths are looked at."""
_LEAST_LOADS = 4
_MOST_LOADS = 24
_TOKENS_READ = 2**22
_SAMPLES_READ = 2048
"""Between those two numbers, micro-batches are chosen until they hold this many tokens or samples."""


class Typical(NamedTuple):
    """A step takes as long as `micro_batches` times the mean of `loads`."""

    loads: Sequence[Load]
    micro_batches: float


class _Candidate(NamedTuple):
    """A micro-batch, with the pool to which its lengths give the highest cost for each rank."""

    cost: float
    pool: range
    own_packs: list[int]
    lots: Sequence[list[int]]
    fullest: int
    """These two are as `Dealer.regroup` gives them."""


def typical_of(packs: Packs, sampler: StepSampler, dealer: Dealer, rings: Rings) -> Typical:
    """Return what decides the time of these packs' steps, since each micro-batch waits for its slowest rank."""
    steps = list(islice(sampler.steps(epoch=0), min(1 + _ENOUGH_PACKS // sampler.packs_per_step, _MOST_STEPS)))
    candidates = [candidate for step in steps for candidate in _candidates(packs, sampler.lots(step), dealer)]
    candidates.sort(key=lambda candidate: candidate.cost)
    costs = np.array([candidate.cost for candidate in candidates])
    loads = []
    for run in np.array_split(np.arange(len(candidates)), _num_loads(packs, candidates)):
        nearest_to_mean = run[abs(costs[run] - costs[run].mean()).argmin()]
        loads.append(_slowest_load(packs, candidates[nearest_to_mean], dealer, rings))
    return Typical(loads, len(candidates) / len(steps))


def _candidates(packs: Packs, lots: Sequence[Sequence[list[int]]], dealer: Dealer) -> Iterator[_Candidate]:
    lots, fullest = dealer.regroup(packs, lots)
    pools = dealer.pools(len(lots[0]))
    for by_group in lots:
        by_pool = []
        for pool in pools:
            own_packs = list(chain.from_iterable(dealer.lots_of(pool, by_group)))
            attention = packs.squared_lengths[own_packs].sum() / dealer.builder.planner.crossover
            cost = (packs.lengths[own_packs].sum() + attention) / len(pool)
            by_pool.append(_Candidate(cost, pool, own_packs, by_group, fullest))
        yield max(by_pool, key=lambda candidate: candidate.cost)


def _num_loads(packs: Packs, candidates: list[_Candidate]) -> int:
    """Return how many micro-batches can be read quickly."""
    tokens = fmean(packs.lengths[candidate.own_packs].sum() for candidate in candidates)
    samples = fmean(len(packs.members(candidate.own_packs)) for candidate in candidates)
    affordable = int(min(_TOKENS_READ / tokens, _SAMPLES_READ / samples))
    return min(max(affordable, _LEAST_LOADS), _MOST_LOADS, len(candidates))


def _slowest_load(packs: Packs, candidate: _Candidate, dealer: Dealer, rings: Rings) -> Load:
    builder = dealer.builder
    by_group = []
    for ranks, members, placements in dealer.assign(packs, candidate.lots, candidate.pool, candidate.fullest):
        samples = [packs.samples[member] for member in members]
        plan = builder.plan(samples, placements).plan
        compute, transfers = rank_costs(plan, ranks, builder.planner, rings)
        by_group.append((compute + transfers, plan, samples))
    costs, plan, samples = max(by_group, key=lambda group: group[0].max())
    return Load.of(plan, int(costs.argmax())).with_labels_and_images(samples, plan, builder.vision)
