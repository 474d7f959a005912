"""Telling a data file's format by its suffix."""

from pathlib import Path

from llamafactory_sp.config.text import COMPRESSIONS

BINARY_FORMATS = (".parquet", ".arrow")
TABLE_FORMATS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", *BINARY_FORMATS)


def format_of(path: Path) -> str:
    """Return its suffix in lower case, under any compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
