"""Telling a data file's format by its suffix."""

from pathlib import Path

from llamafactory_sp.config.text import COMPRESSIONS

BINARY_FORMATS = (".parquet", ".arrow")
TABLE_FORMATS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", *BINARY_FORMATS)


def format_of(path: Path) -> str:
    """Return the file's suffix in lower case, under any compression."""
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()
