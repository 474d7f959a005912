"""What one rank holds and computes in a micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from llamafactory_sp.attention.recurrent.roles import Role, roles_of
from llamafactory_sp.attention.recurrent.run_forest import cut_into_runs
from llamafactory_sp.data.batching.shards import Placement, Shard, ShardBuilder
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.sharding.nesting import GroupPlan, Part
from llamafactory_sp.sharding.plan import Chain, ShardingPlan

_ROUND_LENGTH = 1024


class ForkedRuns(NamedTuple):
    """What a rank's recurrent layers have of the trees with forks."""

    runs: int = 0
    inner_runs: int = 0
    """How many of those compute a summary."""
    tokens: int = 0
    inner_tokens: int = 0

    @classmethod
    def of(cls, plan: ShardingPlan, rank: int) -> Self:
        if not any(strand.chains[-1].depth for strand in plan.strands):
            return cls()
        forest = cut_into_runs(plan, rank)
        is_counted = forest.is_forked & (forest.holder == rank)
        lengths = forest.length[is_counted]
        inner_lengths = forest.length[is_counted & (roles_of(forest) == Role.INNER)]
        return cls(len(lengths), len(inner_lengths), int(lengths.sum()), int(inner_lengths.sum()))


@dataclass(frozen=True, kw_only=True)
class PartLoad:
    """A rank's share of one part of a plan: of a fixed group, or of one of the rings of a balanced step."""

    tokens: int
    ring_tokens: int
    """How many of those belong to split samples."""
    ranks: int
    ulysses_size: int | None
    """It is None for a fixed group, which trades heads as the options say."""
    starts: np.ndarray
    stops: np.ndarray
    shares: np.ndarray
    """For each chain that the rank works on: the positions at which it starts and stops, and the rank's share of it."""
    forked_runs: ForkedRuns

    @classmethod
    def of(cls, part: Part, rank: int) -> Self:
        """`rank` counts within the group."""
        chains: list[Chain] = []
        shares = []
        for strand in part.plan.strands:
            if strand.owner in (None, part.ranks.index(rank)):
                share = 1 / len(part.ranks) if strand.owner is None else 1
                chains += strand.chains
                shares += [share] * len(strand.chains)
        return cls(
            tokens=part.shard_length(rank),
            ring_tokens=part.plan.ring_length,
            ranks=len(part.ranks),
            ulysses_size=part.ulysses_size,
            starts=np.array([chain.position for chain in chains], float),
            stops=np.array([chain.position + chain.length for chain in chains], float),
            shares=np.array(shares, float),
            forked_runs=ForkedRuns.of(part.plan, part.ranks.index(rank)),
        )

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    def pairs(self, window: int | None) -> float:
        """Return how many pairs of a query and a visible key the rank computes."""

        def before(position: np.ndarray) -> np.ndarray:
            """Count the pairs up to a position: a triangle, less the corner that lies beyond the window."""
            beyond_window = (position - (window or np.inf)).clip(min=0)
            return (position**2 - beyond_window**2) / 2

        return float((before(self.stops) - before(self.starts)) @ self.shares)

    def scored_pairs(self, most_picks: int) -> float:
        """Return how many pairs an indexer scores. A query that sees no more than it may pick needs no scores."""
        starts = self.starts.clip(min=most_picks)
        stops = self.stops.clip(min=most_picks)
        return float((stops**2 - starts**2) / 2 @ self.shares)


@dataclass(frozen=True)
class Load:
    """A micro-batch, as one rank has it."""

    tokens: int
    parts: tuple[PartLoad, ...]
    labelled_share: float = 1.0
    images: tuple[int, ...] = ()
    """The number of features in each image, or slice of a video, that its vision tower encodes."""

    @classmethod
    def of(cls, plan: GroupPlan, rank: int | None = None) -> Self:
        """Describe a rank of the group, or else the fullest, as if all tokens were labelled text."""
        if rank is None:
            # Any other rank is in the same parts as one of these, and holds none of their whole samples.
            ranks = {part.ranks[owner or 0] for part in plan.parts for owner in {0, *part.plan.owners}}
            rank = max(ranks, key=plan.shard_length)
        return cls(plan.shard_length(rank), tuple(PartLoad.of(part, rank) for part in plan.parts_of(rank)))

    @classmethod
    def of_samples(cls, samples: Sequence[Sample], builder: ShardBuilder, placements: Sequence[Placement] = ()) -> Self:
        """Describe the fullest rank of the group that has these samples."""
        plan = builder.plan(samples, placements).plan
        return cls.of(plan).with_labels_and_images(samples, plan, builder.vision)

    @classmethod
    def of_shard(cls, shard: Shard) -> Self:
        """Describe the rank that holds this shard."""
        load = cls.of(shard.plan, shard.rank)
        load = replace(load, labelled_share=len(shard.targets) / max(load.tokens, 1))
        if not (shard.media and shard.media.piece_count):
            return load
        count = shard.media.piece_count
        return replace(load, images=(len(shard.media.outgoing.unique()) // count,) * count)

    def with_labels_and_images(self, samples: Sequence[Sample], plan: GroupPlan, vision: MediaProcessor | None) -> Self:
        """Return the load with the rank's share of its group's labels and images, which the group evens out."""
        labelled = sum(sample.labelled_count for sample in samples)
        load = replace(self, labelled_share=min(labelled / max(plan.num_tokens, 1), 1))
        if not vision:
            return load
        media = [item for sample in samples for item in sample.media]
        sizes = []
        for item in media:
            sizes += [vision.tokens_per_slice(item)] * item.grid[0]
        # They are dealt from the largest down, so the first rank gets about the most.
        return replace(load, images=tuple(sorted(sizes, reverse=True)[:: plan.size]))

    @property
    def labelled(self) -> float:
        """The tokens that its head scores."""
        return self.tokens * self.labelled_share

    @property
    def is_split(self) -> bool:
        """Whether any of its samples is split over several ranks."""
        return any(part.ring_tokens for part in self.parts)

    @property
    def forked_runs(self) -> ForkedRuns:
        return ForkedRuns(*map(sum, zip(*(part.forked_runs for part in self.parts), strict=True)))

    @property
    def table_rows(self) -> int:
        """The tokens whose keys an indexed layer needs: all of its split samples', and its own."""
        return self.tokens + sum((part.ranks - 1) * part.ring_tokens for part in self.parts)

    @property
    def real_tokens(self) -> float:
        """Its tokens without padding."""
        return sum(float(part.lengths @ part.shares) for part in self.parts)

    @property
    def longest_chain(self) -> float:
        return max(float(part.lengths.max(initial=0)) for part in self.parts)

    @property
    def squared_lengths(self) -> float:
        return sum(float((part.lengths**2).sum()) for part in self.parts)

    @property
    def is_ragged(self) -> bool:
        """Whether a shard is more than one block that cuDNN takes whole."""
        return sum(len(part.starts) for part in self.parts) > 1 or self.tokens % _ROUND_LENGTH > 0

    def pairs(self, window: int | None) -> float:
        """Return how many pairs of a query and a visible key the rank computes."""
        return sum(part.pairs(window) for part in self.parts)
