"""Where a dataset's rows come from: files, the hub, or a Python object."""

import glob
import hashlib
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

import xxhash

from llamafactory_sp.data.reading.arrow_rows import (
    count_parquet_rows,
    read_arrow,
    read_parquet,
    table_rows,
    with_media_undecoded,
    without_absent_keys,
)
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.columns import known_columns
from llamafactory_sp.data.reading.csv_rows import read_csv
from llamafactory_sp.data.reading.json_rows import read_json
from llamafactory_sp.data.reading.lines import count_lines, read_document, read_lines
from llamafactory_sp.data.reading.listing import data_files
from llamafactory_sp.data.reading.row import Row, is_too_long, too_long
from llamafactory_sp.data.reading.splits import Listing, of_hub, without_evaluated
from llamafactory_sp.data.reading.suffixes import TABLE_FORMATS, format_of
from llamafactory_sp.errors import UserError, first_line

if TYPE_CHECKING:
    from datasets import DatasetBuilder, IterableDataset

_STREAMED_ROWS_AT_A_TIME = 64


class Indexable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


@dataclass(frozen=True)
class FileSource:
    entry: DatasetEntry
    files: list[Path]
    left_out: Sequence[Path] = ()
    """Held-out files that lie among them."""

    def rows(self) -> Iterator[Row]:
        return _numbered((str(path), self._rows_of(path)) for path in self.files)

    def expected_rows(self) -> int | None:
        """Return about how many rows there are, for a progress bar, or None if that cannot be told quickly."""
        total = 0
        for path in self.files:
            suffix = path.suffix.lower()
            if self.entry.sample_by == "document" and format_of(path) not in TABLE_FORMATS:
                total += 1
            elif suffix in (".jsonl", ".ndjson", ".txt"):
                total += count_lines(path)
            elif suffix == ".parquet":
                total += count_parquet_rows(path)
            else:
                return None
        return total

    def fingerprint(self) -> str:
        return _hash_files(self.files)

    def _rows_of(self, path: Path) -> Iterator[Row]:
        match format_of(path):
            case ".csv" | ".tsv":
                return read_csv(path, known_columns(self.entry))
            case ".parquet":
                return read_parquet(path)
            case ".arrow":
                return read_arrow(path)
            case ".json" | ".jsonl" | ".ndjson":
                return read_json(path)
        texts = [read_document(path)] if self.entry.sample_by == "document" else read_lines(path)
        # Plain text has no columns, so an entry need not name one.
        column = "instruction" if self.entry.formatting == "alpaca" and not self.entry.columns else "text"
        return (row._replace(value={column: row.value}) for row in texts)


@dataclass(frozen=True)
class MemorySource:
    entry: DatasetEntry
    items: Indexable
    backing_files: tuple[Path, ...] = ()
    """If given, these hold exactly the rows, and are quicker to hash."""

    def rows(self) -> Iterator[Row]:
        rows = map(_row_of_object, self._values())
        with self._refusing_deep_rows():
            yield from _numbered([(self.entry.name, rows)])

    def expected_rows(self) -> int | None:
        return len(self.items)

    def fingerprint(self) -> str:
        if self.backing_files:
            return _hash_files(self.backing_files)
        digest = xxhash.xxh3_128()
        with self._refusing_deep_rows():
            for value in self._values():
                digest.update(pickle.dumps(value))
        return digest.hexdigest()

    @contextmanager
    def _refusing_deep_rows(self) -> Iterator[None]:
        try:
            yield
        except RecursionError:
            raise UserError(f"A row of {self.entry.name} is nested too deeply, or holds itself. Flatten it.") from None

    def _values(self) -> Iterator[object]:
        from datasets import Dataset

        items = self.items
        # Iterating a Dataset reads it in batches. Other indexables need not end with an IndexError.
        if not isinstance(items, Dataset):
            return (_plain(items[index]) for index in range(len(items)))
        values = map(_plain, with_media_undecoded(items))
        if items.format["type"] == "custom":
            return values
        return without_absent_keys(cast("Iterator[dict[str, object]]", values), items.data.schema)


