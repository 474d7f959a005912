"""Decides which of a forest's shared starts are computed once. The others are copied into each of their branches.

Sharing a start saves its tokens, but has two costs. A fork adds blocks, and results to merge. And a shared start ties
its branches together, so a tree that is too large for one rank has to go through the ring. `Subforest.chains` weighs
the first cost, and `Subforest.subtrees_to_place` the second. In recurrent layers a fork also adds states, whose cost
depends on the model.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from llamafactory_sp.sharding.forest import Forest
from llamafactory_sp.sharding.placing import Work
from llamafactory_sp.sharding.plan import Chain

# The unit is the cost of one token. They are estimated from the traffic and operations of an 8B model on an H100.
FORK_COST = 32
"""The cost of the blocks that a fork adds."""
BRANCH_COST = 0.03
"""The cost for each token of a side branch, whose attention now has two parts to merge."""
RING_STEP_COST = 0.02
"""The cost of one ring step for each token that is split, and would have stayed whole with a copy of its start."""
MAX_RING_COST = 0.3
"""The most that all ring steps together cost for such a token."""

Cost = Callable[[int], float]
"""Gives the cost of a path's first so many tokens."""


class _Branch(NamedTuple):
    """The start of a chain that has yet to be followed down to a leaf."""

    segment: int
    """Its first segment that is not a copy."""
    copied: tuple[range, ...]
    """The tokens that it copies, between its fork and that segment."""
    position: int
    """The position of its fork, where it begins."""


