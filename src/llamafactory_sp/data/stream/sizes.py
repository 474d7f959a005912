"""Estimating how many rows a dataset has, without reading it to its end."""

from dataclasses import replace
from pathlib import Path

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.config.text import unpacking
from llamafactory_sp.data.reading.arrow_rows import count_parquet_rows
from llamafactory_sp.data.reading.parts import rows_of
from llamafactory_sp.data.reading.sources import FileSource, HubStream, Source
from llamafactory_sp.data.reading.suffixes import TABLE_FORMATS, format_of

_SAMPLED_ROWS = 2000
_SAMPLED_CHARACTERS = 2**24
_ROWS_IN_A_HUB_FILE = 100_000
"""Assumed for a hub dataset whose card gives no count."""


def estimate_rows(source: Source, options: DataOptions) -> int:
    """Return about how many rows the source has. All its files are taken to be like its largest."""
    if isinstance(source, HubStream):
        split = (source.dataset.info.splits or {}).get(source.entry.split)
        return split.num_examples if split and split.num_examples else len(source.shards) * _ROWS_IN_A_HUB_FILE
    if not isinstance(source, FileSource):
        return len(source.items)
    sizes = {path: path.stat().st_size for path in source.files}
    largest = max(sizes, key=lambda path: sizes[path])
    if source.entry.sample_by == "document" and format_of(largest) not in TABLE_FORMATS:
        return len(source.files)
    rows = _rows_in_file(replace(source, files=[largest]), options)
    return round(rows * sum(sizes.values()) / max(sizes[largest], 1))


def _rows_in_file(source: FileSource, options: DataOptions) -> float:
    (path,) = source.files
    if format_of(path) == ".parquet":
        return count_parquet_rows(path)
    rows = 0
    characters = 0
    for row in rows_of(source, options):
        rows += 1
        characters += row.size
        if rows == _SAMPLED_ROWS or characters >= _SAMPLED_CHARACTERS:
            return rows * _characters_in_file(path) / max(characters, 1)
    return rows


def _characters_in_file(path: Path) -> float:
    """Extrapolate from the file's start, which shows how it is compressed and how many bytes a character takes."""
    if format_of(path) == ".arrow":  # its rows are measured in bytes
        return path.stat().st_size
    with path.open("rb") as stored, unpacking(stored, path) as unpacked:
        characters = len(unpacked.read(_SAMPLED_CHARACTERS).decode(errors="ignore"))
        return characters * path.stat().st_size / stored.tell()
