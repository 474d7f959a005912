"""A row as it comes from its source, and the limits on it."""

from typing import NamedTuple

MAX_ROW_CHARACTERS = 256 * 2**20
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it into several"


class Row(NamedTuple):
    value: object = None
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


def too_long(line: int | None = None) -> Row:
    """Return the stand-in for a row that is too long. Its size ends the batch, so it is reported at once."""
    return Row(line=line, size=MAX_ROW_CHARACTERS, problem=TOO_LONG)


def is_too_long(value: object) -> bool:
    """Measure a row that is not written as text. A number counts as one character, and embedded media as none."""
    return _characters(value) > MAX_ROW_CHARACTERS


def _characters(value: object) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_characters, value.values()))
    if isinstance(value, list | tuple) and value:
        if isinstance(value[0], int | float):
            return len(value)
        return sum(map(_characters, value))
    return 0
