"""Resuming a checkpoint before format version 3, whose data this release may read or encode in another way.

Such a checkpoint knows its samples only by a digest. So a different digest is accepted where rows that this release
treats differently can account for it, and is otherwise left to be refused as other data.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from pathlib import Path

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import order_seed
from llamafactory_sp.data.prepare import PreparedData, open_sources
from llamafactory_sp.data.reading.parts import rows_of
from llamafactory_sp.data.reading.row import Row
from llamafactory_sp.data.reading.sources import FileSource, Indexable, Source
from llamafactory_sp.data.stream.buffers import Buffers
from llamafactory_sp.data.stream.opening import stream_fingerprint
from llamafactory_sp.data.stream.position import Cursor, Progress
from llamafactory_sp.data.stream.steps import digest_of
from llamafactory_sp.training.checkpoints.formats.delicate_rows import DelicateRows
from llamafactory_sp.training.checkpoints.formats.packs import with_packing_of
from llamafactory_sp.training.checkpoints.record import STATE_FILE, Record, RunIdentity, read_record
from llamafactory_sp.training.setup.layout import Layout

logger = logging.getLogger(__name__)

_FINDING = "%s comes from an earlier release, which read or encoded some of these rows differently (see CHANGELOG.md)."
_CAVEAT = "That checkpoint cannot show whether the files were edited too."


def upgraded_record(
    checkpoint: Path,
    run: RunIdentity,
    data: PreparedData,
    options: Options,
    layout: Layout,
    in_memory: Mapping[str, Indexable],
) -> Record:
    """Return the checkpoint's record, as this release would have written it. All ranks call this together."""
    record = None
    with layout.world.together():
        if layout.world.rank == 0:
            record = read_record(checkpoint)
            is_alike = record.run.stage == run.stage and record.run.order == run.order
            # A tokenized_path gives the same tokens in every release.
            if record.version < 3 and is_alike and not options.data.tokenized_path:
                upgrade = _Upgrade(checkpoint, options, layout, in_memory)
                record = upgrade.of_stream(record, run) if record.stream else upgrade.of_packs(record, run, data)
    return layout.world.broadcast(record)


