"""Reading every row of a config's data once, in file order, each with its samples or the reason that it has none.

Options that choose or repeat rows for training, such as `val_size` and `num_samples`, have no effect here.
"""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import xxhash

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.prepare import open_sources
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.parts import rows_of
from llamafactory_sp.data.reading.report import Report
from llamafactory_sp.data.reading.row import Row
from llamafactory_sp.data.reading.sources import FileSource, Source
from llamafactory_sp.data.samples.encoding import EncodedBatch, RowEncoder, encode_rows
from llamafactory_sp.data.samples.sample import Sample, SampleTable
from llamafactory_sp.data.storage.cache import TokenisedDataset
from llamafactory_sp.data.storage.tokenized_path import MANIFEST, Recipe, load_tokenized, upstream_sources
from llamafactory_sp.data.stream.sizes import estimate_rows
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.errors import UserError

_CHARACTERS_BETWEEN_REPORTS = 2**28
_ROWS_WITHOUT_A_SAMPLE = 100_000
"""Data that starts with this many is taken for a mistake in the options."""


class Position(NamedTuple):
    """A place between two rows of the data."""

    rows: int = 0
    """How many rows lie before it, in all datasets."""
    digest: int = 0
    """A digest of those rows."""


class Origin(NamedTuple):
    """Where a row stands. The fields are the first keys of its line, and the numbers count from 1."""

    dataset: str
    row: int
    file: str
    row_in_file: int
    line: int | None


class Content(NamedTuple):
    samples: Sequence[Sample]
    tokens_cut: int = 0
    note: str = ""
    """Why the row has no samples, or what else a reader of its loss must know."""


class EncodedRow(NamedTuple):
    origin: Origin
    end: Position
    content: Content


class _Dataset(ABC):
    name: str
    identity: str
    """What decides the meaning of its rows, besides their values and the options."""
    files: Sequence[Path] = ()

    def __init__(self) -> None:
        self.report = Report()

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    @abstractmethod
    def expected_rows(self) -> int: ...

    @abstractmethod
    def encode(self, rows: Iterable[Row]) -> Iterator[Content]:
        """Yield the content of each row in turn. It may read ahead."""


class _SourceDataset(_Dataset):
    """Rows in files or on the hub."""

    def __init__(self, source: Source, tokenisation: Tokenisation, options: Options) -> None:
        super().__init__()
        entry = source.entry
        self.name = entry.name
        self.identity = repr((entry.name, entry.formatting, sorted(entry.columns.items()), sorted(entry.tags.items())))
        self.files = source.files if isinstance(source, FileSource) else ()
        self._source = source
        self._data = replace(options.data, skip_invalid_samples=True)  # the row's line says what is wrong with it
        self._encoder = RowEncoder(entry, tokenisation, self._data, options.vision, heeds_verdicts=False)
        self._keeps_texts_whole = tokenisation.stage.joins_texts(options.data)

    def rows(self) -> Iterator[Row]:
        return islice(rows_of(self._source, self._data), self._data.max_samples)

    def expected_rows(self) -> int:
        rows = estimate_rows(self._source, self._data)
        return min(rows, self._data.max_samples or rows)

    def encode(self, rows: Iterable[Row]) -> Iterator[Content]:
        data = self._data
        waiting: deque[Row] = deque()

        def noted_rows() -> Iterator[Row]:
            for row in rows:
                waiting.append(row._replace(value=None))
                yield row

        batches = encode_rows(
            noted_rows(), self._encoder, data.preprocessing_batch_size, data.preprocessing_num_workers
        )
        for batch in batches:
            batch.report.skipped += batch.report.fatal  # such as a long row under `overlong_samples: error`
            batch.report.fatal = []
            self.report.add(batch.report)
            self.report.shorten()
            yield from self._contents([waiting.popleft() for _ in range(batch.report.rows)], batch)

    def _contents(self, rows: list[Row], batch: EncodedBatch) -> Iterator[Content]:
        table = SampleTable(pa.Table.from_batches([batch.samples]), self.name)
        samples_by_row = defaultdict(list)
        for index, number in enumerate(table.rows.tolist()):
            samples_by_row[number].append(table[index])
        reasons = {(skip.file, skip.row): skip.reason for skip in batch.report.skipped}
        for row in rows:
            samples = samples_by_row[row.number]
            note = reasons.get((row.file, row.number_in_file), "")
            if samples and note:
                note = f"a part of the row is left out: {note}"
            content = Content(samples, batch.tokens_cut.get(row.number, 0), note)
            yield _in_pieces(content, self._data.cutoff_len) if self._keeps_texts_whole else content


def _in_pieces(content: Content, length: int) -> Content:
    """Cut a long text into pieces, as `neat_packing` does. Texts are never joined, so that each has its own loss."""
    pieces = []
    for sample in content.samples:
        for start in range(0, len(sample.input_ids), length):
            inside = slice(start, start + length)
            pieces.append(Sample(sample.input_ids[inside], sample.labels[inside]))
    if len(pieces) == len(content.samples):
        return content
    note = f"it is scored in {len(pieces):,} pieces of up to cutoff_len={length}, which do not see each other"
    return content._replace(samples=pieces, note=content.note or note)


