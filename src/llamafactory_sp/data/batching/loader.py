"""Loading this rank's shards, one micro-batch after another."""

import atexit
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_byte
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset
from transformers import TrainingArguments

from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.shards import Shard, ShardBuilder
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.distributed.workers import end_with_parent
from llamafactory_sp.errors import UserError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class MicroBatch(NamedTuple):
    samples: Sequence[Sample]
    members: Sequence[int]


@dataclass(frozen=True)
class ShardDataset(Dataset[Shard | UserError]):
    """Indexed by a whole micro-batch: the numbers of its packs or, from a stream, its samples."""

    packs: Packs | None
    split: str
    builder: ShardBuilder
    rank: int

    def __getitem__(self, batch: list[int] | MicroBatch | UserError) -> Shard | UserError:
        """Return the shard, or the error that stopped it. That is raised later, on every rank at once."""
        if isinstance(batch, UserError):
            return batch
        if isinstance(batch, list):
            assert self.packs is not None
            members = self.packs.members(batch)
            batch = MicroBatch([self.packs.samples[member] for member in members], members)
        try:
            shard = self.builder.build(batch.samples, self.rank)
        except UserError as error:
            return error
        return replace(shard, split=self.split, members=batch.members)


class ShardLoader(DataLoader[Shard | UserError]):
    """Every rank of a group draws the same micro-batches, so accelerate must never prepare this loader."""

    def __init__(self, dataset: ShardDataset, order: "Order", args: TrainingArguments) -> None:
        self.order = order
        workers = args.dataloader_num_workers
        super().__init__(
            dataset,
            batch_size=None,
            sampler=self.order,
            generator=torch.Generator(),  # which leaves the random state that dropout uses alone
            num_workers=workers,
            worker_init_fn=partial(_start_worker, _exit_flag()) if workers else None,
            persistent_workers=args.dataloader_persistent_workers and workers > 0,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            pin_memory=args.dataloader_pin_memory,
        )

    def __iter__(self) -> Iterator[Shard | UserError]:  # type: ignore[override]
        # Workers inherit the mask, which shields them until they have their own handlers.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def read_epoch(self, epoch: int, skipped: int = 0) -> Iterator[Shard | UserError]:
        """Return an epoch's micro-batches, without the first `skipped` of them."""
        self.order.epoch = epoch
        self.order.skipped = skipped
        return iter(self)


@cache
def _exit_flag() -> c_byte:
    """Return a flag that is set as this rank exits. multiprocessing then sends its workers SIGTERM, and waits."""
    flag = multiprocessing.RawValue(c_byte, False)
    atexit.register(setattr, flag, "value", True)
    return flag


def _start_worker(is_exiting: c_byte, worker: int) -> None:
    end_with_parent()

    def leave_if_rank_is_exiting(number: int, frame: object) -> None:
        if is_exiting.value:
            os._exit(0)

    # Launchers signal a rank's workers too, and the rank needs them to finish its step and save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, leave_if_rank_is_exiting)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


@dataclass
class Order:
    """A group's micro-batches, for any epoch."""

    of_epoch: Callable[[int], Iterator[list[int] | MicroBatch | UserError]]
    length: int
    epoch: int = 0
    skipped: int = 0
    """The number of micro-batches to leave out at the start."""

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[list[int] | MicroBatch | UserError]:
        # A generator, because a DataLoader with workers makes one iterator that it never starts.
        yield from islice(self.of_epoch(self.epoch), self.skipped, None)
