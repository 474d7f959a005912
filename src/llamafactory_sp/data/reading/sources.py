"""Where a dataset's rows come from: files, the hub, or a Python object."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import xxhash

from llamafactory_sp.data.reading.arrow_rows import read_table, with_media_undecoded
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.csv_rows import read_csv
from llamafactory_sp.data.reading.json_rows import read_json
from llamafactory_sp.data.reading.layouts import known_columns
from llamafactory_sp.data.reading.lines import read_txt
from llamafactory_sp.data.reading.row import Row
from llamafactory_sp.errors import UserError, first_line

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".txt")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "readme.md", "license")


class Indexable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


@dataclass(frozen=True)
class FileSource:
    entry: DatasetEntry
    files: list[Path]

    def rows(self) -> Iterator[Row]:
        number = 0
        for path, name in zip(self.files, map(str, self.files), strict=True):
            for number_in_file, row in enumerate(self._rows_of(path), 1):
                number += 1
                yield Row(row.value, row.line, row.size, row.problem, name, number_in_file, number)

    def fingerprint(self) -> str:
        return _hash_files(self.files)

    def _rows_of(self, path: Path) -> Iterator[Row]:
        match path.suffix.lower():
            case ".csv" | ".tsv":
                return read_csv(path, known_columns(self.entry))
            case ".parquet" | ".arrow":
                return read_table(path)
            case ".txt":
                return read_txt(path)
            case _:
                return read_json(path)


@dataclass(frozen=True)
class MemorySource:
    entry: DatasetEntry
    items: Indexable
    backing_files: tuple[Path, ...] = ()
    """If given, these hold exactly the rows, and are quicker to hash."""

    def rows(self) -> Iterator[Row]:
        for number, value in enumerate(self._values(), 1):
            yield Row(value, size=len(pickle.dumps(value)), file=self.entry.name, number_in_file=number, number=number)

    def fingerprint(self) -> str:
        if self.backing_files:
            return _hash_files(self.backing_files)
        digest = xxhash.xxh3_128()
        for value in self._values():
            digest.update(pickle.dumps(value))
        return digest.hexdigest()

    def _values(self) -> Iterator[object]:
        from datasets import Dataset

        items = self.items
        # Iterating a Dataset reads it in batches. Other indexables need not end with an IndexError.
        if isinstance(items, Dataset):
            return map(_plain, with_media_undecoded(items))
        return (_plain(items[index]) for index in range(len(items)))


Source = FileSource | MemorySource
"""Its fingerprint changes whenever its rows do."""


def open_source(entry: DatasetEntry, cache_dir: str | None, *, streaming: bool = False) -> Source:
    if entry.path is not None:
        return FileSource(entry, _data_files(entry.path))
    from datasets import load_dataset

    try:
        dataset = load_dataset(entry.hf_hub_url, entry.subset, entry.folder, split=entry.split, cache_dir=cache_dir)
    except Exception as error:  # the library has no common base for what can go wrong with a download
        raise UserError(
            f"The dataset {entry.name} could not be loaded from {entry.hf_hub_url}: {first_line(error)}\n"
            "Check its hf_hub_url, subset and split, and your access to it."
        ) from None
    return MemorySource(entry, dataset, tuple(Path(file["filename"]) for file in dataset.cache_files))


def _data_files(path: Path) -> list[Path]:
    files = [path]
    if path.is_dir():
        files = [
            file for file in sorted(path.iterdir()) if file.name[0] not in "._" and file.name.lower() not in _NOT_DATA
        ]
    if not files:
        raise UserError(f"{path} holds no data file.")
    for file in files:
        if file.is_dir():
            raise UserError(f"{path} holds the folder {file.name}. Name a folder that holds data files only.")
        if file.suffix.lower() not in _SUFFIXES:
            raise UserError(f"{file} is not a kind of file that can be read. Use {', '.join(_SUFFIXES)}.")
    return files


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


def _plain(value: object) -> object:
    """Tensors and arrays among a row's columns become lists."""
    if hasattr(value, "items"):
        return {name: cell.tolist() if hasattr(cell, "tolist") else cell for name, cell in value.items()}
    return value
