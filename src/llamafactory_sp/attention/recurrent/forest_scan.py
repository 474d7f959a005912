"""Chains summaries along trees, in a number of rounds that grows with the logarithm of their depth.

It is the scan of `affine.states_after` for any forest. Each node at an odd depth is joined with its predecessor, which
leaves a forest of half the depth. Once that is solved, one more step gives the nodes at even depths.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llamafactory_sp.attention.recurrent.affine import Summary, applied, composed
from llamafactory_sp.attention.recurrent.run_forest import NO_RUN
from llamafactory_sp.devices.upload import upload


class _Round(NamedTuple):
    odd: Tensor
    """The nodes at odd depths, which are the nodes of the next round."""
    before_odd: Tensor
    even: Tensor
    """The nodes at even depths, without the roots."""
    before_even: Tensor
    """Their predecessors, as nodes of the next round."""


class ForestScan:
    """The rounds for one forest. Its indices are uploaded once, for all layers."""

    def __init__(self, predecessor: np.ndarray, wanted: np.ndarray, device: torch.device) -> None:
        """`wanted` lists the nodes whose last states to return, or NO_RUN for zeros. It includes every predecessor."""
        # Nobody wants the state after a leaf, and a wide tree is mostly leaves.
        nodes = np.unique(wanted[wanted != NO_RUN])
        self._nodes = upload(torch.from_numpy(nodes), device)
        self._wanted = upload(torch.from_numpy(_among(nodes, wanted) + 1), device)  # the zeros come first
        self._rounds: list[_Round] = []

        predecessor = _among(nodes, predecessor[nodes])
        depth = _depths(predecessor)
        while depth.any():
            odd = np.flatnonzero(depth % 2)
            even = np.flatnonzero((depth % 2 == 0) & (depth > 0))
            indices = [odd, predecessor[odd], even, _among(odd, predecessor[even])]
            uploaded = upload(torch.from_numpy(np.concatenate(indices)), device)
            self._rounds.append(_Round(*uploaded.split(list(map(len, indices)))))
            predecessor = _among(odd, predecessor[predecessor[odd]])
            depth = depth[odd] // 2

    def wanted_states(self, summary: Summary) -> Tensor:
        """Return the wanted states, given the summary of every node. Each root starts from zero."""
        after = _states_after(_select(summary, self._nodes), self._rounds)
        zeros = after.new_zeros((1, *after.shape[1:]))
        return torch.cat([zeros, after]).index_select(0, self._wanted)


def _states_after(summary: Summary, rounds: list[_Round]) -> Tensor:
    if not rounds:  # only roots are left
        return summary.offset
    odd, before_odd, even, before_even = rounds[0]
    after_odd = _states_after(composed(_select(summary, before_odd), _select(summary, odd)), rounds[1:])
    after_even = applied(_select(summary, even), after_odd.index_select(0, before_even))
    return summary.offset.index_put((odd,), after_odd).index_put_((even,), after_even)


def _select(summary: Summary, nodes: Tensor) -> Summary:
    return Summary(summary.transition.index_select(0, nodes), summary.offset.index_select(0, nodes))


def _among(members: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return the index of each node among the sorted `members`. NO_RUN stays as it is."""
    return np.where(nodes == NO_RUN, NO_RUN, members.searchsorted(nodes))


def _depths(predecessor: np.ndarray) -> np.ndarray:
    """Return each node's number of ancestors, by jumps that double in length."""
    depth = (predecessor != NO_RUN).astype(int)
    ancestor = predecessor.copy()
    while (ancestor != NO_RUN).any():
        climbing = np.flatnonzero(ancestor != NO_RUN)
        depth[climbing] += depth[ancestor[climbing]]
        ancestor[climbing] = ancestor[ancestor[climbing]]
    return depth
