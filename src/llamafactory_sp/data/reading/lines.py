"""Reading text a line or a document at a time, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path

from llamafactory_sp.config.text import NOT_UNICODE, is_unicode, open_bytes, open_text
from llamafactory_sp.data.reading.row import MAX_ROW_CHARACTERS, Row, too_long


def read_lines(path: Path) -> Iterator[Row]:
    """The lines that are not blank, without their endings."""
    with open_text(path) as file:
        number = 0
        while line := file.readline(MAX_ROW_CHARACTERS + 1):
            number += 1
            if len(line) - line.endswith("\n") > MAX_ROW_CHARACTERS:
                yield too_long(number)
                while line and not line.endswith("\n"):
                    line = file.readline(2**20)
            elif not is_unicode(line):
                yield Row(line=number, problem=NOT_UNICODE)
            # Files joined with `cat` carry a byte order mark in the middle, and DOS ended them with Ctrl-Z.
            elif (text := line.removesuffix("\n").removeprefix("\ufeff")).strip() not in ("", "\x1a"):
                yield Row(text, number, len(line))


def count_lines(path: Path) -> int:
    with open_bytes(path) as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(2**20), b""))


def read_document(path: Path) -> Row:
    with open_text(path) as file:
        text = file.read(MAX_ROW_CHARACTERS + 1)
    if len(text) > MAX_ROW_CHARACTERS:
        return too_long(1)
    return Row(text, 1, len(text)) if is_unicode(text) else Row(line=1, problem=NOT_UNICODE)
