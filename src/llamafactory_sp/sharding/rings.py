"""Which ranks may form a ring, and what its transfers cost.

All ranks are halved again and again, down to single ones. Each range that arises is a possible ring, so two rings nest
or are disjoint. The halves keep machines and fixed groups whole for as long as they can:

    [0                             16)      crosses machines
    [0             8)[8            16)      one machine
    [0     4)[4    8)[8   12)[12   16)      and so on

As in planner.py, the unit of cost is one token's pass through a layer without attention.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from llamafactory_sp.sharding.zigzag import chunk_length

HOP_LATENCY = 32
"""The cost of a ring step however short it is. That is about 0.1 ms, estimated for an 8B model on an H100."""
_LAST_HOP_SHARE = 0.5
"""The keys' gradients are this share of a hop's bytes. Nothing is left to compute while they travel home."""


class TransferCosts(NamedTuple):
    """The cost of moving one token's tensors, forward and backward together."""

    hop_in_machine: float
    hop_across_machines: float
    """These two move its keys and values, and their gradients, one rank on."""
    hops_per_trade: float
    """The all-to-alls of Ulysses move this many times the bytes of a hop."""
    windowed_layers: float = 0
    """The layers with a sliding window, for each layer with full attention. The costs above are those of the latter."""
    recurrence: float = 0
    """What splitting adds to a token's cost in the recurrent layers."""
    gathered_share: float = 0
    """The share of a hop's bytes that indexed layers gather. They wait for those before they compute."""


class Ring(NamedTuple):
    """Some consecutive ranks, and what it costs to split samples over them."""

    ranks: range
    ulysses_size: int
    crosses_machines: bool
    hop_cost: float
    """The cost of one hop for each token that a rank holds."""
    trade_cost: float
    """The cost of trading heads, for each token that a rank holds. It overlaps with nothing."""
    trades_across_machines: bool
    other_layers_cost: float
    """What splitting costs for each token in the windowed and recurrent layers, which have no compute to hide it."""
    gathered_share: float

    def tokens_held(self, tokens: int) -> int:
        """Return how many tokens of a sample each rank holds, with padding."""
        if len(self.ranks) == 1:
            return tokens
        return 2 * chunk_length(tokens, len(self.ranks))

    def hides_transfers(self, tokens: float, attention: float) -> bool:
        """Return whether each step computes for as long as its hop takes. The arguments are one rank's share."""
        steps = len(self.ranks) // self.ulysses_size
        return not self.trades_across_machines and attention / steps >= tokens * self.hop_cost

    def overhead(self, tokens: float, attention: float) -> float:
        """Return the cost of the transfers that no compute hides. The arguments are one rank's share."""
        if not tokens or len(self.ranks) == 1:
            return 0
        steps = len(self.ranks) // self.ulysses_size
        cost = tokens * self.other_layers_cost
        if self.ulysses_size > 1:
            cost += tokens * self.trade_cost + 2 * HOP_LATENCY
        if steps > 1:
            hop = tokens * self.hop_cost
            exposed = max(hop - attention / steps, self.gathered_share * hop)
            cost += (steps - 1) * (exposed + HOP_LATENCY) + _LAST_HOP_SHARE * (hop - exposed)
        return cost


@dataclass(frozen=True, kw_only=True)
class Rings:
    """The rings that a job's ranks may form."""

    num_ranks: int
    group_size: int
    """The size of a fixed group, P."""
    ulysses_size: int
    """How many ranks of a fixed group trade heads."""
    ranks_per_machine: int
    num_kv_heads: int
    costs: TransferCosts

    def halves(self, ranks: range) -> tuple[range, range]:
        """Cut a ring's ranks in two. The first half may be the larger one."""
        if ranks not in self._known_halves:
            size = len(ranks)
            grain = next(grain for grain in self._grains if grain < size and size % grain == 0)
            middle = grain * math.ceil(size / grain / 2)
            self._known_halves[ranks] = (ranks[:middle], ranks[middle:])
        return self._known_halves[ranks]

    def ring(self, ranks: range, ulysses_size: int | None = None) -> Ring:
        """Describe the ring of these ranks. Without `ulysses_size`, it trades heads as a balanced step would."""
        key = (ranks, ulysses_size)
        if key not in self._known:
            self._known[key] = self._describe(ranks, ulysses_size or self._ulysses_size(ranks))
        return self._known[key]

    @cached_property
    def _known(self) -> dict[tuple[range, int | None], Ring]:
        return {}

    @cached_property
    def _known_halves(self) -> dict[range, tuple[range, range]]:
        return {}

    @cached_property
    def _grains(self) -> list[int]:
        """The sizes at whose multiples a range may be cut, from the best to the worst."""
        machines_and_groups = math.lcm(self.ranks_per_machine, self.group_size)
        machines_in_group = math.lcm(math.gcd(self.ranks_per_machine, self.group_size), self.ulysses_size)
        return [machines_and_groups, self.group_size, machines_in_group, self.ulysses_size, 1]

    def _crosses_machines(self, ranks: range) -> bool:
        return ranks[0] // self.ranks_per_machine != ranks[-1] // self.ranks_per_machine

    def _ulysses_size(self, ranks: range) -> int:
        if self.ulysses_size > 1:
            return math.gcd(self.ulysses_size, len(ranks), ranks.start)
        if not self._crosses_machines(ranks):
            return 1
        # A plain ring leaves a machine through one network port. If the machine's ranks trade heads first, each of
        # them sends through its own, and only once for each machine.
        return math.gcd(self.ranks_per_machine, self.num_kv_heads, len(ranks), ranks.start)

    def _describe(self, ranks: range, ulysses_size: int) -> Ring:
        costs = self.costs
        crosses = self._crosses_machines(ranks)
        hop_cost = costs.hop_across_machines if crosses else costs.hop_in_machine
        copies_of_heads = max(ulysses_size / self.num_kv_heads, 1)
        trades_across = crosses and self.ranks_per_machine % ulysses_size > 0
        trade_hop = costs.hop_across_machines if trades_across else costs.hop_in_machine
        trade_cost = costs.hops_per_trade * trade_hop * (ulysses_size - 1) / ulysses_size
        hop_cost *= copies_of_heads
        window_hops = min(len(ranks) // ulysses_size - 1, 2)  # a window reaches only the neighbours on both sides
        other_layers_cost = costs.windowed_layers * (trade_cost + window_hops * hop_cost) + costs.recurrence
        return Ring(
            ranks, ulysses_size, crosses, hop_cost, trade_cost, trades_across, other_layers_cost, costs.gathered_share
        )
