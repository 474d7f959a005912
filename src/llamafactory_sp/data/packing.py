"""Fitting samples into packs, which the sampler deals out."""

from bisect import bisect_left, insort
from typing import Self

import numpy as np

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.samples import Blocks, Samples
from llamafactory_sp.data.stage import DataStage


class Packs:
    """Lists of sample indices, ordered by their first sample. Nothing is copied or padded."""

    def __init__(self, samples: Samples, pack_of_sample: np.ndarray) -> None:
        _, first_sample, pack = np.unique(pack_of_sample, return_index=True, return_inverse=True)
        self.samples = samples
        self._members = np.argsort(first_sample[pack], kind="stable")
        self._edges = np.r_[0, np.cumsum(np.bincount(pack)[np.argsort(first_sample)])]
        self.lengths = np.add.reduceat(samples.lengths[self._members], self._edges[:-1])

    @classmethod
    def one_sample_each(cls, samples: Samples) -> Self:
        return cls(samples, np.arange(len(samples.lengths)))

    @classmethod
    def fitted(cls, samples: Samples, capacity: int) -> Self:
        return cls(samples, best_fit_decreasing(samples.lengths, capacity))

    def __len__(self) -> int:
        return len(self.lengths)

    def origin(self, member: int) -> tuple[str, int]:
        return self.samples.origin(member)

    def members(self, packs: list[int]) -> list[int]:
        return [one for pack in packs for one in self._members[self._edges[pack] : self._edges[pack + 1]].tolist()]


def cut_into_blocks(samples: Samples, stage: DataStage, options: DataOptions) -> Samples:
    """Where the stage joins texts. Other samples stay as they are."""
    if stage.joins_texts(options):
        return Blocks(samples, options.cutoff_len, keep_apart=options.neat_packing)
    return samples


def pack_samples(samples: Samples, stage: DataStage, options: DataOptions) -> Packs:
    return Packs.fitted(samples, options.cutoff_len) if stage.packs(options) else Packs.one_sample_each(samples)


def best_fit_decreasing(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The pack of each sample: from the longest down, each goes to the fullest pack that has room for it."""
    lengths = lengths.clip(max=capacity)  # a tree may be longer, and then fills a pack
    order = np.argsort(-lengths, kind="stable")
    rooms: list[int] = []  # the distinct amounts of free room, sorted
    packs_with_room: dict[int, list[int]] = {}
    chosen, pack_count = [], 0
    for length in lengths[order].tolist():
        place = bisect_left(rooms, length)
        if place == len(rooms):
            pack, room, pack_count = pack_count, capacity, pack_count + 1
        else:
            room = rooms[place]
            pack = packs_with_room[room].pop()
            if not packs_with_room[room]:
                del packs_with_room[room], rooms[place]
        chosen.append(pack)
        if room := room - length:
            if room not in packs_with_room:
                insort(rooms, room)
            packs_with_room.setdefault(room, []).append(pack)
    pack_of_sample = np.empty_like(order)
    pack_of_sample[order] = chosen
    return pack_of_sample
