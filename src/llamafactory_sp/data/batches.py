"""Loading this rank's shards, one micro-batch after another."""

import atexit
import multiprocessing
import os
import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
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
            worker_init_fn=partial(_ignore_stop_signals, _exit_flag()) if worker_settings["num_workers"] else None,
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


@cache
def _exit_flag() -> Any:
    """Raised as this rank exits, when multiprocessing sends its workers SIGTERM and waits for them."""
    flag = multiprocessing.RawValue("b", False)
    atexit.register(setattr, flag, "value", True)
    return flag


def _ignore_stop_signals(is_exiting: Any, worker: int) -> None:
    """Launchers signal a rank's workers too, and the rank needs them to finish its step and save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: is_exiting.value and os._exit(0))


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
