"""Chooses the sharding plan of a micro-batch: which rank of the group computes which tokens.

The aim is that the slowest rank finishes as early as it can. A sample either stays whole on one rank, its *owner*, or
is split over all ranks in zigzag order (see zigzag.py), and then its owner is None. For ordinary samples that is the
only question, and placing.py answers it.

Samples with a common prefix form a tree of *segments*, which are runs of tokens (see forest.py). For trees there are
two candidates: an *unshared* plan, in which every path from a root to a leaf is a sample of its own, and a *shared*
plan, which computes common prefixes once (see sharing.py). The shared plan wins if it is cheaper by a margin.

A plan is made of *chains* and *strands* (see plan.py). A chain is tokens at consecutive positions of one path. A strand
is one or more chains that are kept whole or split as a unit. An ordinary sample is one strand of one chain.

Costs are in units of one token's pass through a layer without attention.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from llamafactory_sp.sharding.forest import Forest, Parents
from llamafactory_sp.sharding.placing import COST_TOLERANCE, Owners, Work, place
from llamafactory_sp.sharding.plan import Chain, ShardingPlan, Strand
from llamafactory_sp.sharding.sharing import BRANCH_COST, Subforest
from llamafactory_sp.sharding.zigzag import chunk_length

_STRAND_PADDING_COST = 2
"""One more strand can pad each of a rank's two chunks by a token."""