@dataclass(frozen=True)
class HubStream:
    entry: DatasetEntry
    dataset: "IterableDataset"
    shards: range
    """The numbers of the files that are read."""

    def rows(self) -> Iterator[Row]:
        return _numbered((self._name_of(shard), self._rows_of(shard)) for shard in self.shards)

    def _name_of(self, shard: int) -> str:
        if self.dataset.num_shards == 1:
            return self.entry.name
        return f"{self.entry.name} (file {shard + 1})"

    def _rows_of(self, shard: int) -> Iterator[Row]:
        with _from_the_hub(self.entry):
            dataset = self.dataset.shard(self.dataset.num_shards, shard)
            for table in dataset.with_format("arrow").iter(_STREAMED_ROWS_AT_A_TIME):
                yield from table_rows(table)


StoredSource = FileSource | MemorySource
"""A source with a fingerprint, which changes whenever its rows do."""
Source = StoredSource | HubStream


def open_source(entry: DatasetEntry, cache_dir: str | None, *, streaming: bool = False) -> Source:
    """Return the source of an entry. Files are always read lazily, and a hub dataset only with `streaming`."""
    if entry.path is not None:
        listing = data_files(entry, entry.path)
        return FileSource(entry, listing.files, listing.left_out)
    from datasets import load_dataset, load_dataset_builder

    with _from_the_hub(entry):
        place = entry.hf_hub_url, entry.subset, entry.folder
        settings = _hub_settings(entry, load_dataset_builder(*place, cache_dir=cache_dir))
        dataset = load_dataset(*place, split=entry.split, cache_dir=cache_dir, streaming=streaming, **settings)
    if streaming:
        return HubStream(entry, dataset, range(dataset.num_shards))
    return MemorySource(entry, dataset, tuple(Path(file["filename"]) for file in dataset.cache_files))


def _hub_settings(entry: DatasetEntry, builder: "DatasetBuilder") -> dict[str, object]:
    """Return the arguments that `load_dataset` needs besides the dataset's name and split."""
    settings: dict[str, object] = {}
    if entry.sample_by == "document" and builder.name == "text":  # the loaders of other formats refuse that setting
        settings["sample_by"] = "document"
    split = entry.split.partition("[")[0]  # it may be sliced
    urls = (builder.config.data_files or {}).get(split)  # offline, the library's cache lists no files
    if split == "train" and urls:
        kept = of_hub(replace(entry, split=split), urls)
        if len(kept) < len(urls):
            settings["data_files"] = {split: list(map(glob.escape, kept))}
            settings["verification_mode"] = "no_checks"  # the card counts the rows of all files
    return settings


def without_evaluated_files(source: Source, evaluated: Iterable[DatasetEntry]) -> Source:
    """Take the files of the evaluation datasets out of a training dataset's folder or glob."""
    if not isinstance(source, FileSource) or len(source.files) == 1:
        return source
    files = [file for entry in evaluated if entry.path for file in data_files(entry, entry.path).files]
    listing = without_evaluated(source.entry, Listing(source.files, source.left_out), files)
    return FileSource(source.entry, listing.files, listing.left_out)


@contextmanager
def _from_the_hub(entry: DatasetEntry) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library has no common base for what can go wrong with a download
        raise UserError(
            f"The dataset {entry.name} could not be loaded from {entry.hf_hub_url}: {first_line(error)}\n"
            "Check its hf_hub_url, subset and split, and your access to it."
        ) from None


def _numbered(files: Iterable[tuple[str, Iterable[Row]]]) -> Iterator[Row]:
    """Yield the rows of named files, each with its file's name and its numbers."""
    number = 0
    for name, rows in files:
        for number_in_file, row in enumerate(rows, 1):
            number += 1
            yield Row(row.value, row.line, row.size, row.problem, name, number_in_file, number)


def _hash_files(paths: Iterable[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        try:
            with path.open("rb") as file:
                digest.update(repr((path, path.stat().st_size)).encode())
                hashlib.file_digest(file, lambda: digest)
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}.") from None
    return digest.hexdigest()


def _row_of_object(value: object) -> Row:
    if is_too_long(value):
        return too_long()
    return Row(value, size=len(pickle.dumps(value)))


def _plain(value: object) -> object:
    """Return the row with its tensors and arrays as lists."""
    if hasattr(value, "items"):
        return {name: cell.tolist() if hasattr(cell, "tolist") else cell for name, cell in value.items()}
    return value