class Subforest:
    """Some of a forest's segments, and all their ancestors."""

    def __init__(
        self, forest: Forest, segments: Iterable[int], *, shares_all: bool = False, state_cost: int = 0
    ) -> None:
        """`shares_all` and `state_cost` are as in `Planner`."""
        self._forest = forest
        self._shares_all = shares_all
        self._state_cost = state_cost

        members: set[int] = set()
        for first in segments:
            segment: int | None = first
            while segment is not None and segment not in members:
                members.add(segment)
                segment = forest.parents[segment]
        self._segments = sorted(members)  # so a parent comes before its children

        self._children: dict[int | None, list[int]] = {segment: [] for segment in (None, *self._segments)}
        """The children of each segment. Those of None are the roots."""
        for segment in self._segments:
            self._children[forest.parents[segment]].append(segment)

        self._subtree_tokens: dict[int, int] = {}
        """The number of tokens in each segment and its descendants."""
        for segment in reversed(self._segments):
            tokens_below = sum(self._subtree_tokens[child] for child in self._children[segment])
            self._subtree_tokens[segment] = forest.lengths[segment] + tokens_below

    def leaves_under(self, top: int) -> Iterator[int]:
        """Yield the leaves of the subtree that begins with `top`, depth first."""
        pending = [top]
        while pending:
            segment = pending.pop()
            children = self._children[segment]
            if not children:
                yield segment
            pending += reversed(children)

    def chains(self) -> list[Chain]:
        """Cut the trees into chains, and return those depth first.

        Each chain follows the largest child down to a leaf, so a path crosses at most log2(tokens) of them.
        """
        chains: list[Chain] = []
        for root in self._children[None]:
            chains += self._chains_from(_Branch(root, copied=(), position=0), depth=0)
        return chains

    def _chains_from(self, branch: _Branch, depth: int) -> Iterator[Chain]:
        """Yield the chain that begins with `branch`, and then the chains of its side branches."""
        forest = self._forest
        segment = branch.segment
        runs = [*branch.copied, forest.tokens[segment]]
        side_branches = []
        # A side branch shares this chain up to the last fork that was worth its cost, and copies the runs after it.
        fork = branch.position
        runs_before_fork = 0
        while children := self._children[segment]:
            if self._is_worth_a_fork(segment, shared_tokens=forest.ends[segment] - fork):
                fork = forest.ends[segment]
                runs_before_fork = len(runs)
            segment = max(children, key=self._subtree_tokens.__getitem__)
            for child in children:
                if child != segment:
                    side_branches.append(_Branch(child, tuple(runs[runs_before_fork:]), fork))
            runs.append(forest.tokens[segment])
        yield Chain(tuple(runs), forest.ends[segment] - branch.position, branch.position, depth)

        for side in side_branches:
            if side.position > branch.position:
                yield from self._chains_from(side, depth + 1)
        # A branch that copies all that it has in common with this chain is its sibling, so it follows the descendants.
        for side in side_branches:
            if side.position == branch.position:
                yield from self._chains_from(side, depth)

    def _is_worth_a_fork(self, segment: int, shared_tokens: int) -> bool:
        """Return whether to fork after `segment`, rather than copy the `shared_tokens` since the last fork."""
        if self._shares_all:
            return True
        branch_tokens = [self._subtree_tokens[child] for child in self._children[segment]]
        num_side_branches = len(branch_tokens) - 1
        saved_tokens = shared_tokens * num_side_branches
        side_branch_tokens = sum(branch_tokens) - max(branch_tokens)
        # Below an earlier fork each branch takes a state either way, so this fork only cuts one more run.
        is_first_fork = shared_tokens == self._forest.ends[segment]
        num_new_states = num_side_branches if is_first_fork else 1
        return saved_tokens >= FORK_COST + BRANCH_COST * side_branch_tokens + self._state_cost * num_new_states

    def subtrees_to_place(self, size: int, cost: Cost) -> dict[int, Work]:
        """Return the subtrees that are each placed as one sample, by their top segment.

        A start above them is not worth the ring, so each rank that needs it gets a copy. Their work includes it.
        """
        forest = self._forest
        own_costs = {}
        for segment in self._segments:
            end = forest.ends[segment]
            own_costs[segment] = cost(end) - cost(end - forest.lengths[segment])
        subtree_costs: dict[int, float] = {}
        for segment in reversed(self._segments):
            cost_below = sum(subtree_costs[child] for child in self._children[segment])
            subtree_costs[segment] = own_costs[segment] + cost_below
        mean_rank_cost = sum(own_costs.values()) / size
        num_pieces = self._count_pieces(size, cost, subtree_costs, mean_rank_cost)

        subtrees = {}
        pending = [(root, 0.0, 0.0) for root in reversed(self._children[None])]
        while pending:
            segment, copied_tokens, copied_cost = pending.pop()
            if num_pieces[segment] == 1:
                tokens = round(copied_tokens) + self._subtree_tokens[segment]
                subtrees[segment] = Work(tokens, copied_cost + subtree_costs[segment])
                continue
            share = min(size / num_pieces[segment], 1)  # the pieces on one rank share its copy of this segment
            copied_tokens += share * forest.lengths[segment]
            copied_cost += share * own_costs[segment]
            pending += [(child, copied_tokens, copied_cost) for child in reversed(self._children[segment])]
        return subtrees

    def _count_pieces(
        self, size: int, cost: Cost, subtree_costs: dict[int, float], mean_rank_cost: float
    ) -> dict[int, int]:
        """Return how many pieces each segment's subtree is placed as. It is 1 unless that segment is copied."""
        ring_cost = min(RING_STEP_COST * (size - 1), MAX_RING_COST)
        savings: dict[int, float] = {}  # from keeping as much of a subtree out of the ring as is worthwhile
        num_pieces: dict[int, int] = {}
        for segment in reversed(self._segments):
            children = self._children[segment]
            start_length = self._forest.ends[segment]
            if subtree_costs[segment] <= mean_rank_cost:
                # It fits on one rank as it is, so it avoids the ring without any copy.
                savings[segment] = ring_cost * self._subtree_tokens[segment]
                copying_saves = False
            else:
                extra_copies = max(min(len(children), size) - 1, 0)
                saving = sum(savings[child] for child in children) - extra_copies * cost(start_length)
                savings[segment] = max(saving, 0)
                copying_saves = saving > 0

            may_be_copied = children and not self._shares_all
            if may_be_copied and (copying_saves or not self._is_worth_a_fork(segment, start_length)):
                num_pieces[segment] = sum(num_pieces[child] for child in children)
            else:
                num_pieces[segment] = 1
        return num_pieces
