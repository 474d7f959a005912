"""The first tokens of each run, whose convolution reaches back into earlier chunks, or before the sample's start."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from llamafactory_sp.attention.recurrent.handover import Exchange
from llamafactory_sp.attention.recurrent.runs import Runs
from llamafactory_sp.devices.upload import upload
from llamafactory_sp.sharding.plan import Plan


class Halo:
    """For a convolution that sees `reach` earlier tokens. Chunks shorter than that draw on several ranks."""

    def __init__(self, plan: Plan, rank: int, runs: Runs, reach: int) -> None:
        source, row, target, slot = _requests(plan, reach)
        outgoing, incoming = np.flatnonzero(source == rank), np.flatnonzero(target == rank)
        outgoing = outgoing[target[outgoing].argsort(kind="stable")]
        incoming = incoming[source[incoming].argsort(kind="stable")]
        self._sent = np.bincount(target[outgoing], minlength=plan.size).tolist()
        self._received = np.bincount(source[incoming], minlength=plan.size).tolist()
        self._is_shared = bool(plan.ring_length)

        # Each run gets a strip: `reach` slots for what precedes it, and as many for its own first tokens.
        run, offset = np.nonzero(np.arange(reach) < np.array(runs.lengths)[:, None])
        own_rows, own_slots = runs.host_offsets.numpy()[run] + offset, (2 * run + 1) * reach + offset
        self._slot_count = 2 * reach * len(runs.lengths)
        indices = own_rows, own_slots, np.append(own_rows, row[outgoing]), np.append(own_slots, slot[incoming])
        self._own_rows, self._own_slots, self._rows, self._slots = (
            upload(torch.from_numpy(index), runs.device) for index in indices
        )

    def convolve(self, convolution: Callable[[Tensor], Tensor], tokens: Tensor, exchange: Exchange) -> Tensor:
        """Convolves the shard as if it were one run, and replaces the few results for which that is wrong."""
        own, others = tokens.index_select(0, self._rows).tensor_split([len(self._own_rows)])
        if self._is_shared:
            others = exchange(others, self._sent, self._received)
        strips = tokens.new_zeros((self._slot_count, tokens.shape[1]))
        strips = strips.index_copy(0, self._slots, torch.cat([own, others]))
        return convolution(tokens).index_copy(0, self._own_rows, convolution(strips).index_select(0, self._own_slots))


def _requests(plan: Plan, reach: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each token that a chunk needs, in the whole group: its rank and row, and the chunk's rank and slot."""
    size = plan.size
    starts, halves = np.array([(one.start, len(one) // 2) for one in plan.split_ranges], int).reshape(-1, 2).T
    positions = halves[:, None, None] * np.arange(2 * size)[:, None] + np.arange(-reach, 0)
    sample, chunk, place = np.nonzero(positions >= 0)
    holder, offset = np.divmod(positions[sample, chunk, place], halves[sample])
    row = starts[sample] + (holder >= size) * halves[sample] + offset
    slot = 2 * reach * (2 * sample + (chunk >= size)) + place
    return np.minimum(holder, 2 * size - 1 - holder), row, np.minimum(chunk, 2 * size - 1 - chunk), slot