class _Upgrade:
    def __init__(self, checkpoint: Path, options: Options, layout: Layout, in_memory: Mapping[str, Indexable]) -> None:
        self._checkpoint = checkpoint
        self._options = options
        self._layout = layout
        self._in_memory = in_memory
        self._tokenisation = with_packing_of(checkpoint, layout)
        # Texts used to end with the template's token. That changes each of them, but not its length.
        self._has_other_end = not self._tokenisation.stage.takes_chats and options.data.template is not None

    def of_packs(self, record: Record, run: RunIdentity, data: PreparedData) -> Record:
        """Accept another digest if the delicate rows could have made an epoch grow or shrink as much as it has."""
        if record.run.data == run.data or self._options.trainer.ignore_data_skip:
            return record
        assert isinstance(data.train, Packs)
        state = read_json_object(self._checkpoint / STATE_FILE)
        steps_before = round(state["global_step"] / state["epoch"])
        steps_now = self._layout.sampler(data.train, "train").steps_per_epoch
        # The last step of an epoch may be short, so one pack can add or remove it.
        packs_changed = max((abs(steps_now - steps_before) - 1) * run.packs_per_step + 1, 0)
        sources = self._training_sources()
        if self._options.data.mix_strategy != "concat" or any(source.entry.num_samples for source in sources):
            packs_changed = min(packs_changed, 1)  # one row can then decide how often the others are drawn
        needed = packs_changed if self._has_other_end else max(packs_changed, 1)
        names = [source.entry.name for source in sources]
        cut = sum(dataset.report.truncated for dataset in data.datasets if dataset.name in names)
        if not self._could_change(sources, needed - cut):
            return record
        logger.warning(
            f"{_FINDING} The run goes on from its step with the new samples, and an epoch has %d steps where it had "
            f"%d. If their number has changed, this epoch repeats some samples and misses others. {_CAVEAT}",
            self._checkpoint,
            steps_now,
            steps_before,
        )
        return record._replace(run=record.run._replace(data=run.data))

    def _training_sources(self) -> list[Source]:
        return open_sources("train", self._options.data, self._options.model.cache_dir, self._in_memory)

    def _buffers(self, sources: Sequence[Source]) -> Buffers:
        options = self._options
        seed = order_seed(options.trainer)
        return Buffers(sources, self._tokenisation, options.data, options.vision, seed=seed, shuffles=options.shuffles)

    def _fingerprint(self, sources: Sequence[Source]) -> str:
        options = self._options
        return stream_fingerprint(sources, options.data, seed=order_seed(options.trainer), shuffles=options.shuffles)

    def _could_change(self, sources: Sequence[Source], packs: int) -> bool:
        """Return whether the delicate rows could fill that many packs. It stops reading as soon as they could."""
        data = self._options.data
        for source in sources:
            delicate = DelicateRows(source.entry, self._tokenisation, data)
            rows: Iterator[Row] = filter(delicate.includes, rows_of(source, data))
            if isinstance(source, FileSource):
                rows = chain(FileSource(source.entry, list(source.left_out)).rows(), rows)
            while packs > 0:
                row = next(rows, None)
                if row is None:
                    break
                packs -= math.ceil((row.size + 1) / data.cutoff_len)  # a token has at least one character
        return packs <= 0

    def of_stream(self, record: Record, run: RunIdentity) -> Record:
        """Accept another stream if held-out files or delicate rows in the checkpoint's buffer can explain it."""
        assert record.stream
        progress = deepcopy(record.stream)
        sources = self._training_sources()
        buffers = self._buffers(sources)
        has_lost_files = record.run.data != run.data
        if has_lost_files:
            earlier = list(map(_with_held_out_files, sources))
            if self._fingerprint(earlier) != record.run.data:
                return record
            earlier_buffers = self._buffers(earlier)
            for dataset, cursor in enumerate(progress.place.cursors):
                files_before = _locations(earlier_buffers, dataset, cursor)
                files_now = _locations(buffers, dataset, cursor)
                _move(cursor, files_before, files_now)

        buffer = next(buffers.read(progress.place))
        if not has_lost_files:
            if digest_of(buffer) == progress.digest:
                return record
            was_cut = any(report.truncated for report in (*progress.reports, *buffer.reports))
            rows = len(buffer.samples.lengths) + sum(report.skipped_count for report in buffer.reports)
            if not (self._has_other_end or was_cut or self._has_delicate_row(buffers, sources, progress, rows)):
                return record
        logger.warning(
            f"{_FINDING} The stream goes on in the same file with the new samples, so it may repeat some and miss "
            f"others in this %s. {_CAVEAT}",
            self._checkpoint,
            "pass" if has_lost_files else "buffer",
        )
        progress = replace(progress, digest=digest_of(buffer))
        return record._replace(run=record.run._replace(data=run.data), stream=progress)

    def _has_delicate_row(self, buffers: Buffers, sources: Sequence[Source], progress: Progress, count: int) -> bool:
        """Look at as many rows of each dataset as the checkpoint's buffer holds."""
        data = self._options.data
        for dataset, cursor in enumerate(deepcopy(progress.place.cursors)):
            delicate = DelicateRows(sources[dataset].entry, self._tokenisation, data)
            rows = buffers.dataset_rows(dataset, cursor)
            for _ in range(max(count, data.buffer_size)):
                found = rows.next_row()
                if found and delicate.includes(found[0]):
                    return True
        return False


def _with_held_out_files(source: Source) -> Source:
    if isinstance(source, FileSource) and source.left_out:
        return FileSource(source.entry, sorted([*source.files, *source.left_out]))
    return source


def _locations(buffers: Buffers, dataset: int, cursor: Cursor) -> list[str]:
    return [part.location() for part in buffers.dataset_rows(dataset, cursor).parts_in_order()]


def _move(cursor: Cursor, files_before: list[str], files_now: list[str]) -> None:
    """Keep a cursor in its file. If that is now held out, move it to the start of the next that is not."""
    ahead = [file for file in files_before[cursor.part :] if file in files_now]
    if ahead[:1] != files_before[cursor.part : cursor.part + 1]:
        cursor.row = 0
    cursor.part = files_now.index(ahead[0]) if ahead else len(files_now)
