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

_LEAST_SHARED = FORK_COST
"""A shorter start is never worth a fork, so it counts for each sample."""
_SCATTER = 0x9E3779B1


class Grouped(NamedTuple):
    pack_of_sample: np.ndarray
    """A pack is named by one of its samples."""
    added_lengths: np.ndarray
    """What each sample adds to its pack."""


class _Bundle(NamedTuple):
    """Samples that will be in one pack."""

    length: int
    leader: int


def group_by_prefix(samples: Samples, capacity: int, vision: MediaProcessor | None) -> Grouped:
    grouping, count = _Grouping(samples, capacity, vision), len(samples.lengths)
    grouping.bundles(np.arange(count))
    leaders = grouping.leaders
    while (leaders != (further := leaders[leaders])).any():
        leaders = further
    return Grouped(leaders, grouping.added_lengths)


class _Grouping:
    """Like quicksort, it compares samples with a pivot, and goes on within those that leave it in the same way.

    So a sample is read O(log n) times, mostly once or twice, and no more than two samples are held at a time.
    """

    def __init__(self, samples: Samples, capacity: int, vision: MediaProcessor | None) -> None:
        self._samples, self._capacity, self._vision = samples, capacity, vision
        self.leaders, self.added_lengths = np.arange(len(samples.lengths)), np.array(samples.lengths, np.int64)

    def bundles(self, members: np.ndarray) -> list[_Bundle]:
        """Fills from the longest common start to the shortest, so those that share most stay together."""
        common, branch = self._forks(members)
        order = np.lexsort((branch, -common))
        members, common, branch = members[order], common[order], branch[order]
        edges = np.flatnonzero(np.r_[True, (np.diff(common) != 0) | (np.diff(branch) != 0), True])
        shared = np.where(common < _LEAST_SHARED, 0, common)[edges[:-1]]
        heap: list[_Bundle] = []
        for length, places in groupby(range(len(shared)), shared.item):
            arrived = []
            for place in places:
                alike = members[edges[place] : edges[place + 1]]
                arrived += self.bundles(alike) if len(alike) > 1 else [self._alone(alike.item())]
            # Earlier bundles did not fit together when they shared more, so each new one can join one at most.
            arrived += [heapq.heappop(heap) for _ in range(min(len(arrived), len(heap)))]
            for bundle in self._joined(arrived, length):
                heapq.heappush(heap, bundle)
        return heap

    def _alone(self, index: int) -> _Bundle:
        return _Bundle(self._samples.lengths.item(index), index)

    def _joined(self, bundles: list[_Bundle], shared: int) -> list[_Bundle]:
        if len(bundles) == 1:
            return bundles
        bundles.sort(key=lambda bundle: bundle.leader)
        own = np.array([bundle.length - shared for bundle in bundles])
        joined: dict[int, _Bundle] = {}
        packs = best_fit_decreasing(own, max(self._capacity - shared, 1)).tolist()
        for pack, bundle in zip(packs, bundles, strict=True):
            if host := joined.get(pack):
                self.leaders[bundle.leader] = host.leader
                self.added_lengths[bundle.leader] -= shared
                bundle = host._replace(length=host.length + bundle.length - shared)
            joined[pack] = bundle
        return list(joined.values())

    def _forks(self, members: np.ndarray) -> np.ndarray:
        """How far each follows the pivot, and a digest of the tokens with which it then goes its own way."""
        pivot = self._keys(members.item((members * _SCATTER % 2**32).argmax()))  # whatever the rows are sorted by
        forks = np.empty((len(members), 2), np.int64)
        for place, index in enumerate(map(int, members)):
            keys = self._keys(index)
            common = common_length(pivot, keys)
            onwards = keys[common : common + _LEAST_SHARED]
            is_last = len(onwards) < _LEAST_SHARED
            forks[place] = common, -1 - index if is_last else xxhash.xxh3_64_intdigest(onwards.astype("<i8").data) >> 1
        return forks.T

    def _keys(self, index: int) -> np.ndarray:
        """Of its first sequence. Placeholders get a digest of their image or video."""
        sample = self._samples[index].sequence(0)
        if not sample.media:
            return sample.input_ids
        features = FeatureNumbers(self._vision)
        keys = features.keys(sample.input_ids, sample.media)
        for number, item in features.items.items():
            keys[keys == -1 - number] = xxhash.xxh3_64_intdigest(repr(item._replace(origin="")).encode()) >> 1
        return keys
