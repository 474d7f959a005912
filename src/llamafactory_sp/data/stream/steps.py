"""Cutting a stream's packs into optimizer steps, from its start or from where a checkpoint left it."""

import logging
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import NamedTuple

from llamafactory_sp.data.batching.fingerprint import ordered_fingerprint
from llamafactory_sp.data.reading.report import Report, Skip
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.data.stream.buffers import Buffer, Buffers
from llamafactory_sp.data.stream.position import Progress
from llamafactory_sp.errors import UserError

logger = logging.getLogger(__name__)

_ROWS_WITHOUT_A_SAMPLE = 100_000
"""A dataset that starts with this many is taken for a mistake, and not searched to its end."""
_CHANGED = (
    "The training data has changed: where the checkpoint left the stream, it now gives other samples. Restore the "
    "files and the data options. Or set ignore_data_skip: true, which starts that buffer again."
)


class Streamed(NamedTuple):
    sample: Sample
    origin: tuple[str, int]


class Skipped(NamedTuple):
    buffer: int
    dataset: str
    skip: Skip


class Step(NamedTuple):
    packs: list[list[Streamed]]
    progress: Progress
    reports: list[Report]
    """The report of each dataset, through the buffer of its last pack."""
    skipped: list[Skipped]
    """The skipped rows of the buffers that this step is the first to reach."""


class Start(NamedTuple):
    progress: Progress | None = None
    accepts_changes: bool = False


def steps_by_buffer(buffers: Buffers, start: Start, packs_per_step: int) -> Iterator[list[Step]]:
    """Yield the steps that each buffer completes, without end. A step may span buffers and passes, so none is short."""
    start = _in_present_files(buffers, start)
    packs: list[list[Streamed]] = []
    skipped: list[Skipped] = []
    for buffer, before, totals in counted_buffers(buffers, start.progress):
        for name, report in zip(buffers.names, buffer.reports, strict=True):
            skipped += [Skipped(buffer.place.buffer, name, skip) for skip in report.skipped]
        own = list(_streamed(buffer))
        digest = _digest(own)
        steps = []
        for index in range(_already_trained(buffer, digest, start), len(own)):
            packs.append(own[index])
            if len(packs) == packs_per_step:
                steps.append(Step(packs, Progress(buffer.place, index + 1, digest, before), totals, skipped))
                packs = []
                skipped = []
        if steps:
            yield steps


def counted_buffers(buffers: Buffers, progress: Progress | None) -> Iterator[tuple[Buffer, list[Report], list[Report]]]:
    """Yield each buffer with the datasets' reports before it and after it.

    A stream that gives no samples is refused.
    """
    totals = progress.reports if progress else [Report() for _ in buffers.names]
    last_pass_with_samples = progress.place.passes if progress else 0
    for buffer in buffers.read(progress.place if progress else None):
        before = totals
        totals = deepcopy(totals)
        for name, total, own, cursor in zip(buffers.names, totals, buffer.reports, buffer.end.cursors, strict=True):
            total.add(own)
            total.refuse_fatal(name)
            if cursor.laps or total.rows >= _ROWS_WITHOUT_A_SAMPLE:
                total.check(name)
            total.shorten()
        if buffer.packs:
            last_pass_with_samples = buffer.place.passes
        elif buffer.place.passes > last_pass_with_samples + 1:
            raise UserError("Every row of the stream is now skipped. Check the data options with `inspect`.")
        yield buffer, before, totals


def _in_present_files(buffers: Buffers, start: Start) -> Start:
    """Return the start, with any file that has taken the name of the checkpoint's at its beginning."""
    if start.progress is None:
        return start
    progress = deepcopy(start.progress)
    for dataset in buffers.rewind_other_files(progress.place):
        finding = (
            f"The training data has changed: {buffers.names[dataset]} holds another file than the checkpoint read."
        )
        if not start.accepts_changes:
            raise UserError(f"{finding} Restore it. Or set ignore_data_skip: true, which reads it from its beginning.")
        logger.info("%s It is read from its beginning.", finding)
        if progress.place.cursors[dataset].furthest == 0:
            progress.reports[dataset] = Report()
    return start._replace(progress=progress)


def _already_trained(buffer: Buffer, digest: str, start: Start) -> int:
    """Return how many packs of this buffer the checkpoint has trained on."""
    if start.progress is None or start.progress.place.buffer != buffer.place.buffer:
        return 0
    if start.progress.digest == digest:
        return start.progress.packs
    if start.accepts_changes:
        return 0
    raise UserError(_CHANGED)


def digest_of(buffer: Buffer) -> str:
    return _digest(_streamed(buffer))


def _digest(packs: Iterable[list[Streamed]]) -> str:
    return ordered_fingerprint([streamed.sample for streamed in pack] for pack in packs)


def _streamed(buffer: Buffer) -> Iterator[list[Streamed]]:
    """Yield the samples of each of the buffer's packs, in the order of training."""
    packs = buffer.packs
    if not packs:
        return
    for pack in buffer.order.tolist():
        yield [Streamed(packs.samples[member], packs.origin(member)) for member in packs.members([pack])]
