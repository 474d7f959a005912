"""A row as it comes from its source, and the limits on it."""

from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 256 * 2**20
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"


class Row(NamedTuple):
    value: Any = None
    line: int | None = None
    """Where it starts, in formats that have lines."""
    size: int = 0
    """Roughly its length in characters, which bounds the memory of a batch."""
    problem: str = ""
    """Why it could not be read."""
    file: str = ""
    number_in_file: int = 0
    number: int = 0
    """Its place in the whole dataset. Both numbers count from 1."""
