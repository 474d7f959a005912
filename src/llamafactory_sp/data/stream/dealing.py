"""Streamed training data. The first rank reads it for the whole job, and scatters each optimizer step to the groups.

A *group* is the ranks that split the same samples between them. The data is read a *buffer* at a time: some rows that
are tokenised, shuffled and packed together (see buffers.py). A *pack* is samples that go into a micro-batch together,
and a *step* is the packs of one optimizer step (see steps.py). To *deal* a step is to send each group its *share*.

The DataLoader prefetches, so steps are dealt before they are trained on. `micro_batches` deals them into a queue, and
`begin_step` takes them out. So `progress`, which a checkpoint saves, follows the training and not the prefetching.
"""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from llamafactory_sp.data.batching.loader import MicroBatch
from llamafactory_sp.data.batching.sampler import StepSampler
from llamafactory_sp.data.reading.report import Report
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.data.stream.ahead import read_ahead
from llamafactory_sp.data.stream.buffers import Buffer, Buffers
from llamafactory_sp.data.stream.position import Progress
from llamafactory_sp.data.stream.steps import Skipped, Start, Step, counted_buffers, steps_by_buffer
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.sharding.blocks import consecutive

logger = logging.getLogger(__name__)

_SECONDS_WORTH_A_WARNING = 10


class _Share(NamedTuple):
    """One group's part of a step. Its samples are numbered through the whole step."""

    micro_batches: list[MicroBatch]
    origins: dict[int, tuple[str, int]]
    """The dataset and the row of each sample, by its number."""
    progress: Progress
    reports: Sequence[Report] = ()
    """Each dataset's counts of the rows read so far. Only the first rank has them."""
    skipped: Sequence[Skipped] = ()
    """The rows that have newly been skipped. Only the first rank has them."""


