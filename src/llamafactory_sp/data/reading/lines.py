"""Reading text a line at a time, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path

from llamafactory_sp.config.text import NOT_UNICODE, is_unicode, open_text
from llamafactory_sp.data.reading.row import MAX_ROW_CHARACTERS, TOO_LONG, Row


def read_lines(path: Path) -> Iterator[Row]:
    """The lines that are not blank, without their endings."""
    with open_text(path) as file:
        number = 0
        while line := file.readline(MAX_ROW_CHARACTERS + 1):
            number += 1
            if len(line) > MAX_ROW_CHARACTERS:
                yield Row(line=number, problem=TOO_LONG)
                while line and not line.endswith("\n"):
                    line = file.readline(2**20)
            elif not is_unicode(line):
                yield Row(line=number, problem=NOT_UNICODE)
            # Files joined with `cat` carry a byte order mark in the middle, and DOS ended them with Ctrl-Z.
            elif (text := line.removesuffix("\n").removeprefix("\ufeff")).strip() not in ("", "\x1a"):
                yield Row(text, number, len(line))


def read_txt(path: Path) -> Iterator[Row]:
    for row in read_lines(path):
        yield row._replace(value={"text": row.value})
