"""Bin packing, on lengths alone."""

from bisect import bisect_left, insort

import numpy as np


def best_fit_decreasing(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Return the pack of each sample. From the longest down, each goes to the fullest pack that has room for it."""
    lengths = lengths.clip(max=capacity)  # a tree may be longer, and then fills a pack
    order = np.argsort(-lengths, kind="stable")
    rooms: list[int] = []  # the distinct amounts of free room, sorted
    packs_with_room: dict[int, list[int]] = {}
    chosen = []
    pack_count = 0
    for length in lengths[order].tolist():
        place = bisect_left(rooms, length)
        if place == len(rooms):
            pack = pack_count
            pack_count += 1
            room = capacity
        else:
            room = rooms[place]
            pack = packs_with_room[room].pop()
            if not packs_with_room[room]:
                del packs_with_room[room]
                del rooms[place]
        chosen.append(pack)
        room -= length
        if room:
            if room not in packs_with_room:
                insort(rooms, room)
            packs_with_room.setdefault(room, []).append(pack)
    pack_of_sample = np.empty_like(order)
    pack_of_sample[order] = chosen
    return pack_of_sample
