"""Turns the summaries of a rank's runs into the states that its runs start from.

A run's first state depends on the summaries of all runs on its path. Gathering all summaries on every rank would take
P times their size, which for 64 ranks is gigabytes. So the work is divided by *rows*, where a row is one head of one
tree, and an ordinary sample is a tree too:

1. An all-to-all brings the summaries of all runs of a row to one rank.
2. That rank chains them, which gives the state before each run.
3. A second all-to-all returns each state to the rank that holds its run.

Only these small tensors are divided by head, and a rank may get no row. The rows of a whole tree stay on its rank.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llamafactory_sp.attention.recurrent.affine import Summary
from llamafactory_sp.attention.recurrent.forest_scan import ForestScan
from llamafactory_sp.attention.recurrent.run_forest import NO_RUN, RunForest
from llamafactory_sp.devices.upload import upload

Exchange = Callable[[Tensor, list[int], list[int]], Tensor]
"""A differentiable all-to-all over the group. The two lists count the rows for each rank, and those from each."""


class _Route(NamedTuple):
    """How some runs' heads travel between the ranks that hold the runs and those that chain the rows."""

    order: np.ndarray
    """The heads of our own runs, flattened from [runs, H], in the order of the all-to-all."""
    by_chainer: list[int]
    """How many of those each rank chains."""
    runs: np.ndarray
    heads: np.ndarray
    """With `runs`, all that lies in our own rows, in the order of the all-to-all."""
    by_holder: list[int]
    """How many of those each rank holds."""


class Handover:
    """The routes of one rank's summaries and states, for layers of `num_heads` heads."""

    def __init__(
        self,
        forest: RunForest,
        summarised: np.ndarray,
        continuing: np.ndarray,
        *,
        rank: int,
        size: int,
        num_heads: int,
        device: torch.device,
    ) -> None:
        """The two arrays list our runs that give a summary, and those that get a state. Split runs are in both."""
        chainers = _chainers(forest, rank, size, num_heads)
        self._summaries = _route(forest, summarised, chainers, rank, size)
        self._states = _route(forest, continuing, chainers, rank, size)
        self._sending_order = upload(torch.from_numpy(self._summaries.order), device)
        self._restoring_order = upload(torch.from_numpy(self._states.order.argsort()), device)

        # Each summary that arrives is a node of the scan. The table's extra line answers for NO_RUN, which is -1.
        node = np.full((len(forest.length) + 1, num_heads), NO_RUN)
        node[self._summaries.runs, self._summaries.heads] = np.arange(len(self._summaries.runs))
        self._scan = ForestScan(
            predecessor=node[forest.predecessor[self._summaries.runs], self._summaries.heads],
            wanted=node[forest.predecessor[self._states.runs], self._states.heads],
            device=device,
        )

    def states_before(self, summary: Summary, exchange: Exchange) -> Tensor:
        """Return the first states [continuing runs, H, K, V], given the summaries of the summarised runs."""
        num_heads = summary.offset.shape[1]
        outgoing = _pack(summary).index_select(0, self._sending_order)
        arrived = exchange(outgoing, self._summaries.by_chainer, self._summaries.by_holder)
        states = self._scan.wanted_states(_unpack(arrived, like=summary))
        states = exchange(states, self._states.by_holder, self._states.by_chainer)
        return states.index_select(0, self._restoring_order).unflatten(0, (-1, num_heads))


def _chainers(forest: RunForest, rank: int, size: int, num_heads: int) -> np.ndarray:
    """Return the rank that chains each row [trees, H]. All get about equally many summaries of the split trees."""
    chainers = np.full((forest.tree[-1] + 1, num_heads), rank)
    runs_by_tree = np.bincount(forest.tree[forest.is_split])
    runs_by_row = runs_by_tree.repeat(num_heads)
    runs_before_row = runs_by_row.cumsum() - runs_by_row
    chainers[: len(runs_by_tree)] = (runs_before_row * size // runs_by_row.sum()).reshape(-1, num_heads)
    return chainers


def _route(forest: RunForest, own_runs: np.ndarray, chainers: np.ndarray, rank: int, size: int) -> _Route:
    """Return the route for our `own_runs` and the other ranks' split runs. Between two ranks they go by number."""
    own_chainers = chainers[forest.tree[own_runs]].ravel()
    order = np.lexsort((own_runs.repeat(chainers.shape[1]), own_chainers))

    all_runs = np.union1d(own_runs, np.flatnonzero(forest.is_split))
    all_runs = all_runs[forest.holder[all_runs].argsort(kind="stable")]
    indices, heads = np.nonzero((chainers == rank)[forest.tree[all_runs]])
    runs = all_runs[indices]
    return _Route(
        order=order,
        by_chainer=np.bincount(own_chainers, minlength=size).tolist(),
        runs=runs,
        heads=heads,
        by_holder=np.bincount(forest.holder[runs], minlength=size).tolist(),
    )


def _pack(summary: Summary) -> Tensor:
    """Lay each head's transition and offset side by side, so that one transfer carries both: [runs x H, packed]."""
    return torch.cat([summary.transition.flatten(2), summary.offset.flatten(2)], 2).flatten(0, 1)


def _unpack(packed: Tensor, like: Summary) -> Summary:
    transition_shape = like.transition.shape[2:]
    offset_shape = like.offset.shape[2:]
    transition, offset = packed.split([transition_shape.numel(), offset_shape.numel()], 1)
    return Summary(transition.unflatten(1, transition_shape), offset.unflatten(1, offset_shape))
