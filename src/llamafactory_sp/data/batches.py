"""Loading this rank's shards, one micro-batch after another."""

import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from llamafactory_sp.data.packing import Packs
from llamafactory_sp.data.sampler import StepSampler
from llamafactory_sp.data.shards import Shard, ShardBuilder
from llamafactory_sp.errors import UserError
from llamafactory_sp.sharding.world import Group


@dataclass(frozen=True)
class ShardDataset(Dataset[Shard]):
    """Indexed by the packs of a whole micro-batch."""

    packs: Packs
    split: str
    builder: ShardBuilder
    rank: int

    def __len__(self) -> int:
        return len(self.packs)

    def __getitem__(self, packs: list[int]) -> Shard:
        members = self.packs.members(packs)
        try:
            shard = self.builder.build([self.packs.samples[member] for member in members], self.rank)
        except UserError as error:
            return {"problem": str(error)}  # raised later, on every rank at once
        return shard | {"split": self.split, "members": np.array(members, np.int64)}


class ShardLoader:
    """Every rank of a group draws the same micro-batches, so accelerate must not deal them out again."""

    def __init__(
        self, dataset: ShardDataset, sampler: StepSampler, group: Group, worker_settings: Mapping[str, Any]
    ) -> None:
        self.dataset = dataset
        self._order = _EpochOrder(sampler, group.index)
        # With a generator of its own, the loader leaves the random state that dropout uses alone.
        self._loader = DataLoader(
            dataset,
            None,
            sampler=self._order,
            collate_fn=dict,
            generator=torch.Generator(),
            worker_init_fn=_ignore_stop_signals,
            **worker_settings,
        )

    def __len__(self) -> int:
        return self._order.sampler.steps_per_epoch * self._order.sampler.accumulation

    def __iter__(self) -> Iterator[Shard]:
        return iter(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._order.epoch = epoch

    def skip_once(self, micro_batches: int) -> None:
        self._order.skipped = micro_batches


def _ignore_stop_signals(worker: int) -> None:
    """Launchers signal a rank's workers too, and the rank needs them to finish its step and save."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


@dataclass
class _EpochOrder:
    sampler: StepSampler
    group: int
    epoch: int = 0
    skipped: int = 0

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, because a DataLoader with workers makes one iterator that it never starts.
        skipped, self.skipped = self.skipped, 0
        yield from islice(self.sampler.micro_batches(self.epoch, self.group), skipped, None)
