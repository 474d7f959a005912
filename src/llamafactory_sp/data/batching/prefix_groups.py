"""`group_by_prefix`: packs of samples that start alike, in which what they share counts once."""

import heapq
from itertools import groupby
from typing import NamedTuple

import numpy as np
import xxhash

from llamafactory_sp.data.batching.best_fit import best_fit_decreasing
from llamafactory_sp.data.media.features import FeatureNumbers
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.data.samples.radix_tree import common_length
from llamafactory_sp.data.samples.sample import Samples
from llamafactory_sp.sharding.sharing import FORK_COST

_MIN_SHARED = FORK_COST
"""A shorter start is never worth a fork, so it counts for each sample."""
_SCATTER = 0x9E3779B1
"""Multiplying by this hashes an index, so that a pivot does not depend on how the rows are sorted."""


class Grouped(NamedTuple):
    pack_of_sample: np.ndarray
    """A pack is named by one of its samples."""
    added_lengths: np.ndarray
    """What each sample adds to its pack."""


class _Bundle(NamedTuple):
    """Samples that will be in one pack."""

    length: int
    leader: int


def group_by_prefix(
    samples: Samples, capacity: int, vision: MediaProcessor | None, state_cost: int, extra_room: np.ndarray | int
) -> Grouped:
    """Assign the samples to packs, so that those with the longest common starts stay together.

    Each branch also takes the room of `state_cost` tokens, so that thousands of short ones cannot fill the memory.
    `extra_room` is what each sample takes of the capacity beyond its length.
    """
    grouping = _Grouping(samples, capacity, vision, state_cost, extra_room)
    grouping.bundles(np.arange(len(samples.lengths)))
    # A bundle's leader may since have joined another bundle, so each chain of leaders is followed to its end.
    leaders = grouping.leaders
    while (leaders != leaders[leaders]).any():
        leaders = leaders[leaders]
    return Grouped(leaders, grouping.added_lengths)


class _Grouping:
    """Bundles samples as quicksort sorts.

    It compares them with a pivot, and goes on within those that leave it in the same way. So a sample is read O(log n)
    times, mostly once or twice, and no more than two samples are held at a time.
    """

    def __init__(
        self,
        samples: Samples,
        capacity: int,
        vision: MediaProcessor | None,
        state_cost: int,
        extra_room: np.ndarray | int,
    ) -> None:
        self._samples = samples
        self._capacity = capacity
        self._vision = vision
        self._state_cost = state_cost
        self._rooms = samples.lengths + extra_room
        self.leaders = np.arange(len(samples.lengths))
        self.added_lengths = np.array(samples.lengths, np.int64)

    def bundles(self, members: np.ndarray) -> list[_Bundle]:
        """Bundle those samples from the longest common start to the shortest. Those that share most join first."""
        common, branch = self._forks(members)
        order = np.lexsort((branch, -common))
        members = members[order]
        common = common[order]
        branch = branch[order]
        starts_branch = (np.diff(common) != 0) | (np.diff(branch) != 0)
        edges = np.flatnonzero(np.r_[True, starts_branch, True])
        saved = common[edges[:-1]] - self._state_cost
        shared = np.where(saved < _MIN_SHARED, 0, saved)
        heap: list[_Bundle] = []
        for length, places in groupby(range(len(shared)), shared.item):
            arrived = []
            for place in places:
                alike = members[edges[place] : edges[place + 1]]
                if len(alike) > 1:
                    arrived += self.bundles(alike)
                else:
                    arrived.append(self._alone(alike.item()))
            # Earlier bundles did not fit together when they shared more, so each new one can join one at most.
            arrived += [heapq.heappop(heap) for _ in range(min(len(arrived), len(heap)))]
            for bundle in self._joined(arrived, length):
                heapq.heappush(heap, bundle)
        return heap

    def _alone(self, index: int) -> _Bundle:
        return _Bundle(self._rooms.item(index), index)

    def _joined(self, bundles: list[_Bundle], shared: int) -> list[_Bundle]:
        """Join as many of the bundles as fit together, given that they all share their first `shared` tokens."""
        if len(bundles) == 1:
            return bundles
        bundles.sort(key=lambda bundle: bundle.leader)
        own = np.array([bundle.length - shared for bundle in bundles])
        joined: dict[int, _Bundle] = {}
        packs = best_fit_decreasing(own, max(self._capacity - shared, 1)).tolist()
        for pack, bundle in zip(packs, bundles, strict=True):
            host = joined.get(pack)
            if host:
                self.leaders[bundle.leader] = host.leader
                self.added_lengths[bundle.leader] -= shared
                bundle = host._replace(length=host.length + bundle.length - shared)
            joined[pack] = bundle
        return list(joined.values())

    def _forks(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how far each sample follows a pivot, and a number for the branch that it then takes."""
        hashes = members * _SCATTER % 2**32
        pivot = self._keys(members.item(hashes.argmax()))
        common_lengths = np.empty(len(members), np.int64)
        branches = np.empty(len(members), np.int64)
        for place, index in enumerate(map(int, members)):
            keys = self._keys(index)
            common = common_length(pivot, keys)
            common_lengths[place] = common
            next_keys = keys[common : common + _MIN_SHARED]
            if len(next_keys) < _MIN_SHARED:  # too little is left to share, so it gets a branch of its own
                branches[place] = -1 - index
            else:
                branches[place] = xxhash.xxh3_64_intdigest(next_keys.astype("<i8").data) >> 1
        return common_lengths, branches

    def _keys(self, index: int) -> np.ndarray:
        """Return the tokens of a sample's first sequence. Placeholders get a digest of their image or video."""
        sample = self._samples[index].sequence(0)
        if not sample.media:
            return sample.input_ids
        features = FeatureNumbers(self._vision)
        keys = features.keys(sample.input_ids, sample.media)
        for number, item in features.items.items():
            keys[keys == -1 - number] = xxhash.xxh3_64_intdigest(repr(item._replace(origin="")).encode()) >> 1
        return keys
