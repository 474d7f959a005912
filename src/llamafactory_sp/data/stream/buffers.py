"""A stream's buffers: rows that are tokenised, shuffled and packed together, and owe nothing to the buffer before."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from llamafactory_sp.config.options import DataOptions, VisionOptions
from llamafactory_sp.data.batching.packing import Packs, cut_for_evaluation, cut_into_blocks, pack_samples
from llamafactory_sp.data.reading.parts import parts_of
from llamafactory_sp.data.reading.report import Report
from llamafactory_sp.data.reading.row import Row
from llamafactory_sp.data.reading.sources import Source
from llamafactory_sp.data.samples.encoding import RowEncoder, encode_rows
from llamafactory_sp.data.samples.sample import SCHEMA, Sample, Samples, SampleTable, Selection
from llamafactory_sp.data.stream.position import Cursor, Place
from llamafactory_sp.data.stream.rows import DatasetRows, Drawn, MixedRows, hold_out_first_rows
from llamafactory_sp.data.stream.sizes import estimate_rows
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.distributed.cores import usable_cpus

_MIN_PACKS = 32
"""A buffer's last pack is short. With this many, that costs at most 3% of the fill, whatever `buffer_size`."""
_MAX_DEFAULT_WORKERS = 8
_CHARACTERS_A_WORKER = 2**20
# These join the seed, which keeps the random order of files apart from that within buffers.
_FILES = 0
_BUFFERS = 1


class Encoded:
    """The samples of some rows, in the order of the rows."""

    def __init__(self, batches: Sequence[pa.RecordBatch], origins: Sequence[tuple[str, int]]) -> None:
        """The `row` column indexes `origins`."""
        self._table = SampleTable(pa.Table.from_batches(batches, SCHEMA), "")
        self._origins = origins
        self._order = np.argsort(self._table.rows, kind="stable")
        self.lengths = self._table.lengths[self._order]

    def __getitem__(self, index: int) -> Sample:
        return self._table[self._order[index]]

    def origin(self, index: int) -> tuple[str, int]:
        return self._origins[self._table.rows[self._order[index]]]


class Buffer(NamedTuple):
    place: Place
    end: Place
    samples: Samples
    """The samples in the order in which they were read."""
    packs: Packs | None
    """It is None if no row gave a sample."""
    order: np.ndarray
    """The order in which the packs train."""
    reports: list[Report]
    """A report for each dataset, of the rows that no earlier buffer held."""


