"""Sorts a rank's runs by what they have to do with states, so that each kind takes a few calls however many it has."""

from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from llamafactory_sp.attention.recurrent.arrangement import Arrangement
from llamafactory_sp.attention.recurrent.run_forest import NO_RUN, RunForest
from llamafactory_sp.attention.recurrent.runs import TILE_TOKENS, Runs


class Role(IntEnum):
    """What a run does with states. A shard without forks lies in this order already."""

    INNER = 0
    """It takes a state and leaves one. All split runs count as such, so that every rank is in every exchange."""
    FIRST = 1
    """It starts from zero, and leaves a state."""
    LAST = 2
    """It takes a state."""
    LONE = 3
    """It is a whole sample without forks."""


class Batch(NamedTuple):
    """Runs of one role and of similar lengths."""

    role: Role
    runs: np.ndarray


def roles_of(forest: RunForest) -> np.ndarray:
    """Return the role of each run."""
    has_predecessor = forest.predecessor != NO_RUN
    has_successor = np.isin(np.arange(len(forest.length)), forest.predecessor)
    is_inner = forest.is_split | (has_predecessor & has_successor)
    return np.select([is_inner, has_successor, has_predecessor], [Role.INNER, Role.FIRST, Role.LAST], Role.LONE)


class SortedRuns:
    """One rank's runs, by role and then by batch. Unless it says otherwise, a run's number counts along the shard."""

    def __init__(self, forest: RunForest, rank: int, device: torch.device) -> None:
        self._own = np.flatnonzero(forest.holder == rank)
        self._lengths = forest.length[self._own]
        self._device = device
        self.in_shard_order = Runs(self._lengths.tolist(), device)

        # The two chunks of a sample without forks are a batch that needs no copy. Other runs share a batch if their
        # lengths round up to the same power of two, so that padding at most doubles them, or fills one tile.
        powers = np.ceil(np.log2(np.maximum(self._lengths, TILE_TOKENS))).astype(int)
        batch_keys = np.where(forest.is_forked[self._own], len(forest.tree) + powers, forest.tree[self._own])
        roles = roles_of(forest)[self._own]

        self._numbers: dict[Role, np.ndarray] = {}
        self.batches: list[Batch] = []
        """They hold all runs but the lone ones."""
        for role in map(Role, np.unique(roles)):
            numbers = np.flatnonzero(roles == role)
            numbers = numbers[batch_keys[numbers].argsort(kind="stable")]
            self._numbers[role] = numbers
            if role != Role.LONE:
                edges = np.flatnonzero(np.diff(batch_keys[numbers])) + 1
                self.batches += [Batch(role, runs) for runs in np.split(numbers, edges)]
        self.by_role = {role: Runs(self._lengths[numbers].tolist(), device) for role, numbers in self._numbers.items()}
        """The runs of each role that occurs."""

    def in_forest(self, *roles: Role) -> np.ndarray:
        """Return the forest's numbers for the runs of some roles, in their sorted order."""
        return self._own[np.concatenate(self._lines(*roles))]

    @cached_property
    def role_lines(self) -> Arrangement:
        """A line for each role."""
        return Arrangement(self._lengths, [], self._lines(*Role), self._device)

    @cached_property
    def all_batches(self) -> Arrangement:
        """The `batches`, and a line of the lone runs."""
        batches = [batch.runs for batch in self.batches]
        return Arrangement(self._lengths, batches, self._lines(Role.LONE), self._device)

    @cached_property
    def inner_batches(self) -> Arrangement:
        """The batches of the inner runs, for a tensor that holds only the line of those."""
        inner = self._numbers[Role.INNER]
        edges = np.cumsum([len(runs) for runs in self._inner_batches[:-1]], dtype=int)
        return Arrangement(self._lengths[inner], np.split(np.arange(len(inner)), edges), [], self._device)

    @cached_property
    def inner_batches_and_lines(self) -> Arrangement:
        """The same batches, and a line for each other role."""
        lines = self._lines(Role.FIRST, Role.LAST, Role.LONE)
        return Arrangement(self._lengths, self._inner_batches, lines, self._device)

    @cached_property
    def _inner_batches(self) -> list[np.ndarray]:
        """A product for each head has to transpose a batch, unless that is a single run. So pairs are taken apart."""
        batches = []
        for role, runs in self.batches:
            if role == Role.INNER:
                batches += np.split(runs, 2) if len(runs) == 2 else [runs]
        return batches

    def _lines(self, *roles: Role) -> list[np.ndarray]:
        return [self._numbers[role] for role in roles if role in self._numbers]
