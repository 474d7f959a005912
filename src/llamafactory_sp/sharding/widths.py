"""Gives each sample of one micro-batch its ring, so that all ranks finish together. A tree counts as one sample.

It goes down the halves of rings.py. At each ring, the most expensive samples are split over all its ranks, one more at
a time, until the others can be dealt evenly to its two halves. So a sample gets the narrowest ring that an even load
allows, and short ones stay whole.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from llamafactory_sp.sharding.placing import Work
from llamafactory_sp.sharding.rings import Ring, Rings

_HALVING_TOLERANCE = 0.005
"""How far the cost of a half may lie above the mean. It adds up over the halvings, so it is small."""


class _Load(NamedTuple):
    """What each rank of a ring has to do so far."""

    tokens: int
    time: float
    """Its cost, with the transfers that no compute hides."""


class _Choice(NamedTuple):
    """Some samples split over a ring, and the others dealt to its halves."""

    excess_tokens: float
    """How far the fuller half lies above its limit of tokens. It is 0 if both fit."""
    time: float
    """The least time that the slower half can take."""
    num_split: int
    load: _Load
    dealt: tuple[list[int], list[int]]


@dataclass
class Widths:
    """The rings of one micro-batch."""

    samples_by_ring: dict[range, list[int]] = field(default_factory=dict)
    """The samples that are split over some ranks, or kept whole on one. A ring comes before those inside it."""
    time: float = 0
    """The slowest rank's cost, with the transfers that no compute hides."""
    most_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class WidthChooser:
    works: Sequence[Work]
    """A sample is named by its index in here."""
    rings: Rings
    max_tokens: float
    """The most that a rank should hold."""
    room_share: float
    """The share of the room below `max_tokens` that one halving may use up. The rest is left to the later ones."""
    splits_all: bool = False
    """Whether no ring may be narrower than a fixed group."""

    def choose(self, ranks: range) -> Widths:
        """Place the samples on these ranks. The result holds too many tokens if no way was found to avoid that."""
        samples = sorted(range(len(self.works)), key=lambda sample: -self.works[sample].cost)
        widths = Widths()
        if samples:
            # Where one sample takes this long in any case, it would gain nothing to make other ranks faster.
            time_to_spare = self._least_time(samples[0], ranks)
            self._place(samples, ranks, _Load(0, 0), time_to_spare, widths)
        return widths

    def _least_time(self, sample: int, ranks: range) -> float:
        """Return the time of a sample on the best ring among these ranks."""
        work = self.works[sample]
        times = []
        for ring in self._ever_narrower(ranks):
            if self._is_narrowest(ring.ranks) or self._may_split(work, ring):
                tokens = ring.tokens_held(work.tokens)
                attention = (work.cost - work.tokens) / len(ring.ranks)
                times.append(tokens + attention + ring.overhead(tokens, attention))
        return min(times)

    def _ever_narrower(self, ranks: range) -> Iterator[Ring]:
        yield self.rings.ring(ranks)
        while not self._is_narrowest(ranks):
            ranks, _ = self.rings.halves(ranks)
            yield self.rings.ring(ranks)

    def _is_narrowest(self, ranks: range) -> bool:
        return len(ranks) == (self.rings.group_size if self.splits_all else 1)

    def _may_split(self, work: Work, ring: Ring) -> bool:
        """Return whether a sample may use a ring. It crosses machines only if its compute hides the transfers."""
        if not ring.crosses_machines:
            return True
        size = len(ring.ranks)
        return ring.hides_transfers(work.tokens / size, (work.cost - work.tokens) / size)

    def _place(self, samples: list[int], ranks: range, load: _Load, time_to_spare: float, widths: Widths) -> None:
        """Add the rings of these samples to `widths`. Wider rings have already put `load` on each of the ranks."""
        ring = self.rings.ring(ranks)
        if not samples or self._is_narrowest(ranks):
            split = samples
            load = self._with_split(load, samples, ring)
        else:
            choice = self._best_choice(samples, ring, load, time_to_spare)
            split = samples[: choice.num_split]
            load = choice.load
        if split:
            widths.samples_by_ring[ranks] = split
        widths.time = max(widths.time, load.time)
        widths.most_tokens = max(widths.most_tokens, load.tokens)
        if len(split) < len(samples):
            for half, dealt in zip(self.rings.halves(ranks), choice.dealt, strict=True):
                self._place(dealt, half, load, time_to_spare, widths)

    def _with_split(self, load: _Load, samples: list[int], ring: Ring) -> _Load:
        """Return a rank's load once these samples are split over its ring."""
        tokens = 0
        attention = 0.0
        for sample in samples:
            work = self.works[sample]
            tokens += ring.tokens_held(work.tokens)
            attention += work.cost - work.tokens
        attention /= len(ring.ranks)
        return _Load(load.tokens + tokens, load.time + tokens + attention + ring.overhead(tokens, attention))

    def _best_choice(self, samples: list[int], ring: Ring, load: _Load, time_to_spare: float) -> _Choice:
        """Split as few samples as give an even load, or else as many as give the fastest one that fits."""
        size = len(ring.ranks)
        mean_time = load.time + sum(self.works[sample].cost for sample in samples) / size
        mean_tokens = load.tokens + sum(self.works[sample].tokens for sample in samples) / size
        good_time = (1 + _HALVING_TOLERANCE) * max(mean_time, time_to_spare)
        token_room = max(self.max_tokens - mean_tokens, 0)
        is_last_halving = all(map(self._is_narrowest, self.rings.halves(ring.ranks)))
        token_limit = mean_tokens + (token_room if is_last_halving else self.room_share * token_room)

        best = self._choice(samples, 0, ring, load, token_limit)
        num_split = 0
        while best.excess_tokens or best.time > good_time:
            # Growing faster and faster bounds the tries by the logarithm of the number of samples.
            more = samples[num_split : num_split + 1 + num_split // 4]
            # A fixed group may be wider than a machine because a sample needs its memory.
            is_needed_for_memory = best.excess_tokens > 0 and size <= self.rings.group_size
            if not is_needed_for_memory:
                more = list(takewhile(lambda sample: self._may_split(self.works[sample], ring), more))
            if not more:
                break
            num_split += len(more)
            choice = self._choice(samples, num_split, ring, load, token_limit)
            best = min(best, choice, key=lambda choice: (choice.excess_tokens, choice.time))
            remaining_cost = sum(self.works[sample].cost for sample in samples[num_split:])
            if not best.excess_tokens and choice.load.time + remaining_cost / size >= best.time:
                break  # the transfers already cost more than an even load could gain
        return best

    def _choice(self, samples: list[int], num_split: int, ring: Ring, load: _Load, token_limit: float) -> _Choice:
        """Split the first samples. Give each other one to the half with the lower cost, if that has room for it."""
        load = self._with_split(load, samples[:num_split], ring)
        halves = self.rings.halves(ring.ranks)
        sizes = [len(half) for half in halves]
        dealt: tuple[list[int], list[int]] = ([], [])
        # These two are for one rank of each half.
        costs = [0.0, 0.0]
        rooms = [token_limit - load.tokens] * 2
        for sample in samples[num_split:]:
            tokens, cost = self.works[sample]
            side = 0 if costs[0] + cost / sizes[0] <= costs[1] + cost / sizes[1] else 1
            if tokens > rooms[side] * sizes[side] and tokens <= rooms[1 - side] * sizes[1 - side]:
                side = 1 - side
            dealt[side].append(sample)
            costs[side] += cost / sizes[side]
            rooms[side] -= tokens / sizes[side]

        # A half cannot be faster than its most expensive sample is on its best ring.
        floors = [self._least_time(own[0], half) for own, half in zip(dealt, halves, strict=True) if own]
        return _Choice(
            excess_tokens=max(-min(rooms), 0),
            time=load.time + max(*costs, *floors),
            num_split=num_split,
            load=load,
            dealt=dealt,
        )
