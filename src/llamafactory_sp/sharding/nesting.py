"""A group's plan, in which each sample may have its own number of ranks.

The plan has *parts*. A part is some consecutive ranks, with an ordinary sharding plan for their samples. A rank's shard
holds its tokens of each part that it belongs to, from the widest part down. With four ranks:

    rank 0:   A0 A7 | B0 B3 | C
    rank 1:   A1 A6 | B1 B2 |
    rank 2:   A2 A5 |       | D E
    rank 3:   A3 A4 |       | F

The ranks of two parts nest or are disjoint. So the ranks of a part have all wider parts in common, and reach its ring
together. That order is also what keeps NCCL from a deadlock, as it matches transfers by their order alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from llamafactory_sp.sharding.plan import ShardingPlan, Strand


class Part(NamedTuple):
    ranks: range
    """They count within the group."""
    plan: ShardingPlan
    ulysses_size: int | None = None
    """How many of them trade heads for tokens, unless that is as the options say for a fixed group."""

    def shard_length(self, rank: int) -> int:
        """Return how many tokens a rank of the group holds of this part, with padding."""
        return self.plan.shard_length(self.ranks.index(rank))


@dataclass(frozen=True)
class GroupPlan:
    """The layout of one micro-batch over the ranks of a group. Every rank of the group holds the same plan."""

    size: int
    parts: tuple[Part, ...]
    """The widest comes first, and every rank belongs to at least one."""

    @classmethod
    def of(cls, plan: ShardingPlan) -> Self:
        """Return the plan of a fixed group, which has one part."""
        return cls(plan.size, (Part(range(plan.size), plan),))

    @classmethod
    def nested(cls, size: int, parts: Sequence[Part]) -> Self:
        """Put the parts in order. A rank that is in none gets an empty one, and with it a token of padding."""
        busy_ranks = {rank for part in parts for rank in part.ranks}
        idle = [Part(range(rank, rank + 1), ShardingPlan(1, ()), 1) for rank in range(size) if rank not in busy_ranks]
        widest_first = sorted(parts, key=lambda part: -len(part.ranks))
        return cls(size, (*widest_first, *idle))

    @cached_property
    def strands(self) -> tuple[Strand, ...]:
        """The strands of all parts. An owner counts within its part."""
        return tuple(strand for part in self.parts for strand in part.plan.strands)

    @cached_property
    def num_tokens(self) -> int:
        """The tokens that go through the model on all ranks, without padding."""
        return sum(sum(part.plan.lengths) for part in self.parts)

    @cached_property
    def longest_image(self) -> int:
        """The most tokens that an image has. It is 0 unless the plan comes from `with_images`."""
        return max(part.plan.longest_image for part in self.parts)

    def parts_of(self, rank: int) -> list[Part]:
        """Return the parts that a rank belongs to, in the order of its shard."""
        return [part for part in self.parts if rank in part.ranks]

    def shard_length(self, rank: int) -> int:
        """Return the local length of a rank's shard, with its padding."""
        return sum(part.shard_length(rank) for part in self.parts_of(rank))

    def token_indices(self) -> list[np.ndarray]:
        """Return an array for each rank, which gives each token of its shard its number in the forest, or PADDING."""
        pieces: list[list[np.ndarray]] = [[] for _ in range(self.size)]
        for part in self.parts:
            for rank, indices in zip(part.ranks, part.plan.token_indices(), strict=True):
                pieces[rank].append(indices)
        return [np.concatenate(of_rank) for of_rank in pieces]

    def with_images(self, is_image: np.ndarray) -> "GroupPlan":
        """Return a plan that knows where its images lie. `is_image` has a flag for each token of the forest."""
        parts = tuple(part._replace(plan=part.plan.with_images(is_image)) for part in self.parts)
        return GroupPlan(self.size, parts)
