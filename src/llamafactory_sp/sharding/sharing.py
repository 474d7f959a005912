"""Which of a forest's shared starts are worth sharing. The others are copied into each of their branches."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from llamafactory_sp.sharding.forest import Forest
from llamafactory_sp.sharding.placing import Work
from llamafactory_sp.sharding.plan import Chain

# Prices, against the cost of one token. They are estimated from the traffic and operations of an 8B model on an H100.
FORK_COST = 32
"""For the blocks that a fork adds."""
BRANCH_COST = 0.03
"""For each token of a side branch, whose attention now has two parts to merge."""
RING_STEP_PRICE, MOST_RING_PRICE = 0.02, 0.3
"""For each token that is split, and would have stayed whole with a copy of its start."""

Cost = Callable[[int], float]
"""Of a path's first so many tokens."""


class _Branch(NamedTuple):
    segment: int
    copied: tuple[range, ...]
    """The tokens between its fork and that segment."""
    position: int


class Subforest:
    """Some of a forest's segments, and all their ancestors."""

    def __init__(self, forest: Forest, segments: Iterable[int], *, shares_all: bool = False) -> None:
        self._forest, self._shares_all = forest, shares_all
        self._sizes: dict[int, int] = {}
        """The tokens of each segment and its descendants."""
        for first in segments:
            segment: int | None = first
            while segment is not None and segment not in self._sizes:
                self._sizes[segment], segment = forest.lengths[segment], forest.parents[segment]
        self._order = sorted(self._sizes)
        self._children: dict[int | None, list[int]] = {segment: [] for segment in (None, *self._order)}
        for segment in self._order:
            self._children[forest.parents[segment]].append(segment)
        for segment in reversed(self._order):
            self._sizes[segment] += sum(self._sizes[child] for child in self._children[segment])

    def leaves_under(self, top: int) -> Iterator[int]:
        pending = [top]
        while pending:
            if not (children := self._children[segment := pending.pop()]):
                yield segment
            pending += reversed(children)

    def chains(self) -> list[Chain]:
        """Each follows the largest child down to a leaf, so a path crosses at most log2(tokens) of them."""
        return [chain for root in self._children[None] for chain in self._chains(_Branch(root, (), 0), 0)]

    def _chains(self, branch: _Branch, depth: int) -> Iterator[Chain]:
        forest, (segment, copied, fork) = self._forest, branch
        runs, before_fork, sides = [*copied, forest.tokens[segment]], 0, []
        while children := self._children[segment]:
            if self._pays(segment, forest.ends[segment] - fork):
                before_fork, fork = len(runs), forest.ends[segment]
            segment = max(children, key=self._sizes.__getitem__)
            sides += [_Branch(child, tuple(runs[before_fork:]), fork) for child in children if child != segment]
            runs.append(forest.tokens[segment])
        yield Chain(tuple(runs), forest.ends[segment] - branch.position, branch.position, depth)
        # Those that copy all that they have in common with this chain are its siblings, and follow its descendants.
        for side in sorted(sides, key=lambda side: side.position == branch.position):
            yield from self._chains(side, depth + (side.position > branch.position))

    def _pays(self, segment: int, shared: int) -> bool:
        """Whether to fork after `segment`, rather than copy the `shared` tokens since the last fork."""
        sizes = [self._sizes[child] for child in self._children[segment]]
        return self._shares_all or shared * (len(sizes) - 1) >= FORK_COST + BRANCH_COST * (sum(sizes) - max(sizes))

    def subtrees_to_place(self, size: int, cost: Cost) -> dict[int, Work]:
        """By their top segment. A start above them is not worth the ring: each rank that needs it gets a copy."""
        forest, children = self._forest, self._children
        own = {one: cost(forest.ends[one]) - cost(forest.ends[one] - forest.lengths[one]) for one in self._order}
        mean_cost, ring_price = sum(own.values()) / size, min(RING_STEP_PRICE * (size - 1), MOST_RING_PRICE)
        costs: dict[int, float] = {}
        gains: dict[int, float] = {}  # from keeping what can be kept of a subtree out of the ring
        counts: dict[int, int] = {}  # of the subtrees that it is placed as
        for segment in reversed(self._order):
            below, start = children[segment], forest.ends[segment]
            costs[segment] = own[segment] + sum(costs[child] for child in below)
            fits = costs[segment] <= mean_cost
            gain = sum(gains[child] for child in below) - max(min(len(below), size) - 1, 0) * cost(start)
            gains[segment] = ring_price * self._sizes[segment] if fits else max(gain, 0)
            is_copied = below and not self._shares_all and ((gain > 0 and not fits) or not self._pays(segment, start))
            counts[segment] = sum(counts[child] for child in below) if is_copied else 1

        subtrees, pending = {}, [(root, 0.0, 0.0) for root in reversed(children[None])]
        while pending:
            segment, tokens_above, cost_above = pending.pop()
            if counts[segment] == 1:
                subtrees[segment] = Work(round(tokens_above) + self._sizes[segment], cost_above + costs[segment])
                continue
            share = min(size / counts[segment], 1)  # the subtrees on one rank share its copy
            above = tokens_above + share * forest.lengths[segment], cost_above + share * own[segment]
            pending += [(child, *above) for child in reversed(children[segment])]
        return subtrees
