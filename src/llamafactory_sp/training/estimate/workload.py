"""The micro-batches that a run will meet: those of its data, or samples of one length."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler
from llamafactory_sp.data.batching.shards import Shard, ShardBuilder
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.sharding.nesting import GroupPlan
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.training.stages import STAGES

_STEPS_SAMPLED = 64
_MICRO_BATCHES_SAMPLED = 24
_ROUND_LENGTH = 1024


@dataclass(frozen=True)
class Load:
    """A micro-batch, as the fullest rank of its group has it."""

    tokens: int
    ring_tokens: int
    """How many of the rank's tokens belong to split samples."""
    labelled_share: float
    ranks: int
    starts: np.ndarray
    stops: np.ndarray
    """The positions at which each chain of the whole group starts and stops."""
    images: tuple[int, ...] = ()
    """The number of features in each image, or slice of a video, that its vision tower encodes."""

    @classmethod
    def of(cls, plan: GroupPlan, labelled_share: float = 1.0) -> Self:
        chains = [chain for strand in plan.strands for chain in strand.chains]
        starts = np.array([chain.position for chain in chains], float)
        stops = np.array([chain.position + chain.length for chain in chains], float)
        # Any other rank is in the same parts as one of these, and holds none of their whole samples.
        ranks = {part.ranks[owner or 0] for part in plan.parts for owner in {0, *part.plan.owners}}
        fullest = max(ranks, key=plan.shard_length)
        ring_tokens = sum(part.plan.ring_length for part in plan.parts_of(fullest))
        return cls(plan.shard_length(fullest), ring_tokens, labelled_share, plan.size, starts, stops)

    @classmethod
    def of_samples(cls, samples: Sequence[Sample], builder: ShardBuilder) -> Self:
        planned = builder.plan(samples)
        labelled = sum(sample.labelled_count for sample in samples)
        load = cls.of(planned.plan, min(labelled / max(planned.computed_tokens, 1), 1))
        if not builder.vision:
            return load
        media = [item for sample in samples for item in sample.media]
        sizes = []
        for item in media:
            sizes += [builder.vision.tokens_per_slice(item)] * item.grid[0]
        # They are dealt from the largest down, so the first rank gets about the most.
        return replace(load, images=tuple(sorted(sizes, reverse=True)[:: load.ranks]))

    @classmethod
    def of_shard(cls, shard: Shard) -> Self:
        """Describe a micro-batch with the labels and images of the rank that holds this shard."""
        load = cls.of(shard.plan)
        load = replace(load, labelled_share=len(shard.targets) / max(load.tokens, 1))
        if not (shard.media and shard.media.piece_count):
            return load
        count = shard.media.piece_count
        return replace(load, images=(len(shard.media.outgoing.unique()) // count,) * count)

    @property
    def labelled(self) -> float:
        """The tokens that its head scores."""
        return self.tokens * self.labelled_share

    @property
    def real_tokens(self) -> float:
        """The mean number of tokens on the group's ranks, without padding."""
        return float((self.stops - self.starts).sum()) / self.ranks

    @property
    def longest_chain(self) -> float:
        return float((self.stops - self.starts).max(initial=0))

    @property
    def squared_lengths(self) -> float:
        return float(((self.stops - self.starts) ** 2).sum())

    @property
    def is_ragged(self) -> bool:
        """Whether a shard is more than one block that cuDNN takes whole."""
        return len(self.starts) > 1 or self.tokens % _ROUND_LENGTH > 0

    def pairs(self, window: int | None) -> float:
        """Return how many pairs of a query and a visible key each rank computes."""

        def before(position: np.ndarray) -> np.ndarray:
            """Count the pairs up to a position: a triangle, less the corner that lies beyond the window."""
            beyond_window = (position - (window or np.inf)).clip(min=0)
            return (position**2 - beyond_window**2) / 2

        return float((before(self.stops) - before(self.starts)).sum()) / self.ranks


class Batching(NamedTuple):
    """How packs are put into micro-batches and spread over ranks."""

    planner: Planner
    batch_size: int
    accumulation: int
    groups: int


class Workload(ABC):
    """The micro-batches that a run would meet under a given batching."""

    @abstractmethod
    def fullest(self, batching: Batching) -> Load:
        """Return the micro-batch that decides the memory."""

    def typical(self, batching: Batching) -> Sequence[Load]:
        """Return the micro-batches whose mean decides the time."""
        return [self.fullest(batching)]


@dataclass(frozen=True)
class EqualSamples(Workload):
    """Samples of one length, fully labelled, and one to a pack."""

    length: int
    sequences: int = 1
    """This is 2 for pairs, since each half may have the full length, and at worst they share nothing."""
    _loads: dict[tuple[Planner, int], Load] = field(default_factory=dict, compare=False)

    @classmethod
    def under(cls, options: Options, length: int | None = None) -> Self:
        sequences = 2 if STAGES[options.run.stage].takes_pairs else 1
        return cls(length or options.data.cutoff_len, sequences)

    def fullest(self, batching: Batching) -> Load:
        key = (batching.planner, batching.batch_size)
        if key not in self._loads:
            lengths = [self.length] * (self.sequences * batching.batch_size)
            self._loads[key] = Load.of(GroupPlan.of(batching.planner.plan(lengths)))
        return self._loads[key]


@dataclass(frozen=True)
class Observed(Workload):
    """Micro-batches that a run has met, under its own layout."""

    for_memory: Load
    for_time: Sequence[Load]

    def fullest(self, batching: Batching) -> Load:
        return self.for_memory

    def typical(self, batching: Batching) -> Sequence[Load]:
        return self.for_time


@dataclass(frozen=True)
class PackedData(Workload):
    """The packs of a real dataset."""

    packs: Packs
    builder: ShardBuilder
    _loads: dict[tuple[Planner, tuple[int, ...]], Load] = field(default_factory=dict, compare=False)
    _typical: dict[Batching, list[Load]] = field(default_factory=dict, compare=False)

    def fullest(self, batching: Batching) -> Load:
        """Return the longest packs together, which some epoch may bring about."""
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
        key = (planner, tuple(packs))
        if key not in self._loads:
            samples = [self.packs.samples[member] for member in self.packs.members(packs)]
            self._loads[key] = Load.of_samples(samples, replace(self.builder, planner=planner))
        return self._loads[key]
