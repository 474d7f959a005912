"""From the training datasets to a stream, and the samples that `val_size` takes out of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import xxhash

from llamafactory_sp.config.limits import MAX_TOKENS
from llamafactory_sp.config.options import DataOptions, VisionOptions
from llamafactory_sp.data.reading.parts import parts_of, rows_of
from llamafactory_sp.data.reading.report import Report
from llamafactory_sp.data.reading.sources import Source
from llamafactory_sp.data.samples.sample import Samples
from llamafactory_sp.data.stream.buffers import Buffers
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, refuse

FINGERPRINT_PREFIX = "stream "


class Opened(NamedTuple):
    stream: Stream
    held_out: Samples | None
    report: Report
    """The report of the held-out rows. Only the first rank has it."""


def open_stream(
    find_sources: Callable[[], Sequence[Source]],
    tokenisation: Tokenisation,
    data: DataOptions,
    vision: VisionOptions,
    world: World,
    *,
    seed: int,
    shuffles: bool,
) -> Opened:
    """Open the training datasets as one stream. All ranks call this together, and only the first looks for the data."""
    buffers = None
    fingerprint = ""
    held_out = None
    report = Report()
    with world.together():
        if world.rank == 0:
            if tokenisation.stage.packs(data) and data.cutoff_len > MAX_TOKENS:
                raise UserError(
                    f"A stream fills its packs to cutoff_len={data.cutoff_len}, which is more than the limit of "
                    f"{MAX_TOKENS:,} tokens. Lower it, or set packing: false."
                )
            sources = find_sources()
            _check_sources(sources, data)
            buffers = Buffers(sources, tokenisation, data, vision, seed=seed, shuffles=shuffles)
            fingerprint = stream_fingerprint(sources, data, seed=seed, shuffles=shuffles)
            if data.val_size:
                held_out, report = buffers.held_out()
    stream = Stream(buffers, world.broadcast(fingerprint), world)
    return Opened(stream, world.broadcast(held_out), report)


def _check_sources(sources: Sequence[Source], data: DataOptions) -> None:
    refuse(
        f"The dataset {source.entry.name} has num_samples, which draws from all of its rows, and a stream has "
        "not counted them. Remove it, or use max_samples or interleave_probs."
        for source in sources
        if source.entry.num_samples
    )
    if len(sources) > 1:  # the stream may take days to reach the last
        empty = [source for source in sources if next(rows_of(source, data), None) is None]
        refuse(f"The dataset {source.entry.name} is empty." for source in empty)


def stream_fingerprint(sources: Sequence[Source], data: DataOptions, *, seed: int, shuffles: bool) -> str:
    """Return a digest of the files' names and of the options that decide which rows come in which order.

    Checkpoints store it, so it must never change. The cursors' marks stand for the files' content.
    """
    names = [[part.name for part in parts_of(source)] for source in sources]
    settings = (int(data.val_size), data.max_samples, seed if shuffles else False)
    return FINGERPRINT_PREFIX + xxhash.xxh3_128_hexdigest(repr((names, settings)).encode())
