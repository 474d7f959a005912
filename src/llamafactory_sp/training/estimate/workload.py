"""The micro-batches that a run will meet: those of its data, or samples of one length."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batching.dealer import Dealer
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler
from llamafactory_sp.data.batching.shards import ShardBuilder
from llamafactory_sp.sharding.balancing import Balancer
from llamafactory_sp.sharding.nesting import GroupPlan
from llamafactory_sp.sharding.placing import COST_TOLERANCE
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.sharding.rings import Ring, Rings
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.typical import Typical, typical_of
from llamafactory_sp.training.stages import STAGES

_BALANCED_TOKENS = 1.1
"""In a balanced step, a rank holds at most this many times its even share of the longest packs."""


class Batching(NamedTuple):
    """How packs are put into micro-batches and spread over ranks."""

    planner: Planner
    batch_size: int
    accumulation: int
    groups: int
    rings: Rings
    balancer: Balancer | None


class Workload(ABC):
    """The micro-batches that a run would meet under a given batching."""

    @property
    def is_uneven(self) -> bool:
        """Whether its packs may differ so much that balancing moves samples between groups."""
        return False

    @abstractmethod
    def fullest(self, batching: Batching) -> Load:
        """Return the micro-batch that decides the memory."""

    @abstractmethod
    def typical(self, batching: Batching) -> Typical:
        """Return the micro-batches that decide the time."""


@dataclass(frozen=True)
class EqualSamples(Workload):
    """Samples of one length, fully labelled, and one to a pack."""

    length: int
    sequences: int = 1
    """This is 2 for pairs, since each half may have the full length, and at worst they share nothing."""
    has_shorter_ones: bool = False
    """Whether they only stand for the longest of some data, whose steps are balanced."""
    _loads: dict[tuple[Planner, int], Load] = field(default_factory=dict, compare=False)

    @classmethod
    def under(cls, options: Options, length: int | None = None, *, has_shorter_ones: bool = False) -> Self:
        sequences = 2 if STAGES[options.run.stage].takes_pairs else 1
        return cls(length or options.data.cutoff_len, sequences, has_shorter_ones or options.data.streaming)

    @property
    def is_uneven(self) -> bool:
        return self.has_shorter_ones

    def fullest(self, batching: Batching) -> Load:
        load = self._load(batching)
        if not self.is_uneven:
            return load
        tokens = self.length * self.sequences * batching.batch_size
        return _at_worst_if_balanced(load, tokens, self.length, batching)

    def typical(self, batching: Batching) -> Typical:
        return Typical([self._load(batching)], batching.accumulation)

    def _load(self, batching: Batching) -> Load:
        key = (batching.planner, batching.batch_size)
        if key not in self._loads:
            lengths = [self.length] * (self.sequences * batching.batch_size)
            self._loads[key] = Load.of(GroupPlan.of(batching.planner.plan(lengths)))
        return self._loads[key]


@dataclass(frozen=True)
class Observed(Workload):
    """Micro-batches that a run has met, under its own layout."""

    for_memory: Load
    for_time: Typical

    def fullest(self, batching: Batching) -> Load:
        return self.for_memory

    def typical(self, batching: Batching) -> Typical:
        return self.for_time


@dataclass(frozen=True)
class PackedData(Workload):
    """The packs of a real dataset."""

    packs: Packs
    builder: ShardBuilder
    _fullest: dict[Batching, Load] = field(default_factory=dict, compare=False)
    _typical: dict[Batching, Typical] = field(default_factory=dict, compare=False)

    @property
    def is_uneven(self) -> bool:
        return self._cost_ratio > 1 + COST_TOLERANCE

    def dealer(self, batching: Batching) -> Dealer:
        return Dealer(builder=replace(self.builder, planner=batching.planner), balancer=batching.balancer)

    def fullest(self, batching: Batching) -> Load:
        """Return the longest packs together, which some epoch may bring about."""
        if batching not in self._fullest:
            members = self.packs.members(self._longest_first[: batching.batch_size].tolist())
            samples = [self.packs.samples[member] for member in members]
            builder = self.dealer(batching).builder
            plan = builder.plan(samples).plan
            load = Load.of(plan).with_labels_and_images(samples, plan, builder.vision)
            if self.is_uneven:
                load = _at_worst_if_balanced(load, plan.num_tokens, int(self.packs.samples.lengths.max()), batching)
            self._fullest[batching] = load
        return self._fullest[batching]

    def typical(self, batching: Batching) -> Typical:
        if batching not in self._typical:
            sampler = StepSampler(
                lengths=self.packs.lengths,
                batch_size=batching.batch_size,
                accumulation=batching.accumulation,
                groups=batching.groups,
                seed=0,
            )
            self._typical[batching] = typical_of(self.packs, sampler, self.dealer(batching), batching.rings)
        return self._typical[batching]

    @cached_property
    def _longest_first(self) -> np.ndarray:
        return np.argsort(-self.packs.lengths, kind="stable")

    @cached_property
    def _cost_ratio(self) -> float:
        """The cost of the most expensive pack over that of the cheapest."""
        costs = self.packs.lengths + self.packs.squared_lengths / self.builder.planner.crossover
        return float(costs.max() / costs.min())


def _at_worst_if_balanced(load: Load, group_tokens: int, longest_sample: int, batching: Batching) -> Load:
    """Return the most that balancing can put on a rank, where the fullest fixed group has `load` and `group_tokens`.

    That is more tokens, and all of them on the widest ring that a sample can get.
    """
    if not batching.balancer or batching.groups == 1:
        return load
    tokens = max(load.tokens, math.ceil(_BALANCED_TOKENS * group_tokens / batching.planner.size))
    ring = _widest_ring(longest_sample, batching.planner, batching.balancer)
    if len(ring.ranks) == 1:
        return load
    (part,) = load.parts
    shares = part.shares * tokens / load.tokens
    widest = replace(
        part, tokens=tokens, ring_tokens=tokens, ranks=len(ring.ranks), ulysses_size=ring.ulysses_size, shares=shares
    )
    return replace(load, tokens=tokens, parts=(widest,))


def _widest_ring(length: int, planner: Planner, balancer: Balancer) -> Ring:
    """Return the widest ring that a sample may use. One that crosses machines trades heads, which takes memory."""
    rings = balancer.rings
    ring = rings.ring(balancer.pools[0])
    while ring.crosses_machines and len(ring.ranks) > rings.group_size:
        size = len(ring.ranks)
        if ring.hides_transfers(length / size, (planner.cost(length) - length) / size):
            break
        first_half, _ = rings.halves(ring.ranks)
        ring = rings.ring(first_half)
    return ring
