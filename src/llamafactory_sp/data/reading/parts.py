"""The parts of a source that can be read on their own, and telling when two datasets read the same rows."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.reading.report import Report, Skip
from llamafactory_sp.data.reading.row import TOO_LONG, Row
from llamafactory_sp.data.reading.sources import FileSource, HubStream, Source

_MAX_ROWS_IN_A_PART = 2**40


class Part(NamedTuple):
    """One file of a source, or a whole source that has no files."""

    name: str
    """It is the same on any machine, wherever the data is mounted."""
    source: Source

    def location(self) -> str:
        """Return a key that is the same under whichever dataset's name the part is read."""
        if isinstance(self.source, FileSource):
            return str(self.source.files[0].resolve())
        return self.name


def parts_of(source: Source) -> list[Part]:
    if isinstance(source, FileSource):
        root = os.path.commonpath([file.parent for file in source.files])
        return [Part(str(file.relative_to(root)), replace(source, files=[file])) for file in source.files]
    entry = source.entry
    name = repr((entry.hf_hub_url or entry.name, entry.subset, entry.folder, entry.split))
    if isinstance(source, HubStream):
        return [Part(f"{name} {shard}", replace(source, shards=range(shard, shard + 1))) for shard in source.shards]
    return [Part(name, source)]


def rows_of(source: Source, options: DataOptions) -> Iterator[Row]:
    """Yield its rows. One that is too long is refused at once, as just reading past it takes seconds."""
    for row in source.rows():
        if row.problem == TOO_LONG and not options.skip_invalid_samples:
            Report(fatal=[Skip.of(row, TOO_LONG)]).refuse_fatal(source.entry.name)
        yield row


class RowIds(NamedTuple):
    """Numbers a dataset's rows so that a row has one number in all datasets of a run."""

    starts: np.ndarray
    """The number in the dataset of each part's first row."""
    first_ids: np.ndarray

    def of(self, rows: np.ndarray) -> np.ndarray:
        """Return the ids of the rows that have these numbers in the dataset."""
        part = self.starts.searchsorted(rows, side="right") - 1
        return self.first_ids[part] + rows - self.starts[part]


def row_ids(sources: Sequence[Source], max_samples: int | None) -> list[RowIds]:
    """Return the row ids of each source.

    Files are read only for datasets that share some of them and not all, such as a folder and a file in it.
    """
    locations = [tuple(part.location() for part in parts_of(source)) for source in sources]
    num_readers = Counter(location for of_source in set(locations) for location in of_source)
    first_ids = {location: number * _MAX_ROWS_IN_A_PART for number, location in enumerate(num_readers)}
    numberings = []
    for source, own_locations in zip(sources, locations, strict=True):
        starts = [1]
        if any(num_readers[location] > 1 for location in own_locations):
            starts = _part_starts(source, last_row=None if source.entry.num_samples else max_samples)
        own_first_ids = [first_ids[location] for location in own_locations[: len(starts)]]
        numberings.append(RowIds(np.array(starts), np.array(own_first_ids)))
    return numberings


def _part_starts(source: Source, last_row: int | None) -> list[int]:
    """Return the number of each part's first row. Parts beyond `last_row` are not read."""
    starts = [1]
    for part in parts_of(source)[:-1]:
        if last_row is not None and starts[-1] > last_row:
            break
        num_rows = sum(1 for _ in part.source.rows())
        starts.append(starts[-1] + num_rows)
    return starts
