"""Choosing a plan for a forest: what is shared, what stays whole on a rank, and how a split tree is zigzagged."""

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


@dataclass(frozen=True, kw_only=True)
class Planner:
    size: int
    crossover: float
    """The sample length at which attention costs as much as the rest of a layer."""
    split_all: bool = False
    shares_all: bool = False
    """Even starts that are too short to pay."""

    def cost(self, length: int) -> float:
        return length + length * length / self.crossover

    def rank_costs(self, plan: ShardingPlan) -> list[float]:
        costs = np.zeros(self.size)
        for chains, owner in plan.strands:
            if owner is None:
                costs += self._zigzag_costs(chains)
            else:
                costs[owner] += sum(map(self._chain_cost, chains))
        return costs.tolist()

    def plan(self, lengths: Sequence[int], parents: Parents = ()) -> ShardingPlan:
        """Of a forest's segments. A pure function, so the ranks of a group arrive at one plan without talking."""
        forest = Forest(lengths, parents)
        leaves = sorted(set(range(len(lengths))).difference(forest.parents))
        # Sharing has to spare the slowest rank more than the merging that it adds. Bounds settle most cases.
        cost_apart, kept = sum(self.cost(forest.ends[leaf]) for leaf in leaves), 1 - BRANCH_COST
        cost_shared = sum(self.cost(end) - self.cost(end - own) for end, own in zip(forest.ends, lengths, strict=True))
        if cost_shared >= kept * cost_apart and not self.shares_all:
            return self._apart(forest, leaves)
        shared = self._shared(forest, leaves, COST_TOLERANCE * cost_shared / self.size)
        if self.shares_all or (highest := max(self.rank_costs(shared))) < kept * cost_apart / self.size:
            return shared
        apart = self._apart(forest, leaves)
        return shared if highest < kept * max(self.rank_costs(apart)) else apart

    def _apart(self, forest: Forest, leaves: list[int]) -> ShardingPlan:
        chains = [Chain(tuple(forest.tokens[one] for one in forest.path(leaf)), forest.ends[leaf]) for leaf in leaves]
        owners = self._owners([Work(chain.length, self.cost(chain.length)) for chain in chains])
        return ShardingPlan(
            self.size, tuple(Strand((chain,), owner) for chain, owner in zip(chains, owners, strict=True))
        )

    def _shared(self, forest: Forest, leaves: list[int], slack: float) -> ShardingPlan:
        """`slack` is the cost by which ranks may differ."""
        whole = Subforest(forest, leaves, shares_all=self.shares_all)
        subtrees, leaves_of = whole.subtrees_to_place(self.size, self.cost), defaultdict[int | None, list[int]](list)
        for top, owner in zip(subtrees, self._owners(list(subtrees.values())), strict=True):
            leaves_of[owner] += whole.leaves_under(top)
        strands = []
        for owner, its_leaves in leaves_of.items():
            chains = Subforest(forest, its_leaves, shares_all=self.shares_all).chains()
            groups = self._pooled(chains, slack) if owner is None else ([chain] for chain in chains)
            strands += [Strand(tuple(group), owner) for group in groups]
        return ShardingPlan(self.size, tuple(strands))

    def _owners(self, samples: list[Work]) -> Owners:
        if self.size == 1 or self.split_all:
            return [0 if self.size == 1 else None] * len(samples)
        return place(samples, self.size)

    def _pooled(self, chains: list[Chain], slack: float) -> Iterator[list[Chain]]:
        """Short branches are zigzagged together. Apart, each would be padded, and leave slivers on every rank.

        A chain that others attend to much stays alone, so that its keys lie on all ranks and all ring steps are busy.
        """
        attended, line = [0.0] * len(chains), list[int]()
        for number, chain in enumerate(chains):
            line[chain.depth :] = [number]
            for ancestor, child in pairwise(line):
                attended[ancestor] += 2 * chain.length * (chains[child].position - chains[ancestor].position)
        cuts = {number for number, chain in enumerate(chains) if not chain.depth} | {len(chains)}
        cuts |= {cut for at, pairs in enumerate(attended) if pairs / self.crossover > slack for cut in (at, at + 1)}
        for start, stop in pairwise(sorted(cuts)):
            yield from self._evened(chains[start:stop], slack)

    def _evened(self, chains: list[Chain], slack: float) -> Iterator[list[Chain]]:
        """Zigzag evens out a cost that rises steadily along the tokens. Chains whose cost does not are halved."""
        # One more strand can pad each of a rank's two chunks by a token.
        if len(chains) == 1 or (costs := self._zigzag_costs(chains)).max() - costs.mean() <= max(slack / 2, 2):
            yield chains
            return
        ends = np.cumsum([chain.length for chain in chains])
        middle = 1 + int(abs(ends[:-1] - ends[-1] / 2).argmin())
        yield from self._evened(chains[:middle], slack)
        yield from self._evened(chains[middle:], slack)

    def _chain_cost(self, chain: Chain) -> float:
        return self.cost(chain.position + chain.length) - self.cost(chain.position)

    def _zigzag_costs(self, chains: Sequence[Chain]) -> np.ndarray:
        """Each rank's, padding included."""
        starts = np.cumsum([0, *(chain.length for chain in chains)])
        edges = np.arange(2 * self.size + 1) * chunk_length(int(starts[-1]), self.size)
        inside = starts[:-1].searchsorted(edges, side="right") - 1
        into, position = edges - starts[inside], np.array([chain.position for chain in chains])[inside]
        before = np.cumsum([0, *map(self._chain_cost, chains)])[inside]
        chunks = np.diff(before + into + into * (2 * position + into) / self.crossover)
        return chunks[: self.size] + chunks[: self.size - 1 : -1]
