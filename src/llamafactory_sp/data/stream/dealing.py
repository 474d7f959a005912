"""Streamed training data. The first rank reads it for the whole job, and deals each optimizer step to the groups.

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

from llamafactory_sp.data.batching.dealer import Assignment, Dealer
from llamafactory_sp.data.batching.loader import MicroBatch, Request
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler
from llamafactory_sp.data.reading.report import Report
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.data.stream.ahead import read_ahead
from llamafactory_sp.data.stream.buffers import Buffer, Buffers
from llamafactory_sp.data.stream.position import Progress
from llamafactory_sp.data.stream.steps import Skipped, Start, Step, counted_buffers, steps_by_buffer
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError

logger = logging.getLogger(__name__)

_SECONDS_WORTH_A_WARNING = 10


class _Share(NamedTuple):
    """One group's part of a micro-batch. Its samples are numbered through the whole step."""

    micro_batch: MicroBatch
    origins: dict[int, tuple[str, int]]
    """The dataset and the row of each sample, by its number."""


class _Dealt(NamedTuple):
    """What a rank gets of a step."""

    shares: list[_Share]
    """It has one for each micro-batch."""
    progress: Progress
    tokens: int
    """The tokens of the whole step."""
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
        self._steps: Iterator[list[_Dealt]] = iter(())
        self._dealt: deque[_Dealt] = deque()  # the steps that have been dealt, but have not begun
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
    def reading(self, start: Start, sampler: StepSampler, dealer: Dealer) -> Iterator[None]:
        """Start reading, and enter the block once the first step is at hand. All ranks enter this together."""
        self.progress = start.progress
        self._accumulation = sampler.accumulation
        with ExitStack() as stack:
            if self._buffers:
                logger.info("Reading the stream %s.", "up to the checkpoint" if start.progress else "from its start")
                steps = steps_by_buffer(self._buffers, start, sampler.packs_per_step)
                # The reader's process plans the steps too, where that holds up no rank.
                planned = ([_by_rank(step, sampler, dealer) for step in of_buffer] for of_buffer in steps)
                self._steps = chain.from_iterable(stack.enter_context(read_ahead(planned)))
            first = self._deal()
            if isinstance(first, UserError):
                raise first
            # `_deal` has queued it. Record its reports now, so that they are known before the first step begins.
            self._dealt[0] = self._noted(first)
            yield

    def first_sample(self) -> Sample | None:
        """Return the first sample of this group's next step, if the stream is being read."""
        shares = self._dealt[0].shares if self._dealt else []
        return next((sample for share in shares for sample in share.micro_batch.samples), None)

    def first_micro_batch(self) -> MicroBatch | None:
        """Return the first micro-batch of this group's next step, if the stream is being read."""
        return self._dealt[0].shares[0].micro_batch if self._dealt else None

    def next_step_tokens(self) -> int:
        """Return the next step's tokens in all groups, while the stream is being read."""
        return self._dealt[0].tokens

    def micro_batches(self) -> Iterator[Request]:
        """Yield this group's micro-batches, without end. All ranks must draw equally many, since this scatters.

        If reading fails, the error is yielded in place of every further micro-batch. The training loop raises it on
        getting there, so the steps that were prefetched before it are still trained on.
        """
        dealt: _Dealt | UserError = self._dealt[0]
        while isinstance(dealt, _Dealt):
            yield from (share.micro_batch for share in dealt.shares)
            yield from [None] * (self._accumulation - len(dealt.shares))
            asked = time.monotonic()
            dealt = self._deal()
            self._warn_of_waiting(time.monotonic() - asked)
        while True:
            yield dealt  # by now a UserError

    def begin_step(self) -> None:
        """Make the oldest dealt step the current one, to which `progress`, `reports` and `origin` refer."""
        dealt = self._noted(self._dealt.popleft())
        self.progress = dealt.progress
        self._origins = {member: origin for share in dealt.shares for member, origin in share.origins.items()}

    def origin(self, member: int) -> tuple[str, int]:
        """Return the dataset and the row of a sample of the current step. `member` is from `Shard.members`."""
        return self._origins[member]

    def take_skipped(self) -> list[Skipped]:
        """Return the rows that have been skipped since the last call."""
        taken = self._skipped
        self._skipped = []
        return taken

    def _deal(self) -> _Dealt | UserError:
        """Send the next step round, and queue and return this rank's part. If reading failed, return the error."""
        world = self._world
        by_rank: list[_Dealt | UserError] = []
        if self._buffers:
            try:
                by_rank += next(self._steps)
            except UserError as error:
                by_rank = [error] * world.size
        dealt = world.scatter(by_rank)
        if isinstance(dealt, UserError):
            return dealt
        # Only a group's first rank has got its samples. If every rank had, the job's first would send them many times.
        shares = [world.spread(share, share.micro_batch.assignment.ranks) for share in dealt.shares]
        self._dealt.append(dealt._replace(shares=shares))
        return self._dealt[-1]

    def _noted(self, dealt: _Dealt) -> _Dealt:
        """Record a step's reports and skipped rows. Return it without those rows, so that none is recorded twice."""
        if self._buffers:
            self.reports = list(zip(self._buffers.names, dealt.reports, strict=True))
            self._skipped += dealt.skipped
        return dealt._replace(skipped=())

    def _warn_of_waiting(self, seconds: float) -> None:
        if seconds > _SECONDS_WORTH_A_WARNING and not self._has_warned:
            self._has_warned = True
            logger.warning("Training waited %.0f s for the stream. Raise preprocessing_num_workers.", seconds)


class _StepSamples:
    """The samples of one step, as `Packs` takes them."""

    def __init__(self, step: Step) -> None:
        self._streamed = list(chain.from_iterable(step.packs))
        self.lengths = np.array([len(streamed.sample.input_ids) for streamed in self._streamed])

    def __getitem__(self, index: int) -> Sample:
        return self._streamed[index].sample

    def origin(self, index: int) -> tuple[str, int]:
        return self._streamed[index].origin


def _by_rank(step: Step, sampler: StepSampler, dealer: Dealer) -> list[_Dealt]:
    """Deal a step as if it were a dataset of its own. Of each group, only the first rank gets the samples."""
    samples = _StepSamples(step)
    pack_of_sample = np.arange(len(step.packs)).repeat([len(pack) for pack in step.packs])
    packs = Packs(samples, pack_of_sample, samples.lengths)
    lots = replace(sampler, lengths=packs.lengths).lots(np.arange(len(packs)))

    tokens = int(samples.lengths.sum())
    by_rank = [_Dealt([], step.progress, tokens) for _ in range(sampler.groups * dealer.group_size)]
    for assignment in chain.from_iterable(dealer.deal(packs, lots)):
        first_rank, *other_ranks = assignment.ranks
        micro_batch = MicroBatch(assignment, [samples[member] for member in assignment.members])
        origins = {member: samples.origin(member) for member in assignment.members}
        by_rank[first_rank].shares.append(_Share(micro_batch, origins))
        for rank in other_ranks:
            by_rank[rank].shares.append(_Share(MicroBatch(Assignment(assignment.ranks, ())), {}))
    by_rank[0] = by_rank[0]._replace(reports=step.reports, skipped=step.skipped)
    return by_rank
