"""Reading text a line or a document at a time, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from llamafactory_sp.config.text import NOT_UNICODE, is_unicode, open_bytes, open_text
from llamafactory_sp.data.reading.row import MAX_ROW_CHARACTERS, TOO_LONG, Row, too_long
from llamafactory_sp.errors import UserError

_SKIPPED_ROW_FACTOR = 4
"""A row that `skip_invalid_samples` skips may be this many times as long as one that is used."""


def read_lines(path: Path) -> Iterator[Row]:
    """Yield the lines that are not blank, without their endings."""
    with open_text(path) as file:
        number = 0
        while line := file.readline(MAX_ROW_CHARACTERS + 1):
            number += 1
            text = line.removesuffix("\n")
            if len(text) > MAX_ROW_CHARACTERS:
                yield too_long(number)
                if not line.endswith("\n") and not _skip_rest_of_line(file):
                    raise UserError(f"{path}:{number}: {TOO_LONG}. It is too long even to be skipped.")
            elif not is_unicode(line):
                yield Row(line=number, problem=NOT_UNICODE)
            else:
                # Files joined with `cat` carry a byte order mark in the middle, and DOS ended them with Ctrl-Z.
                text = text.removeprefix("\ufeff")
                if text.strip() not in ("", "\x1a"):
                    yield Row(text, number, len(line))


def _skip_rest_of_line(file: TextIO) -> bool:
    """Read to the line's end, and return whether that came soon enough. In a compressed file it may be hours away."""
    room = (_SKIPPED_ROW_FACTOR - 1) * MAX_ROW_CHARACTERS
    while room > 0:
        piece = file.readline(min(room, 2**20))
        if not piece or piece.endswith("\n"):
            return True
        room -= len(piece)
    return False


def count_lines(path: Path) -> int:
    with open_bytes(path) as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(2**20), b""))


def read_document(path: Path) -> Row:
    with open_text(path) as file:
        text = file.read(MAX_ROW_CHARACTERS + 1)
    if len(text) > MAX_ROW_CHARACTERS:
        return too_long(1)
    if not is_unicode(text):
        return Row(line=1, problem=NOT_UNICODE)
    return Row(text, 1, len(text))