@dataclass(frozen=True, kw_only=True)
class Planner:
    """Makes the plans of one group, for one model."""

    size: int
    """The number of ranks, P."""
    crossover: float
    """The sample length at which attention costs as much as the rest of a layer."""
    split_all: bool = False
    """Whether to split even the samples that could stay whole."""
    shares_all: bool = False
    """Whether to share even the prefixes that are so short that a copy in each branch would cost less."""
    state_cost: int = 0
    """What it costs the model's recurrent layers to hand a state to one more branch."""

    def cost(self, length: int) -> float:
        """Return the cost of a sequence's first `length` tokens: 1 for each token, plus the quadratic attention."""
        return length + length * length / self.crossover

    def rank_costs(self, plan: ShardingPlan) -> list[float]:
        """Return what each rank's shard costs under a plan, with its padding."""
        costs = np.zeros(self.size)
        for chains, owner in plan.strands:
            if owner is None:
                costs += self._zigzag_costs(chains)
            else:
                costs[owner] += sum(map(self._chain_cost, chains))
        return costs.tolist()

    def plan(self, lengths: Sequence[int], parents: Parents = ()) -> ShardingPlan:
        """Assign the segments of a forest to ranks. It is deterministic, so every rank computes the same plan.

        `lengths` and `parents` have an entry for each segment. Without `parents`, each segment is an ordinary sample.
        """
        forest = Forest(lengths, parents)
        leaves = sorted(set(range(len(lengths))).difference(forest.parents))
        unshared_cost = sum(self.cost(forest.ends[leaf]) for leaf in leaves)
        shared_cost = sum(
            self.cost(end) - self.cost(end - length) for end, length in zip(forest.ends, lengths, strict=True)
        )

        # A branch attends to its prefix and to itself separately, and merging the two results costs BRANCH_COST a
        # token. Sharing has to save more than that. The total costs settle most cases, so only one plan is built.
        break_even = 1 - BRANCH_COST
        if shared_cost >= break_even * unshared_cost and not self.shares_all:
            return self._unshared_plan(forest, leaves)

        shared = self._shared_plan(forest, leaves, slack=COST_TOLERANCE * shared_cost / self.size)
        if self.shares_all:
            return shared
        slowest_shared = max(self.rank_costs(shared))
        if slowest_shared < break_even * unshared_cost / self.size:  # it beats even a perfectly balanced unshared plan
            return shared

        unshared = self._unshared_plan(forest, leaves)
        if slowest_shared < break_even * max(self.rank_costs(unshared)):
            return shared
        return unshared

    def plan_paths(self, forest: Forest, ends: list[int]) -> ShardingPlan:
        """Plan only the paths that end with some of a forest's segments, and share each start that is worth a fork."""
        total_cost = sum(self.cost(forest.ends[end]) for end in ends)
        return self._shared_plan(forest, ends, slack=COST_TOLERANCE * total_cost / self.size)

    def _unshared_plan(self, forest: Forest, leaves: list[int]) -> ShardingPlan:
        """Return the plan in which the path to each leaf is a sample of its own."""
        chains = []
        for leaf in leaves:
            runs = tuple(forest.tokens[segment] for segment in forest.path(leaf))
            chains.append(Chain(runs, forest.ends[leaf]))
        owners = self._owners([Work(chain.length, self.cost(chain.length)) for chain in chains])
        strands = tuple(Strand((chain,), owner) for chain, owner in zip(chains, owners, strict=True))
        return ShardingPlan(self.size, strands)

    def _shared_plan(self, forest: Forest, leaves: list[int], slack: float) -> ShardingPlan:
        """Return the plan that computes common prefixes once. `slack` is the cost by which ranks may differ."""
        all_trees = self._subforest(forest, leaves)
        subtrees = all_trees.subtrees_to_place(self.size, self.cost)
        owners = self._owners(list(subtrees.values()))
        leaves_by_owner: dict[int | None, list[int]] = defaultdict(list)
        for top, owner in zip(subtrees, owners, strict=True):
            leaves_by_owner[owner] += all_trees.leaves_under(top)

        strands = []
        for owner, owned_leaves in leaves_by_owner.items():
            # Subtrees that have come to the same owner share their prefixes again.
            chains = self._subforest(forest, owned_leaves).chains()
            if owner is None:
                strands += [Strand(tuple(group), None) for group in self._group_for_zigzag(chains, slack)]
            else:
                strands += [Strand((chain,), owner) for chain in chains]
        return ShardingPlan(self.size, tuple(strands))

    def _subforest(self, forest: Forest, leaves: list[int]) -> Subforest:
        return Subforest(forest, leaves, shares_all=self.shares_all, state_cost=self.state_cost)

    def _owners(self, samples: list[Work]) -> Owners:
        """Return, for each sample, the rank that holds it whole, or None if it is split."""
        if self.size == 1:
            return [0] * len(samples)
        if self.split_all:
            return [None] * len(samples)
        return place(samples, self.size)

    def _group_for_zigzag(self, chains: list[Chain], slack: float) -> Iterator[list[Chain]]:
        """Yield the groups of consecutive chains that are each zigzagged as one strand.

        Short branches go together: alone, each would be padded and cut into 2P tiny chunks. A chain that its
        descendants attend to heavily stays alone, so that its keys lie on all ranks and all ring steps are busy.
        """
        cuts = {len(chains)}
        incoming_costs = self._incoming_attention_costs(chains)
        for number, chain in enumerate(chains):
            if chain.depth == 0:  # a new tree begins
                cuts.add(number)
            if incoming_costs[number] > slack:
                cuts.update((number, number + 1))
        for start, stop in pairwise(sorted(cuts)):
            yield from self._halve_until_even(chains[start:stop], slack)

    def _incoming_attention_costs(self, chains: list[Chain]) -> list[float]:
        """Return, for each chain, what its descendants' attention to it costs."""
        pair_counts = [0.0] * len(chains)
        lineage: list[int] = []  # from a root down to the latest chain
        for number, chain in enumerate(chains):
            del lineage[chain.depth :]
            lineage.append(number)
            for ancestor, child in pairwise(lineage):
                # This chain sees the ancestor up to where its own path leaves it, which is where `child` begins.
                visible_keys = chains[child].position - chains[ancestor].position
                pair_counts[ancestor] += chain.length * visible_keys
        # In `cost`, a triangle of n x n / 2 query-key pairs costs n x n / crossover.
        return [2 * pairs / self.crossover for pairs in pair_counts]

    def _halve_until_even(self, chains: list[Chain], slack: float) -> Iterator[list[Chain]]:
        """Yield the chains as one group if zigzag loads the ranks evenly with them, and otherwise try each half.

        Zigzag evens out a cost that rises steadily along the tokens. Across several chains it may not.
        """
        if len(chains) == 1 or self._is_even_in_zigzag(chains, slack):
            yield chains
            return
        ends = np.cumsum([chain.length for chain in chains])
        distances_to_middle = abs(ends[:-1] - ends[-1] / 2)
        middle = 1 + int(distances_to_middle.argmin())
        yield from self._halve_until_even(chains[:middle], slack)
        yield from self._halve_until_even(chains[middle:], slack)

    def _is_even_in_zigzag(self, chains: list[Chain], slack: float) -> bool:
        """Return whether zigzagging the chains as one strand leaves the slowest rank close enough to the mean."""
        costs = self._zigzag_costs(chains)
        return costs.max() - costs.mean() <= max(slack / 2, _STRAND_PADDING_COST)

    def _chain_cost(self, chain: Chain) -> float:
        return self.cost(chain.position + chain.length) - self.cost(chain.position)

    def _zigzag_costs(self, chains: Sequence[Chain]) -> np.ndarray:
        """Return each rank's cost, with padding, if these chains are zigzagged as one strand."""
        chain_starts = np.cumsum([0, *(chain.length for chain in chains)])
        chain_positions = np.array([chain.position for chain in chains])
        costs_before_chains = np.cumsum([0, *map(self._chain_cost, chains)])

        # Find the chain in which each of the chunks' 2P + 1 edges lies, and from that the cost of all before the edge.
        edges = np.arange(2 * self.size + 1) * chunk_length(int(chain_starts[-1]), self.size)
        chain_at_edge = chain_starts[:-1].searchsorted(edges, side="right") - 1
        offsets = edges - chain_starts[chain_at_edge]
        # This is the quadratic part of cost(position + offset) - cost(position).
        attention_costs = offsets * (2 * chain_positions[chain_at_edge] + offsets) / self.crossover
        costs_before_edges = costs_before_chains[chain_at_edge] + offsets + attention_costs

        chunk_costs = np.diff(costs_before_edges)  # [2P]
        # Rank r holds the chunks r and 2P - 1 - r.
        early_costs = chunk_costs[: self.size]
        late_costs = chunk_costs[self.size :][::-1]
        return early_costs + late_costs