class _StoredDataset(_Dataset):
    """The samples of a `tokenized_path`. It has not kept their rows, so each counts as one."""

    def __init__(self, stored: TokenisedDataset) -> None:
        super().__init__()
        self.name = stored.name
        self.files = [stored.samples_path]
        self.identity = FileSource(DatasetEntry(name=stored.name), [stored.samples_path]).fingerprint()
        self._samples = stored.in_file_order()

    def rows(self) -> Iterator[Row]:
        for number in range(1, self.expected_rows() + 1):
            yield Row(file=str(self.files[0]), number_in_file=number, number=number)

    def expected_rows(self) -> int:
        return len(self._samples.lengths)

    def encode(self, rows: Iterable[Row]) -> Iterator[Content]:
        return (Content([self._samples[row.number - 1]]) for row in rows)


def _open_datasets(options: Options, tokenisation: Tokenisation) -> list[_Dataset]:
    """Return the training datasets and then the evaluation's, each once. Without any, open `tokenized_path`."""
    data = options.data
    sources = [
        source for split in ("train", "eval") for source in open_sources(split, data, options.model.cache_dir, {})
    ]
    if not sources:
        folder = Path(data.tokenized_path or "").expanduser()
        if not data.tokenized_path or not folder.exists():
            raise UserError("dataset is missing. Give a name from dataset_info.json, or the path of a file.")
        if (folder / MANIFEST).exists():
            splits = load_tokenized(folder, Recipe(tokenisation, data, options.model, options.vision), options.given)
            return [_StoredDataset(stored) for of_split in splits.values() for stored in of_split]
        sources = [source for of_split in upstream_sources(folder).values() for source in of_split]
    by_name: dict[str, Source] = {}
    for source in sources:
        by_name.setdefault(source.entry.name, source)
    return [_SourceDataset(source, tokenisation, options) for source in by_name.values()]


class _Found(NamedTuple):
    dataset: _Dataset
    row: Row
    end: Position


class Corpus:
    """One pass over the data. Call `skip_to`, and then `encoded_rows` for the rest."""

    def __init__(self, options: Options, tokenisation: Tokenisation) -> None:
        self._datasets = _open_datasets(options, tokenisation)
        self._max_samples = options.data.max_samples
        self._limited: list[str] = []
        self._rest = self._read()
        self.position = Position()
        """How far the rows have been read."""

    def expected_rows(self) -> int:
        return sum(dataset.expected_rows() for dataset in self._datasets)

    def dataset_with(self, path: Path) -> str | None:
        """Return the name of a dataset that reads the file, if there is one."""
        for dataset in self._datasets:
            if any(file.samefile(path) for file in dataset.files):
                return dataset.name
        return None

    def warnings(self) -> list[str]:
        """Return what is to be said of the rows that have been encoded so far."""
        warnings = [f"{dataset.name}: {text}" for dataset in self._datasets for text in dataset.report.warnings()]
        for name in self._limited:
            warnings.append(f"{name}: no row after the first max_samples={self._max_samples} is scored.")
        return warnings

    def skip_to(self, rows: int) -> Iterator[int]:
        """Read past that many rows without tokenising them. Now and then, yield how many have passed."""
        characters = 0
        for found in islice(self._rest, rows):
            characters += found.row.size
            if characters >= _CHARACTERS_BETWEEN_REPORTS:
                characters = 0
                yield found.end.rows

    def encoded_rows(self) -> Iterator[EncodedRow]:
        """Yield the remaining rows. Data that gives no sample at all is refused."""
        is_usable = self.position.rows > 0
        for dataset, found_rows in groupby(self._rest, key=lambda found: found.dataset):
            for encoded in _encoded(dataset, found_rows):
                is_usable = is_usable or bool(encoded.content.samples)
                if not is_usable and encoded.end.rows == _ROWS_WITHOUT_A_SAMPLE:
                    self._refuse_as_unusable()
                yield encoded
        if not is_usable:
            self._refuse_as_unusable()

    def _refuse_as_unusable(self) -> None:
        for dataset in self._datasets:
            dataset.report.check(dataset.name)

    def _read(self) -> Iterator[_Found]:
        for dataset in self._datasets:
            for row in dataset.rows():
                # Progress files store the digest, so it must never change.
                text = repr((dataset.identity, row.number_in_file, row.line, bool(row.problem), row.value))
                digest = xxhash.xxh3_64_intdigest(text.encode(), seed=self.position.digest)
                self.position = Position(self.position.rows + 1, digest)
                if row.number == self._max_samples and isinstance(dataset, _SourceDataset):
                    self._limited.append(dataset.name)
                yield _Found(dataset, row, self.position)


def _encoded(dataset: _Dataset, found_rows: Iterable[_Found]) -> Iterator[EncodedRow]:
    waiting: deque[tuple[Origin, Position]] = deque()

    def noted_rows() -> Iterator[Row]:
        for _, row, end in found_rows:
            waiting.append((Origin(dataset.name, row.number, row.file, row.number_in_file, row.line), end))
            yield row

    for content in dataset.encode(noted_rows()):
        yield EncodedRow(*waiting.popleft(), content)
