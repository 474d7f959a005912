"""Knowing a file again by its first rows. It may have moved, grown, or had some rows mended."""

import json

import xxhash

from llamafactory_sp.data.reading.row import Row

MARKED_ROWS = 32


def mark_of(row: Row) -> int:
    """Return a digest of the row's text and numbers. Checkpoints store it, so it must never change."""
    text = json.dumps(row.value, skipkeys=True, default=lambda _: None)
    return xxhash.xxh32_intdigest(text.encode())


def is_same_file(stored: list[int], found: list[int]) -> bool:
    """Whether at least half of the rows that a checkpoint has marked are still among the file's first."""
    return 2 * sum(mark in found for mark in stored) >= len(stored)
