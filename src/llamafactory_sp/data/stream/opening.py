"""From the training datasets to a stream, and the samples that `val_size` takes out of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import xxhash

from llamafactory_sp.config.limits import MAX_TOKENS
from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batching.sampler import order_seed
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
    """Of the held-out rows, on the first rank."""


def open_stream(
    find_sources: Callable[[], Sequence[Source]], tokenisation: Tokenisation, options: Options, world: World
) -> Opened:
    """All ranks call this together, and only the first looks for the data."""
    data, buffers, fingerprint, held_out, report = options.data, None, "", None, Report()
    with world.together():
        if world.rank == 0:
            if tokenisation.stage.packs(data) and data.cutoff_len > MAX_TOKENS:
                raise UserError(
                    f"A stream fills its packs to cutoff_len={data.cutoff_len}, which is more than the limit of "
                    f"{MAX_TOKENS:,} tokens. Lower it, or set packing: false."
                )
            sources = find_sources()
            refuse(
                f"The dataset {source.entry.name} has num_samples, which draws from all of its rows, and a stream has "
                "not counted them. Remove it, or use max_samples or interleave_probs."
                for source in sources
                if source.entry.num_samples
            )
            if len(sources) > 1:  # the stream may take days to reach the last
                empty = [source for source in sources if next(rows_of(source, data), None) is None]
                refuse(f"The dataset {source.entry.name} is empty." for source in empty)
            buffers, fingerprint = Buffers(sources, tokenisation, options), stream_fingerprint(sources, options)
            if data.val_size:
                held_out, report = buffers.held_out()
    return Opened(Stream(buffers, world.broadcast(fingerprint), world), world.broadcast(held_out), report)


def stream_fingerprint(sources: Sequence[Source], options: Options) -> str:
    """Checkpoints store it, so it must never change. The cursors' marks stand for the files' content."""
    names = [[part.name for part in parts_of(source)] for source in sources]
    rows = int(options.data.val_size), options.data.max_samples, options.shuffles and order_seed(options.trainer)
    return FINGERPRINT_PREFIX + xxhash.xxh3_128_hexdigest(repr((names, rows)).encode())
