"""The micro-batches that a run will meet: those of its data, or samples of one length."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.packing import Packs
from llamafactory_sp.data.sampler import StepSampler
from llamafactory_sp.data.shards import ShardBuilder
from llamafactory_sp.sharding.plan import Plan
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.training.stages import STAGES

_STEPS_SAMPLED, _MICRO_BATCHES_SAMPLED = 64, 24


@dataclass(frozen=True)
class Load:
    """A micro-batch, as the fullest rank of its group has it."""

    tokens: int
    ring_tokens: int
    labelled_share: float
    ranks: int
    starts: np.ndarray
    stops: np.ndarray
    """The positions of each chain of the whole group."""

    @classmethod
    def of(cls, plan: Plan, labelled_share: float = 1.0) -> Self:
        chains = [(one.position, one.position + one.length) for strand in plan.strands for one in strand.chains]
        starts, stops = np.array(chains, float).reshape(-1, 2).T
        tokens = max(map(plan.shard_length, range(plan.size)))
        return cls(tokens, plan.ring_length, labelled_share, plan.size, starts, stops)

    def pairs(self, window: int | None) -> float:
        """Of a query and a key that it sees, for each rank."""

        def before(position: np.ndarray) -> np.ndarray:
            return (position**2 - (position - (window or np.inf)).clip(min=0) ** 2) / 2

        return float((before(self.stops) - before(self.starts)).sum()) / self.ranks


class Batching(NamedTuple):
    planner: Planner
    batch_size: int
    accumulation: int
    groups: int


class Workload(ABC):
    @abstractmethod
    def fullest(self, batching: Batching) -> Load:
        """Which decides the memory."""

    def typical(self, batching: Batching) -> Sequence[Load]:
        """Whose mean decides the time."""
        return [self.fullest(batching)]


@dataclass(frozen=True)
class EqualSamples(Workload):
    """Fully labelled, and one to a pack."""

    length: int
    sequences: int = 1
    """Either half of a pair may be so long, and at worst they share nothing."""
    _loads: dict[tuple[Planner, int], Load] = field(default_factory=dict, compare=False)

    @classmethod
    def under(cls, options: Options, length: int | None = None) -> Self:
        return cls(length or options.data.cutoff_len, 1 + STAGES[options.run.stage].takes_pairs)

    def fullest(self, batching: Batching) -> Load:
        if (key := batching[:2]) not in self._loads:
            self._loads[key] = Load.of(batching.planner.plan([self.length] * self.sequences * batching.batch_size))
        return self._loads[key]


@dataclass(frozen=True)
class PackedData(Workload):
    packs: Packs
    builder: ShardBuilder
    _loads: dict[tuple[Planner, tuple[int, ...]], Load] = field(default_factory=dict, compare=False)
    _typical: dict[Batching, list[Load]] = field(default_factory=dict, compare=False)

    def fullest(self, batching: Batching) -> Load:
        """The longest packs together, which some epoch may bring about."""
        return self._load(batching.planner, self._longest_first[: batching.batch_size].tolist())

    def typical(self, batching: Batching) -> Sequence[Load]:
        """Groups wait for each other, so the first group counts, which is dealt the longest packs."""
        if batching not in self._typical:
            planner, batch_size, accumulation, groups = batching
            lengths = self.packs.lengths
            sampler = StepSampler(
                lengths=lengths, batch_size=batch_size, accumulation=accumulation, groups=groups, seed=0
            )
            batches = list(islice(sampler.micro_batches(epoch=0, group=0), _STEPS_SAMPLED * accumulation))
            batches.sort(key=lambda batch: lengths[batch].sum())
            count = min(len(batches), _MICRO_BATCHES_SAMPLED)  # quantiles, which vary less than a random draw
            chosen = [batches[int((number + 0.5) * len(batches) / count)] for number in range(count)]
            self._typical[batching] = [self._load(planner, batch) for batch in chosen]
        return self._typical[batching]

    @cached_property
    def _longest_first(self) -> np.ndarray:
        return np.argsort(-self.packs.lengths, kind="stable")

    def _load(self, planner: Planner, packs: list[int]) -> Load:
        if (key := (planner, tuple(packs))) not in self._loads:
            samples = [self.packs.samples[member] for member in self.packs.members(packs)]
            planned = replace(self.builder, planner=planner).plan(samples)
            labelled = sum(sample.labelled_count for sample in samples)
            self._loads[key] = Load.of(planned.plan, min(labelled / max(planned.computed_tokens, 1), 1))
        return self._loads[key]