class Stream:
    """One rank's end of the stream. Inside `reading`, draw from `micro_batches` and call `begin_step` once a step."""

    def __init__(self, buffers: Buffers | None, fingerprint: str, world: World) -> None:
        """Only the first rank has `buffers`, and only it learns of reports and skipped rows."""
        self._buffers = buffers
        self._world = world
        self.fingerprint = fingerprint
        """A digest of the file names and options that decide the rows' order, and so what `progress` means."""
        self.progress: Progress | None = None
        """Where the stream stands once the current step has been trained on."""
        self.reports: list[tuple[str, Report]] = []
        """Each dataset's name, with its counts of the rows read so far."""
        self._skipped: list[Skipped] = []
        self._steps: Iterator[Step] = iter(())
        self._dealt: deque[_Share] = deque()  # the steps that have been dealt, but have not begun
        self._origins: dict[int, tuple[str, int]] = {}
        self._has_warned = False

    def preview(self) -> Buffer:
        """Return the first buffer that holds samples. All ranks call this together."""
        buffer = None
        with self._world.together():
            if self._buffers:
                buffer, reports = next(
                    (candidate, reports_after)
                    for candidate, _, reports_after in counted_buffers(self._buffers, None)
                    if candidate.packs
                )
                self.reports = list(zip(self._buffers.names, reports, strict=True))
        return self._world.broadcast(buffer)

    @contextmanager
    def reading(self, start: Start, sampler: StepSampler) -> Iterator[None]:
        """Start reading, and enter the block once the first step is at hand. All ranks enter this together."""
        self.progress = start.progress
        self._sampler = sampler
        with ExitStack() as stack:
            if self._buffers:
                logger.info("Reading the stream %s.", "up to the checkpoint" if start.progress else "from its start")
                steps = steps_by_buffer(self._buffers, start, sampler.packs_per_step)
                self._steps = chain.from_iterable(stack.enter_context(read_ahead(steps)))
            first = self._deal()
            if isinstance(first, UserError):
                raise first
            # `_deal` has queued it. Record its reports now, so that they are known before the first step begins.
            self._dealt[0] = self._noted(first)
            yield

    def first_sample(self) -> Sample | None:
        """Return the first sample of this group's next step, if the stream is being read."""
        return self._dealt[0].micro_batches[0].samples[0] if self._dealt else None

    def next_step_tokens(self) -> int:
        """Count the next step's tokens in all groups. All ranks call this together, while the stream is being read."""
        own = sum(len(sample.input_ids) for batch in self._dealt[0].micro_batches for sample in batch.samples)
        # Every rank of a group counts the same samples, so divide the sum by the size of a group.
        return int(self._world.sum(own)[0]) * self._sampler.groups // self._world.size

    def micro_batches(self) -> Iterator[MicroBatch | UserError]:
        """Yield this group's micro-batches, without end. All ranks must draw equally many, since this scatters.

        If reading fails, the error is yielded in place of every further micro-batch. The training loop raises it on
        getting there, so the steps that were prefetched before it are still trained on.
        """
        share: _Share | UserError = self._dealt[0]
        while isinstance(share, _Share):
            yield from share.micro_batches
            asked = time.monotonic()
            share = self._deal()
            self._warn_of_waiting(time.monotonic() - asked)
        while True:
            yield share  # by now a UserError

    def begin_step(self) -> None:
        """Make the oldest dealt step the current one, to which `progress`, `reports` and `origin` refer."""
        share = self._noted(self._dealt.popleft())
        self.progress = share.progress
        self._origins = share.origins

    def origin(self, member: int) -> tuple[str, int]:
        """Return the dataset and the row of a sample of the current step. `member` is from `Shard.members`."""
        return self._origins[member]

    def take_skipped(self) -> list[Skipped]:
        """Return the rows that have been skipped since the last call."""
        taken = self._skipped
        self._skipped = []
        return taken

    def _deal(self) -> _Share | UserError:
        """Scatter the next step, and queue and return this group's share. If reading failed, return the error."""
        world = self._world
        step = None
        shares: list[_Share | UserError] = []
        if self._buffers:
            try:
                step = next(self._steps)
                by_group = _shares(step, self._sampler)
                shares = [by_group[rank * len(by_group) // world.size] for rank in range(world.size)]
            except UserError as error:
                shares = [error] * world.size
        share = world.scatter(shares)
        if isinstance(share, _Share):
            if step:  # only on the first rank
                share = share._replace(reports=step.reports, skipped=step.skipped)
            self._dealt.append(share)
        return share

    def _noted(self, share: _Share) -> _Share:
        """Record a share's reports and skipped rows. Return it without those rows, so that none is recorded twice."""
        if self._buffers:
            self.reports = list(zip(self._buffers.names, share.reports, strict=True))
            self._skipped += share.skipped
        return share._replace(skipped=())

    def _warn_of_waiting(self, seconds: float) -> None:
        if seconds > _SECONDS_WORTH_A_WARNING and not self._has_warned:
            self._has_warned = True
            logger.warning("Training waited %.0f s for the stream. Raise preprocessing_num_workers.", seconds)


def _shares(step: Step, sampler: StepSampler) -> list[_Share]:
    """Divide a step's packs among the groups, as the sampler does with those of a dataset that is not streamed."""
    lengths = np.array([sum(len(streamed.sample.input_ids) for streamed in pack) for pack in step.packs])
    # The step stands in for a dataset whose only step is step 0. It is shuffled already, so the sampler gets no seed.
    step_sampler = replace(sampler, lengths=lengths, seed=None)
    members_of_pack = consecutive(map(len, step.packs))  # for each pack, a range of indices into `streamed`
    streamed = list(chain.from_iterable(step.packs))
    shares = []
    for group in range(sampler.groups):
        micro_batches = []
        origins = {}
        for packs in step_sampler.micro_batches(0, group):
            members = [member for pack in packs for member in members_of_pack[pack]]
            micro_batches.append(MicroBatch([streamed[member].sample for member in members], members))
            origins.update({member: streamed[member].origin for member in members})
        shares.append(_Share(micro_batches, origins, step.progress))
    return shares