class Buffers:
    """Reads the training datasets a buffer at a time, from their start or from any place."""

    def __init__(
        self,
        sources: Sequence[Source],
        tokenisation: Tokenisation,
        data: DataOptions,
        vision: VisionOptions,
        *,
        seed: int,
        shuffles: bool,
    ) -> None:
        self._sources = sources
        self._tokenisation = tokenisation
        self._data = data
        self._seed = seed
        self._shuffles = shuffles
        self._mixes = shuffles and len(sources) > 1
        self._encoders = [RowEncoder(source.entry, tokenisation, data, vision) for source in sources]
        self.names = [source.entry.name for source in sources]
        self._has_several_files = [len(parts_of(source)) > 1 for source in sources]
        self._held_out = hold_out_first_rows(sources, data)

    def held_out(self) -> tuple[Samples, Report]:
        """Return the samples that `val_size` holds out, and one report for those of all datasets."""
        report = Report()
        encoding = _Encoding([report] * len(self.names))
        self._encode(self._held_out.rows, encoding)
        report.check(" + ".join(self.names) + ", as held out by val_size,")
        origins = [(self.names[dataset], row.number) for dataset, row, _ in self._held_out.rows]
        return cut_for_evaluation(Encoded(encoding.batches, origins), self._tokenisation.stage, self._data), report

    def rewind_other_files(self, place: Place) -> list[int]:
        """Move the cursors back that stand in other files than they have marked. Return their datasets."""
        rewound = []
        for number, cursor in enumerate(place.cursors):
            dataset = self.dataset_rows(number, cursor)
            if not cursor.furthest:  # all of it lies ahead, and may change
                cursor.first_marks = []
            if not cursor.first_marks or dataset.has_same_part():  # early checkpoints have no marks
                continue
            if not dataset.has_same_start():
                self._start_again(number, place)
                rewound.append(number)
            elif cursor.marks:  # only that one file of the dataset is another
                cursor.rows -= cursor.row
                cursor.row = 0
                cursor.marks = []
                rewound.append(number)
        return rewound

    def read(self, place: Place | None = None) -> Iterator[Buffer]:
        """Yield the buffers from that place on, without end."""
        place = deepcopy(place) or Place([self._new_cursor(number) for number in range(len(self._sources))])
        datasets = [self.dataset_rows(number, cursor) for number, cursor in enumerate(place.cursors)]
        for dataset in datasets:
            if not dataset.cursor.first_marks:
                dataset.mark_first_rows()
        rows = MixedRows(datasets, place, self._data, mixes=self._mixes)
        while True:
            yield self._fill(rows, place)

    def dataset_rows(self, dataset: int, cursor: Cursor) -> DatasetRows:
        seed = [self._seed, _FILES, dataset] if self._shuffles else None
        return DatasetRows(self._sources[dataset], cursor, self._held_out.counts, self._data, seed)

    def _new_cursor(self, dataset: int) -> Cursor:
        cursor = Cursor()
        if self._mixes:
            self.dataset_rows(dataset, cursor).expect(estimate_rows(self._sources[dataset], self._data))
        return cursor

    def _start_again(self, dataset: int, place: Place) -> None:
        """Put one dataset at its beginning, to be mixed with what is left of the others."""
        for cursor in place.cursors:
            if cursor.expected is not None:
                cursor.expected = max(cursor.expected - cursor.drawn, 1)
                cursor.drawn = 0
        place.cursors[dataset] = self._new_cursor(dataset)

    def _fill(self, rows: MixedRows, place: Place) -> Buffer:
        """Read the buffer that starts at `place`, which this moves to its end."""
        data = self._data
        start = deepcopy(place)
        random = np.random.default_rng([self._seed, _BUFFERS, place.buffer])
        place.buffer += 1
        encoding = _Encoding([Report() for _ in self._sources])
        min_tokens = _MIN_PACKS * data.cutoff_len if self._tokenisation.stage.packs(data) else 0
        while True:
            self._encode(rows.take(data.buffer_size, random), encoding)
            has_pass_ended = place.passes > start.passes
            if has_pass_ended or encoding.tokens == 0 or encoding.tokens >= min_tokens:
                break
        samples = Encoded(encoding.batches, encoding.origins)
        if not len(samples.lengths):
            return Buffer(start, deepcopy(place), samples, None, np.arange(0), encoding.reports)
        arrange = random.permutation if self._shuffles else np.arange
        shuffled = Selection([samples], arrange(len(samples.lengths)))
        arranged = cut_into_blocks(shuffled, self._tokenisation.stage, data)
        packs = pack_samples(arranged, self._tokenisation, data)
        return Buffer(start, deepcopy(place), samples, packs, arrange(len(packs)), encoding.reports)

    def _encode(self, drawn: Sequence[Drawn], into: "_Encoding") -> None:
        """Tokenise the rows. Each dataset has its own encoder, and only new rows count in its report."""
        groups: defaultdict[tuple[int, bool], list[Row]] = defaultdict(list)
        for number, (dataset, row, is_new) in enumerate(drawn, len(into.origins)):
            groups[dataset, is_new].append(row._replace(number=number))
        for dataset, is_new in sorted(groups):
            rows = groups[dataset, is_new]
            report = Report()
            workers = min(self._workers(), sum(row.size for row in rows) // _CHARACTERS_A_WORKER)
            for batch in encode_rows(rows, self._encoders[dataset], self._batch_size(len(rows), workers), workers):
                into.add(batch.samples)
                report.add(batch.report)
                if report.is_settled:
                    break
            report.refuse_fatal(self.names[dataset])
            if is_new:
                into.reports[dataset].add(report)
        for dataset, row, _ in drawn:
            name = row.file if self._has_several_files[dataset] else self.names[dataset]
            into.origins.append((name, row.number_in_file))

    def _workers(self) -> int:
        if self._data.preprocessing_num_workers is not None:
            return self._data.preprocessing_num_workers
        return min(usable_cpus() // 2, _MAX_DEFAULT_WORKERS)

    def _batch_size(self, rows: int, workers: int) -> int:
        """Return a batch size that is small enough for every worker to get a batch."""
        return min(self._data.preprocessing_batch_size, math.ceil(rows / max(workers, 1)))


class _Encoding:
    """A buffer while it fills."""

    def __init__(self, reports: list[Report]) -> None:
        self.reports = reports
        self.tokens = 0
        self.batches: list[pa.RecordBatch] = []
        self.origins: list[tuple[str, int]] = []

    def add(self, batch: pa.RecordBatch) -> None:
        self.batches.append(batch)
        self.tokens += int(batch["length"].to_numpy().sum())
