"""Loading this rank's shards, one micro-batch after another."""

import atexit
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_byte
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice, repeat
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset
from transformers import TrainingArguments

from llamafactory_sp.data.batching.dealer import Assignment, Dealer
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler
from llamafactory_sp.data.batching.shards import Shard, ShardBuilder
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.distributed.workers import end_with_parent
from llamafactory_sp.errors import UserError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

Loaded = Shard | UserError | None
"""A shard, the error that stopped it, or None for a micro-batch that a balanced step can do without."""


class Place(NamedTuple):
    """An optimizer step, counted within its epoch."""

    epoch: int
    step: int


_BEGINNING = Place(0, 0)


class MicroBatch(NamedTuple):
    """A group's assignment, with the samples if they come from a stream."""

    assignment: Assignment
    samples: Sequence[Sample] = ()


Request = MicroBatch | UserError | None


@dataclass(frozen=True)
class ShardDataset(Dataset[Loaded]):
    """It is indexed by a whole micro-batch."""

    packs: Packs | None
    split: str
    builder: ShardBuilder
    rank: int
    """This rank in the job."""

    def __getitem__(self, batch: Request) -> Loaded:
        """Return the shard, or the error that stopped it. That is raised later, on every rank at once."""
        if not isinstance(batch, MicroBatch):
            return batch
        ranks, members, placements = batch.assignment
        samples = batch.samples if self.packs is None else [self.packs.samples[member] for member in members]
        try:
            shard = self.builder.build(samples, ranks.index(self.rank), placements)
        except UserError as error:
            return error
        return replace(shard, split=self.split, members=members, ranks=ranks)


def requests_of(packs: Packs, sampler: StepSampler, dealer: Dealer, rank: int, start: Place) -> Iterator[Request]:
    """Yield a rank's micro-batches to the end of an epoch, `sampler.accumulation` for each step."""
    for step in islice(sampler.steps(start.epoch), start.step, None):
        needed = (MicroBatch(assignment) for (assignment,) in dealer.deal(packs, sampler.lots(step), rank))
        yield from islice(chain(needed, repeat(None)), sampler.accumulation)


class ShardLoader(DataLoader[Loaded]):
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

    def __iter__(self) -> Iterator[Loaded]:  # type: ignore[override]
        # Workers inherit the mask, which shields them until they have their own handlers.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def read_epoch(self, start: Place) -> Iterator[Loaded]:
        """Return the micro-batches from a step to the end of its epoch."""
        self.order.start = start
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
    """A rank's micro-batches, from any step on."""

    requests_from: Callable[[Place], Iterator[Request]]
    length: int
    start: Place = _BEGINNING

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Request]:
        # A generator, because a DataLoader with workers makes one iterator that it never starts.
        yield from self.requests_from(self.start)
